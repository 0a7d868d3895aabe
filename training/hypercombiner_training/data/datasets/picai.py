"""The public PI-CAI download as a cohort: a directory with `picai_labels` and the extracted images."""

import json
from pathlib import Path

from hypercombiner.errors import InputError, MissingInputError, add_error_context
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase, LesionFiles

FOLDS = Path(__file__).with_name("picai-folds.csv")
"""The official folds, from DIAGNijmegen/picai_baseline (Apache 2.0)."""
LABELS = "picai_labels"
LESIONS = [f"csPCa_lesion_delineations/human_expert/{name}" for name in ("resampled", "Pooch25")]
ZONES = ["anatomical_delineations/zonal_pz_tz/AI/HeviAI23"]
PROSTATEX_MAPPING = "additional_resources/ProstateX-mapping.json"
SUFFIXES = {"t2w": "t2w", "dwi": "hbv", "adc": "adc"}


def is_picai(root: Path) -> bool:
    return (root / LABELS).is_dir()


def read_picai(root: Path) -> list[CohortCase]:
    """List the cases, which are named `<patient>_<study>`. Images may be up to three directories deep."""
    cases: dict[str, CohortCase] = {}
    for t2w in sorted(path for depth in range(4) for path in root.glob("*/" * depth + "[!.]*_*_t2w.mha")):
        if (name := t2w.name.removesuffix("_t2w.mha")) in cases:
            raise InputError(f"{t2w} duplicates {cases[name].files.images['t2w']}; delete one of them")
        images = {modality: t2w.with_name(f"{name}_{suffix}.mha") for modality, suffix in SUFFIXES.items()}
        files = CaseFiles(images=images, zones=_find_mask(root, ZONES, name))
        lesions = (LesionFiles({"t2w": mask}),) if (mask := _find_mask(root, LESIONS, name)) else ()
        cases[name] = CohortCase(name, files, lesions, patient=name.partition("_")[0])
    if not cases:
        raise MissingInputError(f"{root} has {LABELS} but no *_t2w.mha; extract the images there", name="t2w")
    return sorted(cases.values(), key=lambda case: case.name)


def read_prostatex_patients(root: Path) -> set[str]:
    """Return the PI-CAI IDs of the patients who are also in PROSTATEx."""
    with add_error_context(path := root / LABELS / PROSTATEX_MAPPING):
        try:
            return {case.partition("_")[0] for case in json.loads(path.read_bytes()).values()}
        except (ValueError, AttributeError) as error:
            raise InputError(f"the file is not a valid mapping of case names: {error}") from error


def _find_mask(root: Path, directories: list[str], case: str) -> Path | None:
    return next(filter(Path.exists, (root / LABELS / name / f"{case}.nii.gz" for name in directories)), None)
