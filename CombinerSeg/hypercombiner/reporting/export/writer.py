"""Write the DICOM files of each export format."""

import warnings
from collections.abc import Collection
from pathlib import Path

from hypercombiner.data.case import Case
from hypercombiner.inference.result import Result
from hypercombiner.reporting.export import validate_export_formats
from hypercombiner.reporting.export.images import build_parametric_map, build_segmentation
from hypercombiner.reporting.export.measurements import build_measurement_report
from hypercombiner.reporting.export.rtstruct import build_structure_set
from hypercombiner.reporting.export.source import SourceSeries
from hypercombiner.reporting.export.structures import build_anatomy_group, build_lesion_group
from hypercombiner.utils.output_directory import Report

# Series numbers, far above those that a scanner assigns.
_ZONES, _LESIONS, _CONTOURS, _PROBABILITY, _MEASUREMENTS = range(9901, 9906)


def write_exports(
    case: Case, result: Result, report: Report, formats: Collection[str], directory: Path
) -> dict[str, str]:
    """Write each object as `<content>.<format>.dcm`, and return each file's format by file name."""
    source, formats = SourceSeries.from_case(case), validate_export_formats(formats)
    anatomy, lesions = build_anatomy_group(result, source.grid), build_lesion_group(result, source.grid)
    datasets, segments = {}, {}
    with warnings.catch_warnings(action="ignore"):  # A warning about a malformed name or date quotes it.
        if "seg" in formats:
            datasets["zones.seg"] = segments[anatomy] = build_segmentation(source, anatomy, _ZONES)
        if "seg" in formats and lesions.structures:  # A Segmentation must have at least one segment.
            datasets["lesions.seg"] = segments[lesions] = build_segmentation(source, lesions, _LESIONS)
        if "sr" in formats:
            datasets["measurements.sr"] = build_measurement_report(source, report, segments, _MEASUREMENTS)
        if "rtstruct" in formats:
            datasets["contours.rtstruct"] = build_structure_set(source, [anatomy, lesions], _CONTOURS)
        if "pmap" in formats:
            probability = result.region.paint(result.probability).embed(source.grid).array
            datasets["probability.pmap"] = build_parametric_map(source, probability, _PROBABILITY)
        for stem, dataset in datasets.items():
            dataset.save_as(directory / f"{stem}.dcm", enforce_file_format=True)
    return {f"{stem}.dcm": stem.partition(".")[2] for stem in datasets}
