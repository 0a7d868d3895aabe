"""The region that is searched for lesions: the gland and a margin around it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from hypercombiner.data.modalities import ZONES
from hypercombiner.data.volume import Array, Volume

GLAND_SAMPLE_COUNT = 4000


@dataclass(frozen=True, eq=False)
class Region:
    """A list of voxels grouped by zone, so that applying a rule takes only a few passes over flat arrays.

    `zones` is cropped to the region. `voxels` are flat indices into it, and `spans` gives each zone's slice
    of `voxels`. A voxel in the margin belongs to the nearest zone.
    """

    zones: Volume
    voxels: Array
    spans: dict[int, slice]

    @classmethod
    def from_zones(cls, zones: Volume, margin_mm: float) -> "Region":
        zones = zones.crop(zones.get_bounding_box(margin_mm))
        return cls.from_memberships(zones, grow_zones(zones, margin_mm))

    @classmethod
    def from_mask(cls, zones: Volume, mask: Array) -> "Region":
        """Create the region of `mask`, which must contain the gland."""
        box = Volume(mask, zones.grid).get_bounding_box()
        return cls.from_memberships(zones.crop(box), grow_zones(zones.crop(box), np.inf) * mask[box])

    @classmethod
    def from_memberships(cls, zones: Volume, memberships: Array) -> "Region":
        """Create a region from an image of each voxel's zone, which is 0 outside the region."""
        groups = [np.flatnonzero(memberships == zone) for zone in ZONES]
        ends = np.cumsum([0, *map(len, groups)]).tolist()
        return cls(zones, np.concatenate(groups), dict(zip(ZONES, map(slice, ends, ends[1:]), strict=True)))

    @property
    def memberships(self) -> Array:
        """The zone whose rule applies at each voxel."""
        sizes = [span.stop - span.start for span in self.spans.values()]
        return np.repeat(np.array(list(self.spans), np.uint8), sizes)

    @cached_property
    def gland_sample(self) -> Array:
        """Up to `GLAND_SAMPLE_COUNT` LPS positions (n, 3), spread evenly over the gland."""
        gland = np.flatnonzero(self.zones.array > 0)
        indices = np.unravel_index(gland[:: len(gland) // GLAND_SAMPLE_COUNT + 1], self.zones.grid.shape)
        return self.zones.grid.to_positions(np.transpose(indices))

    def get_indices(self, subset: Array | slice = slice(None)) -> Array:
        """Return the (slice, row, column) indices (n, 3) of `subset` of the region's voxels."""
        return np.transpose(np.unravel_index(self.voxels[subset], self.zones.grid.shape))

    def find_voxel(self, position: ArrayLike) -> tuple[int, int] | None:
        """Return the zone and the index into `voxels` at an LPS position, or None outside the region."""
        grid = self.zones.grid
        if grid.contains(position):
            voxel = np.floor(grid.to_indices(position) + 0.5).astype(int)
            flat_index = np.ravel_multi_index(voxel, grid.shape)
            for zone, span in self.spans.items():
                index = span.start + int(np.searchsorted(self.voxels[span], flat_index))
                if index < span.stop and self.voxels[index] == flat_index:
                    return zone, index
        return None

    def paint(self, values: Array) -> Volume:
        """Convert one value per region voxel to an image that is 0 outside the region."""
        array = np.zeros(self.zones.grid.shape, values.dtype)
        array.ravel()[self.voxels] = values
        return Volume(array, self.zones.grid)

    def extract_values(self, image: Volume) -> Array:
        """Return one value per region voxel from an image on the same lattice. This inverts `paint`."""
        return np.asarray(image.embed(self.zones.grid).array.ravel()[self.voxels])


def grow_zones(zones: Volume, margin_mm: float) -> Array:
    """Give each voxel within `margin_mm` of the gland the label of the nearest zone."""
    # The spacing is rounded so that the last digits in a file's header cannot decide a tie.
    spacing = zones.grid.spacing.round(3)
    distance, nearest = ndimage.distance_transform_edt(zones.array == 0, spacing, return_indices=True)
    return np.asarray(zones.array[tuple(nearest)] * (distance <= margin_mm + 1e-3))
