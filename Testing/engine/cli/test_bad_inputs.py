"""Invalid images, options, rules and models."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from hypercombiner.data.checks import SequenceTypeError, UnusableImageError
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.io.errors import FileFormatError, GeometryError, VoxelValueError
from hypercombiner.io.images import read_image, write_image
from hypercombiner.models.files import ModelFileError
from hypercombiner.rules import preset, save_rule
from hypercombiner.rules.serialization import RuleFileError
from hypercombiner.utils.output_directory import read_verified_report
from support.cli import assert_error, read_csv, run_rejected
from support.filesystem import snapshot_directory
from support.geometry import move_volume
from support.tiny_cohort import GRID, make_case, write_case
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS, TINY_SIGNIFICANCE

CASE = make_case(0)


def write_constant(path, value):
    write_image(Volume(np.full(GRID.shape, value, np.float32), GRID), path)


def write_zeros(path, size, *pixel_type):
    sitk.WriteImage(sitk.Image(size, *pixel_type), path)


def write_skewed(path):
    affine = GRID.affine.copy()
    affine[0, 1] += 0.1 * GRID.spacing[1]
    write_image(Volume(CASE["t2w"].array, Grid(GRID.shape, affine)), path)


# The error type, its `problem`, and a function that replaces a valid image.
INVALID_IMAGES = [
    (GeometryError, "2d", lambda path: write_zeros(path, [28, 28], sitk.sitkInt16)),
    (GeometryError, "4d", lambda path: write_zeros(path, [28, 28, 12, 3], sitk.sitkInt16)),
    (GeometryError, "skew", write_skewed),
    (FileFormatError, "pixel_type", lambda path: write_zeros(path, [28, 28, 12], sitk.sitkVectorUInt8, 3)),
    (FileFormatError, "truncated", lambda path: path.write_bytes(path.read_bytes()[:5000])),
    (FileFormatError, "empty", lambda path: path.write_bytes(b"")),
    (VoxelValueError, "constant", lambda path: write_constant(path, 7)),
    (VoxelValueError, "constant", lambda path: write_constant(path, np.nan)),
]
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "unrelated": lambda data: json.dumps({"a": [1]}).encode(),
}


@pytest.fixture
def case(tmp_path):
    write_case(tmp_path / "cohort/case", CASE)
    return tmp_path / "cohort/case"


def build_segment_command(case):
    return ["segment", *(f"--{name}={case / name}.nii" for name in ("t2w", "dwi", "adc", "zones"))]


@pytest.mark.parametrize(("error_type", "problem", "write_invalid"), INVALID_IMAGES)
@pytest.mark.parametrize("name", ["t2w", "adc"])
def test_every_command_names_an_invalid_image(
    run_command, expect_rejection, case, tmp_path, name, error_type, problem, write_invalid
):
    write_invalid(path := case / f"{name}.nii")
    commands = [["radiomics", "features", path, case / "lesion.nii"]] if problem != "constant" else []
    commands += [["radiomics", "predict", *build_segment_command(case)[1:]], build_segment_command(case)]
    for command in commands:
        error = expect_rejection(command, tmp_path / "new/out")
        assert_error(error, error_type, problem=problem, sources=(str(path),))
        assert not (tmp_path / "new").exists()
    assert run_command(["batch", case.parent], tmp_path / "batch").status == 1
    (row,) = read_csv(tmp_path / "batch/summary.csv")
    assert (row["status"], row["message"]) == ("failed", f"<{name}>: {error.reason}")


def test_a_few_non_finite_voxels_are_noted_and_reach_no_map(expect_success, case, tmp_path):
    expect_success(build_segment_command(case), tmp_path / "finite")
    for name in ("t2w", "dwi", "adc"):
        array = CASE[name].array.copy()
        array.flat[::97], array[6, 14, 14] = np.nan, np.inf
        write_image(Volume(array, GRID), case / f"{name}.nii")
    expect_success(build_segment_command(case), tmp_path / "out")
    report, expected = read_verified_report(tmp_path / "out"), read_verified_report(tmp_path / "finite")
    assert sum("NaN or infinite" in note for note in report["notes"]) == 3
    expected_centre = expected["lesions"][0]["centre_lps_mm"]
    assert report["lesions"][0]["centre_lps_mm"] == pytest.approx(expected_centre, abs=1)
    assert all(np.isfinite(nibabel.load(path).get_fdata()).all() for path in tmp_path.glob("out/*.gz"))


def test_direction_cosines_rounded_to_three_decimals_give_the_same_lesion(expect_success, case, tmp_path):
    tilted = {name: move_volume(volume, degrees=(14, -6, 4)) for name, volume in CASE.items()}
    affine = tilted["t2w"].grid.affine.copy()
    affine[:3, :3] = (affine[:3, :3] / GRID.spacing).round(3) * GRID.spacing
    rounded = {name: Volume(volume.array, Grid(GRID.shape, affine)) for name, volume in CASE.items()}
    for name, volumes in {"exact": tilted, "rounded": rounded}.items():
        write_case(case, volumes)
        expect_success(build_segment_command(case), tmp_path / name)
    actual, expected = (read_image(tmp_path / name / "lesions.nii.gz") for name in ("rounded", "exact"))
    assert (actual.array != expected.array).sum() < 0.05 * expected.array.sum()
    read_by_itk = Volume.from_sitk(sitk.ReadImage(tmp_path / "rounded/lesions.nii.gz"))
    np.testing.assert_allclose(actual.grid.affine, affine, atol=1e-5)
    np.testing.assert_allclose(read_by_itk.grid.corners, actual.grid.corners, atol=0.05)


@pytest.mark.parametrize(
    "files",
    [{"dwi": "adc", "adc": "dwi"}, {"dwi": "adc"}, {"adc": "dwi"}],
    ids=["both", "ADC as DWI", "DWI as ADC"],
)
def test_swapped_diffusion_images_are_rejected(expect_rejection, phantom_files, tmp_path, files):
    names = {"t2w": "t2w", "zones": "zones"} | files
    options = [f"--{option}={phantom_files / name}.nii.gz" for option, name in names.items()]
    error = expect_rejection(["segment", *options], tmp_path / "out")
    assert "swapped" in error.reason
    assert isinstance(error, SequenceTypeError | UnusableImageError)
    assert not snapshot_directory(tmp_path)


@pytest.mark.parametrize(
    ("shift_mm", "error_type", "problem"),
    [(400, GeometryError, "overlap"), (20, UnusableImageError, "coverage")],
)
def test_a_displaced_image_is_rejected(expect_rejection, case, tmp_path, shift_mm, error_type, problem):
    write_image(move_volume(CASE["dwi"], shift=(0, 0, shift_mm)), path := case / "dwi.nii")
    error = expect_rejection(build_segment_command(case), tmp_path / "out")
    assert_error(error, error_type, problem=problem)
    assert str(path) in error.sources[0]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("content", ["noise", "thigh"])
def test_a_scan_without_a_prostate_is_rejected(phantom, tmp_path, content):
    t2w = phantom.case.images["t2w"]
    noise = Volume(np.random.default_rng(0).random(t2w.grid.shape), t2w.grid)
    slice_count, row_count, _ = t2w.grid.shape
    thigh = t2w.crop(np.s_[0:slice_count, 0:row_count, 0 : phantom.zones.get_bounding_box(3)[2].start])
    write_image(noise if content == "noise" else thigh, path := tmp_path / "t2w.nii")
    error = run_rejected("segment", "--t2w", path, "--out", tmp_path / "out")
    assert_error(error, UnusableImageError, problem="no_gland")
    assert str(path) in error.sources[0]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "error_type", "fields"),
    [
        (["--rule", "256"], InvalidValueError, {"name": "number", "sources": ("--rule 256",)}),
        (["--alpha", "0.9,0.9,0.9"], InvalidValueError, {"name": "alpha", "problem": "sum"}),
        (["--alpha", "t2w=0.6,pet=0.4"], MissingInputError, {"name": "pet"}),
        (["--threshold", "nan"], InvalidValueError, {"name": "threshold"}),
        (["--point", "0", "nan", "0"], InvalidValueError, {"name": "point"}),
        (["--significance", ""], InvalidValueError, {"name": "significance"}),
        (["--model", "absent"], ModelFileError, {"problem": "missing", "sources": ("absent",)}),
    ],
)
def test_an_invalid_option_is_rejected(expect_rejection, tmp_path, options, error_type, fields):
    assert_error(expect_rejection("segment", tmp_path / "new/out", *options), error_type, **fields)
    assert not snapshot_directory(tmp_path)


def test_segment_without_images_is_rejected(expect_rejection, tmp_path):
    assert_error(expect_rejection(["segment"], tmp_path), MissingInputError, name="images")


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    ("option", "model"),
    [
        ("--rule", None),
        ("--model", TINY_MODELS / "lesions.safetensors"),
        ("--radiomics", TINY_RADIOMICS),
        ("--significance", TINY_SIGNIFICANCE),
    ],
)
def test_a_corrupt_rule_or_model_is_rejected_before_any_case(
    expect_rejection, tmp_path, option, model, corruption
):
    path = tmp_path / "mine"
    if model:
        shutil.copyfile(model, path)
    else:
        save_rule(preset("pirads", ("t2w", "dwi", "adc")), path)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    for command in ["segment", "batch"] + ["evaluate"] * (option != "--significance"):
        error = expect_rejection(command, tmp_path / "new/out", option, path)
        assert_error(error, ModelFileError if model else RuleFileError, sources=(str(path),))
        assert list(snapshot_directory(tmp_path)) == ["mine"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_case_with_a_corrupt_completion_marker_runs_again(expect_success, inputs, tmp_path, corruption):
    command = ["batch", inputs / "one.csv"]
    expect_success(command, tmp_path)
    before, marker = snapshot_directory(tmp_path), tmp_path / "p0/.finished"
    marker.write_bytes(CORRUPTIONS[corruption](marker.read_bytes()))
    expect_success(command, tmp_path)
    assert snapshot_directory(tmp_path) == before
