"""The series that exported objects reference, and the attributes that they inherit from it."""

import copy
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.valuerep import format_number_as_ds

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Grid
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.utils.version import __version__

SOFTWARE = "HyperCombiner"
RESEARCH_LABEL = "RESEARCH, NOT FOR DIAGNOSIS"
MAX_GRID_ERROR_VOXELS = 0.1

_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
# Only the attributes that identify the patient and study are inherited. Required ones are empty if unknown.
_REQUIRED_KEYWORDS = """
    PatientName PatientID PatientBirthDate PatientSex StudyInstanceUID StudyDate StudyTime StudyID
    AccessionNumber ReferringPhysicianName
"""
_OPTIONAL_KEYWORDS = """
    SpecificCharacterSet IssuerOfPatientID IssuerOfPatientIDQualifiersSequence IssuerOfAccessionNumberSequence
    StudyDescription PatientIdentityRemoved DeidentificationMethod DeidentificationMethodCodeSequence
"""


class ExportSourceError(InputError):
    """DICOM objects cannot reference the case's first image. `keyword` names the UID that is invalid."""

    problem: Literal["not_dicom", "geometry", "resampled", "changed", "missing_uid", "inconsistent_uid"]
    keyword: str | None = None


@dataclass(frozen=True, eq=False)
class SourceSeries:
    """The slices of a case's first image, sorted along their normal, and the file that contains each."""

    headers: tuple[SliceHeader, ...]
    files: tuple[Dataset, ...]
    grid: Grid
    """In the files' voxel order, which may differ from the case's."""

    @classmethod
    def from_case(cls, case: Case) -> Self:
        with add_error_context(case.describe_input(case.modalities[0])):
            if not case.headers:
                reason = f"a DICOM export requires the {get_display_name(case.modalities[0])} image as DICOM"
                raise ExportSourceError(reason, problem="not_dicom")
            headers, grid = _stack_headers(case.headers)
            if not _has_same_voxels(grid, case.grid):
                reason = "the image was moved, cropped or resampled, so an export would not match its files"
                raise ExportSourceError(reason, problem="resampled")
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote patient identifiers.
                files = {path: h.read_dataset() for path, h in {h.path: h for h in headers}.items()}
                if any(files[h.path].get("SeriesInstanceUID") != h.series_uid for h in headers):
                    raise ExportSourceError("the files changed after they were loaded", problem="changed")
                _validate_uids(list(files.values()))
        return cls(headers, tuple(files[header.path] for header in headers), grid)

    @cached_property
    def instances(self) -> list[Dataset]:
        """One dataset per file, with only its UIDs: highdicom rejects a malformed name or birth date."""
        empty = dict.fromkeys(_REQUIRED_KEYWORDS.split())
        files = {file.SOPInstanceUID: file for file in self.files}.values()
        return [make_dataset(**empty | {keyword: file.get(keyword) for keyword in _UIDS}) for file in files]

    @cached_property
    def placeholders(self) -> list[Dataset]:
        """One single-frame dataset per slice, numbered from 1 in its UID. `link_derived_image` replaces them.

        highdicom rejects much that scanners write: several multi-frame files in a series, a per-frame
        orientation, or orientations that differ in the last digit.
        """
        first, step = self.headers[0], format_number_as_ds(round(float(self.grid.spacing[0]), 6))
        shared = {element.keyword: element.value for element in self.instances[0]} | {
            "SOPClassUID": uid.MRImageStorage,
            "Modality": "MR",
            "Rows": first.shape[0],
            "Columns": first.shape[1],
            "ImageOrientationPatient": list(map(format_number_as_ds, first.orientation)),
            "PixelSpacing": list(map(format_number_as_ds, first.pixel_spacing)),
            "SliceThickness": step,
            "SpacingBetweenSlices": step,
            "LossyImageCompression": "01" if self.files[0].get("LossyImageCompression") == "01" else "00",
        }
        datasets = [make_dataset(**shared) for _ in self.headers]
        for number, (dataset, header) in enumerate(zip(datasets, self.headers, strict=True), start=1):
            dataset.SOPInstanceUID = f"2.25.{number}"
            dataset.ImagePositionPatient = list(map(format_number_as_ds, header.position))
            dataset.file_meta = FileMetaDataset(make_dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
        return datasets

    def reference_slice(self, index: int) -> Dataset:
        reference = reference_instance(self.files[index])
        if (frame_index := self.headers[index].frame_index) is not None:
            reference.ReferencedFrameNumber = frame_index + 1
        return reference

    def link_derived_image(self, image: Dataset) -> Dataset:
        """Make an image derived from `placeholders` reference the real files, and join their study."""
        frames = image.PerFrameFunctionalGroupsSequence
        references = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
        # Frames may share one item, so read every number before replacing any.
        numbers = [int(reference.ReferencedSOPInstanceUID.rpartition(".")[2]) for reference in references]
        for reference, number in zip(references, numbers, strict=True):
            reference.update(self.reference_slice(number - 1))
        series = image.ReferencedSeriesSequence[0]
        series.ReferencedInstanceSequence = list(map(reference_instance, self.instances))
        image.SourceImageSequence = list(map(reference_instance, self.instances))
        image.BodyPartExamined, image.ContentCreatorName = "PROSTATE", ""
        return self.copy_study_attributes(image)

    def copy_study_attributes(self, dataset: Dataset) -> Dataset:
        inherited = make_dataset(**dict.fromkeys(_REQUIRED_KEYWORDS.split()))
        for keyword in filter(self.files[0].get, (_REQUIRED_KEYWORDS + _OPTIONAL_KEYWORDS).split()):
            inherited.add(copy.deepcopy(self.files[0][keyword]))
        inherited.remove_private_tags()
        dataset.update(inherited)
        return dataset


def make_series_arguments(series_number: int, subject: str) -> dict[str, Any]:
    """Return the highdicom arguments that identify a new series with one instance."""
    return {
        "series_instance_uid": generate_uid(),
        "series_number": series_number,
        "series_description": f"{RESEARCH_LABEL}: {subject}",
        "content_qualification": "RESEARCH",
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "manufacturer": SOFTWARE,
        "manufacturer_model_name": SOFTWARE,
        "software_versions": __version__,
        "device_serial_number": "0",
    }


def generate_uid() -> uid.UID:
    return uid.generate_uid(prefix=None)


def make_dataset(**elements: Any) -> Dataset:
    (dataset := Dataset()).update(elements)  # type: ignore[arg-type]  # pydicom accepts keywords too.
    return dataset


def reference_instance(file: Dataset) -> Dataset:
    return make_dataset(ReferencedSOPClassUID=file.SOPClassUID, ReferencedSOPInstanceUID=file.SOPInstanceUID)


def _stack_headers(headers: tuple[SliceHeader, ...]) -> tuple[tuple[SliceHeader, ...], Grid]:
    """Return the headers sorted along the slice normal, and their grid."""
    if len(headers) < 2 or not all(header.has_geometry for header in headers):
        raise ExportSourceError("a DICOM export requires files that define a 3D geometry", problem="geometry")
    if headers[0].is_mosaic:
        raise ExportSourceError("a DICOM export cannot reference the slices of a mosaic", problem="geometry")
    row_direction, column_direction = np.reshape(headers[0].orientation, (2, 3))
    normal = np.cross(row_direction, column_direction)
    ordered = tuple(sorted(headers, key=lambda header: normal @ header.position))
    first, last, affine = ordered[0], ordered[-1], np.eye(4)
    affine[:3, 0] = normal * (normal @ np.subtract(last.position, first.position)) / (len(ordered) - 1)
    affine[:3, 1:3] = np.column_stack([column_direction, row_direction]) * first.pixel_spacing
    affine[:3, 3] = first.position
    return ordered, Grid((len(ordered), *first.shape), affine)


def _has_same_voxels(stored: Grid, loaded: Grid) -> bool:
    if not stored.voxel_ml:
        return False
    stored, loaded = stored.to_canonical(), loaded.to_canonical()
    error = np.abs(loaded.to_indices(stored.corners) - loaded.to_indices(loaded.corners)).max()
    return stored.shape == loaded.shape and bool(error < MAX_GRID_ERROR_VOXELS)


def _validate_uids(files: list[Dataset]) -> None:
    for keyword in _UIDS:
        values, is_unique = [file.get(keyword) for file in files], keyword == "SOPInstanceUID"
        if not all(value and isinstance(value, str) for value in values):
            reason = f"a DICOM export requires a {keyword} in every source file"
            raise ExportSourceError(reason, problem="missing_uid", keyword=keyword)
        if len(set(values)) != (len(files) if is_unique else 1):
            reason = f"an export requires {'a unique' if is_unique else 'the same'} {keyword} in every file"
            raise ExportSourceError(reason, problem="inconsistent_uid", keyword=keyword)
