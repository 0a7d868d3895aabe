"""Ground-truth lesions, and the matching of predicted lesions to them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from hypercombiner.data.modalities import PERIPHERAL, TRANSITION
from hypercombiner.data.region import Region, grow_zones
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InputError, LimitExceededError, add_error_context
from hypercombiner.evaluation.kernels.lesions import find_lesions
from hypercombiner.evaluation.kernels.surfaces import compute_surface_distances, extract_surface
from hypercombiner.evaluation.match_table import AREAS, MATCH_DTYPE
from hypercombiner.evaluation.overlap import DetectionCounts, is_hit
from hypercombiner.io.images import read_stored, zero_non_finite
from hypercombiner.postprocessing.lesions import CONNECTIVITY, compute_min_voxel_count, measure_diameters

MAX_LESION_COUNT = 200
LARGE_DIAMETER_MM = 15
PICAI_MIN_IOU = 0.1
SPECK_FRACTION = 0.1


class LesionMaskError(InputError):
    """A ground-truth mask cannot be used."""

    problem: Literal["nan", "fractions", "too large", "outside", "empty"]


def read_lesion_mask(path: Path, grid: Grid, *, remove_specks: bool = False) -> Volume:
    """Read a mask in which any nonzero value is lesion, and resample it to `grid` by position.

    `remove_specks` removes the components that are smaller than `SPECK_FRACTION` of the largest.
    """
    image, nan_count = zero_non_finite(read_stored(path))
    with add_error_context(path):
        if nan_count == image.array.size:
            raise LesionMaskError("every voxel is NaN; use zeros for a case without lesions", problem="nan")
        if image.array.dtype.kind == "f" and (np.abs(image.array - image.array.round()) > 1e-3).any():
            reason = "the lesion mask has fractional values; use integers, with 0 for the background"
            raise LesionMaskError(reason, problem="fractions")
        mask = Volume(image.array.round() != 0, image.grid)
        if remove_specks and mask.array.any():
            mask = mask.crop(mask.get_bounding_box())
            labels = ndimage.label(mask.array, CONNECTIVITY)[0]
            sizes = np.bincount(labels[mask.array])
            mask = Volume(sizes[labels] >= SPECK_FRACTION * sizes.max(), mask.grid)
        resampled = mask.resample_labels(grid)
        if 2 * np.count_nonzero(resampled.array) > resampled.array.size:
            raise LesionMaskError("the lesion mask covers more than half of the image", problem="too large")
        if mask.array.any() and (not resampled.array.any() or _has_lesion_outside(mask, grid)):
            raise LesionMaskError("a lesion is outside the images and would be ignored", problem="outside")
    return resampled


def _has_lesion_outside(mask: Volume, grid: Grid) -> bool:
    """Test whether any lesion of `mask` is entirely outside `grid`."""
    cropped = mask.crop(mask.get_bounding_box())
    labels, lesion_count = ndimage.label(cropped.array, CONNECTIVITY)
    is_inside = Volume(np.ones(grid.shape, bool), grid).resample_labels(cropped.grid).array
    return bool(len(np.unique(labels[is_inside & cropped.array])) < lesion_count)


class PredictedLesions(NamedTuple):
    """One row per predicted lesion per threshold."""

    threshold_indices: Array
    peaks: Array
    counts: Array
    """The voxel counts, (prediction, true label, zone). Label 0 is outside the true lesions."""
    ious: Array
    """(prediction, true lesion)."""


class GroundTruth:
    """A case's true lesions, indexed for comparison with hundreds of probability maps.

    Each `probability` is float32, with one value per region voxel. Predicted lesions are those that
    `label_lesions` gives. True lesion voxels outside the region cannot be predicted, and count as missed.
    """

    def __init__(self, region: Region, labels: Volume, min_volume_ml: float) -> None:
        """`labels` numbers the true lesions from 1, on a grid whose voxels coincide with the region's."""
        voxel_numbers = region.paint(np.arange(1, len(region.voxels) + 1, dtype=np.int32)).embed(labels.grid)
        box = Volume((voxel_numbers.array > 0) | (labels.array > 0), labels.grid).get_bounding_box()
        self.grid = labels.grid.crop(tuple(slice(axis.start - 1, axis.stop + 1) for axis in box))
        self.labels = labels.embed(self.grid).array
        self._min_size = compute_min_voxel_count(min_volume_ml, self.grid)
        self._zones = region.paint(region.memberships).embed(self.grid).array
        if self.labels[self._zones == 0].any():
            nearest_zones = grow_zones(region.zones.embed(self.grid), np.inf)
            self._zones = np.where(self._zones, self._zones, nearest_zones)
        bins = 2 * self.labels.astype(np.int32) + (self._zones == TRANSITION)
        self.lesions = self._measure_lesions(bins)

        numbers = voxel_numbers.embed(self.grid).array.ravel()
        self._voxels = np.flatnonzero(numbers | np.roll(numbers, 1))  # Each image row ends in a gap entry.
        self._indices, self._bins = numbers[self._voxels] - 1, bins.ravel()[self._voxels]
        counts = (np.cumsum(mask) - mask for mask in (self._bins == 1, self._bins > 1))
        self._scan = np.stack([*np.divmod(self._voxels, self.grid.shape[2]), *counts], axis=1, dtype=np.int32)

    @classmethod
    def from_mask(cls, region: Region, mask: Volume, min_volume_ml: float) -> Self:
        """Take each 26-connected component of `mask` as a lesion. `min_volume_ml` applies to predictions."""
        labels = np.zeros(mask.grid.shape, np.int32)
        if mask.array.any():
            box = mask.get_bounding_box()
            labels[box], count = ndimage.label(mask.array[box], CONNECTIVITY)
            if count > MAX_LESION_COUNT:
                reason = f"the lesion mask has {count:,} components; the limit is {MAX_LESION_COUNT}"
                raise LimitExceededError(reason, limit=MAX_LESION_COUNT)
        return cls(region, Volume(labels, mask.grid), min_volume_ml)

    def measure_predictions(self, probability: Array, thresholds: Sequence[float]) -> PredictedLesions:
        """Return the lesions of `probability` at each of the ascending `thresholds`, in scan order."""
        peaks_by_threshold, histograms = zip(*self._find_lesions(probability, thresholds), strict=True)
        peaks = np.concatenate(peaks_by_threshold)
        counts = np.concatenate(histograms).reshape(len(peaks), len(self.lesions) + 1, 2)
        threshold_indices = np.arange(len(thresholds)).repeat(list(map(len, peaks_by_threshold)))
        overlaps, sizes = counts[:, 1:].sum(2), counts.sum((1, 2))[:, None]
        ious = overlaps / (sizes + self.lesions["size"].sum(1) - overlaps)
        return PredictedLesions(threshold_indices, peaks, counts, ious)

    def match_lesions(self, probability: Array, thresholds: Sequence[float]) -> Array:
        """Return the match-table rows of `probability` at each of the ascending `thresholds`."""
        threshold_indices, peaks, counts, ious = self.measure_predictions(probability, thresholds)
        true_row_count = len(thresholds) * len(self.lesions)
        matches = np.zeros(true_row_count + len(peaks), MATCH_DTYPE)
        true, predicted = matches[:true_row_count].reshape(len(thresholds), -1), matches[true_row_count:]

        predicted["threshold_index"], predicted["confidence"] = threshold_indices, peaks
        predicted["size"], predicted["overlap"] = counts.sum(1), counts[:, 1:].sum(1)
        predicted["zone"] = _find_majority_zones(predicted["size"])
        overlaps, sizes = counts[:, 1:].sum(2), predicted["size"].sum(1, keepdims=True)
        predicted["is_unmatched"] = (ious < PICAI_MIN_IOU).all(1)

        true[:], true["threshold_index"] = self.lesions, np.arange(len(thresholds))[:, None]
        np.add.at(true["overlap"], threshold_indices, counts[:, 1:])
        np.add.at(true["predicted_size"], threshold_indices, (overlaps > 0) * sizes)
        assign_confidences(ious, threshold_indices, peaks, true["confidence"])
        return matches

    def count_detections(self, probability: Array, threshold: float) -> DetectionCounts:
        """Count the detected lesions and false positives at `threshold`, as `evaluate` does."""
        matches = self.match_lesions(probability, [threshold])
        is_true, hits = matches["is_true"], is_hit(matches)
        dice = float(matches["overlap"].sum() / matches["size"].sum()) if len(matches) else np.nan
        return DetectionCounts(len(self.lesions), int(hits[is_true].sum()), int(sum(~hits[~is_true])), dice)

    def find_predicted_voxels(self, probability: Array, threshold: float) -> Array:
        """Return the indices of the region voxels that are in a predicted lesion at `threshold`."""
        return np.asarray(self._indices[self._predict_mask(probability, threshold)])

    def compute_hd95(self, probability: Array, threshold: float) -> list[float]:
        """Return HD95 in mm for each of `AREAS`; NaN where there is no true or no predicted lesion."""
        if not len(self.lesions):
            return [np.nan] * len(AREAS)
        voxels = self._voxels[self._predict_mask(probability, threshold)]
        image, shape = np.zeros(self._zones.size, np.uint8), self._zones.shape
        image[voxels] = self._zones.ravel()[voxels]
        distances = dict.fromkeys(AREAS, np.nan)
        for area, (true_surface, distance_map) in self._surfaces.items():
            if len(surface := extract_surface(image, shape, voxels, sum(AREAS[area]))):
                to_predicted = compute_surface_distances(true_surface, surface, shape, self.grid.spacing)
                distances[area] = max(map(_compute_percentile_95, (to_predicted, distance_map[surface])))
        return list(distances.values())

    @cached_property
    def _surfaces(self) -> dict[str, tuple[Array, Array]]:
        """Per area with a lesion: the true surface's voxels, (point, axis), and its flat distance map."""
        image, surfaces = self._zones * (self.labels > 0), {}
        for area, zones in AREAS.items():
            if np.isin(self.lesions["zone"], zones).any():
                surface = extract_surface(image.ravel(), image.shape, np.flatnonzero(image), sum(zones))
                background = np.ones(image.shape, bool)
                background.put(surface, False)
                points = np.ascontiguousarray(np.argwhere(~background.T)[:, ::-1])
                surfaces[area] = points, ndimage.distance_transform_edt(background, self.grid.spacing).ravel()
        return surfaces

    def _measure_lesions(self, bins: Array) -> Array:
        """Return one match-table row per true lesion, with the fields that no prediction changes."""
        lesions = np.zeros(self.labels.max(), MATCH_DTYPE)
        lesions["is_true"] = True
        lesions["size"] = np.bincount(bins.ravel(), minlength=2 * len(lesions) + 2)[2:].reshape(-1, 2)
        lesions["zone"] = _find_majority_zones(lesions["size"])
        for label, indices in ndimage.value_indices(self.labels, ignore_value=0).items():
            diameter_mm = measure_diameters(np.transpose(indices), self.grid)[0]
            lesions["is_large"][label - 1] = diameter_mm >= LARGE_DIAMETER_MM
        return lesions

    def _predict_mask(self, probability: Array, threshold: float) -> Array:
        mask = np.zeros(len(self._voxels), bool)
        self._find_lesions(probability, [threshold], mask)
        return mask

    def _find_lesions(
        self, probability: Array, thresholds: Sequence[float], mask: Array | None = None
    ) -> list[tuple[Array, Array]]:
        layout = self._indices, self._scan, self.grid.shape[1], self._bins, 2 * len(self.lesions) + 2
        mask = np.zeros(0, bool) if mask is None else mask
        return find_lesions(probability, np.array(thresholds, np.float32), self._min_size, *layout, mask)


def assign_confidences(ious: Array, threshold_indices: Array, peaks: Array, confidences: Array) -> None:
    """Fill `confidences`, (threshold, true lesion), with the peak of each true lesion's matched prediction.

    `ious` is (prediction, true lesion). As in PI-CAI, the assignment maximises the number of pairs, and
    then their total IoU.
    """
    is_candidate = ious >= PICAI_MIN_IOU
    predictions, lesions = is_candidate.nonzero()
    pair_thresholds = threshold_indices[predictions]
    confidences[pair_thresholds, lesions] = peaks[predictions]
    # Only a threshold with several candidate pairs needs an assignment.
    for index in set(pair_thresholds[1:][pair_thresholds[1:] == pair_thresholds[:-1]].tolist()):
        rows = np.flatnonzero(threshold_indices == index)
        lesions, columns = linear_sum_assignment(((1 + ious[rows]) * is_candidate[rows]).T, maximize=True)
        confidences[index] = 0
        confidences[index, lesions] = peaks[rows[columns]] * is_candidate[rows[columns], lesions]


def _compute_percentile_95(values: Array) -> float:
    """Replace `np.percentile`, whose argument checks take longer than computing the distances."""
    rank, fraction = divmod(0.95 * (len(values) - 1), 1)
    top = np.partition(values, int(rank))[int(rank) :]
    return float(top[0] + fraction * (top[1:].min() - top[0]) if fraction else top[0])


def _find_majority_zones(sizes: Array) -> Array:
    return np.where(sizes[:, 1] > sizes[:, 0], TRANSITION, PERIPHERAL)
