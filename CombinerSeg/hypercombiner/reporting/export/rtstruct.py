"""The RT Structure Set, which fusion biopsy and treatment planning systems import."""

from collections.abc import Iterator
from datetime import datetime

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid

from hypercombiner.data.volume import Array
from hypercombiner.reporting.export import source as dicom
from hypercombiner.reporting.export.contours import trace_polygons
from hypercombiner.reporting.export.source import SourceSeries, make_dataset
from hypercombiner.reporting.export.structures import Structure, StructureGroup

_STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, the customary class of a study.
_ROI_SEQUENCES = ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence")


def build_structure_set(source: SourceSeries, groups: list[StructureGroup], series_number: int) -> Dataset:
    first, now = source.files[0], datetime.now()
    dataset = hd.SOPClass(
        study_instance_uid=first.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,  # An explicit VR limits a contour to 64 kB.
        **dicom.make_series_arguments(series_number, "contours"),
    )
    images = list(map(source.reference_slice, range(len(source.files))))
    series = make_dataset(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
    study = make_dataset(ReferencedSOPClassUID=_STUDY_CLASS_UID, RTReferencedSeriesSequence=[series])
    study.ReferencedSOPInstanceUID = first.StudyInstanceUID
    frame = make_dataset(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset.FrameOfReferenceUID = first.FrameOfReferenceUID
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.OperatorsName = dataset.PositionReferenceIndicator = ""
    dataset.StructureSetLabel, dataset.StructureSetName = "RESEARCH", dicom.SOFTWARE
    dataset.StructureSetDescription, dataset.ApprovalStatus = dicom.RESEARCH_LABEL, "UNAPPROVED"
    dataset.StructureSetDate, dataset.StructureSetTime = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
    dataset.update(dicom.make_dataset(**{keyword: [] for keyword in _ROI_SEQUENCES}))
    for group in groups:
        for structure in group.structures:
            if contours := list(_build_contours(source, group.get_mask(structure))):
                _add_roi(dataset, structure, group.algorithm_type, contours)
    return source.copy_study_attributes(dataset)


def _add_roi(dataset: Dataset, structure: Structure, algorithm_type: str, contours: list[Dataset]) -> None:
    number = len(dataset.StructureSetROISequence) + 1
    roi = make_dataset(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
        ROIName=structure.name,
        ROIDescription=structure.description or structure.name,
        ROIGenerationAlgorithm=algorithm_type,
    )
    observation = make_dataset(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIIdentificationCodeSequence=[hd.sr.CodedConcept.from_code(structure.type_code)],
        # A lesion has no type, because GTV would declare it a tumour and a treatment target.
        RTROIInterpretedType="ORGAN" if structure.site == structure.type_code else "",
        ROIInterpreter="",
    )
    outline = make_dataset(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
    outline.ContourSequence = contours
    dataset.StructureSetROISequence.append(roi)
    dataset.ROIContourSequence.append(outline)
    dataset.RTROIObservationsSequence.append(observation)


def _build_contours(source: SourceSeries, mask: Array) -> Iterator[Dataset]:
    in_plane_axes = source.grid.affine[:3, 1:3].T
    for index in np.flatnonzero(mask.any(axis=(1, 2))).tolist():
        for polygon in trace_polygons(mask[index]):
            points = source.headers[index].position + polygon @ in_plane_axes
            yield make_dataset(
                ContourImageSequence=[source.reference_slice(index)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=points.round(5).ravel().tolist(),
            )
