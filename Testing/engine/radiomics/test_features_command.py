import re
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from hypercombiner.cli import format_error
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import FileAccessError, InputError, InvalidValueError, LimitExceededError
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image, read_stored, write_image
from hypercombiner.radiomics.errors import ImageError, MaskError, TooManyLevelsError
from hypercombiner.radiomics.extract import feature_maps
from hypercombiner.radiomics.families import FEATURES
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.reporting.feature_maps import MAX_LESIONS
from hypercombiner.utils.output_directory import InputOverwriteError, OverwriteError, ResultKindError
from support.cli import read_csv, read_report, run_rejected, run_successfully

GRID = Grid((6, 20, 24), np.array([[0, 0, -0.5, 4], [0, 0.5, 0, 7], [3, 0, 0, 1], [0, 0, 0, 1]]))
IMAGE = np.random.default_rng(0).uniform(0, 1500, GRID.shape).astype(np.float32)
LABELS = np.zeros(GRID.shape, np.uint8)
LABELS[4, 15, 20] = LABELS[1:3, 2:6, 3:8] = 1
LABELS[1:4, 6:9, 3:9] = 2  # Adjacent to label 1.
MEAN = ("--features", "firstorder_Mean")


def export_maps(*arguments):
    return run_successfully("radiomics", "features", *arguments, "--out", "out")


def get_error(*arguments):
    return run_rejected("radiomics", "features", *arguments, "--out", "out")


def write_array(name, array, grid=GRID):
    write_image(Volume(array, grid), Path(name))


def read_shapes():
    return [{name: float(cell) for name, cell in row.items()} for row in read_csv("out/shape.csv")]


def read_outputs():
    return {file.name: file.read_bytes() for file in Path("out").iterdir()}


@pytest.fixture(autouse=True)
def _input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_array("image.nii", IMAGE)
    write_array("mask.nrrd", LABELS)


def test_every_feature_is_mapped_by_default():
    export_maps("image.nii", "mask.nrrd")
    assert read_outputs().keys() == {
        "report.json",
        "shape.csv",
        *(f"original_{name}.nii.gz" for name in FEATURES),
    }
    settings = Extraction(**read_report("out")["settings"])
    assert settings == Extraction()
    assert read_report("out")["binning"] == {"original": {"width": 30, "count": None}}
    for name, expected in feature_maps(Volume(IMAGE, GRID), Volume(LABELS, GRID), settings):
        actual = read_stored(Path(f"out/{name}.nii.gz"))
        np.testing.assert_array_equal(actual.array, expected.array)
        np.testing.assert_allclose(actual.grid.affine, GRID.affine)


def test_each_connected_component_of_each_label_has_a_shape_row():
    export_maps("image.nii", "mask.nrrd", *MEAN)
    actual = [
        (row["lesion"], row["label"], row["original_shape_VoxelVolume"] / 0.75) for row in read_shapes()
    ]
    assert actual == [(1, 1, 40), (2, 1, 1), (3, 2, 54)]
    assert [read_shapes()[1][f"centre_{axis}_mm"] for axis in "lps"] == GRID.to_positions(
        (4, 15, 20)
    ).tolist()


def test_options_select_the_label_filters_and_features():
    options = "--label 2 --filters log lbp-2D --log-sigmas 0.5 --features ngtdm glcm_Idm --bin-count 9"
    export_maps("image.nii", "mask.nrrd", *options.split())
    assert len(read_outputs()) == 2 + 2 * 6
    assert read_report("out")["binning"]["lbp-2D"] == {"width": None, "count": 9}
    assert [row["label"] for row in read_shapes()] == [2]
    actual = read_image(Path("out/log-sigma-0-5-mm-3D_glcm_Idm.nii.gz"))
    np.testing.assert_array_equal(actual.array > 0, LABELS == 2)


def test_options_override_a_parameter_file():
    Path("p.yaml").write_text("imageType: {Original: {binCount: 4}}\nvoxelSetting: {initValue: nan}")
    export_maps("image.nii", "mask.nrrd", "--params", "p.yaml", "--bin-width", 100, *MEAN)
    assert (
        read_report("out")["settings"]["kernel_radius"],
        read_report("out")["binning"]["original"]["width"],
    ) == (1, 100)
    actual = read_stored(Path("out/original_firstorder_Mean.nii.gz"))
    np.testing.assert_array_equal(np.isnan(actual.array), LABELS != 1)


def test_nan_voxels_and_mask_voxels_outside_the_image_are_noted():
    with_nan = Volume(np.where(LABELS == 2, np.nan, IMAGE), GRID).crop(np.s_[0:4, 0:20, 0:24])
    write_array("image.nii", with_nan.array, with_nan.grid)
    result = export_maps("image.nii", "mask.nrrd", *MEAN)
    outside_note, nan_note = read_report("out")["notes"]
    assert "1 of the mask's 95 voxels" in outside_note
    assert "54 NaN or infinite voxels" in nan_note
    assert nan_note in result.stdout
    actual = read_stored(Path("out/original_firstorder_Mean.nii.gz"))
    np.testing.assert_array_equal(np.isnan(actual.array), np.isnan(with_nan.array))


def test_dicom_series_is_mapped_on_its_grid(study, real_data):
    lesion = real_data / "studies/labels/ProstateX-0000_lesion.nii.gz"
    assert get_error(study("0000"), lesion, *MEAN).name == "image_path"
    export_maps(study("0000") / "series-4", lesion, *MEAN)
    t2w = load_case(CaseFiles(study("0000"))).images["t2w"]
    ((name, expected),) = feature_maps(t2w, read_image(lesion), Extraction(feature_names=MEAN[1:]))
    actual = read_image(Path(f"out/{name}.nii.gz"))
    np.testing.assert_array_equal(actual.array, expected.array)
    np.testing.assert_allclose(actual.grid.affine, t2w.grid.affine, atol=1e-3)


@pytest.mark.parametrize("inside", [LABELS > 0, IMAGE > 1400, IMAGE >= 0], ids=["lesions", "specks", "all"])
def test_simpleitk_nibabel_and_zlib_read_the_maps(inside):
    write_image(Volume(inside, GRID), Path("inside.nii"))
    Path("point.yaml").write_text("voxelSetting: {initValue: -1}")
    export_maps("image.nii", "inside.nii", "--params", "point.yaml", *MEAN)
    settings = Extraction(kernel_radius=1, feature_names=("firstorder_Mean",))
    ((name, expected),) = feature_maps(Volume(IMAGE, GRID), Volume(inside, GRID), settings, outside=-1)
    path = Path(f"out/{name}.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), expected.array)
    np.testing.assert_array_equal(nibabel.load(path).get_fdata().T, expected.array)
    assert zlib.decompress(path.read_bytes(), wbits=31).endswith(expected.array.tobytes())


@pytest.mark.parametrize(
    ("arguments", "error_type", "fields"),
    [
        ("image.nii empty.nii", MaskError, {"sources": ("empty.nii",), "problem": "empty"}),
        ("image.nii far.nii", MaskError, {"sources": ("far.nii",), "problem": "no_overlap"}),
        ("mask.nrrd image.nii", MaskError, {"sources": ("image.nii",), "problem": "labels"}),
        ("none.nii mask.nrrd", InputError, {"sources": ("none.nii",)}),
        ("image.nii mask.nrrd --label 3", InvalidValueError, {"sources": ("mask.nrrd",), "option": "label"}),
        (
            "image.nii mask.nrrd --bin-width 1e-9",
            TooManyLevelsError,
            {"sources": ("image.nii", "original image")},
        ),
        ("image.nii mask.nrrd --filters original log --log-sigmas 50", ImageError, {"problem": "too_small"}),
        ("image.nii mask.nrrd --params none.yaml", FileAccessError, {"sources": ("none.yaml",)}),
    ],
)
def test_invalid_input_is_rejected_without_output(arguments, error_type, fields):
    write_array("empty.nii", LABELS * 0)
    write_array("far.nii", LABELS, Grid(GRID.shape, GRID.affine + np.eye(4, k=3) * 500))
    error = get_error(*arguments.split())
    assert isinstance(error, error_type)
    assert fields.items() <= vars(error).items()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "option",
    [
        "--label 0",
        "--kernel-radius 100000",
        "--bin-width nan",
        "--bin-count 5000",
        "--filters square",
        "--features glcm_contrast",
        "--log-sigmas 2",
    ],
)
def test_invalid_option_is_rejected_by_flag_without_output(option):
    flag, value = option.split()
    error = get_error("image.nii", "mask.nrrd", flag, value)
    assert isinstance(error, InvalidValueError)
    assert error.name == flag.removeprefix("--").replace("-", "_")
    assert flag in format_error(error)
    assert not Path("out").exists()


def test_misspelt_feature_gets_a_suggestion():
    assert "glcm_Contrast" in get_error("image.nii", "mask.nrrd", "--features", "glcm_contrast").reason


def test_constant_image_has_no_texture_and_nan_image_is_rejected():
    write_array("flat.nii", np.full_like(IMAGE, 7))
    export_maps("flat.nii", "mask.nrrd", "--features", "glcm_Contrast", "firstorder_Mean")
    contrast, mean = (
        read_image(Path(f"out/original_{n}.nii.gz")) for n in ("glcm_Contrast", "firstorder_Mean")
    )
    assert not contrast.array.any()
    assert (mean.array == 7 * (LABELS > 0)).all()
    write_array("nan.nii", IMAGE * np.nan)
    before = read_outputs()
    error = get_error("nan.nii", "mask.nrrd", *MEAN)
    assert (error.sources, error.problem) == (("nan.nii",), "undefined")
    assert read_outputs() == before


def test_image_given_as_the_mask_is_rejected():
    shape = 20, 20, 20
    write_array(
        "scan.nii",
        np.random.default_rng(0).integers(1500, size=shape, dtype=np.int16),
        Grid(shape, GRID.affine),
    )
    error = get_error("mask.nrrd", "scan.nii")
    assert (type(error), error.limit) == (LimitExceededError, MAX_LESIONS)


def test_rerun_replaces_only_unedited_results():
    export_maps("image.nii", "mask.nrrd", *MEAN)
    Path("out/mine.txt").write_text("notes")
    export_maps("image.nii", "mask.nrrd", "--features", "glcm_Id")
    assert read_outputs().keys() == {"mine.txt", "original_glcm_Id.nii.gz", "report.json", "shape.csv"}
    before = read_outputs()
    assert isinstance(get_error("out/original_glcm_Id.nii.gz", "mask.nrrd", *MEAN), InputOverwriteError)
    assert read_outputs() == before
    Path("out/shape.csv").write_text("edited")
    assert isinstance(get_error("image.nii", "mask.nrrd", *MEAN), OverwriteError)
    assert read_outputs() == before | {"shape.csv": b"edited"}


def test_segmentation_results_are_not_overwritten():
    Path("out").mkdir()
    Path("out/report.json").write_text('{"files": {}}')
    assert isinstance(get_error("image.nii", "mask.nrrd", *MEAN), ResultKindError)


def test_documented_examples_run():
    write_array("t2w.nii.gz", IMAGE)
    write_array("zones.nii.gz", LABELS)
    manual = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[3] / "docs").glob("*.md"))
    (example,) = [
        code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "feature_maps(" in code
    ]
    exec(example, {})
    assert read_image(Path("original_glcm_Contrast.nii.gz")).array[LABELS == 2].all()
    for text in re.findall(r"```yaml\n(imageType:.*?)```", manual, re.S):
        Path("params.yaml").write_text(text)
        export_maps("t2w.nii.gz", "zones.nii.gz", "--params", "params.yaml")


def test_parameter_file_with_several_image_types_is_mapped():
    Path("params.yaml").write_text(
        "imageType: {Original: {}, LoG: {sigma: [1.0], binWidth: 10}, LBP3D: {binCount: 32}}\n"
        "featureClass: {glcm: [Contrast]}\nvoxelSetting: {kernelRadius: 4, initValue: .nan}"
    )
    export_maps("image.nii", "mask.nrrd", "--params", "params.yaml")
    images = ["original", "log-sigma-1-0-mm-3D", "lbp-3D-m1", "lbp-3D-m2", "lbp-3D-k"]
    assert list(read_report("out")["binning"]) == images
