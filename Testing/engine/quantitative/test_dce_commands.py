"""Run the commands on DICOM DCE: conversion to maps, and radiomics models that use the maps."""

import shutil

import numpy as np
import pytest
from scipy.stats import spearmanr

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.errors import (
    IncompleteSeriesError,
)
from hypercombiner.io.images import read_image, read_stored, write_image
from hypercombiner.quantitative.dce.maps import MAP_NAMES
from hypercombiner.radiomics.model import load_radiomics_model
from hypercombiner_training.cli import main as train
from support.cli import read_report, run_rejected, run_successfully
from support.simulated_dce import simulate_concentration, simulate_signal, write_dce_series

TIMES = np.arange(0, 110, 10.0)
ORIGIN = [-34.5, -34.5, -27]
GRID = Grid(
    (10, 24, 24), np.array([[0, 0, 3, ORIGIN[0]], [0, 3, 0, ORIGIN[1]], [6, 0, 0, ORIGIN[2]], [0, 0, 0, 1]])
)
RECIPE = """
[sampling]
tumour_voxels = 30
benign_voxels = 100
flips = false
[reduction]
anova_share = 1
[tuning]
folds = 2
trees = 10
search_trees = 5
leaf_shares = [0.01]
feature_shares = [1]
[split]
folds = "folds.csv"
[model]
kind = "radiomics"
name = "Perfusion"
licence = "MIT"
training_data = "Simulated."
limits = "A test."
spacing = [2, 2, 2]
stride = [1, 1, 1]
[model.extraction]
kernel_radius = 1
bin_count = 8
filters = ["original"]
feature_names = ["firstorder_Mean"]
[[inputs]]
name = "DCE"
texture = ["ktrans", "ttp"]
classifiers = ["forest"]
"""


def write_case(directory, phantom, centre, seed):
    """Write a case with a tumour at `centre` that is visible only in the DCE."""
    positions = GRID.to_positions(np.moveaxis(np.indices(GRID.shape), 0, -1))
    tumour = np.linalg.norm(positions - centre, axis=-1) < 8
    curves = simulate_signal(
        [simulate_concentration(TIMES, 0.1, 0.3), simulate_concentration(TIMES, 0.6, 0.3)]
    )
    volumes = np.moveaxis(curves[tumour.astype(int)], -1, 0)
    volumes += np.random.default_rng(seed).normal(0, 8, volumes.shape)
    write_dce_series(directory / "dicom", volumes, TIMES, ImagePositionPatient=ORIGIN)
    box = phantom.zones.get_bounding_box(6)
    images = {"t2w": phantom.case.images["t2w"].crop(box), "zones": phantom.zones.crop(box)}
    for name, image in {**images, "lesion": Volume(tumour.astype(np.uint8), GRID)}.items():
        write_image(image, directory / f"{name}.nii")


@pytest.fixture(scope="module")
def root(tmp_path_factory, phantom):
    """Write four cases, train `model` on them, and write a `held-out` case with its tumour on the right."""
    root = tmp_path_factory.mktemp("perfusion")
    for n, name in enumerate(["a", "b", "c", "d", "held-out"]):
        write_case(root / name, phantom, (-10, 4, 0) if name == "held-out" else (10, 2 * n - 4, 0), n)
    header = "case,dicom,t2w,zones,lesion\n"
    for manifest, names in {"cohort": "abcd", "held-out": ["held-out"]}.items():
        rows = (f"{n},{n}/dicom,{n}/t2w.nii,{n}/zones.nii,{n}/lesion.nii\n" for n in names)
        (root / f"{manifest}.csv").write_text(header + "".join(rows))
    (root / "folds.csv").write_text("patient,fold\na,0\nb,1\nc,0\nd,1\n")
    (root / "recipe.toml").write_text(RECIPE)
    assert train([f"{root}/recipe.toml", "--data", f"{root}/cohort.csv", "--out", f"{root}/model"]) == 0
    return root


def get_image_arguments(root):
    return [f"--{name}={root}/held-out/{name}.nii" for name in ("t2w", "zones")]


def test_predictions_from_dicom_and_from_converted_maps_are_equal(root, tmp_path):
    names, study = load_radiomics_model(root / "model").required_images, root / "held-out/dicom"
    assert "ktrans" in names
    predict = ["radiomics", "predict", "--model", root / "model", *get_image_arguments(root)]
    run_successfully(*predict, study, "--out", tmp_path / "direct")
    report = read_report(tmp_path / "direct")
    assert [lesion["side"] for lesion in report["lesions"]] == ["right"]
    assert report["inputs"]["ktrans"]["source"] == "computed from series 10 to 20, 11 time points"
    assert any("population input function" in note for note in report["notes"])

    run_successfully("convert", study, "--out", maps := tmp_path / "maps")
    assert {path.name for path in maps.glob("*.gz")} == {f"{name}.nii.gz" for name in MAP_NAMES}
    map_arguments = [f"--{name}={maps}/{name}.nii.gz" for name in names]
    run_successfully(*predict, *map_arguments, "--out", tmp_path / "files")
    run_successfully(
        "batch", root / "held-out.csv", "--radiomics", root / "model", "--out", tmp_path / "batch"
    )
    direct, *others = (
        read_image(tmp_path / name / "evidence_radiomics.nii.gz").array
        for name in ("direct", "files", "batch/held-out")
    )
    np.testing.assert_allclose(others, [direct] * 2, atol=1e-3)


def test_an_incomplete_dce_stops_only_a_model_that_requires_it(root, tmp_path):
    study = shutil.copytree(root / "held-out/dicom", tmp_path / "study")
    (study / "15-5-4.dcm").unlink()
    command = ["segment", study, *get_image_arguments(root), "--out", tmp_path / "out"]
    error = run_rejected(*command, "--radiomics", root / "model")
    assert isinstance(error, IncompleteSeriesError)
    assert (error.sources[-1], len(error.positions)) == ("series 15", 1)
    assert "DCE" not in run_successfully(*command).stdout


def test_real_ktrans_correlates_with_the_prostatex_map(unpack, real_data, tmp_path):
    run_successfully("convert", unpack("studies/ProstateX-0000-dce"), "--out", tmp_path)
    ktrans = read_stored(tmp_path / "ktrans.nii.gz")
    reference, zones = (
        read_image(real_data / f"studies/labels/ProstateX-0000_{name}.nii.gz") for name in ("ktrans", "zones")
    )
    gland = zones.resample_labels(ktrans.grid).array > 0
    actual, expected = ktrans.array[gland], reference.resample(ktrans.grid).array[gland]
    assert np.isnan(actual).mean() < 0.01
    assert spearmanr(actual, expected, nan_policy="omit").statistic > 0.75
