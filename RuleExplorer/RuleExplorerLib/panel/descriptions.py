"""The panel's sentences about the results."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hypercombiner.data.modalities import get_display_name
from hypercombiner.evaluation.match_table import describe_area
from hypercombiner.reporting.json_report import DISCLAIMER
from hypercombiner.utils.text import format_count, format_list
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.scheduler import get_checksums, select_rule_models

if TYPE_CHECKING:
    from hypercombiner.evaluation.report import RuleCaseMetrics

CASE_LIMITS = (
    "One case cannot show that a rule is better: among hundreds of rules, some agree by chance.",
    "A rule detects a true lesion if the predicted lesions that touch it reach an IoU of 0.1 with it. "
    "It rejects a false positive if it segments at most 10% of it.",
    "Dice, precision and the false-positive count treat every lesion that is not annotated as false.",
)


def describe_results(logic: RuleExplorerLogic) -> str:
    if logic.shows_cohort and (report := logic.report):
        counts = (
            f"Cases scored: {report.counts.get('scored_cases')} of {report.counts.get('cases')}. Patients "
            f"with a lesion in the {describe_area(report.area)}: {report.counts.get('patients_with_lesion')}."
        )
        return f"{report.verdict}\n{' '.join((counts, *report.notes))}"
    if not (exploration := logic.exploration):
        return "" if logic.result else "Run a case in CombinerSeg, or open the results of a cohort."
    report = exploration.report
    rules = f"{len(report.rules)} rules on {format_list(map(get_display_name, report.inputs))}"
    if not exploration.is_annotated:
        return f"{rules} were applied. Annotate a true lesion or a false positive to compare them."
    totals = {"true lesion": exploration.lesion_count, "false positive": exploration.false_positive_count}
    annotations = format_list(format_count(count, noun) for noun, count in totals.items() if count)
    return f"{exploration.agreeing_count} of {rules} agree with your annotations ({annotations})."


def describe_agreement(metrics: RuleCaseMetrics) -> str:
    clauses = [
        f"{verb} {sum(agreements)} of {format_count(len(agreements), noun)}"
        for verb, agreements, noun in (
            ("detects", metrics.detects_lesion, "true lesion"),
            ("rejects", metrics.rejects_false_positive, "false positive"),
        )
        if agreements
    ]
    return f"It {format_list(clauses)}." if clauses else ""


def describe_settings(logic: RuleExplorerLogic) -> str:
    """State the source of the thresholds on the open case, and any difference from CombinerSeg's options."""
    cohort, sentences = logic.cohort.report, []
    summary = logic.combiner.results.summary if logic.result else None
    if summary and cohort and logic.applicable_cohort_report:
        sentences.append("On this case, each rule uses its threshold from the cohort.")
        cohort_sums, case_sums = get_checksums(cohort.models), get_checksums(summary.provenance.models)
        if any(cohort_sums[kind] != case_sums[kind] for kind in cohort_sums.keys() & case_sums.keys()):
            sentences.append("The cohort used another model, so its thresholds and metrics may not apply.")
    elif summary:
        sentences.append(f"On this case, each rule uses the model's threshold ({summary.threshold:g}).")
        if cohort:
            missing = [get_display_name(name) for name in cohort.inputs if name not in summary.inputs]
            sentences.append(f"The cohort's rules also need {format_list(missing)}, which this case lacks.")
    if logic.state["smooth"]:
        sentences.append("Smoothing is on in CombinerSeg, but metrics and uncertainty here are without it.")
    return " ".join(sentences)


def describe_limits(logic: RuleExplorerLogic) -> str:
    limits: tuple[str, ...] = ()
    if logic.shows_cohort and logic.report:
        limits = logic.report.limits
    elif logic.result:
        models = select_rule_models(logic.result.provenance.models).values()
        limits = (*CASE_LIMITS, *(model["limits"] for model in models))
    return "\n".join(f"• {limit}" for limit in (DISCLAIMER, *limits))
