"""Misalign images by known amounts. A displacement maps each position to its tissue's original one."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Grid, Volume


def sample_gland_positions(zones):
    return zones.grid.to_positions(np.argwhere(zones.array)[::50])


def make_rigid_displacement(rng, centre, distance_mm=10, degrees=5):
    """Return a displacement of exactly this size, in a random direction and about a random axis."""
    direction, axis = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(axis * np.radians(degrees)).as_matrix()
    return lambda positions: (positions - centre) @ rotation.T + centre + distance_mm * direction


def make_affine_displacement(rng, centre):
    matrix = np.eye(3) + rng.uniform(-0.08, 0.08, (3, 3))
    return lambda positions: (positions - centre) @ matrix.T + centre + (2, -3, 1)


def make_local_displacement(rng, centre, amplitude_mm=5):
    """Return a mostly anteroposterior Gaussian bump, like the distortion of diffusion by rectal gas."""
    peak, direction = centre + rng.uniform(-1, 1, 3) * (15, 15, 8), rng.normal(size=3) * (0.5, 1, 0.3)
    direction *= amplitude_mm / np.linalg.norm(direction)
    return lambda positions: (
        positions + direction * np.exp(-((positions - peak) ** 2).sum(-1, keepdims=True) / 648)
    )


def displace_volume(volume, to_source, outside=0):
    """Simulate patient motion: the grid stays, and tissue that leaves the field of view is lost."""
    sources = to_source(volume.grid.to_positions(np.moveaxis(np.indices(volume.grid.shape), 0, -1)))
    indices = np.moveaxis(volume.grid.to_indices(sources), -1, 0)
    values = ndimage.map_coordinates(volume.array, indices, np.float32, order=1, mode="nearest")
    return Volume(np.where(volume.grid.contains(sources), values, np.float32(outside)), volume.grid)


def change_reference_frame(volume, degrees=4, translation_mm=(30, -45, 620)):
    """Return the same voxels in another frame of reference, and the matrix that maps positions to it."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    matrix[:3, 3] = translation_mm
    return Volume(volume.array, Grid(volume.grid.shape, matrix @ volume.grid.affine)), matrix


def simulate_ct(t2w, zones, seed=0, length_mm=480, pelvis=True):
    """Return a trunk of random fat and muscle, with fat wherever the T2W is bright outside the gland.

    The two images share their anatomy by construction, so this is easier than a real pair.
    """
    rng, centre = np.random.default_rng(seed), sample_gland_positions(zones).mean(axis=0)
    shape, affine = (length_mm // 3, 100, 130), np.eye(4)[:, [2, 1, 0, 3]] * (3, 3, 3, 1)
    affine[:3, 3] = centre - (195, 150, 100)
    grid = Grid(shape, affine)
    fat = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), (6, 3, 3)) > 0
    if pelvis:
        signal = t2w.resample(grid, outside=np.nan).array
        bright = (signal > np.nanmedian(signal)) & (zones.resample_labels(grid).array == 0)
        fat = np.where(np.isnan(signal), fat, bright)
    _, y, x = np.ogrid[: shape[0], -150:150:3, -195:195:3]
    body, spine = (x / 185) ** 2 + (y / 135) ** 2 < 1, x**2 + (y - 110) ** 2 < 15**2
    hounsfield = ndimage.gaussian_filter(np.select([~body, spine, fat], [-1000.0, 500, -100], 45), 0.5)
    return Volume(np.rint(hounsfield + rng.normal(0, 20, shape)).astype(np.int16), grid)
