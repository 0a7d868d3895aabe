"""Significance as a calibrated function of each image's own evidence. No rule and no outline enters it."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage
from scipy.special import expit

from hypercombiner.data.checks import FULL_COVERAGE
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array
from hypercombiner.models.defaults import ScoreCoefficients
from hypercombiner.significance.scores import Point, Score

SMOOTHING_MM = 3  # This spans the usual offset between a lesion's T2W and ADC outlines.
SEARCH_RADIUS_MM = 6  # Within it, the cores of different outlines of one lesion reach the same peak.
EVIDENCE_FLOOR = 0.02
SCORE_RANGE = (0.01, 0.99)  # A few dozen cancers cannot support longer odds.
OUTSIDE_REGION_NOTE = "This point is outside the gland and its margin, where there is no evidence."
MISSING_DATA_NOTE = "An image that the score uses has no data at this point."
NO_CASE_SCORE_NOTE = "There is no case score, because an image that it uses has no data in part of the gland."


def compute_score_features(region: Region, evidence: Array) -> Array:
    """Return the logarithm of the smoothed `evidence` of one image.

    NaN, for no data, stays NaN and does not lower the values of its neighbours.
    """
    smoothed = _smooth_values(region, np.nan_to_num(evidence))
    if (is_missing := np.isnan(evidence)).any():
        smoothed /= np.where(is_missing, np.nan, 1 - _smooth_values(region, is_missing))
    return np.asarray(np.log(smoothed + EVIDENCE_FLOOR))


def _smooth_values(region: Region, values: Array) -> Array:
    """Apply a Gaussian filter, with 0 outside `region`. For so wide a kernel, matrix products are faster."""
    image = region.paint(values.astype(np.float32))
    slices, rows, columns = (
        ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), SMOOTHING_MM / spacing, mode="constant")
        for size, spacing in zip(image.grid.shape, image.grid.spacing.round(3), strict=True)
    )
    smoothed = slices @ (rows @ image.array @ columns).reshape(len(slices), -1)
    return np.asarray(smoothed.ravel()[region.voxels])


def find_neighbours(region: Region, point: Point) -> Array:
    """Return the indices of the region voxels within `SEARCH_RADIUS_MM` of `point`."""
    grid = region.zones.grid
    box = np.mgrid[grid.get_box_around([point], SEARCH_RADIUS_MM)].reshape(3, -1)
    is_near = np.linalg.norm(grid.to_positions(box.T) - point, axis=1) <= SEARCH_RADIUS_MM + 1e-3
    voxels, indices = np.ravel_multi_index(tuple(box[:, is_near]), grid.shape), []
    for span in region.spans.values():  # The voxels are sorted within each zone.
        zone_voxels = region.voxels[span]
        first, stop = zone_voxels.searchsorted(voxels), zone_voxels.searchsorted(voxels, "right")
        indices.append(span.start + first[first < stop])
    return np.concatenate(indices)


class EvidenceScorer:
    """Scores a point by the highest logit near it, and the case by the highest logit anywhere."""

    case_score: float | None
    """None if part of the gland has no data, because the highest logit could be there."""

    def __init__(
        self, coefficients: ScoreCoefficients, region: Region, evidence: Mapping[str, Array]
    ) -> None:
        """`evidence` holds the map of each of `coefficients.used_inputs`, with NaN where it has no data."""
        self.region, self.used_inputs, self.case_score = region, coefficients.used_inputs, None
        self._logits = np.full(len(region.voxels), coefficients.bias, np.float32)
        for name in self.used_inputs:
            self._logits += coefficients.weights[name] * compute_score_features(region, evidence[name])
        if np.isfinite(self._logits[region.extract_values(region.zones) > 0]).mean() >= FULL_COVERAGE:
            peak = float(np.nanmax(self._logits))
            self.case_score = _to_probability(coefficients.case_slope * peak + coefficients.case_bias)

    def score_points(self, points: Sequence[Point]) -> list[Score]:
        """Return one score per point. If a point cannot be scored, its note gives the reason."""
        return list(map(self._score_point, points))

    def _score_point(self, point: Point) -> Score:
        if not (voxel := self.region.find_voxel(point)):
            return Score(point, None, OUTSIDE_REGION_NOTE)
        if np.isnan(logit := self._logits[voxel[1]]):
            return Score(point, None, MISSING_DATA_NOTE)
        neighbours = self._logits[find_neighbours(self.region, point)]
        return Score(point, _to_probability(float(np.nanmax(np.append(neighbours, logit)))))


def _to_probability(logit: float) -> float:
    return float(np.clip(expit(logit), *SCORE_RANGE))
