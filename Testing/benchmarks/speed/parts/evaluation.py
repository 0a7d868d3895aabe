"""Score rules on cases with ground truth, and analyse a cohort."""

import warnings
from functools import partial

import numpy as np
from scipy import ndimage

from benchmarks.speed.context import make_row
from benchmarks.speed.measure import Timing, time_function
from benchmarks.speed.parts.rules import run_forward_pass
from benchmarks.speed.table import COMMAND, PYTHON, Row
from hypercombiner.data.modalities import MRI
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.ground_truth import read_lesion_mask
from hypercombiner.evaluation.plan import EvaluationPlan
from hypercombiner.evaluation.uncertainty import DRAW_COUNT, estimate_uncertainty
from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.network_models import load_models
from hypercombiner.rules import preset
from support.planted_rules import analyze_cohort, evaluate_rule

BASELINE_NAME = "One forward pass per rule"
RULE = preset("pirads", MRI, 0.1)  # The threshold is low, so that there are detections.


class RepeatedMatchTable:
    """The lesion match table of a cohort that repeats one case."""

    def __init__(self, matches_by_rule, case_count):
        self.matches_by_rule, self.case_count = matches_by_rule, case_count

    def __len__(self):
        return len(self.matches_by_rule)

    def __getitem__(self, rule_index):
        matches = np.tile(self.matches_by_rule[rule_index], self.case_count)
        matches["case"] = np.repeat(range(self.case_count), len(self.matches_by_rule[rule_index]))
        return matches


def compute_engine_metrics(case, case_count):
    """Compute PI-CAI's metrics. This also fuses the maps, labels them at 13 thresholds and measures HD95."""
    outcome, weights = evaluate_rule(RULE, [case] * case_count), np.ones(case_count)
    return [outcome.compute_metric(metric, "gland", weights) for metric in ("ap", "auroc", "froc")]


def prepare_picai_metrics(evidence, lesions):
    """Return a function that runs picai_eval on finished detection maps, cropped to the search region."""
    from picai_eval import evaluate

    result = evidence.under(RULE)
    peaks = ndimage.maximum(result.probability, result.labels, range(1, result.labels.max() + 1))
    detections = result.region.paint(np.float32([0, *peaks])[result.labels])
    truth = lesions.resample_labels(detections.grid).array.astype(np.int32)

    def compute_metrics(case_count):
        with warnings.catch_warnings(action="ignore"):
            metrics = evaluate([detections.array] * case_count, [truth] * case_count)
            return metrics.AP, metrics.auroc, metrics.lesion_TPR

    return compute_metrics


def build_report(plan, matches_by_rule, case_count):
    return analyze_cohort(plan, RepeatedMatchTable(matches_by_rule, case_count), case_count).build_report()


def time_case(name, evidence, lesions, plan):
    case, labels = EvaluationCase.from_evidence(evidence, lesions), evidence.under(RULE).labels
    rules = [candidate.rule for candidate in plan.listed]
    pass_seconds = time_function(partial(run_forward_pass, evidence)).seconds
    for feature, rule_count, function in (
        (f"Score {len(rules)} rules", len(rules), partial(case.match_rules, rules, plan.thresholds)),
        ("Uncertainty map", DRAW_COUNT, partial(estimate_uncertainty, case, RULE, labels)),
    ):
        baseline = Timing(None, rule_count * pass_seconds, extrapolated=True)
        yield make_row(feature, PYTHON, name, time_function(function), {BASELINE_NAME: baseline})


def time_cohort(evidence, lesions, plan):
    case = EvaluationCase.from_evidence(evidence, lesions)
    matches_by_rule = case.match_rules([candidate.rule for candidate in plan.candidates], plan.thresholds)
    for count in (100, 1000):
        timing = time_function(partial(build_report, plan, matches_by_rule, count), once=True)
        yield Row("Rank and test the scored rules", PYTHON, f"{count:,} cases", count, timing)
    compute_picai_metrics = prepare_picai_metrics(evidence, lesions)
    for count in (10, 100):
        timing = time_function(partial(compute_engine_metrics, case, count))
        peers = {"picai_eval": time_function(partial(compute_picai_metrics, count))}
        yield Row("PI-CAI metrics", PYTHON, f"{count} cases", count, timing, peers)


def generate_rows(context):
    context.clear_kernel_cache()
    for command in ("discover", "evaluate"):
        for count, label in ((1, "1 case"), (5, "5 cases")):
            timing = context.time_command(
                command, context.get_manifest(count), "--include-trained", once=count > 1
            )
            yield Row(f"`{command}`", COMMAND, label, count, timing)
    models = load_models(device="cpu")
    plan, cases = EvaluationPlan.for_discovery(MRI, models.lesions.card.threshold), {}
    for name in ("usual", "gland-150ml"):
        case = context.load_case(name)
        lesions = read_lesion_mask(context.get_input(name) / "lesion.nii.gz", case.grid)
        cases[name] = Evidence.gather(case, models), lesions
        yield from time_case(name, *cases[name], plan)
    yield from time_cohort(*cases["usual"], plan)
