"""Evaluation of every candidate rule on one case, against the user's annotations."""

from collections.abc import Mapping, Sequence

import numpy as np

from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InputError
from hypercombiner.evaluation.analysis import CohortAnalysis
from hypercombiner.evaluation.case import NO_MATCHES, EvaluationCase
from hypercombiner.evaluation.config import RankingConfig
from hypercombiner.evaluation.ground_truth import PICAI_MIN_IOU
from hypercombiner.evaluation.overlap import is_hit
from hypercombiner.evaluation.plan import MAX_INPUTS, EvaluationPlan
from hypercombiner.evaluation.report import Exploration, RuleCaseMetrics
from hypercombiner.inference.evidence import Evidence
from hypercombiner.rules import RuleChoice, ZonalRule
from hypercombiner.rules.validation import require_inputs


class AnnotationOverlapError(InputError):
    """A voxel is annotated both as a lesion and as a false positive."""


def explore_rules(
    evidence: Evidence,
    current_rule: ZonalRule,
    lesions: Volume,
    false_positives: Volume,
    thresholds: Mapping[str, float] | None = None,
    inputs: Sequence[str] = (),
) -> Exploration:
    """Score `current_rule` and the rules of a discovery against two masks, either of which may be empty.

    One case must not select its own thresholds, so `thresholds` are a cohort's, by rule label. A label
    identifies a rule only for given `inputs`, so pass that cohort's inputs with them.
    """
    if np.logical_and(lesions.array, false_positives.resample_labels(lesions.grid).array).any():
        raise AnnotationOverlapError("An outlined lesion overlaps a false positive. Remove one of them.")
    case = EvaluationCase.from_evidence(evidence, lesions)
    truth, negatives = case.ground_truth, EvaluationCase.from_evidence(evidence, false_positives).ground_truth
    current_rule.require_inputs(evidence.encodings)
    inputs = inputs or list(evidence.encodings)[:MAX_INPUTS]
    require_inputs(inputs, evidence.encodings)
    plan = EvaluationPlan.for_discovery(inputs, evidence.models.lesions.card.threshold)
    plan = plan.with_given_rule(RuleChoice(current_rule, current_rule.threshold), thresholds)

    def score_map(probability: Array, threshold: float) -> tuple[Array, list[float], RuleCaseMetrics]:
        matches = truth.match_lesions(probability, plan.thresholds)
        operating = matches[matches["threshold_index"] == plan.thresholds.index(threshold)]
        true, predicted = operating[operating["is_true"]], operating[~operating["is_true"]]
        others = negatives.match_lesions(probability, [threshold]) if len(negatives.lesions) else NO_MATCHES
        # Detection is by IoU with the overlapping predictions, so predicting the whole gland detects nothing.
        overlap = true["overlap"].sum(1)
        ious = overlap / (true["size"].sum(1) + true["predicted_size"] - overlap)
        metrics = RuleCaseMetrics(
            lesion_count=len(predicted),
            volume_ml=predicted["size"].sum() * truth.grid.voxel_ml,
            detects_lesion=(ious >= PICAI_MIN_IOU).tolist(),
            rejects_false_positive=(~is_hit(others[others["is_true"]])).tolist(),
        )
        return matches, truth.compute_hd95(probability, threshold), metrics

    labels, rules = zip(*((candidate.label, candidate.rule) for candidate in plan.candidates), strict=True)
    matches, distances, metrics = zip(*case.map_rules(score_map, rules), strict=True)
    patients, is_scored = np.zeros(1, int), np.ones((1, len(rules)), bool)
    analysis = CohortAnalysis(plan, RankingConfig(), matches, patients, is_scored)
    analysis.distances[0] = distances
    return Exploration(report=analysis.build_report(), rule_metrics=dict(zip(labels, metrics, strict=True)))
