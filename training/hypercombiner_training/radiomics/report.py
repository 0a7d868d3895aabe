"""The reports of a radiomics training run: the Markdown model card, the ROC plot and per-case metrics."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from hypercombiner.data.modalities import get_display_name
from hypercombiner.radiomics.model import RadiomicsModel
from hypercombiner.utils.tables import write_csv
from hypercombiner_training.radiomics.grade_metrics import GRADE_AFTER_DETECTION, GRADE_ALONE
from hypercombiner_training.radiomics.metrics import FALSE_POSITIVE_RATES, Comparison, average_by_patient
from hypercombiner_training.reporting.markdown import format_card_page, format_table

type MetricTable = Mapping[str, Mapping[str, float]]

LISTED_FEATURE_COUNT = 20
NO_GRADE_NOTE = "The grade classifier was not clearly better than chance, so this model predicts no grade."
DETECTION_METHOD = (
    "Metrics are out of fold and averaged over patients. A patient's features, hyperparameters and "
    "classifier come from the other folds, and the threshold from those folds' out-of-fold scores. The first "
    "row is the saved model, because the recipe lists it first. Maps are scored at the scan's voxels inside "
    "the gland. *AUC with margin*, sensitivity and specificity exclude small foci and benign voxels near a "
    "tumour. *AUC without margin* and Dice include every voxel. The 95% interval is a patient-level "
    "bootstrap of the AUC with margin. *Flagged without tumour* is the fraction of the gland that reaches "
    "the threshold in patients with no tumour."
)
PUBLISHED_RESULTS = (
    "Chan et al. (EJNMMI Research, 2023) report a voxel-level AUC of 0.890 with the margin, a sensitivity of "
    "0.842 and a specificity of 0.804. They used PSMA PET, T2W, ADC and DCE, with histology from 19 other "
    "patients, so the results are not directly comparable."
)
GRADE_METHOD = (
    "High grade is grade group 3 or higher. Metrics are out of fold, on ground-truth tumour voxels, with "
    "equal weight per patient. For the grade alone, chance is a balanced accuracy of 0.5. After detection, "
    "an undetected voxel counts as an error."
)


def format_radiomics_card(model: RadiomicsModel, model_file: Path) -> str:
    card = model.card
    stride = " x ".join(map(str, card.stride[::-1]))
    hyperparameters = [f"`{name}` {value:.3g}" for name, value in card.tuned.items()]
    facts = {
        "Patients": f"{len(card.training_patients)}, of whom {card.patients_with_tumour} have a tumour "
        "larger than a small focus",
        "Inputs": ", ".join([*map(get_display_name, model.required_images), *model.required_values, "zones"]),
        "Kernel": f"{2 * card.extraction.kernel_radius + 1} voxels wide, with a stride of {stride} voxels",
        "Classifier": ", ".join([card.classifier, *hyperparameters]),
        "Threshold": f"0.5. Scores are rescaled so that the one with the best out-of-fold Dice "
        f"({card.operating_point:g}) maps to it. The map is not a calibrated probability",
    }
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in card.figures.items():
        row, _, column = name.rpartition(": ")
        table[row][column] = value
    grade_table = {name: table.pop(name) for name in (GRADE_ALONE, GRADE_AFTER_DETECTION) if name in table}
    paragraphs = ["## Tumour", DETECTION_METHOD, _format_metrics("Inputs", table), PUBLISHED_RESULTS]
    if grade_table:
        paragraphs += ["## Grade", GRADE_METHOD, _format_metrics("Model", grade_table)]
        paragraphs += [] if model.predicts_grade else [f"**{NO_GRADE_NOTE}**"]
    rows = [(f"`{name}`", f"{value:.3f}") for name, value in model.feature_importances[:LISTED_FEATURE_COUNT]]
    caption = f"The top {len(rows)} of {len(card.features)}, by a forest's mean decrease in Gini impurity."
    paragraphs += ["## Features", caption, format_table(("Feature", "Importance"), rows)]
    return format_card_page(card, model_file, facts, paragraphs)


def flatten_metrics(table: MetricTable) -> dict[str, float]:
    """Convert `table` to the "<row>: <column>" entries of a model card's `figures`."""
    return {f"{row}: {name}": round(float(table[row][name]), 3) for row in table for name in table[row]}


def plot_roc(comparison: Comparison, is_simulated: bool, path: Path) -> None:
    figure = Figure((7, 6 + 0.22 * len(comparison)), layout="constrained")
    axes = figure.subplots()
    axes.plot((0, 1), (0, 1), color="0.8", linewidth=1)
    for name, cases in comparison.items():
        curve, auc = (average_by_patient(cases, metric).mean(axis=0) for metric in ("roc", "auc"))
        is_classifier = any("dice" in case.metrics for case in cases)
        axes.plot(FALSE_POSITIVE_RATES, curve, "-" if is_classifier else ":", label=f"{auc:.3f}  {name}")
    title = "Mean out-of-fold ROC over patients, with margin" + " (simulated data)" * is_simulated
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", title=title, xlim=(0, 1), ylim=(0, 1.005))
    figure.legend(loc="outside lower left", title="AUC", alignment="left", frameon=False, fontsize="small")
    figure.savefig(path, dpi=120)


def write_case_metrics(comparison: Comparison, path: Path) -> None:
    rows = [
        {"inputs": name, "case": case.case, "patient": case.patient, "fold": case.fold}
        | {metric: round(float(value), 4) for metric, value in case.metrics.items() if not value.ndim}
        for name, cases in comparison.items()
        for case in cases
    ]
    write_csv(path, rows)


def _format_metrics(title: str, table: MetricTable) -> str:
    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    rows = [[name, *(f"{row[c]:.3f}" if c in row else "" for c in columns)] for name, row in table.items()]
    return format_table((title, *columns), rows)
