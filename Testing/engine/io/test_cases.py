import errno
import itertools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import (
    FileAccessError,
    InvalidValueError,
    MissingInputError,
)
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.errors import (
    GeometryError,
    SelectionError,
    VoxelValueError,
)
from hypercombiner.io.images import write_image
from support.errors import expect_error
from support.filesystem import create_symlink

VALUES = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
ZONES = VALUES % 3


@pytest.fixture
def save_image(tmp_path):
    def write_file(name, array=VALUES, origin=(0, 0, 0), axes=None):
        affine = np.eye(4)
        affine[:3] = np.column_stack([np.eye(3) if axes is None else axes, origin])
        write_image(Volume(array, Grid(array.shape, affine)), path := tmp_path / f"{name}.nii.gz")
        return path

    return write_file


def test_any_subset_of_modalities_loads_with_its_intensities(save_image):
    for names in (subset for n in (1, 2, 3) for subset in itertools.combinations(("t2w", "dwi", "adc"), n)):
        case = load_case(
            CaseFiles(None, {name: save_image(name) for name in names[::-1]}, save_image("zones", ZONES))
        )
        assert case.modalities == names
        assert case.sources == {name: f"{name}.nii.gz" for name in (*names, "zones")}
        np.testing.assert_array_equal(case.images[names[0]].array, VALUES)
        np.testing.assert_array_equal(case.zones.array, ZONES.astype(np.uint8), strict=True)


@pytest.mark.parametrize("name", ["adc", "pet"])
def test_zones_are_required_without_t2w(save_image, name):
    with expect_error(MissingInputError, name="t2w", option="zones"):
        load_case(CaseFiles(images={name: save_image(name)}))


def test_non_finite_voxels_become_zero_with_a_note(save_image):
    values = VALUES.copy()
    values[1, 1, :3] = np.nan, np.inf, -np.inf
    case = load_case(CaseFiles(images={"t2w": save_image("t2w"), "adc": save_image("adc", values)}))
    assert case.images["adc"].array[1, 1, :3].tolist() == [0, 0, 0]
    assert case.notes == ("ADC: 3 NaN or infinite voxels count as missing data.",)


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_constant_images_are_rejected(save_image, value):
    path = save_image("adc", np.full_like(VALUES, value))
    with expect_error(VoxelValueError, "ADC", problem="constant", sources=(str(path),)):
        load_case(CaseFiles(images={"t2w": save_image("t2w"), "adc": path}))


@pytest.mark.parametrize(
    ("labels", "problem", "value"),
    [(ZONES * 2, "label", 4), (ZONES / 2, "label", 0.5), (-ZONES, "label", -1), (ZONES * 0, "no_labels", 0)],
)
def test_zones_must_have_labels_one_and_two(save_image, labels, problem, value):
    path = save_image("zones", labels)
    with expect_error(VoxelValueError, path, value, problem=problem):
        load_case(CaseFiles(None, {"t2w": save_image("t2w")}, path))


@pytest.mark.parametrize("offset", [-0.1, 0.1])
def test_evidence_must_be_a_probability(save_image, offset):
    path = save_image("custom", ZONES / 2 + offset)
    with expect_error(VoxelValueError, problem="range", sources=(str(path),)):
        load_case(CaseFiles(images={"t2w": save_image("t2w")}, evidence={"custom": path}))


def test_one_file_cannot_be_two_modalities(save_image, tmp_path):
    create_symlink(tmp_path / "link.nii.gz", path := save_image("t2w"))
    with expect_error(SelectionError, "T2W", "ADC", problem="duplicate"):
        load_case(CaseFiles(images={"t2w": path, "adc": tmp_path / "link.nii.gz"}))


def test_images_and_zones_must_overlap_the_first_image(save_image):
    t2w, far = save_image("t2w"), save_image("far", ZONES, origin=(4.1, 0, 0))
    load_case(CaseFiles(images={"t2w": t2w, "adc": save_image("near", origin=(3.9, 0, 0))}))
    for files in (CaseFiles(None, {"t2w": t2w, "adc": far}), CaseFiles(None, {"t2w": t2w}, far)):
        with expect_error(GeometryError, far, t2w, problem="overlap"):
            load_case(files)


def test_oblique_slabs_with_overlapping_bounding_boxes_do_not_overlap(save_image):
    axes = Rotation.from_euler("z", 45, degrees=True).as_matrix() * (1, 20, 20)
    images = {"t2w": save_image("t2w", axes=axes), "adc": save_image("adc", origin=axes[:, 0] * 5, axes=axes)}
    with expect_error(GeometryError, problem="overlap"):
        load_case(CaseFiles(images=images))


def test_an_image_file_overrides_an_incomplete_series_of_the_study(tmp_path, small_study, save_image):
    small_study["adc"][2].unlink()
    case = load_case(CaseFiles(tmp_path, {"adc": save_image("mine", origin=(-2, -3, 0))}))
    assert case.sources == {
        "t2w": "series 1, 5 slices",
        "dwi": "series 2, b = 1400, 5 slices",
        "adc": "an image file",
    }


def test_a_specified_series_is_used_as_given_but_only_for_one_modality(tmp_path, write_series):
    write_series(tmp_path / "t2w", 1, "t2w")
    write_series(tmp_path / "odd", 2, "t2w", EchoTime=10)
    assert "does not look like" in load_case(CaseFiles(tmp_path, {"adc": tmp_path / "odd"})).notes[-1]
    with expect_error(SelectionError, "T2W", "DWI", problem="duplicate"):
        load_case(CaseFiles(tmp_path, {"dwi": tmp_path / "t2w"}))


def test_paths_of_the_wrong_type_are_rejected(tmp_path, small_study):
    with expect_error(FileAccessError, tmp_path / "absent", errno=errno.ENOENT):
        load_case(CaseFiles(tmp_path / "absent"))
    (tmp_path / "empty").mkdir()
    single_file = small_study["t2w"][0]
    for files, path, problem in [
        (CaseFiles(tmp_path / "empty"), tmp_path / "empty", "no_dicom"),
        (CaseFiles(single_file), single_file, "single_file"),
        (CaseFiles(images={"t2w": single_file}), single_file, "single_file"),
        (CaseFiles(images={"t2w": tmp_path}), tmp_path, "ambiguous"),
    ]:
        with expect_error(SelectionError, problem=problem, sources=(str(path),)):
            load_case(files)


def test_series_numbers_must_refer_to_existing_dicom_series(tmp_path, small_study, save_image):
    with expect_error(SelectionError, "series 9", [1, 2, 3], problem="not_found", option="series"):
        load_case(CaseFiles(tmp_path, series={"t2w": 9}))
    with expect_error(InvalidValueError, name="series", option="series"):
        load_case(CaseFiles(images={"t2w": save_image("t2w")}, series={"t2w": 1}))
