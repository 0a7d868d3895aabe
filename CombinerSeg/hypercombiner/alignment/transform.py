"""The spatial transform that a registration finds, and its application to an image."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from hypercombiner.data.volume import Array, Grid, Volume

MAX_PIXEL_MM = 1.0  # Coarser pixels are resampled to this, so that a second interpolation blurs little.


@dataclass(frozen=True, eq=False)
class Transform:
    """A map from LPS positions in the fixed image to those of the same tissue in the moving image.

    A position is first displaced by a cubic B-spline, if there is one, and then mapped by `matrix`.
    """

    matrix: Array = field(default_factory=lambda: np.eye(4))
    knots: Grid | None = None
    displacements: Array | None = None
    """The LPS displacement in mm at each knot, as (knot, 3)."""

    @classmethod
    def from_translation(cls, translation_mm: ArrayLike) -> Transform:
        matrix = np.eye(4)
        matrix[:3, 3] = translation_mm
        return cls(matrix)

    def __call__(self, positions: Array) -> Array:
        if self.knots and self.displacements is not None:
            indices = np.moveaxis(self.knots.to_indices(positions), -1, 0)
            components = self.displacements.T.reshape(3, *self.knots.shape)
            offsets = [
                ndimage.map_coordinates(values, indices, mode="grid-constant", prefilter=False)
                for values in components
            ]
            positions = positions + np.stack(offsets, axis=-1)
        return np.asarray(positions @ self.matrix[:3, :3].T + self.matrix[:3, 3])

    @property
    def is_rigid(self) -> bool:
        linear = self.matrix[:3, :3]
        return not self.knots and np.allclose(linear.T @ linear, np.eye(3), atol=1e-6)

    @property
    def rotation(self) -> Array:
        """The rotation that is nearest to `matrix`."""
        left, _, right = np.linalg.svd(self.matrix[:3, :3])
        return np.asarray(left @ right)

    @property
    def rotation_degrees(self) -> float:
        return float(np.degrees(np.arccos(np.clip((np.trace(self.rotation) - 1) / 2, -1, 1))))

    def compute_stretches(self, positions: Array) -> Array:
        """Return the principal stretches at each position (n, 3). They are negative where space folds."""
        columns = [self(positions + step / 2) - self(positions - step / 2) for step in np.eye(3)]
        signs = np.sign(np.linalg.det(jacobian := np.stack(columns, axis=-1)))
        return np.asarray(np.linalg.svd(jacobian, compute_uv=False) * signs[:, None])

    def move(self, moving: Volume, near: Grid) -> Volume:
        """Return the moving image in the fixed image's space.

        A rigid transform keeps every voxel. Any other resamples the extent of `near`, with NaN for no data.
        """
        if self.is_rigid:
            return Volume(moving.array, _transform_grid(moving.grid, self.matrix))
        moving, rigid = moving.to_canonical(), np.eye(4)
        rigid[:3, :3] = self.rotation
        rigid[:3, 3] = self(near.centre[None])[0] - self.rotation @ near.centre
        moved_grid = _transform_grid(moving.grid, rigid)
        spacing = np.minimum(moved_grid.spacing, [np.inf, MAX_PIXEL_MM, MAX_PIXEL_MM])
        grid = moved_grid.crop(moved_grid.get_box_around(near.corners)).with_spacing(spacing)
        positions = self(grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1)))
        values = _interpolate_cubic(moving.array, np.moveaxis(moving.grid.to_indices(positions), -1, 0))
        return Volume(np.where(moving.grid.contains(positions), values, np.float32(np.nan)), grid)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"matrix": self.matrix.tolist()}
        if self.knots and self.displacements is not None:
            vectors = self.displacements.reshape(*self.knots.shape, 3)
            fields |= {"knots": self.knots.affine.tolist(), "displacements": vectors.tolist()}
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Transform:
        matrix = np.array(fields["matrix"], float).reshape(4, 4)
        if "knots" not in fields:
            return cls(matrix)
        vectors = np.array(fields["displacements"], float)
        return cls(matrix, Grid(vectors.shape[:3], np.array(fields["knots"], float)), vectors.reshape(-1, 3))


def _transform_grid(grid: Grid, matrix: Array) -> Grid:
    """Return a moving image's grid in the fixed image's space."""
    return Grid(grid.shape, np.linalg.solve(matrix, grid.affine))


def _interpolate_cubic(array: Array, indices: Array) -> Array:
    """Interpolate cubically, since preprocessing resamples the image again and blur hides small lesions.

    NaN and zeros keep their extent. Zeros are a scanner's mask, and blurred they would read as low ADC.
    """
    filled = np.nan_to_num(array)
    values = ndimage.map_coordinates(filled, indices, np.float32, order=3, mode="mirror")
    nearest = ndimage.map_coordinates(array, indices, np.float32, order=0, mode="nearest")
    return np.asarray(np.where(np.abs(nearest) > 0, values.clip(filled.min(), filled.max()), nearest))
