from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.models.cards import MemberCard
from hypercombiner.models.files import ModelFileError
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import Model, load_models, save_model, select_held_out_member
from hypercombiner.networks.combiner import Combiner, CombinerConfig, CombinerEnsemble
from hypercombiner.networks.unet import UNetConfig
from hypercombiner.rules import LinearMixture, ZonalRule, preset
from support.errors import expect_error
from support.tiny_models import MEMBER_PATIENTS, MEMBER_THRESHOLDS, write_calibrated_model

INPUTS = ("t2w", "adc")
MEMBER_COUNT = 3
RULES = [preset("pirads", INPUTS), ZonalRule.for_both_zones(LinearMixture(INPUTS, [0.3, 0.7]))]


@pytest.fixture(scope="module", params=["head", "full", "none"])
def ensemble(request, models):
    """Return an ensemble with random weights, for each kind of conditioning."""
    torch.manual_seed(0)
    unet = UNetConfig((2,), (2, 3), planar_levels=1)
    config = CombinerConfig(INPUTS, request.param, shared=False, unet=unet)
    network = CombinerEnsemble([Combiner(config) for _ in range(MEMBER_COUNT)]).eval()
    for name, weight in network.state_dict().items():
        if name.endswith(("directions", "offsets")):
            weight.normal_(std=0.2)  # Larger weights saturate the float32 sigmoid.
        weight.copy_(weight.half())  # Saving then rounds nothing.
    members = (MemberCard(held_out_patients=(), threshold=0.5, defaults=()),) * MEMBER_COUNT
    fields = {"network": config, "cautions": {}, "members": members}
    return Model(models.lesions.card.model_copy(update=fields), network)


@pytest.fixture(scope="module")
def calibrated_model(tmp_path_factory):
    return load_models(write_calibrated_model(tmp_path_factory.mktemp("model")), "cpu").lesions


@torch.inference_mode()
def compute_logits(network):
    generator = torch.Generator().manual_seed(1)
    features = network.compute_features("adc", torch.randn(2, 1, 2, 6, 6, generator=generator))
    return network.compute_logits("adc", features, torch.tensor([0, 0.7, 0.3, 1]))


def test_the_logits_are_the_mean_of_the_members_logits(ensemble):
    logits = torch.stack([compute_logits(member) for member in ensemble.network.members])
    assert logits.std(dim=0).min() > 0.01
    torch.testing.assert_close(compute_logits(ensemble.network), logits.mean(dim=0))


def test_the_evidence_is_the_sigmoid_of_the_members_mean_logit(ensemble, phantom):
    def predict_maps(model):
        encoded = EncodedCase.from_case(phantom.case, phantom.zones, model, INPUTS)
        return np.array([list(encoded.fuse_evidence(rule)[0].values()) for rule in RULES], float)

    card = ensemble.card.model_copy(update={"members": ()})
    logits = [logit(predict_maps(Model(card, member))) for member in ensemble.network.members]
    np.testing.assert_allclose(predict_maps(ensemble), expit(np.mean(logits, axis=0)), rtol=1e-4)


def test_a_cached_encoding_and_a_rule_batch_give_the_same_probabilities(ensemble, phantom):
    encoded = EncodedCase.from_case(phantom.case, phantom.zones, ensemble, INPUTS)
    restored = EncodedCase.from_arrays(encoded.to_arrays(), phantom.zones, ensemble)
    rules = [*RULES, preset("all", INPUTS)]
    for rule, probability in zip(rules, restored.predict_probabilities(rules), strict=True):
        np.testing.assert_allclose(probability, encoded.fuse_evidence(rule)[1], atol=1e-5)


def test_an_ensemble_is_saved_and_loaded(ensemble, tmp_path):
    save_model(ensemble.card, ensemble.network, tmp_path / "lesions.safetensors")
    loaded = load_models(tmp_path, "cpu").lesions
    assert loaded.card == ensemble.card
    torch.testing.assert_close(compute_logits(loaded.network), compute_logits(ensemble.network))


@pytest.mark.parametrize("member_count", [0, 1, 3])
def test_a_card_with_the_wrong_member_count_is_rejected(calibrated_model, member_count, tmp_path):
    card = calibrated_model.card
    card = card.model_copy(update={"members": card.members[:1] * member_count})
    save_model(card, calibrated_model.network, path := tmp_path / "lesions.safetensors")
    with expect_error(ModelFileError, path, problem="weights"):
        load_models(path, "cpu")


@pytest.mark.parametrize("index", [0, 1])
def test_a_training_patient_selects_the_member_that_held_it_out(calibrated_model, index):
    patient = hash_patient_id(MEMBER_PATIENTS[index])
    member = select_held_out_member(calibrated_model, [patient, hash_patient_id("unknown alias")])
    assert member.network is calibrated_model.network.members[index]
    assert member.card.threshold == member.card.defaults[0].zonal_rule.threshold == MEMBER_THRESHOLDS[index]
    assert patient not in (*member.card.training_patients, *member.card.validation_patients)
    assert (member.card.members, member.sha256) == ((), calibrated_model.sha256)


@pytest.mark.parametrize("patient_ids", [(), ("unknown",), MEMBER_PATIENTS])
def test_no_member_is_selected_unless_one_held_out_every_known_id(calibrated_model, patient_ids):
    assert select_held_out_member(calibrated_model, list(map(hash_patient_id, patient_ids))) is None


def test_a_single_network_has_no_member(calibrated_model):
    card = calibrated_model.card.model_copy(update={"members": ()})
    model = replace(calibrated_model, card=card, network=calibrated_model.network.get_member(0))
    assert select_held_out_member(model, card.training_patients[:1]) is None
