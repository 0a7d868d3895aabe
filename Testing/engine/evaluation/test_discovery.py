"""Rule discovery and its statistics, on simulated evidence whose true rule is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.evaluation import charts
from hypercombiner.evaluation.outputs import render_html
from hypercombiner.evaluation.plan import EvaluationPlan
from hypercombiner.evaluation.report import EvaluationReport
from hypercombiner.evaluation.resampling import PatientSample, split_patients
from hypercombiner.rules import DecisionTable, RuleChoice, ZonalRule, preset
from support.planted_rules import analyze_cohort, build_match_table, evaluate_rule, simulate_case

PIRADS = preset("pirads", MRI)
PLAN = EvaluationPlan.for_discovery(MRI, 0.5)
SMALL_PLAN = replace(PLAN, listed=PLAN.listed[1:128:6] + PLAN.listed[256:322:5])
T2W_AND_DWI = ZonalRule.for_both_zones(DecisionTable.from_number(3))
NEVER = ZonalRule.for_both_zones(DecisionTable.from_number(0))


def simulate_cohort(rule, count, seed=0, **options):
    rng = np.random.default_rng(seed)
    return [simulate_case(rule, rng, **options) for _ in range(count)]


def build_report(plan, cases, **ranking):
    return analyze_cohort(plan, build_match_table(plan, cases), len(cases), **ranking).build_report()


@pytest.fixture(scope="module")
def planted_report():
    """The true rule, "T2W, or ADC but not DWI", is not a mixture and is far from the pirads preset."""
    return build_report(PLAN, simulate_cohort(ZonalRule.for_both_zones(DecisionTable.from_number(79)), 20))


@pytest.mark.parametrize(
    ("inputs", "counts"), [(MRI, (256, 66, 104)), (MODALITIES, (168, 286, 0)), (MRI[:2], (16, 11, 14))]
)
def test_a_discovery_lists_the_expected_number_of_distinct_rules(inputs, counts):
    listed = EvaluationPlan.for_discovery(inputs, 0.5).listed
    families = [candidate.family for candidate in listed]
    assert tuple(map(families.count, ("table", "mixture", "stacking"))) == counts
    assert (
        len({candidate.rule.peripheral for candidate in listed})
        == len({candidate.label for candidate in listed})
        == sum(counts)
    )


def test_a_planted_rule_is_recovered_and_outperforms_the_preset(planted_report):
    rule = planted_report.headline.score.rule
    assert rule.peripheral.acts_as(rule.threshold).number == 79
    assert planted_report.comparison.better
    assert planted_report.comparison.difference.low > 0
    assert "The rule is better than the pirads preset:" in planted_report.verdict
    assert (planted_report.counts["choosing_patients"], planted_report.counts["reported_patients"]) == (
        10,
        10,
    )


def test_each_rule_gets_its_own_optimal_threshold():
    """Both inputs are at least 0.75 in a true lesion, and one is below 0.15 in a false focus."""
    plan = replace(
        PLAN,
        listed=tuple(
            candidate for candidate in PLAN.listed if candidate.label in ("table 3", "alpha 0.5 0.5 0.0")
        ),
    )
    plan = replace(plan, listed=(*plan.listed, PLAN.listed[15], PLAN.listed[51], PLAN.listed[85]))
    scores = {
        score.label: score
        for score in build_report(plan, simulate_cohort(T2W_AND_DWI, 12, error_rate=0)).rules
    }
    product, mean = scores["table 3"], scores["alpha 0.5 0.5 0.0"]
    assert (product.rule.threshold, mean.rule.threshold) == (0.5, 0.6)
    assert product.estimate.value == mean.estimate.value == 1


@pytest.mark.parametrize("metric", ["dice", "ap"])
def test_no_rule_is_reported_as_better_when_the_preset_is_the_true_rule(metric):
    report = build_report(SMALL_PLAN, simulate_cohort(PIRADS, 20), metric=metric)
    assert not report.comparison.better
    assert ("is worse" if report.comparison.worse else "not shown to be better") in report.verdict


def test_the_test_set_affects_neither_ranks_nor_thresholds():
    cases = simulate_cohort(T2W_AND_DWI, 16)
    first = analyze_cohort(SMALL_PLAN, build_match_table(SMALL_PLAN, cases), 16)
    others = simulate_cohort(PIRADS, 16, seed=1)
    second = analyze_cohort(
        SMALL_PLAN, build_match_table(SMALL_PLAN, list(np.where(first.in_selection_set, cases, others))), 16
    )
    assert (second.in_selection_set == first.in_selection_set).all()
    assert second.thresholds == first.thresholds
    before, after = first.build_report(), second.build_report()
    assert [score.label for score in after.rules] == [score.label for score in before.rules]
    assert after.headline.score.estimate.value < before.headline.score.estimate.value - 0.2


def test_a_small_cohort_is_descriptive_and_is_not_tested():
    report = build_report(SMALL_PLAN, simulate_cohort(T2W_AND_DWI, 9, error_rate=0))
    assert report.descriptive
    assert report.comparison.difference.low > 0
    assert (report.comparison.better, report.comparison.p_value) == (False, None)
    assert report.verdict.startswith("Descriptive only")


def test_a_cohort_without_lesions_reports_why_the_metric_is_undefined():
    report = build_report(SMALL_PLAN, simulate_cohort(NEVER, 3, error_rate=0))
    assert "undefined because no patient has a lesion in the whole gland" in report.verdict
    assert report.pirads.estimates["gland"]["false_positives"].value > 0
    assert not charts.plot_simplex(report, "dice", "gland").markers


def test_no_rule_is_selected_on_a_cohort_without_lesions():
    plan = replace(SMALL_PLAN, listed=(PLAN.listed[0], *SMALL_PLAN.listed))
    negative_cases = simulate_cohort(NEVER, 2, error_rate=0)
    report = build_report(plan, negative_cases, metric="false_positives")
    assert not any(score.contender for score in report.rules)
    assert report.verdict.startswith("No rule was selected")


@pytest.mark.parametrize("metric", ["recall", "false_positives", "precision"])
def test_a_constant_rule_is_never_selected_by_a_one_sided_metric(metric):
    plan = replace(SMALL_PLAN, listed=(PLAN.listed[255], PLAN.listed[0], *SMALL_PLAN.listed))
    report = build_report(plan, simulate_cohort(T2W_AND_DWI, 6), metric=metric)
    assert report.headline.score.rule.used_inputs
    assert not any(score.contender for score in report.rules if score.label in ("table 0", "table 255"))


def test_ranking_by_zone_recovers_the_rule_of_that_zone():
    plan = replace(PLAN, listed=tuple(PLAN.listed[number] for number in (15, 23, 31, 63, 119, 127)))
    match_table = build_match_table(plan, simulate_cohort(PIRADS, 12, error_rate=0))
    for area, number in (("peripheral", 119), ("transition", 31)):
        assert analyze_cohort(plan, match_table, 12, area=area).headline.label == f"table {number}"


def test_the_ablation_identifies_a_redundant_input():
    plan = replace(
        PLAN,
        listed=tuple(candidate for candidate in PLAN.listed[:256] if candidate.rule.peripheral.is_monotone),
    )
    report = build_report(plan, simulate_cohort(T2W_AND_DWI, 14, error_rate=0))
    for ablation in report.availability:
        assert (
            set(ablation.best.rule.used_inputs)
            <= set(ablation.inputs)
            == set(ablation.equal.rule.used_inputs)
        )
    without = {name: report.get_contribution(name)[1] for name in MRI}
    assert without["adc"].value == 0
    assert without["t2w"].high < -0.1 > without["dwi"].high
    importance = report.importance[0]
    assert importance.t_values["t2w"] == importance.t_values["dwi"] > importance.t_values["adc"]


def test_the_t_values_of_the_preset_match_the_paper(planted_report):
    transition = next(
        entry for entry in planted_report.importance if entry.label == "PI-RADS, transition zone"
    )
    peripheral = next(
        entry for entry in planted_report.importance if entry.label == "PI-RADS, peripheral zone"
    )
    assert list(peripheral.t_values.values()) == pytest.approx([0.4410, 2.2048, 2.2048], abs=1e-4)
    assert transition.odds_ratios["t2w"] > transition.odds_ratios["dwi"] > 1


def test_an_evaluation_selects_no_threshold_and_tests_on_all_patients():
    plan = EvaluationPlan.for_evaluation(MRI, 0.5, RuleChoice(T2W_AND_DWI, 0.45))
    report = build_report(plan, simulate_cohort(T2W_AND_DWI, 10))
    assert report.headline.score.rule.threshold == 0.45
    assert {score.rule.threshold for score in report.rules} == {0.5}
    assert report.counts["reported_patients"] == 10
    assert report.comparison.better


def build_evaluation_report(rule, cases, inputs=MRI, **ranking):
    plan = EvaluationPlan.for_evaluation(inputs, 0.5, RuleChoice(rule))
    return build_report(replace(plan, listed=plan.listed[:1]), cases, **ranking)


def test_a_worse_rule_is_reported_as_worse_and_a_one_sided_gain_includes_dice():
    cases = simulate_cohort(PIRADS, 10, error_rate=0.3)
    report = build_evaluation_report(NEVER, cases)
    assert (report.comparison.better, report.comparison.worse) == (False, True)
    assert "The rule is worse than the pirads preset" in report.verdict
    assert (
        "this metric only: Dice is 0.00"
        in build_evaluation_report(NEVER, cases, metric="false_positives").verdict
    )


def test_the_summary_names_the_inputs_that_the_preset_lacks():
    report = build_evaluation_report(T2W_AND_DWI, simulate_cohort(T2W_AND_DWI, 8, error_rate=0), MRI[:2])
    assert "The rule is better than the pirads preset without ADC" in report.verdict


def test_empty_predictions_in_hard_cases_do_not_improve_hd95():
    outcome = evaluate_rule(PIRADS, simulate_cohort(PIRADS, 1) * 14)
    distances = np.repeat([1.0, 30.0], 7)[:, None] + np.zeros(3)
    complete = replace(outcome, distances=distances)
    incomplete = replace(outcome, distances=np.where(distances > 1, np.nan, distances))
    sample = PatientSample(outcome.patients, outcome.patients >= 0)
    assert sample.estimate_difference(incomplete, complete, "hd95", "gland").value == 0
    assert sample.compute_p_value(incomplete, complete, "hd95", "gland") == 1


def test_an_auroc_interval_needs_five_negative_patients():
    negative_cases = simulate_cohort(NEVER, 5, error_rate=0)
    outcome = evaluate_rule(PIRADS, simulate_cohort(PIRADS, 6) + negative_cases)
    few, enough = (PatientSample(outcome.patients, outcome.patients < count) for count in (10, 11))
    assert few.estimate_metric(outcome, "auroc", "gland").low is None
    assert enough.estimate_metric(outcome, "auroc", "gland").low is not None


def test_known_thresholds_apply_to_every_kind_of_candidate():
    known = {"table 3": 0.2, "equal DWI": 0.3, "PI-RADS": 0.7}
    plan = PLAN.with_given_rule(RuleChoice(T2W_AND_DWI), known)
    assert {
        candidate.label: candidate.rule.threshold
        for candidate in plan.candidates
        if candidate.rule.threshold != 0.5
    } == known


def test_the_permutation_test_and_the_interval_match_scipy():
    cases = simulate_cohort(PIRADS, 11, error_rate=0.35)
    first, second = evaluate_rule(PIRADS, cases), evaluate_rule(preset("majority", MRI), cases)
    sample = PatientSample(first.patients, np.ones(11, bool))
    dice = [outcome.counts["gland"].dice for outcome in (first, second)]
    exact = stats.permutation_test(dice, lambda a, b: np.mean(a - b), permutation_type="samples")
    assert 0.02 < exact.pvalue < 0.9
    assert sample.compute_p_value(first, second, "dice", "gland") == pytest.approx(exact.pvalue, abs=0.03)
    interval = stats.bootstrap([dice[0] - dice[1]], np.mean, method="percentile", rng=0).confidence_interval
    difference = sample.estimate_difference(first, second, "dice", "gland")
    assert (difference.low, difference.high) == pytest.approx(interval, abs=0.012)


def test_an_interval_needs_five_patients():
    outcome = evaluate_rule(PIRADS, simulate_cohort(PIRADS, 5))
    assert (
        PatientSample(outcome.patients, outcome.patients < 4).estimate_metric(outcome, "dice", "gland").low
        is None
    )
    assert (
        PatientSample(outcome.patients, outcome.patients < 5).estimate_metric(outcome, "dice", "gland").low
        > 0
    )


def test_repeated_studies_of_a_patient_do_not_narrow_an_interval():
    cases = simulate_cohort(PIRADS, 6)
    once, thrice = evaluate_rule(PIRADS, cases), evaluate_rule(PIRADS, cases * 3, list("abcdef") * 3)
    for metric in ("dice", "recall", "ap"):
        pair = [
            PatientSample(o.patients, o.patients >= 0).estimate_metric(o, metric, "gland")
            for o in (once, thrice)
        ]
        assert pair[0] == pair[1]


@pytest.mark.parametrize("seed", range(5))
def test_a_split_is_by_patient_and_stratified_by_lesion(seed):
    rng = np.random.default_rng(seed)
    patients = np.unique(rng.integers(40, size=90), return_inverse=True)[1]
    has_lesion = rng.random(90) < 0.4
    in_selection_set = split_patients(patients, has_lesion, seed)
    assert not set(patients[in_selection_set]) & set(patients[~in_selection_set])
    positive_counts = [
        len(set(patients[has_lesion & half])) for half in (in_selection_set, ~in_selection_set)
    ]
    assert positive_counts[1] - positive_counts[0] in (0, 1)


def test_a_chart_position_maps_to_the_rule_plotted_there(planted_report):
    chart = charts.plot_simplex(planted_report, "dice", "gland")
    positions = {score.label: (x, y) for x, y, score in chart.markers}
    (left, bottom), (right, _), (_, top) = (
        positions[f"alpha {a}"] for a in ("0.0 0.0 1.0", "1.0 0.0 0.0", "0.0 1.0 0.0")
    )
    assert len(positions) == 66
    assert left < right
    assert top < bottom
    assert (
        chart.find_rule_at(left + 0.31 * (right - left), bottom + 0.19 * (top - bottom)).label
        == "alpha 0.3 0.2 0.5"
    )
    assert chart.find_rule_at(right, top) is None


def test_a_report_round_trips_through_json(planted_report):
    assert (
        EvaluationReport.model_validate_json(planted_report.model_dump_json()).model_dump()
        == planted_report.model_dump()
    )


def test_the_html_report_calls_the_baseline_a_preset(planted_report):
    counts = planted_report.counts | {"cases": 20}
    html = render_html(planted_report.model_copy(update={"counts": counts}), {})
    assert "pirads preset, transition zone" in html
    assert html.count("PI-RADS") == html.count("not a radiologist&#39;s PI-RADS score") == 1


def test_the_html_report_compares_dice_by_lesion_size(planted_report, monkeypatch):
    monkeypatch.setattr(charts, "_render_chart", lambda *_: charts.Chart(b""))
    score = planted_report.headline.score
    gland = score.reported["gland"] | {"dice_small": 0.25, "dice_large": 0.75}
    score = score.model_copy(update={"reported": score.reported | {"gland": gland}})
    headline = planted_report.headline.model_copy(
        update={"score": score, "sizes": (3, 4), "size_p_value": 0.04}
    )
    report = planted_report.model_copy(
        update={"headline": headline, "counts": planted_report.counts | {"cases": 20}}
    )
    html = " ".join(render_html(report, {}).split())
    assert "0.25 for the 3 lesions under 15 mm and 0.75 for the 4 larger (Mann-Whitney p = 0.040" in html
