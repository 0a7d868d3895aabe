"""Read the header of each slice in a DICOM file, without its pixels."""

import re
import struct
import zlib
from dataclasses import dataclass, field, replace
from datetime import datetime

import pydicom
from pydicom import uid

from hypercombiner.errors import FileAccessError, add_error_context
from hypercombiner.io.dicom import vendors
from hypercombiner.io.dicom.files import ZIP_ERRORS, SourceFile, get_file_size
from hypercombiner.io.dicom.multiframe import get_frame_tags, get_mosaic_tiles
from hypercombiner.io.dicom.pixels import PixelData, locate_pixels
from hypercombiner.io.dicom.tags import PIXEL_DATA, Tags, has_dicom_signature, read_file_meta

PARSE_ERRORS = (ValueError, LookupError, OverflowError, RecursionError, struct.error, zlib.error, *ZIP_ERRORS)
_MR_CLASSES = (uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage)
_PET_CLASSES = (uid.PositronEmissionTomographyImageStorage, uid.EnhancedPETImageStorage)
_PET_AND_CT_CLASSES = (*_PET_CLASSES, uid.CTImageStorage, uid.EnhancedCTImageStorage)
_DERIVED_CLASSES = (uid.SegmentationStorage, uid.ParametricMapStorage, uid.RTDoseStorage)
# The tag and value of an enhanced file for each code in a classic Scanning Sequence or Scan Options.
_TECHNIQUE_TAGS = {
    "SE": ("EchoPulseSequence", "SPIN"),
    "GR": ("EchoPulseSequence", "GRADIENT"),
    "EP": ("EchoPlanarPulseSequence", "YES"),
    "IR": ("InversionRecovery", "YES"),
    "FS": ("SpectrallySelectedSuppression", "FAT"),
}
_INITIAL_READ_BYTES = 1 << 17  # enough for nearly any classic header
_MAX_HEADER_BYTES = 1 << 28


@dataclass(frozen=True, slots=True)
class SliceHeader:
    """The tags needed to select and position one slice. Lengths are in mm, and sequence times in ms."""

    path: SourceFile
    pixels: PixelData
    patient_id: str = field(repr=False)
    study_uid: str
    study_date: str
    series_uid: str
    series_number: int
    instance_uid: str
    instance_number: int | None  # in an enhanced file, the frame's position in its stack
    acquisition_number: int | None
    description: str = field(repr=False)
    frame_of_reference: str
    modality: str
    manufacturer: str
    field_strength: float | None  # tesla
    image_type: frozenset[str]
    technique: frozenset[str]  # Scanning Sequence, Scan Options, and 2D or 3D
    sequence_name: str
    repetition_time: float | None
    echo_time: float | None
    flip_angle: float | None
    b_value: float | None
    gradient: tuple[float, ...]
    acquisition_time: datetime | None
    temporal_position: int | None
    trigger_time: float | None
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]  # between rows, between columns
    nominal_slice_spacing: float | None  # Both nominal values are used only to detect missing slices.
    nominal_slice_count: int | None
    shape: tuple[int, int]
    rescale: tuple[float, float]  # slope, intercept
    signal_scale: float  # Divide by it to compare the signal of two scans.
    units: str  # PET only, like the next two
    suv_type: str
    corrections: frozenset[str]
    is_colour: bool
    is_lossy: bool
    frame_index: int | None = None  # in a multi-frame file, from 0
    tile_origin: tuple[int, int] | None = None  # the first row and column within a mosaic

    @property
    def has_geometry(self) -> bool:
        return (len(self.position), len(self.orientation), len(self.pixel_spacing)) == (3, 6, 2)

    @property
    def is_mosaic(self) -> bool:
        return self.tile_origin is not None

    @property
    def is_multi_frame(self) -> bool:
        return self.frame_index is not None or self.is_mosaic

    @property
    def label(self) -> str:
        """The file and frame, for error messages."""
        return str(self.path) if self.frame_index is None else f"frame {self.frame_index + 1} of {self.path}"

    def read_dataset(self) -> pydicom.Dataset:
        """Read every tag of the file except the pixels. The result identifies the patient."""
        with add_error_context(str(self.path)), self.path.open("rb") as file:
            return pydicom.dcmread(file, stop_before_pixels=True, force=True)


@dataclass(frozen=True)
class DamagedFile:
    """A file that is, or may be, a corrupt image. `series_uid` is whatever could still be read of it."""

    path: SourceFile
    series_uid: str = ""
    may_be_mri: bool = True
    is_incomplete: bool = False
    """Whether the parsed bytes ended before the pixel data, so that reading more of the file may help."""


def is_dicom(path: SourceFile) -> bool:
    try:
        with path.open("rb") as file:
            return has_dicom_signature(file.read(132))
    except (OSError, *ZIP_ERRORS):
        return False


def read_first_header(path: SourceFile) -> SliceHeader | DamagedFile | None:
    result = read_headers(path)
    return next(iter(result), None) if isinstance(result, list) else result


def read_headers(path: SourceFile) -> list[SliceHeader] | DamagedFile | None:
    """Return one header per slice: an empty list for DICOM that is not a scan, and None for other files."""
    try:
        with path.open("rb") as file:
            if not has_dicom_signature(data := file.read(_INITIAL_READ_BYTES)):
                return None
            size = get_file_size(path)
            while isinstance(result := _parse_file(path, data, size), DamagedFile) and result.is_incomplete:
                if len(data) >= _MAX_HEADER_BYTES or not (more := file.read(7 * len(data))):
                    break
                data += more
            return result
    except FileNotFoundError:
        return None
    except OSError as error:  # Skipping the file could silently drop a whole series.
        raise FileAccessError(f"cannot read {path}: {error.strerror or error}", errno=error.errno) from None
    except PARSE_ERRORS:
        return DamagedFile(path)


def _parse_file(path: SourceFile, data: bytes, file_size: int) -> list[SliceHeader] | DamagedFile | None:
    """Parse `data`, the leading bytes of a file. The result is as in `read_headers`."""
    meta, tags = read_file_meta(data)
    syntax = meta.get_text("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        file_size = len(tags.data)
    try:
        tags.parse_elements(file_size, stop_tag=PIXEL_DATA)
        pixels = locate_pixels(path, tags, syntax, file_size)
    except (struct.error, ValueError):
        pixels = None
    sop_class = meta.get_text("MediaStorageSOPClassUID") or tags.get_text("SOPClassUID")
    series_uid = tags.get_text("SeriesInstanceUID")
    if sop_class in _DERIVED_CLASSES:
        return []
    if pixels is None and not sop_class and data[128:132] != b"DICM":
        return None  # Only its first bytes resembled a data set without a preamble.
    if pixels is None:
        may_be_mri = any(mr_class.startswith(sop_class) for mr_class in _MR_CLASSES)
        is_scan = may_be_mri or sop_class in _PET_AND_CT_CLASSES
        return DamagedFile(path, series_uid, may_be_mri, is_incomplete=True) if is_scan else []
    if not re.fullmatch(r"[!-~]+", series_uid):
        return DamagedFile(path)
    modality = "MR" if sop_class in _MR_CLASSES else tags.get_text("Modality")
    return _split_slices(tags, pixels, modality, is_enhanced=sop_class in _MR_CLASSES[1:])


def _split_slices(tags: Tags, pixels: PixelData, modality: str, *, is_enhanced: bool) -> list[SliceHeader]:
    """Return a header per frame or tile, or one header without a position if theirs are unknown."""
    if len(frames := get_frame_tags(tags)) == pixels.frame_count:
        return [_create_header(frame, pixels, modality, index) for index, frame in enumerate(frames)]
    header = _create_header(tags, pixels, modality, None)
    if is_enhanced or pixels.frame_count > 1:
        return [replace(header, frame_index=0, position=())]
    if not header.image_type & {"MOSAIC", "VFRAME"}:
        return [header]
    if tiles := get_mosaic_tiles(tags, pixels.shape):
        return [replace(header, instance_number=None, **tile._asdict()) for tile in tiles]
    return [replace(header, tile_origin=(0, 0), position=())]


def _create_header(tags: Tags, pixels: PixelData, modality: str, frame_index: int | None) -> SliceHeader:
    get_text, get_codes = tags.get_text, tags.get_codes
    get_number, get_integer = tags.get_number, tags.get_integer
    is_mri = modality == "MR"
    image_type, instance_number = get_codes("ImageType"), get_integer("InstanceNumber")
    technique = get_codes("ScanningSequence") | get_codes("ScanOptions") | get_codes("MRAcquisitionType")
    if frame_index is not None:
        instance_number = get_integer("InStackPositionNumber", "UL")
        image_type = (get_codes("FrameType") or image_type) | get_codes("AcquisitionContrast")
        technique |= {code for code, (key, value) in _TECHNIQUE_TAGS.items() if get_text(key) == value}
    if is_mri and not vendors.is_magnitude(tags):
        image_type |= {"PHASE"}
    spacing, rescale = get_number("SpacingBetweenSlices"), _get_rescale(tags, is_mri)
    b_value = vendors.get_b_value(tags) if is_mri else None
    has_palette = get_text("PhotometricInterpretation") == "PALETTE COLOR"
    return SliceHeader(
        path=pixels.path,
        pixels=pixels,
        patient_id=tags.decode_text("PatientID"),
        study_uid=get_text("StudyInstanceUID"),
        study_date=get_text("StudyDate"),
        series_uid=get_text("SeriesInstanceUID"),
        series_number=get_integer("SeriesNumber") or 0,
        instance_uid=get_text("SOPInstanceUID"),
        instance_number=instance_number,
        acquisition_number=get_integer("FrameAcquisitionNumber", "US") or get_integer("AcquisitionNumber"),
        description=tags.decode_text("SeriesDescription"),
        frame_of_reference=get_text("FrameOfReferenceUID"),
        modality=modality,
        manufacturer=get_text("Manufacturer"),
        field_strength=get_number("MagneticFieldStrength"),
        image_type=image_type,
        technique=technique,
        sequence_name=get_text("SequenceName") or get_text("PulseSequenceName"),
        repetition_time=get_number("RepetitionTime"),
        echo_time=get_number("EchoTime") or get_number("EffectiveEchoTime", "FD"),
        flip_angle=get_number("FlipAngle"),
        b_value=b_value,
        gradient=vendors.get_gradient(tags) if b_value else (),
        acquisition_time=_get_acquisition_time(tags),
        temporal_position=get_integer("TemporalPositionIndex", "UL")
        or get_integer("TemporalPositionIdentifier"),
        trigger_time=get_number("TriggerTime"),
        position=tags.get_numbers("ImagePositionPatient"),
        orientation=tags.get_numbers("ImageOrientationPatient"),
        pixel_spacing=tags.get_numbers("PixelSpacing"),
        nominal_slice_spacing=spacing and max(abs(spacing), get_number("SliceThickness") or 0),
        nominal_slice_count=vendors.get_slice_count(tags) if is_mri else None,
        shape=pixels.shape,
        rescale=rescale,
        signal_scale=vendors.get_signal_scale(tags, rescale[0]),
        units=get_text("Units").upper(),
        suv_type=get_text("SUVType").upper(),
        corrections=get_codes("CorrectedImage"),
        is_colour=has_palette or (get_integer("SamplesPerPixel", "US") or 1) > 1,
        is_lossy=get_text("LossyImageCompression") == "01",
        frame_index=frame_index,
    )


def _get_rescale(tags: Tags, is_mri: bool) -> tuple[float, float]:
    """Return the rescale or else a real-world mapping, never both: each starts from the stored values."""
    rescale = tags.get_number("RescaleSlope") or 1, tags.get_number("RescaleIntercept") or 0
    if is_mri and rescale == (1, 0):
        mapping, *_ = tags.get_items("RealWorldValueMappingSequence") or [tags]
        if slope := mapping.get_number("RealWorldValueSlope", "FD"):
            return slope, mapping.get_number("RealWorldValueIntercept", "FD") or 0
    return rescale


def _get_acquisition_time(tags: Tags) -> datetime | None:
    timestamp, time = tags.get_text("FrameAcquisitionDateTime"), tags.get_text("AcquisitionTime")
    if timestamp or not time:
        timestamp = timestamp or tags.get_text("AcquisitionDateTime")
        date, time = timestamp[:8], timestamp[8:]
    else:
        date = tags.get_text("AcquisitionDate") or tags.get_text("StudyDate") or "19000101"
    try:
        return datetime.fromisoformat(f"{date}T{time}").replace(tzinfo=None)
    except ValueError:
        return None
