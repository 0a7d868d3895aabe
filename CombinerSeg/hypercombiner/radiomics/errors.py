"""The input errors of feature extraction and radiomics models."""

from typing import Literal

from hypercombiner.errors import InputError, LimitExceededError


class MaskError(InputError):
    """A mask or a zone segmentation cannot be used."""

    problem: Literal["empty", "shape", "no_overlap", "centres", "labels", "too_small"]


class ImageError(InputError):
    """The values or the size of an image do not allow the requested features."""

    problem: Literal["undefined", "overflow", "constant", "too_small"]


class TooManyLevelsError(LimitExceededError):
    """A bin width gives more grey levels than the kernels support."""

    suggested_width: float


class ParameterFileError(InputError):
    """A PyRadiomics parameter file is malformed or asks for something unsupported."""

    problem: Literal["syntax", "duplicate", "unknown", "unsupported", "value"]
    key: str | None = None


class ClassifierError(InputError):
    """An array of a stored classifier is invalid."""

    array: str
    quantity: str
