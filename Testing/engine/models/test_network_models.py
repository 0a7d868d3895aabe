import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hypercombiner.errors import InvalidValueError
from hypercombiner.models.files import WEIGHTS_DIRECTORY, ModelFileError
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import MODEL_KINDS, load_models, save_model
from hypercombiner.networks.device import choose_device
from hypercombiner_training.segmentation.model_card import format_model_card
from support.tiny_models import TINY_MODELS

TEST_PATIENTS = {hash_patient_id(f"ProstateX-{number}") for number in ("0000", "0004", "0005")}


def get_load_error(path):
    with pytest.raises(ModelFileError) as raised:
        load_models(path, "cpu")
    assert raised.value.sources == (str(path),)
    return raised.value


@pytest.mark.bundled_weights
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_a_bundled_model_matches_its_published_card_and_excludes_the_test_patients(kind):
    model, path = getattr(load_models(device="cpu"), kind), WEIGHTS_DIRECTORY / f"{kind}.safetensors"
    assert model.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert path.with_suffix(".md").read_text(encoding="utf-8") == format_model_card(model.card, path)
    assert ("non-commercial" in model.card.licence) == ("PI-CAI" in model.card.training_data)
    training, validation = set(model.card.training_patients), set(model.card.validation_patients)
    assert training
    if members := getattr(model.card, "members", ()):
        held_out = [patient for member in members for patient in member.held_out_patients]
        assert sorted(held_out) == sorted(training) == sorted(validation)
    else:
        assert training.isdisjoint(validation)
    assert TEST_PATIENTS.isdisjoint(training | validation)


@pytest.mark.parametrize("name", [".", "lesions.safetensors"])
def test_a_directory_or_file_replaces_only_its_own_kind(models, tmp_path, monkeypatch, name):
    monkeypatch.setattr("hypercombiner.models.network_models.WEIGHTS_DIRECTORY", TINY_MODELS)
    card = models.lesions.card.model_copy(update={"name": "Mine", "threshold": 0.3})
    save_model(card, models.lesions.network, tmp_path / "lesions.safetensors")
    loaded = load_models(tmp_path / name, "cpu")
    assert (loaded.lesions.card, loaded.anatomy.sha256) == (card, models.anatomy.sha256)
    torch.testing.assert_close(loaded.lesions.network.state_dict(), models.lesions.network.state_dict())


@pytest.mark.parametrize(
    ("corrupt", "problem", "named_value"),
    [
        (lambda card, weights: card.update(format_version=2), "version", "2"),
        (lambda card, weights: card.update(kind="radiomics"), "kind", "radiomics"),
        (lambda card, weights: card.update(threshold=7), "card", "threshold"),
        (lambda card, weights: card.update(treshold=0.5), "card", "treshold"),
        (lambda card, weights: card["network"].update(sharde=True), "card", "sharde"),
        (lambda card, weights: card["network"].update(shared=not card["network"]["shared"]), "weights", ""),
        (lambda card, weights: weights["offsets"].fill_(torch.nan), "weights", ""),
        (lambda card, weights: card.clear(), "damaged", ""),
    ],
)
def test_an_invalid_model_is_rejected_with_its_cause(models, tmp_path, corrupt, problem, named_value):
    card, weights = models.lesions.card.model_dump(), load_file(TINY_MODELS / "lesions.safetensors")
    corrupt(card, weights)
    save_file(weights, tmp_path / "invalid.safetensors", {"card": json.dumps(card)})
    error = get_load_error(tmp_path / "invalid.safetensors")
    assert error.problem == problem
    assert named_value in error.reason


@pytest.mark.parametrize(
    ("name", "problem"),
    [("pickled.pt", "damaged"), ("truncated.safetensors", "damaged"), ("absent", "missing"), ("", "missing")],
)
def test_pickled_truncated_and_absent_models_are_rejected(tmp_path, name, problem):
    torch.save({}, tmp_path / "pickled.pt")
    shutil.copy(TINY_MODELS / "lesions.safetensors", truncated := tmp_path / "truncated.safetensors")
    truncated.write_bytes(truncated.read_bytes()[:-1000])
    assert get_load_error(tmp_path / name).problem == problem


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "cuda"), (False, "cpu")])
def test_the_gpu_is_selected_if_there_is_one(monkeypatch, has_gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert choose_device().type == expected


def test_requesting_an_absent_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidValueError) as raised:
        choose_device("cuda")
    assert raised.value.option == "device"
