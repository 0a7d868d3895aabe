"""The gland on a radiomics model's grid, and interpolation from that grid back to the scan's."""

from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
from scipy import ndimage

from hypercombiner.data.modalities import TRANSITION
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import LimitExceededError
from hypercombiner.radiomics.errors import MaskError

MAX_VOXELS = 20_000_000
_PADDING_MM = 4
# Voxels often lie exactly on the outline, where rounding errors in a header must not decide the result.
_MAJORITY = 0.501
# Where the gland has less weight than this in a local mean, the result tends to the mean of the whole gland.
_PRIOR_WEIGHT = 1e-4

type Stride = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Gland:
    """The gland's masks on `grid`, which depends on the zones alone, not on field of view or voxel order."""

    zones: Volume
    """On the scan's voxels, cropped to the padded bounding box of the gland."""
    grid: Grid
    mask: Array
    transition: Array
    _weights: dict[float, Array] = field(default_factory=dict)

    @classmethod
    def from_zones(cls, zones: Volume, spacing: tuple[float, float, float]) -> Self:
        if not zones.array.any():
            raise MaskError("the zones are empty: every voxel is 0", problem="empty")
        cropped = zones.crop(zones.get_bounding_box()).to_canonical()
        zones = cropped.embed(cropped.grid.with_padding(_PADDING_MM))
        grid = zones.grid.with_spacing(spacing)
        if np.prod(grid.shape) > MAX_VOXELS:
            reason = f"the zones span over {MAX_VOXELS:,} voxels, far more than a gland; remove stray labels"
            raise LimitExceededError(reason, limit=MAX_VOXELS)
        gland_fraction = Volume(zones.array > 0, zones.grid).resample(grid).array
        transition_fraction = Volume(zones.array == TRANSITION, zones.grid).resample(grid).array
        mask = gland_fraction > _MAJORITY
        return cls(zones, grid, mask, mask & (transition_fraction > _MAJORITY * gland_fraction))

    def smooth_image(self, image: Array, sigma_mm: float, within: Array | None = None) -> Array:
        """Return, on the whole grid, the Gaussian mean of the voxels in the gland or in the mask `within`."""
        mask, weights = (self.mask, self._weights) if within is None else (within, {})
        sigma = sigma_mm / self.grid.spacing.round(3)
        blur = partial(ndimage.gaussian_filter, sigma=sigma, output=np.float32, mode="constant")
        if sigma_mm not in weights:
            weights[sigma_mm] = blur(mask) + _PRIOR_WEIGHT
        mean = float(image[mask].mean(dtype=float))
        return np.asarray(mean + blur(np.where(mask, image - mean, 0)) / weights[sigma_mm])

    def get_lattice(self, stride: Stride) -> Array:
        """Return a mask of every `stride`-th gland voxel. Features of overlapping windows vary slowly."""
        lattice, subsample = np.zeros_like(self.mask), np.s_[:: stride[0], :: stride[1], :: stride[2]]
        lattice[subsample] = self.mask[subsample]
        if not lattice.any():
            raise MaskError("the zones are too small to be a gland", problem="too_small")
        return lattice

    def interpolate_lattice(self, values: Array, stride: Stride) -> Volume:
        """Interpolate lattice `values` to the grid of `zones`, extending the nearest value to the outline."""
        lattice = np.pad(self.mask[:: stride[0], :: stride[1], :: stride[2]], 1)
        coarse = np.zeros(lattice.shape, np.float32)
        coarse[lattice] = values
        steps = np.multiply(stride, self.grid.spacing.round(3))
        nearest = ndimage.distance_transform_edt(~lattice, steps, return_distances=False, return_indices=True)
        to_grid = np.diag([*stride, 1.0])
        to_grid[:3, 3] = np.negative(stride)
        filled = Volume(coarse[tuple(nearest)], Grid(lattice.shape, self.grid.affine @ to_grid))
        array = np.where(self.zones.array > 0, filled.resample(self.zones.grid).array, 0)
        return Volume(array, self.zones.grid)
