"""Reorder, move and create volumes, independently of the engine's own geometry code."""

import itertools

import numpy as np
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Grid, Volume

LAYOUTS = list(
    itertools.product(itertools.permutations(range(3)), itertools.product([False, True], repeat=3))
)


def reorder_axes(volume, order, flips):
    """Return the same image in patient space, with its voxels stored in another order."""
    array, affine = volume.array.transpose(order), volume.grid.affine[:, [*order, 3]].copy()
    for axis in np.flatnonzero(flips):
        array = np.flip(array, axis)
        affine[:, 3] += affine[:, axis] * (array.shape[axis] - 1)
        affine[:, axis] *= -1
    return Volume(np.ascontiguousarray(array), Grid(array.shape, affine))


def move_volume(volume, degrees=(0, 0, 0), shift=(0, 0, 0)):
    """Rotate `volume` about the origin by a rotation vector, and then translate it by `shift` in LPS mm."""
    motion = np.eye(4)
    motion[:3, :3], motion[:3, 3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), shift
    return Volume(volume.array, Grid(volume.grid.shape, motion @ volume.grid.affine))


def make_axial_volume(array, spacing=(3, 1, 1)):
    affine = np.eye(4)
    affine[:3, :3] = np.diag(spacing)[::-1]
    return Volume(array, Grid(array.shape, affine))
