"""`segment` on raw PROSTATEx studies. SimpleITK reads its output, independently of the engine."""

import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk

from hypercombiner.data.case import Case
from hypercombiner.data.checks import SequenceTypeError, UnusableImageError
from hypercombiner.data.volume import Volume
from hypercombiner.inference.evidence import Evidence
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image
from hypercombiner.models.network_models import load_models
from support.cli import read_report, run_rejected, run_successfully

TEST_STUDIES = ["0000", "0004", "0005"]
STUDIES = [*TEST_STUDIES, "0001", "0003", "0006", "0007", "0008", "0010"]


@pytest.fixture(scope="module")
def get_zones_path(real_data):
    return lambda number: real_data / f"studies/labels/ProstateX-{number}_zones.nii.gz"


@pytest.fixture(scope="module")
def segment_with_zones(get_zones_path, tmp_path_factory):
    """Return a function that segments the given inputs of study 0000 with the tiny models."""

    def run_segment(*inputs):
        output = tmp_path_factory.mktemp("results")
        run_successfully("segment", *inputs, "--zones", get_zones_path("0000"), "--out", output)
        return output

    return cache(run_segment)


@pytest.mark.bundled_weights
def test_every_study_gives_a_plausible_gland(study, get_zones_path, tmp_path):
    dice = {}
    for number in STUDIES:
        run_successfully("segment", study(number), "--out", tmp_path / number, bundled_weights=True)
        report = read_report(tmp_path / number)
        assert list(report["inputs"]) == ["t2w", "dwi", "adc"]
        assert 20 < report["gland_volume_ml"] < 200
        assert "ProstateX" not in json.dumps(report["inputs"])
        if number in TEST_STUDIES:
            dice[number] = compute_gland_dice(tmp_path / number / "zones.nii.gz", get_zones_path(number))
    assert np.mean(list(dice.values())) >= 0.88


def compute_gland_dice(predicted_path, ground_truth_path):
    predicted, ground_truth = (sitk.ReadImage(path) > 0 for path in (predicted_path, ground_truth_path))
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(predicted, sitk.Resample(ground_truth, predicted, interpolator=sitk.sitkNearestNeighbor))
    return overlap.GetDiceCoefficient()


@pytest.mark.bundled_weights
def test_a_pelvis_without_the_gland_is_rejected(study):
    t2w, models = load_case(CaseFiles(study("0006"))).images["t2w"], load_models(device="cpu")
    for box in (np.s_[0:19, 0:384, 0:125], np.s_[0:19, 270:384, 0:384], np.s_[0:19, 0:115, 0:384]):
        with pytest.raises(UnusableImageError) as raised:
            Evidence.gather(Case({"t2w": t2w.crop(box)}), models)
        assert raised.value.problem == "no_gland"


@pytest.mark.bundled_weights
def test_no_gland_is_segmented_on_an_adc_map_or_where_urine_or_muscle_replaces_it(study, get_zones_path):
    images, models = load_case(CaseFiles(study("0008"))).images, load_models(device="cpu")
    t2w = images["t2w"]
    gland = read_image(get_zones_path("0008")).resample(t2w.grid).array > 0
    median, noise = np.median(t2w.array[gland]), np.random.default_rng(0).normal(0, 0.1, gland.shape)
    filled = [Volume(np.where(gland, median * (level + noise), t2w.array), t2w.grid) for level in (2.3, 0.35)]
    for image in (images["adc"], *filled):
        with pytest.raises((SequenceTypeError, UnusableImageError)) as raised:
            Evidence.gather(Case({"t2w": image}), models)
        assert isinstance(raised.value, SequenceTypeError) or raised.value.problem == "no_gland"


def test_shuffled_files_give_the_same_maps(study, segment_with_zones, tmp_path):
    paths = sorted(study("0000").rglob("*.dcm"))
    random.Random(0).shuffle(paths)
    for index, path in enumerate(paths):
        shutil.copy(path, tmp_path / str(index))
    shuffled, expected = segment_with_zones(tmp_path), segment_with_zones(study("0000"))
    for name in ("probability.nii.gz", "lesions.nii.gz"):
        assert (shuffled / name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.parametrize(("orientation", "suffix"), [("RPS", "nii.gz"), ("IRA", "mha"), ("ASL", "nrrd")])
def test_a_reoriented_study_gives_the_same_lesions(study, segment_with_zones, tmp_path, orientation, suffix):
    options = []
    for name, series in {"t2w": 4, "dwi": 8, "adc": 7}.items():
        paths = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(study("0000") / f"series-{series}"))
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(paths), orientation), tmp_path / f"{name}.{suffix}")
        options.append(f"--{name}={tmp_path / name}.{suffix}")
    expected_lesions = read_report(segment_with_zones(study("0000")))["lesions"]
    assert expected_lesions
    lesions = read_report(segment_with_zones(*options))["lesions"]
    for lesion, expected in zip(lesions, expected_lesions, strict=True):
        assert (lesion["side"], lesion["zone"]) == (expected["side"], expected["zone"])
        assert lesion["centre_lps_mm"] == pytest.approx(expected["centre_lps_mm"], abs=0.1)
        assert lesion["volume_ml"] == pytest.approx(expected["volume_ml"], abs=0.005)


def test_two_patients_in_one_directory_are_rejected_without_their_ids(study, tmp_path):
    for number in ("0005", "0006"):
        shutil.copytree(study(number), tmp_path / "both" / number)
    message = str(run_rejected("segment", tmp_path / "both", "--out", tmp_path / "out"))
    assert str(tmp_path / "both" / "0005") in message
    assert str(tmp_path / "both" / "0006") in message
    assert "ProstateX" not in message
    assert not (tmp_path / "out").exists()
