import re
import struct
from dataclasses import replace
from pathlib import Path

import nibabel
import pytest
from pydicom import uid

from hypercombiner.errors import (
    MissingInputError,
)
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.errors import (
    IncompleteSeriesError,
    SelectionError,
    SliceGeometryError,
)
from hypercombiner.io.images import write_image
from hypercombiner.quantitative.errors import (
    FrameOfReferenceError,
)
from support.errors import expect_error

CSA = Path(nibabel.__file__).parent / "nicom/tests/data/csa2_b1000.bin"  # from a real Siemens scan
CT_TAGS = {"Modality": "CT", "SOPClassUID": uid.CTImageStorage, "StudyInstanceUID": "1.2.4"}


def load_selection(directory):
    """Return the series number of each selected image, decoded from its voxels, and the notes."""
    case = load_case(CaseFiles(directory))
    return {name: volume.array.min() // 100 for name, volume in case.images.items()}, " ".join(case.notes)


def make_b_value_setter(tag, creator, vr, encode):
    def set_b(dataset, b):
        if creator:
            dataset.add_new(tag & 0xFFFF0000 | 0x10, "LO", creator)
        dataset.add_new(tag, vr, encode(b))

    return set_b


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("manufacturer", "set_b"),
    [
        ("SIEMENS", make_b_value_setter(0x0019100C, "SIEMENS MR HEADER", "IS", str)),
        ("Siemens Healthineers", make_b_value_setter(0x0019100C, None, "IS", str)),
        (
            "SIEMENS",
            make_b_value_setter(
                0x00291010, "SIEMENS CSA HEADER", "OB", lambda b: CSA.read_bytes() * (b > 50)
            ),
        ),
        ("SIEMENS", lambda dataset, b: setattr(dataset, "SequenceName", f"*ep_b{b}t")),
        (
            "GE MEDICAL SYSTEMS",
            make_b_value_setter(0x00431039, "GEMS_PARM_01", "IS", lambda b: [10**9 + b, 8, 0, 0]),
        ),
        ("", make_b_value_setter(0x20011003, "Philips Imaging DD 001", "FL", float)),
        ("Philips", make_b_value_setter(0x20011003, None, "UN", lambda b: struct.pack("<f", b))),
        ("UIH", make_b_value_setter(0x00651009, "Image Private Header", "FD", float)),
        ("CANON_MEC", lambda dataset, b: b > 50 and setattr(dataset, "DiffusionBValue", float(b))),
    ],
)
def test_each_vendors_b_value_is_read(tmp_path, write_series, syntax, manufacturer, set_b):
    def set_syntax(dataset, _):
        dataset.file_meta.TransferSyntaxUID = syntax

    write_series(tmp_path, 1, "t2w")
    tags = {"Manufacturer": manufacturer, "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"]}
    write_series(tmp_path, 2, "dwi", b_values=(1000, 50), set_b=set_b, edit=set_syntax, **tags)
    write_series(tmp_path, 3, "adc")
    case = load_case(CaseFiles(tmp_path, series={"dwi": 2}))
    assert case.sources["dwi"] == "series 2, b = 1000, 5 slices"
    assert case.images["dwi"].array.min() == 210


def test_another_vendors_private_tag_is_not_a_b_value(tmp_path, write_series):
    set_b = make_b_value_setter(0x0019100C, "GEMS_ACQU_01", "IS", str)
    write_series(tmp_path, 1, "t2w", b_values=(800,), set_b=set_b, Manufacturer="GE")
    assert load_selection(tmp_path)[0] == {"t2w": 1}


def test_several_diffusion_volumes_without_b_values_are_rejected(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "dwi", b_values=(50, 800), set_b=lambda *_: None)
    with expect_error(SliceGeometryError, problem="unknown_b"):
        load_selection(tmp_path)


@pytest.mark.parametrize(
    ("sequence_type", "tags"),
    [
        ("t2w", {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "SeriesDescription": "t2_tse_tra"}),
        ("t2w", {"EchoTime": 10, "RepetitionTime": 600, "SeriesDescription": "t2_tse_tra"}),
        ("t2w", {"EchoTime": 20}),
        ("t2w", {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}),
        ("t2w", {"ImageType": ["DERIVED", "SECONDARY", "MPR"]}),
        ("t2w", {"ScanOptions": "FS"}),
        ("t2w", {"PixelSpacing": [1.4, 1.4]}),
        ("t2w", CT_TAGS),
        ("adc", {"SeriesDescription": "Exponential Apparent Diffusion Coefficient"}),
        ("adc", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "EADC"]}),
        ("dwi", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "FA"], "b_values": (2000,)}),
        ("dwi", {"SeriesDescription": "dwi_for_adc", "b_values": (800,)}),
        ("dwi", {"PixelSpacing": [3, 3], "b_values": (2000,)}),
    ],
)
def test_a_later_similar_series_is_not_selected(tmp_path, small_study, write_series, sequence_type, tags):
    write_series(tmp_path, 9, sequence_type, **tags)
    assert load_selection(tmp_path) == ({"t2w": 1, "dwi": 2, "adc": 3}, "")


def test_descriptions_classify_series_with_empty_tags(tmp_path, write_series):
    for number, name in enumerate(["AX T2 FRFSE", "DWI b1500", "dADC", "AX T1"], 1):
        empty_tags = {"ImageType": "", "ScanningSequence": "", "EchoTime": None}
        write_series(tmp_path, number, "t2w", SeriesDescription=name, **empty_tags)
    series, notes = load_selection(tmp_path)
    assert series == {"t2w": 1, "dwi": 2, "adc": 3}
    assert "does not state its b-value" in notes


def test_an_adc_stored_inside_the_diffusion_series_is_separated(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "dwi", b_values=(0, 1000))
    write_series(tmp_path, 3, "adc", b_values=(1000,), SeriesInstanceUID="1.2.3.2")
    assert load_selection(tmp_path)[0] == {"t2w": 1, "dwi": 2, "adc": 3}


def test_the_last_complete_repeat_is_used(tmp_path, small_study, write_series):
    write_series(tmp_path, 4, "t2w")
    write_series(tmp_path, 5, "t2w")[2].unlink()
    write_series(tmp_path, 6, "t2w", slices=3)
    series, notes = load_selection(tmp_path)
    assert series["t2w"] == 4
    assert "of 4 runs (series 1, 4, 5, 6)" in notes
    assert "series 5: 1 slice is missing, at 6.0 mm" in notes
    assert "series 6: the scan has only 3 slices" in notes


@pytest.mark.parametrize("times", [("", ""), ("100000", "101000")])
def test_dwi_and_adc_come_from_the_same_run(tmp_path, write_series, times):
    write_series(tmp_path, 1, "t2w")
    for number, time in zip((2, 4), times, strict=True):
        write_series(tmp_path, number, "dwi", b_values=(1400,), AcquisitionTime=time)
        last_adc = write_series(tmp_path, number + 1, "adc", AcquisitionTime=time)
    assert load_selection(tmp_path)[0] == {"t2w": 1, "dwi": 4, "adc": 5}
    last_adc.pop(1).unlink()
    assert load_selection(tmp_path)[0] == {"t2w": 1, "dwi": 2, "adc": 3}


def test_a_repeat_without_its_adc_is_not_paired_with_an_earlier_adc(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "dwi", b_values=(1400,), AcquisitionTime="100000")
    write_series(tmp_path, 3, "adc", AcquisitionTime="100000")
    write_series(tmp_path, 4, "dwi", b_values=(1400,), AcquisitionTime="101000")
    assert load_selection(tmp_path)[0] == {"t2w": 1, "dwi": 2, "adc": 3}


def test_a_separate_high_b_scan_of_the_same_slices_is_used_with_a_note(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "dwi", b_values=(50, 800), AcquisitionTime="100000")
    write_series(tmp_path, 3, "adc", AcquisitionTime="100000")
    write_series(tmp_path, 4, "dwi", b_values=(2000,), AcquisitionTime="101000")
    assert load_selection(tmp_path) == (
        {"t2w": 1, "dwi": 4, "adc": 3},
        "DWI and ADC come from different diffusion runs.",
    )


def test_an_incomplete_high_b_series_is_not_replaced_by_a_lower_b(tmp_path, small_study, write_series):
    write_series(tmp_path, 4, "dwi", b_values=(2000,))[2].unlink()
    with expect_error(IncompleteSeriesError, "series 4", problem="gap", positions=(6,)):
        load_selection(tmp_path)


def test_an_absent_modality_and_a_low_b_value_get_notes(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "dwi", b_values=(500,))
    _, notes = load_selection(tmp_path)
    assert "No axial ADC" in notes
    assert "b = 500 is low" in notes


def test_multi_frame_dicom_without_positions_is_rejected_not_skipped(tmp_path, write_series):
    write_series(tmp_path, 1, "t2w")
    write_series(
        tmp_path, 2, "dwi", slices=1, SOPClassUID=uid.EnhancedMRImageStorage, ImageOrientationPatient=None
    )
    with expect_error(SliceGeometryError, "series 2", problem="no_position"):
        load_selection(tmp_path)


@pytest.mark.parametrize(
    ("tags", "problem", "listing"),
    [
        ({"PatientID": "P2"}, "patients", ["patient 1", "1-00.dcm", "patient 2", "2-00.dcm"]),
        ({"PatientID": "P2", **CT_TAGS}, "patients", ["patient 1, MRI", "patient 2, no MRI"]),
        (
            {"StudyInstanceUID": "1.2.4", "StudyDate": "20210304"},
            "studies",
            ["study 1", "1-00.dcm", "study 2", "2-00.dcm"],
        ),
    ],
)
def test_patients_and_studies_are_never_mixed(tmp_path, write_series, tags, problem, listing):
    write_series(a := tmp_path / "a", 1, "t2w")
    write_series(b := tmp_path / "b", 2, "adc", **tags)
    for files in (CaseFiles(tmp_path), CaseFiles(a, {"adc": b}), CaseFiles(None, {"t2w": a, "adc": b})):
        with expect_error(SelectionError, *listing, problem=problem) as error:
            load_case(files)
        assert not re.search("Secret|P1|P2|20200102", str(error.value))


def make_position_setter(mm, step=3):
    return lambda dataset, k: setattr(dataset, "ImagePositionPatient", [-2, -3, mm + step * k])


@pytest.mark.parametrize(
    "edit", [make_position_setter(200), make_position_setter(12), make_position_setter(-6, step=6)]
)
def test_a_later_run_at_another_position_or_with_thick_slices_is_not_selected(
    tmp_path, small_study, write_series, edit
):
    write_series(tmp_path, 4, "dwi", b_values=(2000,), edit=edit)
    write_series(tmp_path, 5, "adc", edit=edit)
    assert load_selection(tmp_path) == ({"t2w": 1, "dwi": 2, "adc": 3}, "")


@pytest.mark.parametrize("modality", ["dwi", "adc"])
def test_a_specified_series_is_paired_within_its_run(tmp_path, write_series, modality):
    write_series(tmp_path, 1, "t2w")
    for number, time in ((2, "100000"), (4, "101000")):
        write_series(tmp_path / f"{number}", number, "dwi", b_values=(1400,), AcquisitionTime=time)
        write_series(tmp_path / f"{number + 1}", number + 1, "adc", AcquisitionTime=time)
    number = {"dwi": 2, "adc": 3}[modality]
    for files in (
        CaseFiles(tmp_path, series={modality: number}),
        CaseFiles(tmp_path, {modality: tmp_path / f"{number}"}),
    ):
        case = load_case(files)
        assert ([volume.array.min() // 100 for volume in case.images.values()], case.notes) == ([1, 2, 3], ())


def test_proton_density_is_read_only_when_it_is_needed(tmp_path, small_study, write_series):
    assert "pd" not in load_case(CaseFiles(tmp_path), required_images=["pd"]).images
    write_series(
        tmp_path / "pd", 4, "t2w", ScanningSequence="GR", EchoTime=2, RepetitionTime=800, FlipAngle=14
    )
    for files in (CaseFiles(tmp_path), CaseFiles(tmp_path, {"pd": tmp_path / "pd"})):
        assert "pd" not in load_case(files).images
        assert load_case(files, required_images=["pd"]).images["pd"].array.min() == 400


def test_the_ct_in_the_pets_frame_of_reference_is_selected(tmp_path, write_series):
    pet = CT_TAGS | {
        "Modality": "PT",
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "Units": "GML",
    }
    write_series(tmp_path / "mri", 1, "t2w", FrameOfReferenceUID="1.1")
    write_series(
        directory := tmp_path / "pet-ct",
        2,
        "t2w",
        edit=make_position_setter(500),
        FrameOfReferenceUID="1.2",
        **pet,
    )
    write_series(
        directory, 3, "t2w", FrameOfReferenceUID="1.2", RescaleIntercept=-1024, RescaleSlope=1, **CT_TAGS
    )
    write_series(directory, 4, "t2w", slices=9, FrameOfReferenceUID="1.3", **CT_TAGS)
    files = CaseFiles(tmp_path / "mri", {"pet": directory}, ct=directory)
    case = load_case(files)
    assert (case.ct.array.min(), case.images["pet"].grid.shape) == (300 - 1024, (5, 4, 6))
    with expect_error(FrameOfReferenceError, option="ct"):
        load_case(replace(files, series={"ct": 4}))
    with expect_error(MissingInputError, name="pet", option="pet"):
        load_case(replace(files, images={}))


def test_a_run_with_a_scanner_adc_is_preferred(tmp_path, write_series):
    write_series(study := tmp_path / "study", 1, "t2w")
    write_series(study, 2, "dwi", b_values=(1400,))
    write_series(study, 3, "adc")
    write_series(study, 4, "dwi", b_values=(0, 1500), PixelSpacing=[3, 3])
    assert load_selection(study) == ({"t2w": 1, "dwi": 2, "adc": 3}, "")
    write_image(load_case(CaseFiles(study)).images["dwi"], path := tmp_path / "dwi.nii")
    assert load_case(CaseFiles(study, {"dwi": path})).sources["adc"] == "series 3, 5 slices"


def test_image_type_alone_identifies_a_calculated_image(tmp_path, write_series):
    image_type = ["DERIVED", "PRIMARY", "DIFFUSION", "CALC_BVALUE", "TRACEW"]
    write_series(tmp_path, 1, "t2w")
    write_series(tmp_path, 2, "dwi", b_values=(1000,), ImageType=image_type)
    write_series(tmp_path, 3, "adc")
    assert load_case(CaseFiles(tmp_path)).sources["dwi"] == "series 2, b = 1000, 5 slices"
