import numpy as np
import pytest
from pydicom import uid

from hypercombiner.data.volume import Volume
from hypercombiner.errors import (
    MissingInputError,
)
from hypercombiner.io.cases import UNUSED_PET_NOTE, CaseFiles, load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.dicom.pet import select_pet
from hypercombiner.io.errors import (
    SelectionError,
)
from hypercombiner.io.images import write_image
from hypercombiner.quantitative.errors import (
    FrameOfReferenceError,
    SuvConversionError,
    SuvValueError,
)
from hypercombiner.quantitative.pet import ASSUMED_REGISTERED_NOTE, check_suv_values, get_pet_crop_box
from support.errors import expect_error
from support.geometry import move_volume

SUV_TAGS = {
    "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
    "Modality": "PT",
    "StudyInstanceUID": "1.2.4",
    "FrameOfReferenceUID": "1.9",
    "Units": "GML",
    "CorrectedImage": ["DECY", "ATTN"],
    "RescaleSlope": 0.01,
}


@pytest.fixture
def write_pet(write_series):
    return lambda directory, number=7, **tags: write_series(directory, number, "t2w", **SUV_TAGS | tags)


@pytest.fixture
def files(tmp_path, write_series):
    """Write an MRI study, and return case files whose PET directory does not exist yet."""
    write_series(tmp_path / "mri", 1, "t2w", FrameOfReferenceUID="1.9")
    return CaseFiles(tmp_path / "mri", {"pet": tmp_path / "pet"})


def test_suv_is_read_from_a_second_study_beside_its_other_series(files, write_pet, write_series):
    write_pet(files.images["pet"])
    write_series(files.images["pet"], 8, "t2w", StudyInstanceUID="1.2.4")
    case = load_case(files)
    assert case.modalities == ("t2w", "pet")
    assert case.images["pet"].array.min() == pytest.approx(7)
    assert not any("PET" in note for note in case.notes)


@pytest.mark.parametrize(
    ("tags", "error_type", "fields"),
    [
        ({"Units": "BQML"}, MissingInputError, {"name": "weight_kg"}),
        ({"Units": "PROPCPS"}, SuvConversionError, {"problem": "units"}),
        ({"Units": ""}, SuvConversionError, {"problem": "units"}),
        ({"SUVType": "LBM", "PatientWeight": 80}, MissingInputError, {"name": "height_cm"}),
        ({"CorrectedImage": ["DECY"]}, SuvConversionError, {"problem": "attenuation"}),
        ({"PatientID": "P2"}, SelectionError, {"problem": "patients"}),
        ({"FrameOfReferenceUID": "1.8"}, FrameOfReferenceError, {"option": "pet_registered"}),
        ({"Modality": "CT"}, SelectionError, {"problem": "not_found"}),
    ],
)
def test_an_unusable_pet_series_is_rejected_with_its_path(files, write_pet, tags, error_type, fields):
    write_pet(files.images["pet"], **tags)
    with expect_error(error_type, files.images["pet"], **fields):
        load_case(files)


def test_two_pet_series_are_listed(files, write_pet):
    for number in (7, 8):
        write_pet(files.images["pet"], number)
    with expect_error(SelectionError, "\n  series 7\n  series 8", problem="ambiguous", option="series"):
        load_case(files)


def test_the_corrected_volume_is_selected_among_other_reconstructions(files, write_pet):
    write_pet(files.images["pet"], 7)
    write_pet(files.images["pet"], 8, CorrectedImage=["DECY"])
    write_pet(files.images["pet"], 9, ImageType=["DERIVED", "SECONDARY", "MIP"])
    assert load_case(files).sources["pet"].startswith("series 7")


def test_pet_registered_accepts_another_frame_of_reference(files, write_pet):
    write_pet(files.images["pet"], FrameOfReferenceUID="1.8")
    (note,) = [note for note in load_case(files, pet_registered=True).notes if "No axial" not in note]
    assert note == ASSUMED_REGISTERED_NOTE


def test_pet_within_the_study_is_used_only_if_it_is_given(files, write_pet):
    write_pet(files.dicom)
    case = load_case(CaseFiles(files.dicom))
    assert case.modalities == ("t2w",)
    assert UNUSED_PET_NOTE in case.notes
    assert load_case(CaseFiles(files.dicom, {"pet": files.dicom})).modalities == ("t2w", "pet")


def test_only_the_slices_near_the_mri_are_read(files, write_pet):
    def shift_inferior(dataset, k):
        dataset.ImagePositionPatient = [-2, -3, 3 * (k - 60)]

    write_pet(files.images["pet"], slices=100, edit=shift_inferior)
    case = load_case(files)
    pet = case.images["pet"]
    assert case.sources["pet"] == "series 7, 100 slices"
    assert pet.grid.shape[0] < 45
    assert pet.array[round(pet.grid.to_indices((-2, -3, 0))[0]), 0, 0] == pytest.approx(7.6)


def test_a_whole_body_file_is_cropped_and_keeps_its_position(tmp_path, phantom, phantom_files):
    body = phantom.pet.embed(phantom.pet.grid.crop(np.s_[-30:200, -40:80, -40:80]))
    write_image(body, path := tmp_path / "pet.nii")
    pet = load_case(CaseFiles(images={"t2w": phantom_files / "t2w.nii.gz", "pet": path})).images["pet"]
    assert pet.array.size < body.array.size / 15
    box = get_pet_crop_box(phantom.pet.grid, phantom.case.grid)
    np.testing.assert_array_equal(pet.embed(phantom.pet.grid).array[box], phantom.pet.array[box])


def test_a_blank_or_distant_pet_loads_so_that_rules_without_it_can_run(tmp_path, phantom, phantom_files):
    files = CaseFiles(images={"t2w": phantom_files / "t2w.nii.gz", "pet": tmp_path / "pet.nii"})
    for pet in (
        Volume(0 * phantom.pet.array, phantom.pet.grid),
        move_volume(phantom.pet, shift=(900, -900, 0)),
    ):
        write_image(pet, files.images["pet"])
        assert load_case(files).modalities == ("t2w", "pet")


def test_a_cohort_case_may_be_a_pet_series_and_zones(tmp_path, phantom, write_pet):
    write_pet(tmp_path / "one/pet")
    write_image(phantom.zones, tmp_path / "one/zones.nii.gz")
    (entry,) = read_cohort(tmp_path)
    case = load_case(entry.files)
    assert case.modalities == ("pet",)
    assert case.grid.shape == phantom.zones.grid.shape


def test_the_suv_check_accepts_real_pet_and_rejects_real_mri(unpack, study):
    check_suv_values(select_pet(index_series(unpack("reference/ge-pet"))).read_volume())
    for image in load_case(CaseFiles(study("0000"))).images.values():
        with pytest.raises(SuvValueError) as error:
            check_suv_values(image.crop(image.grid.get_window(image.grid.centre, 160)))
        assert error.value.problem != "constant"
