from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from hypercombiner.data.modalities import MRI
from hypercombiner.data.region import Region
from hypercombiner.errors import MissingInputError
from hypercombiner.inference.fusion import RULE_BATCH_SIZE, EncodedCase
from hypercombiner.rules import DecisionTable, LinearMixture, ZonalRule, preset
from support.fake_source import create_encoded_case


def test_a_sweep_gives_the_map_of_each_rule(conditioned_evidence):
    count = 3 if conditioned_evidence.needs_forward_pass else 2 * RULE_BATCH_SIZE
    tables = [DecisionTable.from_number(number) for number in np.linspace(0, 255, count).astype(int)]
    rules = [
        *map(ZonalRule.for_both_zones, tables),
        *map(ZonalRule, tables, tables[1:]),
        preset("pirads", MRI),
    ]
    for rule, probability in zip(rules, conditioned_evidence.predict_probabilities(rules), strict=True):
        assert probability.dtype == np.float32
        np.testing.assert_allclose(
            probability, conditioned_evidence.under(rule).probability, rtol=0, atol=1e-5
        )


def test_a_sweep_rejects_a_rule_that_needs_an_absent_input(phantom):
    encoded = create_encoded_case(Region.from_zones(phantom.zones, 4), {"t2w": phantom.lesions})
    with pytest.raises(MissingInputError) as raised:
        list(encoded.predict_probabilities([preset("any", ["adc"])]))
    assert raised.value.name == "adc"


def test_a_negated_input_is_not_positive_where_it_has_no_data(phantom):
    region = Region.from_zones(phantom.zones, 4)
    is_missing = np.arange(len(region.voxels)) % 3 == 0
    encoded = create_encoded_case(region, {"dwi": np.where(is_missing, np.nan, 0.25)})
    rule = ZonalRule(DecisionTable(["dwi"], [1, 0]), DecisionTable(["dwi", "adc"], [1, 1, 0, 0]))
    for probability in (encoded.fuse_evidence(rule)[1], *encoded.predict_probabilities([rule])):
        assert np.array_equal(probability, np.where(is_missing, 0, 0.75))


def test_every_kind_of_source_is_restored_from_its_arrays(phantom, zoned_case, conditioned_models):
    images = {"adc": zoned_case.images["adc"].crop(np.s_[6:21, 0:64, 0:64]), "pet": phantom.pet}
    case = replace(zoned_case, images=images, evidence={"mine": phantom.lesions})
    model, rule = conditioned_models.lesions, preset("majority", case.inputs)
    encoded = EncodedCase.from_case(case, phantom.zones, model, case.inputs)
    restored = EncodedCase.from_arrays(encoded.to_arrays() | {"other": np.zeros(1)}, phantom.zones, model)
    assert list(restored.encodings) == ["adc", "pet", "mine"]
    assert restored.encodings["adc"].missing_indices.size
    np.testing.assert_equal(restored.fuse_evidence(rule), encoded.fuse_evidence(rule))


@pytest.mark.parametrize(
    ("rule", "fractions"),
    [
        (DecisionTable.from_number(31), (1, 0, 0)),  # T2W, or both DWI and ADC
        (DecisionTable.from_number(119), (0, 0, 0)),  # DWI or ADC
        (DecisionTable.from_number(127), (0, 0, 0)),  # any
        (DecisionTable.from_number(15), (0, 0, 0)),  # T2W
        (DecisionTable.from_number(23), (0, 0, 0)),  # majority
        (LinearMixture(MRI, (0.5, 0.4, 0.1)), (0.25 * 0.6 * 0.9, 0.24 * 0.5 * 0.9, 0.09 * 0.5 * 0.6)),
    ],
)
def test_the_logit_penalty_applies_where_a_modality_is_sufficient_but_not_necessary(
    phantom, models, rule, fractions
):
    def compute_logits(penalty):
        card = models.lesions.card.model_copy(update={"cautions": dict.fromkeys(MRI, penalty)})
        encoded = EncodedCase.from_case(phantom.case, phantom.zones, replace(models.lesions, card=card), MRI)
        maps, _ = encoded.fuse_evidence(ZonalRule.for_both_zones(rule))
        return logit([maps[name][:50] for name in MRI])

    differences = np.median(compute_logits(0) - compute_logits(2), axis=1)
    assert differences == pytest.approx(np.multiply(fractions, 2), abs=1e-3)
