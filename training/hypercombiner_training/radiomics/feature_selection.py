"""The feature selection of Chan et al.: a correlation filter, an ANOVA ranking, then Gini importance."""

import math

import numpy as np
from sklearn.feature_selection import f_classif

from hypercombiner.data.volume import Array
from hypercombiner_training.radiomics.fitting import compute_gini_importance
from hypercombiner_training.radiomics.settings import ReductionConfig, TuningConfig


def select_features(
    table: Array, labels: Array, reduction: ReductionConfig, tuning: TuningConfig, seed: int
) -> Array:
    """Return the sorted indices of the selected columns of `table`, which has shape (voxel, feature).

    Among highly correlated columns, only the one with the best ANOVA score remains.
    """
    if not (columns := np.flatnonzero(table.min(axis=0) < table.max(axis=0))).size:
        return columns
    z_scores = table[:, columns]
    z_scores -= z_scores.mean(axis=0, dtype=float)
    z_scores /= z_scores.std(axis=0, dtype=float)
    is_correlated = np.abs(z_scores.T @ z_scores) > reduction.most_correlation * len(z_scores)
    uncorrelated: list[int] = []
    for column in np.argsort(-f_classif(z_scores, labels)[0], kind="stable"):
        if not is_correlated[column, uncorrelated].any():
            uncorrelated.append(column)
    best = columns[uncorrelated[: math.ceil(reduction.anova_share * len(uncorrelated))]]
    importance = compute_gini_importance(table[:, best], labels, tuning, seed)
    return np.sort(best[np.argsort(-importance, kind="stable")[: reduction.features]])
