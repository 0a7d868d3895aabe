"""Simulated changes of scanner and protocol. Each maps a case's images, by name, to new ones."""

import numpy as np
from scipy import ndimage, stats

from hypercombiner.data.volume import Grid, Volume


def scale_adc(factor):
    return lambda images: (
        images | {"adc": Volume(images["adc"].array * np.float32(factor), images["adc"].grid)}
    )


def double_noise(images):
    """Add three times the noise variance, as estimated from the in-plane Laplacian of the nonzero voxels."""
    noisy, rng = {}, np.random.default_rng(0)
    for name, image in images.items():
        values, has_signal = image.array.astype(np.float32), image.array > 0
        residual = ndimage.convolve(values, np.outer([1, -2, 1], [1, -2, 1])[None] / 6)
        sigma = stats.median_abs_deviation(residual[has_signal], scale="normal")
        noise = rng.normal(0, np.sqrt(3) * sigma, values.shape) * has_signal
        noisy[name] = Volume(np.abs(values + noise).astype(np.float32), image.grid)
    return noisy


def add_bias_field(images):
    """Double the T2W signal over every 50 mm towards the back, as a surface coil does."""
    t2w = images["t2w"].to_canonical()
    distances_mm = (np.arange(t2w.grid.shape[1]) - t2w.grid.shape[1] / 2) * t2w.grid.spacing[1]
    return images | {
        "t2w": Volume((t2w.array * 2 ** (distances_mm[:, None] / 50)).astype(np.float32), t2w.grid)
    }


def shift_adc(images):
    """Move the ADC map 3 mm posteriorly."""
    adc, affine = images["adc"], images["adc"].grid.affine.copy()
    affine[1, 3] += 3
    return images | {"adc": Volume(adc.array, Grid(adc.grid.shape, affine))}


def resample_slices(spacing_mm):
    def resample_image(image):
        image = image.to_canonical()
        return image.resample(image.grid.with_spacing((spacing_mm, *image.grid.spacing[1:])))

    return lambda images: {name: resample_image(image) for name, image in images.items()}


PERTURBATIONS = {
    "ADC x 0.85": scale_adc(0.85),
    "ADC x 1.15": scale_adc(1.15),
    "3 mm shift": shift_adc,
    "Doubled noise": double_noise,
    "Bias field": add_bias_field,
    "1 mm slices": resample_slices(1),
    "4 mm slices": resample_slices(4),
}
