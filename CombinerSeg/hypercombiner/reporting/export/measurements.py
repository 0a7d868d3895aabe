"""The measurement report (TID 1500): the values of `report.json`, coded and linked to their segments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import highdicom as hd
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from hypercombiner.data.modalities import MRI
from hypercombiner.reporting.export.source import SOFTWARE, SourceSeries, make_series_arguments
from hypercombiner.reporting.export.structures import ZONE_CODES, Structure, StructureGroup
from hypercombiner.reporting.json_report import list_distinct_models
from hypercombiner.significance.scores import CASE_SCORE_EXPLANATION, get_significance_explanation
from hypercombiner.utils.output_directory import Report
from hypercombiner.utils.version import __version__

_DEVICE_UID = "2.25.266279746032048250762749450890698800835"
_ML, _MM, _NG_ML, _NG_ML2 = (Code(unit, "UCUM", unit) for unit in ("mL", "mm", "ng/mL", "ng/mL2"))
_PSA = codes.LN.ProstateCancerAntigen._replace(meaning="Prostate Specific Antigen")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_QUANTITIES = {
    "adc": (codes.DCM.ApparentDiffusionCoefficient, codes.UCUM.SquareMicrometerPerSecond),
    "suv": (codes.DCM.Suvbw, codes.UCUM.StandardizedUptakeValueBodyWeight),
}
_DERIVATIONS = {
    "mean": codes.SCT.Mean,
    "median": codes.SCT.Median,
    "min": codes.SCT.Minimum,
    "max": codes.SCT.Maximum,
    "p10": codes.SCT._10thPercentileValueOfPopulation,
}


def build_measurement_report(
    source: SourceSeries, report: Report, segmentations: Mapping[StructureGroup, Dataset], series_number: int
) -> Dataset:
    """Return an Enhanced SR. `segmentations` has the anatomy first, and then the lesions if there are any."""
    segments = [
        (structure, segmentation, number)
        for group, segmentation in segmentations.items()
        for number, structure in enumerate(group.structures, start=1)
    ]
    anatomy = [[_code_volume(report["gland_volume_ml"]), *_code_psa(report)]]
    anatomy += [[_code_volume(volume)] for volume in report["zone_volumes_ml"].values()]
    groups = [_build_group(source, *segments[index], values) for index, values in enumerate(anatomy)]
    for segment, lesion in zip(segments[len(anatomy) :], report["lesions"], strict=True):
        side = codes.SCT.Left if lesion["side"] == "left" else codes.SCT.Right
        zone = sr.FindingSite(ZONE_CODES[lesion["zone"]], laterality=side)
        comments = [*lesion["flags"]]
        if lesion["significance"] is not None:
            explanation = get_significance_explanation(report["models"])
            comments.append(f"Significance {lesion['significance']:.2f}. {explanation}")
            comments += filter(None, [lesion["significance_note"]])
        groups.append(_build_group(source, *segment, list(_code_lesion(lesion)), [zone], comments))

    device = sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, name=SOFTWARE, model_name=report["software"])
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    is_mpmri = len(report["inputs"].keys() & MRI) > 1
    procedure = codes.SCT.MultiparametricMRIOfProstate if is_mpmri else codes.LN.MRIUnspecifiedBodyRegion
    content = sr.MeasurementReport(context, procedure, groups, title=codes.DCM.ImagingMeasurementReport)[0]
    evaluations = sr.ContainerContentItem(_EVALUATIONS, relationship_type="CONTAINS")
    evaluations.ContentSequence = sr.ContentSequence(list(map(_code_comment, _list_report_comments(report))))
    content.ContentSequence.append(evaluations)
    evidence = [*source.instances, *segmentations.values()]
    arguments = make_series_arguments(series_number, "measurements")
    document = source.copy_study_attributes(sr.EnhancedSR(evidence, content, is_complete=True, **arguments))
    document.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, for the notes.
    return document


def _build_group(
    source: SourceSeries,
    structure: Structure,
    segmentation: Dataset,
    number: int,
    measurements: Sequence[sr.Measurement],
    sites: Sequence[sr.FindingSite] = (),
    comments: Sequence[str] = (),
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    series_uid = source.files[0].SeriesInstanceUID
    origin: dict[str, Any] = {"source_series": sr.SourceSeriesForSegmentation(series_uid)}
    if structure.type_code == codes.SCT.Prostate:  # Listing every image is slow, and once is enough.
        images = [sr.SourceImageForSegmentation(f.SOPClassUID, f.SOPInstanceUID) for f in source.instances]
        origin = {"source_images": images}
    segment = sr.ReferencedSegment(segmentation.SOPClassUID, segmentation.SOPInstanceUID, number, **origin)
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(hd.UID(structure.uid), structure.name),
        referenced_segment=segment,
        finding_category=structure.category,
        finding_type=structure.type_code,
        finding_sites=[sr.FindingSite(structure.site), *sites],
        algorithm_id=sr.AlgorithmIdentification(SOFTWARE, __version__),
        measurements=measurements,
    )
    group[0].ContentSequence.extend(list(map(_code_comment, comments)))
    return group


def _code_volume(volume_ml: float) -> sr.Measurement:
    method = codes.DCM.SumOfSegmentedVoxelMethodForVolume
    return sr.Measurement(codes.SCT.Volume, volume_ml, _ML, method=method)


def _code_psa(report: Report) -> Iterator[sr.Measurement]:
    if report["psa_ng_ml"] is not None:
        yield sr.Measurement(_PSA, report["psa_ng_ml"], _NG_ML)
        yield sr.Measurement(codes.LN.ProstateSpecificAntigenDensity, report["psa_density_ng_ml2"], _NG_ML2)


def _code_lesion(lesion: Report) -> Iterator[sr.Measurement]:
    maximum = codes.SCT.Maximum
    yield _code_volume(lesion["volume_ml"])
    yield sr.Measurement(codes.SCT.Diameter, lesion["largest_diameter_mm"], _MM, derivation=maximum)
    yield sr.Measurement(codes.SCT.LongAxis, lesion["axial_diameter_mm"], _MM)
    yield sr.Measurement(codes.DCM.Probability, lesion["confidence"], codes.UCUM.NoUnits, derivation=maximum)
    for name, (quantity, unit) in _QUANTITIES.items():
        for statistic, value in (lesion[name] or {}).items():
            yield sr.Measurement(quantity, value, unit, derivation=_DERIVATIONS[statistic])


def _code_comment(text: str) -> sr.TextContentItem:
    return sr.TextContentItem(codes.DCM.Comment, text, relationship_type="CONTAINS")


def _list_report_comments(report: Report) -> Iterator[str]:
    yield report["disclaimer"]
    yield f"Lesions: {len(report['lesions']) or 'none detected'}."
    yield f"Rule (threshold {report['rule']['threshold']}): {report['rule']['words']}"
    yield "Probability is the maximum output of the rule in a lesion. It is not a calibrated cancer risk."
    if report["edited_by_hand"]:
        yield "The lesion contours were edited manually."
    yield from report["notes"]
    if report["case_score"] is not None:
        yield f"Case score {report['case_score']:.2f}. {CASE_SCORE_EXPLANATION}"
    for model in list_distinct_models(report):
        yield f"Model {model['name']}, SHA-256 {model['sha256']}. {model['limits']}".rstrip()
