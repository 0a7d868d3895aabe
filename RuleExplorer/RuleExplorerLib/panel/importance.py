"""The Input importance section: each input's effect on performance, and its weight in the rule."""

from __future__ import annotations

from typing import TYPE_CHECKING

from CombinerSegLib.panel import widgets
from hypercombiner.data.modalities import get_display_name
from hypercombiner.evaluation.match_table import describe_area
from hypercombiner.evaluation.metrics import METRICS
from RuleExplorerLib.exploration import get_rule_key, list_scores
from RuleExplorerLib.logic import RuleExplorerLogic

if TYPE_CHECKING:
    from hypercombiner.evaluation.report import EvaluationReport, RuleScore


class ImportanceSection:
    def __init__(self, logic: RuleExplorerLogic) -> None:
        self.logic = logic
        self._table_key: object = None
        self.widget, form = widgets.create_section("Input importance")
        self.table, self.caption_label = widgets.create_table(), widgets.create_label()
        self.table.verticalHeader().visible = False
        self.table.setFixedHeight(180)
        widgets.add_rows(form, self.table, self.caption_label)

    def refresh_widgets(self) -> None:
        report, rule_key = self.logic.report, get_rule_key(self.logic.combiner.rule)
        self.widget.visible = report is not None
        if report and (report, rule_key) != self._table_key:
            matches = (score for score in list_scores(report) if get_rule_key(score.rule) == rule_key)
            self._fill_table(report, next(matches, report.headline.score))
        self._table_key = report, rule_key

    def _fill_table(self, report: EvaluationReport, score: RuleScore) -> None:
        from hypercombiner.evaluation.analysis import compute_importance
        from hypercombiner.evaluation.report_text import format_estimate

        names, metric, rows = report.inputs, report.metric, []
        caption = (
            f"The t values and odds ratios describe the decisions of {score.display_name} ({score.words}), "
            "not the patients. Neither is a significance test."
        )
        if self.logic.has_ground_truth:
            alone, changes = zip(*map(report.get_contribution, names), strict=True)
            cells = [format_estimate(change, metric, signed=True) if change else "n/a" for change in changes]
            rows.append(["Input alone", *(format_estimate(estimate, metric) for estimate in alone)])
            rows.append(["Input removed", *cells])
            rule = "the best rule" if report.kind == "discovery" else "equal weights"
            caption = (
                f"{METRICS[metric].title} in the {describe_area(report.area)} with each input alone, and its "
                f"change when the input is removed, using {rule}. {caption}"
            )
        for entry in compute_importance(score):
            zone = entry.label.removeprefix(score.label)
            t_values = {name: f"{value:z.2f}" for name, value in (entry.t_values or {}).items()}
            odds_ratios = {name: f"{value:.3g}" for name, value in entry.odds_ratios.items()}
            for title, values in (("t value", t_values), ("Odds ratio", odds_ratios)):
                rows.append([title + zone, *(values.get(name, "n/a") for name in names)])
        widgets.fill_table(self.table, ["", *map(get_display_name, names)], rows)
        self.caption_label.text = caption
