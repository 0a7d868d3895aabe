"""The conventions of five vendors. The studies are simulated, except for two real files from nibabel."""

import gzip
import random
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.datadict import private_dictionaries

from hypercombiner.data.volume import Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.conversion import convert_study
from hypercombiner.io.dicom import vendors
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.dicom.inputs import DicomInputs
from hypercombiner.io.dicom.stack import stack_slices
from hypercombiner.io.dicom.tags import PrivateTag
from hypercombiner.io.errors import (
    IncompleteSeriesError,
    SliceGeometryError,
)
from support import simulated_dicom as scanners
from support.errors import expect_error
from support.simulated_dicom import (
    ADC,
    GRID,
    T2W,
    VENDORS,
    add_private_tag,
    make_adc_series,
    make_dwi_series,
    make_enhanced_dataset,
    make_t2w_series,
    save_series,
    simulate_dwi_signal,
    split_volumes,
)

SAMPLES = Path(nibabel.__file__).parent / "nicom/tests/data"


def read_sample(name):
    with gzip.open(SAMPLES / name) as file:
        return pydicom.dcmread(file)


@pytest.fixture
def assert_ground_truth(assert_volumes_equal):
    def check_study(directory, gain=1):
        case = load_case(CaseFiles(directory))
        assert_volumes_equal(case.images["t2w"], Volume(T2W, GRID))
        assert_volumes_equal(case.images["adc"], Volume(ADC, GRID), rtol=0.003)
        assert_volumes_equal(case.images["dwi"], Volume(simulate_dwi_signal(1400) * gain, GRID), rtol=0.003)
        assert case.notes == ()
        return case

    return check_study


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    ("directions", "syntax"), [(True, uid.ImplicitVRLittleEndian), (False, uid.ExplicitVRLittleEndian)]
)
def test_classic_diffusion_gives_the_true_adc_and_high_b(
    tmp_path, assert_ground_truth, vendor, directions, syntax
):
    diffusion = make_dwi_series(vendor, directions=directions)
    random.Random(0).shuffle(diffusion)
    save_series(tmp_path, make_t2w_series(vendor), diffusion, syntax=syntax)
    case = assert_ground_truth(tmp_path, gain=1.8 if vendor == "philips" else 1)
    assert case.sources["dwi"] == "series 2, b = 1400 computed from b = 0, 400, 800, 5 slices"
    assert case.sources["adc"] == "series 2, computed from b = 0, 400, 800, 5 slices"
    assert case.acquisitions["dwi"] == {
        "manufacturer": VENDORS[vendor],
        "field_strength": 3,
        "b_value": 1400,
        "frame_of_reference": "1.2.4",
        "computed": True,
    }


@pytest.mark.parametrize("vendor", VENDORS)
def test_enhanced_diffusion_gives_the_true_adc_and_high_b(tmp_path, assert_ground_truth, vendor):
    frames = make_dwi_series(vendor, standard=True)
    files = split_volumes(frames) if vendor == "siemens" else [frames[::-1]]  # XA: one file per volume.
    syntax = uid.ImplicitVRLittleEndian if vendor == "ge" else uid.ExplicitVRLittleEndian
    save_series(
        tmp_path,
        [make_enhanced_dataset(make_t2w_series(vendor))],
        [make_enhanced_dataset(file) for file in files],
        syntax=syntax,
    )
    case = assert_ground_truth(tmp_path, gain=1.8 if vendor == "philips" else 1)
    assert [header.frame_index for header in case.headers] == [0, 1, 2, 3, 4]
    assert case.headers[0].read_dataset().NumberOfFrames == 5


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    "convert_form", [list, lambda slices: [make_enhanced_dataset(slices)]], ids=["classic", "enhanced"]
)
def test_the_scanners_adc_is_used_in_any_unit(tmp_path, dcm2niix, assert_volumes_equal, vendor, convert_form):
    save_series(
        tmp_path,
        convert_form(make_t2w_series(vendor)),
        make_dwi_series(vendor, b_values=(0, 1500), directions=False),
        convert_form(make_adc_series(vendor)),
    )
    converted = convert_study(DicomInputs(tmp_path), {})
    assert converted.sources == {
        "t2w": "series 1, 5 slices",
        "dwi": "series 2, b = 1500, 5 slices",
        "adc": "series 3, 5 slices",
    }
    assert_volumes_equal(converted.volumes["adc"], Volume(np.rint(ADC), GRID))
    dcm2niix_volumes = dcm2niix(tmp_path)
    assert_volumes_equal(converted.volumes["t2w"], dcm2niix_volumes["1"][0])
    assert_volumes_equal(converted.volumes["dwi"], dcm2niix_volumes["2"][-1])


def test_a_uih_mosaic_is_split_into_slices(tmp_path, assert_ground_truth, dcm2niix, assert_volumes_equal):
    grids = [scanners.make_uih_mosaic(slices) for slices in split_volumes(make_dwi_series("uih"))]
    save_series(tmp_path, [scanners.make_uih_mosaic(make_t2w_series("uih"))], grids)
    np.testing.assert_array_equal(
        assert_ground_truth(tmp_path).images["t2w"].to_canonical().array,
        dcm2niix(tmp_path)["1"][0].to_canonical().array,
    )


@pytest.mark.parametrize("name", ["siemens_dwi_1000.dcm.gz", "philips_mprage.dcm.gz"])
def test_a_real_mosaic_and_a_real_enhanced_file_read_as_in_dcm2niix(
    tmp_path, dcm2niix, assert_volumes_equal, name
):
    dataset = read_sample(name)
    if "NumberOfFrames" in dataset:  # Twelve of its 176 frames are enough.
        dataset[0x20011018].value = 12
        del dataset.PerFrameFunctionalGroupsSequence[12:]
        dataset.NumberOfFrames, dataset.PixelData = 12, dataset.PixelData[: 12 * 2 * 256 * 256]
    # The pixels of these files were blanked, so give each a distinct value.
    dataset.PixelData = (np.arange(len(dataset.PixelData) // 2, dtype="u4") % 4093).astype("<u2").tobytes()
    dataset.save_as(tmp_path / "image.dcm")
    (series,) = index_series(tmp_path / "image.dcm")
    ((expected,),) = dcm2niix(tmp_path).values()
    assert_volumes_equal(stack_slices(series, "dwi").read_volume(), expected)


def test_a_mosaic_without_a_slice_normal_is_rejected(tmp_path):
    dataset = read_sample("siemens_dwi_1000.dcm.gz")
    del dataset[0x00291010]
    dataset.save_as(tmp_path / "image.dcm")
    with expect_error(SliceGeometryError, problem="no_position"):
        load_case(CaseFiles(tmp_path))


def test_an_adc_among_the_frames_of_its_dwi_is_separated(tmp_path, assert_volumes_equal):
    frames = make_dwi_series("philips", b_values=(0, 1500), standard=True) + make_adc_series("philips", 2)
    save_series(tmp_path, make_t2w_series("philips"), [make_enhanced_dataset(frames)])
    case = load_case(CaseFiles(tmp_path))
    assert case.sources["dwi"] == "series 2, b = 1500, the mean of 3 images, 5 slices"
    assert_volumes_equal(case.images["adc"], Volume(np.rint(ADC) / 1000, GRID))


def test_an_unnamed_ge_map_is_not_selected_as_the_high_b_image(tmp_path, assert_ground_truth):
    unnamed = make_adc_series("ge")
    for dataset in unnamed:
        dataset.SeriesDescription, dataset.DiffusionBValue = "", 1000.0
    save_series(tmp_path, make_t2w_series("ge"), make_dwi_series("ge"), unnamed)
    assert_ground_truth(tmp_path)


def test_phase_images_in_the_same_series_are_ignored(tmp_path, assert_ground_truth):
    phase = scanners.make_series("ge", 1, 1000 - T2W, ScanningSequence="RM", EchoTime=110)
    for dataset in phase:
        add_private_tag(dataset, 0x0043102F, "GEMS_PARM_01", "SS", 1)
    save_series(tmp_path, phase + make_t2w_series("ge"), make_dwi_series("ge"))
    assert_ground_truth(tmp_path)


def test_a_private_block_is_found_by_its_creator(tmp_path):
    datasets = scanners.make_series("philips", 2, simulate_dwi_signal(1500))
    for dataset in datasets:
        add_private_tag(dataset, 0x20011003, "Another vendor", "FL", 7.0)
        add_private_tag(dataset, 0x20011003, "Philips Imaging DD 001", "FL", 1500.0, block=0x12)
    save_series(tmp_path, datasets)
    assert index_series(tmp_path)[0].b_values == [1500]


@pytest.mark.parametrize("rescale", [{}, {"RescaleSlope": 2, "RescaleIntercept": 0}])
def test_a_real_world_mapping_is_never_chained_to_the_rescale(tmp_path, rescale):
    mapping = [scanners.make_dataset(RealWorldValueSlope=2.0, RealWorldValueIntercept=0.0)]
    save_series(
        tmp_path, scanners.make_series("philips", 1, T2W, RealWorldValueMappingSequence=mapping, **rescale)
    )
    np.testing.assert_array_equal(load_case(CaseFiles(tmp_path)).images["t2w"].array, 2 * T2W)


def write_split_run(tmp_path, times):
    parts = [make_dwi_series("siemens", number, (b,), directions=False) for number, b in ((2, 0), (3, 800))]
    for part, time in zip(parts, times, strict=True):
        for dataset in part:
            dataset.AcquisitionTime = time
    save_series(tmp_path, make_t2w_series("siemens"), *parts)


def test_a_run_stored_as_one_series_per_b_value_gives_an_adc(tmp_path, assert_ground_truth):
    write_split_run(tmp_path, ("100200", "100203"))
    assert_ground_truth(tmp_path)


def test_two_separate_scans_give_no_adc(tmp_path):
    write_split_run(tmp_path, ("100200", "100500"))
    assert load_case(CaseFiles(tmp_path)).modalities == ("t2w", "dwi")


def test_one_b_value_and_the_scanners_adc_give_a_high_b_image(tmp_path, assert_volumes_equal):
    save_series(
        tmp_path, make_t2w_series("ge"), make_dwi_series("ge", b_values=(800,)), make_adc_series("ge")
    )
    case = load_case(CaseFiles(tmp_path))
    assert case.sources["dwi"] == "series 2, b = 1400 computed from b = 800 and the ADC, 5 slices"
    assert_volumes_equal(case.images["dwi"], Volume(simulate_dwi_signal(1400), GRID), rtol=0.003)


def test_adc_is_fitted_only_up_to_b_1000(tmp_path):
    save_series(
        tmp_path, make_t2w_series("uih"), make_dwi_series("uih", b_values=(50, 1000, 2000), directions=False)
    )
    sources = load_case(CaseFiles(tmp_path)).sources
    assert sources["adc"] == "series 2, computed from b = 50, 1000, 5 slices"
    assert sources["dwi"] == "series 2, b = 2000, 5 slices"


def test_adc_is_fitted_to_the_run_of_low_b_values_beside_a_high_b_scan(tmp_path):
    save_series(
        tmp_path,
        make_t2w_series("ge"),
        make_dwi_series("ge", 2, (50, 800)),
        make_dwi_series("ge", 3, (0, 2000)),
    )
    sources = load_case(CaseFiles(tmp_path)).sources
    assert sources["adc"] == "series 2, computed from b = 50, 800, 5 slices"
    assert sources["dwi"].startswith("series 3, b = 2000")


def test_the_trace_series_of_a_protocol_named_for_its_calculated_image_is_acquired(
    tmp_path, assert_ground_truth
):
    trace = make_dwi_series("siemens", directions=False)
    for dataset in trace:
        dataset.SeriesDescription = "ep2d_diff_tra_calc1400_TRACEW"
    save_series(tmp_path, make_t2w_series("siemens"), trace)
    assert_ground_truth(tmp_path)


def test_each_private_tag_is_in_pydicoms_dictionary():
    def find_private_tags(value):
        if isinstance(value, PrivateTag):
            return [value]
        return (
            [tag for part in value for tag in find_private_tags(part)]
            if isinstance(value, list | tuple)
            else []
        )

    known = {creator.upper(): tags for creator, tags in private_dictionaries.items()}
    tags = [
        tag for tag in find_private_tags([*vars(vendors).values()]) if tag.manufacturer != "UIH"
    ]  # pydicom has no UIH dictionary.
    assert len(tags) >= 18
    for tag in tags:
        assert known[tag.creator][f"{tag.tag >> 16:04X}xx{tag.tag & 0xFF:02X}"][0] == tag.vr, tag


def test_a_slice_missing_from_one_direction_is_reported(tmp_path):
    paths = save_series(tmp_path, make_t2w_series("canon"), make_dwi_series("canon"))
    paths[12].unlink()
    with expect_error(IncompleteSeriesError, "series 2", "b = 400", problem="gap") as error:
        load_case(CaseFiles(tmp_path))
    assert len(error.value.positions) == 1


@pytest.mark.parametrize(("b", "finding"), [(0, "2 images"), (800, "2-11.dcm")])
def test_a_second_image_of_one_diffusion_slice_is_rejected(tmp_path, b, finding):
    (extra, *_) = make_dwi_series("siemens", b_values=(b,), directions=False)
    extra.PixelData = extra.PixelData[::-1]
    save_series(tmp_path, make_t2w_series("siemens"), [*make_dwi_series("siemens", directions=False), extra])
    with expect_error(SliceGeometryError, finding, "2-16.dcm", problem="duplicate"):
        load_case(CaseFiles(tmp_path))


@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.parametrize("vendor", VENDORS)
def test_the_scanners_count_reveals_a_lost_end_slice(tmp_path, vendor, end):
    datasets = make_t2w_series(vendor)
    protocol = (SAMPLES / "ascconv_sample.txt").read_bytes().replace(b"= 48\n", b"= 5\n")
    for dataset in datasets:
        if vendor == "siemens":
            add_private_tag(dataset, 0x00291020, "SIEMENS CSA HEADER", "OB", protocol)
        elif vendor in ("canon", "uih"):
            dataset.ImagesInAcquisition = 15  # of three volumes
    paths = save_series(tmp_path, datasets)
    assert load_case(CaseFiles(tmp_path)).modalities == ("t2w",)
    paths[end].unlink()
    with expect_error(IncompleteSeriesError, "series 1", "4 slices", 5, problem="slice_count"):
        load_case(CaseFiles(tmp_path))


def test_image_numbers_alone_give_a_note_of_a_lost_first_slice(tmp_path):
    save_series(tmp_path, make_t2w_series("canon"))[0].unlink()
    position = GRID.to_positions((0, 0, 0)) @ scanners.AXES[2]
    note = f"series 1 starts at image number 2: a slice may be missing at {position:.1f} mm"
    assert load_case(CaseFiles(tmp_path)).notes[-1].startswith(note)
