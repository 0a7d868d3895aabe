"""Checks of an image's orientation and gland coverage, and of a user's zone mask."""

from typing import Literal

import numpy as np
import scipy  # Submodules load on first use.

from hypercombiner.data.modalities import ADC_UNITS, PERIPHERAL, TRANSITION, get_display_name
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InputError

PLAUSIBLE_GLAND_ADC = (400, 2800)
GLAND_VOLUME_RANGE_ML = (6, 500)
MIN_COVERAGE = 0.8
FULL_COVERAGE = 0.99
MAX_EDGE_AREA_MM2 = 250
MIN_BLANK_PATCH_MM = 5
ZONE_ORDER_TOLERANCE_MM = 2


class UnusableImageError(InputError):
    """An image can be read, but cannot provide evidence."""

    problem: Literal[
        "blank", "coverage", "low_b_value", "misaligned", "no_gland", "orientation", "unsupported", "values"
    ]


class SequenceTypeError(InputError):
    """The contrast of the image given as `modality` is that of another sequence type."""

    modality: str
    option: str | None = "trust_kinds"


class ZoneMaskError(InputError):
    """A zone mask would put tissue under the wrong zone's rule."""

    problem: Literal["labels", "volume", "swapped"]


def require_axial(grid: Grid) -> None:
    """Reject a canonical grid with thick sagittal or coronal slices. Thin slices reformat well."""
    slice_spacing, *pixel_spacing = grid.spacing
    if max(pixel_spacing) > max(2.4, 1.5 * slice_spacing):
        plane = "coronal" if pixel_spacing[0] > pixel_spacing[1] else "sagittal"
        reason = f"the image has thick {plane} slices ({max(pixel_spacing):.1f} mm), but must be axial"
        raise UnusableImageError(reason, problem="orientation")


def require_valid_zones(zones: Volume) -> None:
    zone_indices = [np.argwhere(zones.array == zone) for zone in (PERIPHERAL, TRANSITION)]
    if not all(map(len, zone_indices)):
        raise ZoneMaskError("the mask needs labels 1 (peripheral) and 2 (transition)", problem="labels")
    (min_ml, max_ml), volume_ml = GLAND_VOLUME_RANGE_ML, sum(map(len, zone_indices)) * zones.grid.voxel_ml
    if not min_ml < volume_ml < max_ml:
        reason = f"the mask covers {volume_ml:.1f} mL, but a prostate measures {min_ml} to {max_ml} mL"
        raise ZoneMaskError(reason, problem="volume")
    peripheral, transition = (zones.grid.to_positions(indices.mean(axis=0)) for indices in zone_indices)
    if peripheral[1] < transition[1] - ZONE_ORDER_TOLERANCE_MM:
        reason = "the labels appear to be swapped: 1 (peripheral) is anterior to 2 (transition)"
        raise ZoneMaskError(reason, problem="swapped")


def crop_mri(image: Volume) -> Volume:
    """Return an axial image in canonical order without its zero padding, which is not scanned tissue."""
    if not image.array.any():
        raise UnusableImageError("the image is blank", problem="blank")
    image = image.crop(image.get_bounding_box()).to_canonical()
    require_axial(image.grid)
    return image


def resample_mri(image: Volume, grid: Grid) -> tuple[Array, Array]:
    """Resample an axial image to a canonical grid, and return the values and the missing-data mask.

    Missing data are NaN, or patches of zeros such as padding or a scanner's noise mask leaves.
    """
    values = crop_mri(image).resample(grid, outside=np.nan).array
    patch_size = [1, *np.ceil(MIN_BLANK_PATCH_MM / grid.spacing[1:] - 0.01).astype(int)]
    return values, np.isnan(values) | scipy.ndimage.grey_opening(values == 0, patch_size)


def check_coverage(modality: str, coverage: float) -> str | None:
    """Return a note if an image covers only part of the gland, and reject it below `MIN_COVERAGE`.

    The rest of the gland would otherwise appear to be free of lesions.
    """
    if coverage < MIN_COVERAGE:
        reason = f"the image has data in only {coverage:.0%} of the gland (minimum {MIN_COVERAGE:.0%})"
        raise UnusableImageError(reason, problem="coverage")
    if coverage < FULL_COVERAGE:
        name = get_display_name(modality)
        return f"{name} misses {1 - coverage:.1%} of the gland, and gives no evidence there."
    return None


def check_gland_truncation(zones: Volume) -> str | None:
    """Return a note if the scan ends inside the gland."""
    for axis, spacing in enumerate(zones.grid.spacing):
        area_mm2 = 1000 * zones.grid.voxel_ml / spacing
        if any((zones.array.take(end, axis) > 0).sum() * area_mm2 > MAX_EDGE_AREA_MM2 for end in (0, -1)):
            return "The gland reaches the edge of the scan. Any part beyond it is not measured or searched."
    return None


def infer_adc_scale(gland_median: float) -> float:
    """Return the factor that converts an ADC map to 10^-6 mm^2/s."""
    for scale in ADC_UNITS:
        if PLAUSIBLE_GLAND_ADC[0] <= gland_median * scale <= PLAUSIBLE_GLAND_ADC[1]:
            return scale
    raise UnusableImageError(
        f"the median of {gland_median:.3g} in the gland is not a plausible ADC in 10^-6 mm^2/s (about 1300), "
        "10^-3 mm^2/s or mm^2/s; check the scale, and that DWI and ADC are not swapped",
        problem="values",
    )
