"""Simulated rescans: the patches that a cropped and resampled copy of each study would give."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from hypercombiner.data.volume import Array
from hypercombiner.significance.card import PatchConfig
from hypercombiner.significance.contrast import get_patch_centre

MAX_BLUR_PIXELS = 0.55  # About the blur that two linear interpolations add.
MAX_COPY_PIXEL_MM = 1.2  # A copy with pixels this large blurs a finer image proportionally more.
CROP_PROBABILITY, CROP_RANGE_MM = 0.15, (14, 32)
MAX_SHIFT_PIXELS, ZOOM_RANGE = 1.5, (0.85, 1.15)


def simulate_rescan(patches: Tensor, config: PatchConfig, rng: Generator, *, augment: bool = False) -> Tensor:
    """Blur, shift and crop (finding, channel, row, column) patches. `augment` also flips and zooms them."""
    shape, indices = (len(patches), 1, 1), np.arange(config.size)
    pixel_mm = np.array(list(config.pixel_mm.values()))[:, None]
    sigma = rng.uniform(0.05, MAX_BLUR_PIXELS, shape) * np.maximum(MAX_COPY_PIXEL_MM / pixel_mm, 1)
    zoom, matrices = rng.uniform(*ZOOM_RANGE, shape), []
    for axis, centre in enumerate(get_patch_centre(config.size)):
        offsets = indices - centre + rng.uniform(-0.5, 0.5, shape)
        if augment:
            flip = rng.choice([1, -1 if axis else 1], shape)
            offsets = flip * zoom * offsets + rng.uniform(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS, shape)
        is_cropped = rng.random((2, *shape)) < CROP_PROBABILITY
        before, after = np.where(is_cropped, rng.uniform(*CROP_RANGE_MM, (2, *shape)), np.inf) / pixel_mm
        coordinates = (centre + offsets.clip(-before, after)).clip(0, indices[-1])
        matrices.append(torch.from_numpy(_build_resampling(coordinates, sigma[..., None])).to(patches))
    rows, columns = matrices
    return rows @ patches @ columns.mT


def _build_resampling(coordinates: Array, sigma: Array) -> Array:
    """Return the matrices that blur a line of pixels by `sigma` and interpolate it at `coordinates`."""
    indices = np.arange(coordinates.shape[-1])
    gaussian = np.exp(np.maximum(-(((indices[:, None] - indices) / sigma) ** 2) / 2, -30))
    linear = np.maximum(1 - np.abs(coordinates[..., None] - indices), 0)
    return np.asarray(linear @ (gaussian / gaussian.sum(-1, keepdims=True)))
