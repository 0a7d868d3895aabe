import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hypercombiner.data.case import Case
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InvalidValueError
from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.files import ModelFileError
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import load_model
from hypercombiner.rules import LinearMixture, Stacking, ZonalRule
from hypercombiner.utils.output_directory import OverwriteError
from hypercombiner_training.data.acquisition_ranges import compute_acquisition_ranges
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.lesions import calibration
from hypercombiner_training.segmentation.lesions.task import combine_logits
from hypercombiner_training.segmentation.run import DataLeakageError
from hypercombiner_training.trainer.checkpoint import CheckpointError
from support.cli import read_csv, read_report, run_successfully
from support.tiny_cohort import RECIPE, UNET, Trainer, make_case, write_case, write_cohort
from support.tiny_models import TINY_MODELS

DWI_ONLY = 'model.network.modalities=["dwi"]'
CONVERGING = DWI_ONLY, "schedule.steps=40", 'schedule.optimiser="muon"', "schedule.learning_rate=0.05"


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), 3)


@pytest.fixture
def train(tmp_path, cohort):
    return Trainer(tmp_path, cohort)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cohort):
    """Return the output directory of a run whose network detects the lesions on DWI."""
    trainer = Trainer(tmp_path_factory.mktemp("trained"), cohort)
    assert trainer(*CONVERGING) == 0
    return trainer.directory / "out"


def load_output(directory, kind="lesions"):
    return load_model(directory / f"{kind}.safetensors", torch.device("cpu"))


def read_lesion_dice(directory):
    (value,) = [value for name, value in load_output(directory).card.figures.items() if "Dice" in name]
    return value


def read_split(directory):
    return {row["patient"]: row["fold"] for row in read_csv(directory / "private/lesions-split.csv")}


@pytest.mark.parametrize(
    "changes",
    [
        ['schedule.augmentation="scanner"', "model.network.sees_zones=true"],
        ['model.network.conditioning="full"', 'rules.family="stacking"', "loss.own=0"],
        ['model.network.conditioning="none"', "model.network.shared=false", "rules.alpha=[0.5, 0.5, 0]"],
        ["model.network.dynunet={filters=[4, 4, 4], deep_supervision=1}", 'schedule.augmentation="nnunet"'],
    ],
)
def test_a_lesion_recipe_gives_a_model_that_the_engine_loads(train, tmp_path, changes):
    assert train(*changes) == 0
    card, split = load_output(tmp_path / "out").card, read_split(tmp_path / "out")
    assert sorted(split.values()) == ["0", "1", "2"]
    assert set(card.validation_patients) == {hash_patient_id(name) for name in split if split[name] == "0"}
    assert set(card.training_patients) == {hash_patient_id(name) for name in split if split[name] != "0"}
    assert len(card.figures) == 12
    assert all(name in (tmp_path / "out/lesions.md").read_text() for name in card.figures)


def test_an_anatomy_recipe_gives_a_model_that_the_engine_loads(train, tmp_path):
    text = RECIPE.replace("lesions", "anatomy").replace('"none"', '"scanner"')
    train.recipe.write_text(text.replace(f'{{ conditioning = "head", unet = {UNET} }}', UNET))
    assert train() == 0
    card = load_output(tmp_path / "out", "anatomy").card
    assert (card.name, next(iter(card.figures))) == ("Tiny", "gland Dice")


def test_a_network_learns_the_lesions_and_the_command_line_uses_it(trained, tmp_path):
    assert read_lesion_dice(trained) > 0.7
    model_directory = shutil.copytree(TINY_MODELS, tmp_path / "model")
    shutil.copy(trained / "lesions.safetensors", model_directory)
    run_successfully("demo", "--model", model_directory, "--out", tmp_path / "demo")
    assert read_report(tmp_path / "demo")["lesions"]


def test_tensorboard_receives_losses_and_previews(trained):
    events = EventAccumulator(str(trained / "private/curves/lesions")).Reload()
    losses = [event.value for event in events.Scalars("loss/training")]
    assert len(losses) == 40
    assert events.Scalars("loss/held out")[-1].value < losses[0] / 2
    assert events.Images("held out/0")[-1].height == 48


def test_pet_and_dce_branches_learn_although_some_patients_lack_an_image(tmp_path, models):
    cohort = write_cohort(tmp_path / "cohort", 5, ["t2w", "pet", "ktrans"])
    (cohort / "p0/pet.nii").unlink()
    (cohort / "p1/ktrans.nii").unlink()
    changes = 'model.network.modalities=["pet", "ktrans"]', "model.network.shared=false", "loss.own=0"
    assert Trainer(tmp_path, cohort)(*CONVERGING, *changes, 'rules.family="mixture"') == 0
    volumes = make_case(9, ["t2w", "pet", "ktrans"])
    zones, lesion = volumes.pop("zones"), volumes.pop("lesion")
    evidence = Evidence.gather(Case(volumes, zones), replace(models, lesions=load_output(tmp_path / "out")))
    for name in ("pet", "ktrans"):
        result = evidence.under(ZonalRule.for_both_zones(LinearMixture([name], [1])))
        inside = result.region.extract_values(lesion) > 0
        assert result.probability[inside].mean() > 0.5 > 5 * result.probability[~inside].mean()


def test_fine_tuning_inherits_the_weights_licence_and_patients_of_the_starting_model(train, tmp_path, models):
    changes = "schedule={learning_rate=1e-5, freeze_norms_at=0}", 'keep=["t2w"]', 'model.licence="Ours"'
    assert train(f"--fine-tune={TINY_MODELS}", *changes) == 0
    tuned, start = load_output(tmp_path / "out"), models.lesions
    torch.testing.assert_close(tuned.network.state_dict(), start.network.state_dict(), atol=1e-3, rtol=0)
    for name, is_frozen in {"t2w": True, "adc": False}.items():
        weights = [model.network.get_branch(name).generated.weight for model in (tuned, start)]
        assert torch.equal(*weights) == is_frozen
    assert (tuned.card.name, tuned.card.spacing) == ("Tiny", start.card.spacing)
    assert tuned.card.threshold == start.card.threshold
    assert (tuned.card.vendors, tuned.card.b_values) == ((), None)  # NIfTI files state neither.
    assert tuned.card.gland_adc == (start.card.gland_adc[0], pytest.approx(1400 * 1.1, abs=20))
    assert tuned.card.licence.startswith("Ours")
    assert start.card.licence in tuned.card.licence
    assert set(tuned.card.training_patients) > set(start.card.training_patients)


def test_a_card_lists_the_acquisition_ranges_of_its_cases_and_its_starting_model(models):
    def make_subject(manufacturer, b_value, adc_scale):
        volumes = make_case(0)
        images = {"dwi": volumes["dwi"], "adc": Volume(volumes["adc"].array * adc_scale, volumes["adc"].grid)}
        acquisitions = {name: {"manufacturer": manufacturer, "b_value": b_value} for name in images}
        return Subject("p", Case(images, volumes["zones"], acquisitions=acquisitions), None)

    blank = models.lesions.card.model_copy(update={"vendors": (), "b_values": None, "gland_adc": None})
    start = blank.model_copy(update={"vendors": ("Siemens",), "b_values": (1000, 1900)})
    subjects = [make_subject("GE MEDICAL SYSTEMS", 800, 1), make_subject("Philips Healthcare", 2000, 0.0012)]
    assert compute_acquisition_ranges(subjects, blank, None) == {
        "vendors": ("GE", "Philips"),
        "b_values": (720, 2200),
        "gland_adc": pytest.approx((1400 * 0.9, 1400 * 1.2 * 1.1), abs=20),
    }
    tuned = compute_acquisition_ranges(subjects[:1], blank, start)
    assert (tuned["vendors"], tuned["b_values"]) == (("Siemens", "GE"), (720, 1900))
    assert compute_acquisition_ranges(subjects, start, None)["vendors"] == ("Siemens",)


def test_a_starting_model_that_was_trained_on_a_validation_patient_is_rejected(train, trained):
    (error,) = train.run_rejected(f"--fine-tune={trained}", "split.validation_fold=1").cohort_errors
    expected = [patient for patient, fold in read_split(trained).items() if fold == "1"]
    assert (type(error), error.cases) == (DataLeakageError, expected)


def test_a_checkpoint_is_not_validated_on_its_training_patients(trained, cohort):
    train = Trainer(trained.parent, cohort)
    error = train.run_rejected(*CONVERGING, "--from-checkpoint", "split.validation_fold=1")
    assert (type(error), error.problem) == (CheckpointError, "patients")


def test_a_card_reports_the_bias_from_a_starting_model_with_the_same_validation_set(train, trained, tmp_path):
    assert train(f"--fine-tune={trained}", "calibrate=false") == 0
    card, start = load_output(tmp_path / "out").card, load_output(trained).card
    assert "biases the metrics upward" in card.method
    assert start.figures == {name: card.figures[f"Before fine-tuning, {name}"] for name in start.figures}


def test_a_student_learns_from_its_teacher_although_its_training_masks_are_wrong(trained, tmp_path, cohort):
    mislabelled = shutil.copytree(cohort, tmp_path / "mislabelled")
    for patient, fold in read_split(trained).items():
        if fold != "0":
            write_case(mislabelled / patient, {"lesion": make_case(17)["lesion"]})
    teachers = f"distillation={{teachers=['{trained / 'lesions.safetensors'}'], weight=1}}"
    train = Trainer(tmp_path, mislabelled)
    assert [train(*CONVERGING, teachers), train(*CONVERGING, out="control")] == [0, 0]
    assert read_lesion_dice(tmp_path / "out") > 0.65 > read_lesion_dice(tmp_path / "control") + 0.2


def test_a_teacher_with_other_inputs_is_rejected(train, trained):
    error = train.run_rejected(f"distillation.teachers=['{trained / 'lesions.safetensors'}']")
    assert (type(error), error.name) == (InvalidValueError, "distillation.teachers")


def test_cross_validation_evaluates_every_patient_and_stores_the_calibration(train, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MIN_POSITIVE_CASES", 1)
    monkeypatch.setattr(calibration, "OFFSETS", np.array([-1.5]))
    monkeypatch.setattr(calibration, "THRESHOLDS", np.array([0.3]))
    assert train(DWI_ONLY, "split.cross_validate=true", "distillation.weight=0.5") == 0
    model = load_output(tmp_path / "out")
    assert (model.card.threshold, model.network.offsets.tolist()) == (0.3, [-1.5])
    assert len(model.card.training_patients) == len(model.card.validation_patients) == 3
    assert "DWI alone (real lesions, 3 cases): lesion Dice" in model.card.figures
    assert len(list(tmp_path.glob("out/*-checkpoint.safetensors"))) == 4

    assert train(DWI_ONLY, "split.cross_validate=true", "model.threshold=0.6", "--from-checkpoint") == 0
    assert load_output(tmp_path / "out").card.threshold == 0.6


def test_the_early_fusion_baseline_is_validated_but_the_engine_rejects_it(train, tmp_path):
    assert train('model.kind="fusion"') == 0
    with safe_open(tmp_path / "out/fusion.safetensors", "pt") as file:
        assert "All images (real lesions" in file.metadata()["card"]
    with pytest.raises(ModelFileError) as caught:
        load_output(tmp_path / "out", "fusion")
    assert caught.value.problem == "kind"


def test_a_model_is_never_overwritten(trained, cohort):
    assert type(Trainer(trained.parent, cohort).run_rejected()) is OverwriteError


def test_a_steep_stacking_rule_still_has_a_gradient():
    logits = {name: torch.full((1,), -4.0, requires_grad=True) for name in ("t2w", "dwi")}
    rule = Stacking(("t2w", "dwi"), (30, 15, -22))
    combined = combine_logits(rule, logits)
    torch.testing.assert_close(combined.sigmoid(), rule({name: logits[name].sigmoid() for name in logits}))
    assert torch.autograd.grad(combined, logits["t2w"])[0] > 0.5
