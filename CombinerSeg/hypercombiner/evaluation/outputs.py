"""The CSV, JSON and HTML files that `evaluate` and `discover` write."""

import base64
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from hypercombiner.evaluation import charts, report_text
from hypercombiner.evaluation.analysis import CohortAnalysis
from hypercombiner.evaluation.cohort_selection import CohortSelection
from hypercombiner.evaluation.jobs import CaseRecord, CaseUncertainty
from hypercombiner.evaluation.match_table import AREAS, GLAND, describe_area
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.overlap import is_hit
from hypercombiner.evaluation.plan import format_rule_label
from hypercombiner.evaluation.report import EvaluationReport, RuleScore, round_metric
from hypercombiner.reporting.templating import render_template
from hypercombiner.rules import LinearMixture, Stacking, save_rule
from hypercombiner.utils.output_directory import write_report
from hypercombiner.utils.tables import write_csv
from hypercombiner.utils.text import format_count

type Row = dict[str, object]


def write_outputs(
    directory: Path,
    report: EvaluationReport,
    cases: Sequence[Row],
    uncertainty: Mapping[str, CaseUncertainty],
) -> None:
    write_csv(directory / "cases.csv", cases)
    write_csv(directory / "metrics.csv", _build_metric_rows(report))
    if report.kind == "discovery":
        status = "descriptive" if report.descriptive else "reported on other patients"
        rows = [_build_rule_row(rank, score, status) for rank, score in enumerate(report.rules, start=1)]
        write_csv(directory / "rules.csv", rows)
        if (best := report.rules[0]).contender and best.estimate.value is not None:
            save_rule(best.rule, directory / "rule.json")
    (directory / "report.html").write_text(render_html(report, uncertainty), encoding="utf-8")
    write_report(directory, report.model_dump())


def build_case_rows(
    selection: CohortSelection, records: Sequence[CaseRecord], analysis: CohortAnalysis
) -> list[Row]:
    """Return one row per case of the cohort, with the headline rule's metrics in the whole gland."""
    counts = analysis.get_outcome(analysis.headline).counts[GLAND]
    columns = {
        "dice": counts.dice,
        "hd95": counts.distances,
        "true_lesions": counts.sum_by_case(counts.true_lesions),
        "found": counts.sum_by_case(counts.true_lesions, is_hit(counts.true_lesions)),
        "marked": counts.sum_by_case(counts.predicted_lesions),
        "false_positives": counts.false_positives,
        "highest_confidence": counts.case_scores,
    }
    rows: dict[str, Row] = {
        name: {"status": status, **dict.fromkeys(columns), "message": reason}
        for name, (status, reason) in selection.excluded.items()
    }
    for index, record in enumerate(records):
        notes = list(record.notes)
        if not counts.has_lesion[index]:
            notes.append("Dice and HD95 are undefined because there is no true lesion.")
        elif np.isnan(counts.distances[index]):
            notes.append("HD95 is undefined because no lesion is predicted.")
        rows[record.name] = {
            "status": "reported" if analysis.in_test_set[index] else "choosing",
            **{column: round_metric(values[index]) for column, values in columns.items()},
            "message": " ".join(notes),
        }
    return [{"case": name} | rows[name] for name in selection.names]


def render_html(report: EvaluationReport, uncertainty: Mapping[str, CaseUncertainty]) -> str:
    return render_template(
        "evaluation/report.html",
        report=report,
        uncertainty=uncertainty,
        charts=charts,
        text=report_text,
        metrics=METRICS,
        areas={area: describe_area(area) for area in AREAS},
        format_count=format_count,
        format_rule_label=format_rule_label,
        encode_base64=lambda data: base64.b64encode(data).decode(),
    )


def _build_metric_rows(report: EvaluationReport) -> list[Row]:
    return [
        {"rule": profile.score.label, "area": area, "metric": metric, **estimate.model_dump()}
        | {"undefined_because": METRICS[metric].explain_undefined(area) if estimate.value is None else ""}
        for profile in report.profiles
        for area, estimates in profile.estimates.items()
        for metric, estimate in estimates.items()
    ]


def _build_rule_row(rank: int, score: RuleScore, status: str) -> Row:
    rule, threshold = score.rule.peripheral, score.rule.threshold
    weights = rule.alpha if isinstance(rule, LinearMixture) else ()
    weights = rule.beta if isinstance(rule, Stacking) else weights
    row: Row = {"rank": rank, "rule": score.label, "family": score.family, "words": score.words}
    row |= {"threshold": threshold, "acts_as": rule.acts_as(threshold).number, "contender": score.contender}
    row |= {f"weight_{name}": weight for name, weight in zip_longest((*rule.modalities, "bias"), weights)}
    row |= {"status": status} | {f"ranked_{key}": value for key, value in score.estimate}
    for prefix, values in (("", score.reported), ("choosing_", score.choosing or {})):
        row |= {f"{prefix}{area}_{metric}": values[area][metric] for area in values for metric in METRICS}
    return row
