"""Read and write image files: NIfTI, NRRD and MHA."""

from pathlib import Path

import numpy as np

from hypercombiner.data.volume import Volume
from hypercombiner.errors import add_error_context
from hypercombiner.io.errors import FileFormatError
from hypercombiner.io.nifti import read_nifti, write_nifti
from hypercombiner.io.validation import check_geometry

_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha")
_NOT_AN_IMAGE = f"the path is not an image file ({', '.join(_SUFFIXES)})"


def get_image_suffix(name: str) -> str:
    """Return the image extension of a file name in lower case, or an empty string if it has none."""
    return next((suffix for suffix in _SUFFIXES if name.lower().endswith(suffix)), "")


def read_image(path: Path) -> Volume:
    """Read one 3D image in its stored voxel order, replacing NaN and infinite values with 0."""
    return zero_non_finite(read_stored(path))[0]


def read_stored(path: Path) -> Volume:
    """Read one 3D image in its stored voxel order, keeping NaN and infinite values."""
    with add_error_context(path):
        if not path.stat().st_size and path.is_file():
            raise FileFormatError("the file is empty", problem="empty")
        if not (path.is_file() and (suffix := get_image_suffix(path.name))):
            raise FileFormatError(_NOT_AN_IMAGE, problem="format")
        if ".nii" in suffix:
            volume = read_nifti(path)
        else:
            from hypercombiner.io.itk import read_itk

            volume = read_itk(path, suffix)
        check_geometry(volume.grid)
        return volume


def zero_non_finite(volume: Volume) -> tuple[Volume, int]:
    """Return the volume with 0 in place of NaN and infinite values, and the number of replaced voxels."""
    if volume.array.dtype.kind != "f":
        return volume, 0
    is_finite = np.isfinite(volume.array)
    count = is_finite.size - int(np.count_nonzero(is_finite))
    return Volume(np.where(is_finite, volume.array, 0), volume.grid) if count else volume, count


def write_image(volume: Volume, path: Path) -> None:
    """Write an image in the format of the extension of `path`. A full disk raises OSError."""
    if not (suffix := get_image_suffix(path.name)):
        raise FileFormatError(_NOT_AN_IMAGE, problem="format", sources=(str(path),))
    if ".nii" in suffix:
        write_nifti(volume, path)
    else:
        from hypercombiner.io.itk import write_itk

        write_itk(volume, path, suffix)
