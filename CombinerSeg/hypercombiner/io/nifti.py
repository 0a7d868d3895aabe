"""Read and write NIfTI-1 files with nibabel.

`nibabel.load` stops before the gzip checksum, and so returns wrong voxels from a corrupt file. Files are
therefore decompressed here, and nibabel receives only verified bytes.

ITK is not an alternative. Its reader accepts truncated files, hides NaN, and takes the voxels of `x.nii.gz`
from `x.nii` when both exist. Its writer does not report a full disk.

nibabel and isal are imported on first use: nibabel is slow to import, and Slicer starts without either.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.io.errors import FileFormatError, GeometryError
from hypercombiner.io.validation import BAD_COMPRESSION, NO_ORIENTATION, check_size

if TYPE_CHECKING:
    from nibabel import Nifti1Header

_HEADER_BYTES, _MIN_DATA_OFFSET = 348, 352
_REAL_DATATYPES = (2, 4, 8, 16, 64, 256, 512, 768, 1024, 1280)  # integers, float32 and float64
_MM_PER_UNIT = {1: 1000, 3: 0.001}  # Metres and microns. Any other unit code is read as millimetres.
_MAX_TRAILING_BYTES = 1 << 20
_MAX_DEFLATE_RATIO = 1032
_FLIP_X_AND_Y = np.array([[-1], [-1], [1], [1]])  # between RAS and LPS


def read_nifti(path: Path) -> Volume:
    """Read one 3D volume. Values are float32 if the header scales them, and as stored otherwise."""
    from isal import igzip, isal_zlib  # several times as fast as zlib
    from nibabel import Nifti1Image

    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    max_bytes = path.stat().st_size * (_MAX_DEFLATE_RATIO if is_compressed else 1)
    try:
        with igzip.IGzipFile(path) if is_compressed else path.open("rb") as stream:
            header = _parse_header(stream.read(_HEADER_BYTES))
            byte_count = math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
            reason = f"the file is truncated: its header requires {byte_count:,} bytes of voxels"
            if byte_count > max_bytes:
                raise FileFormatError(reason, problem="truncated")
            stream.seek(max(header.get_data_offset(), _MIN_DATA_OFFSET))
            data = _encode_storage_header(header) + stream.read(byte_count)
            if len(data) < _MIN_DATA_OFFSET + byte_count:
                raise FileFormatError(reason, problem="truncated")
            if len(stream.read(_MAX_TRAILING_BYTES)) == _MAX_TRAILING_BYTES:  # This verifies the checksum.
                raise FileFormatError("the file has far more voxels than its header says", problem="corrupt")
    except (EOFError, isal_zlib.error, igzip.BadGzipFile):  # type: ignore[misc]
        raise FileFormatError(BAD_COMPRESSION, problem="corrupt") from None
    stored = np.asarray(Nifti1Image.from_bytes(data).dataobj).T
    with np.errstate(all="ignore"):  # The caller rejects non-finite geometry, and masks non-finite voxels.
        return Volume(_scale_values(stored, header), Grid(stored.shape, _get_affine(header)))


def write_nifti(volume: Volume, path: Path) -> None:
    """Write the exact affine as the sform, and its nearest orthogonal transform as the qform."""
    from isal import igzip
    from nibabel import Nifti1Image

    array = volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array
    ras_affine = volume.grid.affine[:, [2, 1, 0, 3]] * _FLIP_X_AND_Y
    image = Nifti1Image(array.T, None, dtype=array.dtype)
    image.set_qform(ras_affine, code="scanner")
    image.set_sform(ras_affine, code="scanner")
    image.header.set_xyzt_units("mm")
    data = image.to_bytes()
    # No timestamp is stored, but ISA-L still does not always compress equal data to equal bytes.
    path.write_bytes(igzip.compress(data, 1, mtime=0) if path.suffix.lower() == ".gz" else data)


def _parse_header(data: bytes) -> "Nifti1Header":
    """Parse and validate a header, before any memory is allocated for its voxels."""
    from nibabel import Nifti1Header

    if data[344:] != b"n+1\0":
        raise FileFormatError("the file is truncated, damaged or not a NIfTI-1 image", problem="corrupt")
    byte_order = "<" if int.from_bytes(data[:4], "little") == _HEADER_BYTES else ">"
    header = Nifti1Header(data, byte_order, check=False)  # The checks would silently repair the geometry.
    dimension_count, *size = header["dim"].tolist()
    if not (1 <= dimension_count <= 7 and 0 <= header["vox_offset"] < 2**31):
        raise FileFormatError("the NIfTI header is damaged", problem="corrupt")
    if header["datatype"] not in _REAL_DATATYPES or (dimension_count == 5 and size[4] > 1):
        raise FileFormatError("the voxels are colour or complex values, not scalars", problem="pixel_type")
    check_size(size[:dimension_count])
    return header


def _encode_storage_header(header: "Nifti1Header") -> bytes:
    """Keep only the voxel layout, because `from_bytes` rejects or logs harmless defects in other fields."""
    storage = type(header)(endianness=header.endianness)
    storage.set_data_dtype(header.get_data_dtype())
    storage.set_data_shape(header.get_data_shape()[:3])
    storage.set_data_offset(_MIN_DATA_OFFSET)
    return bytes(storage.binaryblock).ljust(_MIN_DATA_OFFSET, b"\0")


def _scale_values(array: Array, header: "Nifti1Header") -> Array:
    """Apply the slope and intercept in float32, or else convert to native byte order."""
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0)
    if slope and (slope, intercept) != (1, 0):
        return np.asarray(array.astype(np.float32) * slope + intercept)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _get_affine(header: "Nifti1Header") -> Array:
    """Return the sform, or else the qform, as an affine from (slice, row, column) to LPS millimetres."""
    handedness = -1 if header["pixdim"][0] < 0 else 1
    if header["sform_code"] > 0:
        ras = header.get_sform()[:3]
        if header["qform_code"] > 0 and np.linalg.det(np.nan_to_num(ras[:, :3])) * handedness < 0:
            reason = "the qform and sform mirror each other, so left and right are unknown"
            raise GeometryError(reason, problem="orientation")
    elif header["qform_code"] > 0:
        # Not `header.get_qform`, which rejects quaternions with few decimals and negative spacings.
        vector = np.array([header[f"quatern_{axis}"] for axis in "bcd"], float)
        scalar = np.sqrt(squared) if (squared := 1 - vector @ vector) > 1e-7 else 0  # Less is rounding error.
        cross = np.cross(np.eye(3), vector)
        rotation = np.eye(3) + 2 * (scalar * cross + cross @ cross)
        spacing = np.abs(header["pixdim"][1:4]) * (1, 1, handedness)
        ras = np.column_stack([rotation * spacing, [header[f"qoffset_{axis}"] for axis in "xyz"]])
    else:
        raise GeometryError(NO_ORIENTATION, problem="orientation")
    lps = ras * _FLIP_X_AND_Y[:3] * _MM_PER_UNIT.get(header["xyzt_units"] & 7, 1)
    return np.vstack([lps[:, [2, 1, 0, 3]], [0, 0, 0, 1]])
