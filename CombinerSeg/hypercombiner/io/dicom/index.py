"""Group the DICOM files of a directory or an archive, in any layout, into series."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path, PurePath

from hypercombiner.errors import add_error_context
from hypercombiner.io.dicom.files import (
    SourceFile,
    enforce_file_limits,
    get_file_size,
    is_archive,
    list_files,
    read_byte_range,
)
from hypercombiner.io.dicom.header import PARSE_ERRORS, DamagedFile, SliceHeader, read_headers
from hypercombiner.io.dicom.series import Series, classify_content
from hypercombiner.io.dicom.tags import read_file_meta
from hypercombiner.io.errors import FileFormatError, SelectionError
from hypercombiner.utils.filesystem import is_dicomdir


def index_series(source: Path, study_number: int | None = None, modality: str | None = None) -> list[Series]:
    """Return every image series in a directory, a DICOMDIR's directory, a zip archive or one file.

    `source` must contain one patient and at most one MRI study, unless `study_number` selects a study (1 is
    the oldest). A DICOM `modality`, such as `PT`, excludes the images of other modalities.
    """
    with add_error_context(source):
        return index_files(list_files(source), study_number, modality)


def index_files(
    paths: Iterable[SourceFile], study_number: int | None = None, modality: str | None = None
) -> list[Series]:
    """Index a list of files like `index_series`. Archives are opened only if there is no loose DICOM."""
    headers, damaged = _read_all_headers(files := [*paths])
    archives = [file for file in files if isinstance(file, Path) and is_archive(file)]
    if archives and not (headers or damaged):
        files = enforce_file_limits(member for archive in archives for member in list_files(archive))
        headers, damaged = _read_all_headers(files)
    if damaged and not headers:
        raise FileFormatError.from_corrupt_file(damaged[0].path)
    if not headers:
        advice = "; extract the zip files within it" if any(map(is_archive, files)) else ""
        raise SelectionError(f"the input has no DICOM images{advice}", problem="no_dicom")
    affected = _find_affected_series(damaged, headers) if damaged else {}
    missing_numbers = _find_missing_instances([file for file in files if is_dicomdir(file.name)], headers)
    headers = headers if study_number is None else _filter_study(headers, study_number)
    headers = [header for header in headers if modality in (None, header.modality)]
    check_single_study(headers, option="study")
    groups: dict[tuple[str, str], list[SliceHeader]] = defaultdict(list)
    for header in sorted(headers, key=lambda h: (h.series_number, h.series_uid, h.position, h.b_value or 0)):
        groups[header.series_uid, classify_content(header)].append(header)
    return [
        Series(tuple(group), tuple(f for f in affected if uid in affected[f]), missing_numbers.get(uid, ()))
        for (uid, _), group in groups.items()
    ]


def check_single_study(headers: Iterable[SliceHeader], option: str | None = None) -> None:
    """Reject a mix of patients or of MRI studies. The same patient's PET/CT may be a separate study."""
    studies = _list_studies(headers)
    patients = list(dict.fromkeys(header.patient_id for header in studies))
    if len(patients) > 1 or sum(header.modality == "MR" for header in studies) > 1:
        listing = "".join(
            f"\n  study {number}: patient {patients.index(header.patient_id) + 1}, "
            f"{'MRI' if header.modality == 'MR' else 'no MRI'}, such as {header.path}"
            for number, header in enumerate(studies, 1)
        )
        subject = "patient" if len(patients) > 1 else "MRI study"
        reason = f"the input has more than one {subject}; select one study. Oldest first:{listing}"
        raise SelectionError(reason, problem="patients" if len(patients) > 1 else "studies", option=option)


def _list_studies(headers: Iterable[SliceHeader]) -> list[SliceHeader]:
    """Return one header per study, oldest first. It is an MRI header if the study has any."""
    studies: dict[tuple[str, str], SliceHeader] = {}
    for header in headers:
        if studies.setdefault(key := (header.patient_id, header.study_uid), header).modality != "MR":
            studies[key] = header
    return sorted(
        studies.values(),
        key=lambda h: (h.study_date, h.acquisition_time or datetime.min, h.study_uid, h.patient_id),
    )


def _filter_study(headers: list[SliceHeader], number: int) -> list[SliceHeader]:
    if not 1 <= number <= len(studies := _list_studies(headers)):
        reason = f"the input has no study {number}; the study count is {len(studies)}"
        raise SelectionError(reason, problem="not_found", option="study")
    study = studies[number - 1]
    return [h for h in headers if (h.patient_id, h.study_uid) == (study.patient_id, study.study_uid)]


def _read_all_headers(files: list[SourceFile]) -> tuple[list[SliceHeader], list[DamagedFile]]:
    headers, damaged, others = list[SliceHeader](), list[DamagedFile](), list[SourceFile]()
    for file in files:
        result = [] if is_dicomdir(file.name) else read_headers(file)
        if result is None:
            others.append(file)
        elif isinstance(result, DamagedFile):
            damaged.append(result)
        else:
            headers += result
    # Only its name distinguishes a file that has lost its DICOM signature from an unrelated file.
    patterns = {_get_name_pattern(header.path) for header in headers} if others else set()
    damaged += [DamagedFile(file) for file in others if _get_name_pattern(file) in patterns or _is_stub(file)]
    return headers, damaged


def _get_name_pattern(path: SourceFile) -> tuple[PurePath, str]:
    return path.parent, re.sub(r"\d+", "0", path.name)


def _is_stub(path: SourceFile) -> bool:
    """Return whether a file with a DICOM extension is a broken link, or is shorter than the preamble."""
    if not path.name.lower().endswith((".dcm", ".ima")):
        return False
    return (isinstance(path, Path) and not path.exists()) or get_file_size(path) < 132


def _find_affected_series(files: list[DamagedFile], headers: list[SliceHeader]) -> dict[SourceFile, set[str]]:
    """Return the series UIDs that each file may belong to: its own, else those in its directory, else all."""
    uids_by_directory: dict[PurePath, set[str]] = defaultdict(set)
    for header in headers:
        uids_by_directory[header.path.parent].add(header.series_uid)
    affected = {}
    all_uids = {header.series_uid for header in headers}
    non_mri_uids = {header.series_uid for header in headers if header.modality != "MR"}
    for file in files:
        possible = all_uids if file.may_be_mri else non_mri_uids
        likely = {file.series_uid} if file.series_uid else uids_by_directory[file.path.parent]
        affected[file.path] = possible & likely or possible
    return affected


def _find_missing_instances(
    dicomdirs: Iterable[SourceFile], headers: list[SliceHeader]
) -> dict[str, tuple[int, ...]]:
    """Return the instance numbers that a DICOMDIR lists but that have no file, by series UID."""
    present = {header.instance_uid for header in headers}
    return {
        series_uid: tuple(sorted(number for uid, number in numbers.items() if uid not in present))
        for dicomdir in dicomdirs
        for series_uid, numbers in _read_dicomdir(dicomdir)
        if present & numbers.keys()  # If none of its images is present, they were given new UIDs.
    }


def _read_dicomdir(path: SourceFile) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield each series UID with its instance numbers by instance UID.

    A damaged DICOMDIR yields nothing, because it is needed only to detect missing files.
    """
    try:
        _, tags = read_file_meta(data := read_byte_range(path, 0, get_file_size(path)))
        tags.parse_elements(len(data))
        # Records refer to each other by the offset of their item tag.
        records = {record.start - 8: record for record in tags.get_items("DirectoryRecordSequence")}
    except (OSError, *PARSE_ERRORS):
        return
    for series in [item for item in records.values() if item.get_text("DirectoryRecordType") == "SERIES"]:
        numbers, offset = {}, series.get_integer("OffsetOfReferencedLowerLevelDirectoryEntity", "UL")
        while record := records.pop(offset or 0, None):
            if record.get_text("DirectoryRecordType") == "IMAGE":
                uid = record.get_text("ReferencedSOPInstanceUIDInFile")
                numbers[uid] = record.get_integer("InstanceNumber") or 0
            offset = record.get_integer("OffsetOfTheNextDirectoryRecord", "UL")
        yield series.get_text("SeriesInstanceUID"), numbers
