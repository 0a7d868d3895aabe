import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.errors import (
    FileFormatError,
    GeometryError,
    IncompleteSeriesError,
    SliceGeometryError,
)
from support.errors import expect_error
from support.filesystem import create_symlink


def read_series(directory):
    return load_case(CaseFiles(images={"t2w": directory})).images["t2w"]


@settings(max_examples=20)
@given(angles=st.tuples(*[st.integers(-180, 180)] * 3), step=st.sampled_from([-3.3, 0.8, 4]))
def test_any_orientation_and_slice_order_reads_as_in_simpleitk(tmp_path_factory, write_series, angles, step):
    axes, directory = (
        Rotation.from_euler("xyz", angles, degrees=True).as_matrix(),
        tmp_path_factory.mktemp("dicom"),
    )

    def edit_slice(dataset, k):
        dataset.ImageOrientationPatient = [f"{value:.6f}" for value in axes[:2].ravel()]
        dataset.ImagePositionPatient = [f"{value:.4f}" for value in axes[2] * step * k + (10, -20, 30)]

    write_series(directory, 1, "t2w", edit=edit_slice, SliceThickness=9)
    expected = Volume.from_sitk(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))))
    volume = read_series(directory)
    np.testing.assert_array_equal(volume.array, expected.array)
    np.testing.assert_allclose(volume.grid.corners, expected.grid.corners, atol=1e-3)


def test_each_slice_has_its_own_rescale(tmp_path, write_series):
    def edit_slice(dataset, k):
        dataset.RescaleSlope, dataset.RescaleIntercept = f"{k + 1}e-6", f"-{k}e-6"

    write_series(tmp_path, 1, "t2w", edit=edit_slice)
    expected = [((100 + k) * (k + 1) - k) * 1e-6 for k in range(5)]
    np.testing.assert_allclose(read_series(tmp_path).array[:, 0, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("keyword", ["RescaleSlope", "RescaleIntercept"])
def test_a_rescale_that_would_overflow_is_rejected(tmp_path, write_series, keyword):
    write_series(tmp_path, 1, "t2w", edit=lambda dataset, k: k == 2 and setattr(dataset, keyword, "1e38"))
    with expect_error(FileFormatError, "1-02.dcm", problem="corrupt"):
        read_series(tmp_path)


@pytest.mark.parametrize("signed", [0, 1])
@pytest.mark.parametrize("encoding", ["plain", "rle", "deflated"])
def test_stored_values_read_as_in_pydicom(tmp_path, write_series, signed, encoding):
    def edit_slice(dataset, k):
        dataset.PixelRepresentation = signed
        dataset.PixelData = np.random.default_rng(k).bytes(48)  # also sets the unused bits
        if encoding == "rle":
            dataset.compress(uid.RLELossless)
        elif encoding == "deflated":
            dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian

    paths = write_series(tmp_path, 1, "t2w", edit=edit_slice)
    np.testing.assert_array_equal(
        read_series(tmp_path).array, [pydicom.dcmread(p).pixel_array for p in paths]
    )


@pytest.mark.parametrize("index", [0, -1])
def test_an_end_slice_truncated_at_any_length_is_reported(tmp_path, write_series, index):
    path = write_series(tmp_path, 1, "t2w", slices=3)[index]
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with expect_error(FileFormatError, path, problem="corrupt", path=str(path)):
            load_case(CaseFiles(tmp_path))


def test_a_truncated_compressed_slice_is_reported(tmp_path, write_series):
    path = write_series(tmp_path, 1, "t2w", edit=lambda dataset, _: dataset.compress(uid.RLELossless))[-1]
    path.write_bytes(path.read_bytes()[:-30])
    with expect_error(FileFormatError, problem="corrupt", path=str(path)):
        read_series(tmp_path)


def test_an_overwritten_slice_is_detected_by_its_file_name(tmp_path, small_study):
    small_study["adc"][-1].write_text("junk" * 100)
    with expect_error(FileFormatError, problem="corrupt", path=str(small_study["adc"][-1])):
        load_case(CaseFiles(tmp_path))


def test_a_slice_with_a_corrupt_series_uid_is_reported(tmp_path, small_study):
    path = small_study["t2w"][-1]
    path.write_bytes(path.read_bytes().replace(b"1.2.3.1\0", b"1.2\xf3\x01.1\0"))
    with expect_error(FileFormatError, problem="corrupt", path=str(path)):
        load_case(CaseFiles(tmp_path))


def test_a_completely_damaged_series_is_not_reported_as_absent(tmp_path, write_series):
    write_series(tmp_path / "a", 1, "t2w")
    write_series(tmp_path / "c", 2, "t2w", EchoTime=10)
    for path in write_series(tmp_path / "c", 3, "adc"):
        path.write_bytes(path.read_bytes()[:-10])
    with expect_error(FileFormatError, problem="corrupt", path=str(tmp_path / "c/3-00.dcm")):
        load_case(CaseFiles(tmp_path))


def test_damage_to_an_unused_series_is_ignored(tmp_path, small_study, write_series):
    path = write_series(tmp_path, 8, "t2w", EchoTime=10)[0]
    path.write_bytes(path.read_bytes()[:-10])
    write_series(tmp_path / "t1", 9, "t2w", EchoTime=10)[0].write_bytes(b"")
    assert load_case(CaseFiles(tmp_path)).modalities == ("t2w", "dwi", "adc")


@pytest.mark.usefixtures("ignore_leaked_resources")
def test_unrelated_files_are_ignored_and_a_duplicate_is_used_once(tmp_path, small_study):
    expected = load_case(CaseFiles(tmp_path))
    FileSet().write(tmp_path)
    for name, text in {
        "README.txt": "hello",
        "LOCKFILE": "",
        "cache.bin": "\x08\0\0\0" + "x" * 200,
        "._1-00.dcm": "x",
        ".DS_Store": "\0" * 200,
    }.items():
        (tmp_path / name).write_text(text)
    shutil.copyfile(small_study["t2w"][1], tmp_path / "copy")
    create_symlink(tmp_path / "loop", tmp_path)
    case = load_case(CaseFiles(tmp_path))
    assert case.sources == expected.sources
    np.testing.assert_array_equal(case.images["t2w"].array, expected.images["t2w"].array)
    assert case.notes == (
        "series 1 has duplicate slices, at 3.0 mm along the slice direction; each was used once.",
    )


def test_different_images_at_one_position_are_rejected(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "t2w", slices=1, SeriesInstanceUID="1.2.3.1")
    with expect_error(SliceGeometryError, "1-00.dcm", "2-00.dcm", problem="duplicate"):
        read_series(tmp_path)


@pytest.mark.parametrize(
    ("indices", "positions"), [([1], (3.0,)), ([2, 3], (6.0, 9.0)), ([1, 3, 5], (3.0, 9.0, 15.0))]
)
def test_the_positions_of_missing_slices_are_reported(tmp_path, write_series, indices, positions):
    paths = write_series(tmp_path, 1, "t2w", slices=7, SpacingBetweenSlices=3)
    for index in indices:
        paths[index].unlink()
    with expect_error(IncompleteSeriesError, *positions, problem="gap", positions=positions):
        read_series(tmp_path)


def test_a_single_slice_is_rejected(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w", slices=1)
    with expect_error(IncompleteSeriesError, "series 1", problem="single_slice"):
        read_series(tmp_path)


def test_an_end_slice_that_only_lower_b_values_have_is_reported(tmp_path, small_study):
    small_study["dwi"][-1].unlink()
    with expect_error(IncompleteSeriesError, problem="gap", positions=(12,)):
        load_case(CaseFiles(tmp_path))


def test_an_end_slice_that_only_the_dwi_has_gets_a_note(tmp_path, small_study):
    small_study["adc"][0].unlink()
    assert "an end slice may be missing" in load_case(CaseFiles(tmp_path)).notes[0]


@pytest.mark.parametrize(
    ("keyword", "value", "error_type", "problem", "location"),
    [
        ("ImagePositionPatient", [-2, -3, 7], SliceGeometryError, "spacing", "1-02.dcm"),
        ("ImagePositionPatient", [0, -3, 6], SliceGeometryError, "spacing", "1-02.dcm"),
        ("ImagePositionPatient", None, GeometryError, "orientation", "1-02.dcm"),
        ("ImageOrientationPatient", [-1, 0, 0, 0, 1, 0], SliceGeometryError, "not_parallel", "series 1"),
        ("PixelSpacing", [0.6, 0.6], SliceGeometryError, "size", "1-02.dcm"),
    ],
)
def test_irregular_grids_are_rejected(tmp_path, write_series, keyword, value, error_type, problem, location):
    write_series(tmp_path, 1, "t2w", edit=lambda dataset, k: k == 2 and setattr(dataset, keyword, value))
    with expect_error(error_type, location, problem=problem):
        load_case(CaseFiles(tmp_path))
