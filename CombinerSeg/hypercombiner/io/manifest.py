"""Parse a cohort's CSV manifest, tolerating the formats that spreadsheets save and people type."""

import csv
import difflib
import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hypercombiner.data.modalities import CLINICAL_VALUES, IMAGES
from hypercombiner.errors import InvalidValueError, LimitExceededError, MissingInputError, add_error_context
from hypercombiner.io.dicom import PD, SERIES_INPUTS
from hypercombiner.io.errors import TableError
from hypercombiner.io.images import get_image_suffix

MAX_TABLE_BYTES = 128 << 20
ZONE_PAIR_COLUMNS = ("zones_pz", "zones_tz")
PATH_COLUMNS = ("dicom", *IMAGES, PD, "ct", "zones", *ZONE_PAIR_COLUMNS, "lesion", "lesion_adc")
LESION_COLUMNS = ("lesion", "lesion_adc", "lesion_grade")
SERIES_COLUMNS = {name: f"{name}_series" for name in SERIES_INPUTS}
_DICOM_COLUMNS = (*SERIES_COLUMNS.values(), "dicom_study")
_COLUMNS = ("case", *PATH_COLUMNS, *_DICOM_COLUMNS, "patient", *CLINICAL_VALUES, "grade", "lesion_grade")
_COLUMNS_WITHOUT_UNITS = ("weight", "height")  # Ignored, because they may be in pounds and metres.
_COLUMN_ADVICE = f"name that column one of {', '.join(_COLUMNS)}, or start its name with # to ignore it"
_MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")

type Records = Iterator[tuple[int, list[str]]]
"""The line number and the cells of each non-blank row."""


@dataclass(frozen=True)
class ManifestRow:
    """The cells of one case, by column name. A missing value reads as an empty string or None."""

    line: int
    cells: Mapping[str, str]
    directory: Path
    """The base of relative paths."""
    delimiter: str

    def get_text(self, column: str) -> str:
        text = self.cells.get(column, "")
        return "" if text.lower() in _MISSING_VALUES else text

    def get_path(self, column: str) -> Path | None:
        if re.search(r"[\x00-\x1f]", text := self.get_text(column)):
            raise InvalidValueError(f"{column} {text!r} contains a control character; retype it", name=column)
        return self.resolve_path(text) if text else None

    def resolve_path(self, cell: str) -> Path:
        return self.directory / cell.replace("\\", "/")

    def get_number(self, column: str, maximum: float, *, integer: bool = False) -> float | None:
        """Parse a number from 0 to `maximum`, written with a decimal point or a decimal comma."""
        if not (text := self.get_text(column)):
            return None
        thousands_separator = "." if self.delimiter == ";" else ","
        if re.fullmatch(rf"[1-9]\d{{0,2}}[{thousands_separator}]\d{{3}}", text):
            reason = f"{column} '{text}' is ambiguous; use no thousands separator and at most two decimals"
            raise TableError(reason, problem="ambiguous", column=column)
        is_number = re.fullmatch(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text)
        if not is_number or (value := float(text.replace(",", "."))) > maximum or (integer and value % 1):
            expected = f"{'an integer' if integer else 'a number'} from 0 to {maximum:.10g}"
            raise InvalidValueError(f"{column} '{text}' must be {expected} in digits, or empty", name=column)
        return value

    def get_integer(self, column: str, maximum: int) -> int | None:
        return None if (value := self.get_number(column, maximum, integer=True)) is None else int(value)


def read_table(path: Path, key_column: str, example_header: str) -> tuple[list[str], Records, str]:
    """Return the column names, the data rows and the delimiter of a CSV file.

    The header is the first row that contains `key_column`. Titles and Excel's `sep=` line may precede it.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        reason = f"the table is too large: the limit is {MAX_TABLE_BYTES >> 20} MiB"
        raise LimitExceededError(reason, limit=MAX_TABLE_BYTES)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TableError("the file is not UTF-8 text; save it as 'CSV UTF-8'", problem="encoding") from None
    for line in text.split("\n", 100)[:100]:
        for delimiter in ",;\t|":
            names = _normalise_names(line.replace('"', "").split(delimiter))
            if len(names) > 1 and key_column in names:
                records = _parse_records(text, delimiter)
                rows = (_normalise_names(cells) for _, cells in records)
                return next((row for row in rows if key_column in row), []), records, delimiter
    reason = f"the file has no header row with a '{key_column}' column and others, such as: {example_header}"
    raise TableError(reason, problem="header", column=key_column)


def read_manifest(path: Path) -> Iterator[ManifestRow]:
    """Yield the rows of a manifest, and reject one whose images a misnamed column would silently drop."""
    columns, records, delimiter = read_table(path, "case", example_header="case,t2w,dwi,adc")
    _check_columns(columns)
    for line, cells in records:
        if _normalise_name(cells[0]) == columns[0] and _normalise_names(cells) == columns:
            continue  # the header of a second, concatenated manifest
        row = ManifestRow(line, dict(zip(columns, cells, strict=False)), path.parent, delimiter)
        with add_error_context(f"line {line}"):
            if any(cells[len(columns) :]):
                reason = f"the row has more cells than the header; quote values that contain '{delimiter}'"
                raise TableError(reason, problem="cell_count")
            for column, cell in zip(columns, cells, strict=False):
                if column not in _COLUMNS and not column.startswith("#") and _is_unused_image(row, cell):
                    reason = f"'{cell}' is in the unknown column '{column}'; {_COLUMN_ADVICE}"
                    raise TableError(reason, problem="unknown", column=column)
        yield row


def _parse_records(text: str, delimiter: str) -> Records:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TableError(f"line {reader.line_num} is not valid CSV: {error}", problem="syntax") from None


def _normalise_names(cells: list[str]) -> list[str]:
    return [_normalise_name(cell) for cell in cells]


def _normalise_name(cell: str) -> str:
    """Return the column name for a header cell: `weight_kg` for `Weight (kg)`, `psa` for `PSA (ng/mL)`."""
    cell = cell.strip().lower()
    name = re.sub(r"[ (\[]+", "_", cell.rstrip(")]"))
    return name if name in _COLUMNS else re.sub(r"[(\[].*[)\]]", "", cell).strip()


def _check_columns(columns: list[str]) -> None:
    # Two-letter names are not suggested, because too much resembles them: `pid` is not a misspelt `pd`.
    unused_names = [name for name in _COLUMNS if name not in columns and len(name) > 2]
    for column in columns:
        if column in _COLUMNS and columns.count(column) > 1:
            raise TableError(f"the column '{column}' occurs twice", problem="repeated", column=column)
        if column in (*_COLUMNS, *_COLUMNS_WITHOUT_UNITS) or column.startswith("#"):
            continue
        # A shared prefix is not a misspelling: `lesion_id` is not `lesion_adc`.
        cutoff = 0.9 if column.startswith(("lesion_", "lesion ")) else 0.8
        if matches := difflib.get_close_matches(column, unused_names, 1, cutoff):
            reason = f"the column '{column}' is unknown (did you mean '{matches[0]}'?); {_COLUMN_ADVICE}"
            raise TableError(reason, problem="unknown", column=column)
    if not set(columns) & set(PATH_COLUMNS):
        reason = f"the manifest has no column of paths; add one of {', '.join(PATH_COLUMNS)}"
        raise MissingInputError(reason, name="dicom")


def _is_unused_image(row: ManifestRow, cell: str) -> bool:
    """Return whether a cell names an image file, or a directory that contains none of the row's paths."""
    directory = row.resolve_path(cell)
    if re.search(r"[^\W\d]|\d[/\\]", cell) and os.path.isdir(directory):  # noqa: PTH112 (Path raises if long)
        return not any(path and path.is_relative_to(directory) for path in map(row.get_path, PATH_COLUMNS))
    return bool(get_image_suffix(cell))
