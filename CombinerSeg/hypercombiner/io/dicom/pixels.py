"""Decode the stored pixel values of a DICOM file, in any supported transfer syntax."""

import io
import math
import re
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset, FileMetaDataset, encaps, uid
from pydicom.pixels.utils import pixel_array

from hypercombiner.data.volume import Array
from hypercombiner.io.dicom.files import SourceFile, get_file_size, read_byte_range
from hypercombiner.io.dicom.tags import PIXEL_DATA, UNDEFINED_LENGTH, Tags, read_file_meta
from hypercombiner.io.errors import FileFormatError
from hypercombiner.utils.filesystem import create_scratch_directory

_JPEG_END_OF_IMAGE = b"\xff\xd9"
_JPEG_LS_FRAME_SIZE = re.compile(rb"\xff\xf7\0\x0b.(....)", re.DOTALL)
_JPEG_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)


@dataclass(frozen=True)
class PixelData:
    """The location and the encoding of a file's pixels."""

    path: SourceFile
    syntax: str
    offset: int
    is_compressed: bool
    frame_count: int
    shape: tuple[int, int]
    bits_allocated: int
    bits_stored: int
    is_signed: bool

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(f"{'i' if self.is_signed else 'u'}{self.bits_allocated // 8}")

    def read_frames(self, indices: Sequence[int]) -> list[Array]:
        """Return the stored values of some frames, each as (row, column)."""
        if self.is_compressed and self.syntax not in (uid.RLELossless, *_JPEG_SYNTAXES):
            reason = f"{self.path} has the unsupported transfer syntax {self.syntax}; export it uncompressed"
            raise FileFormatError(reason, problem="compression", path=str(self.path))
        try:
            with warnings.catch_warnings(action="ignore"):
                frames = self._read_compressed(indices) if self.is_compressed else self._read_native(indices)
            shift = self.bits_allocated - self.bits_stored  # The unused bits may hold an overlay.
            return [frame.astype(self.dtype).reshape(self.shape) << shift >> shift for frame in frames]
        except Exception:  # The decoders raise many types of exception.
            raise FileFormatError.from_corrupt_file(self.path) from None

    def _read_native(self, indices: Sequence[int]) -> list[Array]:
        frame_bytes = math.prod(self.shape) * self.dtype.itemsize
        starts = [self.offset + index * frame_bytes for index in indices]
        if self.syntax == uid.DeflatedExplicitVRLittleEndian:
            data = read_file_meta(read_byte_range(self.path, 0, get_file_size(self.path)))[1].data
            buffers = [data[start : start + frame_bytes] for start in starts]
        else:
            buffers = [read_byte_range(self.path, start, frame_bytes) for start in starts]
        dtype = self.dtype.newbyteorder(">" if self.syntax == uid.ExplicitVRBigEndian else "<")
        return [np.frombuffer(buffer, dtype) for buffer in buffers]

    def _read_compressed(self, indices: Sequence[int]) -> list[Array]:
        data = read_byte_range(self.path, self.offset, get_file_size(self.path) - self.offset)
        streams = list(encaps.generate_frames(io.BytesIO(data), number_of_frames=self.frame_count))
        if len(streams) != self.frame_count:
            raise ValueError(f"expected {self.frame_count} frames, but found {len(streams)}")
        if self.syntax != uid.RLELossless:
            return [self._decode_jpeg(streams[index]) for index in indices]
        return [pixel_array(self._wrap_frame(streams[index]), decoding_plugin="pydicom") for index in indices]

    def _decode_jpeg(self, stream: bytes) -> Array:
        """Use SimpleITK's GDCM, which has every JPEG codec under compatible licences but reads only files."""
        import SimpleITK as sitk

        from hypercombiner.io.itk import capture_itk_errors

        if _JPEG_END_OF_IMAGE not in stream[-16:]:
            raise ValueError("the JPEG stream is truncated")
        with create_scratch_directory() as directory, capture_itk_errors() as log:
            self._wrap_frame(stream).save_as(path := directory / "frame.dcm", enforce_file_format=True)
            image = sitk.ReadImage(path, imageIO="GDCMImageIO")
            log.seek(0)
            if b"Corrupt JPEG" in log.read():  # The codec only warns, and fills in the missing pixels.
                raise ValueError("the JPEG stream is corrupt")
        # GDCM decodes JPEG-LS to the size in the DICOM tags, whatever the stream's frame header says.
        match = self.syntax in uid.JPEGLSTransferSyntaxes and _JPEG_LS_FRAME_SIZE.search(stream[:1024])
        if image.GetSize()[1::-1] != self.shape or (match and struct.unpack(">HH", match[1]) != self.shape):
            raise ValueError(f"the JPEG stream does not have the shape {self.shape}")
        return sitk.GetArrayFromImage(image)

    def _wrap_frame(self, stream: bytes) -> Dataset:
        """Return a one-frame dataset, with no tag that identifies the patient or that a decoder applies."""
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.UID(self.syntax)
        dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "2.25.0"
        dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
        dataset.Rows, dataset.Columns = self.shape
        dataset.BitsAllocated, dataset.BitsStored = self.bits_allocated, self.bits_stored
        dataset.HighBit, dataset.PixelRepresentation = self.bits_stored - 1, int(self.is_signed)
        dataset.PixelData = encaps.encapsulate([stream])
        return dataset


def locate_pixels(path: SourceFile, tags: Tags, syntax: str, file_size: int) -> PixelData | None:
    """Return None if the pixels are absent or truncated. Compressed pixels are checked only when decoded."""
    if PIXEL_DATA not in tags.elements:
        return None
    _, offset, length = tags.elements[PIXEL_DATA]
    keywords = "Rows", "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation"
    rows, columns, allocated, stored, signed = (tags.get_integer(keyword, "US") or 0 for keyword in keywords)
    shape, count = (rows, columns), tags.get_integer("NumberOfFrames") or 1
    is_compressed = length == UNDEFINED_LENGTH
    expected_length = count * rows * columns * allocated // 8
    is_colour = tags.get_integer("SamplesPerPixel", "US") not in (1, None)
    # Some padding is common, but room for another frame means that the declared size is wrong.
    has_valid_length = is_colour or expected_length <= length < expected_length + expected_length // count
    is_complete = is_compressed or (has_valid_length and offset + length <= file_size)
    pixels = PixelData(path, syntax, offset, is_compressed, count, shape, allocated, stored, bool(signed))
    return pixels if is_complete and 0 < stored <= allocated else None
