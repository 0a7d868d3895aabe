"""Simulated lesions and artefacts, inserted into real scans whose texture and noise are preserved."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Array

# The full width of a lesion's edge is 2.4 times this sigma. Diffusion pixels are about 2 mm wide.
EDGE_SIGMA_MM = {"t2w": (0.8, 0.7, 0.7), "dwi": (1.0, 1.1, 1.1), "adc": (1.0, 1.1, 1.1)}
T2W_RATIO_RANGE = (0.5, 0.85)
NODULE_RATIO_RANGES = {"t2w": (0.55, 0.95), "dwi": (1.2, 1.7), "adc": (0.72, 0.9)}


@dataclass(frozen=True)
class LesionParameters:
    ratios: dict[str, float]
    """The intensity of the lesion's core relative to healthy gland, by modality."""
    diameter_mm: float
    elongation: float
    location: Literal["anywhere", "peripheral", "anterior", "deep"] = "anywhere"
    """`anterior` and `deep` are parts of the transition zone."""


@dataclass(frozen=True)
class LesionDistribution:
    """A normal distribution over the logarithms of ADC, relative DWI, diameter in mm and elongation."""

    mean: Array
    covariance: Array

    def sample_lesion(self, rng: Generator, adc_reference: float) -> LesionParameters:
        """Sample a visible lesion. Half have a log-uniform diameter, to cover the rare extreme sizes."""
        adc, dwi, diameter, elongation = np.exp(rng.multivariate_normal(self.mean, self.covariance))
        if rng.random() < 0.5:
            diameter = np.exp(rng.uniform(np.log(7), np.log(30)))
        adc_ratio, dwi_ratio = float(np.clip(adc, 400, 900)) / adc_reference, float(np.clip(dwi, 1.45, 3.5))
        ratios = {"t2w": rng.uniform(*T2W_RATIO_RANGE), "dwi": dwi_ratio, "adc": adc_ratio}
        return LesionParameters(ratios, float(np.clip(diameter, 6, 32)), float(np.clip(elongation, 1, 3)))


class SyntheticPatch:
    """Images on one grid, scaled so that healthy gland is about 1, and NaN outside the scan.

    `masks` is (zone, slice, row, column), with the peripheral zone first. `spacing` is in mm.
    """

    def __init__(self, images: Mapping[str, Array], masks: Array, spacing: tuple[float, ...]) -> None:
        self.images, self.masks, self.spacing = dict(images), masks, np.array(spacing)
        self.lesions = np.zeros(masks.shape[1:], bool)

    def add_lesion(self, lesion: LesionParameters, rng: Generator) -> None:
        self.lesions |= self._blend_lesion(lesion, rng)

    def add_mimic(self, lesion: LesionParameters, rng: Generator) -> None:
        """Add an unlabelled, faint lesion, so that the network learns contrast and not blending artefacts."""
        contrast = rng.uniform(0, 0.35)
        ratios = {name: 1 + contrast * (ratio - 1) for name, ratio in lesion.ratios.items()}
        self._blend_lesion(replace(lesion, ratios=ratios), rng)

    def add_nodule(self, rng: Generator) -> None:
        """Add benign hyperplasia: round, deep in the transition zone, and as restricted as a faint cancer."""
        ratios = {name: rng.uniform(*limits) for name, limits in NODULE_RATIO_RANGES.items()}
        self._blend_lesion(LesionParameters(ratios, rng.uniform(6, 18), rng.uniform(1, 1.2), "deep"), rng)

    def add_pile_up(self, rng: Generator) -> None:
        """Add the bright band that susceptibility from rectal gas causes along the posterior gland on DWI."""
        gland = self.masks.sum(axis=0)
        if "dwi" in self.images and gland.any():
            edge = np.maximum(-np.gradient(self._blur_image(gland, (0, 1.5, 3)), axis=1), 0) ** 2
            self.images["dwi"] = self.images["dwi"] * (1 + rng.uniform(0.2, 0.7) * edge / (edge.max() or 1))

    def _blend_lesion(self, lesion: LesionParameters, rng: Generator) -> Array:
        """Blend a lesion into each image that it has a ratio for, and return its mask."""
        shape = self._sample_shape(lesion, rng)
        # Tumours are heterogeneous, and have the most contrast in their core.
        density = shape * np.clip(1 + 0.12 * self._sample_noise(2.5, rng), 0.6, 1.2)
        for name, image in self.images.items():
            if name not in lesion.ratios:
                continue
            weight = self._blur_image(density, np.array(EDGE_SIGMA_MM[name]) * rng.uniform(0.7, 1.4))
            weight *= np.clip(1 / max(weight.max(), 1e-6), 1, 1.5) * ~self.lesions
            weight *= np.clip(image / 0.3, 0, 1)  # Voxels without signal stay without signal.
            texture = image - self._blur_image(np.nan_to_num(image, nan=1), (0, 2, 2))
            target = lesion.ratios[name] + rng.uniform(0.4, 1) * np.clip(texture, -0.2, 0.2)
            self.images[name] = np.maximum(image + np.minimum(weight, 1) * (target - image), 0)
        return np.asarray((shape > 0.5) & ~np.isnan(list(self.images.values())).any(axis=0))

    def _sample_shape(self, lesion: LesionParameters, rng: Generator) -> Array:
        """Return the soft mask of an irregular ellipsoid, mostly within one zone. It may leave the gland."""
        location = lesion.location
        zone = self.masks[int(rng.random() < (0.4 if location == "anywhere" else location != "peripheral"))]
        centres = np.argwhere(self._blur_image(zone, (0, 4, 4)) > 0.85 if location == "deep" else zone > 0.5)
        if location == "anterior":
            centres = centres[np.argsort(centres[:, 1], kind="stable")[: len(centres) // 6]]
        if not len(centres):
            return np.zeros(zone.shape, np.float32)
        offsets = np.indices(zone.shape).reshape(3, -1).T - rng.choice(centres) + rng.uniform(-0.5, 0.5, 3)
        stretch = np.sqrt(lesion.elongation)
        radii = lesion.diameter_mm / 2 * np.array([rng.uniform(0.7, 1.2), stretch, 1 / stretch])
        rotation = Rotation.from_rotvec([rng.uniform(0, np.pi), *rng.normal(0, 0.25, 2)]).as_matrix()
        radius = np.linalg.norm(offsets * self.spacing @ rotation / radii, axis=1).reshape(zone.shape)
        radius = radius * np.exp(0.13 * self._sample_noise(lesion.diameter_mm / 5, rng))
        bounds = zone if rng.random() < 0.55 else self.masks.sum(axis=0)
        allowed = self._blur_image(bounds, 1.5) > rng.uniform(0.04, 0.5)
        return np.asarray(np.clip(0.5 + (1 - radius) * lesion.diameter_mm / 3, 0, 1) * allowed, np.float32)

    def _blur_image(self, image: Array, sigma_mm: ArrayLike) -> Array:
        sigma = np.divide(sigma_mm, self.spacing)
        return np.asarray(ndimage.gaussian_filter(image, sigma, output=np.float32, truncate=3))

    def _sample_noise(self, sigma_mm: float, rng: Generator) -> Array:
        noise = self._blur_image(rng.standard_normal(self.lesions.shape, np.float32), sigma_mm)
        return np.asarray(noise / noise.std())
