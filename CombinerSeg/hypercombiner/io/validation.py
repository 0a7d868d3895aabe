"""Size and geometry checks that apply to every image, whatever its file format."""

import math
from collections.abc import Sequence

import numpy as np

from hypercombiner.data.volume import Grid
from hypercombiner.errors import LimitExceededError
from hypercombiner.io.errors import GeometryError

MAX_VOXELS = 512 * 512 * 2048  # a thin-slice whole-body CT
SPACING_RANGE_MM = (0.01, 100)
MAX_SKEW = 2e-3  # The cosine between two axes. Directions rounded to three decimals stay below it.
BAD_COMPRESSION = "the file is truncated or damaged: its compressed data is incomplete or corrupt"
NO_ORIENTATION = "the header has no patient orientation, so left and right are unknown"


def check_size(size: Sequence[int]) -> None:
    """Require a single 3D volume of at most `MAX_VOXELS`. `size` lists the three spatial axes first."""
    text = " x ".join(map(str, size))
    if len(size) < 3 or min(size[:3]) < 2:
        raise GeometryError(f"the image is 2D ({text}); a 3D volume is required", problem="2d")
    if (count := math.prod(size[3:])) != 1:
        raise GeometryError(f"the image has {count} volumes ({text}); save one as a 3D image", problem="4d")
    if math.prod(size) > MAX_VOXELS:
        reason = f"the image is too large ({text}); the limit is {MAX_VOXELS:,} voxels"
        raise LimitExceededError(reason, limit=MAX_VOXELS)


def check_geometry(grid: Grid) -> None:
    """Require a finite affine, a plausible voxel spacing and orthogonal axes."""
    if not np.isfinite(grid.affine).all():
        raise GeometryError("the image position, spacing or orientation is not finite", problem="degenerate")
    if grid.spacing.min() < SPACING_RANGE_MM[0] or grid.spacing.max() > SPACING_RANGE_MM[1]:
        spacing = " x ".join(f"{step:g}" for step in grid.spacing[::-1])
        raise GeometryError(f"the voxel spacing of {spacing} mm is implausible", problem="degenerate")
    axes = grid.affine[:3, :3] / grid.spacing
    if (skew := np.abs(axes.T @ axes - np.eye(3)).max()) > MAX_SKEW:
        degrees = math.degrees(math.asin(min(skew, 1)))
        raise GeometryError(f"the image axes are {degrees:.1f} degrees from right angles", problem="skew")


def grids_overlap(first: Grid, second: Grid) -> bool:
    """Return whether two oriented grids intersect, by the separating axis theorem."""
    edges = np.concatenate([(grid.affine[:3, :3] / grid.spacing).T for grid in (first, second)])
    axes = np.cross(edges[:, None], edges).reshape(-1, 3)
    axes = axes[np.linalg.norm(axes, axis=1) > 1e-6]
    a, b = first.corners @ axes.T, second.corners @ axes.T
    return bool(((a.min(axis=0) < b.max(axis=0)) & (b.min(axis=0) < a.max(axis=0))).all())
