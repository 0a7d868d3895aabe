"""The Summary section: the source of the results, their conclusion, and the progress on the open case."""

import qt

from CombinerSegLib import dependencies
from CombinerSegLib.background_task import Status
from CombinerSegLib.panel import widgets
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.panel.descriptions import describe_results, describe_settings


class SummarySection:
    def __init__(self, logic: RuleExplorerLogic) -> None:
        self.logic = logic
        self.widget, form = widgets.create_section("Summary")
        self.source_box, self.progress_bar = widgets.create_combo_box(self._select_source), qt.QProgressBar()
        self.cancel_button = widgets.create_button("Cancel", self._cancel_queries, "Stop the analysis.")
        self.resume_button = widgets.create_button("Resume", self._resume_queries, "Restart the analysis.")
        self.status_label, self.settings_label = widgets.create_label(), widgets.create_label()
        self.summary_label = widgets.create_label(line_count=2)
        # These stay visible while there is a case, so that the rule table does not move under the mouse.
        self._progress_widgets = self.progress_bar, self.cancel_button, self.resume_button
        form.addRow("Results for:", self.source_box)
        progress_row = widgets.create_row(*self._progress_widgets)
        widgets.add_rows(form, progress_row, self.status_label, self.summary_label, self.settings_label)

    def refresh_widgets(self) -> None:
        logic, scheduler, cohort = self.logic, self.logic.scheduler, self.logic.cohort
        sources = ["Current case"]
        if cohort.report:
            sources.append(f"Cohort {cohort.report.kind} ({cohort.report_directory.name})")
        widgets.set_combo_box_items(self.source_box, sources, int(logic.shows_cohort))
        status, is_running = scheduler.status, scheduler.task.is_running
        if is_running:
            text, percent, status = status.text, round(100 * (status.progress or 0)), Status()
        else:
            text, percent = ("Stopped", 0) if scheduler.stop_status else ("Up to date", 100)
        self.progress_bar.format, self.progress_bar.value = text, percent
        for widget in self._progress_widgets:
            widget.visible = logic.result is not None
        self.cancel_button.enabled, self.resume_button.enabled = is_running, scheduler.stop_status is not None
        widgets.show_status(self.status_label, logic.annotation_error or status)
        widgets.set_label_text(self.summary_label, describe_results(logic))
        widgets.set_label_text(self.settings_label, describe_settings(logic))

    def _select_source(self, index: int) -> None:
        self.logic.cohort.is_selected = bool(index)
        self.logic.notify_changed()

    def _cancel_queries(self) -> None:
        self.logic.scheduler.stop_queries(Status("Cancelled."))
        self.logic.notify_changed()

    def _resume_queries(self) -> None:
        if dependencies.ensure_installed():
            self.logic.scheduler.resume_queries()
        self.logic.notify_changed()
