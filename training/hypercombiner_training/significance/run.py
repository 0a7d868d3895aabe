"""One training run of a significance recipe, from findings to a classifier and its card."""

from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from tqdm import trange

from hypercombiner.data.modalities import get_display_name
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import save_model
from hypercombiner.significance import CLASSIFIER_FILE_NAME
from hypercombiner.significance.card import SignificanceCard
from hypercombiner.utils.output_directory import stage_new_files
from hypercombiner.utils.tables import write_csv
from hypercombiner_training.reporting.markdown import format_card_page, format_metrics
from hypercombiner_training.significance.findings import load_findings, require_both_classes
from hypercombiner_training.significance.metrics import compute_metrics, plot_calibration
from hypercombiner_training.significance.recipe import SignificanceRecipe
from hypercombiner_training.significance.selection import ModelSelector

FILE_NAMES = ("calibration.png", "out-of-fold.csv", "significance.md", CLASSIFIER_FILE_NAME)
METHOD = (
    "Metrics are from nested cross-validation by patient, averaged over {seeds} seed(s): for each fold, the "
    "candidates were selected and calibrated on the other folds only. Intervals are from a patient-level "
    "bootstrap. The calibration applies to findings that a radiologist marked, not to arbitrary points or "
    "predicted lesions."
)


def train_significance(
    recipe: SignificanceRecipe, cohort: Path, output_directory: Path, device: torch.device
) -> Path:
    """Cross-validate and fit a classifier, write all of `FILE_NAMES` or none, and return the model file."""
    assert recipe.selection
    (findings, folds), patches = load_findings(recipe, cohort), recipe.model.patches
    require_both_classes(findings.significant, "the cohort")
    with stage_new_files(output_directory, FILE_NAMES) as directory:
        seed_logits = []
        for offset in trange(recipe.selection.seeds, desc="Cross-validating", unit="seed"):
            selector = ModelSelector(recipe, findings, recipe.seed + offset, device)
            seed_logits.append(selector.predict_out_of_fold(folds))
            if offset == 0:
                members, ensemble = selector.select_ensemble(np.arange(len(findings)))
        logits, targets = np.array(seed_logits), findings.significant
        probabilities = expit(logits[:, 0]).mean(axis=0)
        plot_calibration(probabilities, targets, directory / "calibration.png")
        rows = zip(findings.patients, folds, map(int, targets), probabilities.round(4), strict=True)
        columns = "patient", "fold", "significant", "probability"
        write_csv(directory / "out-of-fold.csv", [dict(zip(columns, row, strict=True)) for row in rows])

        patients = sorted(set(map(hash_patient_id, findings.patients)))
        fields = recipe.model.model_dump() | {
            "members": [member.network for member in members],
            "calibration": ensemble.calibration,
            "training_patients": patients,
            "validation_patients": patients,
            "figures": compute_metrics(findings, patches, logits),
        }
        card, path = SignificanceCard.model_validate(fields), directory / CLASSIFIER_FILE_NAME
        save_model(card, ensemble, path)
        channels = [f"{get_display_name(name)} at {mm:g} mm" for name, mm in patches.pixel_mm.items()]
        channels += ["registered to T2W"] if patches.registered else []
        facts = {
            "Findings": findings.describe_size(),
            "Patches": f"{patches.size} x {patches.size}: {', '.join(channels)}",
            f"Selected from {len(recipe.selection.list_candidates())}": "; ".join(map(str, members)),
        }
        metrics = format_metrics(card, METHOD.format(seeds=recipe.selection.seeds))
        path.with_suffix(".md").write_text(format_card_page(card, path, facts, metrics), encoding="utf-8")
    return output_directory / CLASSIFIER_FILE_NAME
