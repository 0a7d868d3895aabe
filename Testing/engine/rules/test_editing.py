import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.rules import DecisionTable, LinearMixture, Stacking
from hypercombiner.rules.editing import with_alpha, with_beta, with_decision, with_inputs


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 100)), min_size=1, max_size=30))
def test_alpha_stays_on_the_simplex_after_any_edits(edits):
    rule = LinearMixture(MODALITIES, [0.25] * 4)
    for index, percent in edits:
        rule = with_alpha(rule, index, percent / 100)
        assert rule.alpha[index] == percent / 100
        assert sum(rule.alpha) == pytest.approx(1, abs=1e-12)


def test_editing_one_alpha_keeps_the_proportions_of_the_others():
    assert with_alpha(LinearMixture(MODALITIES, [0.2, 0.6, 0.2, 0]), 0, 0.6).alpha == pytest.approx(
        (0.6, 0.3, 0.1, 0)
    )
    assert with_alpha(LinearMixture(MRI, [1, 0, 0]), 0, 0.5).alpha == (0.5, 0.25, 0.25)
    assert with_alpha(LinearMixture(["adc"], [1]), 0, 0.3).alpha == (1,)


def test_editing_a_beta_or_a_decision_changes_only_that_entry():
    assert with_beta(Stacking(MRI, [1, 2, 3, -4]), 3, 0).beta == (1, 2, 3, 0)
    assert with_decision(DecisionTable.from_number(119), 4, True).number == 127


@pytest.mark.parametrize(
    "rule", [LinearMixture(MRI, [0, 0.3, 0.7]), Stacking(MRI, [0, 5, -2, 1]), DecisionTable.from_number(119)]
)
def test_with_inputs_preserves_the_values_of_a_rule(rule):
    evidence = dict(zip(MODALITIES, np.random.default_rng(0).random((4, 50)), strict=True))
    for names in (MODALITIES, ("dwi", "adc")):
        assert with_inputs(rule, names).modalities == names
        np.testing.assert_allclose(with_inputs(rule, names)(evidence), rule(evidence))
