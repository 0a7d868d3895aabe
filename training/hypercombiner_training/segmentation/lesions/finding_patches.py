"""The PROSTATEx finding patches, and the appearance of significant cancer on DWI and ADC fitted to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
from scipy import ndimage
from sklearn.covariance import MinCovDet

from hypercombiner.data.volume import Array
from hypercombiner.errors import InputError
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.simulation import LesionDistribution

PIXEL_MM = 2.0
CENTRE_INDEX = (15, 16)
QUANTILES = np.linspace(0, 0.995, 200)  # The brightest voxels are artefacts.


@dataclass(frozen=True)
class FindingPatches:
    """One entry per finding. A patch is a single slice that holds each pixel's rank within its volume."""

    patients: Array
    positions: Array
    significant: Array
    adc: Array
    dwi: Array

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            with np.load(path, allow_pickle=False) as file:
                patches = dict(zip(file["channels"], file["x"].swapaxes(0, 1), strict=True))
                return cls(file["proxid"], file["pos"], file["clinsig"], patches["adc"], patches["bval"])
        except (OSError, ValueError, KeyError, BadZipFile) as error:
            raise InputError(f"{path} is not a file of finding patches: {error}") from error

    def get_benign_positions(self, patient: str) -> Array:
        return np.asarray(self.positions[(self.patients == patient) & ~self.significant])

    def estimate_intensities(self, studies: Sequence[Subject]) -> tuple[Array, Array]:
        """Convert every patch's ranks to ADC and DWI values, through the median quantiles of `studies`."""
        adc, dwi = (np.median(_compute_quantiles(studies, name), axis=0) for name in ("adc", "dwi"))
        return _map_ranks(self.adc, adc), _map_ranks(self.dwi, dwi)

    def fit_distribution(
        self, studies: Sequence[Subject], is_training: Callable[[str], bool]
    ) -> LesionDistribution:
        """Fit a robust log-normal distribution to the significant findings of the training patients.

        Ranks are converted to intensities through the quantiles of `studies`, which must be training cases.
        """
        adc = _map_ranks(self.adc, np.median(_compute_quantiles(studies, "adc"), axis=0))
        # Artefacts only add bright voxels, so the lowest DWI quantiles are the most reliable.
        dwi = _map_ranks(self.dwi, _compute_quantiles(studies, "dwi").min(axis=0))
        indices = [index for index in np.flatnonzero(self.significant) if is_training(self.patients[index])]
        measurements = np.log([row for row in map(_measure_finding, adc[indices], dwi[indices]) if row])
        fit = MinCovDet(support_fraction=0.85, random_state=0).fit(measurements)
        return LesionDistribution(fit.location_, fit.covariance_)


def _compute_quantiles(studies: Sequence[Subject], modality: str) -> Array:
    """Return (study, quantile) of the positive voxels. DWI is divided by its median."""
    images = [study.case.images[modality].array for study in studies]
    quantiles = np.array([np.quantile(image[image > 0], QUANTILES) for image in images])
    return quantiles if modality == "adc" else quantiles / np.median(quantiles, axis=1, keepdims=True)


def _map_ranks(patches: Array, quantiles: Array) -> Array:
    """Discount each patch's lowest rank, that of the zeros, whose fraction depends on the field of view."""
    zero_rank = patches.min(axis=(-2, -1), keepdims=True)
    return np.asarray(np.interp((patches - zero_rank) / (1 - zero_rank), QUANTILES, quantiles))


def _measure_finding(adc: Array, dwi: Array) -> tuple[float, ...] | None:
    """Return ADC, DWI relative to nearby tissue, diameter in mm and elongation, or None if invisible."""
    rows, columns = np.indices(adc.shape)
    distance_mm = PIXEL_MM * np.hypot(rows - CENTRE_INDEX[0], columns - CENTRE_INDEX[1])
    tissue = (distance_mm < 24) & (adc > 1050) & (adc < 2000)
    if tissue.sum() < 20:
        return None
    peak = np.unravel_index(np.argmax(dwi * (distance_mm <= 4)), dwi.shape)
    background = np.median(dwi[tissue])
    labels, _ = ndimage.label(dwi >= (dwi[peak] + background) / 2)
    lesion = (labels == labels[peak]) & (adc > adc.min())
    if dwi[peak] <= background or lesion.sum() < 3:
        return None
    minor, major = np.linalg.eigvalsh(np.cov(np.nonzero(lesion), bias=True) + np.eye(2) / 12)
    diameter_mm, elongation = 2 * PIXEL_MM * np.sqrt(lesion.sum() / np.pi), np.sqrt(major / minor)
    relative_dwi = np.quantile(dwi[lesion], 0.75) / background
    return np.quantile(adc[lesion], 0.25), relative_dwi, diameter_mm, elongation
