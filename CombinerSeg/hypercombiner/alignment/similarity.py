"""Interpolation, and measures of how well two images agree at pairs of positions."""

import numpy as np
from scipy import ndimage

from hypercombiner.data.volume import Array, Volume

BIN_COUNT = 24
PARZEN_WINDOW = (0.2, 0.6, 0.2)


class TrilinearSampler:
    """An image's interpolated values and exact gradient, scaled to 0..1 at `reference_positions`."""

    def __init__(self, image: Volume, reference_positions: Array) -> None:
        self.grid, self.data_mask, values = image.grid, ~np.isnan(image.array), image.array
        self.inverse = np.linalg.inv(image.grid.affine)[:3].astype(np.float32)
        self.max_indices = np.array(image.grid.shape, np.float32)[:, None] - 1
        indices = self.grid.to_indices(reference_positions[self.has_data(reference_positions)]).T
        reference_values = ndimage.map_coordinates(values, indices, order=0)
        low, high = np.percentile(reference_values, [0.5, 99.5]).tolist() if reference_values.size else (0, 1)
        if (is_missing := ~self.data_mask).any() and not is_missing.all():  # Avoid a false edge at the gap.
            nearest = ndimage.distance_transform_edt(is_missing, return_distances=False, return_indices=True)
            values = values[tuple(nearest)]
        terms = [np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1).astype(np.float32)]
        for axis in (2, 1, 0):
            terms += [np.diff(term, axis=axis, append=term.take([-1], axis)) for term in terms]
        self.coefficients = np.stack(terms, axis=-1).reshape(-1, 8)
        """Each cell's trilinear polynomial, contiguous, so that a position needs one lookup."""

    def has_data(self, positions: Array) -> Array:
        indices = self.grid.to_indices(positions).T
        return np.asarray(ndimage.map_coordinates(self.data_mask, indices, order=0, mode="constant"))

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        """Return values (n,) and gradients per mm (n, 3). Outside the image, its border value continues."""
        unclipped = self.inverse[:, :3] @ positions.T.astype(np.float32, copy=False) + self.inverse[:, 3:]
        indices = np.minimum(np.maximum(unclipped, 0), self.max_indices)
        cell = indices.astype(np.int32)
        z, y, x = indices - cell.astype(np.float32)
        _, row_count, column_count = self.grid.shape
        c = self.coefficients.take((cell[0] * row_count + cell[1]) * column_count + cell[2], axis=0).T.copy()
        base, d_y, d_z, d_yz = c[0::2] + c[1::2] * x
        d_y = d_y + d_yz * z
        d_x = c[1] + c[3] * y + (c[5] + c[7] * y) * z
        gradients = np.stack([d_z + d_yz * y, d_y, d_x]) * (unclipped == indices)
        return base + d_z * z + d_y * y, (self.inverse[:, :3].T @ gradients).T


def compute_mutual_information(fixed: Array, moving: Array) -> tuple[float, Array]:
    """Return the mutual information in nats of values in 0..1, and its derivative by each moving value."""
    scaled = moving * np.float32(BIN_COUNT - 1.001)
    lower_bins = scaled.astype(np.int32)
    cells = (fixed * np.float32(BIN_COUNT - 0.001)).astype(np.int32) * BIN_COUNT + lower_bins
    upper_weights = np.bincount(cells, scaled - lower_bins, BIN_COUNT**2)
    joint = np.bincount(cells, minlength=BIN_COUNT**2) - upper_weights + np.roll(upper_weights, 1)
    joint = _smooth_histogram(joint.reshape(BIN_COUNT, BIN_COUNT) / len(fixed)) + 1e-12
    log_ratio = np.log(joint / joint.sum(axis=0) / joint.sum(axis=1, keepdims=True))
    differences = np.diff(_smooth_histogram(log_ratio), append=0).astype(np.float32)
    return float((joint * log_ratio).sum()), (differences * ((BIN_COUNT - 1.001) / len(fixed))).take(cells)


def compute_edge_agreement(fixed_gradients: Array, moving_gradients: Array) -> float:
    """Return 1 if strong edges are parallel, whatever their polarity, and 0 if they are unrelated.

    No registration optimises this measure, so it can validate one.
    """
    fixed, moving = _normalise_gradients(fixed_gradients), _normalise_gradients(moving_gradients)
    fixed_moments, moving_moments = fixed.T @ fixed / len(fixed), moving.T @ moving / len(moving)
    chance = (fixed_moments * moving_moments).sum()
    maximum = np.trace(fixed_moments) * np.trace(moving_moments)
    return float((((fixed * moving).sum(axis=1) ** 2).mean() - chance) / (maximum - chance + 1e-20))


def _normalise_gradients(gradients: Array) -> Array:
    squares = (gradients**2).sum(axis=1, keepdims=True)
    return np.asarray(gradients / np.sqrt(squares + squares.mean() + 1e-20))


def _smooth_histogram(histogram: Array) -> Array:
    """Apply the Parzen window. The derivative relies on this operator being its own transpose."""
    return np.asarray(ndimage.correlate1d(ndimage.correlate1d(histogram, PARZEN_WINDOW, 0), PARZEN_WINDOW, 1))
