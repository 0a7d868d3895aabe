from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hypercombiner.data.case import Case
from hypercombiner.errors import MissingInputError
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.network_models import load_model
from hypercombiner.rules import ZonalRule
from hypercombiner_training.experiments.table3 import scorer
from hypercombiner_training.experiments.table3.config import Table3Config
from hypercombiner_training.recipe import read_recipe
from hypercombiner_training.segmentation.rule_sampling import fit_rule
from hypercombiner_training.segmentation.run import DataLeakageError
from support.cli import read_csv
from support.tiny_cohort import UNET, Trainer, make_case, write_cohort

PAPER = Path(__file__).parents[3] / "training/recipes/paper"
NO_TEST_PATIENTS = "patient,fold\np0,0\np1,1\np2,1\np3,1\n"
EXPERIMENT = f"""
data = "Spheres."
numbers = {{ gland = 63, transition = 63, peripheral = 63 }}
compared_numbers = [63]
rows = [
    {{ name = "Vote", recipe = '{PAPER}/combiner-alpha-separate.toml', rule = "vote" }},
    {{ name = "Combiner", recipe = '{PAPER}/combiner-alpha-separate.toml' }},
    {{ name = "Baseline", recipe = '{PAPER}/baseline.toml' }},
    {{ name = "Best", recipe = '{PAPER}/combiner-alpha-separate.toml', rule = "best" }},
]

[[comparisons]]
title = "Mixture"
rows = [
    {{ name = "Combiner", recipe = '{PAPER}/combiner-alpha-separate.toml' }},
    {{ name = "Baseline", recipe = '{PAPER}/baseline.toml' }},
]

[changes]
split.folds = "folds.csv"
loss.own = 1
model = {{ spacing = [3, 2, 2], network.unet = {UNET} }}

[changes.schedule]
steps = 40
batch = 2
parts = 1
patch = [6, 16, 16]
optimiser = "muon"
learning_rate = 0.05
"""


@pytest.fixture
def train(tmp_path):
    trainer = Trainer(tmp_path, write_cohort(tmp_path / "cohort", 4))
    trainer.recipe.write_text(EXPERIMENT)
    trainer.write_folds("patient,fold\np0,0\np1,1\np2,1\np3,test\n")
    return trainer


def test_one_command_writes_the_table_and_figure_with_the_engines_scores(
    train, tmp_path, models, monkeypatch
):
    monkeypatch.setattr(scorer, "SIMPLEX_STEPS", 1)
    stale = tmp_path / "out/models/baseline-seed-0/fusion.safetensors"
    stale.parent.mkdir(parents=True)
    stale.write_text("An earlier run's model, which must not be scored.")
    assert train() == 0
    table = read_csv(tmp_path / "out/table3.csv")
    rows = {row["model"]: row for row in table if (row["area"], row["metric"]) == ("gland", "dice")}
    assert list(rows) == ["Vote", "Combiner", "Baseline", "Best"]
    assert all(float(row["value"]) > 0.6 for row in rows.values())
    assert rows["Best"]["rule"].count("0") == 2

    volumes = make_case(3)
    zones, lesion = volumes.pop("zones"), volumes.pop("lesion")
    path = tmp_path / "out/models/combiner-alpha-separate-rule-63-seed-0/lesions.safetensors"
    models = replace(models, lesions=load_model(path, torch.device("cpu")))
    rule = ZonalRule.for_both_zones(fit_rule("mixture", 63, tuple(volumes)))
    result = Evidence.gather(Case(volumes, zones), models).under(rule)
    expected = compute_dice(result.region.paint(result.labels).embed(lesion.grid).array, lesion.array)
    assert float(rows["Combiner"]["value"]) == pytest.approx(expected, abs=1e-4)

    text = (tmp_path / "out/table3.md").read_text()
    difference = float(rows["Baseline"]["value"]) - float(rows["Combiner"]["value"])
    assert "Spheres. Test set: 1 case of 1 patient" in text
    assert f"| Baseline minus Combiner | {difference:+.3f} |" in text
    assert (tmp_path / "out/figure4.png").read_bytes().startswith(b"\x89PNG")


def test_a_starting_model_that_was_trained_on_a_test_patient_is_rejected(train, tmp_path):
    train.recipe.write_text(EXPERIMENT.replace("baseline.toml", "combiner-alpha.toml"))
    (tmp_path / "start").mkdir()
    pretrain = Trainer(tmp_path / "start", train.cohort)
    assert pretrain(pretrain.write_folds(NO_TEST_PATIENTS)) == 0
    error = train.run_rejected(f"--fine-tune={tmp_path / 'start/out'}")
    assert (type(error), error.cases) == (DataLeakageError, ["p3"])


def test_an_experiment_without_test_patients_stops_before_training(train, tmp_path):
    train.write_folds(NO_TEST_PATIENTS)
    error = train.run_rejected()
    assert (type(error), error.name) == (MissingInputError, "split.test_fold")
    assert not (tmp_path / "out/models").exists()


@pytest.mark.parametrize("name", ["table3", "table3-reduced"])
def test_the_shipped_experiments_have_the_papers_sixteen_rows(name):
    config = Table3Config.from_file(PAPER / f"{name}.toml", {})
    recipes = [config.load_recipe(row.recipe, 119, seed=3) for row in config.rows]
    networks = [recipe.model.network for recipe in recipes]
    assert [network.dynunet is not None for network in networks] == [False] * 8 + [True] * 4 + [False] * 4
    assert [index for index, network in enumerate(networks) if not network.shared] == [3, 6, 10]
    fitted_indices = [index for index, recipe in enumerate(recipes) if recipe.rules.number == 119]
    assert fitted_indices == [5, 6, 7, 9, 10, 11]
    assert [network.conditioning for network in networks] == ["none"] * 12 + ["full"] * 4
    for comparison in config.comparisons:
        for number in config.compared_numbers:
            assert config.load_recipe(comparison.rows[0].recipe, number, 0).rules.number == number


def test_the_papers_recipes_have_distinct_model_names():
    paths = [path for path in PAPER.glob("*.toml") if not path.stem.startswith(("table3", "common"))]
    assert len({read_recipe(path).model.name for path in paths}) == len(paths) == 19
