"""The lesion table as text, for the panel and for a table node."""

import vtk

from CombinerSegLib.scene.state import SceneState
from hypercombiner.data.modalities import get_display_name
from hypercombiner.inference.result import Result
from hypercombiner.postprocessing.lesions import Lesion
from hypercombiner.significance.scores import get_significance_sort_key

TABLE = "table"


def sort_lesions(result: Result) -> list[Lesion]:
    """Return the lesions in the table's order: by decreasing significance."""
    return sorted(
        result.lesions, key=lambda lesion: get_significance_sort_key(lesion.significance, lesion.label)
    )


def format_lesion_rows(result: Result) -> list[list[str]]:
    """Return a header row, followed by one row per lesion in the order of `sort_lesions`."""
    has_grades = result.high_grade is not None
    score_titles = ["Significance", *map(get_display_name, result.evidence)]
    score_titles += ["High grade"] * has_grades
    rows = [["No.", "Side", "Zone", "mL", "mm", "Sector", *score_titles, "Warnings"]]
    for lesion in sort_lesions(result):
        scores = [lesion.significance, *lesion.evidence.values()]
        scores += [result.compute_mean_high_grade(lesion.label)] * has_grades
        size = f"{lesion.volume_ml:.2f}", f"{lesion.largest_diameter_mm:.0f}"
        sector = lesion.sector.removeprefix(f"{lesion.side} ")
        cells = [str(lesion.label), lesion.side, lesion.zone, *size, sector]
        rows.append([*cells, *map(format_score, scores), "; ".join(list_lesion_warnings(lesion))])
    return rows


def list_lesion_warnings(lesion: Lesion) -> list[str]:
    return [
        *["crosses the midline"] * lesion.crosses_midline,
        *lesion.flags,
        *["mostly outside the gland"] * (lesion.share_outside_gland > 0.5),
        *filter(None, [lesion.significance_note]),
    ]


def format_score(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def write_lesion_table(state: SceneState, result: Result) -> None:
    node = state.get_node(TABLE) or state.create_node(TABLE, "vtkMRMLTableNode", "Lesion table")
    table = vtk.vtkTable()
    for title, *cells in zip(*format_lesion_rows(result), strict=True):
        column = vtk.vtkStringArray()
        column.SetName(title)
        for cell in cells:
            column.InsertNextValue(cell)
        table.AddColumn(column)
    node.SetAndObserveTable(table)
    node.SetUseColumnTitleAsColumnHeader(True)
    node.SetLocked(True)
