"""Write a result's maps, reports and DICOM exports."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypercombiner.data.case import Case
from hypercombiner.data.volume import Volume
from hypercombiner.inference.result import Result
from hypercombiner.io.images import write_image
from hypercombiner.postprocessing.uncounted_evidence import UNCOUNTED_EVIDENCE_EXPLANATION
from hypercombiner.reporting.json_report import REPORT_KIND, build_report, list_distinct_models, sort_lesions
from hypercombiner.reporting.slices import SUV_WINDOW, SliceRenderer
from hypercombiner.reporting.templating import render_template
from hypercombiner.significance.scores import CASE_SCORE_EXPLANATION, get_significance_explanation
from hypercombiner.utils.output_directory import Report, stage_results, write_report

MAX_ILLUSTRATED_LESIONS = 12
OVERVIEW_SLICE_COUNT = 6


def write_results(case: Case, result: Result, out: Path | str, exports: Collection[str] = ()) -> Report:
    """Write the maps on the case's grid, and both reports, to the directory `out`. Return the JSON report.

    `exports` names the DICOM objects to add, from `export.EXPORT_FORMATS`.
    """
    case, paint = result.placed(case), result.region.paint
    maps = {
        "probability": paint(result.probability),
        "lesions": paint(result.labels),
        "zones": result.region.zones,
        **{f"evidence_{name}": paint(values) for name, values in result.evidence.items()},
    }
    if result.high_grade is not None and result.grades is not None:
        maps |= {"radiomics_high_grade": paint(result.high_grade), "radiomics_grade": paint(result.grades)}

    with stage_results(Path(out), REPORT_KIND) as directory, ThreadPoolExecutor(2) as pool:

        def write_map(name: str, volume: Volume) -> None:
            write_image(volume.embed(case.grid), directory / f"{name}.nii.gz")

        futures = [pool.submit(write_map, name, volume) for name, volume in maps.items()]
        report = build_report(case, result)
        (directory / "report.html").write_text(render_html_report(report, case, result), encoding="utf-8")
        report["exports"] = {}
        if exports:
            from hypercombiner.reporting.export.writer import write_exports  # Imports highdicom.

            report["exports"] = write_exports(case, result, report, exports, directory)
        for future in futures:
            future.result()
        return write_report(directory, report)


def render_html_report(report: Report, case: Case, result: Result) -> str:
    """Return `report.html`: one self-contained page without scripts."""
    renderer = SliceRenderer(case, result)
    lesions = sort_lesions(report)
    labels = [lesion["label"] for lesion in lesions[:MAX_ILLUSTRATED_LESIONS]]
    lesion_indices = {label: renderer.find_largest_slice(label) for label in labels}
    overview_indices = renderer.select_overview_slices(OVERVIEW_SLICE_COUNT)
    slices = {index: renderer.render_slice(index) for index in {*lesion_indices.values(), *overview_indices}}
    return render_template(
        "reporting/html_report.html",
        report=report,
        suv_window=SUV_WINDOW,
        sorted_lesions=lesions,
        models=list_distinct_models(report),
        case_score_explanation=CASE_SCORE_EXPLANATION,
        significance_explanation=get_significance_explanation(report["models"]),
        uncounted_evidence_explanation=UNCOUNTED_EVIDENCE_EXPLANATION,
        evidence_names=list(result.evidence),
        has_grades=result.high_grade is not None,
        lesion_slices={label: slices[index] for label, index in lesion_indices.items()},
        overview_slices=[slices[index] for index in overview_indices],
    )
