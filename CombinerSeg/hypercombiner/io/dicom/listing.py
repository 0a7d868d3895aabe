"""Format the series of a study as a table, so that a user can check or override the selection."""

from collections.abc import Mapping

from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import SliceStack

_COLUMNS = ("Series", "Used as", "Looks like", "Plane", "Slices", "Images", "Voxel, mm", "b", "Description")


def format_series_table(study: list[Series], selected: Mapping[str, SliceStack]) -> str:
    """Return a table for the screen, never for a report: series descriptions may name the patient."""
    rows = [_COLUMNS, *(_format_row(series, selected) for series in study)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_row(series: Series, selected: Mapping[str, SliceStack]) -> tuple[str, ...]:
    header = series.first_header
    cells = (
        str(header.series_number),
        ", ".join(name for name, stack in selected.items() if any(h is header for h in stack.series.headers)),
        series.sequence_type or {"MR": "", "PT": "pet"}.get(header.modality, header.modality.lower()),
        series.plane or "",
        str(series.slice_count or ""),
        str(len(series.headers)),
        " x ".join(f"{mm:.2g}" for mm in (*header.pixel_spacing[::-1], series.slice_spacing) if mm),
        ", ".join(f"{b:g}" for b in series.b_values) if series.sequence_type != "adc" else "",
        header.description,
    )
    return tuple("".join(filter(str.isprintable, cell)) or "-" for cell in cells)
