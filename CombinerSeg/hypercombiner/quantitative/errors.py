"""Errors for PET and DCE data that cannot be quantified. `problem` identifies the failed check."""

from typing import Literal

from hypercombiner.errors import InputError


class SuvValueError(InputError):
    """The voxel values of a PET image are implausible as body-weight SUV."""

    problem: Literal["constant", "negative", "too_high", "normalised", "integer"]


class SuvConversionError(InputError):
    """The tags of a PET series do not allow conversion to body-weight SUV."""

    problem: Literal["attenuation", "units", "suv_type", "body_size", "correction", "half_life", "timing"]


class FrameOfReferenceError(InputError):
    """PET and the image that it must be aligned with have different DICOM frames of reference."""


class DceError(InputError):
    """A dynamic contrast-enhanced scan cannot be fitted."""

    problem: Literal["subtraction", "no_baseline", "no_enhancement", "too_short", "overlap", "timing"]
