"""Training of a fold ensemble with fitted defaults, on graded findings with separate T2W and ADC outlines."""

import shutil

import pytest
import torch

from hypercombiner.data.case import Case
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.models.defaults import find_defaults
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import load_model, save_model, select_held_out_member
from hypercombiner.significance.evidence_score import EvidenceScorer
from hypercombiner_training.segmentation.lesions import calibration, defaults
from support.published_cohort import make_graded_case, write_published_cohort
from support.tiny_cohort import Trainer

PATIENT_COUNT, FOLD_COUNT = 6, 2
ENSEMBLE = (
    "ensemble=true",
    "defaults.max_false_positives=0.6",
    "split.cross_validate=true",
    'schedule={steps=25, optimiser="muon", learning_rate=0.05, augmentation="scanner", synthetic_dwi=true}',
    "loss.grade_targets=[0.1, 0.3]",
    "model.network={shared=false, sees_zones=true}",
)


@pytest.fixture(scope="module", autouse=True)
def lower_case_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(defaults, "MIN_POSITIVE_CASES", 3)
        patch.setattr(calibration, "MIN_POSITIVE_CASES", 1)
        yield


def create_trainer(directory, patients, grades=None):
    """Return a trainer, and the recipe changes for its cohort. The first patient of each fold has DWI."""
    grades = dict(zip(patients, grades or [3, 2, 2, 4, 1, 0], strict=True))
    cohort = write_published_cohort(directory / "cohort", grades, dwi_patients=patients[:FOLD_COUNT])
    rows = [f"ProstateX-{patient:04},{patient % FOLD_COUNT}" for patient in patients]
    (directory / "folds.csv").write_text("\n".join(["patient,fold", *rows]))
    return Trainer(directory, cohort), (*ENSEMBLE, f"split.folds='{directory / 'folds.csv'}'")


def load_output(directory):
    return load_model(directory / "out/lesions.safetensors", torch.device("cpu"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train, changes = create_trainer(tmp_path_factory.mktemp("ensemble"), range(PATIENT_COUNT))
    assert train(*changes) == 0
    return train.directory


def refit_checkpoints(trained, directory, *extra_changes, grades=None):
    train, changes = create_trainer(directory, range(PATIENT_COUNT), grades)
    shutil.copytree(trained / "out", directory / "out", ignore=shutil.ignore_patterns("private"))
    assert train(*changes, *extra_changes, "--from-checkpoint") == 0
    return load_output(directory)


def test_each_patient_has_a_member_that_was_not_trained_on_them(trained):
    model = load_output(trained)
    assert len(model.card.members) == len(list(trained.glob("out/*-checkpoint.safetensors"))) == FOLD_COUNT
    for patient in range(PATIENT_COUNT):
        patient_hash = hash_patient_id(f"ProstateX-{patient:04}")
        member = select_held_out_member(model, [patient_hash])
        assert member.network is model.network.get_member(patient % FOLD_COUNT)
        assert member.card.defaults == model.card.members[patient % FOLD_COUNT].defaults
        assert patient_hash not in member.card.training_patients
    assert select_held_out_member(model, [hash_patient_id("ProstateX-0099")]) is None


def test_with_too_few_dwi_cases_dwi_takes_half_the_weight_of_adc(trained):
    card = load_output(trained).card
    for entries in (card.defaults, *(member.defaults for member in card.members)):
        by_inputs = {entry.inputs: entry for entry in entries}
        assert by_inputs.keys() == {("t2w",), ("adc",), ("t2w", "adc"), ("dwi", "adc"), ("t2w", "dwi", "adc")}
        assert by_inputs["dwi", "adc"].rule["peripheral"]["alpha"] == [0.5, 0.5]
        source, extended = by_inputs["t2w", "adc"], by_inputs["t2w", "dwi", "adc"]
        t2w, adc = source.rule["peripheral"]["alpha"]
        assert extended.rule["transition"]["alpha"] == pytest.approx([t2w, adc / 2, adc / 2])
        assert extended.zonal_rule.threshold == source.zonal_rule.threshold
        t2w, adc = source.score.weights.values()
        assert extended.score.weights == {"t2w": t2w, "dwi": adc / 2, "adc": adc / 2}
    assert card.figures["Default rule for T2W and ADC (6 cases): lesion sensitivity"] >= 0.75


def test_the_defaults_outline_and_score_a_lesion_of_a_new_patient(trained):
    model, volumes = load_output(trained), make_graded_case(50)
    case = Case({name: volumes[name] for name in ("t2w", "adc")}, volumes["zones"])
    encoded = EncodedCase.from_case(case, case.zones, model, case.images)
    fitted = find_defaults(model.card.defaults, case.images)
    probability, region = next(encoded.predict_probabilities([fitted.zonal_rule])), encoded.region
    assert region.extract_values(volumes["lesion"])[probability.argmax()]
    scorer = EvidenceScorer(
        fitted.score, region, {name: encoded.predict_own_evidence(name) for name in case.images}
    )
    assert 0 < scorer.case_score < 1


def test_from_checkpoint_reproduces_the_model(trained, tmp_path):
    model, expected = refit_checkpoints(trained, tmp_path), load_output(trained)
    assert model.card == expected.card
    torch.testing.assert_close(model.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0)


def test_the_grades_of_a_fold_do_not_change_its_member(trained, tmp_path):
    first = refit_checkpoints(trained, tmp_path / "first")
    second = refit_checkpoints(trained, tmp_path / "second", grades=[3, 2, 0, 4, 5, 0])
    assert second.card.members[0] == first.card.members[0]
    assert torch.equal(second.network.get_member(0).offsets, first.network.get_member(0).offsets)
    assert second.card.members[1] != first.card.members[1]


def test_defaults_are_fitted_on_registered_images(trained, tmp_path):
    card = refit_checkpoints(trained, tmp_path, 'model.registration="rigid"').card
    assert (card.registration, len(card.defaults)) == ("rigid", 5)


def test_defaults_are_fitted_although_no_rule_outlines_a_lesion(trained, tmp_path):
    assert len(refit_checkpoints(trained, tmp_path, "model.smallest_lesion_ml=500").card.defaults) == 5


@pytest.mark.parametrize("is_ensemble", [True, False])
def test_fine_tuning_starts_each_fold_from_its_own_member(trained, tmp_path, is_ensemble):
    start = load_output(trained)
    for index in range(FOLD_COUNT):
        start.network.get_member(index).offsets.fill_(index + 0.5)
    save_model(start.card, start.network, start_path := tmp_path / "start.safetensors")
    train, changes = create_trainer(tmp_path, range(10, 10 + PATIENT_COUNT))
    tuning = "schedule={steps=1, learning_rate=1e-5, freeze_norms_at=0}", "calibrate=false"
    assert train(*changes, *tuning, f"ensemble={str(is_ensemble).lower()}", f"--fine-tune={start_path}") == 0
    tuned = load_output(tmp_path)
    expected = start.network if is_ensemble else start.network.get_member(0)
    torch.testing.assert_close(tuned.network.state_dict(), expected.state_dict(), atol=2e-3, rtol=0)
    assert len(tuned.card.training_patients) == 2 * PATIENT_COUNT
    assert any(name.startswith("Before fine-tuning") for name in tuned.card.figures)
    assert select_held_out_member(tuned, [hash_patient_id("ProstateX-0000")]) is None
