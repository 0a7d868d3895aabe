"""Voxel-level detection metrics of one case, and their means over patients."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import auc, roc_curve

from hypercombiner.data.volume import Array
from hypercombiner.evaluation.bootstrap import compute_percentile_interval, draw_resamples
from hypercombiner_training.radiomics.labels import BENIGN, SMALL_FOCUS, TUMOUR

THRESHOLDS = np.arange(1, 100) / 100
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


@dataclass(frozen=True, eq=False)
class CaseMetrics:
    case: str
    patient: str
    fold: str
    metrics: dict[str, Array]
    """Each is a scalar, or an array over `THRESHOLDS` or `FALSE_POSITIVE_RATES`."""


type Comparison = Mapping[str, Sequence[CaseMetrics]]
"""The per-case metrics of each compared classifier or raw image."""


def compute_ranking_metrics(scores: Array, labels: Array) -> dict[str, Array]:
    """Return the ROC metrics of a gland's voxels. `auc_without_margin` includes margins and small foci."""
    metrics: dict[str, Array] = {}
    is_scored = np.isin(labels, (BENIGN, TUMOUR))
    if len(np.unique(labels[is_scored])) == 2:
        curve = roc_curve(labels[is_scored] == TUMOUR, scores[is_scored])[:2]
        metrics |= {"auc": np.array(auc(*curve)), "roc": np.interp(FALSE_POSITIVE_RATES, *curve)}
    if len(np.unique(labels >= SMALL_FOCUS)) == 2:
        metrics["auc_without_margin"] = np.array(auc(*roc_curve(labels >= SMALL_FOCUS, scores)[:2]))
    return metrics


def compute_threshold_metrics(scores: Array, labels: Array) -> dict[str, Array]:
    """Return the metrics of a gland's voxels at each of `THRESHOLDS`."""
    positive_counts, is_lesion = count_above_thresholds(scores), labels >= SMALL_FOCUS
    if not is_lesion.any():
        return {"flagged": positive_counts / len(scores)}
    metrics = {"dice": 2 * count_above_thresholds(scores[is_lesion]) / (positive_counts + is_lesion.sum())}
    if (is_tumour := labels == TUMOUR).any():
        metrics["sensitivity"] = count_above_thresholds(scores[is_tumour]) / is_tumour.sum()
    if (is_benign := labels == BENIGN).any():
        metrics["specificity"] = 1 - count_above_thresholds(scores[is_benign]) / is_benign.sum()
    return metrics


def count_above_thresholds(scores: Array) -> Array:
    """Return the number of scores that are at least each of `THRESHOLDS`."""
    return np.asarray(len(scores) - np.searchsorted(np.sort(scores), THRESHOLDS))


def average_by_patient(
    cases: Sequence[CaseMetrics], name: str, indices: dict[str, int] | None = None
) -> Array:
    """Return one row per patient who has the metric `name`. `indices` selects each fold's threshold."""
    values = defaultdict(list)
    for case in cases:
        if (value := case.metrics.get(name)) is not None:
            values[case.patient].append(value if indices is None else value[indices[case.fold]])
    return np.array([np.mean(patient_values, axis=0) for patient_values in values.values()])


def find_best_threshold(cases: Sequence[CaseMetrics]) -> int:
    """Return the index of the threshold with the best mean Dice. Among ties, return the middle one."""
    dice = average_by_patient(cases, "dice")
    mean = dice.mean(axis=0) if len(dice) else np.zeros(len(THRESHOLDS))
    best = np.flatnonzero(mean == mean.max())
    return int(best[len(best) // 2])


def find_fold_thresholds(cases: Sequence[CaseMetrics]) -> dict[str, int]:
    """Return each fold's threshold index. It is selected on the other folds, to avoid optimistic bias."""
    folds = {case.fold for case in cases}
    return {fold: find_best_threshold([case for case in cases if case.fold != fold]) for fold in folds}


def bootstrap_mean(*groups: Array) -> dict[str, float]:
    """Return the 95% interval of the mean of the group means, resampling patients within each group."""
    resamples = zip(groups, draw_resamples(*map(len, groups)), strict=True)
    means = np.mean([group[indices].mean(axis=1) for group, indices in resamples], axis=0)
    return dict(zip(("95% from", "95% to"), compute_percentile_interval(means), strict=True))


def summarise_detection_metrics(cases: Sequence[CaseMetrics]) -> dict[str, float]:
    thresholds, aucs = find_fold_thresholds(cases), average_by_patient(cases, "auc")
    columns = {
        "AUC without margin": average_by_patient(cases, "auc_without_margin"),
        "Sensitivity": average_by_patient(cases, "sensitivity", thresholds),
        "Specificity": average_by_patient(cases, "specificity", thresholds),
        "Dice": average_by_patient(cases, "dice", thresholds),
        "Flagged without tumour": average_by_patient(cases, "flagged", thresholds),
    }
    means = {name: values.mean() for name, values in columns.items() if len(values)}
    return {"AUC with margin": aucs.mean(), **bootstrap_mean(aucs), **means}
