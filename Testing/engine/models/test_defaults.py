import pytest
from pydantic import ValidationError

from hypercombiner.models.cards import MAX_MEMBER_COUNT, LesionCard
from hypercombiner.models.defaults import find_defaults, find_score_defaults
from hypercombiner.rules import DecisionTable, ZonalRule, preset, serialize_rule
from support.tiny_models import make_defaults

ADC_DEFAULTS = make_defaults()[1].model_dump()
CONSTANT_RULE = ZonalRule.for_both_zones(DecisionTable(["adc"], [0, 0]))


def make_member(defaults=(), threshold=0.5):
    return {"held_out_patients": (), "threshold": threshold, "defaults": defaults}


def override_score(**fields):
    return ADC_DEFAULTS | {"score": ADC_DEFAULTS["score"] | fields}


def test_a_card_without_the_optional_fields_has_no_defaults(models):
    card = models.lesions.card
    assert (card.defaults, card.members, card.registration) == ((), (), "none")


def test_valid_defaults_survive_a_json_round_trip(models):
    fields = {"defaults": make_defaults(), "members": [make_member([ADC_DEFAULTS])], "registration": "rigid"}
    card = LesionCard.model_validate(models.lesions.card.model_dump() | fields)
    assert LesionCard.model_validate_json(card.model_dump_json()) == card


@pytest.mark.parametrize(
    ("fields", "location"),
    [
        ({"registration": "affine"}, ("registration",)),
        ({"members": [make_member(threshold=1)]}, ("members", 0, "threshold")),
        ({"members": [make_member()] * (MAX_MEMBER_COUNT + 1)}, ("members",)),
        ({"members": [make_member([ADC_DEFAULTS] * 2)]}, ()),
        ({"defaults": [ADC_DEFAULTS] * 2}, ()),
        ({"defaults": [ADC_DEFAULTS | {"inputs": ("adc", "pet")}]}, ()),
        ({"defaults": [ADC_DEFAULTS | {"rule": {}}]}, ("defaults", 0)),
        ({"defaults": [ADC_DEFAULTS | {"rule": serialize_rule(preset("any", ["t2w"]))}]}, ("defaults", 0)),
        ({"defaults": [ADC_DEFAULTS | {"rule": serialize_rule(CONSTANT_RULE)}]}, ("defaults", 0)),
        ({"defaults": [override_score(weights={"t2w": 1})]}, ("defaults", 0)),
        ({"defaults": [override_score(weights={})]}, ("defaults", 0, "score", "weights")),
        ({"defaults": [override_score(bias=float("nan"))]}, ("defaults", 0, "score", "bias")),
        ({"defaults": [override_score(case_slope=1e300)]}, ("defaults", 0, "score", "case_slope")),
    ],
)
def test_an_invalid_card_is_rejected(models, fields, location):
    with pytest.raises(ValidationError) as raised:
        LesionCard.model_validate(models.lesions.card.model_dump() | fields)
    assert [error["loc"] for error in raised.value.errors()] == [location]


@pytest.mark.parametrize(
    ("available", "rule_inputs", "score_inputs"),
    [
        (("adc", "t2w"), ("t2w", "adc"), ("t2w", "adc")),
        (("adc", "radiomics", "user_map"), ("adc",), ("adc",)),
        (("t2w", "adc", "pet"), None, ("t2w", "adc")),
        (("t2w", "dwi"), None, ("t2w",)),
        (("dwi", "pet"), None, None),
    ],
)
def test_the_rule_needs_the_exact_images_and_the_score_a_subset(available, rule_inputs, score_inputs):
    assert getattr(find_defaults(make_defaults(), available), "inputs", None) == rule_inputs
    assert getattr(find_score_defaults(make_defaults(), available), "inputs", None) == score_inputs
