"""Tuning and fitting of scikit-learn classifiers, and their export to the engine's plain arrays."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import HalvingGridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from hypercombiner.data.volume import Array
from hypercombiner.errors import InvalidValueError
from hypercombiner.radiomics import classifiers
from hypercombiner.radiomics.classifiers import LEAF, RandomForest, SupportVectorClassifier
from hypercombiner_training.radiomics.settings import ClassifierKind, TuningConfig


@dataclass(frozen=True, eq=False)
class FittedClassifier:
    classifier: classifiers.Classifier
    hyperparameters: dict[str, float]
    importance: Array | None
    """The mean decrease in Gini impurity of each feature. None for a support vector classifier."""


def fit_classifier(
    kind: ClassifierKind, table: Array, labels: Array, patients: Array, tuning: TuningConfig, seed: int
) -> FittedClassifier:
    """Select hyperparameters by successive halving over folds of patients, then fit on `table`."""
    if kind == "forest":
        estimator = _create_forest(tuning, seed)
        grid = {"min_samples_leaf": tuning.leaf_shares, "max_features": tuning.feature_shares}
    else:
        estimator = make_pipeline(StandardScaler(), SVC(class_weight="balanced"))
        grid = {"svc__C": tuning.costs, "svc__gamma": tuple(g / table.shape[1] for g in tuning.gammas)}
    search = HalvingGridSearchCV(
        estimator,
        grid,
        cv=split_by_patient(labels, patients, tuning.folds),
        scoring="roc_auc",
        max_resources=min(tuning.voxels, len(table)),
        refit=False,
        return_train_score=False,
        random_state=seed,
    )
    estimator.set_params(**search.fit(table, labels).best_params_)
    hyperparameters = {name.removeprefix("svc__"): value for name, value in search.best_params_.items()}
    if kind == "forest":
        estimator.set_params(n_estimators=tuning.trees).fit(table, labels)
        return FittedClassifier(export_forest(estimator), hyperparameters, estimator.feature_importances_)
    rows = np.random.default_rng(seed).permutation(len(table))[: tuning.voxels]
    return FittedClassifier(export_svc(estimator.fit(table[rows], labels[rows])), hyperparameters, None)


def compute_gini_importance(table: Array, labels: Array, tuning: TuningConfig, seed: int) -> Array:
    return np.asarray(_create_forest(tuning, seed).fit(table, labels).feature_importances_)


def has_enough_patients(labels: Array, patients: Array, fold_count: int) -> bool:
    """Return whether each of `fold_count` folds of patients can contain both classes."""
    return all(len(np.unique(patients[labels == label])) >= fold_count for label in (False, True))


def split_by_patient(labels: Array, patients: Array, fold_count: int) -> list[tuple[Array, Array]]:
    """Return the training and test rows of each fold, stratified by each patient's positive fraction."""
    if not has_enough_patients(labels, patients, fold_count):
        reason = (
            f"tuning.folds = {fold_count} needs {fold_count} patients with tumour and {fold_count} with "
            "benign tissue in every training set; add cases, or reduce tuning.folds"
        )
        raise InvalidValueError(reason, name="tuning.folds")
    patient_indices = np.unique(patients, return_inverse=True)[1]
    positive_fractions = np.bincount(patient_indices, labels) / np.bincount(patient_indices)
    folds = positive_fractions.argsort(kind="stable").argsort()[patient_indices] % fold_count
    return [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(fold_count)]


def export_forest(forest: RandomForestClassifier) -> RandomForest:
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    right = np.concatenate([tree.children_right + root for tree, root in zip(trees, roots, strict=True)])
    is_leaf = np.concatenate([tree.children_right < 0 for tree in trees])
    scores = np.concatenate([tree.value[:, 0, 1] for tree in trees])
    thresholds = np.concatenate([tree.threshold for tree in trees])
    # A threshold that is rounded down to float32 splits float32 values exactly as it did in float64.
    rounded = thresholds.astype(np.float32)
    rounded = np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return RandomForest(
        roots.astype(np.int32),
        np.where(is_leaf, LEAF, np.concatenate([tree.feature for tree in trees])).astype(np.int16),
        np.where(is_leaf, scores, rounded).astype(np.float32),
        np.where(is_leaf, LEAF, right).astype(np.int32),
    )


def export_svc(pipeline: Pipeline) -> SupportVectorClassifier:
    scaler, svc = pipeline
    kernel_width = svc.gamma**-0.5
    scale, vectors = scaler.scale_ * kernel_width, (svc.support_vectors_ / kernel_width).astype(np.float32)
    return SupportVectorClassifier(scaler.mean_, scale, vectors, svc.dual_coef_[0], svc.intercept_)


def _create_forest(tuning: TuningConfig, seed: int) -> RandomForestClassifier:
    return RandomForestClassifier(
        tuning.search_trees,
        max_depth=classifiers.MAX_DEPTH,
        min_samples_leaf=min(tuning.leaf_shares),
        max_samples=0.5,  # Neighbouring voxels are strongly correlated.
        class_weight="balanced",
        random_state=seed,
    )
