"""The sentences of an evaluation report."""

from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.evaluation.match_table import GLAND, describe_area
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.report import Estimate, EvaluationReport
from hypercombiner.evaluation.resampling import MIN_PATIENTS_FOR_INTERVAL, MIN_PATIENTS_PER_SET
from hypercombiner.utils.text import format_count, format_list

SMALL_COHORT_SIZE = 20


def format_estimate(estimate: Estimate, metric: str, *, signed: bool = False) -> str:
    """Return "0.31 (0.24 to 0.39)". Omit a zero-width interval, which only reflects identical patients."""
    if estimate.value is None:
        return "undefined"
    spec = f"{'+' * signed}z.{METRICS[metric].decimals}f"
    if estimate.low == estimate.high:
        return f"{estimate.value:{spec}}"
    return f"{estimate.value:{spec}} ({estimate.low:{spec}} to {estimate.high:{spec}})"


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def summarize_report(report: EvaluationReport) -> str:
    metric, counts, score = METRICS[report.metric], report.counts, report.headline.score
    area, is_discovery = describe_area(report.area), report.kind == "discovery"
    if score.estimate.value is None:
        reason = metric.explain_undefined(report.area)
        return f"{metric.title} in the {area} is undefined because {reason}, so it cannot rank rules."
    if is_discovery and not report.rules[0].contender:
        return f"No rule was selected, because no prediction overlaps a true lesion in the {area}."
    title = f"Best of {len(report.rules)} rules" if is_discovery else "Evaluated rule"
    rule = f"{score.display_name} at threshold {score.rule.threshold:g} ({score.words})."
    result = (
        f"{metric.title} in the {area} is {format_estimate(score.estimate, report.metric)} on the "
        f"{'cohort' if report.descriptive else 'test set'} (n = {counts['reported_patients']}, "
        f"{counts['reported_patients_with_lesion']} with a lesion)."
    )
    if counts["learnt_from"]:
        return (
            f"Descriptive only. {title}: {rule} {result} This is optimistically biased, and was not tested: "
            f"{counts['learnt_from']} of the cases trained a model or selected the rule."
        )
    if report.descriptive:
        return (
            f"Descriptive only. {title}: {rule} {result} The same patients selected the rule, so this is "
            "optimistically biased and was not tested against the pirads preset. A separate test set needs "
            f"a cohort of at least {2 * MIN_PATIENTS_PER_SET} patients with a lesion in the {area}."
        )
    if is_discovery:
        title += f" on the selection set (n = {counts['choosing_patients']})"
    return f"{title}: {rule} {result}{_describe_comparison(report)}"


def _describe_comparison(report: EvaluationReport) -> str:
    """State the test's result, and any inputs that the preset lacked."""
    if not (comparison := report.comparison) or not report.pirads or comparison.p_value is None:
        return ""
    scores = report.headline.score, report.pirads.score
    absent = [get_display_name(name) for name in MRI if name not in scores[1].rule.peripheral.modalities]
    baseline = "the pirads preset" + (f" without {format_list(absent)}" if absent else "")
    result = "better" if comparison.better else "worse" if comparison.worse else "not shown to be better"
    scope = ", over the cases where both predict a lesion," if report.metric == "hd95" else ""
    difference = format_estimate(comparison.difference, report.metric, signed=True)
    text = f" The rule is {result} than {baseline}: the paired difference{scope} is {difference}, "
    text += f"{format_p_value(comparison.p_value)}."
    if comparison.better and report.metric != "dice":
        dice = [METRICS["dice"].format_value(score.reported[report.area]["dice"]) for score in scores]
        text += f" This applies to this metric only: Dice is {dice[0]}, against {dice[1]} for the preset."
    return text


def explain_undefined_metrics(report: EvaluationReport) -> list[str]:
    """Group the undefined metrics by cause. One that is undefined in the gland is not repeated per zone."""
    titles: dict[str, dict[str, None]] = {}
    exclusions = []
    for profile in report.profiles:
        for area, estimates in profile.estimates.items():
            for name, metric in METRICS.items():
                is_repeat = area != GLAND and profile.estimates[GLAND][name].value is None
                if estimates[name].value is None and not is_repeat:
                    cause = "dice" if estimates["dice"].value is None and name != "precision" else name
                    titles.setdefault(METRICS[cause].explain_undefined(area), {})[metric.title] = None
        if counts := [f"{n} in the {describe_area(area)}" for area, n in profile.unmarked.items() if n]:
            rule = profile.score.display_name
            exclusions.append(
                f"HD95 ({rule}) omits positive cases without a prediction: {format_list(counts)}."
            )
    return [f"Undefined because {why}: {'; '.join(names)}." for why, names in titles.items()] + exclusions


def list_limitations(report: EvaluationReport) -> tuple[str, ...]:
    counts, lines = report.counts, []
    if report.problems:
        lines.append(f"All metrics exclude {len(report.problems)} of the {counts['cases']} cases, as listed.")
    if (positive_count := counts["reported_patients_with_lesion"]) < SMALL_COHORT_SIZE:
        lines.append(
            f"The metrics are based on {format_count(positive_count, 'patient')} with a lesion. With so few, "
            f"bootstrap intervals are too narrow; below {MIN_PATIENTS_FOR_INTERVAL}, none is given."
        )
    if report.kind == "evaluation":
        lines.append(
            "If the rule or its threshold was selected on these patients, by a discovery or from the "
            "mixtures in this report, its metrics are optimistically biased and the test is invalid."
        )
    elif not report.descriptive:
        lines.append(
            "Only the selected rule is tested. Choosing another rule by its test-set metrics, or repeating "
            "the run with other metrics or seeds until the test passes, reintroduces selection bias."
        )
    if report.kind == "discovery" and report.area != GLAND:
        area = describe_area(report.area)
        lines.append(f"The rule applies to the whole gland, but was selected in the {area} only.")
    return (
        *lines,
        "Dice and HD95 ignore patients without a lesion, so read them together with the false positives.",
        "The pirads preset is a binary rule over the networks' outputs, not a radiologist's PI-RADS score.",
        "The contribution of each sequence is specific to these networks. DWI and ADC come from one "
        "acquisition, and T2W is still needed to segment the gland unless zones are supplied.",
        *(model["limits"] for model in report.models.values()),
    )
