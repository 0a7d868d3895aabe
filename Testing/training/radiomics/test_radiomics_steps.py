"""Each step of radiomics training, compared with scikit-learn, SciPy or analytic values."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.cohort import read_cohort
from hypercombiner_training.prostatex import write_manifest
from hypercombiner_training.radiomics import metrics
from hypercombiner_training.radiomics.correlation import run_correlation_tests, run_distribution_tests
from hypercombiner_training.radiomics.feature_selection import select_features
from hypercombiner_training.radiomics.fitting import (
    export_forest,
    export_svc,
    fit_classifier,
    split_by_patient,
)
from hypercombiner_training.radiomics.grade_metrics import (
    GRADE_AFTER_DETECTION,
    GRADE_ALONE,
    compute_case_grade_metrics,
    summarise_grade_metrics,
)
from hypercombiner_training.radiomics.labels import BENIGN, MARGIN, OUTSIDE, SMALL_FOCUS, TUMOUR, label_voxels
from hypercombiner_training.radiomics.metrics import THRESHOLDS, CaseMetrics
from hypercombiner_training.radiomics.report import write_case_metrics
from hypercombiner_training.radiomics.settings import ReductionConfig, SamplingConfig, TuningConfig


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def rings(rng):
    """Return a table with very different column scales, and labels that are not linearly separable."""
    table = rng.normal(size=(1500, 4))
    labels = np.hypot(*table[:, :2].T) + rng.normal(0, 0.2, len(table)) > 1.3
    return (table * [1e-3, 1e4, 1, 1] + [5, 0, 0, 0]).astype(np.float32), labels


def test_exported_forest_matches_scikit_learn_even_on_its_thresholds(rings, rng):
    table, labels = rings
    forest = RandomForestClassifier(25, min_samples_leaf=3, class_weight="balanced", random_state=0)
    exported = export_forest(forest.fit(table[:1000], labels[:1000]))
    exported.validate_arrays(4)
    tree = forest.estimators_[0].tree_
    on_thresholds = [rng.choice(tree.threshold[tree.feature == column], 4000) for column in range(4)]
    for rows in (table[1000:], np.transpose(on_thresholds).astype(np.float32)):
        np.testing.assert_allclose(exported(rows), forest.predict_proba(rows)[:, 1], atol=1e-7)


def test_exported_svc_matches_scikit_learn(rings):
    table, labels = rings
    svc = make_pipeline(StandardScaler(), SVC(C=3, gamma=0.4, class_weight="balanced"))
    exported = export_svc(svc.fit(table[:1000].astype(float), labels[:1000]))
    exported.validate_arrays(4)
    expected = svc.decision_function(table[1000:].astype(float))
    np.testing.assert_allclose(special.logit(exported(table[1000:])), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "name", "expected_value"), [("forest", "min_samples_leaf", 0.01), ("svc", "gamma", 0.25)]
)
def test_search_selects_the_best_hyperparameter(rings, kind, name, expected_value):
    table, labels = rings
    grids = {"leaf_shares": (0.49, 0.01, 0.4), "feature_shares": (1,), "costs": (1,), "gammas": (1e4, 1, 1e3)}
    tuning = TuningConfig(trees=10, search_trees=5, **grids)
    fitted = fit_classifier(kind, table[:1000], labels[:1000], np.arange(1000) // 50, tuning, 0)
    assert fitted.hyperparameters[name] == expected_value
    assert roc_auc_score(labels[1000:], fitted.classifier(table[1000:])) > 0.93


def test_tuning_folds_group_by_patient_and_contain_both_classes(rng):
    patients = rng.integers(0, 23, 2000)
    labels = (patients % 5 == 0) & (rng.random(2000) < 0.3)
    folds = split_by_patient(labels, patients, 5)
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(2000))
    for training, test in folds:
        assert not set(patients[training]) & set(patients[test])
        assert 0 < labels[test].mean() < 1


def test_feature_selection_drops_correlated_then_uninformative_then_weak_features(rng):
    labels = rng.random(3000) < 0.3
    table = rng.normal(size=(3000, 43)).astype(np.float32)
    table[:, :4] += labels[:, None] * np.array([2, 1.5, 1, 0.3])
    table[:, 40] = 1e6 - 1e4 * (table[:, 0] + rng.normal(0, 0.3, 3000))
    table[:, 41] = table[:, 1] + rng.normal(0, 0.3, 3000)
    table[:, 42] = 7

    def select_indices(**settings):
        return select_features(
            table, labels, ReductionConfig(**settings), TuningConfig(search_trees=20), 0
        ).tolist()

    assert select_indices(anova_share=1) == list(range(40))
    assert select_indices() == [0, 1, 2, 3]
    assert select_indices(features=2) == [0, 1]
    assert select_indices(most_correlation=1) == [0, 1, 2, 40, 41]


def test_margins_and_small_foci_get_their_own_labels():
    grid = Grid((7, 60, 60), np.diag([3, 0.5, 0.5, 1]))
    zones, lesion = np.ones(grid.shape, np.uint8), np.zeros(grid.shape, bool)
    zones[:, :12] = 0
    lesion[3, 10:19, 10:19] = True  # 20.25 mm^2, just over a 5 mm disc's 19.6.
    lesion[2:5, 40:48, 40:49] = True  # 18 mm^2 per slice.
    labels = label_voxels(Volume(zones, grid), Volume(lesion, grid), SamplingConfig()).array
    assert labels[3, 15, 18:27].tolist() == [TUMOUR, *[MARGIN] * 6, BENIGN, BENIGN]
    assert labels[3:6, 15, 15].tolist() == [TUMOUR, MARGIN, BENIGN]
    assert labels[3, 44, 48:50].tolist() == [SMALL_FOCUS, MARGIN]
    assert (labels[:, :12] == OUTSIDE).all()


def test_aucs_match_scikit_learn_with_and_without_the_margin(rng):
    labels = rng.integers(BENIGN, TUMOUR + 1, 500)
    values = (labels + rng.normal(0, 2, 500)).round()
    case_metrics, is_scored = (
        metrics.compute_ranking_metrics(values, labels),
        np.isin(labels, [BENIGN, TUMOUR]),
    )
    assert case_metrics["auc"] == pytest.approx(roc_auc_score(labels[is_scored] == TUMOUR, values[is_scored]))
    assert case_metrics["auc_without_margin"] == pytest.approx(roc_auc_score(labels >= SMALL_FOCUS, values))
    assert metrics.compute_ranking_metrics(values, np.full(500, BENIGN)) == {}


def test_threshold_of_a_fold_is_selected_on_the_other_folds():
    labels = np.array([BENIGN, TUMOUR])
    cases = [
        CaseMetrics(fold, fold, fold, metrics.compute_threshold_metrics(np.array(values), labels))
        for fold, values in {"low": (0.105, 0.295), "high": (0.605, 0.795)}.items()
    ]
    indices = metrics.find_fold_thresholds(cases)
    assert {fold: THRESHOLDS[index] for fold, index in indices.items()} == {"low": 0.7, "high": 0.2}
    assert metrics.average_by_patient(cases, "sensitivity", indices).tolist() == [0, 1]
    assert metrics.average_by_patient(cases, "specificity", indices).tolist() == [1, 0]


def test_two_cases_of_one_patient_count_once():
    cases = [
        CaseMetrics("", patient, "0", {"auc": np.array(auc)})
        for patient, auc in [("a", 1), ("a", 0.5), ("b", 0)]
    ]
    assert metrics.average_by_patient(cases, "auc").tolist() == [0.75, 0]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_grade_metrics_match_scikit_learn(rng):
    is_high_grade, sizes = [True, True, False, False, False], [10, 200, 30, 50, 80]
    grades = [rng.random(size) + 0.2 * high for high, size in zip(is_high_grade, sizes, strict=True)]
    is_detected = [rng.random(size) < 0.8 for size in sizes]
    cases = [
        CaseMetrics(
            "", str(n), str(n), compute_case_grade_metrics(grades[n], is_detected[n].astype(float), high)
        )
        for n, high in enumerate(is_high_grade)
    ]
    ground_truth, weights = np.repeat(is_high_grade, sizes).astype(int), np.repeat(1 / np.array(sizes), sizes)
    predicted = (np.concatenate(grades) >= 0.5).astype(int)
    for row, predictions in {
        GRADE_ALONE: predicted,
        GRADE_AFTER_DETECTION: np.where(np.concatenate(is_detected), predicted, -1),
    }.items():
        summary = summarise_grade_metrics(cases)[row]
        accuracy = balanced_accuracy_score(ground_truth, predictions, sample_weight=weights)
        f1 = f1_score(ground_truth, predictions, labels=[0, 1], average="weighted", sample_weight=weights)
        assert (summary["Balanced accuracy"], summary["Weighted F1"]) == pytest.approx((accuracy, f1))
        assert summary["95% from"] < accuracy < summary["95% to"]


def test_correlation_study_detects_simulated_effects(rng):
    is_tumour, pet = np.arange(1000) < 400, rng.lognormal(size=1000)
    images = {"t2w": rng.normal(50, 9, 1000), "adc": rng.normal(size=1000) - pet - 2 * is_tumour, "pet": pet}
    distributions = run_distribution_tests(images, is_tumour)
    assert {name for name, (_, p_value) in distributions.items() if p_value < 1e-3} == {
        *(f"{image}, {tissue} against normal" for image in ("ADC", "PET") for tissue in ("tumour", "benign")),
        "ADC, tumour against benign",
    }
    correlations = run_correlation_tests(images, is_tumour)
    expected = stats.spearmanr(images["adc"][:400], pet[:400])
    assert list(correlations) == ["T2W with PET", "ADC with PET"]
    assert correlations["ADC with PET"] == (expected.statistic, 2 * expected.pvalue)
    assert 0.05 < correlations["T2W with PET"][1] <= 1


def test_prostatex_manifest_has_age_psa_and_grade(tmp_path):
    for file in ["ProstateX-0001/t2w.nii.gz", "ProstateX-0001/lesion.nii.gz", "ProstateX-0002/series-4"]:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    (tmp_path / "clinical.csv").write_text("ProxID,patient_age,psa,case_ISUP\nProstateX-0001,67,5.1,3\n")
    write_manifest(tmp_path / "clinical.csv", tmp_path)
    crop, study = read_cohort(tmp_path / "manifest.csv")
    assert (crop.files.values, crop.grade, crop.files.dicom) == ({"age": 67, "psa": 5.1}, 3, None)
    assert (study.files.dicom, study.lesions, study.grade) == (tmp_path / "ProstateX-0002", (), None)


def test_case_metrics_csv_escapes_spreadsheet_formulas(tmp_path):
    write_case_metrics({"@T2W": [CaseMetrics("-a", "=1+1", "0", {})]}, tmp_path / "cases.csv")
    assert (tmp_path / "cases.csv").read_text().splitlines()[1] == "'@T2W,'-a,'=1+1,0"
