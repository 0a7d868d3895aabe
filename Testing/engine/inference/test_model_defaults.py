"""The default rule, scores and registration of a calibrated lesion model."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.data.checks import UnusableImageError
from hypercombiner.data.volume import Volume
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.runner import Runner
from hypercombiner.rules import RuleChoice
from hypercombiner.significance import scores
from hypercombiner.significance.evidence_score import NO_CASE_SCORE_NOTE
from support.errors import expect_error
from support.misalignment import displace_volume
from support.tiny_models import DEFAULT_RULE_THRESHOLD, TINY_MODELS, TINY_SIGNIFICANCE, write_calibrated_model


@pytest.fixture(scope="module")
def load_case(tmp_path_factory, zoned_case):
    """Return a function that reads the phantom into a new Runner. An image of None is removed."""
    directory = write_calibrated_model(tmp_path_factory.mktemp("model"), registration="rigid")

    def create_runner(images=(), model=directory, register="none", **options):
        runner = Runner(model, "cpu", register=register, **options)
        images = {name: image for name, image in (zoned_case.images | dict(images)).items() if image}
        runner.read(replace(zoned_case, images=images))
        return runner

    return create_runner


@pytest.fixture(scope="module")
def runner(load_case):
    return load_case()


def displace_images(phantom, names, offset_mm):
    images = phantom.case.images
    return {name: displace_volume(images[name], lambda p: p - np.array([offset_mm, 0, 0])) for name in names}


@pytest.mark.parametrize("name", [None, "default"])
def test_the_default_rule_has_its_own_threshold_and_describes_its_weights(runner, name):
    rule = runner.under(name).rule
    assert rule == runner.get_default_rule(runner.case)
    assert rule.threshold == DEFAULT_RULE_THRESHOLD
    assert rule.words() == "40% T2W + 60% ADC evidence is at least 0.4"
    assert runner.resolve_rule(RuleChoice(name, 0.7), runner.case) == replace(rule, threshold=0.7)


def test_a_preset_keeps_the_models_threshold(runner):
    rule = runner.under("pirads").rule
    assert (rule.name, rule.threshold) == ("pirads", runner.models.lesions.card.threshold)


def test_the_scores_do_not_depend_on_the_rule_or_change_the_labels(runner):
    points, results = runner.under().scoring_points, []
    for name in ("default", "pirads", "majority", "any"):
        results.append(runner.scored(unscored := runner.under(name), points))
        assert np.array_equal(results[-1].labels, unscored.labels)
    assert len({(result.points, result.case_score) for result in results}) == 1
    assert np.ptp([max(score.value for score in result.scores) for result in results]) < 0.01
    models = results[0].provenance.models
    assert models["significance"] == models["lesions"]
    assert scores.get_significance_explanation(models) == scores.EVIDENCE_SCORE_EXPLANATION


def test_edited_outlines_keep_the_case_score(runner, phantom):
    assert runner.scored(runner.under()).with_outlines(phantom.lesions).case_score == runner.case_score > 0.5


def test_a_chosen_classifier_scores_the_lesions_but_not_the_case(load_case, runner):
    custom = load_case(significance=TINY_SIGNIFICANCE)
    result = custom.scored(custom.under())
    assert result.case_score == runner.case_score
    assert result.provenance.models["significance"] == custom.classifier.summary
    assert scores.get_significance_explanation(result.provenance.models) == scores.SIGNIFICANCE_EXPLANATION


def test_a_model_without_defaults_uses_the_preset_and_has_no_case_score(load_case):
    runner = load_case(model=TINY_MODELS, register=None)
    summary = runner.summarise_case()
    assert (summary.default_rule, summary.case_score, summary.registration) == (None, None, "none")
    assert summary.provenance.models["significance"] == runner.classifier.summary
    assert runner.under("default").rule.name == "pirads"


def test_pet_selects_the_preset_and_keeps_the_mri_score(load_case, runner, phantom):
    with_pet = load_case({"pet": phantom.pet})
    assert (with_pet.under().rule.name, with_pet.case_score) == ("pirads+pet", runner.case_score)


def test_an_unusable_image_stops_the_default_rule_but_the_score_uses_the_others(load_case, phantom):
    adc = phantom.case.images["adc"]
    runner = load_case({"adc": Volume(np.zeros_like(adc.array), adc.grid)})
    with expect_error(UnusableImageError):
        runner.under()
    t2w_only = load_case({"adc": None, "dwi": None})
    assert runner.case_score == t2w_only.case_score > 0
    assert any("only T2W" in note for note in runner.evidence.provenance.notes)


def test_partial_coverage_gives_a_note_instead_of_a_case_score(load_case, phantom):
    array = (adc := phantom.case.images["adc"]).array.copy()
    array[len(array) // 2 + 2] = 0
    summary = load_case({"adc": Volume(array, adc.grid)}).summarise_case()
    assert summary.case_score is None
    assert NO_CASE_SCORE_NOTE in summary.provenance.notes


def test_the_summary_stores_the_defaults_and_they_are_optional(runner):
    fields = json.loads(json.dumps(runner.summarise_case().to_json()))
    summary, result = CaseSummary.from_json(fields), runner.under()
    assert summary.default_rule == result.rule
    rebuilt = summary.build_result(result.rule, result.evidence, result.probability, result.labels)
    assert rebuilt.case_score == runner.case_score
    del fields["default_rule"], fields["case_score"], fields["registration"]
    summary = CaseSummary.from_json(fields)
    assert (summary.default_rule, summary.case_score, summary.registration) == (None, None, "none")


def test_default_registration_corrects_an_offset_that_none_rejects(load_case, phantom):
    images = displace_images(phantom, ["dwi", "adc"], 12)
    runner = load_case(images, register=None)
    result = runner.under()
    assert (runner.summarise_case().registration, bool(result.lesions)) == ("rigid", True)
    assert result.provenance.alignment["words"][0] in result.provenance.notes
    with expect_error(UnusableImageError, problem="misaligned", option="register"):
        load_case(images, register="none").under()


def test_an_image_that_is_still_displaced_after_registration_is_rejected(load_case, phantom):
    runner = load_case(displace_images(phantom, ["adc"], 12), register=None)
    assert runner.under().provenance.alignment["lost"].keys() == {"dwi"}
    with expect_error(UnusableImageError, problem="misaligned"):
        runner.under("pirads")


@pytest.mark.parametrize("images", [{}, {"dwi": None, "adc": None}], ids=["aligned", "t2w_only"])
def test_default_registration_adds_no_note_without_an_offset(load_case, images):
    default, disabled, requested = (
        load_case(images, register=method).evidence.provenance.notes for method in (None, "none", "rigid")
    )
    assert default == disabled != requested
