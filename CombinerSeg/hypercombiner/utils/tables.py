"""CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

CSV_ENCODING = "utf-8-sig"  # Excel needs the byte-order mark to read UTF-8.

# A formula character wherever a spreadsheet may start a cell. Many European locales split at a semicolon.
_FORMULA_START = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')

type Row = Mapping[str, object]


def write_csv(path: Path, rows: Sequence[Row], columns: Iterable[str] = (), *, append: bool = False) -> None:
    """Write `rows`; `columns` defaults to all their keys. Pass numbers as such: the text "-1" is escaped."""
    names = [*columns] or [*dict.fromkeys(name for row in rows for name in row)]
    header = [] if append else [dict(zip(names, names, strict=True))]
    mode = "a" if append else "w"
    with path.open(mode, encoding=CSV_ENCODING, errors="backslashreplace", newline="") as file:
        escaped = ({name: escape_formula(cell) for name, cell in row.items()} for row in [*header, *rows])
        csv.DictWriter(file, names).writerows(escaped)


def escape_formula(cell: object) -> object:
    """Insert an apostrophe wherever a spreadsheet would interpret the text as a formula."""
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell
