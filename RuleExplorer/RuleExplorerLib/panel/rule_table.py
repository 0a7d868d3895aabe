"""The rows and columns of the rule table, without its widget."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from hypercombiner.evaluation.metrics import METRICS
from RuleExplorerLib.exploration import get_rule_key, list_agreements, list_reference_scores
from RuleExplorerLib.logic import RuleExplorerLogic

if TYPE_CHECKING:
    from hypercombiner.evaluation.report import RuleCaseMetrics, RuleScore

SECONDARY_METRICS = ("recall", "precision", "false_positives")


class Row(NamedTuple):
    score: RuleScore
    rank: int
    """0 for a reference rule."""
    case_metrics: RuleCaseMetrics | None


class Column(NamedTuple):
    title: str
    get_value: Callable[[Row], Any]
    """It returns None where the value is undefined."""
    format_value: Callable[[Any], str] = str
    higher_is_better: bool = False
    undefined_reason: str = "the rule was not applied to the current case"

    def format_cell(self, row: Row) -> str:
        return "undefined" if (value := self.get_value(row)) is None else self.format_value(value)

    def sort_rows(self, rows: list[Row], *, descending: bool) -> list[Row]:
        """Sort stably, with undefined values last in either direction."""
        defined = [row for row in rows if self.get_value(row) is not None]
        defined.sort(key=lambda row: _get_sort_key(self.get_value(row)), reverse=descending)
        return defined + [row for row in rows if self.get_value(row) is None]


def _get_sort_key(value: Any) -> Any:
    """Compare numbers within text by value, so that table 9 precedes table 10."""
    if not isinstance(value, str):
        return value
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", value.lower()))]


def _count_agreements(row: Row) -> tuple[int, int] | None:
    if not row.case_metrics:
        return None
    return sum(agreements := list_agreements(row.case_metrics)), len(agreements)


def _create_metric_column(name: str, area: str) -> Column:
    metric, reason = METRICS[name], METRICS[name].explain_undefined(area)
    return Column(
        metric.title, lambda row: row.score.reported[area][name], metric.format_value, metric.sign > 0, reason
    )


RANK = Column("Rank", lambda row: row.rank, lambda rank: str(rank or ""))
DESCRIPTION = Column("Positive when", lambda row: row.score.words)
NAME = Column("Rule", lambda row: row.score.display_name)
THRESHOLD = Column("Threshold", lambda row: row.score.rule.threshold, "{:g}".format)
AGREEMENT = Column("Agreement", _count_agreements, "{0[0]} of {0[1]}".format, higher_is_better=True)
LESION_COUNT = Column("Lesions", lambda row: row.case_metrics and row.case_metrics.lesion_count)
VOLUME = Column("Volume (mL)", lambda row: row.case_metrics and row.case_metrics.volume_ml, "{:.2f}".format)


def create_columns(logic: RuleExplorerLogic, metric: str, area: str) -> list[Column]:
    names = dict.fromkeys((metric, *SECONDARY_METRICS) if logic.has_ground_truth else ())
    metrics = [_create_metric_column(name, area) for name in names]
    agreement = [AGREEMENT] if logic.exploration and logic.exploration.is_annotated else []
    rank, case_columns = ([RANK], []) if logic.shows_cohort else ([], [LESION_COUNT, VOLUME])
    return [*rank, DESCRIPTION, *agreement, *metrics[:1], NAME, *case_columns, THRESHOLD, *metrics[1:]]


def create_rows(logic: RuleExplorerLogic, *, only_agreeing: bool) -> list[Row]:
    if not (report := logic.report):
        return []
    metrics = logic.exploration.metrics if logic.exploration else {}
    ranked = [*((0, score) for score in list_reference_scores(report)), *enumerate(report.rules, start=1)]
    rows = [Row(score, rank, metrics.get(get_rule_key(score.rule))) for rank, score in ranked]
    if only_agreeing:
        return [row for row in rows if row.case_metrics and all(list_agreements(row.case_metrics))]
    return rows
