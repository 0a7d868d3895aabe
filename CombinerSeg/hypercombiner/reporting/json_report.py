"""The content of `report.json`, which `report.html` and the DICOM measurement report also use.

Every field is listed explicitly, so that no other patient information can reach a report.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import DCE, RADIOMICS, ZONES, get_display_name
from hypercombiner.inference.result import Result
from hypercombiner.postprocessing.intensities import measure_adc, measure_suv
from hypercombiner.significance.scores import get_significance_sort_key
from hypercombiner.utils.output_directory import Report
from hypercombiner.utils.text import format_list
from hypercombiner.utils.version import __version__

FORMAT_VERSION = 1
REPORT_KIND = "segmentation"
DISCLAIMER = (
    "Research software, not a medical device. It has had almost no validation, and must not be used for "
    "diagnosis or treatment. A negative result does not rule out cancer. No output is a PI-RADS category."
)


def build_report(case: Case, result: Result) -> Report:
    case, rule, zones = result.placed(case), result.rule, result.region.zones
    voxel_ml, radiomics = zones.grid.voxel_ml, result.provenance.radiomics
    volumes = {name: np.count_nonzero(zones.array == label) * voxel_ml for label, name in ZONES.items()}
    inputs: dict[str, Any] = {
        name: {"source": case.sources.get(name, ""), "used_by_rule": name in result.used_inputs}
        for name in (*case.modalities, *(name for name in DCE if name in case.images), *case.evidence)
    }
    if radiomics:
        source = f"from {format_list(map(get_display_name, radiomics['images']))}"
        inputs[RADIOMICS] = {"source": source, "used_by_rule": RADIOMICS in rule.used_inputs}
    if case.zones is not None:
        inputs["zones"] = {"source": case.sources.get("zones", ""), "used_by_rule": True}
    gland_ml, psa = sum(volumes.values()), case.values.get("psa")
    adc, suv = measure_adc(case, result), measure_suv(case, result)
    lesions = [
        asdict(lesion)
        | {"adc": adc.get(lesion.label), "suv": suv.get(lesion.label)}
        | {RADIOMICS: _measure_radiomics(result, lesion.label) if radiomics else None}
        for lesion in result.lesions
    ]
    return {
        "format_version": FORMAT_VERSION,
        "kind": REPORT_KIND,
        "software": f"HyperCombiner {__version__}",
        "disclaimer": DISCLAIMER,
        "gland_volume_ml": _round_floats(gland_ml),
        "zone_volumes_ml": _round_floats(volumes),
        "psa_ng_ml": psa,
        "psa_density_ng_ml2": None if psa is None else _round_floats(psa / gland_ml),
        "case_score": _round_floats(result.case_score),
        "lesions": list(map(_round_floats, lesions)),
        "uncounted_evidence": [_round_floats(asdict(entry)) for entry in result.uncounted_evidence],
        "points": [
            _round_floats({"lps_mm": s.point, "significance": s.value, "significance_note": s.note})
            for s in result.points
        ],
        "edited_by_hand": result.edited,
        "rule": {"words": rule.words(), **rule.to_dict()},
        "inputs": inputs,
        "alignment": result.provenance.alignment,
        "notes": [*filter(None, [rule.note]), *result.provenance.notes],
        RADIOMICS: radiomics and {key: radiomics[key] for key in ("images", "values", "features")},
        "models": result.provenance.models,
        "device": result.provenance.device,
    }


def sort_lesions(report: Report) -> list[Report]:
    """Return the report's lesions in display order. The report itself lists them in label order."""
    return sorted(report["lesions"], key=lambda x: get_significance_sort_key(x["significance"], x["label"]))


def list_distinct_models(report: Report) -> list[Report]:
    """Return each model once, since the lesion model can also be the significance model."""
    models = list(report["models"].values())
    return [model for index, model in enumerate(models) if model not in models[:index]]


def _measure_radiomics(result: Result, label: int) -> Report:
    from hypercombiner.radiomics.shape import shape_features  # Slow to import, and rarely needed.

    shape = shape_features(result.region.paint(result.labels == label))
    return {"high_grade": result.compute_mean_high_grade(label), "shape": shape}


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_round_floats(item) for item in value]
    return round(float(value), 3) if isinstance(value, float) else value
