"""The 14 default 3D shape features of PyRadiomics."""

import math

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from skimage.measure import marching_cubes

from hypercombiner.data.volume import Array, Volume
from hypercombiner.radiomics.errors import MaskError

_MAX_BRUTE_FORCE_POINTS = 200


def shape_features(mask: Volume) -> dict[str, float]:
    """Return the shape features of the nonzero voxels of `mask`, in mm, mm^2 and mm^3.

    A single voxel has no principal axes and counts as round: its Elongation and Flatness are 1.
    """
    if not mask.array.any():
        raise MaskError("the mask is empty", problem="empty")
    inside, spacing = mask.array[mask.get_bounding_box()] != 0, mask.grid.spacing
    # Meshing the background, with the axes reversed, triangulates each non-planar patch as PyRadiomics does.
    vertices, faces, _, _ = marching_cubes(~np.pad(inside, 1).T, 0.5, method="lorensen")
    vertices = vertices[:, ::-1] * spacing
    a, b, c = vertices[faces.T]
    normals = np.cross(b - a, c - a)
    area, volume = np.linalg.norm(normals, axis=1).sum() / 2, abs(np.vdot(a, normals)) / 6
    centres = np.argwhere(inside) * spacing
    variances = np.linalg.eigvalsh(np.cov(centres.T, bias=True))
    least, minor, major = 4 * np.sqrt(np.where(variances > 1e-12 * variances[-1], variances, 0))
    features = {
        "Elongation": minor / major if major else 1,
        "Flatness": least / major if major else 1,
        "LeastAxisLength": least,
        "MajorAxisLength": major,
        "Maximum2DDiameterColumn": _compute_planar_diameter(vertices, 1),
        "Maximum2DDiameterRow": _compute_planar_diameter(vertices, 2),
        "Maximum2DDiameterSlice": _compute_planar_diameter(vertices, 0),
        "Maximum3DDiameter": _compute_diameter(vertices),
        "MeshVolume": volume,
        "MinorAxisLength": minor,
        "Sphericity": (36 * math.pi * volume**2) ** (1 / 3) / area,
        "SurfaceArea": area,
        "SurfaceVolumeRatio": area / volume,
        "VoxelVolume": len(centres) * spacing.prod(),
    }
    return {name: float(value) for name, value in features.items()}


def _compute_planar_diameter(points: Array, axis: int) -> float:
    """Return the greatest distance between two points that have the same coordinate along `axis`."""
    points = points[points[:, axis].argsort()]
    planes = np.split(np.delete(points, axis, axis=1), np.flatnonzero(np.diff(points[:, axis])) + 1)
    return max(map(_compute_diameter, planes))


def _compute_diameter(points: Array) -> float:
    if len(points) > _MAX_BRUTE_FORCE_POINTS:  # The farthest pair is on the hull. QJ allows a flat hull.
        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return float(pdist(points).max(initial=0))
