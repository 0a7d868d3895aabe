"""Errors for unusable input files. Each has a `problem` field that identifies the failed check."""

from typing import Literal, Self

from hypercombiner.errors import InputError


class FileFormatError(InputError):
    """A file is unreadable, or has an unsupported format."""

    problem: Literal["empty", "format", "truncated", "corrupt", "pixel_type", "compression", "encrypted"]
    path: str = ""
    """The offending file, when the input is a directory or an archive of several."""

    @classmethod
    def from_corrupt_file(cls, path: object) -> Self:
        return cls(f"the file {path} is truncated or damaged", problem="corrupt", path=str(path))


class GeometryError(InputError):
    """An image is not one 3D volume on a regular grid in patient space, or does not overlap its case."""

    problem: Literal["2d", "4d", "orientation", "degenerate", "skew", "overlap"]


class SliceGeometryError(InputError):
    """The slices of a DICOM series do not form one regular grid."""

    problem: Literal["no_position", "not_parallel", "size", "spacing", "mismatch", "duplicate", "unknown_b"]


class IncompleteSeriesError(InputError):
    """A DICOM series lacks slices. Series selection then tries a repeat of the scan."""

    problem: Literal["single_slice", "gap", "dicomdir", "slice_count", "aborted"]
    positions: tuple[float, ...] = ()
    """Of the slices that are missing from gaps, in mm along the slice normal."""


class SelectionError(InputError):
    """The inputs do not identify exactly one patient, study or series."""

    problem: Literal["no_dicom", "single_file", "patients", "studies", "not_found", "ambiguous", "duplicate"]


class VoxelValueError(InputError):
    """The voxel values are invalid for the role of the image."""

    problem: Literal["constant", "range", "label", "no_labels", "no_decay"]


class TableError(InputError):
    """A CSV file, such as a cohort manifest, is malformed. The last of `sources` is the line, if known."""

    problem: Literal["encoding", "header", "syntax", "cell_count", "unknown", "repeated", "ambiguous"]
    column: str = ""


class CohortError(InputError):
    """A cohort has no cases, or a case or image name is missing, unsafe or repeated."""

    problem: Literal["empty", "no_name", "unsafe_name", "repeated_name"]
