"""The Charts section: the report's charts, in which a click applies a rule."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import qt

from CombinerSegLib.panel import widgets
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.panel.rules import RulesSection

if TYPE_CHECKING:
    from hypercombiner.evaluation.charts import Chart
    from hypercombiner.evaluation.report import EvaluationReport

MIXTURES, ABLATION, PRECISION_RECALL = "Mixture weights", "Modality ablation", "Precision-recall"
CAPTIONS = {
    MIXTURES: "Each cell is a linear mixture, and the star marks the best. Click a cell to apply it.",
    ABLATION: "Performance with each subset of the inputs. Click a bar to apply its rule.",
    PRECISION_RECALL: "A dot is a rule, and a line one rule at all thresholds. Click a dot to apply it.",
    "FROC": "Lesion sensitivity against false positives per case, as PI-CAI defines them.",
}
CLICK_RADIUS_PIXELS = 22  # From the centre of a mixture's cell to its corner.


class ChartsSection:
    """The charts use the metric and zone that are selected in the Rules section."""

    def __init__(self, logic: RuleExplorerLogic, rules: RulesSection) -> None:
        self.logic, self._rules = logic, rules
        self.chart: Chart | None = None
        self._chart_key: object = None
        self.widget, form = widgets.create_section("Charts")
        self.kind_box = widgets.create_combo_box(lambda _: self.refresh_widgets())
        widgets.set_combo_box_items(self.kind_box, list(CAPTIONS), 0)
        # Only a button reports clicks without being subclassed. Its icon fills it, pixel for pixel.
        self.chart_button = widgets.create_button("", self._on_clicked)
        self.chart_button.styleSheet = "border: none; padding: 0"
        self.chart_button.focusPolicy, self.caption_label = qt.Qt.NoFocus, widgets.create_label()
        widgets.add_rows(form, ("Chart:", self.kind_box), self.chart_button, self.caption_label)

    def refresh_widgets(self) -> None:
        report, kind = self.logic.report if self.logic.has_ground_truth else None, self.kind_box.currentText
        self.chart_button.visible = self.kind_box.enabled = report is not None
        if not report:
            self.chart = self._chart_key = None
            self.caption_label.text = "Charts need ground truth: annotate a lesion or open cohort results."
        elif (key := (report, kind, self._rules.ranking.metric, self._rules.ranking.area)) != self._chart_key:
            self.chart, self._chart_key = _plot_chart(*key), key
            with tempfile.TemporaryDirectory() as directory:
                (path := Path(directory, "chart.png")).write_bytes(self.chart.png)
                pixmap = qt.QPixmap(str(path))
            self.chart_button.icon, self.chart_button.iconSize = qt.QIcon(pixmap), pixmap.size()
            self.chart_button.setFixedSize(pixmap.size())
            self.caption_label.text = CAPTIONS[kind]
            if kind == MIXTURES and report.headline.score.choosing is not None:
                self.caption_label.text += " Metrics are from the selection set."

    def _on_clicked(self) -> None:
        assert self.chart
        chart, point = self.chart, self.chart_button.mapFromGlobal(qt.QCursor.pos())
        if self.kind_box.currentText == ABLATION:  # Accept a click anywhere along a bar.
            chart = replace(chart, markers=[(point.x(), y, score) for _, y, score in chart.markers])
        if score := chart.find_rule_at(point.x(), point.y(), CLICK_RADIUS_PIXELS):
            self._rules.apply_rule(score.rule)


def _plot_chart(report: EvaluationReport, kind: str, metric: str, area: str) -> Chart:
    from hypercombiner.evaluation import charts

    if kind in (MIXTURES, ABLATION):
        return (charts.plot_simplex if kind == MIXTURES else charts.plot_ablation)(report, metric, area)
    return (charts.plot_precision_recall if kind == PRECISION_RECALL else charts.plot_froc)(report, area)
