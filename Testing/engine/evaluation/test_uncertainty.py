"""The Monte Carlo uncertainty map, and the batched application of rules that it uses."""

import numpy as np
import pytest
import torch

from hypercombiner.data.modalities import MRI
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.ground_truth import GroundTruth
from hypercombiner.evaluation.plan import EvaluationPlan
from hypercombiner.evaluation.uncertainty import estimate_uncertainty, perturb_rule
from hypercombiner.rules import DecisionTable, LinearMixture, Stacking, ZonalRule, preset
from support.fake_source import create_encoded_case
from support.geometry import make_axial_volume

RULES = {
    "table": DecisionTable.from_number(63),
    "mixture": LinearMixture(MRI, [0.5, 0.5, 0]),
    "stacking": Stacking(MRI, [18, 18, 0, -8.5]),
}


def make_three_foci(**evidence):
    """Return a case with three foci, and their labels. Each argument is an input's evidence per focus."""
    zones = make_axial_volume(np.ones((1, 5, 15), np.uint8))
    region, labels = Region.from_zones(zones, 0), np.zeros(zones.grid.shape, np.uint16)
    for index in range(3):
        labels[:, 1:4, 5 * index + 1 : 5 * index + 4] = index + 1
    labels = region.extract_values(Volume(labels, zones.grid))
    probabilities = {name: np.array([0, *evidence.get(name, (0, 0, 0))])[labels] for name in MRI}
    truth = GroundTruth.from_mask(region, make_axial_volume(zones.array > 1), 0)
    return EvaluationCase(create_encoded_case(region, probabilities), truth), labels


@pytest.mark.parametrize(("family", "evidence"), [("table", 0.3), ("mixture", 0.5), ("stacking", 0.236)])
def test_a_lesion_at_the_threshold_is_more_uncertain_than_a_clear_one(family, evidence):
    case, labels = make_three_foci(t2w=(1, evidence, 0.02), dwi=(1, evidence, 0.02))
    estimate = estimate_uncertainty(case, ZonalRule.for_both_zones(RULES[family]), labels, draw_count=400)
    clear, borderline, absent = estimate.detection_rates
    assert clear > 0.9
    assert 0.2 < borderline < 0.7
    assert absent == 0
    assert estimate.voxel_frequency[labels == 2] == pytest.approx(borderline)
    assert estimate.scaled_variance[labels == 2].min() > estimate.scaled_variance[labels == 1].max()
    assert not estimate.voxel_frequency[labels == 0].any()


@pytest.mark.parametrize("family", RULES)
def test_the_map_depends_on_the_seed_but_not_on_an_ignored_input(family):
    def compute_map(seed, **ignored):
        case, labels = make_three_foci(t2w=(1, 0.3, 0.5), dwi=(0, 0.3, 0.5), **ignored)
        return estimate_uncertainty(
            case, ZonalRule.for_both_zones(RULES[family]), labels, seed
        ).voxel_frequency

    assert np.array_equal(compute_map(1, adc=(1, 1, 1)), compute_map(1))
    assert not np.array_equal(compute_map(2), compute_map(1))


@pytest.mark.parametrize("threshold", [0.05, 0.5, 0.95])
def test_table_decisions_flip_rarely_at_any_threshold(threshold):
    case, labels = make_three_foci(t2w=(1, 1, 0), dwi=(1, 0, 1))
    rule = ZonalRule.for_both_zones(DecisionTable.from_number(3), threshold)
    positive, *negatives = estimate_uncertainty(case, rule, labels, draw_count=300).detection_rates
    assert positive > 0.8
    assert 0 < max(negatives) < 0.2


@pytest.mark.parametrize("threshold", [0.01, 0.1, 0.5, 0.99])
def test_every_perturbed_rule_has_a_valid_conditioning_vector(threshold):
    """At a low threshold, all of a table's perturbed decisions can be 0."""
    rng, tables = np.random.default_rng(0), [DecisionTable.from_number(n) for n in (1, 51, 204, 254)]
    for rule in [*tables, *RULES.values(), Stacking(MRI, [1e6, 0, 0, -1e6])]:
        for _ in range(50):
            perturbed = perturb_rule(ZonalRule.for_both_zones(rule, threshold), rng, 0.5)
            corners = perturbed.peripheral.corners(MRI)
            assert corners.shape == (8,)
            assert 0 <= corners.min() <= corners.max() <= 1


def test_with_zero_spread_the_map_equals_the_result(phantom_evidence):
    rule, case = preset("pirads", MRI), EvaluationCase.from_evidence(phantom_evidence)
    labels = phantom_evidence.under(rule).labels
    estimate = estimate_uncertainty(case, rule, labels, spread=0, draw_count=2)
    assert labels.any()
    assert (estimate.voxel_frequency == (labels > 0)).all()


def test_matches_do_not_depend_on_the_thread_count(phantom, phantom_evidence):
    case = EvaluationCase.from_evidence(phantom_evidence, phantom.lesions)
    rules = [ZonalRule.for_both_zones(DecisionTable.from_number(number)) for number in range(1, 256, 6)]
    original_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 4):
            torch.set_num_threads(thread_count)
            results.append([matches.tobytes() for matches in case.match_rules(rules, [0.3, 0.6])])
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(original_count)
    assert results[0] == results[1]


def test_batched_rules_give_the_maps_that_segment_gives(phantom_evidence):
    candidates = EvaluationPlan.for_discovery(MRI, 0.5).listed[::20]
    rules = [preset("pirads", MRI), *(candidate.rule for candidate in candidates)]
    maps = EvaluationCase.from_evidence(phantom_evidence).map_rules(lambda probability, _: probability, rules)
    for rule, probability in zip(rules, maps, strict=True):
        np.testing.assert_allclose(probability, phantom_evidence.under(rule).probability, atol=1e-5)
