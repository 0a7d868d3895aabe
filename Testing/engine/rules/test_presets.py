from itertools import combinations

import pytest

from hypercombiner.data.modalities import MODALITIES, MRI, PERIPHERAL, TRANSITION
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.rules import PRESETS, DecisionTable, RuleChoice, ZonalRule, get_default_preset, preset

MRI_SUBSETS = [subset for size in (1, 2, 3) for subset in combinations(MRI, size)]


def test_pirads_is_rule_119_in_the_peripheral_zone_and_31_in_the_transition_zone():
    rule = preset("pirads", MODALITIES, 0.4)
    assert {zone: table.number for zone, table in rule.by_zone.items()} == {PERIPHERAL: 119, TRANSITION: 31}
    assert (rule.name, rule.note, rule.threshold, rule.used_inputs) == ("pirads", "", 0.4, MRI)
    assert rule.words() == "peripheral zone: DWI or ADC; transition zone: T2W, or both DWI and ADC"


@pytest.mark.parametrize(
    ("available", "peripheral", "transition", "absent"),
    [
        (("t2w", "dwi"), "DWI", "T2W", "ADC"),
        (("adc", "t2w"), "ADC", "T2W", "DWI"),
        (("dwi", "adc"), "DWI or ADC", "DWI and ADC", "T2W"),
        (("t2w",), "T2W", "T2W", "DWI and ADC"),
        (("dwi",), "DWI", "DWI", "T2W and ADC"),
        (("adc",), "ADC", "ADC", "T2W and DWI"),
    ],
)
def test_pirads_adapts_to_absent_images_and_notes_the_adaptation(available, peripheral, transition, absent):
    rule = preset("pirads", available)
    assert (rule.peripheral.words(), rule.transition.words()) == (peripheral, transition)
    assert f"without {absent} ({rule.words()})" in rule.note


@pytest.mark.parametrize("mri", MRI_SUBSETS)
def test_pirads_with_pet_is_pirads_or_pet(mri):
    plain, with_pet = preset("pirads", mri), preset("pirads+pet", (*mri, "pet"))
    for zone, rule in with_pet.by_zone.items():
        without, positive = rule.corners(("pet", *mri)).reshape(2, -1)
        assert without.tolist() == plain.by_zone[zone].corners(mri).tolist()
        assert positive.all()


def test_pet_alone_works_by_default_but_not_under_plain_pirads():
    assert preset(get_default_preset(["pet"]), ["pet"]).words() == "PET"
    with pytest.raises(MissingInputError, check=lambda error: error.name in MRI):
        preset("pirads", ["pet"])


def test_pet_switches_the_default():
    assert (get_default_preset(MRI), get_default_preset(MODALITIES)) == ("pirads", "pirads+pet")


def test_votes_count_every_available_input():
    assert [preset(name, MRI).peripheral.number for name in ("any", "majority", "all")] == [127, 23, 1]
    assert preset("majority", MODALITIES).words() == "at least three of T2W, DWI, ADC and PET"
    assert preset("any", ("radiomics", "t2w")).words() == "T2W or Radiomics"


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_can_find_a_lesion_with_any_images(name):
    for available in MRI_SUBSETS:
        rule = preset(name, available)
        rule.require_inputs(available)
        assert all(zone_rule.is_monotone and not zone_rule.is_constant for zone_rule in rule.by_zone.values())


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(InvalidValueError) as error:
        preset("likert", MRI)
    assert error.value.name == "preset"
    assert all(name in str(error.value) for name in PRESETS)


def test_a_zonal_rule_requires_only_what_either_zone_uses():
    rule = ZonalRule(DecisionTable.from_number(85), DecisionTable.from_number(15))
    assert rule.used_inputs == ("t2w", "adc")
    rule.require_inputs(("adc", "t2w"))
    with pytest.raises(MissingInputError, check=lambda error: error.name == "t2w"):
        rule.require_inputs(("dwi", "adc"))


@pytest.mark.parametrize("threshold", [0, 1, -0.5, 50, float("nan"), "0.5"])
def test_a_threshold_must_be_strictly_between_0_and_1(threshold):
    with pytest.raises(InvalidValueError, check=lambda error: error.name == "threshold"):
        ZonalRule.for_both_zones(DecisionTable.from_number(15), threshold)


def test_only_the_default_choice_adapts_to_pet():
    assert RuleChoice().resolve_rule(MODALITIES, 0.3).name == "pirads+pet"
    assert "pet" not in RuleChoice("pirads").resolve_rule(MODALITIES, 0.3).used_inputs


def test_a_choice_without_a_threshold_takes_that_of_the_model():
    assert RuleChoice().resolve_rule(MRI, 0.3).threshold == 0.3
    table = DecisionTable.from_number(23)
    resolved = RuleChoice(ZonalRule.for_both_zones(table), 0.7).resolve_rule(MODALITIES, 0.3)
    assert resolved == ZonalRule.for_both_zones(table, 0.7)
