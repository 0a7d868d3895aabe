"""Metrics of the grade classifier on ground-truth tumour voxels. Each patient has the same weight."""

from collections.abc import Sequence

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner_training.radiomics import metrics
from hypercombiner_training.radiomics.metrics import CaseMetrics, average_by_patient

MIN_BALANCED_ACCURACY = 0.6
GRADE_ALONE, GRADE_AFTER_DETECTION = "Grade alone", "Grade after detection"
_GRADES = ("low", "high")


def compute_case_grade_metrics(grade_scores: Array, tumour_scores: Array, is_high: bool) -> dict[str, Array]:
    """Return the fractions of a case's tumour voxels that are graded correctly and incorrectly.

    The `found_` metrics count only the voxels that are also detected, at each of the thresholds.
    """
    is_correct, grade = (grade_scores >= 0.5) == is_high, _GRADES[is_high]
    values = {}
    for outcome, mask in {"right": is_correct, "wrong": ~is_correct}.items():
        values[f"{grade}_{outcome}"] = np.array(mask.mean())
        values[f"found_{grade}_{outcome}"] = metrics.count_above_thresholds(tumour_scores[mask]) / len(mask)
    return values


def summarise_grade_metrics(cases: Sequence[CaseMetrics]) -> dict[str, dict[str, float]]:
    return {
        GRADE_ALONE: _summarise_cases(cases, "", None),
        GRADE_AFTER_DETECTION: _summarise_cases(cases, "found_", metrics.find_fold_thresholds(cases)),
    }


def beats_chance(summary: dict[str, float]) -> bool:
    """Require a margin as well as the interval, which can exclude 0.5 by chance with few patients."""
    return summary["95% from"] > 0.5 and summary["Balanced accuracy"] >= MIN_BALANCED_ACCURACY


def _summarise_cases(
    cases: Sequence[CaseMetrics], prefix: str, thresholds: dict[str, int] | None
) -> dict[str, float]:
    correct = [average_by_patient(cases, f"{prefix}{grade}_right", thresholds) for grade in _GRADES]
    incorrect = [average_by_patient(cases, f"{prefix}{grade}_wrong", thresholds) for grade in _GRADES]
    patient_counts = np.array([len(fractions) for fractions in correct])
    hits, errors = (np.array([fractions.sum() for fractions in group]) for group in (correct, incorrect))
    f1 = 2 * hits / (hits + errors[::-1] + patient_counts)
    return {
        "Balanced accuracy": float(np.mean(hits / patient_counts)),
        **metrics.bootstrap_mean(*correct),
        "Weighted F1": float(np.average(f1, weights=patient_counts)),
    }
