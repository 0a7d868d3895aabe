"""Validate PSMA PET, and convert SUV to evidence when the model has no PET branch."""

import numpy as np

from hypercombiner.data.checks import FULL_COVERAGE
from hypercombiner.data.volume import Array, Box, Grid, Volume
from hypercombiner.quantitative.errors import FrameOfReferenceError, SuvConversionError, SuvValueError

POSITIVE_SUV = 4.0
SUV_CURVE_EXPONENT = 4
SUV_CURVE_NOTE = (
    f"PET evidence is a fixed function of SUV, not a trained network: 0.5 at SUV {POSITIVE_SUV:g}, "
    f"and 0.99 at SUV {3 * POSITIVE_SUV:g}. It has not been tested on real PSMA scans."
)
ASSUMED_REGISTERED_NOTE = "PET is assumed to be registered to the MRI, as the user confirmed."
UNKNOWN_FRAME_NOTE = "The alignment of PET and MRI could not be checked: a frame of reference is unknown."
CONVERSION_ADVICE = "convert the PET to body-weight SUV, and give it as an image file"

CROP_MARGIN_MM = 50
MAX_SUV = 2000
MIN_PELVIS_ML = 1000  # A smaller crop may be mostly tumour and urine.
MAX_SMALL_CROP_MEDIAN = 100
MAX_NEGATIVE_FRACTION = 0.2  # Some reconstructions and interpolators leave a few negative voxels.
MAX_INTEGER_LEVELS = 16  # A digital test object may have a few integer values.


def compute_suv_evidence(suv: Array) -> Array:
    """Return evidence from 0 to 1: a logistic function of log SUV, which is 0.5 at `POSITIVE_SUV`."""
    odds = (np.maximum(suv, 0) / POSITIVE_SUV) ** SUV_CURVE_EXPONENT
    return np.asarray(1 - 1 / (1 + odds))


def compute_normalising_mass(suv_type: str, weight_kg: float, height_cm: float, sex: str) -> float:
    """Return the mass in kg that replaces the weight in a DICOM SUV type. Sex `O` is the mean of M and F."""
    ratio_squared, bmi = (weight_kg / height_cm) ** 2, weight_kg / (height_cm / 100) ** 2
    surface_area = 10 * 0.007184 * weight_kg**0.425 * height_cm**0.725  # Du Bois, in 1000 cm² (kg is 1000 g)
    masses = {
        "LBM": (1.10 * weight_kg - 120 * ratio_squared, 1.07 * weight_kg - 148 * ratio_squared),
        "LBMJAMES128": (1.10 * weight_kg - 128 * ratio_squared, 1.07 * weight_kg - 148 * ratio_squared),
        "LBMJANMA": (9270 * weight_kg / (6680 + 216 * bmi), 9270 * weight_kg / (8780 + 244 * bmi)),
        "IBW": (48 + 1.06 * (height_cm - 152), 45.5 + 0.91 * (height_cm - 152)),
        "BSA": (surface_area, surface_area),
    }
    if suv_type not in masses:
        raise SuvConversionError(f"the SUV type is unknown; {CONVERSION_ADVICE}", problem="suv_type")
    male, female = masses[suv_type]
    if (mass := {"F": female, "O": (male + female) / 2}.get(sex, male)) <= 0:
        reason = f"a weight of {weight_kg:g} kg and a height of {height_cm:g} cm give no positive {suv_type}"
        raise SuvConversionError(reason, problem="body_size")
    return float(mass)


def get_pet_crop_box(pet_grid: Grid, target_grid: Grid) -> Box:
    """Return the part of a PET within `CROP_MARGIN_MM` of `target_grid`, or else its nearest voxels."""
    box = zip(pet_grid.get_box_around(target_grid.corners, CROP_MARGIN_MM), pet_grid.shape, strict=True)
    return tuple(slice(min(span.start, size - 1), max(span.stop, 1)) for span, size in box)


def check_suv_values(pet: Volume) -> None:
    """Reject a PET, cropped around the gland, whose values are implausible as SUV."""
    values, maximum, median = pet.array, float(pet.array.max()), float(np.median(pet.array))
    if values.min() == maximum:
        raise SuvValueError("the image is blank around the gland", problem="constant")
    covers_pelvis = values.size * pet.grid.voxel_ml >= MIN_PELVIS_ML
    reason = f"the image is not in SUV: around the gland {{}}; {CONVERSION_ADVICE}"
    if (fraction := np.mean(values < 0)) > MAX_NEGATIVE_FRACTION:
        finding = f"{fraction:.0%} of the values are negative, as in CT or after z-scoring"
        raise SuvValueError(reason.format(finding), problem="negative")
    if maximum > MAX_SUV or median > (POSITIVE_SUV if covers_pelvis else MAX_SMALL_CROP_MEDIAN):
        finding = f"the median is {median:.4g} and the maximum {maximum:.6g}, as in Bq/mL, counts or MRI"
        raise SuvValueError(reason.format(finding), problem="too_high")
    if maximum <= 1.001:
        raise SuvValueError(reason.format("no value exceeds 1, as after normalising"), problem="normalised")
    if (values == np.rint(values)).all() and len(np.unique(values)) > MAX_INTEGER_LEVELS:
        raise SuvValueError(reason.format("all values are integers, as in counts or MRI"), problem="integer")


def get_zero_uptake_note(gland_suv: Array) -> str | None:
    """Return a note if much of the gland is exactly 0, which in PET may be either padding or no uptake."""
    if (fraction := np.mean(gland_suv == 0)) > 1 - FULL_COVERAGE:
        return f"PET is exactly 0 in {fraction:.0%} of the gland, read as no uptake; check for padding."
    return None


def check_frames_of_reference(pet_frame: str, mri_frame: str, registered: bool) -> str | None:
    """Reject PET from another frame of reference, and return a note unless the two frames are equal.

    The frames are DICOM UIDs, or empty if unknown. `registered` means that the user confirmed the alignment.
    """
    if pet_frame and pet_frame == mri_frame:
        return None
    if pet_frame and mri_frame and not registered:
        reason = "the PET and the MRI have different frames of reference, so they may be misaligned"
        advice = "register the PET to the MRI, or confirm that it is registered"
        raise FrameOfReferenceError(f"{reason}; {advice}", option="pet_registered")
    return ASSUMED_REGISTERED_NOTE if registered else UNKNOWN_FRAME_NOTE
