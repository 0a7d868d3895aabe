"""The layout of the public repository rcuocolo/PROSTATEx_masks, as a cohort.

Its file names vary in letter case, separators and digits, so files are matched by patient and finding number.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from hypercombiner.errors import InvalidValueError, add_error_context
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase, LesionFiles
from hypercombiner.io.errors import CohortError
from hypercombiner.io.images import get_image_suffix
from hypercombiner.io.manifest import read_table

GRADE_TABLE = "Files/lesions/PROSTATEx_Classes.csv"
_NAME = re.compile(r"prostatex[-_](\d+)(?:[-_]finding(\d+))?", re.IGNORECASE)
_GRADES = {"no biopsy information": 0} | {str(grade): grade for grade in range(6)}  # The first is PI-RADS 2.

type _Key = tuple[int, int | None]
"""The patient number, and the finding number if there is one."""


def list_published_cases(root: Path) -> Iterator[tuple[str, CohortCase]]:
    """Yield each patient that has an image, with its location for error messages."""
    images = {
        "t2w": _index_files(root / "Files/prostate/Images") | _index_files(root / "Files/lesions/Images/T2"),
        "dwi": _index_files(root / "Extra/DWI"),
        "adc": _index_files(root / "Files/lesions/Images/ADC"),
    }
    peripheral, transition = (_index_files(root / f"Files/prostate/mask_{zone}") for zone in ("pz", "tz"))
    masks = {"t2w": _index_files(root / "Files/lesions/Masks/T2")}
    masks["adc"] = _index_files(root / "Files/lesions/Masks/ADC")
    grades = _read_grades(root / GRADE_TABLE)
    for patient in sorted({patient for paths in images.values() for patient, _ in paths}):
        name, key, lesions = f"ProstateX-{patient:04}", (patient, None), []
        for finding in sorted(
            {k for k in (*grades, *masks["t2w"], *masks["adc"]) if k[0] == patient}, key=str
        ):
            outlines = {image: paths[finding] for image, paths in masks.items() if finding in paths}
            if finding not in grades or not outlines:
                reason = f"finding {finding[1]} of {name} needs both a mask and a row in {GRADE_TABLE}"
                raise InvalidValueError(reason, name="lesion")
            lesions.append(LesionFiles(outlines, grades[finding], is_single_finding=True))
        zones = (peripheral[key], transition[key]) if key in peripheral and key in transition else None
        files = CaseFiles(images={n: paths[key] for n, paths in images.items() if key in paths}, zones=zones)
        yield f"patient {name}", CohortCase(name, files, tuple(lesions))


def _parse_key(name: str) -> _Key | None:
    match = _NAME.match(name)
    return (int(match[1]), int(match[2]) if match[2] else None) if match else None


def _index_files(directory: Path) -> dict[_Key, Path]:
    paths: dict[_Key, Path] = {}
    for path in sorted(directory.glob("*")):
        key = _parse_key(path.name)
        if key and get_image_suffix(path.name) and (other := paths.setdefault(key, path)) != path:
            raise CohortError(f"{other} and {path.name} are for the same image", problem="repeated_name")
    return paths


def _read_grades(path: Path) -> dict[_Key, int]:
    grades: dict[_Key, int] = {}
    with add_error_context(GRADE_TABLE):
        columns, records, _ = read_table(path, "id", example_header="ID,Gleason Grade Group")
        for line, cells in records:
            row = dict(zip(columns, cells, strict=False))
            name, text = row.get("id", ""), " ".join(row.get("gleason grade group", "").split())
            key, grade = _parse_key(name), _GRADES.get(text.lower())
            if key is None or grade is None or grades.setdefault(key, grade) != grade:
                reason = (
                    f"line {line} has the ID {name!r} and the Gleason Grade Group {text!r}; each ID, such as "
                    "ProstateX-0001_Finding1, needs one grade group from 0 to 5, or 'No biopsy information'"
                )
                raise InvalidValueError(reason, name="grade")
    return grades
