"""Cross-validation by patient. Feature selection, tuning and fitting never see the held-out fold."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array
from hypercombiner.radiomics.classifiers import Classifier
from hypercombiner.radiomics.predict import compute_score_map
from hypercombiner.utils.cache import ArrayCache
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.radiomics import metrics
from hypercombiner_training.radiomics.cohort import RadiomicsCohort
from hypercombiner_training.radiomics.grade_metrics import compute_case_grade_metrics
from hypercombiner_training.radiomics.labels import HIGH_GRADE, OUTSIDE, TUMOUR
from hypercombiner_training.radiomics.metrics import CaseMetrics, Comparison
from hypercombiner_training.radiomics.samples import VoxelSamples, get_feature_table, select_columns
from hypercombiner_training.radiomics.trainer import ClassifierTrainer, Detector

_LOW_IN_TUMOUR = ("t2w", "adc", "ttp")
_CLASSIFIER_LABELS = {"forest": "forest", "svc": "SVC"}


class CrossValidation:
    def __init__(self, cohort: RadiomicsCohort, samples: VoxelSamples, cache: ArrayCache) -> None:
        self.cohort, self.samples, self.cache = cohort, samples, cache
        patient_folds = cohort.patient_folds
        self._training_rows = {
            fold: np.isin(samples.patients, [name for name in patient_folds if patient_folds[name] != fold])
            for fold in sorted(set(patient_folds.values()))
        }
        self.includes_grade = cohort.recipe.grade and all(
            samples.can_fit_grade(rows, cohort.recipe.tuning.folds) for rows in self._training_rows.values()
        )
        """Whether the recipe asks for a grade classifier, and one can be tuned with any fold held out."""

    def evaluate_folds(self) -> Comparison:
        """Return out-of-fold metrics. The first entry is the saved model's, and has the grade metrics."""
        cohort, comparison = self.cohort, defaultdict(list)
        for fold, rows in tqdm(self._training_rows.items(), "Cross-validating", disable=None):
            trainer = ClassifierTrainer(cohort.recipe, self.samples.select_rows(rows))
            detectors = {
                f"{inputs.name}, {_CLASSIFIER_LABELS[kind]}": trainer.fit_detector(inputs, kind)
                for inputs in cohort.input_sets
                for kind in inputs.classifiers
            }
            first_detector = next(iter(detectors.values()))
            grader = trainer.fit_grade_classifier(first_detector) if self.includes_grade else None
            for subject in cohort.subjects:
                if cohort.patient_folds[subject.patient] == fold:
                    for name, values in self._evaluate_subject(subject, detectors, grader):
                        comparison[name].append(CaseMetrics(subject.name, subject.patient, fold, values))
        return dict(comparison)

    def _evaluate_subject(
        self, subject: Subject, detectors: dict[str, Detector], grader: Classifier | None
    ) -> Iterator[tuple[str, dict[str, Array]]]:
        """Compute maps as prediction does, and score them at every gland voxel of the scan."""
        case, ground_truth = self.cohort.prepare_subject(subject)
        in_gland = ground_truth.array != OUTSIDE
        labels = ground_truth.array[in_gland]
        features = sorted({name for detector in detectors.values() for name in detector.features})
        table = get_feature_table(self.cache, case, features, case.gland.get_lattice(case.card.stride))
        for index, (name, detector) in enumerate(detectors.items()):
            columns = select_columns(table, features, detector.features)
            scores = compute_score_map(detector.fitted.classifier, columns, case).array[in_gland]
            values = metrics.compute_ranking_metrics(scores, labels)
            values |= metrics.compute_threshold_metrics(scores, labels)
            if index == 0 and grader and subject.grade and (is_tumour := labels == TUMOUR).any():
                grades = compute_score_map(grader, columns, case).array[in_gland][is_tumour]
                values |= compute_case_grade_metrics(grades, scores[is_tumour], subject.grade >= HIGH_GRADE)
            yield name, values
        for name in case.images:
            scores = subject.case.images[name].resample(ground_truth.grid, outside=np.nan).array[in_gland]
            scores = -scores if name in _LOW_IN_TUMOUR else scores
            scores = np.nan_to_num(scores, nan=np.nanmin(scores))
            yield f"{get_display_name(name)} intensity alone", metrics.compute_ranking_metrics(scores, labels)
