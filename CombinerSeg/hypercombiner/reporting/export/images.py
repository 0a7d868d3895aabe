"""The exports that contain voxels: Segmentations and the Parametric Map."""

from inspect import signature
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes

from hypercombiner.data.volume import Array
from hypercombiner.reporting.export import source as dicom
from hypercombiner.reporting.export.source import SourceSeries, make_dataset
from hypercombiner.reporting.export.structures import StructureGroup
from hypercombiner.utils.version import __version__

_CONTENT_LABELS: dict[str, Any] = {"content_label": "RESEARCH", "content_description": dicom.RESEARCH_LABEL}


def build_segmentation(source: SourceSeries, group: StructureGroup, series_number: int) -> Dataset:
    """Return a BINARY Segmentation, the type that most viewers read."""
    family = codes.DCM.ArtificialIntelligence
    algorithm = hd.AlgorithmIdentificationSequence(dicom.SOFTWARE, family, __version__)
    segments = []
    for number, structure in enumerate(group.structures, start=1):
        segment = hd.seg.SegmentDescription(
            number,
            structure.name,
            structure.category,
            structure.type_code,
            group.algorithm_type,
            algorithm,
            tracking_uid=structure.uid,
            tracking_id=structure.name,
            anatomic_regions=[structure.site],
            display_color=hd.color.CIELabColor.from_rgb(*structure.colour),
        )
        segment.SegmentDescription = structure.description or structure.name
        segments.append(segment)
    # Pass the label map itself if possible, since one mask for each of many lesions would exhaust the memory.
    is_label_map = all(s.labels == (number,) for number, s in enumerate(group.structures, start=1))
    voxels = group.labels if is_label_map else np.stack(list(map(group.get_mask, group.structures)), axis=-1)
    arguments = _CONTENT_LABELS | dicom.make_series_arguments(series_number, group.subject)
    image = hd.seg.Segmentation(source.placeholders, voxels, "BINARY", segments, **arguments)
    return source.link_derived_image(image)


def build_parametric_map(source: SourceSeries, probability: Array, series_number: int) -> Dataset:
    """Store `probability` as float32, so that each value is exactly the one that was thresholded."""
    mapping = hd.pm.RealWorldValueMapping(
        "Probability",
        "Output of the rule, not a calibrated cancer risk",
        codes.UCUM.NoUnits,
        (0.0, 1.0),
        slope=1,
        intercept=0,
        quantity_definition=codes.DCM.Probability,
    )
    image = hd.pm.ParametricMap(
        source.placeholders,
        probability.astype(np.float32, copy=False),
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        **_CONTENT_LABELS
        | _make_window_arguments()
        | dicom.make_series_arguments(series_number, "probability"),
    )
    _sort_frames_along_normal(image)
    for frame, placeholder in zip(image.PerFrameFunctionalGroupsSequence, source.placeholders, strict=True):
        frame.DerivationImageSequence = [_make_derivation(placeholder)]  # highdicom 0.27 leaves it empty.
    shared = image.SharedFunctionalGroupsSequence[0]
    shared.FrameVOILUTSequence[0].VOILUTFunction = "LINEAR_EXACT"
    # Optional in DICOM, but dcmqi, which 3D Slicer uses to read these maps, crashes without it.
    prostate = hd.sr.CodedConcept.from_code(codes.SCT.Prostate)
    shared.FrameAnatomySequence = [make_dataset(AnatomicRegionSequence=[prostate], FrameLaterality="U")]
    return source.link_derived_image(image)


def _make_derivation(source_image: Dataset) -> Dataset:
    reference, to_concept = dicom.reference_instance(source_image), hd.sr.CodedConcept.from_code
    reference.PurposeOfReferenceCodeSequence = [to_concept(codes.DCM.SourceImageForImageProcessingOperation)]
    reference.SpatialLocationsPreserved = "YES"
    derivation = to_concept(codes.DCM.ImageProcessing)
    return make_dataset(DerivationCodeSequence=[derivation], SourceImageSequence=[reference])


def _make_window_arguments() -> dict[str, Any]:
    """Return a window from 0 to 1. Slicer's highdicom 0.27 accepts only the deprecated arguments."""
    if "voi_lut_transformations" in signature(hd.pm.ParametricMap).parameters:
        return {"voi_lut_transformations": [hd.VOILUTTransformation(0.5, 1.0)]}
    return {"window_center": 0.5, "window_width": 1.0}


def _sort_frames_along_normal(image: Dataset) -> None:
    """Reorder the frames for dcmqi, which stacks them as stored and would swap the apex and the base."""
    frames = image.PerFrameFunctionalGroupsSequence
    cosines = image.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence[0].ImageOrientationPatient
    positions = np.array([frame.PlanePositionSequence[0].ImagePositionPatient for frame in frames])
    order = np.argsort(positions @ np.cross(cosines[:3], cosines[3:]))
    image.FloatPixelData = np.frombuffer(image.FloatPixelData, "<f4").reshape(len(order), -1)[order].tobytes()
    image.PerFrameFunctionalGroupsSequence = [frames[index] for index in order]
    for number, frame in enumerate(image.PerFrameFunctionalGroupsSequence, start=1):
        frame.FrameContentSequence[0].DimensionIndexValues = number
