"""`hypercombiner segment`, `demo` and `radiomics predict`."""

import math
from argparse import Namespace
from pathlib import Path

from hypercombiner.batch.config import CaseLoader
from hypercombiner.batch.jobs import create_runner
from hypercombiner.batch.segmentation import Segmenter
from hypercombiner.cli.arguments import parse_case_files, parse_inference_config
from hypercombiner.cli.output import make_argument_error
from hypercombiner.cli.rule_arguments import parse_rule
from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.phantom import make_phantom
from hypercombiner.errors import MissingInputError
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.images import write_image
from hypercombiner.reporting.export import EXPORT_FORMATS, validate_export_formats
from hypercombiner.reporting.json_report import sort_lesions
from hypercombiner.utils.filesystem import write_atomically
from hypercombiner.utils.output_directory import Report

MAX_POINT_DISTANCE_MM = 1e5


def run_segment(args: Namespace) -> int:
    config, files = parse_inference_config(args), parse_case_files(args)
    segmenter = parse_segmenter(args, config)
    if not (files.dicom or files.images):
        raise MissingInputError("give a DICOM study, or images with --t2w, --dwi and --adc", name="images")
    _print_report(segmenter.segment_files(files, lambda: create_runner(config), args.out), args.out)
    return 0


def run_demo(args: Namespace) -> int:
    config = parse_inference_config(args)
    segmenter, phantom = parse_segmenter(args, config), make_phantom()
    report = segmenter.segment_case(phantom.case, lambda: create_runner(config), args.out)
    for name, image in {**phantom.case.images, "pet": phantom.pet}.items():
        if not (path := args.out / "simulated" / f"{name}.nii.gz").exists():
            with write_atomically(path) as temporary_path:
                write_image(image, temporary_path)
    _print_report(report, args.out)
    return 0


def parse_segmenter(args: Namespace, config: InferenceConfig) -> Segmenter:
    names = [name.strip().lower() for item in args.export or () for name in item.split(",")]
    exports = validate_export_formats(e for n in names for e in (EXPORT_FORMATS if n == "all" else [n]))
    rule, points = parse_rule(args), tuple(map(tuple, args.point or ()))
    for point in points:
        if not math.hypot(*point) < MAX_POINT_DISTANCE_MM:
            raise make_argument_error("point", point, "expected a position in the patient, in LPS mm")
    loader = CaseLoader(args.pet_registered, config.find_extra_images(), args.trust_kinds)
    return Segmenter(loader, rule, exports, points)


def _print_report(report: Report, output_directory: Path) -> None:
    rows = [(get_display_name(name), entry["source"]) for name, entry in report["inputs"].items()]
    rows += [("Note", note) for note in report["notes"]]
    rows += [("Rule", report["rule"]["words"]), ("Gland", f"{report['gland_volume_ml']:.1f} mL")]
    if (density := report["psa_density_ng_ml2"]) is not None:
        rows += [("PSA", f"{report['psa_ng_ml']:g} ng/mL, density {density:.2f} ng/mL/mL")]
    if report["case_score"] is not None:
        rows += [("Case", f"score {report['case_score']:.2f} (probability of significant cancer)")]
    lesion_rows = [(f"Lesion {lesion['label']}", _describe_lesion(lesion)) for lesion in sort_lesions(report)]
    rows += lesion_rows or [("Lesions", "none detected")]
    rows += [("Uncounted", _describe_uncounted_evidence(entry)) for entry in report["uncounted_evidence"]]
    for point in report["points"]:
        rows += [("Point", "{:g}, {:g}, {:g}: ".format(*point["lps_mm"]) + _describe_significance(point))]
    for title, text in [*rows, ("Report", output_directory / "report.html")]:
        print(f"{title:<9} {text}")
    print("For research use only. Not validated for clinical use.")


def _describe_lesion(lesion: Report) -> str:
    template = "{side} {zone} zone ({sector}), {volume_ml:.2f} mL, {largest_diameter_mm:.0f} mm, "
    text = template.format_map(lesion) + _describe_significance(lesion)
    return "; ".join([text, *["crosses the midline"] * lesion["crosses_midline"], *lesion["flags"]])


def _describe_uncounted_evidence(entry: Report) -> str:
    template = " evidence up to {peak_evidence:.2f}, {side} {zone} zone ({sector}), {volume_ml:.2f} mL"
    return "; ".join([get_display_name(entry["input"]) + template.format_map(entry), *entry["flags"]])


def _describe_significance(entry: Report) -> str:
    value, note = entry["significance"], entry["significance_note"]
    text = "significance not scored" if value is None else f"significance {value:.2f}"
    return f"{text} ({note})" if note else text
