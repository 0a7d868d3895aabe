"""Export results as DICOM objects that reference the source images. Importing this loads no library."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from hypercombiner.errors import InvalidValueError

if TYPE_CHECKING:
    from hypercombiner.data.case import Case

EXPORT_FORMATS = {
    "seg": "Segmentations",
    "rtstruct": "RT Structure Set",
    "pmap": "Parametric Map of probability",
    "sr": "measurement report",
}


def validate_export_formats(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` in the order of EXPORT_FORMATS. "sr" adds "seg", since it references the segments."""
    requested = set(names)
    if unknown := sorted(requested - EXPORT_FORMATS.keys()):
        reason = f"unknown export format {unknown[0]!r}; the formats are {', '.join(EXPORT_FORMATS)}"
        raise InvalidValueError(reason, name="exports", option="exports")
    requested |= {"seg"} if "sr" in requested else set()
    return tuple(name for name in EXPORT_FORMATS if name in requested)


def require_exportable(case: "Case", formats: Collection[str]) -> None:
    """Raise ExportSourceError, before any inference, if DICOM objects cannot reference the case's images."""
    if validate_export_formats(formats):
        from hypercombiner.reporting.export.source import SourceSeries

        SourceSeries.from_case(case)
