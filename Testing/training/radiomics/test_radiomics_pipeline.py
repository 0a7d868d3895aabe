"""Complete radiomics training runs, on a simulated PET/MRI cohort with coarse voxels."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from hypercombiner.data.volume import Volume
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.io.images import read_image, write_image
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.radiomics.model import load_radiomics_model
from hypercombiner.radiomics.predict import SIMULATED_NOTE, predict_radiomics
from hypercombiner.radiomics.prepared_case import PreparedCase
from hypercombiner.utils.output_directory import OverwriteError
from hypercombiner.utils.tables import write_csv
from hypercombiner_training.cli import main
from hypercombiner_training.radiomics import trainer
from hypercombiner_training.radiomics.correlation import CAVEAT
from hypercombiner_training.radiomics.pipeline import train_radiomics
from hypercombiner_training.radiomics.report import NO_GRADE_NOTE
from hypercombiner_training.radiomics.simulate import simulate_case, write_simulated_cohort
from hypercombiner_training.recipe import RecipeError, read_recipe
from support.cli import read_csv

RECIPES = Path(__file__).parents[3] / "training/recipes"
CASE_COUNT = 8
SMALL_RECIPE = """
[sampling]
tumour_voxels = 40
benign_voxels = 240
[reduction]
most_correlation = 0.95
anova_share = 1
[tuning]
folds = 2
voxels = 900
trees = 20
search_trees = 10
leaf_shares = [0.002, 0.01]
feature_shares = [0.4]
costs = [1, 10]
gammas = [1]
[split]
folds = "folds.csv"
[model]
kind = "radiomics"
name = "Tiny"
licence = "MIT"
training_data = "A test."
limits = "None."
spacing = [2, 2, 2]
stride = [1, 1, 2]
[model.extraction]
kernel_radius = 1
bin_count = 8
feature_names = ["firstorder_Mean", "firstorder_Maximum", "gldm_DependenceEntropy"]
"""
PAPER_INPUTS = "[[inputs]]" + (RECIPES / "radiomics-paper.toml").read_text().split("[[inputs]]", 1)[1]
SHUFFLED_INPUTS = (
    '[[inputs]]\nname = "Shuffled"\ntexture = ["t2w", "adc"]\nshuffled = true\nclassifiers = ["forest"]\n'
)
T2W_INPUTS = '[[inputs]]\nname = "T2W"\ntexture = ["t2w"]\nclassifiers = ["svc"]\n'


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Return a cohort of two folds with both grades in each, plus a test patient with unreadable files."""
    path = write_simulated_cohort(tmp_path_factory.mktemp("simulated"), CASE_COUNT)
    rows = read_csv(path)
    path.with_name("unreadable.nii.gz").write_text("must never be read")
    write_csv(path, [*rows, {"case": "held-out", "t2w": "unreadable.nii.gz", "lesion": "unreadable.nii.gz"}])
    folds = [{"patient": row["case"], "fold": index // 2 % 2} for index, row in enumerate(rows)]
    write_csv(path.with_name("folds.csv"), [*folds, {"patient": "held-out", "fold": "test"}])
    return path


def write_recipe(manifest, inputs, settings=SMALL_RECIPE):
    (path := manifest.with_name("recipe.toml")).write_text(settings + inputs)
    return path


def train_model(manifest, output_directory, inputs, cache_directory=None, settings=SMALL_RECIPE):
    recipe = read_recipe(write_recipe(manifest, inputs, settings))
    path = train_radiomics(
        recipe, manifest, output_directory, cache_directory or output_directory / "features"
    )
    return load_radiomics_model(path)


def write_variant(manifest, rows):
    """Write `rows` as another manifest for the same files."""
    write_csv(path := manifest.with_name("variant.csv"), rows)
    return path


def drop_columns(manifest, *columns):
    return write_variant(
        manifest, [{k: row[k] for k in row if k not in columns} for row in read_csv(manifest)]
    )


@pytest.fixture(scope="module")
def run_directory(manifest, tmp_path_factory):
    directory, recipe = (
        tmp_path_factory.mktemp("paper"),
        write_recipe(manifest, PAPER_INPUTS + SHUFFLED_INPUTS),
    )
    assert main([str(recipe), "--data", str(manifest), "--out", str(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def model(run_directory):
    return load_radiomics_model(run_directory)


@pytest.fixture(scope="module")
def new_case():
    return simulate_case(100, grade=4)[0]


@pytest.mark.parametrize("kind", ["forest", "SVC"])
def test_pet_and_mri_together_outperform_each_alone(model, kind):
    names = "PET and MRI", "PET alone", "MRI alone"
    both, pet, mri = (model.card.figures[f"{name}, {kind}: AUC with margin"] for name in names)
    assert both > 0.97
    assert 0.7 < min(pet, mri) <= max(pet, mri) < both - 0.02


def test_shuffled_labels_score_at_chance(model):
    assert model.card.figures["Shuffled, forest: AUC with margin"] == pytest.approx(0.5, abs=0.15)
    assert model.card.figures["T2W intensity alone: AUC with margin"] > 0.7


@pytest.mark.parametrize(("seed", "grade"), [(100, 4), (101, 2)])
def test_model_finds_and_grades_the_lesions_of_a_new_case(model, seed, grade):
    case, lesion = simulate_case(seed, grade)
    prediction = predict_radiomics(model, case, case.zones)
    assert compute_dice(prediction.tumour.array >= 0.5, lesion.array) > 0.7
    assert (prediction.grade.array[lesion.array].mean() > 0.5) == (grade >= 3)
    assert model.card.figures["Grade alone: Balanced accuracy"] > 0.8


def test_simulated_training_data_is_declared_in_every_output(model, run_directory, new_case):
    assert SIMULATED_NOTE in predict_radiomics(model, new_case, new_case.zones).notes
    assert SIMULATED_NOTE in model.summary["limits"]
    assert SIMULATED_NOTE in (run_directory / "radiomics.md").read_text()
    assert "Simulated data" in (run_directory / "correlations.md").read_text()


def test_run_writes_the_card_plot_correlations_and_case_metrics(model, run_directory):
    patients = [f"simulated-{number:03}" for number in range(CASE_COUNT)]
    assert model.card.training_patients == tuple(sorted(map(hash_patient_id, patients)))
    card = (run_directory / "radiomics.md").read_text()
    assert all(f"| {name}, SVC |" in card for name in ("PET and MRI", "PET alone", "MRI alone"))
    assert (run_directory / "roc.png").read_bytes().startswith(b"\x89PNG")
    correlations = (run_directory / "correlations.md").read_text()
    assert all(text in correlations for text in (CAVEAT, "PET with Ktrans", "ADC, tumour against benign"))
    rows = [row for row in read_csv(run_directory / "cases.csv") if row["inputs"] == "PET and MRI, forest"]
    assert len(rows) == CASE_COUNT
    mean = np.mean([float(row["auc"]) for row in rows])
    assert mean == pytest.approx(model.card.figures["PET and MRI, forest: AUC with margin"], abs=1e-3)
    assert any((run_directory / "features").iterdir())


def test_all_missing_images_are_named(model, new_case):
    assert {"pet", "ktrans"} <= set(model.required_images)
    images = {name: image for name, image in new_case.images.items() if name not in ("pet", "ktrans")}
    with pytest.raises(MissingInputError, match="PET and Ktrans", check=lambda error: error.name == "pet"):
        predict_radiomics(model, replace(new_case, images=images), new_case.zones)


def test_feature_selection_and_fitting_never_see_held_out_patients(manifest, tmp_path):
    with (
        mock.patch.object(trainer, "fit_classifier", wraps=trainer.fit_classifier) as fit,
        mock.patch.object(trainer, "select_features", wraps=trainer.select_features) as select,
    ):
        train_model(drop_columns(manifest, "grade"), tmp_path, T2W_INPUTS)
    patients_per_fit = [call.args[3] for call in fit.call_args_list]
    numbers = [sorted({int(name[-1]) for name in patients}) for patients in patients_per_fit]
    assert numbers == [[2, 3, 6, 7], [0, 1, 4, 5], list(range(CASE_COUNT))]
    assert [len(call.args[0]) for call in select.call_args_list] == list(map(len, patients_per_fit))


def test_grade_classifier_at_chance_level_is_not_saved(manifest, run_directory, tmp_path):
    rows = read_csv(manifest)
    for index in (2, 6):  # Swap the grades within one fold, so that neither fold generalises to the other.
        rows[index]["grade"], rows[index + 1]["grade"] = rows[index + 1]["grade"], rows[index]["grade"]
    inputs = '[[inputs]]\nname = "ADC"\ntexture = ["adc"]\nclassifiers = ["forest"]\n'
    model = train_model(write_variant(manifest, rows), tmp_path, inputs, run_directory / "features")
    assert not model.predicts_grade
    assert NO_GRADE_NOTE in (tmp_path / "radiomics.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("column", ["grade", "lesion"])
def test_inconsistent_ground_truth_is_rejected(manifest, tmp_path, column):
    rows = read_csv(manifest)
    zones = read_image(manifest.parent / rows[0]["zones"])
    first_slice = np.arange(len(zones.array))[:, None, None] == 0
    write_image(Volume(first_slice & (zones.array == 0), zones.grid), tmp_path / "outside.nii.gz")
    rows[0][column] = {"grade": 0, "lesion": tmp_path / "outside.nii.gz"}[column]
    with pytest.raises(InvalidValueError) as raised:
        train_model(write_variant(manifest, rows), tmp_path, T2W_INPUTS)
    assert (raised.value.name, raised.value.sources) == (column, (rows[0]["case"],))


def test_case_may_lack_tumour_or_zones(manifest, tmp_path, models, monkeypatch):
    monkeypatch.setattr("hypercombiner_training.data.subjects.get_bundled_anatomy", lambda: models.anatomy)
    rows = read_csv(manifest)
    lesion = read_image(manifest.parent / rows[0]["lesion"])
    write_image(Volume(lesion.array * 0, lesion.grid), tmp_path / "empty.nii.gz")
    rows[0]["lesion"], rows[1]["zones"] = tmp_path / "empty.nii.gz", ""
    inputs = T2W_INPUTS + 'context = ["t2w"]\nplace = true\n'
    card = train_model(write_variant(manifest, rows), tmp_path, inputs).card
    assert card.patients_with_tumour == len(card.training_patients) - 1
    assert 0 < card.figures["T2W, SVC: Flagged without tumour"] < 0.2


def test_rerun_uses_cached_features_and_gives_the_same_model(manifest, tmp_path, monkeypatch):
    first = train_model(manifest, tmp_path / "first", T2W_INPUTS)
    monkeypatch.delattr(PreparedCase, "compute_table")
    recipe, output, cache = (
        write_recipe(manifest, T2W_INPUTS),
        tmp_path / "second",
        tmp_path / "first/features",
    )
    assert main([str(recipe), f"--data={manifest}", f"--out={output}", f"--cache={cache}"]) == 0
    assert load_radiomics_model(output).sha256 == first.sha256
    with pytest.raises(OverwriteError):
        train_model(manifest, tmp_path / "first", T2W_INPUTS)


def test_manifest_with_the_name_of_an_output_is_not_overwritten(manifest):
    (copy := manifest.with_name("cases.csv")).write_bytes(manifest.read_bytes())
    with pytest.raises(OverwriteError, match=r"cases\.csv"):
        train_model(copy, manifest.parent, T2W_INPUTS)
    assert copy.read_bytes() == manifest.read_bytes()


def test_input_sets_are_restricted_to_what_every_case_has(manifest, tmp_path, caplog):
    reduced = drop_columns(manifest, "pet", "adc", "ttp", "iaugc60", "psa", "grade")
    model = train_model(reduced, tmp_path, PAPER_INPUTS)
    assert not any("PET" in name for name in model.card.figures)
    assert "T2W, Ktrans texture + age values, forest: Dice" in model.card.figures
    assert (model.required_images, model.predicts_grade) == (("t2w", "ktrans"), False)
    omitted_warning, grade_warning = caplog.messages
    assert "adc, ttp, iaugc60, pet, psa" in omitted_warning
    assert "grade" in grade_warning


@pytest.mark.parametrize(
    ("inputs", "settings", "name", "named_in_reason"),
    [
        (T2W_INPUTS.replace("t2w", "dwi"), SMALL_RECIPE, "inputs", "dwi"),
        (SHUFFLED_INPUTS, SMALL_RECIPE, "inputs", "shuffled"),
        (T2W_INPUTS, SMALL_RECIPE.replace("folds = 2", "folds = 5"), "tuning.folds", "5"),
    ],
    ids=["missing image", "only a control", "too few patients"],
)
def test_recipe_that_does_not_fit_the_cohort_is_rejected(
    manifest, tmp_path, inputs, settings, name, named_in_reason
):
    with pytest.raises(InvalidValueError) as raised:
        train_model(manifest, tmp_path, inputs, settings=settings)
    assert (raised.value.name, raised.value.sources) == (name, (str(manifest),))
    assert named_in_reason in raised.value.reason
    assert not (tmp_path / "radiomics.safetensors").exists()


@pytest.mark.parametrize(
    ("inputs", "settings", "named_in_reason"),
    [
        (T2W_INPUTS.replace('["t2w"]', '["t2"]'), SMALL_RECIPE, "t2 "),
        (T2W_INPUTS * 2, SMALL_RECIPE, "unique name"),
        (
            T2W_INPUTS,
            SMALL_RECIPE.replace("[split]", '[split]\nvalidation_fold = "1"'),
            "split.validation_fold",
        ),
        (T2W_INPUTS, SMALL_RECIPE.replace("anova_share", "anova"), "reduction.anova"),
    ],
    ids=["unknown image", "duplicate name", "inapplicable key", "unknown key"],
)
def test_invalid_recipe_is_rejected(manifest, inputs, settings, named_in_reason):
    with pytest.raises(RecipeError, check=lambda error: named_in_reason in error.reason):
        read_recipe(write_recipe(manifest, inputs, settings))


def test_paper_recipe_has_the_published_settings():
    recipe = read_recipe(RECIPES / "radiomics-paper.toml")
    sampling, reduction = recipe.sampling, recipe.reduction
    assert (recipe.model.spacing, recipe.model.extraction.kernel_radius) == ((0.8, 0.8, 0.8), 4)
    assert (sampling.margin_mm, sampling.smallest_focus_mm, sampling.flips) == (3.3, 5, True)
    assert (reduction.anova_share, reduction.features, recipe.tuning.folds) == (0.1, 50, 5)
    assert len(recipe.inputs[0].list_candidate_features(recipe.model.extraction)) == 6 * 17 * 93 + 6
