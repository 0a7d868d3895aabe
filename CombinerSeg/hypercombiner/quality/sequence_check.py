"""Detection of an image given as the wrong sequence type, from the contrast of the tissue around the gland.

Each image is compared only with its own signal in the gland, so units and other images have no effect.
"""

import numpy as np
from scipy import ndimage

from hypercombiner.data.checks import SequenceTypeError, UnusableImageError
from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array, Volume

VOXEL_MM = 3
MARGIN_MM = 16
BLADDER_HALF_WIDTH_MM = 20
MIN_SAMPLE_VOLUME_ML = 5

# The following are multiples of the median signal in the gland.
BRIGHT_URINE = 1.5
DARK_URINE = 1.1
BRIGHT_FAT = 1.4
DARK_PELVIS = 0.8
NOISE_FLOOR = 0.08  # A magnitude image never falls to 0, as an ADC map does in fat.
NO_SIGNAL = 0.02
MIN_GLAND_IQR = 0.13  # On T2W: half the interquartile range of the most homogeneous gland observed.
MAX_FAT_TO_URINE_RATIO = 0.6  # On ADC no tissue approaches urine, however low the gland's own ADC is.


class SequenceCheck:
    """Samples the gland, the bladder region (anterosuperior to it) and the pelvis around its lower half."""

    def __init__(self, zones: Volume) -> None:
        self.grid = zones.grid.crop(zones.get_bounding_box()).with_padding(MARGIN_MM).with_spacing(VOXEL_MM)
        self.gland = Volume(zones.array > 0, zones.grid).resample(self.grid).array > 0.5
        positions = self.grid.to_positions(np.moveaxis(np.indices(self.grid.shape), 0, -1))
        left, posterior, superior = np.moveaxis(positions - positions[self.gland].mean(axis=0), -1, 0)
        outside = ~ndimage.binary_dilation(self.gland)
        self.bladder = outside & (superior > 0) & (posterior < 0) & (np.abs(left) < BLADDER_HALF_WIDTH_MM)
        self.pelvis = outside & (superior < 0)

    def require_sequence_type(self, modality: str, image: Volume, *, trusted: bool = False) -> str | None:
        """Raise SequenceTypeError if the contrast contradicts `modality`, or return a note if `trusted`.

        Only positive signs count: tissue outside the image's field of view never causes a rejection.
        """
        signal = self._resample_signal(image)
        if not (gland := self._compute_quantile(signal, self.gland, 0.5)) > 0:
            return None
        urine = self._compute_quantile(signal, self.bladder, 0.75) / gland
        floor, pelvis = (self._compute_quantile(signal, self.pelvis, q) / gland for q in (0.1, 0.9))
        if not (mismatch := _describe_mismatch(modality, urine, floor, pelvis)):
            return None
        reason = f"the image does not appear to be {mismatch}"
        if trusted:
            return f"{get_display_name(modality)} was used because the user confirmed its type, but {reason}."
        advice = "check that the images are not swapped, or confirm their sequence types"
        raise SequenceTypeError(f"{reason}; {advice}", modality=modality)

    def require_gland(self, t2w: Volume) -> None:
        """Reject a homogeneous segmentation, such as a bladder that has descended into the prostate bed."""
        signal = self._resample_signal(t2w)
        lower, median, upper = (self._compute_quantile(signal, self.gland, q) for q in (0.25, 0.5, 0.75))
        if upper - lower < MIN_GLAND_IQR * median:
            raise UnusableImageError(
                f"no prostate was detected: the relative intensity variation in the segmented region is "
                f"{(upper - lower) / median:.2f} (minimum {MIN_GLAND_IQR}), as in urine or muscle",
                problem="no_gland",
            )

    def _resample_signal(self, image: Volume) -> Array:
        cropped = image.crop(image.grid.get_box_around(self.grid.corners))
        if cropped.array.any():  # Zero padding must not count as dark tissue.
            cropped = cropped.crop(cropped.get_bounding_box())
        return cropped.to_canonical().resample(self.grid, outside=np.nan).array

    def _compute_quantile(self, signal: Array, mask: Array, quantile: float) -> float:
        """Return NaN, which fails every comparison, if too little of `mask` was scanned."""
        values = signal[mask & np.isfinite(signal)]
        is_sufficient = values.size * self.grid.voxel_ml > MIN_SAMPLE_VOLUME_ML
        return float(np.quantile(values, quantile)) if is_sufficient else np.nan


def _describe_mismatch(modality: str, urine: float, floor: float, pelvis: float) -> str | None:
    """Compare signals relative to the gland: the bladder's, and the pelvis's 10th and 90th percentiles."""
    is_dark = NOISE_FLOOR < pelvis < DARK_PELVIS  # Below the noise floor, all but the gland was masked out.
    is_fat_masked = floor < NO_SIGNAL and NOISE_FLOOR < pelvis < BRIGHT_FAT
    match modality:
        case "dwi" if urine > BRIGHT_URINE:
            return "a high-b DWI: the bladder is bright, as on ADC, T2W or low-b DWI"
        case "dwi" if pelvis > BRIGHT_FAT:
            return "a high-b DWI: the periprostatic fat is bright, as on T2W"
        case "adc" if is_dark and (urine < DARK_URINE or floor > NOISE_FLOOR):
            return "an ADC map: the gland is brighter than the surrounding tissue, as on DWI"
        case "adc" if pelvis > BRIGHT_FAT and pelvis > MAX_FAT_TO_URINE_RATIO * urine and floor > NOISE_FLOOR:
            return "an ADC map: the periprostatic fat is bright, as on T2W"
        case "t2w" if is_dark or is_fat_masked:
            return "a T2W image: the periprostatic fat is dark, as on DWI, ADC or with fat suppression"
    return None
