"""A model file gives either the model that was saved, or a ModelFileError that names the file."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from hypercombiner.models.cards import AnatomyCard, LesionCard
from hypercombiner.models.files import ModelFileError
from hypercombiner.models.network_models import get_storable_weights, load_model, save_model
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.unet import UNetConfig
from hypercombiner.networks.zones import ZoneNet
from support.fuzzing import corrupt_bytes, mutate_document

CPU, UNET = torch.device("cpu"), UNetConfig((2,), (2, 2))
FIELDS = {"name": "Tiny", "licence": "MIT", "training_data": "None", "limits": "All", "spacing": (3, 1, 1)}
CARDS = [
    AnatomyCard(**FIELDS, network=UNET),
    LesionCard(**FIELDS, network=CombinerConfig(unet=UNET), b_values=(800, 1400)),
]


@pytest.fixture(scope="module", params=CARDS, ids=lambda card: card.kind)
def saved_model(request, tmp_path_factory):
    torch.manual_seed(0)
    card, path = request.param, tmp_path_factory.mktemp("models") / "model.safetensors"
    network = (ZoneNet if card.kind == "anatomy" else Combiner)(card.network)
    save_model(card, network, path)
    return card, get_storable_weights(network), path.read_bytes(), path


def load_content(path, content):
    """Write `content` to `path`. Return the loaded model and None, or None and the error's problem."""
    path.write_bytes(content)
    try:
        return load_model(path, CPU), None
    except ModelFileError as error:
        assert str(error).encode().startswith(str(path).encode())  # noqa: PT017
        return None, error.problem


@settings(max_examples=150)
@given(data=st.data())
def test_corruption_of_any_byte_is_rejected_or_harmless(saved_model, data):
    card, weights, content, path = saved_model
    if model := load_content(path, data.draw(corrupt_bytes(content)))[0]:
        assert model.card == card
        torch.testing.assert_close(get_storable_weights(model.network), weights, rtol=0, atol=0)


def test_weights_that_an_interrupted_copy_left_as_zeros_are_rejected(saved_model):
    *_, content, path = saved_model
    assert load_content(path, content)[0]
    assert load_content(path, content[:-64] + bytes(64)) == (None, "checksum")


@settings(max_examples=200)
@given(data=st.data())
def test_any_card_without_a_checksum_is_rejected_or_can_be_reported(saved_model, data):
    card, weights, _, path = saved_model
    fields = data.draw(mutate_document(card.model_dump(mode="json")))
    if model := load_content(path, save(weights, {"card": json.dumps(fields)}))[0]:
        assert json.dumps(model.summary, ensure_ascii=False, allow_nan=False).encode()


def test_a_lone_surrogate_in_the_card_is_rejected(saved_model):
    card, weights, _, path = saved_model
    fields = card.model_dump(mode="json") | {"name": "\ud800"}
    assert load_content(path, save(weights, {"card": json.dumps(fields)})) == (None, "card")
