import nibabel
import numpy as np
import pytest
from pydicom import uid

from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.errors import IncompleteSeriesError, SelectionError, SliceGeometryError
from support.cli import assert_error, read_report, run_cli
from support.simulated_dicom import (
    ADC,
    GRID,
    T2W,
    make_adc_series,
    make_dwi_series,
    make_series,
    make_t2w_series,
    save_series,
)

PET_TAGS = {"Modality": "PT", "SOPClassUID": uid.PositronEmissionTomographyImageStorage}


@pytest.fixture
def dicom_paths(tmp_path):
    t2w = make_t2w_series("ge")
    for dataset in t2w:
        dataset.SeriesDescription = "Secret's \x1b[2Jscan"
    other_series = make_dwi_series("ge"), make_adc_series("ge"), make_t2w_series("ge", 4)
    return save_series(tmp_path / "study", t2w, *other_series)


@pytest.fixture
def convert(tmp_path):
    def run_convert(*options):
        output = () if "--list" in options else ("--out", tmp_path / "out")
        return run_cli("convert", tmp_path / "study", *options, *output)

    return run_convert


@pytest.mark.usefixtures("dicom_paths")
def test_images_keep_their_geometry_and_adc_has_standard_units(tmp_path, convert):
    result = convert("--series", "t2w=1")
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert (result.status, names) == (0, ["adc.nii.gz", "dwi.nii.gz", "report.json", "t2w.nii.gz"])
    for name, expected in (("t2w", T2W), ("adc", np.rint(ADC))):
        image = nibabel.load(tmp_path / "out" / f"{name}.nii.gz")
        np.testing.assert_allclose(image.get_fdata().T, expected, rtol=1e-6)
        expected_ras = GRID.to_positions((4, 0, 7)) * (-1, -1, 1)
        np.testing.assert_allclose(image.affine @ (7, 0, 4, 1), [*expected_ras, 1], atol=1e-3)
    report = read_report(tmp_path / "out")
    assert report["sources"]["t2w"] == "series 1, 5 slices"
    assert "dwi.nii.gz: series 2, b = 1400 computed from b = 0, 400, 800" in result.stdout
    assert "Secret" not in result.stdout + str(report)


@pytest.mark.usefixtures("dicom_paths")
def test_a_selected_diffusion_series_gives_the_acquired_dwi_and_a_fitted_adc(convert):
    stdout = convert("--series", "DWI=2, adc=2").stdout
    assert "dwi.nii.gz: series 2, b = 800, the mean of 3 images" in stdout
    assert "adc.nii.gz: series 2, computed from" in stdout


@pytest.mark.usefixtures("dicom_paths")
def test_the_list_shows_every_series_and_the_selection(tmp_path, convert):
    result = convert("--list")
    assert result.status == 0
    assert [line.split()[:4] for line in result.stdout.splitlines()[1:5]] == [
        ["1", "-", "t2w", "axial"],
        ["2", "dwi", "dwi", "axial"],
        ["3", "adc", "adc", "axial"],
        ["4", "t2w", "t2w", "axial"],
    ]
    assert "\x1b" not in result.stdout
    assert not (tmp_path / "out").exists()


def test_a_study_with_a_missing_slice_is_rejected_but_can_be_listed(tmp_path, dicom_paths, convert):
    dicom_paths[-8].unlink()
    result = convert()
    assert_error(result.error, IncompleteSeriesError, problem="gap")
    assert (result.status, "series 3" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
    result = convert("--list")
    assert (result.status, len(result.stdout.splitlines())) == (2, 5)


@pytest.mark.usefixtures("dicom_paths")
@pytest.mark.parametrize(
    ("selection", "error_type", "fields"),
    [
        ("dwi=9", SelectionError, {"problem": "not_found", "option": "series"}),
        ("pet=1", SelectionError, {"problem": "not_found", "option": "series"}),
        ("dwi", InvalidValueError, {"name": "series", "sources": ("--series dwi",)}),
        ("t1w=2", InvalidValueError, {"name": "series", "sources": ("--series t1w=2",)}),
        ("dwi=2,dwi=3", InvalidValueError, {"name": "series", "sources": ("--series dwi=3",)}),
        ("t2w=2", SliceGeometryError, {"problem": "duplicate"}),
    ],
)
def test_an_invalid_series_selection_is_rejected(convert, selection, error_type, fields):
    result = convert("--series", selection)
    assert result.status == 2
    assert_error(result.error, error_type, **fields)


def test_a_pet_without_suv_parameters_is_rejected_alone_but_skipped_beside_mri(tmp_path, convert):
    save_series(tmp_path / "study", make_series("ge", 9, T2W, Units="BQML", **PET_TAGS))
    rejected = convert()
    assert_error(rejected.error, MissingInputError, option="weight_kg")
    assert (rejected.status, (tmp_path / "out").exists()) == (2, False)
    save_series(tmp_path / "study", make_t2w_series("ge"))
    result = convert()
    assert result.status == 0
    assert f"{rejected.error.reason} (see --weight-kg)" in result.stderr
    assert "PET is in the study, but could not" in result.stdout
    assert [path.name for path in (tmp_path / "out").glob("*.gz")] == ["t2w.nii.gz"]


@pytest.mark.parametrize(
    ("pet_frame", "ct_frame", "expected"),
    [
        ("1.2.4", None, {"pet"}),
        ("1.5", "1.5", {"pet", "ct"}),
        ("1.5", None, {"pet-unaligned"}),
        ("1.5", "1.6", {"pet-unaligned", "ct-unaligned"}),
        ("1.2.4", "1.6", {"pet", "ct-unaligned"}),
    ],
)
def test_a_cohort_ignores_images_from_another_frame_of_reference(
    tmp_path, convert, pet_frame, ct_frame, expected
):
    pet = make_series("ge", 9, T2W, FrameOfReferenceUID=pet_frame, Units="GML", **PET_TAGS)
    save_series(tmp_path / "study", make_t2w_series("ge"), pet)
    if ct_frame:
        ct_tags = {"Modality": "CT", "SOPClassUID": uid.CTImageStorage, "FrameOfReferenceUID": ct_frame}
        save_series(tmp_path / "study", make_series("ge", 8, T2W, **ct_tags))
    assert convert().status == 0
    assert {path.name.split(".")[0] for path in (tmp_path / "out").glob("*.gz")} == {"t2w", *expected}
    files = read_cohort(tmp_path)[0].files
    assert ("pet" in files.images, bool(files.ct)) == ("pet" in expected, "ct" in expected)
