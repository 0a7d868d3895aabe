"""A radiomics training run: from a recipe and a cohort to a model file and its reports."""

import logging
from pathlib import Path

from hypercombiner.errors import add_error_context
from hypercombiner.radiomics.card import RadiomicsCard, get_source_images
from hypercombiner.radiomics.model import MODEL_FILE_NAME, RadiomicsModel, save_radiomics_model
from hypercombiner.radiomics.predict import SIMULATED_NOTE
from hypercombiner.utils.cache import ArrayCache
from hypercombiner.utils.output_directory import stage_new_files
from hypercombiner_training.data.subjects import hash_patients
from hypercombiner_training.radiomics import metrics, report
from hypercombiner_training.radiomics.cohort import RadiomicsCohort
from hypercombiner_training.radiomics.correlation import format_correlation_report
from hypercombiner_training.radiomics.cross_validation import CrossValidation
from hypercombiner_training.radiomics.fitting import compute_gini_importance
from hypercombiner_training.radiomics.grade_metrics import GRADE_ALONE, beats_chance, summarise_grade_metrics
from hypercombiner_training.radiomics.samples import VoxelSamples
from hypercombiner_training.radiomics.settings import RadiomicsRecipe
from hypercombiner_training.radiomics.trainer import ClassifierTrainer

logger = logging.getLogger(__name__)

OUTPUT_FILES = ("correlations.md", "cases.csv", "roc.png", "radiomics.md", MODEL_FILE_NAME)


def train_radiomics(
    recipe: RadiomicsRecipe, cohort_path: Path, output_directory: Path, cache_directory: Path
) -> Path:
    """Cross-validate and fit `recipe`, write `OUTPUT_FILES`, and return the path of the model file."""
    with stage_new_files(output_directory, OUTPUT_FILES) as staging:
        cohort, cache = RadiomicsCohort.from_path(recipe, cohort_path), ArrayCache(cache_directory)
        samples = VoxelSamples.from_cohort(cohort, cache)
        validation = CrossValidation(cohort, samples, cache)
        if recipe.grade and not validation.includes_grade:
            logger.warning("No grade classifier is trained: too few patients have low or high grade tumours.")
        with add_error_context(cohort_path):
            comparison = validation.evaluate_folds()
            model = _fit_final_model(validation, comparison)

        images = dict(zip(get_source_images(samples.features), samples.intensities.T, strict=True))
        correlations = format_correlation_report(images, samples.is_tumour, model.card.training_data)
        (staging / "correlations.md").write_text(correlations, encoding="utf-8")
        report.write_case_metrics(comparison, staging / "cases.csv")
        report.plot_roc(comparison, model.card.simulated, staging / "roc.png")
        save_radiomics_model(model, path := staging / MODEL_FILE_NAME)
        path.with_suffix(".md").write_text(report.format_radiomics_card(model, path), encoding="utf-8")
    return output_directory / MODEL_FILE_NAME


def _fit_final_model(validation: CrossValidation, comparison: metrics.Comparison) -> RadiomicsModel:
    """Fit the first input set and classifier on all patients. Metrics and threshold are out of fold."""
    cohort, samples = validation.cohort, validation.samples
    recipe, inputs, cases = cohort.recipe, cohort.input_sets[0], next(iter(comparison.values()))
    trainer = ClassifierTrainer(recipe, samples)
    detector = trainer.fit_detector(inputs, inputs.classifiers[0])
    if (importance := detector.fitted.importance) is None:
        table = samples.select_columns(detector.features)
        importance = compute_gini_importance(table, samples.is_tumour, recipe.tuning, recipe.seed)

    summaries = {name: metrics.summarise_detection_metrics(results) for name, results in comparison.items()}
    summaries |= summarise_grade_metrics(cases) if validation.includes_grade else {}
    fields = recipe.model.model_dump() | {
        "training_patients": hash_patients(cohort.subjects),
        "validation_patients": hash_patients(cohort.subjects),
        "patients_with_tumour": len({case.patient for case in cases if "auc" in case.metrics}),
        "figures": report.flatten_metrics(summaries),
        "classifier": detector.kind,
        "tuned": detector.fitted.hyperparameters,
        "features": detector.features,
        "importance": importance.round(5).tolist(),
        "operating_point": metrics.THRESHOLDS[metrics.find_best_threshold(cases)],
    }
    if recipe.model.simulated or any(subject.is_simulated for subject in cohort.subjects):
        fields["simulated"], fields["limits"] = True, f"{SIMULATED_NOTE} {recipe.model.limits}"
        fields["training_data"] = f"Simulated data. {recipe.model.training_data}"
    saves_grade = validation.includes_grade and beats_chance(summaries[GRADE_ALONE])
    grade_classifier = trainer.fit_grade_classifier(detector) if saves_grade else None
    return RadiomicsModel(RadiomicsCard.model_validate(fields), detector.fitted.classifier, grade_classifier)
