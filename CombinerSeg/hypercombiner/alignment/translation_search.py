"""Find the best translations, from the mutual information at every translation at once.

Each cell of the joint histogram, as a function of the translation, is the cross-correlation of two masks, and
so costs one Fourier transform.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from hypercombiner.data.volume import Array, Grid, Volume

BIN_COUNT = 6
MIN_PEAK_DISTANCE_STEPS = 3
MAX_PEAK_COUNT = 8


@dataclass(frozen=True)
class TranslationSearch:
    step_mm: float = 3
    range_mm: float = 24
    """The largest translation along each axis. Infinity searches the whole moving image."""
    bin_edges: tuple[float, ...] | None = None
    """The moving image's tissue classes, if its units are absolute. Otherwise the bins are quantiles."""

    def __call__(self, fixed: Volume, moving: Volume) -> list[tuple[Array, float]]:
        """Return translations from `fixed` to `moving` in LPS mm, with their scores, best first.

        NaN is missing data.
        """
        lattice = moving.grid.to_canonical().with_spacing(self.step_mm)
        corners = lattice.to_indices(fixed.grid.corners)
        low, high = np.floor(corners.min(axis=0) + 0.51), np.floor(corners.max(axis=0) + 1.49)
        steps, overhang = np.ceil(self.range_mm / self.step_mm), (high - low) // 2
        start, stop = np.maximum(low - steps, -overhang), np.minimum(high + steps, lattice.shape + overhang)
        if (stop - start < high - low).any():
            return []
        fixed_grid, moving_grid = _crop_grid(lattice, low, high), _crop_grid(lattice, start, stop)
        scores = _score_translations(
            _compute_bin_masks(fixed.resample(fixed_grid, outside=np.nan).array, None),
            _compute_bin_masks(moving.resample(moving_grid, outside=np.nan).array, self.bin_edges),
        )
        peaks: list[tuple[Array, float]] = []
        origin, distance = fixed_grid.to_positions([0, 0, 0]), MIN_PEAK_DISTANCE_STEPS
        while len(peaks) < MAX_PEAK_COUNT and scores.max() > 1e-4:
            peak = np.unravel_index(scores.argmax(), scores.shape)
            peaks.append((moving_grid.to_positions(peak) - origin, float(scores[peak])))
            scores[tuple(slice(max(index - distance + 1, 0), index + distance) for index in peak)] = 0
        return peaks


def _crop_grid(grid: Grid, start: Array, stop: Array) -> Grid:
    """Return the grid between two indices, which may lie outside it."""
    return grid.crop(tuple(map(slice, start.astype(int).tolist(), stop.astype(int).tolist())))


def _compute_bin_masks(values: Array, edges: ArrayLike | None) -> Array:
    """Return one mask for each intensity bin, as (bin, z, y, x)."""
    has_data = ~np.isnan(values)
    if edges is None:
        edges = np.quantile(values[has_data], np.arange(1, BIN_COUNT) / BIN_COUNT) if has_data.any() else []
    bins = np.searchsorted(np.asarray(edges), values)
    return np.stack([has_data & (bins == index) for index in range(np.size(edges) + 1)])


def _score_translations(fixed: Array, moving: Array) -> Array:
    """Return the mutual information at each offset that keeps the fixed masks inside the moving ones."""
    axes, shape = (1, 2, 3), [fft.next_fast_len(size, real=True) for size in moving.shape[1:]]
    valid = [slice(0, size) for size in np.subtract(moving.shape[1:], fixed.shape[1:]) + 1]
    fixed_fft, moving_fft = (fft.rfftn(masks.astype(np.float32), shape, axes) for masks in (fixed, moving))
    joint = np.empty((len(fixed), len(moving), *(axis.stop for axis in valid)), np.float32)
    for counts, spectrum in zip(joint, fixed_fft, strict=True):
        np.rint(fft.irfftn(moving_fft * spectrum.conj(), shape, axes)[:, *valid], out=counts)
    overlap = joint.sum(axis=(0, 1))
    joint /= overlap.clip(1)
    marginal_entropy = _compute_entropy(joint.sum(axis=0)) + _compute_entropy(joint.sum(axis=1))
    information = marginal_entropy - sum(map(_compute_entropy, joint))
    # A small overlap can agree by chance, so it is down-weighted.
    return np.asarray(information * np.sqrt(overlap / max(overlap.max(), 1)))


def _compute_entropy(probabilities: Array) -> Array:
    return np.asarray(-(probabilities * np.log(probabilities.clip(1e-12))).sum(axis=0))
