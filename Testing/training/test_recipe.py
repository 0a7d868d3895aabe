from pathlib import Path

import pytest

from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.models.files import ModelFileError
from hypercombiner.rules.validation import InvalidRuleError
from hypercombiner_training.recipe import RecipeError, read_recipe
from support.tiny_cohort import RECIPE, Trainer
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS

RECIPES = Path(__file__).parents[2] / "training/recipes"


@pytest.mark.parametrize(
    ("changes", "error_type", "fields"),
    [
        (["schedule.sede=1"], RecipeError, {"keys": ("schedule.sede",)}),
        (["schedule.steps=many"], RecipeError, {"option": "set"}),
        (["schedule.parts=3"], RecipeError, {"keys": ("schedule",)}),
        (['model.network.modalities=["t2"]'], RecipeError, {"keys": ("model.lesions.network",)}),
        (["rules.number=63"], RecipeError, {"keys": ("rules",)}),
        (["rules.alpha=[1, 0]"], InvalidRuleError, {"name": "alpha", "problem": "length"}),
        (['rules={family="stacking", number=0}'], InvalidValueError, {"name": "rules"}),
        (["distillation.weight=1"], InvalidValueError, {"name": "distillation"}),
        (['keep=["t2w"]'], InvalidValueError, {"name": "keep"}),
        (["loss={own=0, combined=0}"], InvalidValueError, {"name": "loss"}),
        (["split.test_fold=0"], InvalidValueError, {"name": "split.test_fold"}),
        (['simulation.findings="patches.npz"'], InvalidValueError, {"name": "simulation"}),
        (["--fine-tune=absent"], ModelFileError, {"problem": "missing"}),
        ([f"--fine-tune={TINY_RADIOMICS}"], ModelFileError, {"problem": "kind"}),
        ([f"--fine-tune={TINY_MODELS}/anatomy.safetensors"], InvalidValueError, {"name": "start"}),
        (
            [f"--fine-tune={TINY_MODELS}", 'model.network.modalities=["pet"]'],
            MissingInputError,
            {"name": "pet"},
        ),
    ],
)
def test_an_invalid_recipe_is_rejected_before_anything_is_written(tmp_path, changes, error_type, fields):
    error = Trainer(tmp_path, tmp_path / "cohort").run_rejected(*changes)
    assert (type(error), {name: getattr(error, name) for name in fields}) == (error_type, fields)
    assert not (tmp_path / "out").exists()


def test_a_flag_for_segmentation_networks_is_rejected_for_other_recipes(tmp_path):
    error = Trainer(tmp_path, tmp_path, RECIPES / "significance.toml").run_rejected("--check")
    assert (type(error), error.name) == (InvalidValueError, "--check")


def test_an_extended_recipe_keeps_its_paths_relative_to_itself(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/base.toml").write_text(RECIPE + '[split]\nfolds = "folds.csv"')
    (tmp_path / "derived.toml").write_text('extends = "base/base.toml"\nmodel.network.shared = false')
    recipe = read_recipe(tmp_path / "derived.toml")
    assert (recipe.model.network.shared, recipe.model.network.conditioning) == (False, "head")
    assert recipe.split.folds == tmp_path / "base/folds.csv"

    (tmp_path / "base/base.toml").write_text('extends = "../derived.toml"')
    with pytest.raises(RecipeError) as caught:
        read_recipe(tmp_path / "derived.toml")
    assert caught.value.keys == ("extends",)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(RECIPES.rglob("*.toml")) if not path.stem.startswith(("table3", "common"))],
    ids=lambda path: path.stem,
)
def test_every_shipped_recipe_is_valid(path):
    changes = {"start": str(TINY_MODELS)} if path.stem in ("fine-tune", "lesions-tuned") else {}
    assert read_recipe(path, changes).model.name


@pytest.mark.bundled_weights
def test_the_fine_tuning_recipe_starts_from_the_bundled_model():
    recipe = read_recipe(RECIPES / "fine-tune.toml")
    assert recipe.start.match("hypercombiner/weights/lesions.safetensors")
