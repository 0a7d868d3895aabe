"""Resampling and intensity normalisation for the anatomy and lesion networks."""

from typing import TYPE_CHECKING

import numpy as np

from hypercombiner.data.checks import UnusableImageError, check_coverage, infer_adc_scale, resample_mri
from hypercombiner.data.modalities import DCE, ZONES
from hypercombiner.data.volume import Array, Grid, Volume

if TYPE_CHECKING:  # The cards import torch, which the users of `infer_adc_scale` must not load.
    from hypercombiner.models.cards import LesionCard

CLIP = 5.0
DWI_CONTRAST = 2  # A voxel at twice the median of the gland is standardised to this value.
SUV_CENTRE, SUV_SCALE = 1.0, 4.0  # Background maps to 0, and SUV 21 maps to `CLIP`.


def standardise_values(values: Array, centre: float, scale: float) -> Array:
    """Return `(values - centre) / scale`, clipped to `CLIP`. NaN, which marks missing data, becomes 0."""
    return np.asarray(np.nan_to_num(np.clip((values - np.float32(centre)) / np.float32(scale), -CLIP, CLIP)))


def compute_window_statistics(t2w: Volume, centre: Array, window_mm: float) -> tuple[float, float]:
    """Return the mean and standard deviation of a canonical image in a 48 mm deep window around `centre`."""
    values = t2w.crop(t2w.grid.get_window(centre, (48, window_mm, window_mm))).array
    return float(values.mean(dtype=float)), float(values.std(dtype=float)) or 1.0


def compute_gland_statistics(modality: str, gland_values: Array, card: "LesionCard") -> tuple[float, float]:
    """Return the centre and scale that standardise one modality, from its own values in the gland.

    ADC and PET stay quantitative, and DWI is relative to the gland's median. DCE maps are normalised like
    T2W, because their values depend on the arterial input function and the software.
    """
    if modality == "pet":
        return SUV_CENTRE, SUV_SCALE
    values = gland_values[~np.isnan(gland_values)]
    if not values.size or values.min() == values.max():
        raise UnusableImageError("the image is blank inside the gland", problem="blank")
    median = float(np.median(values))
    if modality == "t2w" or modality in DCE:
        return median, float(values.std(dtype=float))
    if modality == "adc":
        reference = card.adc_reference / infer_adc_scale(median)
        return reference, reference / 3
    if median <= 0 or np.mean(values < 0) > 0.05:
        reason = "the image is zero or negative in much of the gland; use the scanner's original intensities"
        raise UnusableImageError(reason, problem="values")
    return median, median / DWI_CONTRAST


def preprocess_image(
    modality: str, image: Volume, grid: Grid, zone_masks: Array, card: "LesionCard"
) -> tuple[Array, Array]:
    """Return the standardised image and its missing-data mask on `grid`, or raise UnusableImageError."""
    if modality == "pet" and image.array.any():
        values = image.resample(grid, outside=np.nan).array
        missing_mask = np.isnan(values)
    else:
        values, missing_mask = resample_mri(image, grid)  # It also rejects a blank PET.
    gland = zone_masks.sum(axis=0) > 0.5
    check_coverage(modality, 1 - missing_mask[gland].mean())
    statistics = compute_gland_statistics(modality, values[gland & ~missing_mask], card)
    return standardise_values(values, *statistics), missing_mask


def build_lesion_grid(zones: Volume, card: "LesionCard") -> Grid:
    """Return the lesion network's grid around the gland, for `zones` on a canonical grid."""
    box = zones.get_bounding_box(card.margin_mm + card.context_mm)
    return zones.grid.crop(box).with_spacing(card.spacing)


def compute_zone_masks(zones: Volume, grid: Grid) -> Array:
    """Return the fraction of each voxel of `grid` that is in each zone, as (zone, *grid.shape)."""
    cropped = zones.crop(zones.get_bounding_box(margin_mm=6))
    return np.stack([Volume(cropped.array == zone, cropped.grid).resample(grid).array for zone in ZONES])


def stack_input_channels(image: Array, zone_masks: Array, card: "LesionCard") -> Array:
    """Return the (channel, slice, row, column) network input for one standardised image."""
    return np.concatenate([image[None], zone_masks]) if card.network.sees_zones else image[None]
