import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from hypercombiner.data.checks import UnusableImageError, ZoneMaskError
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InvalidValueError, LimitExceededError, MissingInputError
from hypercombiner.evaluation import ground_truth
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.images import write_image
from hypercombiner.models.network_models import load_model
from hypercombiner_training.data import subjects
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.cohort import CohortError, DuplicateCaseError
from hypercombiner_training.data.datasets import picai
from hypercombiner_training.data.folds import Folds, SplitConfig
from hypercombiner_training.recipe import read_recipe
from hypercombiner_training.segmentation.lesions.crops import CropSampler, PreprocessedCase
from hypercombiner_training.segmentation.run import RunOptions
from support.cli import read_csv
from support.misalignment import change_reference_frame, simulate_ct
from support.tiny_cohort import GRID, Trainer, make_case, write_case, write_cohort
from support.tiny_models import TINY_MODELS


@pytest.fixture
def train(tmp_path):
    return Trainer(tmp_path, write_cohort(tmp_path / "cohort", 3))


def build_plan(train, **changes):
    options = RunOptions(train.cohort, CaseCache(train.directory / "cache"), torch.device("cpu"))
    return options.build_plan(read_recipe(train.recipe, changes))


def read_included_folds(output_directory):
    rows = read_csv(output_directory / "private/lesions-split.csv")
    return {row["case"]: row["fold"] for row in rows if not row["left out"]}


def test_all_invalid_cases_are_listed_at_once_and_can_be_skipped(train, tmp_path, capsys):
    corner = np.zeros(GRID.shape, np.uint8)
    corner[:2, :3, :3] = 1
    zones, case = make_case(0)["zones"].array, make_case(11)
    replacements = {
        "blank": {"dwi": 9 + corner, "adc": 99 + corner},
        "swapped": {"adc": case["dwi"].array},
        "zones": {"zones": (3 - zones) % 3},
        "outside": {"lesion": corner},
        "unreadable": {},
    }
    for seed, (name, arrays) in enumerate(replacements.items(), 3):
        write_case(train.cohort / name, make_case(seed) | {key: Volume(arrays[key], GRID) for key in arrays})
    (train.cohort / "unreadable/t2w.nii").write_text("no image")
    shutil.copytree(train.cohort / "p0", train.cohort / "twin")
    write_case(train.cohort / "unmasked", {"t2w": case["t2w"]})

    error = train.run_rejected()
    errors = error.case_errors
    assert (type(error), set(errors), error.cohort_errors) == (CohortError, {*replacements, "twin"}, [])
    assert capsys.readouterr().err.splitlines()[1:] == [f"  {name}: {errors[name]}" for name in errors]
    assert (type(errors["blank"]), errors["blank"].problem) == (UnusableImageError, "blank")
    assert [part.partition(":")[0] for part in str(errors["blank"]).split("; ")] == ["DWI", "ADC"]
    assert (type(errors["swapped"]), errors["swapped"].problem) == (UnusableImageError, "values")
    assert (type(errors["zones"]), errors["zones"].problem) == (ZoneMaskError, "swapped")
    assert (type(errors["outside"]), errors["outside"].name) == (InvalidValueError, "lesion")
    assert (type(errors["twin"]), errors["twin"].original) == (DuplicateCaseError, "p0")
    assert "t2w.nii" in str(errors["unreadable"])
    assert not list(tmp_path.glob("out/*.safetensors"))

    assert train("--skip-bad") == 0
    assert "Excluded 1 case: no lesion mask" in capsys.readouterr().err
    assert list(read_included_folds(tmp_path / "out")) == ["p0", "p1", "p2"]


def test_a_mask_that_validation_would_reject_is_reported_before_training(train, monkeypatch):
    monkeypatch.setattr(ground_truth, "MAX_LESION_COUNT", 0)
    assert list(map(type, train.run_rejected("--check").case_errors.values())) == [LimitExceededError] * 3


def test_problems_of_the_whole_cohort_are_listed_and_cannot_be_skipped(train):
    folds = train.write_folds("patient,fold\np0,1\np1,1\n")
    error = train.run_rejected(folds, 'model.network.modalities=["t2w", "pet"]')
    assert {name: problem.name for name, problem in error.case_errors.items()} == {"p2": "fold"}
    expected = [(MissingInputError, "a case with PET"), (MissingInputError, "fold 0")]
    assert [(type(problem), problem.name) for problem in error.cohort_errors] == expected
    assert [problem.name for problem in train.run_rejected(folds, "--skip-bad").cohort_errors] == ["fold 0"]


def test_a_recipe_that_names_no_modalities_omits_those_that_a_fold_cannot_train(train, tmp_path, capsys):
    for name in ("p0", "p1"):
        (train.cohort / name / "dwi.nii").unlink()
    assert train("split.cross_validate=true") == 0
    card = load_model(tmp_path / "out/lesions.safetensors", torch.device("cpu")).card
    assert card.network.modalities == ("t2w", "adc")
    assert "no branch for DWI" in capsys.readouterr().err
    for change in ('model.network.modalities=["t2w", "dwi", "adc"]', "rules.alpha=[0.5, 0.5, 0]"):
        (error,) = train.run_rejected("split.cross_validate=true", change, out="named").cohort_errors
        assert (type(error), error.name) == (MissingInputError, "a case with DWI")


def test_an_invalid_fold_table_is_reported_once(train):
    error = train.run_rejected(train.write_folds("patient,fold\np0,1\np0,2\n"))
    assert (type(error), error.name) == (InvalidValueError, "patient")


def test_the_files_of_test_patients_are_never_opened(train, tmp_path, capsys):
    (train.cohort / "p2/t2w.nii").write_text("must never be read")
    assert train(train.write_folds("patient,fold\np0,0\np1,1\np2, Test\n"), "--check") == 0
    assert train(train.write_folds("patient,fold\np0,0\np1,1\np2,4\n"), "split.test_fold=4", "--check") == 0
    assert capsys.readouterr().out == "Ready to train.\n" * 2
    assert not list(tmp_path.glob("out/*.safetensors"))


def test_a_case_is_cached_until_its_files_change(train, monkeypatch):
    first, loaded, load_subject = build_plan(train).cohort, [], subjects.load_subject
    monkeypatch.setattr(
        subjects, "load_subject", lambda entry, names: loaded.append(entry.name) or load_subject(entry, names)
    )
    write_case(train.cohort / "p1", {"lesion": make_case(7)["lesion"]})
    second = build_plan(train).cohort
    assert loaded == ["p1"]
    pairs = zip(first.subjects, second.subjects, strict=True)
    assert [np.array_equal(old.lesion.array, new.lesion.array) for old, new in pairs] == [True, False, True]
    assert not second.subjects[0].case.images["t2w"].array.flags.owndata


@pytest.mark.parametrize("augmentation", ["scanner", "none"])
def test_a_sampler_reaches_loader_workers_without_copying_voxels(train, augmentation):
    plan = build_plan(train, schedule={"augmentation": augmentation})
    sampler, _ = plan.build_samplers("0")
    payload = pickle.dumps(sampler.sample_patches)
    assert len(payload) < plan.cohort.subjects[0].case.images["t2w"].array.nbytes / 4
    (expected,), (actual,) = (
        sample(1, np.random.default_rng(0)) for sample in (sampler.sample_patches, pickle.loads(payload))
    )
    np.testing.assert_equal(vars(actual), vars(expected))


@pytest.mark.parametrize("augment", [False, True])
def test_a_crop_keeps_its_lesion_mask_aligned_with_its_image(train, augment):
    plan = build_plan(train)
    case = PreprocessedCase.from_subject(plan.cohort.subjects[0], plan.card, plan.cache)
    samples = CropSampler([case], (8, 20, 32), augment)(12, np.random.default_rng(0))
    samples = [sample for sample in samples if sample.lesions.sum() > 20]
    assert len(samples) > 5
    for sample in samples:
        dwi = sample.inputs["dwi"][0]
        assert dwi[sample.lesions].mean() > dwi[sample.valid["dwi"] & ~sample.lesions].mean() + 1.5


def test_the_picai_download_trains_with_its_official_folds(tmp_path):
    """The expected folds are those of picai_baseline's ds-config-valid-fold-N.json."""
    official = {"10000_1000000": "0", "10129_1000129": "0", "10129_1000130": "0", "10008_1000008": "1"}
    train, suffixes = (
        Trainer(tmp_path, root := tmp_path / "input"),
        {"t2w": "t2w", "dwi": "hbv", "adc": "adc"},
    )
    for seed, case in enumerate(official):
        volumes, labels = make_case(seed), root / "picai_labels"
        lesions = "Pooch25" if case.startswith("10008") else "resampled"
        paths = {name: root / f"images/{case[:5]}/{case}_{suffixes[name]}.mha" for name in suffixes} | {
            "lesion": labels / f"csPCa_lesion_delineations/human_expert/{lesions}/{case}.nii.gz",
            "zones": labels / f"anatomical_delineations/zonal_pz_tz/AI/HeviAI23/{case}.nii.gz",
        }
        volumes["lesion"] = Volume(volumes["lesion"].array * 3, GRID)  # The label is the ISUP grade.
        for name, path in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_image(volumes[name], path)
    (root / "images/._10000_1000000_t2w.mha").write_text("a resource fork from macOS")
    assert train() == 0
    assert read_included_folds(tmp_path / "out") == official
    assert "pirads (real lesions, 3 cases)" in (tmp_path / "out/lesions.md").read_text()
    assert len(Folds(SplitConfig(folds=picai.FOLDS)).table) == 1476

    (mapping := root / picai.LABELS / picai.PROSTATEX_MAPPING).parent.mkdir()
    mapping.write_text('{"ProstateX-0001_07-08-2011": "10129_1000129"}')
    assert list(build_plan(train, start=str(TINY_MODELS)).cohort.excluded) == list(official)[1:3]


def test_a_benign_case_needs_no_mask_and_a_shared_dicom_patient_id_is_rejected(train, monkeypatch):
    rows = [f"p{n},p{n}/t2w.nii,p{n}/zones.nii,0,{patient}" for n, patient in enumerate(["", "", "named"])]
    train.cohort /= "manifest.csv"
    train.cohort.write_text("\n".join(["case,t2w,zones,grade,patient", *rows]))
    load_case = subjects.load_case
    monkeypatch.setattr(subjects, "load_case", lambda *a, **k: replace(load_case(*a, **k), patient="same ID"))
    cohort = build_plan(train).cohort
    assert [(s.name, s.lesion.array.any()) for s in cohort.subjects] == [("p0", False), ("p2", False)]
    assert (type(cohort.errors["p1"]), cohort.errors["p1"].original) == (DuplicateCaseError, "p0")


def test_missing_zones_are_predicted(phantom, models, tmp_path, monkeypatch):
    monkeypatch.setattr(subjects, "get_bundled_anatomy", lambda: models.anatomy)
    write_case(tmp_path / "cohort/case", {"t2w": phantom.case.images["t2w"]})
    (entry,) = read_cohort(tmp_path / "cohort")
    zones = subjects.load_cached_subject(entry, CaseCache(tmp_path / "cache"), [], None, masked=False).zones
    assert np.count_nonzero(zones.array) == pytest.approx(np.count_nonzero(phantom.zones.array), rel=0.2)


def test_pet_is_registered_through_its_ct(phantom, tmp_path):
    t2w = phantom.case.images["t2w"]
    images = {"pet": phantom.pet, "ct": simulate_ct(t2w, phantom.zones)}
    moved = {name: change_reference_frame(image)[0] for name, image in images.items()}
    write_case(tmp_path / "case", {"t2w": t2w, "zones": phantom.zones, **moved})
    (entry,) = read_cohort(tmp_path)
    assert subjects.load_subject(entry).case.modalities == ("t2w",)
    pet = subjects.load_subject(entry, ["pet"]).case.images["pet"]
    actual, expected = (image.resample(t2w.grid).array[phantom.lesions.array] for image in (pet, phantom.pet))
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.15)
