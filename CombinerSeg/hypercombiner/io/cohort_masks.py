"""The lesion and zone masks of a case, from a manifest's columns or a case directory's file names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.io.cohort_case import LesionFiles
from hypercombiner.io.errors import CohortError
from hypercombiner.io.images import get_image_suffix
from hypercombiner.io.manifest import LESION_COLUMNS, ZONE_PAIR_COLUMNS, ManifestRow

MAX_GRADE = 5
LIST_SEPARATOR = "|"  # No Windows path can contain it.
_LESION_NAME = re.compile(r"lesion(?!s)")  # `segment` writes its predictions to lesions.nii.gz.
_GRADE_TAG = re.compile(r"[-_ ]?grade[-_ ]?([^-_ ]*)")
_IMAGE_TAG = re.compile(r"[-_ ](adc|t2w?)(?![a-z0-9])")


def parse_lesion_columns(row: ManifestRow) -> tuple[LesionFiles, ...]:
    """Read the parallel lists in `LESION_COLUMNS`. An entry is empty where an outline or grade is unknown."""
    lists = {
        column: text.split(LIST_SEPARATOR) for column in LESION_COLUMNS if (text := row.get_text(column))
    }
    if len(set(map(len, lists.values()))) > 1:
        counts = ", ".join(f"{column} has {len(entries)}" for column, entries in lists.items())
        reason = f"each lesion needs one entry in each list, separated by '{LIST_SEPARATOR}', but {counts}"
        raise InvalidValueError(reason, name="lesion")
    lesions = []
    for cells in zip(*lists.values(), strict=True):
        entry = replace(row, cells=dict(zip(lists, map(str.strip, cells), strict=True)))
        paths = {"t2w": entry.get_path("lesion"), "adc": entry.get_path("lesion_adc")}
        masks = {name: path for name, path in paths.items() if path}
        grade = entry.get_integer("lesion_grade", MAX_GRADE)
        if masks:
            lesions.append(LesionFiles(masks, grade))
        elif grade is not None:
            reason = f"lesion_grade {grade} has no mask in lesion or lesion_adc; a patient's goes in grade"
            raise InvalidValueError(reason, name="lesion_grade")
    return tuple(lesions)


def parse_lesion_file_names(paths: Iterable[Path]) -> tuple[LesionFiles, ...]:
    """Group masks such as `lesion1_grade3.nii.gz` and `lesion1_adc.nii.gz` by their names without tags."""
    masks: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    grades: dict[str, int] = {}
    for path in paths:
        if not ((suffix := get_image_suffix(path.name)) and _LESION_NAME.match(path.name.lower())):
            continue
        stem = path.name.lower().removesuffix(suffix)
        name = re.sub("[-_ ]", "", _IMAGE_TAG.sub("", _GRADE_TAG.sub("", stem)))
        image = "adc" if "adc" in _IMAGE_TAG.findall(stem) else "t2w"
        if (other := masks[name].setdefault(image, path)) != path:
            reason = f"{other} and {path} are the same outline; number the lesions, as in lesion1 and lesion2"
            raise CohortError(reason, problem="repeated_name")
        for text in _GRADE_TAG.findall(stem):
            if not re.fullmatch(f"[0-{MAX_GRADE}]", text) or grades.setdefault(name, int(text)) != int(text):
                reason = f"{path} has the grade '{text}'; give each lesion one grade from 0 to {MAX_GRADE}"
                raise InvalidValueError(reason, name="lesion_grade")
    return tuple(LesionFiles(dict(sorted(masks[n].items(), reverse=True)), grades.get(n)) for n in masks)


def select_zone_masks(paths: Mapping[str, Path]) -> Path | tuple[Path, Path] | None:
    """Return the label map `zones`, or the two masks of `ZONE_PAIR_COLUMNS`."""
    if not (present := [name for name in ZONE_PAIR_COLUMNS if name in paths]):
        return paths.get("zones")
    if "zones" in paths:
        raise InvalidValueError(f"zones and {present[0]} are both given; remove one", name="zones")
    for name in ZONE_PAIR_COLUMNS:
        if name not in paths:
            raise MissingInputError(f"{present[0]} is given without {name}", name=name)
    peripheral, transition = (paths[name] for name in ZONE_PAIR_COLUMNS)
    return peripheral, transition
