"""Small frozen models, so that replacing the bundled weights changes no test. See fixtures/README.md."""

import shutil
from copy import deepcopy
from pathlib import Path

from hypercombiner.models.defaults import InputDefaults, ScoreCoefficients
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.rules import LinearMixture, ZonalRule, serialize_rule

TINY_MODELS = Path(__file__).parents[1] / "fixtures/models"
TINY_RADIOMICS = TINY_MODELS / "radiomics.safetensors"
TINY_SIGNIFICANCE = TINY_MODELS / "significance.safetensors"

MEMBER_PATIENTS = ("patient-0", "patient-1")
"""The ID of the patient that each member of the calibrated model held out."""
MEMBER_THRESHOLDS = (0.35, 0.45)
DEFAULT_RULE_THRESHOLD = 0.4


def make_defaults(threshold=DEFAULT_RULE_THRESHOLD):
    """Return defaults for the same input sets as the bundled model's. None of them uses DWI."""
    t2w, adc, both = {"t2w": 1}, {"adc": 1}, {"t2w": 0.4, "adc": 0.6}
    weights_by_inputs = {
        ("t2w",): t2w,
        ("adc",): adc,
        ("t2w", "adc"): both,
        ("dwi", "adc"): adc,
        ("t2w", "dwi", "adc"): both,
    }
    defaults = []
    for inputs, weights in weights_by_inputs.items():
        mixture = LinearMixture(weights, weights.values())
        rule = serialize_rule(ZonalRule(mixture, mixture, threshold, "default"))
        score = ScoreCoefficients(weights=weights, bias=1.5, case_slope=1, case_bias=0.2)
        defaults.append(InputDefaults(inputs=inputs, rule=rule, score=score))
    return tuple(defaults)


def write_calibrated_model(directory, registration="none"):
    """Write the tiny models to `directory`, with the lesion model as a two-member ensemble with defaults."""
    from hypercombiner.models.cards import MemberCard  # These modules import torch.
    from hypercombiner.models.network_models import load_models, save_model
    from hypercombiner.networks.combiner import CombinerEnsemble

    model = load_models(TINY_MODELS, "cpu").lesions
    networks = [deepcopy(model.network) for _ in MEMBER_PATIENTS]
    for network, offset in zip(networks, (-0.25, 0.25), strict=True):
        network.offsets += offset  # The members differ, and their mean is the tiny network.
    patients = tuple(map(hash_patient_id, MEMBER_PATIENTS))
    members = tuple(
        MemberCard(held_out_patients=(patient,), threshold=threshold, defaults=make_defaults(threshold))
        for patient, threshold in zip(patients, MEMBER_THRESHOLDS, strict=True)
    )
    fields = {"registration": registration, "defaults": make_defaults(), "members": members}
    card = model.card.model_copy(update=fields | {"training_patients": patients})
    Path(directory).mkdir(parents=True, exist_ok=True)
    shutil.copy(TINY_MODELS / "anatomy.safetensors", directory)
    save_model(card, CombinerEnsemble(networks), Path(directory) / "lesions.safetensors")
    return directory
