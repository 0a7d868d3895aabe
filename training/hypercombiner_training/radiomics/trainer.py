"""Feature selection, tuning and fitting on one set of training patients."""

from dataclasses import dataclass

import numpy as np

from hypercombiner.errors import InvalidValueError
from hypercombiner.radiomics.classifiers import Classifier
from hypercombiner_training.radiomics.feature_selection import select_features
from hypercombiner_training.radiomics.fitting import FittedClassifier, fit_classifier, split_by_patient
from hypercombiner_training.radiomics.labels import HIGH_GRADE
from hypercombiner_training.radiomics.samples import VoxelSamples
from hypercombiner_training.radiomics.settings import ClassifierKind, InputSet, RadiomicsRecipe


@dataclass(frozen=True, eq=False)
class Detector:
    """A tumour classifier with its input features."""

    kind: ClassifierKind
    features: tuple[str, ...]
    fitted: FittedClassifier


class ClassifierTrainer:
    def __init__(self, recipe: RadiomicsRecipe, samples: VoxelSamples) -> None:
        self.recipe, self.samples = recipe, samples
        self._selected_features: dict[tuple[tuple[str, ...], bool], tuple[str, ...]] = {}
        split_by_patient(samples.is_tumour, samples.patients, recipe.tuning.folds)  # Fail before any fitting.

    def fit_detector(self, inputs: InputSet, kind: ClassifierKind) -> Detector:
        recipe, samples, labels = self.recipe, self.samples, self.samples.is_tumour
        if inputs.shuffled:
            labels = np.random.default_rng(recipe.seed).permutation(labels)
        candidates = inputs.list_candidate_features(recipe.model.extraction)
        if (key := (candidates, inputs.shuffled)) not in self._selected_features:
            table = samples.select_columns(candidates)
            columns = select_features(table, labels, recipe.reduction, recipe.tuning, recipe.seed)
            self._selected_features[key] = tuple(candidates[column] for column in columns)
        if not (features := self._selected_features[key] + inputs.fixed_features):
            raise InvalidValueError(f"all features of {inputs.name!r} are constant", name="inputs")
        table = samples.select_columns(features)
        fitted = fit_classifier(kind, table, labels, samples.patients, recipe.tuning, recipe.seed)
        return Detector(kind, features, fitted)

    def fit_grade_classifier(self, detector: Detector) -> Classifier:
        """Fit high against low grade on tumour voxels, reusing the features that `detector` needs anyway."""
        recipe, graded = self.recipe, self.samples.select_rows(self.samples.is_graded)
        table, is_high = graded.select_columns(detector.features), graded.grades >= HIGH_GRADE
        fitted = fit_classifier(detector.kind, table, is_high, graded.patients, recipe.tuning, recipe.seed)
        return fitted.classifier
