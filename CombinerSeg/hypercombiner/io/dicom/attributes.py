"""Look up arbitrary DICOM attributes with pydicom, for readers that need more than a `SliceHeader`."""

import math
import warnings
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Self

from pydicom import Dataset
from pydicom.valuerep import DT

from hypercombiner.io.dicom.header import SliceHeader


class Attributes:
    """A chain of datasets, searched in order. An absent or malformed value reads as empty or None."""

    def __init__(self, *datasets: Dataset) -> None:
        self._datasets = datasets

    @classmethod
    def from_headers(cls, headers: Iterable[SliceHeader]) -> Iterator[Self]:
        """Yield the attributes of each slice, with functional groups flattened as in a classic file."""
        path, dataset = None, Dataset()
        for header in headers:
            if header.path != path:
                path, dataset = header.path, header.read_dataset()
            frame = dataset.get("PerFrameFunctionalGroupsSequence", [])[header.frame_index or 0 :][:1]
            groups = [*frame, *dataset.get("SharedFunctionalGroupsSequence", [])]
            yield cls(*(e.value[0] for group in groups for e in group if e.VR == "SQ" and e.value), dataset)

    def with_fallback(self, fallback: "Attributes") -> "Attributes":
        return Attributes(*self._datasets, *fallback._datasets)

    def get_items(self, key: str | int) -> list["Attributes"]:
        return [Attributes(item) for item in self._get_value(key) or () if isinstance(item, Dataset)]

    def get_first_item(self, key: str | int) -> "Attributes":
        return next(iter(self.get_items(key)), Attributes())

    def get_text(self, key: str | int) -> str:
        """Return the value as stripped, upper-case text."""
        value = self._get_value(key)  # Private tags may be undecoded bytes.
        text = value.decode("latin-1") if isinstance(value, bytes) else "" if value is None else str(value)
        return text.strip("\0 ").upper()

    def get_number(self, key: str | int) -> float | None:
        try:
            return value if math.isfinite(value := float(self.get_text(key))) else None
        except ValueError:
            return None

    def get_datetime(self, key: str | int, date: str = "") -> datetime | None:
        """Return a DT value, or a TM value on `date` (YYYYMMDD), as a naive time in the scanner's zone."""
        text = date + self.get_text(key).replace(":", "")
        try:
            value = DT(text) if text[:12].isdigit() and len(text) >= 12 else None
            if value and value.tzinfo and (zone := self.get_text("TimezoneOffsetFromUTC")):
                value = value.astimezone(datetime.strptime(zone, "%z").tzinfo)
        except (ValueError, OverflowError):
            return None
        return value and datetime.combine(value.date(), value.time())

    def _get_value(self, key: str | int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return next((dataset[key].value for dataset in self._datasets if key in dataset), None)
