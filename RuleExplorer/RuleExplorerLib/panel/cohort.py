"""The Cohort section: open existing results, or run `discover` or `evaluate` in the background."""

from pathlib import Path

import qt

from CombinerSegLib import dependencies
from CombinerSegLib.panel import widgets
from CombinerSegLib.panel.widgets import add_rows, create_button, create_label, create_row
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.utils.text import format_count
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.panel.ranking import RankingSelector


class CohortSection:
    def __init__(self, logic: RuleExplorerLogic) -> None:
        self.logic, self.cohort = logic, logic.cohort
        self._listed_cases: dict[str, str] = {}
        self.widget, form = widgets.create_section("Cohort")
        tooltip = "Open the output directory of discover or evaluate."
        self.open_button = create_button("Open results…", self._open_results, tooltip)
        self.report_button = create_button("View report", self._view_report)
        self.close_button = create_button("Close results", self._close_results)

        self.setup_section, setup_form = widgets.create_section("Run on a labelled cohort", collapsed=True)
        self.cases_edit, self.output_edit = qt.QLineEdit(), qt.QLineEdit()
        self.cases_edit.readOnly = self.output_edit.readOnly = True
        self.cases_edit.placeholderText = "A directory of cases, or a CSV manifest"
        self.output_edit.placeholderText = "A directory outside the cohort"
        self.cases_button = create_button("Directory…", lambda: self._browse_directory(self.cases_edit))
        self.manifest_button = create_button("Manifest…", self._browse_manifest)
        self.output_button = create_button("Directory…", lambda: self._browse_directory(self.output_edit))
        self.ranking = RankingSelector()
        self.include_trained_box = qt.QCheckBox("Include training patients (biases metrics upward)")
        self.discover_button = create_button("Discover rules", lambda: self._start_run(evaluate=False))
        self.discover_button.toolTip = "Rank all rules on a selection set, and test the best one."
        self.evaluate_button = create_button("Evaluate current rule", lambda: self._start_run(evaluate=True))
        setup_form.addRow("Cases:", create_row(self.cases_edit, self.cases_button, self.manifest_button))
        setup_form.addRow("Output:", create_row(self.output_edit, self.output_button))
        setup_form.addRow("Rank by:", self.ranking.layout)
        add_rows(setup_form, self.include_trained_box, create_row(self.discover_button, self.evaluate_button))

        self.progress_bar, self.cancel_button = qt.QProgressBar(), create_button("Cancel", self._cancel_run)
        self.status_label, self.message_label, self.excluded_label = (create_label() for _ in range(3))
        self.excluded_table = widgets.create_table()
        self.excluded_table.verticalHeader().visible = self.message_label.visible = False
        self.excluded_table.setFixedHeight(100)
        form.addRow(create_row(self.open_button, self.report_button, self.close_button))
        add_rows(form, self.setup_section, create_row(self.progress_bar, self.cancel_button))
        add_rows(form, self.status_label, self.message_label, self.excluded_label, self.excluded_table)

    def refresh_widgets(self) -> None:
        report, task = self.cohort.report, self.cohort.task
        self.report_button.enabled = self.close_button.enabled = report is not None
        self.discover_button.enabled = self.evaluate_button.enabled = not task.is_running
        self.progress_bar.visible = self.cancel_button.visible = task.is_running
        self.progress_bar.value = round(100 * (task.status.progress or 0))
        widgets.show_status(self.status_label, task.status)
        cases, outcome = task.worker.skipped_cases, "failed in this run"
        if report and not (task.is_running or cases):
            cases, outcome = report.problems, "excluded from all metrics"
        self.excluded_label.text = f"{format_count(len(cases), 'case')} {outcome}:"
        self.excluded_label.visible = self.excluded_table.visible = bool(cases)
        if cases != self._listed_cases:
            self._listed_cases = dict(cases)
            widgets.fill_table(self.excluded_table, ["Case", "Reason"], list(cases.items()))

    def _open_results(self) -> None:
        with widgets.show_errors(self.message_label):
            if dependencies.ensure_installed() and (path := self._select_directory("results")):
                self.cohort.open_report(Path(path))
        self.logic.notify_changed()

    def _view_report(self) -> None:
        path = self.cohort.report_directory / "report.html"
        with widgets.show_errors(self.message_label), add_error_context(path), path.open("rb"):
            qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(path)))

    def _close_results(self) -> None:
        self.cohort.report = None
        self.logic.notify_changed()

    def _select_directory(self, purpose: str) -> str:
        return str(qt.QFileDialog.getExistingDirectory(self.widget, f"Select the {purpose} directory"))

    def _browse_directory(self, edit: widgets.Widget) -> None:
        edit.text = self._select_directory("cohort" if edit is self.cases_edit else "output") or edit.text

    def _browse_manifest(self) -> None:
        path = qt.QFileDialog.getOpenFileName(self.widget, "Select a manifest", "", "Manifests (*.csv)")
        self.cases_edit.text = path or self.cases_edit.text

    def _start_run(self, *, evaluate: bool) -> None:
        with widgets.show_errors(self.message_label):
            if not ((cases := self.cases_edit.text) and (output := self.output_edit.text)):
                raise InputError("Select the cases and an output directory first.")
            if dependencies.ensure_installed():
                from hypercombiner.evaluation.config import RankingConfig

                ranking = RankingConfig(self.ranking.metric, self.ranking.area)
                options = {"ranking": ranking, "include_trained": self.include_trained_box.checked}
                self.cohort.start_run(Path(cases), Path(output), evaluate=evaluate, **options)
        self.logic.notify_changed()

    def _cancel_run(self) -> None:
        self.cohort.cancel_run()
        self.logic.notify_changed()
