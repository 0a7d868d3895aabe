"""Local binary patterns (LBP): which samples on a circle or a sphere are at least as bright as its centre."""

import itertools
import math
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, special
from scipy.spatial import ConvexHull
from skimage.feature import local_binary_pattern
from threadpoolctl import threadpool_limits

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.settings import Extraction

_BATCH_VALUES = 2**17  # Small enough to fit in the CPU cache.
_RELATIVE_TOLERANCE = 1e-12  # Samples count as equal within this fraction of the largest one's magnitude.


def compute_lbp_2d(image: Array, settings: Extraction) -> Array:
    """Return the pattern code of each voxel within its slice."""
    parameters = settings.lbp2d_samples, settings.lbp2d_radius, settings.lbp2d_method
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Applying `local_binary_pattern` to floating-point")
        codes = [local_binary_pattern(plane, *parameters) for plane in image.swapaxes(0, settings.slice_axis)]
    return np.stack(codes, dtype=np.float32).swapaxes(0, settings.slice_axis)


def compute_lbp_3d(image: Array, mask: Array, outputs: Sequence[int], settings: Extraction) -> Array:
    """Return the `outputs` of the 3D filter at the voxels of `mask`, with shape (output, voxel).

    Output n is the norm of the pattern's spherical harmonics of degree n. Output `settings.lbp3d_levels` is
    the excess kurtosis of the samples. A cubic spline at a fixed offset is a fixed linear combination of
    nearby coefficients, and each degree's component is linear in the pattern, so each is one matrix product.
    """
    directions = _build_icosphere(settings.lbp3d_subdivisions)
    offsets = directions * settings.lbp3d_radius
    radius = math.ceil(settings.lbp3d_radius) + 1
    weights = _compute_spline_weights(offsets, radius)
    coefficients = np.pad(ndimage.spline_filter(image, mode="mirror"), radius, mode="reflect")
    neighbourhoods = sliding_window_view(coefficients, (2 * radius + 1,) * 3)
    projections = {n: _build_projection(directions, n) for n in outputs if n < settings.lbp3d_levels}
    # Per axis, with shape (index, sample): whether the sample lies in the image. Samples outside it are 0.
    indices = [np.arange(size)[:, None] + offset for size, offset in zip(image.shape, offsets.T, strict=True)]
    inside = [(index >= 0) & (index <= len(index) - 1) for index in indices]

    voxels = np.flatnonzero(mask)
    result = np.empty((len(outputs), len(voxels)))
    batch_size = _BATCH_VALUES // max(weights.shape)
    with threadpool_limits(1, "blas"):  # Multithreading slows down products this small.
        for start in range(0, len(voxels), batch_size):
            z, y, x = np.unravel_index(voxels[start : start + batch_size], image.shape)
            samples = neighbourhoods[z, y, x].reshape(len(z), -1) @ weights
            samples = _round_to_dtype(samples * (inside[0][z] & inside[1][y] & inside[2][x]), image.dtype)
            tolerance = _RELATIVE_TOLERANCE * np.abs(samples).max(axis=1)
            pattern = (samples >= (image[z, y, x] - tolerance)[:, None]).astype(float)
            for row, output in zip(result[:, start : start + batch_size], outputs, strict=True):
                if output in projections:
                    component = pattern @ projections[output]
                    row[:] = np.sqrt(np.einsum("ij,ij->i", component, component))
                else:
                    row[:] = _compute_excess_kurtosis(samples, tolerance)
    return result


def _build_icosphere(subdivisions: int) -> Array:
    """Return unit vectors, (n, 3): an icosahedron's vertices, plus the edge midpoints of each subdivision."""
    golden = (1 + math.sqrt(5)) / 2
    corners = [(a, b * golden, 0) for a, b in itertools.product((-1, 1), repeat=2)]
    points = np.concatenate([np.roll(corners, shift, axis=1) for shift in range(3)]) / math.hypot(1, golden)
    for _ in range(subdivisions):
        triangles = np.sort(ConvexHull(points).simplices)
        edges = np.unique(triangles[:, [[0, 1], [0, 2], [1, 2]]].reshape(-1, 2), axis=0)
        midpoints = points[edges].sum(axis=1)
        points = np.concatenate([points, midpoints / np.linalg.norm(midpoints, axis=1, keepdims=True)])
    return np.asarray(points)


def _compute_spline_weights(offsets: Array, radius: int) -> Array:
    """Return the cubic B-spline weights of a neighbourhood's coefficients, with shape (neighbour, offset)."""
    distance = np.abs(offsets.T[:, None] - np.arange(-radius, radius + 1)[:, None])
    z, y, x = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
    return np.asarray(np.einsum("zs,ys,xs->zyxs", z, y, x).reshape(-1, len(offsets)))


def _build_projection(directions: Array, degree: int) -> Array:
    """Return the matrix that projects a pattern onto the harmonics of `degree`, by the addition theorem.

    To reproduce PyRadiomics, this swaps the polar angle and the azimuth, and omits the complex conjugate.
    """
    polar, azimuth = np.abs(np.arctan2(directions[:, 1], directions[:, 0])), np.arccos(directions[:, 2])
    azimuthal = np.cos(azimuth[:, None] + azimuth)
    cosines = np.outer(np.cos(polar), np.cos(polar)) + np.outer(np.sin(polar), np.sin(polar)) * azimuthal
    return np.asarray((2 * degree + 1) / (4 * np.pi) * special.eval_legendre(degree, cosines))


def _round_to_dtype(samples: Array, dtype: np.dtype[np.generic]) -> Array:
    """Round `samples` to values that `dtype` can represent, as PyRadiomics does, but keep them as float64."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        return np.asarray(np.rint(samples).clip(limits.min, limits.max))
    return samples.astype(dtype, copy=False).astype(float, copy=False)


def _compute_excess_kurtosis(samples: Array, tolerance: Array) -> Array:
    """Return the excess kurtosis of each row, or 0 where its standard deviation is within `tolerance`."""
    squares = np.square(samples - samples.mean(axis=1, keepdims=True))
    variance, fourth = squares.mean(axis=1), np.square(squares).mean(axis=1)
    varies = variance > tolerance**2
    return np.asarray(np.divide(fourth, variance**2, out=np.full(len(samples), 3.0), where=varies) - 3)
