"""Spatial and intensity augmentation of (slice, row, column) patches.

These are plain NumPy and SciPy calls: on patches this small, MONAI's transforms take twice as long.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Array, Grid

BLACK_LEVEL = -2.0  # The standardised value of a voxel without signal.


def sample_pose(rng: Generator, *, planar: bool = False) -> Array:
    """Return a random 3 x 3 transform of (slice, row, column) mm: scaling, rotation and a left-right flip.

    Half of the poses keep the slice planes, as inference does for most scans. With `planar`, all do.
    """
    scale = rng.uniform(0.78, 1.25) * rng.uniform(0.9, 1.1, 3)
    rotation_degrees = rng.normal(0, [8, 3, 6])
    if rng.random() < 0.5 or planar:
        scale[0], rotation_degrees[1:] = 1, 0
    scale[2] *= rng.choice([-1, 1])
    return np.asarray(Rotation.from_rotvec(rotation_degrees, degrees=True).as_matrix() * scale)


def make_patch_grid(
    scan: Grid, centre: Array, pose: Array, shape: Sequence[int], mm: Sequence[float]
) -> Grid:
    """Return a grid with voxel spacing `mm`, transformed by `pose` about the LPS position `centre`.

    Its middle slice is snapped to a slice of the canonical grid `scan`.
    """
    index = scan.to_indices(centre)
    index[0] = np.rint(index[0])
    affine = np.eye(4)
    affine[:3, :3] = (scan.affine[:3, :3] / scan.spacing) @ pose * mm
    affine[:3, 3] = scan.to_positions(index) - affine[:3, :3] @ (np.array(shape) // 2)
    return Grid(tuple(shape), affine)


def augment_intensity(image: Array, rng: Generator, strength: float = 1) -> Array:
    """Vary the gamma, sharpness, noise, bias field, contrast and brightness of a standardised image."""
    if rng.random() < 0.5 and image.std() > 0:
        powered = (image - image.min()) ** rng.uniform(1 - 0.35 * strength, 1 + 0.5 * strength)
        image = (powered - powered.mean()) * (image.std() / powered.std()) + image.mean()
    if rng.random() < 0.2:
        image = ndimage.gaussian_filter(image, (0, *rng.uniform(0.3, 0.9, 2)))
    if rng.random() < 0.4:
        image = image + rng.standard_normal(image.shape, np.float32) * rng.uniform(0, 0.3 * strength)
    # Coil sensitivity is modelled as a log-linear bias field, and each slice has its own gain.
    coordinates = np.ix_(*(np.linspace(-1, 1, size) for size in image.shape))
    bias_field = sum(axis * rng.normal(0, 0.1) for axis in coordinates)
    slice_gains = rng.normal(0, 0.05 * rng.random(), (len(image), 1, 1))
    image = (image - BLACK_LEVEL) * np.exp(strength * (bias_field + slice_gains)) + BLACK_LEVEL
    contrast, brightness = np.exp(strength * rng.normal(0, 0.18)), strength * rng.normal(0, 0.2)
    return np.asarray(image * contrast + brightness, np.float32)


def augment_diffusion(images: Mapping[str, Array], adc_reference: float, rng: Generator) -> dict[str, Array]:
    """Vary the b-value, gain and noise of DWI and ADC, which are scaled so that healthy gland is about 1."""
    augmented = dict(images)
    if "dwi" in images:
        dwi = images["dwi"] * rng.lognormal(0, 0.08)
        if "adc" in images:
            b_offset = rng.uniform(-400, 500)
            dwi = dwi * np.exp(-b_offset * 1e-6 * adc_reference * (np.maximum(images["adc"], 0.4) - 1))
        noise_floor = rng.uniform(0, 0.45) * (rng.random() < 0.3)
        dwi = dwi + _sample_noise(dwi, rng) * rng.uniform(0, 0.12)
        dwi = np.hypot(dwi, noise_floor * (1 + 0.4 * _sample_noise(dwi, rng)))
        augmented["dwi"] = dwi / np.hypot(1, noise_floor)
    if "adc" in images:
        adc = images["adc"] * rng.lognormal(0, 0.08)
        adc = adc + _sample_noise(adc, rng) * rng.uniform(0, 0.08) * np.clip(adc / 0.3, 0, 1)
        if rng.random() < 0.25:  # Not every scanner zeroes the voxels that have no signal.
            adc = adc + np.clip(1 - adc / 0.3, 0, 1) * np.abs(0.4 + 0.4 * _sample_noise(adc, rng))
        augmented["adc"] = adc
    return {name: image.astype(np.float32) for name, image in augmented.items()}


def synthesise_dwi(images: Mapping[str, Array], gland: Array, adc_reference: float, rng: Generator) -> Array:
    """Return a mono-exponential high-b image, scaled to 1 at the median of the `gland` mask.

    The signal at b = 0 is approximated from the T2W, if there is one. Fat and bone have no ADC and no signal.
    """
    adc = np.maximum(images["adc"], 0)
    t2w = np.nan_to_num(images.get("t2w", np.ones_like(adc)), nan=1).clip(0.05)
    signal = ndimage.gaussian_filter(t2w, (0, 1, 1)) ** rng.uniform(0.3, 0.7) * adc ** rng.uniform(0, 0.3)
    signal *= np.exp(rng.uniform(0.05, 0.14) * _sample_noise(adc, rng))
    # Next to a voxel without signal, a low ADC is partial volume and not restricted diffusion.
    signal *= np.clip(ndimage.minimum_filter(adc, (1, 3, 3)) / rng.uniform(0.3, 0.45), 0.2, 1)
    # Outside the gland, muscle and fascia have a short T2, and so little signal at a diffusion echo time.
    outside = rng.uniform(0.35, 0.8)
    signal *= outside + (1 - outside) * ndimage.gaussian_filter(gland, (0.5, 1.5, 1.5))
    signal *= np.exp(-rng.uniform(1200, 1900) * 1e-6 * adc_reference * np.maximum(adc, 0.35))
    dwi = ndimage.gaussian_filter(np.nan_to_num(signal), (0, *[rng.uniform(0.4, 0.8)] * 2))
    dwi[np.isnan(adc)] = np.nan
    values = dwi[(gland > 0.5) & (dwi > 0)]
    return np.asarray(dwi / (np.median(values) if values.size > 100 else 0.13), np.float32)


def _sample_noise(image: Array, rng: Generator) -> Array:
    """Return unit-variance noise in the shape of `image`, correlated in-plane like diffusion noise."""
    noise = ndimage.gaussian_filter(rng.standard_normal(image.shape, np.float32), (0, 1, 1))
    return np.asarray(noise / noise.std())
