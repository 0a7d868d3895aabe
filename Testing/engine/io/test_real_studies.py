import random
import re
import shutil

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.conversion import convert_study
from hypercombiner.io.dicom.header import read_first_header
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.dicom.inputs import DicomInputs
from hypercombiner.io.dicom.selection import select_mri_series
from hypercombiner.io.errors import (
    IncompleteSeriesError,
)
from support.errors import expect_error
from support.filesystem import create_symlink

# The series numbers of the T2W, the calculated high-b DWI and the ADC.
EXPECTED_SERIES = {
    "0000": (4, 8, 7),
    "0001": (10, 9, 8),
    "0003": (3, 7, 6),
    "0004": (5, 8, 7),
    "0005": (4, 8, 7),
    "0006": (4, 8, 7),
    "0007": (4, 9, 8),
    "0008": (4, 9, 8),
    "0010": (6, 9, 8),
}


def get_z_position(dataset):
    return dataset.ImagePositionPatient[2]


def assert_reads_as_simpleitk(volume, paths):
    expected = Volume.from_sitk(sitk.ReadImage(paths))
    np.testing.assert_array_equal(volume.array, expected.array)
    np.testing.assert_allclose(volume.grid.corners, expected.grid.corners, atol=0.01)


def assert_expected_series(case, directory, number):
    for name, series in zip(("t2w", "dwi", "adc"), EXPECTED_SERIES[number], strict=True):
        assert case.sources[name].startswith(f"series {series}")
        paths = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory / f"series-{series}"))
        assert_reads_as_simpleitk(case.images[name], paths)


@pytest.mark.parametrize("number", EXPECTED_SERIES)
def test_selection_does_not_depend_on_file_names(study, tmp_path, number):
    case = load_case(CaseFiles(study(number)))
    assert_expected_series(case, study(number), number)
    assert ["2 runs" in note for note in case.notes] == [True] * (number in ("0001", "0010"))

    paths = sorted(study(number).rglob("*.dcm"))
    random.Random(0).shuffle(paths)
    for index, path in enumerate(paths):
        (directory := tmp_path / str(index % 3)).mkdir(exist_ok=True)
        shutil.copyfile(path, directory / f"IM{index}")
    shuffled = load_case(CaseFiles(tmp_path))
    assert_expected_series(shuffled, study(number), number)
    assert (shuffled.sources, shuffled.notes) == (case.sources, case.notes)


def copy_with_descriptions(directory, output_directory, edit):
    """Copy a study's files into one directory, with `edit` applied to the bytes of each description."""
    for index, path in enumerate(sorted(directory.rglob("*.dcm"))):
        data = path.read_bytes()
        start = data.index(b"\x08\x00\x3e\x10LO") + 8
        end = start + int.from_bytes(data[start - 2 : start], "little")
        text = edit(data[start:end]).ljust(end - start)[: end - start]
        (output_directory / f"{index}.dcm").write_bytes(data[:start] + text + data[end:])
    return output_directory


def translate_to_icelandic(description):
    translations = {
        b"ADC": "Sveimistuðull",
        b"diff": "Flæðimynd",
        b"loc": "Yfirlit",
        b"t2": "Blöðruhálskirtill",
    }
    return next((word for key, word in translations.items() if key in description), "Viðmið").encode(
        "latin-1"
    )


@pytest.mark.parametrize("number", EXPECTED_SERIES)
def test_selection_works_with_blank_or_translated_descriptions(study, tmp_path, number):
    for edit in (lambda _: b"", translate_to_icelandic):
        stacks, _ = DicomInputs(copy_with_descriptions(study(number), tmp_path, edit)).select_mri()
        assert (
            tuple(stacks[name].series.first_header.series_number for name in MRI) == EXPECTED_SERIES[number]
        )
        assert not any("computed" in str(stack) for stack in stacks.values())


def test_selection_needs_neither_descriptions_nor_private_tags(study, tmp_path):
    for index, path in enumerate(sorted(study("0010").rglob("*.dcm"))):
        dataset = pydicom.dcmread(path)
        dataset.SeriesDescription = ""
        dataset.remove_private_tags()
        dataset.save_as(tmp_path / f"{index}.dcm")
    assert_expected_series(load_case(CaseFiles(tmp_path)), study("0010"), "0010")


@pytest.mark.parametrize("number", EXPECTED_SERIES)
def test_converted_volumes_agree_with_dcm2niix(study, dcm2niix, assert_volumes_equal, number):
    converted, dcm2niix_volumes = convert_study(DicomInputs(study(number)), {}), dcm2niix(study(number))
    assert [*converted.volumes] == ["t2w", "dwi", "adc", "pd"]
    for name, volume in converted.volumes.items():
        (expected,) = dcm2niix_volumes[re.search(r"\d+", converted.sources[name])[0]]
        assert_volumes_equal(volume, expected, rtol=0)


@pytest.mark.parametrize("number", EXPECTED_SERIES)
def test_computed_images_agree_with_the_scanners(study, number):
    _, high_b, adc = EXPECTED_SERIES[number]
    all_series = index_series(study(number))
    scanner_stacks, _ = select_mri_series(all_series, MRI)
    acquired_series = [
        series for series in all_series if series.first_header.series_number not in (high_b, adc)
    ]
    computed_stacks, _ = select_mri_series(acquired_series, MRI, compute_missing=True)
    pelvis = computed_stacks["adc"].grid.get_window(scanner_stacks["t2w"].grid.centre, 50)
    expected, computed = (
        stacks["adc"].read_volume().crop(pelvis).array for stacks in (scanner_stacks, computed_stacks)
    )
    tissue = expected > 0  # The scanner blanks voxels of low signal.
    assert np.corrcoef(computed[tissue], expected[tissue])[0, 1] > 0.98
    assert np.median(np.abs(computed[tissue] / expected[tissue] - 1)) < 0.05
    if scanner_stacks["dwi"].b_value == 1400:
        expected, computed = (
            stacks["dwi"].read_volume().crop(pelvis).array for stacks in (scanner_stacks, computed_stacks)
        )
        assert np.median(np.abs(computed - expected)[tissue]) < 1  # The scanner stores integers.


@pytest.mark.parametrize("tool", [("dcmcjpeg",), ("dcmcjpls",), ("gdcmconv", "--j2k")])
def test_a_compressed_copy_of_a_real_series_reads_the_same(
    study, run_tool, assert_volumes_equal, tmp_path, tool
):
    paths = sorted((study("0003") / "series-3").iterdir(), key=lambda p: read_first_header(p).position[2])[:4]
    for path in paths:
        run_tool(*tool, path, tmp_path / path.name)
    assert_volumes_equal(
        load_case(CaseFiles(tmp_path)).images["t2w"], Volume.from_sitk(sitk.ReadImage(paths)), rtol=0
    )


@pytest.mark.filterwarnings("ignore:The string")
@pytest.mark.usefixtures("ignore_leaked_resources")
def test_a_real_series_converted_to_enhanced_reads_the_same(study, tmp_path):
    pytest.importorskip("highdicom", "0.28", reason="before 0.28, its converter fails on these files")
    datasets = [pydicom.dcmread(path) for path in (study("0003") / "series-6").iterdir()]
    uids = {"series_instance_uid": "1.2.3", "sop_instance_uid": "1.2.4"}
    enhanced = highdicom.legacy.LegacyConvertedEnhancedMRImage(
        datasets, series_number=99, instance_number=1, **uids
    )
    enhanced.save_as(tmp_path / "enhanced.dcm")
    case = load_case(CaseFiles(study("0003"), {"adc": tmp_path / "enhanced.dcm"}))
    assert case.sources["adc"].startswith("series 99")
    assert_reads_as_simpleitk(case.images["adc"], [d.filename for d in sorted(datasets, key=get_z_position)])


def test_a_real_missing_first_slice_gets_a_note(study, tmp_path):
    shutil.copytree(study("0003") / "series-3", tmp_path, dirs_exist_ok=True)
    next(path for path in tmp_path.iterdir() if read_first_header(path).instance_number == 1).unlink()
    assert "series 3 starts at image number 2" in load_case(CaseFiles(tmp_path)).notes[-1]


def test_dce_does_not_change_the_selection(study, unpack, tmp_path):
    create_symlink(tmp_path / "study", study("0000"))
    create_symlink(tmp_path / "dce", unpack("studies/ProstateX-0000-dce"))
    assert_expected_series(load_case(CaseFiles(tmp_path)), study("0000"), "0000")


def test_a_multi_b_series_gives_only_its_highest_b(study):
    directory = study("0000") / "series-6"
    case = load_case(CaseFiles(study("0000"), {"dwi": directory}))
    datasets = sorted(map(pydicom.dcmread, directory.iterdir()), key=get_z_position)
    assert_reads_as_simpleitk(
        case.images["dwi"], [d.filename for d in datasets if d.SequenceName == "*ep_b800t"]
    )
    assert case.sources["dwi"] == "series 6, b = 800, 19 slices"


def test_a_real_missing_slice_is_reported(study, unpack):
    with expect_error(IncompleteSeriesError, "missing-slice: series 8", problem="gap") as error:
        load_case(CaseFiles(study("0000"), {"dwi": unpack("reference/missing-slice")}))
    assert len(error.value.positions) == 1


def test_real_zones_overlap_their_study(study, real_data):
    case = load_case(CaseFiles(study("0004"), zones=real_data / "studies/labels/ProstateX-0004_zones.nii.gz"))
    assert set(np.unique(case.zones.array)) == {0, 1, 2}
