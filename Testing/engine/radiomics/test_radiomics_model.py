"""Saving, loading and validation of radiomics model files."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from hypercombiner.errors import InputError
from hypercombiner.models.files import WEIGHTS_DIRECTORY, ModelFileError
from hypercombiner.radiomics import BUNDLED_RADIOMICS_MODELS
from hypercombiner.radiomics.card import RadiomicsCard
from hypercombiner.radiomics.classifiers import CLASSIFIERS, MAX_DEPTH, MAX_TREES, RandomForest
from hypercombiner.radiomics.errors import ClassifierError
from hypercombiner.radiomics.model import RadiomicsModel, load_radiomics_model, save_radiomics_model
from hypercombiner_training.radiomics.report import format_radiomics_card
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS

CARD = {
    "format_version": 1,
    "kind": "radiomics",
    "name": "Tiny",
    "licence": "MIT",
    "training_data": "None.",
    "limits": "A test.",
    "extraction": {},
    "features": ["psa", "adc_original_glcm_Contrast"],
    "importance": [0.25, 0.75],
}
ARRAYS = {
    "forest": {
        "roots": [0, 3],
        "feature": [1, -1, -1, -1],
        "value": [2, 0.2, 1, 0.4],
        "right": [2, -1, -1, -1],
    },
    "svc": {
        "centre": [1.0, 0],
        "scale": [1.0, 2],
        "vectors": [[0.0, 1], [9, 9]],
        "weights": [2.0, -1],
        "bias": [-1.0],
    },
}


@pytest.fixture
def write_model(tmp_path):
    """Return a function that writes a model without a checksum. An array that is set to None is omitted."""

    def write_file(kind="forest", card=None, **overrides):
        values = ARRAYS[kind] | overrides
        arrays = {f"tumour.{name}": np.array(value) for name, value in values.items() if value is not None}
        metadata = {"card": json.dumps(CARD | {"classifier": kind} | (card or {}))}
        save_file(arrays, tmp_path / "radiomics.safetensors", metadata)
        return tmp_path / "radiomics.safetensors"

    return write_file


def test_model_reports_its_inputs_importances_and_checksum(write_model, models):
    model = load_radiomics_model(write_model().parent)
    assert (model.required_images, model.required_values, model.predicts_grade) == (("adc",), ("psa",), False)
    assert model.feature_importances == [("adc_original_glcm_Contrast", 0.75), ("psa", 0.25)]
    assert model.sha256 == hashlib.sha256(write_model().read_bytes()).hexdigest()
    assert model.summary.keys() == models.lesions.summary.keys()


def test_scores_match_analytic_values(write_model):
    rows = np.array([[1, 2], [1, 2.001], [1e30, -1e30]])
    assert load_radiomics_model(write_model()).tumour_classifier(rows) == pytest.approx([0.3, 0.7, 0.3])
    expected = 1 / (1 + np.exp([-1, -1, 1]))
    assert load_radiomics_model(write_model("svc")).tumour_classifier(rows) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_model_round_trips_through_a_file(tmp_path, kind):
    classifier = CLASSIFIERS[kind](*map(np.array, ARRAYS[kind].values()))
    card, path = RadiomicsCard(**CARD, classifier=kind), tmp_path / "model.safetensors"
    save_radiomics_model(RadiomicsModel(card, classifier, classifier), path)
    model = load_radiomics_model(str(path))
    assert model.card == card
    np.testing.assert_equal(
        [vars(model.tumour_classifier), vars(model.grade_classifier)], [vars(classifier)] * 2
    )


def test_modified_value_fails_the_checksum(tmp_path):
    forest, path = RandomForest(*map(np.array, ARRAYS["forest"].values())), tmp_path / "model.safetensors"
    save_radiomics_model(RadiomicsModel(RadiomicsCard(**CARD), forest), path)
    path.write_bytes(path.read_bytes().replace(np.float64(0.2).tobytes(), np.float64(0.9).tobytes()))
    with pytest.raises(ModelFileError, check=lambda error: error.problem == "checksum"):
        load_radiomics_model(path)


def make_chain(depth):
    """Return the arrays of one tree in which each split's left child is the next split."""
    feature, right = [0] * depth + [-1], [depth] * depth + [-1]
    return {"roots": [0], "feature": feature, "value": [0.5] * (depth + 1), "right": right}


@pytest.mark.parametrize(
    ("overrides", "array", "quantity"),
    [
        ({"right": [4, -1, -1, -1]}, "right", "node indices"),
        ({"right": [-2, -1, -1, -1]}, "right", "node indices"),
        ({"roots": [0, 2**62]}, "roots", "node indices"),
        ({"feature": [1, -1, -1, 0], "right": [2, -1, -1, 1]}, "right", "node indices"),
        ({"right": [0, -1, -1, -1]}, "right", "the tree depth"),
        (make_chain(MAX_DEPTH + 1), "right", "the tree depth"),
        ({"feature": [2, -1, -1, -1]}, "feature", "feature indices"),
        ({"feature": [-2, -1, -1, -1]}, "feature", "feature indices"),
        ({"value": [np.nan, 0.2, 1, 0.4]}, "value", "values"),
        ({"value": [2, 0.2, 1.5, 0.4]}, "value", "leaf scores"),
        ({"value": [[2, 0.2], [1, 0.4]]}, "value", "type and shape"),
        ({"right": [2.0, -1, -1, -1]}, "right", "type and shape"),
        ({"roots": 0}, "roots", "type and shape"),
        ({"roots": np.zeros(0, int)}, "roots", "the tree count"),
        ({"roots": [0] * (MAX_TREES + 1)}, "roots", "the tree count"),
        ({"kind": "svc", "scale": [1.0, 0]}, "scale", "scales"),
        ({"kind": "svc", "weights": [1e300, 1]}, "weights", "values"),
        ({"kind": "svc", "vectors": [[0.0, 1, 2], [9, 9, 9]]}, "vectors", "type and shape"),
    ],
)
def test_invalid_array_is_rejected(write_model, overrides, array, quantity):
    with pytest.raises(ClassifierError) as raised:
        load_radiomics_model(path := write_model(**overrides))
    assert (raised.value.sources, raised.value.array, raised.value.quantity) == (
        (str(path),),
        array,
        quantity,
    )


@pytest.mark.parametrize(
    ("card", "problem", "named_in_reason"),
    [
        ({"format_version": 2}, "version", "2"),
        ({"features": [], "importance": []}, "card", "features"),
        ({"features": ["psa", "adc_gradient_glcm_Contrast"]}, "card", "adc_gradient_glcm_Contrast"),
        ({"features": ["psa", "psa"]}, "card", "once"),
        ({"importance": [1]}, "card", "importance"),
        ({"operating_point": float("nan")}, "card", "operating_point"),
        ({"stride": [0, 1, 1]}, "card", "stride"),
        ({"spacing": [0.001, 1, 1]}, "card", "spacing"),
    ],
)
def test_invalid_card_is_rejected(write_model, card, problem, named_in_reason):
    with pytest.raises(ModelFileError) as raised:
        load_radiomics_model(path := write_model(card=card))
    assert (raised.value.sources, raised.value.problem) == ((str(path),), problem)
    assert named_in_reason in raised.value.reason


def test_tree_of_maximum_depth_is_accepted(write_model):
    model = load_radiomics_model(write_model(**make_chain(MAX_DEPTH)))
    assert model.tumour_classifier(np.zeros((1, 2))) == [0.5]


def test_any_corrupt_byte_is_rejected_or_gives_valid_scores(write_model):
    path, rejected_count = write_model(), 0
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x44]) + content[index + 1 :])
        try:
            assert 0 <= load_radiomics_model(path).tumour_classifier(np.ones((1, 2))) <= 1
        except InputError:
            rejected_count += 1
    assert rejected_count > len(content) / 2


def test_other_files_are_rejected(write_model, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "truncated").write_bytes(write_model().read_bytes()[:-5])
    save_file({"weights": np.ones(2)}, tmp_path / "no_card")
    problems = {
        "t2": "missing",
        tmp_path / "empty": "missing",
        tmp_path / "truncated": "damaged",
        tmp_path / "no_card": "damaged",
        write_model(right=None): "damaged",
        TINY_MODELS / "lesions.safetensors": "kind",
    }
    for name, problem in problems.items():
        with pytest.raises(ModelFileError) as raised:
            load_radiomics_model(name)
        assert raised.value.problem == problem, name


@pytest.mark.parametrize(
    ("code", "libraries"),
    [
        (
            "from hypercombiner.radiomics.model import *; load_radiomics_model(sys.argv[1])",
            "torch sklearn numba",
        ),
        ("import hypercombiner.radiomics.predict", "torch sklearn"),
    ],
)
def test_slow_libraries_are_not_imported(code, libraries):
    script = f"import sys; {code}; print([name for name in {libraries.split()} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script, TINY_RADIOMICS], text=True).strip() == "[]"


@pytest.mark.bundled_weights
@pytest.mark.parametrize("name", BUNDLED_RADIOMICS_MODELS)
def test_bundled_model_loads_and_matches_its_markdown_card(name):
    model, path = load_radiomics_model(name), WEIGHTS_DIRECTORY / f"radiomics-{name}.safetensors"
    assert path.with_suffix(".md").read_text(encoding="utf-8") == format_radiomics_card(model, path)
    assert "non-commercial" in model.card.licence
    assert not model.card.simulated
    assert path.stat().st_size < 2**20


@pytest.mark.bundled_weights
def test_default_model_needs_only_t2w():
    model = load_radiomics_model(BUNDLED_RADIOMICS_MODELS[0])
    assert (model.required_images, model.required_values) == (("t2w",), ())
