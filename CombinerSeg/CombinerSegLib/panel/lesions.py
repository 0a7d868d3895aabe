"""The Lesions section: the lesion table, manual editing and export."""

from pathlib import Path

import numpy as np
import qt
import slicer

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.run import start_task
from CombinerSegLib.scene import views
from CombinerSegLib.scene.edits import open_segment_editor
from CombinerSegLib.scene.lesion_table import (
    format_lesion_rows,
    format_score,
    list_lesion_warnings,
    sort_lesions,
)
from CombinerSegLib.scene.state import Node
from hypercombiner.data.modalities import get_display_name
from hypercombiner.inference.result import Result
from hypercombiner.postprocessing.uncounted_evidence import UNCOUNTED_EVIDENCE_EXPLANATION
from hypercombiner.reporting.export import EXPORT_FORMATS, require_exportable
from hypercombiner.significance.scores import CASE_SCORE_EXPLANATION, Point, get_significance_explanation
from hypercombiner.utils.text import format_list

COLUMN_TOOLTIPS = {
    "Side": "The patient's side.",
    "mL": "Volume.",
    "mm": "Largest diameter.",
    "Sector": "The PI-RADS sector that contains most of the lesion.",
    "High grade": "The radiomics model's mean probability of high grade.",
    "Warnings": "Also listed below the table.",
}
EVIDENCE_TOOLTIP = "This input's mean probability in the lesion."
MAX_UNCOUNTED_LINES = 5


class LesionsSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic, self.results = logic, logic.results
        self._points: list[Point] = []
        self._sources: list[Node | None] = []
        self.widget, form = ui.create_section("Lesions")
        self.summary_label, self.warnings_label = ui.create_label(), ui.create_label(line_count=2)
        self.stale_label, self.notes_label, self.export_label = (ui.create_label() for _ in range(3))
        self.case_score_label, self.uncounted_label = ui.create_label(), ui.create_label()
        self.case_score_label.toolTip = f"<p>{CASE_SCORE_EXPLANATION}</p>"
        self.uncounted_label.toolTip = f"<p>{UNCOUNTED_EVIDENCE_EXPLANATION}</p>"
        self.table = ui.create_table(lambda row: views.jump_to_position(self._points[row]), height=128)
        tooltip = "Open Segment Editor. Rule changes never overwrite an edit."
        self.edit_button = ui.create_button("Edit manually", self._edit_lesions, tooltip)
        self.source_box = ui.create_combo_box(self._select_source)
        self.source_box.toolTip = "The segmentation used for the table, the report and the export."
        self.export_button = ui.create_button("Export…", self._start_export, "Write the report and the maps.")
        self.export_dicom_button = ui.create_button(
            "Export as DICOM…",
            lambda: self._start_export(*EXPORT_FORMATS),
            f"Also write {format_list(EXPORT_FORMATS.values())}, and import them. For research only.",
        )
        ui.add_rows(form, self.summary_label, self.case_score_label, self.stale_label)
        ui.add_rows(form, self.table, self.warnings_label, self.uncounted_label)
        ui.add_rows(form, self.notes_label, ui.create_row(self.edit_button, self.source_box))
        ui.add_rows(form, ui.create_row(self.export_button, self.export_dicom_button), self.export_label)

    def refresh_widgets(self) -> None:
        result, edited, task = self.results.reported_result, self.results.edited, self.logic.export_task
        self.edit_button.enabled = self.table.visible = self.warnings_label.visible = result is not None
        self.export_button.enabled = self.export_dicom_button.enabled = bool(result) and not task.is_running
        ui.show_status(self.export_label, task.status)
        self._sources = [None, *(copies := edited.copies)]
        items = ["Report the rule's lesions", *(f'Report "{node.GetName()}"' for node in copies)]
        ui.set_combo_box_items(self.source_box, items, self._sources.index(edited.node))
        self.source_box.enabled = len(items) > 1
        ui.set_label_text(self.stale_label, self._describe_stale_results(result), is_error=True)
        ui.set_label_text(self.notes_label, "\n".join(result.provenance.notes if result else ()))
        ui.set_label_text(self.case_score_label, _describe_case_score(result) if result else "")
        ui.set_label_text(self.uncounted_label, _describe_uncounted_evidence(result) if result else "")
        if not result:
            ui.fill_table(self.table, [], [])
            ui.set_label_text(self.summary_label, "No results yet. Select the inputs and click Run.")
            return
        header, *rows = format_lesion_rows(result)
        ui.fill_table(self.table, header, rows)
        tooltips = COLUMN_TOOLTIPS | {"Significance": get_significance_explanation(result.provenance.models)}
        for column, title in enumerate(header):
            tooltip = tooltips.get(title, EVIDENCE_TOOLTIP * (column > header.index("Significance")))
            self.table.horizontalHeaderItem(column).setToolTip(tooltip and f"<p>{tooltip}</p>")  # HTML wraps.
        self._points = [result.scoring_points[lesion.label - 1] for lesion in sort_lesions(result)]
        self.warnings_label.text = _describe_warnings(result)
        ui.set_label_text(self.summary_label, self._describe_result(result))

    def _describe_result(self, result: Result) -> str:
        count, edited_node, zones = len(result.lesions), self.results.edited.node, result.region.zones
        source = f'edited manually in "{edited_node.GetName()}"' if edited_node else "detected by the rule"
        gland_ml = np.count_nonzero(zones.array) * zones.grid.voxel_ml
        text = f"{count or 'No'} lesion{'s' * (count != 1)}, {source}. Gland volume: {gland_ml:.1f} mL."
        psa = (self.logic.state["values"] or {}).get("psa")
        return text if psa is None else f"{text} PSA density: {psa / gland_ml:.3f} ng/mL²."

    def _describe_stale_results(self, result: Result | None) -> str:
        warnings = []
        if result and result.rule != self.logic.rule and not self.logic.worker.is_busy:
            warnings.append("These results were not computed with the current rule.")
        if result and (zones := self.results.edited_zones) and slicer.mrmlScene.IsNodePresent(zones):
            warnings.append(f'"{zones.GetName()}" is not in use. Select it under Inputs and click Run.')
        return " ".join(warnings)

    def _edit_lesions(self) -> None:
        image = next(iter(self.logic.state.inputs.values()))
        open_segment_editor(self.results.edited.node or self.results.lesions.node, image)

    def _select_source(self, index: int) -> None:
        self.results.edited.select_copy(self._sources[index])
        self.logic.request_update()

    def _start_export(self, *dicom_formats: str) -> None:
        def export_to_selected_directory() -> None:
            if dicom_formats:  # Fail before the dialog opens.
                require_exportable(self.logic.read_case(), dicom_formats)
            if directory := qt.QFileDialog.getExistingDirectory(self.widget, "Export to a subdirectory of"):
                self.logic.export(directory, dicom_formats, _open_report)

        start_task(self.logic.export_task, export_to_selected_directory)
        self.refresh_widgets()


def _open_report(directory: Path) -> None:
    qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(directory / "report.html")))


def _describe_case_score(result: Result) -> str:
    if result.case_score is None:
        return ""
    return f"Case score: {format_score(result.case_score)} (probability of ISUP grade group 2 or higher)."


def _describe_uncounted_evidence(result: Result) -> str:
    if not (regions := result.uncounted_evidence):
        return ""
    lines = []
    for region in regions[:MAX_UNCOUNTED_LINES]:
        details = (
            region.sector,
            f"{region.volume_ml:.2f} mL",
            f"peak {region.peak_evidence:.2f}",
            *region.flags,
        )
        lines.append(f"• {get_display_name(region.input)}: {', '.join(details)}")
    if omitted_count := len(regions) - len(lines):
        lines.append(f"• {omitted_count} more in the exported report")
    return "\n".join(["Strong evidence that is not counted as a lesion:", *lines])


def _describe_warnings(result: Result) -> str:
    """Return the warnings in full, because the table's last column is usually scrolled out of view."""
    if not result.lesions:
        return "A result without lesions does not rule out cancer."
    labels: dict[str, list[str]] = {}
    for lesion in result.lesions:
        for warning in list_lesion_warnings(lesion):
            labels.setdefault(warning.rstrip("."), []).append(str(lesion.label))
    text = " ".join(f"No. {format_list(numbers)}: {warning}." for warning, numbers in labels.items())
    return text or "Click a row to jump to the lesion. Hover over a column heading for its definition."
