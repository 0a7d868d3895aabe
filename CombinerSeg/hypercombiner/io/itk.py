"""Read and write NRRD and MHA files with SimpleITK, adding the checks that it omits.

ITK cannot open a file whose name is outside the system's code page, so it gets a temporary copy instead.
"""

import errno
import os
import re
import shutil
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import SimpleITK as sitk

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InputError
from hypercombiner.io.errors import FileFormatError, GeometryError
from hypercombiner.io.validation import BAD_COMPRESSION, NO_ORIENTATION, check_size
from hypercombiner.utils.filesystem import create_scratch_directory

_STDERR_LOCK = threading.Lock()
_NRRD_SPACE = rb"^space: *(left-posterior-superior|(left|right)-anterior-superior|LPS|[LR]AS)"

# By extension: ITK's reader, the header fields that state an orientation, and what precedes compressed data.
_FORMATS = {
    ".nrrd": ("NrrdImageIO", [_NRRD_SPACE, rb"^space directions:"], rb"^encoding: *gz.*?\n\r?\n(?=.)"),
    ".mha": (
        "MetaImageIO",
        [rb"^(TransformMatrix|Rotation|Orientation) *="],
        rb"^CompressedData *= *T.*?^ElementDataFile *= *LOCAL\r?\n",
    ),
}


def read_itk(path: Path, suffix: str) -> Volume:
    """Read an image in the format of `suffix`, which is `.nrrd` or `.mha`."""
    if str(path).isascii():
        return _read_ascii_path(path, suffix)
    with create_scratch_directory() as directory:
        return _read_ascii_path(shutil.copyfile(path, directory / f"image{suffix}"), suffix)


def write_itk(volume: Volume, path: Path, suffix: str) -> None:
    with create_scratch_directory() as directory:
        temporary_path = directory / f"image{suffix}"
        try:
            with capture_itk_errors():
                sitk.WriteImage(volume.to_sitk(), temporary_path, useCompression=True, compressionLevel=1)
            _read_ascii_path(temporary_path, suffix)  # ITK may not report a full disk.
        except InputError:
            raise OSError(errno.EIO, "the image could not be written completely") from None
        shutil.copyfile(temporary_path, path)


@contextmanager
def capture_itk_errors() -> Iterator[IO[bytes]]:
    """Convert ITK's exceptions to FileFormatError, and yield a file that receives its C++ standard error."""
    with _STDERR_LOCK, tempfile.TemporaryFile(buffering=0) as log, ExitStack() as stack:
        with suppress(OSError):  # A windowed program has no standard error to restore.
            stack.callback(os.close, stderr := os.dup(2))
            stack.callback(os.dup2, stderr, 2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        except RuntimeError:
            reason = "the file is truncated, damaged or has degenerate geometry"
            raise FileFormatError(reason, problem="corrupt") from None


def _read_ascii_path(path: Path, suffix: str) -> Volume:
    """Read an image. The header text is searched too, because ITK assumes a missing orientation."""
    image_io, orientation_patterns, compression_pattern = _FORMATS[suffix]
    with path.open("rb") as file:
        header, flags = file.read(1 << 18), re.MULTILINE | re.IGNORECASE | re.DOTALL
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    with capture_itk_errors():
        reader.ReadImageInformation()
    if (count := reader.GetNumberOfComponents()) > 1:
        reason = f"each voxel has {count} values (colour, or several volumes); a scalar image is required"
        raise FileFormatError(reason, problem="pixel_type")
    check_size(size := reader.GetSize())
    if not all(re.search(pattern, header, flags) for pattern in orientation_patterns):
        raise GeometryError(NO_ORIENTATION, problem="orientation")
    with capture_itk_errors():
        image = reader.Execute()
        volume = Volume.from_sitk(image[(..., *[0] * (len(size) - 3))] if len(size) > 3 else image)
    if match := re.search(compression_pattern, header, flags):
        _verify_compressed_data(path.read_bytes()[match.end() :], volume.array.nbytes)
    return Volume(volume.array.reshape(size[2::-1]), Grid(size[2::-1], volume.grid.affine))


def _verify_compressed_data(data: bytes, expected_length: int) -> None:
    """Verify the checksum. ITK stops before it, and so returns wrong voxels from a corrupt stream."""
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # accepts a zlib or a gzip wrapper
    with suppress(zlib.error):
        if len(stream.decompress(data, expected_length + 1)) == expected_length and stream.eof:
            return
    raise FileFormatError(BAD_COMPRESSION, problem="corrupt")
