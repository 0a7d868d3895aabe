"""Body-weight SUV from DICOM: on reference objects, and on series in which one tag at a time is changed."""

import csv
import math
from datetime import datetime, timedelta

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from hypercombiner.data.volume import Volume
from hypercombiner.errors import (
    InvalidValueError,
    MissingInputError,
)
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.dicom.pet import select_pet
from hypercombiner.io.dicom.suv import DOSE_IN_MBQ_NOTE, read_suv
from hypercombiner.io.images import read_image
from hypercombiner.quantitative.errors import (
    SuvConversionError,
)
from support.errors import expect_error
from support.simulated_dicom import make_dataset

# 10,000 Bq/mL in 80 kg, one half-life after 200 MBq, is SUV 8.
SERIES = {
    "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
    "Modality": "PT",
    "Units": "BQML",
    "CorrectedImage": ["DECY", "ATTN"],
    "DecayCorrection": "START",
    "PatientWeight": 80,
    "PatientSize": 1.8,
    "PatientSex": "M",
    "RescaleSlope": 100,
    "SeriesTime": "110000",
    "AcquisitionTime": "110000",
}
TRACER = {
    "RadionuclideTotalDose": 2e8,
    "RadionuclideHalfLife": 3600,
    "RadiopharmaceuticalStartTime": "100000",
}
FRAME = {"ActualFrameDuration": 600_000}
MEAN_TIME = 297.1  # of a 600 s frame, at this half-life


def make_tag_setter(tag, vr, value):
    return lambda dataset, _: dataset.add_new(tag, vr, value)


def read_directory_suv(directory, **overrides):
    return read_suv(select_pet(index_series(directory)), overrides)


@pytest.fixture(scope="module")
def convert_series(tmp_path_factory, write_series):
    """Return a function that writes a series, and gives each slice's SUV for 10,000 units and the result."""

    def write_and_convert(tracer=(), overrides=(), **tags):
        directory, sequence = tmp_path_factory.mktemp("pet"), [make_dataset(**TRACER | dict(tracer))]
        write_series(
            directory, 1, "t2w", slices=2, RadiopharmaceuticalInformationSequence=sequence, **SERIES | tags
        )
        result = read_directory_suv(directory, **dict(overrides))
        return result.volumes["pet"].array[:, 0, 0] * (1, 100 / 101), result

    return write_and_convert


def test_all_14_reference_objects_give_their_expected_values(unpack):
    (table,) = unpack("reference/suv-objects").rglob("expected.csv")
    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 14
    for row in rows:
        suv = read_directory_suv(table.parent / row["ID"] / "PT").volumes["pet"]
        mask = read_image(table.parent / row["ID"] / "mask/DRO_mask.nii.gz").resample_labels(suv.grid)
        expected = [float(row[f"SUV{name}_expected"]) for name in ("min", "med", "max")]
        actual = np.quantile(suv.array[mask.array > 0], [0, 0.5, 1])
        # This object stores SUV by surface area in steps of 0.01, each 0.038 of body-weight SUV.
        assert actual == pytest.approx(expected, abs=0.038 if row["ID"] == "DRO_2_3" else 0.005), row["ID"]


def test_the_ge_pet_agrees_with_gdcm_and_with_its_own_activity(unpack, tmp_path):
    (directory,) = {path.parent for path in unpack("reference/ge-pet").rglob("*.dcm")}
    paths = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    expected, actual = (
        Volume.from_sitk(sitk.ReadImage(paths, sitk.sitkFloat64)),
        read_directory_suv(directory),
    )
    np.testing.assert_allclose(actual.volumes["pet"].array, expected.array, rtol=1e-6)
    np.testing.assert_allclose(actual.volumes["pet"].grid.corners, expected.grid.corners, atol=0.01)
    assert actual.notes == ()
    # The series is already in SUV. Its header implies this activity in Bq/mL, 45 min 11 s after injection.
    activity = 388_777_472 * 0.5 ** (2711 / 6588) / 71_000
    for index, dataset in enumerate(map(pydicom.dcmread, paths)):
        slope = f"{dataset.RescaleSlope * activity:.10g}"
        dataset.update({"Units": "BQML", "DecayCorrection": "START", "RescaleSlope": slope})
        dataset.save_as(tmp_path / f"{index}.dcm")
    np.testing.assert_allclose(read_directory_suv(tmp_path).volumes["pet"].array, expected.array, rtol=1e-6)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, 8),
        ({"DecayCorrection": "ADMIN", "tracer": {"RadiopharmaceuticalStartTime": ""}}, 4),
        ({"DecayCorrection": "NONE", **FRAME}, 8 * 2 ** (MEAN_TIME / 3600)),
        ({"AcquisitionTime": "111000"}, 8),
        ({"SeriesTime": "130000"}, 8),
        ({"SeriesTime": "130000", "AcquisitionTime": "111000", "FrameReferenceTime": 897_100, **FRAME}, 8),
        ({"Manufacturer": "GE", "AcquisitionTime": "111000", "FrameReferenceTime": 600_000, **FRAME}, 8),
        (
            {"Manufacturer": "GE MEDICAL", "edit": make_tag_setter(0x0009100D, "UN", b"19990101120000.00 ")},
            16,
        ),
        ({"Manufacturer": "SIEMENS", "edit": make_tag_setter(0x00711022, "DT", "20200102120000")}, 16),
        ({"Manufacturer": "UIH", "edit": make_tag_setter(0x00711022, "DT", "20200102120000")}, 8),
        ({"tracer": {"RadiopharmaceuticalStartDateTime": "20170505090000"}}, 16),
        (
            {
                "tracer": {
                    "RadiopharmaceuticalStartDateTime": "19000101000000",
                    "RadionuclideHalfLife": 7200,
                },
                "overrides": {"activity_mbq": 200 / 2**0.5},
            },
            8,
        ),
        ({"tracer": {"RadiopharmaceuticalStartTime": "110000"}, "AcquisitionTime": "114000"}, 4),  # dynamic
        (
            {
                "tracer": {"RadiopharmaceuticalStartDateTime": "202001020900+0000"},
                "TimezoneOffsetFromUTC": "+0100",
            },
            8,
        ),
        (
            {
                "tracer": {
                    "RadionuclideHalfLife": 90_000,
                    "RadiopharmaceuticalStartDateTime": "20200101100000",
                }
            },
            8,
        ),
        ({"tracer": {"RadionuclideTotalDose": 200}, "PatientWeight": 80_000}, 8),
        ({"Units": "CNTS", "Manufacturer": "Philips", "edit": make_tag_setter(0x70531009, "DS", "0.5")}, 4),
        (
            {
                "Units": "CNTS",
                "Manufacturer": "Philips",
                "edit": make_tag_setter(0x70531000, "UN", b"0.0003"),
            },
            3,
        ),
        ({"Units": "GML", "PatientWeight": None, "overrides": {"activity_mbq": 50}}, 10_000),
        ({"Units": "GML", "SUVType": "LBM"}, 10_000 * 80 / 64.296),
        ({"Units": "GML", "SUVType": "LBMJANMA", "PatientSize": 180}, 10_000 * 80 / 61.731),
        ({"Units": "GML", "SUVType": "LBMJAMES128", "PatientSex": "F"}, 10_000 * 80 / 56.365),
    ],
)
def test_each_convention_gives_the_expected_suv(convert_series, tags, expected):
    assert convert_series(**tags)[0] == pytest.approx(expected, rel=1e-4)


def test_uncorrected_bed_positions_decay_separately(convert_series):
    def delay_bed(dataset, k):
        dataset.AcquisitionTime = f"{11 + k}0000"

    suv, _ = convert_series(DecayCorrection="NONE", edit=delay_bed, **FRAME)
    assert suv[1] == pytest.approx(2 * suv[0])


@settings(max_examples=15)
@given(st.times(), st.integers(1, 300))
def test_only_the_interval_matters_even_across_midnight(convert_series, injected, minutes):
    scanned = f"{datetime.combine(datetime(2020, 1, 1), injected) + timedelta(minutes=minutes):%H%M%S}"
    tracer = {"RadiopharmaceuticalStartTime": f"{injected:%H%M%S}"}
    suv, result = convert_series(tracer, SeriesTime=scanned, AcquisitionTime=scanned)
    assert suv == pytest.approx(4 * 2 ** (minutes / 60), rel=1e-5)
    assert result.clinical_values == {
        "weight_kg": 80,
        "height_cm": 180,
        "activity_mbq": 200,
        "uptake_minutes": minutes,
    }


@pytest.mark.parametrize(
    ("tags", "name", "value"),
    [
        ({"PatientWeight": None}, "weight_kg", 80),
        ({"PatientWeight": 0}, "weight_kg", 80),
        ({"tracer": {"RadionuclideTotalDose": None}}, "activity_mbq", 200),
        ({"tracer": {"RadionuclideTotalDose": 5.4}}, "activity_mbq", 200),  # mCi
        ({"tracer": {"RadionuclideTotalDose": 200_000}}, "activity_mbq", 200),  # kBq
        ({"tracer": {"RadiopharmaceuticalStartTime": ""}}, "uptake_minutes", 60),
        ({"tracer": {"RadiopharmaceuticalStartTime": "113000"}}, "uptake_minutes", 60),
        ({"tracer": {"RadiopharmaceuticalStartTime": "110000"}}, "uptake_minutes", 60),  # the scan time
        ({"Units": "GML", "SUVType": "IBW", "PatientSize": None, "RescaleSlope": 0.07768}, "height_cm", 180),
    ],
)
def test_a_missing_value_is_reported_and_can_be_overridden(convert_series, tags, name, value):
    with expect_error(MissingInputError, "series 1", name=name, option=name):
        convert_series(**tags)
    suv, result = convert_series(overrides={name: value}, **tags)
    assert suv == pytest.approx(8, rel=1e-4)
    assert f"{value} " in result.notes[0]
    assert "(as given)" in result.notes[0]


def test_overrides_and_assumptions_are_noted(convert_series):
    suv, result = convert_series({"RadionuclideTotalDose": 200}, {"weight_kg": 100})
    assert suv == pytest.approx(10)
    assert "100 kg (as given, where the tags say 80)" in result.notes[0]
    assert result.notes[1] == DOSE_IN_MBQ_NOTE


def test_a_missing_half_life_is_inferred_from_the_nuclide(convert_series):
    tracer = {
        "RadionuclideHalfLife": None,
        "RadionuclideCodeSequence": [make_dataset(CodeMeaning="^68^Gallium")],
    }
    assert convert_series(tracer)[0] == pytest.approx(4 * math.exp(math.log(2) * 60 / 67.63), rel=1e-4)


@pytest.mark.parametrize(
    ("tags", "problem"),
    [
        ({"DecayCorrection": ""}, "correction"),
        ({"DecayCorrection": "NONE"}, "timing"),
        ({"tracer": {"RadionuclideHalfLife": None}}, "half_life"),
        (
            {
                "tracer": {
                    "RadionuclideHalfLife": None,
                    "RadionuclideCodeSequence": [make_dataset(CodeMeaning="^68^Germanium")],
                }
            },
            "half_life",
        ),
        ({"tracer": {"RadionuclideHalfLife": 109.8}, "overrides": {"uptake_minutes": 60}}, "half_life"),
        ({"Units": "CNTS", "Manufacturer": "Philips"}, "units"),
        ({"Units": "GML", "SUVType": "NEW"}, "suv_type"),
        ({"Units": "GML", "SUVType": "IBW", "PatientSize": 1.0}, "body_size"),
    ],
)
def test_series_that_cannot_be_converted_are_rejected(convert_series, tags, problem):
    with expect_error(SuvConversionError, "series 1", problem=problem):
        convert_series(**tags)


def test_a_midnight_placeholder_is_not_an_injection_time(convert_series):
    with expect_error(MissingInputError, name="uptake_minutes"):
        convert_series({"RadiopharmaceuticalStartTime": "000000", "RadionuclideHalfLife": 7200})


def test_an_implausible_override_is_rejected(convert_series):
    with expect_error(InvalidValueError, name="weight_kg", option="weight_kg"):
        convert_series(overrides={"weight_kg": 0})


@pytest.mark.parametrize(("code", "expected"), [("Bq/ml", 8), ("g/ml{SUVlbm(Janma)}", 10_000 * 80 / 61.731)])
def test_an_enhanced_file_is_read_by_its_real_world_mapping(tmp_path, write_series, code, expected):
    (path,) = write_series(tmp_path, 1, "t2w", slices=1, **SERIES)
    dataset = pydicom.dcmread(path)
    dataset.set_pixel_data(np.full((2, 4, 6), 100, np.uint16), "MONOCHROME2", 16)
    unit = [make_dataset(CodeValue=code)] if len(code) <= 16 else [make_dataset(LongCodeValue=code)]
    frames = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=[0, 0, 3 * k])],
            RealWorldValueMappingSequence=[
                make_dataset(RealWorldValueSlope=100.0 * (k + 1), MeasurementUnitsCodeSequence=unit)
            ],
        )
        for k in (1, 0)
    ]
    shared = make_dataset(
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=dataset.ImageOrientationPatient)],
        PixelMeasuresSequence=[make_dataset(PixelSpacing=dataset.PixelSpacing)],
        PixelValueTransformationSequence=[make_dataset(RescaleSlope=7, RescaleIntercept=0)],
    )
    for keyword in ("Units", "DecayCorrection", "CorrectedImage", "RescaleSlope", "ImagePositionPatient"):
        del dataset[keyword]
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = uid.EnhancedPETImageStorage
    dataset.update(
        {
            "PerFrameFunctionalGroupsSequence": frames,
            "SharedFunctionalGroupsSequence": [shared],
            "RadiopharmaceuticalInformationSequence": [
                make_dataset(**TRACER | {"RadionuclideTotalDose": 200})
            ],
            "DecayCorrected": "YES",
            "DecayCorrectionDateTime": "20200102110000",
        }
    )
    dataset.save_as(path)
    assert read_directory_suv(tmp_path).volumes["pet"].array[:, 0, 0] == pytest.approx(
        [expected, 2 * expected], rel=1e-4
    )
