"""Radiomics models and the user's own evidence, in `segment`, `batch` and `radiomics predict`."""

import numpy as np
import pytest

from hypercombiner.data.volume import Volume
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.io.errors import VoxelValueError
from hypercombiner.io.images import read_image, write_image
from hypercombiner.models.files import ModelFileError
from hypercombiner.radiomics.model import load_radiomics_model
from support.cli import assert_error, read_report, run_rejected, run_successfully
from support.geometry import reorder_axes
from support.tiny_models import TINY_RADIOMICS

RADIOMICS_OPTION = f"--radiomics={TINY_RADIOMICS}"


@pytest.fixture
def build_inputs(phantom_files):
    return lambda *names: [
        f"--{name}={phantom_files / name}.nii.gz" for name in names or ("t2w", "dwi", "adc")
    ]


def read_map(directory, name):
    return read_image(directory / f"{name}.nii.gz").array


def test_predict_maps_the_gland_and_names_its_model(build_inputs, phantom, tmp_path):
    run_successfully("radiomics", "predict", *build_inputs("t2w", "zones"), "--out", tmp_path)
    tumour, gland, report = (
        read_map(tmp_path, "probability"),
        read_map(tmp_path, "zones") > 0,
        read_report(tmp_path),
    )
    assert np.array_equal(tumour, read_map(tmp_path, "evidence_radiomics"))
    assert not tumour[~gland].any()
    assert tumour[gland & phantom.lesions.array].mean() > 0.5 > tumour[gland & ~phantom.lesions.array].mean()
    assert report["rule"]["words"] == "Radiomics"
    assert report["inputs"]["t2w"]["used_by_rule"]
    assert report["models"]["radiomics"] == load_radiomics_model(TINY_RADIOMICS).summary
    assert report["lesions"]
    for lesion in report["lesions"]:
        assert lesion["radiomics"]["shape"]["VoxelVolume"] == pytest.approx(1000 * lesion["volume_ml"], abs=1)
    assert next(iter(report["radiomics"]["features"])) in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.bundled_weights
def test_predict_defaults_to_the_bundled_model_and_reports_its_licence(build_inputs, tmp_path):
    run_successfully("radiomics", "predict", *build_inputs("t2w"), "--out", tmp_path, bundled_weights=True)
    assert "non-commercial" in read_report(tmp_path)["models"]["radiomics"]["licence"]


def test_radiomics_changes_lesions_only_through_a_rule_that_uses_it(build_inputs, tmp_path):
    plain, unused, mixed = (tmp_path / name for name in ("plain", "unused", "mixed"))
    command = ["segment", *build_inputs()]
    run_successfully(*command, "--out", plain)
    run_successfully(*command, RADIOMICS_OPTION, "--out", unused)
    assert np.array_equal(read_map(plain, "probability"), read_map(unused, "probability"))
    assert not read_report(unused)["inputs"]["radiomics"]["used_by_rule"]

    run_successfully(*command, RADIOMICS_OPTION, "--alpha", "dwi=0.75,Radiomics=0.25", "--out", mixed)
    expected = 0.75 * read_map(mixed, "evidence_dwi") + 0.25 * read_map(mixed, "evidence_radiomics")
    np.testing.assert_allclose(read_map(mixed, "probability"), expected, atol=1e-6)
    used = {name for name, entry in read_report(mixed)["inputs"].items() if entry["used_by_rule"]}
    assert used == {"t2w", "dwi", "radiomics"}


def test_batch_accepts_a_radiomics_model(phantom_files, tmp_path):
    (tmp_path / "cohort.csv").write_text(f"case,t2w,psa\na,{phantom_files}/t2w.nii.gz,7\n")
    run_successfully("batch", tmp_path / "cohort.csv", RADIOMICS_OPTION, "--out", tmp_path / "out")
    assert read_map(tmp_path / "out/a", "evidence_radiomics").max() > 0.5


def test_a_rule_can_use_the_users_evidence_in_any_voxel_order(build_inputs, phantom, tmp_path):
    lesions = Volume(phantom.lesions.array.astype(np.uint8), phantom.lesions.grid)
    write_image(reorder_axes(lesions, (2, 0, 1), (True, False, True)), tmp_path / "mine.nrrd")
    options = [f"--evidence=mine={tmp_path}/mine.nrrd", "--alpha=mine=1"]
    run_successfully("segment", *build_inputs(), *options, "--out", tmp_path / "out")
    assert np.array_equal(read_map(tmp_path / "out", "lesions") > 0, phantom.lesions.array)
    assert read_report(tmp_path / "out")["inputs"]["mine"] == {"source": "mine.nrrd", "used_by_rule": True}


@pytest.mark.parametrize(
    ("option", "images", "error_type", "fields"),
    [
        ("--alpha=radiomics=1", ["t2w"], MissingInputError, {"name": "radiomics"}),
        ("--radiomics=absent", ["t2w"], ModelFileError, {"problem": "missing", "sources": ("absent",)}),
        (RADIOMICS_OPTION, ["dwi", "zones"], MissingInputError, {"name": "t2w"}),
        ("--psa=-1", ["t2w"], InvalidValueError, {"name": "psa"}),
        ("--age=nan", ["t2w"], InvalidValueError, {"name": "age"}),
        ("--evidence=../x=lesion.nii.gz", ["t2w"], InvalidValueError, {"name": "evidence"}),
        ("--evidence=adc=lesion.nii.gz", ["t2w"], InvalidValueError, {"name": "evidence"}),
        ("--evidence=mine=adc.nii.gz", ["t2w"], VoxelValueError, {"problem": "range"}),
    ],
)
def test_bad_input_is_rejected_without_output(
    build_inputs, phantom_files, tmp_path, monkeypatch, option, images, error_type, fields
):
    monkeypatch.chdir(phantom_files)
    error = run_rejected("segment", *build_inputs(*images), option, "--out", tmp_path / "out")
    assert_error(error, error_type, **fields)
    assert not (tmp_path / "out").exists()
