"""Properties that hold for rules of every family."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hypercombiner.data.modalities import MODALITIES
from hypercombiner.rules import PRESETS, DecisionTable, LinearMixture, Stacking, enumerate_conditions, preset
from hypercombiner.rules.editing import with_inputs

seeds = st.integers(0, 2**32 - 1)


def draw_rules(rng):
    names = MODALITIES[: rng.integers(1, 5)]
    is_used = rng.random(len(names)) < 0.8
    return [
        LinearMixture(names, rng.dirichlet(np.ones(len(names)))),
        Stacking(names, [*rng.normal(3, 5, len(names)) * is_used, rng.normal(0, 5)]),
        DecisionTable(names, rng.integers(0, 2, 2 ** len(names))),
    ]


def draw_evidence(rng):
    return dict(zip(MODALITIES, rng.random((4, 64)), strict=True))


@given(seeds)
def test_the_order_of_the_inputs_changes_no_value(seed):
    rng = np.random.default_rng(seed)
    evidence = draw_evidence(rng)
    for rule in draw_rules(rng):
        assert with_inputs(rule, rng.permutation(MODALITIES).tolist())(evidence) == pytest.approx(
            rule(evidence)
        )


@given(seeds)
def test_a_rule_is_monotone_exactly_when_more_evidence_never_lowers_it(seed):
    rng = np.random.default_rng(seed)
    evidence = dict(zip(MODALITIES, np.r_[rng.random((64, 4)), enumerate_conditions(4)].T, strict=True))
    for rule in draw_rules(rng):
        changes = [rule(evidence | {name: np.ones(80)}) - rule(evidence) for name in MODALITIES]
        assert rule.is_monotone == (np.min(changes) > -1e-14)


@given(seeds, st.floats(0.01, 0.99))
def test_acts_as_matches_the_rule_and_is_monotone_in_the_threshold(seed, threshold):
    for rule in draw_rules(np.random.default_rng(seed)):
        binary_evidence = dict(
            zip(rule.modalities, enumerate_conditions(len(rule.modalities)).T.astype(float), strict=True)
        )
        decisions = np.array(rule.acts_as(threshold).decisions)
        assert np.array_equal(decisions, rule(binary_evidence) >= threshold)
        assert (rule.acts_as((1 + threshold) / 2).decisions <= decisions).all()


@given(st.sampled_from(list(PRESETS)), st.sets(st.sampled_from(MODALITIES)), st.sampled_from(MODALITIES[:3]))
def test_a_preset_uses_only_available_inputs_and_is_negative_without_evidence(name, others, mri_input):
    available = sorted({mri_input, *others})
    for rule in preset(name, available).by_zone.values():
        assert set(rule.used_inputs) <= set(available)
        assert rule.is_monotone
        assert rule.corners(available)[[0, -1]].tolist() == [0, 1]
