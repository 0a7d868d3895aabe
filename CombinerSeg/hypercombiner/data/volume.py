"""Images in patient space: LPS millimetres, arrays indexed [slice, row, column]."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # Submodules load on first use.
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import SimpleITK as sitk

type Array = NDArray[Any]
type Box = tuple[slice, ...]

PARALLEL_TOLERANCE = 1e-5  # The largest drift, in voxels across a whole grid, between parallel axes.


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of an image. `affine @ (slice, row, column, 1)` is a voxel's centre in LPS mm."""

    shape: tuple[int, ...]
    affine: Array

    @property
    def spacing(self) -> Array:
        """The distance between voxels along each array axis, in mm."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def voxel_ml(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def centre(self) -> Array:
        return self.to_positions((np.array(self.shape) - 1) / 2)

    @property
    def corners(self) -> Array:
        """The LPS positions (8, 3) of the outer corners."""
        return self.to_positions(list(itertools.product(*[(-0.5, size - 0.5) for size in self.shape])))

    def to_positions(self, indices: ArrayLike) -> Array:
        """Convert continuous indices (..., 3) to LPS positions in mm."""
        return np.asarray(np.asarray(indices) @ self.affine[:3, :3].T + self.affine[:3, 3])

    def to_indices(self, positions: ArrayLike) -> Array:
        """Convert LPS positions (..., 3) in mm to continuous indices."""
        return np.asarray((np.asarray(positions) - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T)

    def get_axis_indices(self, other: Grid) -> list[Array]:
        """Return, for each axis of the parallel grid `other`, its voxels' continuous indices in this grid."""
        steps = np.linalg.solve(self.affine, other.affine)
        return [steps[axis, 3] + steps[axis, axis] * np.arange(size) for axis, size in enumerate(other.shape)]

    def contains(self, positions: ArrayLike) -> Array:
        indices = self.to_indices(positions)
        return np.asarray(((indices >= -0.5) & (indices < np.array(self.shape) - 0.5)).all(axis=-1))

    def get_box_around(self, positions: ArrayLike, margin_mm: float = 0) -> Box:
        """Return the box that contains `positions` and a margin, clipped to this grid."""
        indices, margin = self.to_indices(positions).reshape(-1, 3), margin_mm / self.spacing
        start = np.clip(np.floor(indices.min(axis=0) - margin + 0.51), 0, self.shape)
        stop = np.clip(np.floor(indices.max(axis=0) + margin + 1.49), start, self.shape)
        return tuple(slice(int(a), int(b)) for a, b in zip(start, stop, strict=True))

    def get_window(self, centre: ArrayLike, size_mm: ArrayLike) -> Box:
        """Return the box of `size_mm` per axis around the position `centre`, clipped to this grid."""
        index, half = self.to_indices(centre), np.asarray(size_mm) / 2 / self.spacing
        return self.get_box_around(self.to_positions([index - half, index + half]))

    def crop(self, box: Box) -> Grid:
        affine = self.affine.copy()
        affine[:3, 3] = self.to_positions([axis.start for axis in box])
        return Grid(tuple(axis.stop - axis.start for axis in box), affine)

    def with_padding(self, margin_mm: float) -> Grid:
        """Return this grid extended by `margin_mm` on every side."""
        margins = np.ceil(margin_mm / self.spacing - 0.01).astype(int).tolist()
        return self.crop(tuple(slice(-m, size + m) for m, size in zip(margins, self.shape, strict=True)))

    def with_spacing(self, spacing: ArrayLike) -> Grid:
        """Return a grid with the same centre, axes and approximate extent, at `spacing` in mm."""
        scale = np.asarray(spacing) / self.spacing
        shape = np.maximum(np.ceil(np.array(self.shape) / scale - 0.01), 1)
        affine = self.affine.copy()
        affine[:3, :3] *= scale
        affine[:3, 3] = self.centre - affine[:3, :3] @ ((shape - 1) / 2)
        return Grid(tuple(int(size) for size in shape), affine)

    def to_canonical(self) -> Grid:
        """Reorder and flip the axes so that they point most nearly superior, posterior and left."""
        cosines = (self.affine[:3, :3] / self.spacing)[::-1]
        order = max(itertools.permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).sum())
        reorder = np.zeros((4, 4))
        reorder[3, 3] = 1
        for new, old in enumerate(order):
            is_reversed = cosines[new, old] < 0
            reorder[old, new] = -1 if is_reversed else 1
            reorder[old, 3] = self.shape[old] - 1 if is_reversed else 0
        return Grid(tuple(self.shape[old] for old in order), self.affine @ reorder)


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D image on its grid."""

    array: Array
    grid: Grid

    @classmethod
    def from_sitk(cls, image: sitk.Image) -> Volume:
        import SimpleITK as sitk

        affine = np.eye(4)
        affine[:3, :3] = (np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing())[:, ::-1]
        affine[:3, 3] = image.GetOrigin()
        array = sitk.GetArrayFromImage(image)
        return cls(array, Grid(array.shape, affine))

    def to_sitk(self) -> sitk.Image:
        import SimpleITK as sitk

        image = sitk.GetImageFromArray(self.array.view(np.uint8) if self.array.dtype == bool else self.array)
        origin, spacing, direction = _get_sitk_geometry(self.grid)
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction)
        return image

    def crop(self, box: Box) -> Volume:
        return Volume(self.array[box], self.grid.crop(box))

    def get_bounding_box(self, margin_mm: float = 0) -> Box:
        """Return the box around the nonzero voxels and a margin. The image must not be all zeros."""
        ends = [np.flatnonzero(self.array.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))]
        return self.grid.get_box_around(self.grid.to_positions(np.transpose(ends)), margin_mm)

    def to_canonical(self) -> Volume:
        """Return the same voxels on the canonical grid, which is independent of the file's axis order."""
        return self.embed(self.grid.to_canonical())

    def embed(self, grid: Grid) -> Volume:
        """Copy onto a grid on the same voxel lattice, of any axis order and extent, and pad with zeros."""
        steps = np.rint(np.linalg.solve(grid.affine, self.grid.affine)).astype(int)
        order = np.abs(steps[:3, :3]).argmax(axis=1)
        signs = steps[range(3), order]
        values = np.flip(self.array.transpose(order), tuple(np.flatnonzero(signs < 0)))
        start = steps[:3, 3] - (signs < 0) * (np.array(values.shape) - 1)
        array = np.zeros(grid.shape, self.array.dtype)
        low, high = np.clip([start, start + values.shape], 0, grid.shape)
        array[tuple(map(slice, low, high))] = values[tuple(map(slice, low - start, high - start))]
        return Volume(array, grid)

    def resample(self, grid: Grid, *, outside: float = 0) -> Volume:
        """Interpolate linearly onto `grid` in float32, with anti-aliasing where `grid` is coarser.

        NaN voxels are ignored, but the result is NaN where they have at least half of the weight.
        """
        source = self.crop(self.grid.get_box_around(grid.corners, margin_mm=2 * self.grid.spacing.max()))
        if not source.array.size:
            return Volume(np.full(grid.shape, outside, np.float32), grid)
        if source.array.dtype.kind == "f" and (undefined := np.isnan(source.array)).any():
            values = Volume(np.where(undefined, 0, source.array), source.grid).resample(grid, outside=outside)
            weights = Volume(~undefined, source.grid).resample(grid, outside=1).array
            return Volume(values.array / np.where(weights > 0.5, weights, np.float32(np.nan)), grid)
        # A row's norm is the length of a target voxel along that source axis, in source voxels.
        steps = np.linalg.solve(self.grid.affine, grid.affine)[:3, :3]
        sigma = 0.35 * np.sqrt(np.maximum((steps**2).sum(axis=1) - 1, 0))
        sigma *= sigma > 0.25
        if (np.abs(steps - np.diag(steps.diagonal())) @ grid.shape).max() < PARALLEL_TOLERANCE:
            return Volume(_resample_axes(source, grid, sigma, outside), grid)
        smoothed = scipy.ndimage.gaussian_filter(source.array, sigma, output=np.float32, truncate=3)
        return Volume(smoothed, source.grid)._resample_with_sitk(grid, outside, linear=True)

    def sample_nearest(self, positions: Array) -> Array:
        """Return the nearest voxel's value at each LPS position (n, 3), or NaN outside the image."""
        values, inside = np.full(len(positions), np.nan), self.grid.contains(positions)
        if inside.any():
            box = self.grid.get_box_around(positions[inside], self.grid.spacing.max())
            source = self.crop(box).to_canonical()  # The file's axis order must not decide a tie.
            indices = np.floor(source.grid.to_indices(positions[inside]) + 0.5).astype(int)
            values[inside] = source.array[tuple(indices.clip(0, np.subtract(source.grid.shape, 1)).T)]
        return values

    def resample_labels(self, grid: Grid) -> Volume:
        """Resample onto `grid` by nearest-neighbour interpolation, with 0 outside the image."""
        labels = self._resample_with_sitk(grid, 0, linear=False)
        return Volume(labels.array.astype(self.array.dtype, copy=False), grid)

    def _resample_with_sitk(self, grid: Grid, outside: float, *, linear: bool) -> Volume:
        import SimpleITK as sitk

        interpolator = sitk.sitkLinear if linear else sitk.sitkNearestNeighbor
        size, geometry = [int(size) for size in grid.shape[::-1]], _get_sitk_geometry(grid)
        image = sitk.Resample(self.to_sitk(), size, sitk.Transform(), interpolator, *geometry, outside)
        return Volume(sitk.GetArrayFromImage(image), grid)


def compute_linear_weights(indices: Array, size: int) -> Array:
    """Return the (len(indices), size) matrix that interpolates a line of voxels, clamped at its ends."""
    return np.asarray(1 - np.abs(indices.clip(0, size - 1)[:, None] - np.arange(size))).clip(0)


def _resample_axes(source: Volume, grid: Grid, sigma: Array, outside: float) -> Array:
    """Smooth by `sigma` voxels and interpolate onto a parallel grid, with one sparse product per axis.

    Only the values that the result needs are computed, so a fine image costs little more than one pass.
    """
    array, sizes, indices = source.array, source.array.shape, source.grid.get_axis_indices(grid)
    # The column axis needs a transpose, so it is processed when the array is smallest.
    for axis in (0, 1, 2) if math.prod(grid.shape) < array.size else (2, 1, 0):
        weights = compute_linear_weights(indices[axis], sizes[axis])
        if sigma[axis]:
            weights = scipy.ndimage.gaussian_filter1d(weights, sigma[axis], truncate=3)
        lines = np.ascontiguousarray(np.moveaxis(array, axis, 0), np.float32)
        interpolated = scipy.sparse.csr_array(weights.astype(np.float32)) @ lines.reshape(len(lines), -1)
        array = np.moveaxis(interpolated.reshape(-1, *lines.shape[1:]), 0, axis)
    array = np.ascontiguousarray(array)
    for axis, (size, axis_indices) in enumerate(zip(sizes, indices, strict=True)):
        np.moveaxis(array, axis, 0)[(axis_indices < -0.5) | (axis_indices >= size - 0.5)] = outside
    return array


def _get_sitk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    direction = (grid.affine[:3, :3] / grid.spacing)[:, ::-1]
    return grid.affine[:3, 3].tolist(), grid.spacing[::-1].tolist(), direction.ravel().tolist()
