"""Look up a rule's scores in an evaluation report, and its agreement with a case's annotations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hypercombiner.rules import Rule, ZonalRule

if TYPE_CHECKING:
    from hypercombiner.evaluation.report import EvaluationReport, Exploration, RuleCaseMetrics, RuleScore

type RuleKey = tuple[Rule, Rule, float]


def get_rule_key(rule: ZonalRule) -> RuleKey:
    """Return what determines the rule's mask. A label does not: "table 63" depends on the inputs."""
    return rule.peripheral, rule.transition, rule.threshold


def list_reference_scores(report: EvaluationReport) -> list[RuleScore]:
    """Return the unranked rules: the evaluated one, if it is not ranked, and the `pirads` preset."""
    is_ranked = get_rule_key(report.headline.score.rule) in {
        get_rule_key(score.rule) for score in report.rules
    }
    return [profile.score for profile in (None if is_ranked else report.headline, report.pirads) if profile]


def list_scores(report: EvaluationReport) -> list[RuleScore]:
    return [*list_reference_scores(report), *report.rules, *(entry.equal for entry in report.availability)]


def list_agreements(metrics: RuleCaseMetrics) -> list[bool]:
    """Return whether the rule agrees with each annotation."""
    return metrics.detects_lesion + metrics.rejects_false_positive


class CaseExploration:
    """The scores of all rules on the open case."""

    def __init__(self, exploration: Exploration) -> None:
        self.report, by_label = exploration.report, exploration.rule_metrics
        self.metrics = {get_rule_key(score.rule): by_label[score.label] for score in list_scores(self.report)}
        first = next(iter(by_label.values()))
        self.lesion_count = len(first.detects_lesion)
        self.false_positive_count = len(first.rejects_false_positive)
        self.is_annotated = bool(self.lesion_count or self.false_positive_count)
        self.agreeing_count = sum(all(list_agreements(by_label[score.label])) for score in self.report.rules)
