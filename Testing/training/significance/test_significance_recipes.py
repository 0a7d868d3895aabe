from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import FileAccessError, InvalidValueError, MissingInputError
from hypercombiner.io.images import write_image
from hypercombiner.networks.classifiers import ClassifierConfig
from hypercombiner.significance.model import load_classifier
from hypercombiner.utils.cache import ArrayCache
from hypercombiner.utils.output_directory import OverwriteError
from hypercombiner_training.experiments.table6.search import RandomSearch
from hypercombiner_training.recipe import parse_changes, read_recipe
from hypercombiner_training.significance import fitting
from hypercombiner_training.significance.findings import (
    Finding,
    load_findings,
    read_findings_table,
    read_patch_file,
)
from hypercombiner_training.significance.metrics import compute_auroc
from hypercombiner_training.significance.recipe import TrainingConfig
from hypercombiner_training.significance.selection import ModelSelector
from support.cli import read_csv
from support.filesystem import simulate_full_disk, snapshot_directory
from support.tiny_cohort import Trainer

RECIPES = Path(__file__).parents[3] / "training/recipes"
SMALL_SELECTION = (
    "selection={networks=[{architecture='contrast'}], ridge=[0.1, 1], steadiness=[1], "
    "seeds=2, rescans=2, inner_folds=2}"
)
RECIPE = read_recipe(RECIPES / "significance.toml", parse_changes([SMALL_SELECTION]))
PAPER_RECIPE = read_recipe(RECIPES / "significance-paper.toml")
PATCH_CONFIG, CPU = RECIPE.model.patches, torch.device("cpu")
FOLDS = np.arange(60) // 2 % 5


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Write two simulated patches per patient. A significant finding is dark on ADC and bright on DWI."""
    directory, rng = tmp_path_factory.mktemp("findings"), np.random.default_rng(0)
    significant, patients = np.arange(62) % 3 == 0, [f"p{index // 2}" for index in range(62)]
    patches = rng.random((62, 3, 32, 32), np.float32)
    patches[significant, 1:, 12:19, 13:20] += np.float32([[[-0.5]], [[0.5]]])
    fields = {"proxid": patients, "clinsig": significant, "zone": ["PZ"] * 62, "pos": np.zeros((62, 3))}
    np.savez(directory / "finding-patches.npz", x=patches, channels=["t2", "adc", "bval"], **fields)
    lines = [f"p{index},{index % 5}" for index in range(30)]
    (directory / "folds.csv").write_text("\n".join(["patient,fold", *lines, "p30,test"]))
    return directory


@pytest.fixture(scope="module")
def findings(cohort):
    return read_patch_file(cohort / "finding-patches.npz", PATCH_CONFIG)[np.arange(60)]


@pytest.fixture
def train(tmp_path, cohort):
    return Trainer(tmp_path, cohort, RECIPES / "significance.toml")


@pytest.fixture
def split(cohort):
    return f"split.folds='{cohort / 'folds.csv'}'"


def fit_network(findings, architecture, validation=None, **hyperparameters):
    config = ClassifierConfig(architecture=architecture, width=0.125)
    trainer = fitting.NetworkTrainer(PATCH_CONFIG, TrainingConfig(batch=10, **hyperparameters), 0, CPU)
    return trainer.fit(config, findings, validation)


def test_auroc_matches_scikit_learn():
    rng = np.random.default_rng(0)
    scores, targets = rng.integers(5, size=(2, 40)), rng.random(40) < 0.3
    expected = np.mean([roc_auc_score(targets, row) for row in scores])
    assert compute_auroc(scores, targets) == pytest.approx(expected)


def test_one_command_trains_a_classifier_that_the_engine_loads(train, split, findings, tmp_path):
    assert train(split, SMALL_SELECTION) == 0
    model = load_classifier(tmp_path / "out")
    assert len(model.card.training_patients) == 30
    assert model.card.figures["AUROC, 95% from"] > 0.95
    logits = model.network(torch.from_numpy(findings.patches)).numpy()
    assert np.array_equal(logits > 0, findings.significant)
    assert "p30" not in {row["patient"] for row in read_csv(tmp_path / "out/out-of-fold.csv")}
    assert (tmp_path / "out/calibration.png").read_bytes().startswith(b"\x89PNG")
    assert type(train.run_rejected(split, SMALL_SELECTION)) is OverwriteError


def test_the_labels_of_a_fold_affect_neither_its_selection_nor_its_calibration(findings):
    flipped = replace(findings, significant=findings.significant ^ (FOLDS == 0))
    first, second = (ModelSelector(RECIPE, d, 0, CPU).predict_out_of_fold(FOLDS) for d in (findings, flipped))
    assert np.array_equal(first[:, FOLDS == 0], second[:, FOLDS == 0])
    assert not np.allclose(first[:, FOLDS == 1], second[:, FOLDS == 1])


def test_crf_xmasnet_learns_from_augmented_patches(findings):
    network = fit_network(findings, "CRF-XmasNet", epochs=10, learning_rate=0.005, augment=True)
    assert compute_auroc(fitting.predict_logits(network, findings.patches), findings.significant) > 0.9


def test_the_two_phase_network_keeps_the_features_of_xmasnet(findings):
    stages = [fit_network(findings, name, epochs=1)[1].stages for name in ("XmasNet", "XmasNet-CRFpp")]
    torch.testing.assert_close(*(module.state_dict() for module in stages))


def test_early_stopping_keeps_the_best_epoch(findings, monkeypatch):
    losses = [0.9, 0.5, 0.6, 0.49999, 0.1]
    monkeypatch.setattr(fitting, "compute_cross_entropy", lambda *_: losses.pop(0))
    stopped = fit_network(findings, "XmasNet", findings, epochs=9, patience=2)
    assert losses == [0.1]
    torch.testing.assert_close(stopped.state_dict(), fit_network(findings, "XmasNet", epochs=2).state_dict())


def test_the_outputs_are_written_atomically_and_overwrite_nothing(train, split, tmp_path):
    with simulate_full_disk(1000):
        error = train.run_rejected(split, SMALL_SELECTION, "selection.seeds=1")
    assert (type(error), error.sources) == (FileAccessError, (str(tmp_path / "out"),))
    assert not snapshot_directory(tmp_path)
    (tmp_path / "significance.md").write_text("mine")
    error = train.run_rejected(split, SMALL_SELECTION, out=".")
    assert (type(error), error.sources) == (OverwriteError, (str(tmp_path / "significance.md"),))
    assert snapshot_directory(tmp_path) == {"significance.md": b"mine"}


def test_table6_writes_its_tables_and_resumes(cohort, split, tmp_path, monkeypatch):
    train = Trainer(tmp_path, cohort, RECIPES / "significance-table6.toml")
    rows = ", ".join(
        f"{{network={{architecture='{name}', width=0.1}}}}" for name in ("XmasNet", "CRF-XmasNet")
    )
    changes = f"experiment={{rows=[{rows}], configurations=2, repeats=2, training={{epochs=1, batch=18}}}}"
    assert train(split, changes) == 0
    page = (tmp_path / "out/table6.md").read_text(encoding="utf-8")
    assert "Training: 36 findings of 18 patients" in page
    assert "0.573 ± 0.191" in page
    min((tmp_path / "out/runs").iterdir()).write_bytes(b"")
    assert train(split, changes) == 0
    monkeypatch.delattr(RandomSearch, "_run_trial")
    assert train(split, changes) == 0
    assert (tmp_path / "out/table6.md").read_text(encoding="utf-8") == page


def test_configurations_are_selected_on_the_validation_set(findings, tmp_path, monkeypatch):
    def run_trial(self, config, training, seed):
        return {
            "validation AUROC": training.learning_rate,
            "test AUROC": -training.learning_rate,
            "seed": seed,
        }

    monkeypatch.setattr(RandomSearch, "_run_trial", run_trial)
    experiment = PAPER_RECIPE.experiment
    experiment = experiment.model_copy(update={"rows": experiment.rows[-1:], "tries": 2, "repeats": 3})
    search = RandomSearch({"test": findings}, PATCH_CONFIG, ArrayCache(tmp_path), CPU)
    (result,) = search.evaluate_rows(experiment, 0).values()
    assert (result.training.learning_rate, result.training.batch) == (0.1, 1)
    assert result.get_values("seed") == [2, 3, 4]


def test_the_published_findings_table_is_read(real_data):
    table = read_findings_table(real_data / "studies/findings.csv")
    assert table["ProstateX-0000"] == [Finding((25.7457, 31.8707, -38.511), "PZ", True)]
    assert [finding.significant for finding in table["ProstateX-0005"]] == [True, True, False]


@pytest.mark.parametrize(
    ("text", "error_type", "name", "lines"),
    [
        ("ProxID,fid,pos,zone\na,1,0 0 0,PZ", MissingInputError, "ClinSig", []),
        ("ProxID,pos,ClinSig\na,0 0,TRUE", InvalidValueError, "pos", ["line 2"]),
        ("ProxID,pos,ClinSig\na,0 0 0,maybe", InvalidValueError, "ClinSig", ["line 2"]),
        ("ProxID,pos,ClinSig\n,0 0 0,TRUE", InvalidValueError, "ProxID", ["line 2"]),
    ],
)
def test_an_invalid_findings_table_is_rejected(tmp_path, text, error_type, name, lines):
    (path := tmp_path / "findings.csv").write_text(text)
    with pytest.raises(error_type) as caught:
        read_findings_table(path)
    assert (caught.value.name, caught.value.sources) == (name, (str(path), *lines))


@pytest.mark.parametrize(
    "config", [PAPER_RECIPE.model.patches, PATCH_CONFIG.model_copy(update={"ranks": False})]
)
def test_stored_rank_patches_are_rejected_for_another_patch_configuration(cohort, config):
    with pytest.raises(InvalidValueError) as caught:
        read_patch_file(cohort / "finding-patches.npz", config)
    assert caught.value.name == "model.patches"


def test_the_papers_patches_are_registered_to_t2w(phantom, tmp_path, caplog):
    t2w, adc = phantom.case.images["t2w"], phantom.case.images["adc"]
    affine = adc.grid.affine.copy()
    affine[:2, 3] += (4, -3)
    proton_density = Volume(np.sqrt(np.abs(t2w.array)), t2w.grid).resample(adc.grid)
    images = {"t2w": t2w, "pd": proton_density, "adc": Volume(adc.array, Grid(adc.grid.shape, affine))}
    (tmp_path / "a").mkdir()
    for name, image in {**images, "zones": phantom.zones}.items():
        write_image(image, tmp_path / "a" / f"{name}.nii.gz")
    rows = ["a,1,15 10.5 0,PZ,TRUE", "a,2,0 0 900,PZ,FALSE", "b,1,0 0 0,TZ,FALSE"]
    (tmp_path / PAPER_RECIPE.findings).write_text("\n".join(["ProxID,fid,pos,zone,ClinSig", *rows]))

    (patch,) = load_findings(PAPER_RECIPE, tmp_path)[0].patches
    assert [record.args[0] for record in caplog.records if record.levelname == "WARNING"] == ["a", "b"]
    grid = Grid((1, 64, 64), np.array([[0, 0, 1, -17], [0, 1, 0, -20.5], [1, 0, 0, 0], [0, 0, 0, 1]]))
    assert patch.shape == (3, 64, 64)
    assert np.corrcoef(patch[2].ravel(), adc.resample(grid).array.ravel())[0, 1] > 0.97
