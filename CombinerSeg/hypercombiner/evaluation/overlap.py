"""Overlap between predicted and ground-truth lesions."""

from dataclasses import dataclass

import numpy as np

from hypercombiner.data.volume import Array

MIN_OVERLAP = 0.1
"""The paper's s: a lesion is a hit when more than this fraction of it is both true and predicted."""


@dataclass(frozen=True)
class DetectionCounts:
    """Lesion counts and voxel-level Dice of one case at one threshold."""

    true_count: int
    detected_count: int
    false_positive_count: int
    dice: float
    """NaN if there is neither a true nor a predicted lesion."""


def compute_dice(first: Array, second: Array) -> float:
    """Return the Dice coefficient of two masks, or NaN if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return float(2 * np.count_nonzero(np.logical_and(first, second)) / total) if total else np.nan


def is_hit(matches: Array) -> Array:
    """Test whether each true lesion is detected, or each predicted one is correct (equations 19 and 20)."""
    return np.asarray(matches["overlap"].sum(1) / matches["size"].sum(1) > MIN_OVERLAP)
