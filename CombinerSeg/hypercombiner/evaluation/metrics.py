"""Segmentation and detection metrics, computed from one rule's lesion matches.

Each formula takes case weights, (draw, case), and returns one value per draw, or NaN where the metric is
undefined. A subset of patients, a bootstrap and a permutation test therefore share one formula.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.evaluation.match_table import AREAS, describe_area
from hypercombiner.evaluation.overlap import is_hit


@dataclass(frozen=True, eq=False)
class RuleOutcome:
    """One rule's results on a cohort. Each array except `matches` has one entry per case."""

    matches: Array
    threshold_indices: Array
    """The operating threshold."""
    patients: Array
    """Patient indices, from 0."""
    distances: Array
    """HD95 in mm, (case, area)."""

    def concatenate_with(self, other: RuleOutcome) -> RuleOutcome:
        """Append the cases of `other`, as different patients."""
        matches = other.matches.copy()
        matches["case"] += len(self.patients)
        first = self.matches, self.threshold_indices, self.patients, self.distances
        second = matches, other.threshold_indices, other.patients + self.patients.max() + 1, other.distances
        return RuleOutcome(*map(np.concatenate, zip(first, second, strict=True)))

    def with_paired_distances(self, other: RuleOutcome) -> RuleOutcome:
        """Keep only distances that `other` also has, so that an empty prediction cannot improve HD95."""
        return replace(self, distances=np.where(np.isnan(other.distances), np.nan, self.distances))

    @cached_property
    def operating_matches(self) -> Array:
        # This module filters with `compress`: boolean indexing copies field by field, many times slower.
        matches = self.matches
        return matches.compress(matches["threshold_index"] == self.threshold_indices[matches["case"]])

    @cached_property
    def counts(self) -> dict[str, AreaCounts]:
        return {area: AreaCounts(self, area) for area in AREAS}

    def compute_metric(self, metric: str, area: str, weights: Array) -> Array:
        """Return one value per row of `weights`, which is (case) or (draw, case)."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return METRICS[metric].formula(self.counts[area], np.atleast_2d(weights))


class AreaCounts:
    """An outcome restricted to one area. Lesions are assigned to their majority zone, voxels to their own."""

    def __init__(self, outcome: RuleOutcome, area: str) -> None:
        self.outcome, self.area, self.case_count = outcome, area, len(outcome.patients)

    @cached_property
    def lesions(self) -> Array:
        """The true and predicted lesions at the operating threshold."""
        return self._filter_by_area(self.outcome.operating_matches)

    @cached_property
    def true_lesions(self) -> Array:
        return self.lesions.compress(self.lesions["is_true"])

    @cached_property
    def predicted_lesions(self) -> Array:
        return self.lesions.compress(~self.lesions["is_true"])

    @cached_property
    def has_lesion(self) -> Array:
        return self.sum_by_case(self.true_lesions) > 0

    @cached_property
    def dice(self) -> Array:
        """Dice per case; NaN for a case without a true lesion."""
        matches, zones = self.outcome.operating_matches, np.subtract(AREAS[self.area], 1)
        overlap, size = (self.sum_by_case(matches, matches[f][:, zones].sum(1)) for f in ("overlap", "size"))
        return np.where(self.has_lesion, overlap / np.maximum(size, 1), np.nan)

    @property
    def distances(self) -> Array:
        """HD95 in mm per case."""
        return self.outcome.distances[:, list(AREAS).index(self.area)]

    @cached_property
    def false_positives(self) -> Array:
        return self.sum_by_case(self.predicted_lesions, ~is_hit(self.predicted_lesions))

    @cached_property
    def case_scores(self) -> Array:
        """The highest lesion confidence per case."""
        scores = np.zeros(self.case_count, np.float32)
        np.maximum.at(scores, self.lesions["case"], self.lesions["confidence"])
        return scores

    def sum_by_case(self, matches: Array, values: Array | None = None) -> Array:
        """Sum `values`, one per match, within each case. By default, count the matches."""
        return np.bincount(matches["case"], values, self.case_count)

    def average_over_lesions(self, matches: Array, values: Array, weights: Array) -> Array:
        return np.asarray(weights @ self.sum_by_case(matches, values) / (weights @ self.sum_by_case(matches)))

    def compute_hit_rate(self, matches: Array, weights: Array) -> Array:
        return self.average_over_lesions(matches, is_hit(matches), weights)

    def average_over_patients(self, values: Array, weights: Array) -> Array:
        """Average the non-NaN per-case `values`, counting each patient once whatever their case count."""
        is_defined, patients = ~np.isnan(values), self.outcome.patients
        case_counts = np.bincount(patients, is_defined & weights.any(axis=0))
        fractions = is_defined / np.maximum(case_counts, 1)[patients]
        return np.asarray(weights @ np.where(is_defined, fractions * values, 0) / (weights @ fractions))

    def compute_lesion_dice(self, *, large: bool) -> tuple[Array, Array]:
        """Return the large or small true lesions, and each one's Dice with the predictions overlapping it."""
        lesions = self.true_lesions.compress(self.true_lesions["is_large"] == large)
        return lesions, 2 * lesions["overlap"].sum(1) / (lesions["size"].sum(1) + lesions["predicted_size"])

    def compute_recall_precision(self, weights: Array) -> tuple[Array, Array]:
        """Return lesion-level recall and precision, each (draw, threshold)."""
        matches = self._filter_by_area(self.outcome.matches)
        bins_per_case = 2 * (int(self.outcome.matches["threshold_index"].max(initial=0)) + 1)
        bins = matches["case"].astype(int) * bins_per_case + 2 * matches["threshold_index"].astype(int)
        bins += ~matches["is_true"]
        hits, totals = (
            weights @ np.bincount(bins, values, self.case_count * bins_per_case).reshape(-1, bins_per_case)
            for values in (is_hit(matches), None)
        )
        with np.errstate(invalid="ignore"):
            return (hits / totals)[:, ::2], (hits / totals)[:, 1::2]

    def count_detections(self, weights: Array) -> tuple[Array, Array, Array]:
        """Return PI-CAI's true and false positives, (draw, descending confidence), and the lesion count."""
        is_counted = self.lesions["is_unmatched"] | self.lesions["is_true"] & (self.lesions["confidence"] > 0)
        lesions = self.lesions.compress(is_counted)
        curves = _accumulate_by_score(lesions["confidence"], lesions["is_true"], weights[:, lesions["case"]])
        return *curves, weights @ self.sum_by_case(self.true_lesions)

    def _filter_by_area(self, matches: Array) -> Array:
        zones = AREAS[self.area]
        return matches if len(zones) > 1 else matches.compress(matches["zone"] == zones[0])


def _accumulate_by_score(scores: Array, is_positive: Array, weights: Array) -> tuple[Array, Array]:
    """Sum the positives' and the negatives' weights at or above each distinct score, after a column of 0."""
    order = np.argsort(-scores, kind="stable")
    ends = np.append(0, np.flatnonzero(np.diff(scores[order], append=-1)) + 1)
    sums, classes = np.zeros((2, len(weights), len(scores) + 1)), np.array([is_positive, ~is_positive])
    np.cumsum(weights[:, order] * classes[:, None, order], axis=2, out=sums[:, :, 1:])
    return sums[0][:, ends], sums[1][:, ends]


def _compute_auc(counts: AreaCounts, weights: Array) -> Array:
    """Integrate interpolated precision: at each recall, the best precision with at least that recall."""
    recall, precision = counts.compute_recall_precision(weights)
    interpolated = np.maximum.accumulate(np.nan_to_num(precision), axis=1)  # Recall falls along this axis.
    return np.asarray((-np.diff(recall, axis=1, append=0) * interpolated).sum(axis=1))


def _compute_average_precision(counts: AreaCounts, weights: Array) -> Array:
    true_positives, false_positives, lesion_count = counts.count_detections(weights)
    precision = np.nan_to_num(true_positives / (true_positives + false_positives))
    return np.asarray((np.diff(true_positives, axis=1) * precision[:, 1:]).sum(1) / lesion_count)


def _compute_auroc(counts: AreaCounts, weights: Array) -> Array:
    positives, negatives = _accumulate_by_score(counts.case_scores, counts.has_lesion, weights)
    return np.asarray(np.trapezoid(positives, negatives, axis=1) / (positives[:, -1] * negatives[:, -1]))


def _compute_froc_sensitivity(counts: AreaCounts, weights: Array) -> Array:
    """Return the sensitivity at one false positive per case."""
    true_positives, false_positives, lesion_count = counts.count_detections(weights)
    is_allowed = false_positives <= weights.sum(axis=1, keepdims=True)
    return np.asarray((true_positives * is_allowed).max(axis=1) / lesion_count)


@dataclass(frozen=True)
class Metric:
    title: str
    formula: Callable[[AreaCounts, Array], Array]
    undefined_reason: str = "no patient has a lesion in the {area}"
    get_support: Callable[[AreaCounts], Array] = lambda counts: counts.has_lesion
    """The mask of the cases that contribute: (case), or (group, case) if it needs several groups."""
    sign: int = 1
    """-1 if lower is better."""
    selects_threshold: bool = False
    """Whether it penalises both over- and under-segmentation, so that it can select a threshold."""
    decimals: int = 2

    def explain_undefined(self, area: str) -> str:
        return self.undefined_reason.format(area=describe_area(area))

    def format_value(self, value: float | None) -> str:
        return "undefined" if value is None else f"{value:.{self.decimals}f}"


# In the lambdas below, `c` is the AreaCounts and `w` the case weights.
def _create_lesion_dice_metric(size: str, *, large: bool) -> Metric:
    return Metric(
        f"Dice (lesions {size})",
        lambda c, w: c.average_over_lesions(*c.compute_lesion_dice(large=large), w),
        f"no lesion in the {{area}} is {size}",
        lambda c: c.sum_by_case(c.true_lesions, c.true_lesions["is_large"] == large) > 0,
    )


METRICS = {
    "dice": Metric("Dice", lambda c, w: c.average_over_patients(c.dice, w), selects_threshold=True),
    "hd95": Metric(
        "HD95 (mm)",
        lambda c, w: c.average_over_patients(c.distances, w),
        "no patient has both a true and a predicted lesion in the {area}",
        lambda c: ~np.isnan(c.distances),
        sign=-1,
        decimals=1,
    ),
    "recall": Metric("Recall", lambda c, w: c.compute_hit_rate(c.true_lesions, w)),
    "precision": Metric(
        "Precision",
        lambda c, w: c.compute_hit_rate(c.predicted_lesions, w),
        "no lesion is predicted in the {area}",
        lambda c: c.sum_by_case(c.predicted_lesions) > 0,
    ),
    "false_positives": Metric(
        "False positives per case",
        lambda c, w: w @ c.false_positives / w.sum(axis=1),
        "no case was scored",
        lambda c: np.ones(c.case_count, bool),
        sign=-1,
    ),
    "auc": Metric("Precision-recall AUC", _compute_auc),
    "dice_small": _create_lesion_dice_metric("under 15 mm", large=False),
    "dice_large": _create_lesion_dice_metric("15 mm or larger", large=True),
    "ap": Metric("PI-CAI AP", _compute_average_precision, selects_threshold=True),
    "auroc": Metric(
        "PI-CAI AUROC",
        _compute_auroc,
        "either all cases or none have a lesion in the {area}",
        lambda c: np.array([c.has_lesion, ~c.has_lesion]),
    ),
    "froc": Metric("PI-CAI sensitivity at 1 FP", _compute_froc_sensitivity, selects_threshold=True),
}
