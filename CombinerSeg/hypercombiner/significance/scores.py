"""Significance scores, and the point at which each lesion is scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array

type Point = tuple[float, ...]
"""A position in LPS mm."""

SMOOTHING_MM = 3
SIGNIFICANCE_EXPLANATION = (
    "Significance is the probability of clinically significant cancer among radiologist-marked findings that "
    "resemble this location. It is not calibrated for other locations, and a low score does not exclude "
    "cancer. The classifier uses its own images, whatever the rule. It is not a PI-RADS category."
)
EVIDENCE_SCORE_EXPLANATION = (
    "Significance is the estimated probability that a lesion is cancer of ISUP grade group 2 or higher, from "
    "the lesion model's MRI evidence near it, whatever the rule. It is calibrated on the lesions that the "
    "default rule detected in the training cohort, and a low score does not exclude cancer. It is not a "
    "PI-RADS category."
)
CASE_SCORE_EXPLANATION = (
    "The case score is the estimated probability that the patient has cancer of ISUP grade group 2 or "
    "higher, from the lesion model's strongest MRI evidence, whatever the rule. It is calibrated on the "
    "training cohort, and a low score does not exclude cancer."
)


@dataclass(frozen=True)
class Score:
    point: Point
    value: float | None
    note: str | None = None
    """The reason that there is no value, or a warning about the value."""

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> "Score":
        point, value, note = row
        return cls(tuple(map(float, point)), None if value is None else float(value), note and str(note))


def get_significance_explanation(models: Mapping[str, Mapping[str, str]]) -> str:
    """Return the explanation for the scorer that `models`, a provenance's or a report's, names."""
    is_lesion_model = "lesions" in models and models.get("significance") == models["lesions"]
    return EVIDENCE_SCORE_EXPLANATION if is_lesion_model else SIGNIFICANCE_EXPLANATION


def get_significance_sort_key(significance: float | None, label: int) -> tuple[bool, float, int]:
    """Order lesions by decreasing significance, with the unscored ones last, and ties by label."""
    return significance is None, -(significance or 0), label


def find_scoring_points(region: Region, labels: Array, probability: Array) -> list[Point]:
    """Return each lesion's voxel of highest smoothed probability, where a radiologist would mark it.

    The centroid can be outside a curved lesion, and the peak can be at its edge.
    """
    grid, points = region.zones.grid, []
    for _, (members,) in sorted(ndimage.value_indices(labels, ignore_value=0).items()):
        indices = region.get_indices(members)
        voxels = tuple((indices - indices.min(axis=0)).T)
        mass = np.zeros(np.ptp(indices, axis=0) + 1)
        mass[voxels] = 1 + probability[members]  # A drawn outline may have zero probability.
        smoothed = ndimage.gaussian_filter(mass, SMOOTHING_MM / grid.spacing.round(3), mode="constant")
        points.append(tuple(grid.to_positions(indices[smoothed[voxels].round(9).argmax()]).round(3).tolist()))
    return points
