"""Zip archives, DICOMDIR files, and directories with several studies."""

import shutil
import tempfile
import tracemalloc
import zipfile
import zlib

import numpy as np
import pydicom
import pytest
from pydicom.fileset import FileSet

from hypercombiner.errors import (
    LimitExceededError,
)
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.dicom import files
from hypercombiner.io.dicom.tags import read_file_meta
from hypercombiner.io.errors import (
    FileFormatError,
    IncompleteSeriesError,
    SelectionError,
)
from support.errors import expect_error
from support.simulated_dicom import T2W, make_adc_series, make_dwi_series, make_t2w_series, save_series


@pytest.fixture
def paths(tmp_path):
    diffusion = make_dwi_series("uih", b_values=(1500,), directions=False)
    return save_series(tmp_path / "study", make_t2w_series("uih"), diffusion, make_adc_series("uih"))


def write_zip(archive, paths, method=zipfile.ZIP_DEFLATED):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", method) as zip_file:
        for path in paths:
            zip_file.write(path, f"Secret Name/{path.name}")
        zip_file.writestr("__MACOSX/._1-01.dcm", "fork")
    return archive


def assert_loads_completely(files):
    case = load_case(files)
    np.testing.assert_array_equal(case.images["t2w"].array, T2W)
    assert (case.modalities, case.notes) == (("t2w", "dwi", "adc"), ())
    return case


def test_a_zip_is_read_with_no_copy_on_disk(tmp_path, paths, monkeypatch):
    archive = write_zip(tmp_path / "in" / "Study.ZIP", paths)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    for source in (archive, archive.parent):
        case = assert_loads_completely(CaseFiles(source))
        assert [header.read_dataset().InstanceNumber for header in case.headers] == [1, 2, 3, 4, 5]
        assert "Secret" not in repr((case.sources, case.acquisitions, case.patient))
    assert [*archive.parent.iterdir()] == [archive]


def test_a_zip_may_be_a_case_or_a_series(tmp_path, paths):
    cohort = tmp_path / "cohort"
    write_zip(cohort / "a.zip", paths)
    write_zip(cohort / "b" / "export.zip", paths)
    shutil.copy(cohort / "a.zip", cohort / "b.zip")
    for index, name in enumerate(["t2w", "dwi", "adc"]):
        write_zip(cohort / "c" / f"{name}.zip", paths[5 * index : 5 * index + 5])
    cases = read_cohort(cohort)
    assert [case.name for case in cases] == ["a", "b", "c"]
    for case in cases:
        assert_loads_completely(case.files)


def test_a_zip_beside_loose_dicom_is_ignored(paths):
    (paths[0].parent / "viewer.zip").write_text("not even a zip")
    assert_loads_completely(CaseFiles(paths[0].parent))


def test_a_flipped_bit_in_a_zipped_slice_is_detected(tmp_path, paths):
    archive = write_zip(tmp_path / "study.zip", paths, zipfile.ZIP_STORED)
    pixels = pydicom.dcmread(paths[-1]).PixelData
    archive.write_bytes(archive.read_bytes().replace(pixels, bytes([pixels[0] ^ 1]) + pixels[1:]))
    with expect_error(FileFormatError, problem="corrupt", path=f"{archive}/Secret Name/3-05.dcm"):
        load_case(CaseFiles(archive))


def test_unreadable_archives_are_rejected_with_the_cause(tmp_path, paths):
    valid = write_zip(tmp_path / "study.zip", paths).read_bytes()
    entry = valid.index(b"PK\x01\x02")
    lzma = write_zip(tmp_path / "other.zip", paths, zipfile.ZIP_LZMA).read_bytes()
    nested = write_zip(tmp_path / "outer.zip", [tmp_path / "other.zip"]).read_bytes()
    for data, error_type, fields in [
        (valid[:-100], FileFormatError, {"problem": "corrupt"}),
        (valid[: entry + 8] + b"\x01" + valid[entry + 9 :], FileFormatError, {"problem": "encrypted"}),
        (valid[: entry + 24] + b"\xf0" * 4 + valid[entry + 28 :], LimitExceededError, {"limit": 2 << 30}),
        (lzma, FileFormatError, {"problem": "compression"}),
        (nested, SelectionError, {"problem": "no_dicom"}),
    ]:
        (tmp_path / "study.zip").write_bytes(data)
        with expect_error(error_type, "study.zip", **fields) as error:
            load_case(CaseFiles(tmp_path / "study.zip"))
    assert "extract the zip files within it" in error.value.reason


def test_the_file_limit_applies_within_a_zip(tmp_path, paths, monkeypatch):
    monkeypatch.setattr(files, "MAX_STUDY_FILES", 10)
    with expect_error(LimitExceededError, limit=10):
        load_case(CaseFiles(write_zip(tmp_path / "study.zip", paths)))


def test_the_size_limit_applies_to_the_sum_of_all_zips(tmp_path, paths, monkeypatch):
    monkeypatch.setattr(files, "MAX_ARCHIVE_BYTES", sum(path.stat().st_size for path in paths) - 1)
    write_zip(tmp_path / "in" / "a.zip", paths[:5])
    write_zip(tmp_path / "in" / "b.zip", paths[5:])
    with expect_error(LimitExceededError, limit=files.MAX_ARCHIVE_BYTES):
        load_case(CaseFiles(tmp_path / "in"))


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_member_is_not_expanded_past_its_stated_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "study.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        zip_file.writestr("1.dcm", bytes(1 << 24))
        zip_file.filelist[0].file_size, zip_file.filelist[0].CRC = 9, zlib.crc32(bytes(9))
    (member,) = files.list_files(tmp_path / "study.zip")
    assert measure_peak_bytes(lambda: files.read_byte_range(member, 0, 9)) < 1 << 20


def test_the_expansion_of_a_deflated_file_is_bounded():
    meta = b"\2\0\x10\0UI\x16\0" + pydicom.uid.DeflatedExplicitVRLittleEndian.encode()
    data = bytes(128) + b"DICM" + meta + zlib.compress(bytes(1 << 25), wbits=-zlib.MAX_WBITS)
    assert 1 << 23 < len(read_file_meta(data)[1].data) < 1 << 24


@pytest.mark.parametrize("writer", ["pydicom", "dcmtk"])
@pytest.mark.usefixtures("ignore_leaked_resources")
def test_a_dicomdir_reveals_a_lost_last_slice(tmp_path, paths, run_tool, writer):
    media, file_set = tmp_path / "media", FileSet()
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.StudyID = "1"
        file_set.add(dataset)
    file_set.write(media)
    if writer == "dcmtk":
        run_tool("dcmmkdir", "+r", "-nb", "PT000000", cwd=media)
    assert_loads_completely(CaseFiles(media / "DICOMDIR"))
    last = next(image for image in file_set if image.SOPInstanceUID == "1.2.3.1.5")
    (media / last.FileID).unlink()
    archive = shutil.make_archive(tmp_path / "media", "zip", media)
    for source in (media, media / "DICOMDIR", tmp_path / archive):
        with expect_error(IncompleteSeriesError, "series 1", "image 5", problem="dicomdir"):
            load_case(CaseFiles(source))


def test_one_of_several_studies_is_selected_by_number(tmp_path, paths):
    earlier = make_t2w_series("ge", 7)
    for dataset in earlier:
        dataset.StudyInstanceUID, dataset.StudyDate = "1.2.9", "20190101"
    save_series(tmp_path, earlier)
    with expect_error(SelectionError, "study 1:", "7-01.dcm", "study 2:", "1-01.dcm", option="study"):
        load_case(CaseFiles(tmp_path))
    assert load_case(CaseFiles(tmp_path, study=1)).sources == {"t2w": "series 7, 5 slices"}
    (tmp_path / "cohort.csv").write_text("case,dicom,dicom_study,t2w_series\na,.,2,1\n")
    assert_loads_completely(read_cohort(tmp_path / "cohort.csv")[0].files)
    with expect_error(SelectionError, "study 3", 2, problem="not_found", option="study"):
        load_case(CaseFiles(tmp_path, study=3))


def test_two_studies_of_one_day_are_numbered_by_their_time(tmp_path, paths):
    earlier = make_t2w_series("ge", 7)
    for dataset in earlier:
        dataset.StudyInstanceUID, dataset.AcquisitionTime = "1.2.9", "080000"
    save_series(tmp_path, earlier)
    assert load_case(CaseFiles(tmp_path, study=1)).sources == {"t2w": "series 7, 5 slices"}
