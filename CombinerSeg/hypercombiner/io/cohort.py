"""List the cases of a cohort, without reading their images.

A cohort is a CSV manifest, a directory with one subdirectory or zip archive per case, or PROSTATEx_masks.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from hypercombiner.data.modalities import CLINICAL_VALUES, IMAGES, MODALITIES, MRI
from hypercombiner.errors import InputError, LimitExceededError, add_error_context
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.io.cohort_masks import (
    MAX_GRADE,
    parse_lesion_columns,
    parse_lesion_file_names,
    select_zone_masks,
)
from hypercombiner.io.dicom import PD, SERIES_INPUTS
from hypercombiner.io.dicom.files import is_archive, list_files
from hypercombiner.io.dicom.header import is_dicom
from hypercombiner.io.errors import CohortError
from hypercombiner.io.images import get_image_suffix
from hypercombiner.io.manifest import PATH_COLUMNS, SERIES_COLUMNS, ZONE_PAIR_COLUMNS, read_manifest
from hypercombiner.io.prostatex_masks import GRADE_TABLE, list_published_cases
from hypercombiner.utils.filesystem import MAX_STUDY_FILES, walk_files

MAX_CASES = 100_000
_MAX_SERIES_NUMBER = 2**31 - 1
_MAX_NAME_BYTES = 200
_UNSAFE_NAME = re.compile(r'(?i)[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)')


def read_cohort(path: Path, *, with_lesions: bool = True) -> list[CohortCase]:
    """Return the cases in manifest order, or sorted by name. Names are unique and safe as directory names.

    Without `with_lesions`, the lesion masks of a manifest or of case directories are ignored.
    """
    with add_error_context(path):
        if (path / GRADE_TABLE).is_file():
            cases = dict(list_published_cases(path))
        else:
            cases = dict(
                (_list_directory_cases if path.is_dir() else _list_manifest_cases)(path, with_lesions)
            )
        if not cases:
            raise CohortError("the cohort has no cases: no manifest rows or subdirectories", problem="empty")
        _check_case_names(cases)
        return list(cases.values())


def _enforce_case_limit[T](entries: Iterator[T]) -> list[T]:
    """Count the entries before any is examined, so that an oversized cohort is rejected quickly."""
    if len(first_entries := list(islice(entries, MAX_CASES + 1))) > MAX_CASES:
        raise LimitExceededError(f"the cohort has more than {MAX_CASES:,} cases; split it", limit=MAX_CASES)
    return first_entries


def _list_manifest_cases(path: Path, with_lesions: bool) -> Iterator[tuple[str, CohortCase]]:
    """Yield each case with its location, for error messages."""
    for row in _enforce_case_limit(read_manifest(path)):
        with add_error_context(location := f"line {row.line}"):
            paths = {column: cell_path for column in PATH_COLUMNS if (cell_path := row.get_path(column))}
            values = {name: row.get_number(name, maximum) for name, (_, maximum) in CLINICAL_VALUES.items()}
            series = {name: row.get_integer(key, _MAX_SERIES_NUMBER) for name, key in SERIES_COLUMNS.items()}
            study, grade = (
                row.get_integer("dicom_study", MAX_STUDY_FILES),
                row.get_integer("grade", MAX_GRADE),
            )
            files = _create_case_files(paths, {name: n for name, n in series.items() if n is not None})
            lesions = parse_lesion_columns(row) if with_lesions else ()
        files = replace(files, values={name: v for name, v in values.items() if v is not None}, study=study)
        name = row.cells.get("case", "")
        yield location, CohortCase(name, files, lesions, row.get_text("patient"), grade)


def _list_directory_cases(directory: Path, with_lesions: bool) -> Iterator[tuple[str, CohortCase]]:
    """Yield each case with its location, for error messages."""
    for entry in sorted(_enforce_case_limit(directory.iterdir()), key=lambda entry: entry.name):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            with add_error_context(location := f"directory {entry.name}"):
                files = _create_case_files(_find_case_paths(entry))
                lesions = parse_lesion_file_names(sorted(entry.glob("*"))) if with_lesions else ()
            yield location, CohortCase(entry.name, files, lesions)
        elif is_archive(entry) and not _is_extracted_archive(entry):
            yield f"file {entry.name}", CohortCase(entry.stem, CaseFiles(entry))


def _find_case_paths(directory: Path) -> dict[str, Path]:
    """Return the images with a standard name by that name, and as `dicom` the study around them, if any."""
    try:
        entries = sorted(directory.iterdir())
        named_entries = [entry for entry in entries if _get_stem(entry) in (*SERIES_INPUTS, PD)]
        series = [entry for entry in named_entries if entry.is_dir() or is_archive(entry)]
        is_study = any(_contains_dicom(entry) for entry in entries if entry not in series)
    except OSError:
        return {"dicom": directory}  # Loading the case reports the error.
    paths: dict[str, Path] = {}
    for entry in entries:
        name = _get_stem(entry)
        is_image = get_image_suffix(entry.name) and name in (*IMAGES, PD, "ct", "zones", *ZONE_PAIR_COLUMNS)
        is_series = entry in series and not is_study  # In a study, `dwi/` is just one series among others.
        is_input = (is_image or is_series) and not _is_extracted_archive(entry)
        if is_input and (other := paths.setdefault(name, entry)) != entry:
            raise CohortError(f"{other} and {entry} are both named '{name}'", problem="repeated_name")
    if is_study or not paths.keys() & set(MODALITIES):
        paths["dicom"] = directory
    return paths


def _get_stem(entry: Path) -> str:
    return entry.name.lower().removesuffix(get_image_suffix(entry.name) or ".zip")


def _is_extracted_archive(entry: Path) -> bool:
    return is_archive(entry) and entry.with_suffix("").is_dir()


def _contains_dicom(entry: Path) -> bool:
    if is_archive(entry):
        try:
            return any(map(is_dicom, list_files(entry)))
        except InputError:
            return True  # Loading the case reports the error.
    return any(map(is_dicom, walk_files(entry) if entry.is_dir() else [entry]))


def _create_case_files(paths: Mapping[str, Path], series: Mapping[str, int] = {}) -> CaseFiles:
    images = {name: paths[name] for name in (*IMAGES, PD) if name in paths}
    uses_ct = "pet" in {*paths, *series} and paths.keys() & {"dicom", *MRI}  # only to register PET to MRI
    ct = paths.get("ct") if uses_ct else None
    return CaseFiles(paths.get("dicom"), images, select_zone_masks(paths), ct=ct, series=series)


def _check_case_names(cases: Mapping[str, CohortCase]) -> None:
    locations: dict[str, str] = {}
    for location, case in cases.items():
        with add_error_context(location):
            if not (name := case.name):
                raise CohortError("the case name is empty; fill it in", problem="no_name")
            if _UNSAFE_NAME.search(name) or len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
                reason = f"the case name {name!r} is not a safe directory name on Linux and Windows"
                raise CohortError(f"{reason}; use a few letters, digits, - and _", problem="unsafe_name")
            other = locations.setdefault(unicodedata.normalize("NFC", name).casefold(), location)
            if other != location:
                raise CohortError(f"the case name '{name}' repeats {other}", problem="repeated_name")
