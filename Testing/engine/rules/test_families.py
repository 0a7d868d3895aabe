import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.errors import MissingInputError
from hypercombiner.rules import DecisionTable, LinearMixture, Stacking
from hypercombiner.rules.validation import InvalidRuleError

tables = st.integers(0, 2**16 - 1).map(lambda number: DecisionTable.from_number(number, MODALITIES))
mixtures = (
    st.lists(st.integers(0, 9), min_size=4, max_size=4)
    .filter(any)
    .map(lambda parts: LinearMixture(MODALITIES, np.divide(parts, sum(parts))))
)
stackings = st.lists(st.floats(-1e6, 1e6), min_size=5, max_size=5).map(lambda b: Stacking(MODALITIES, b))
rules = tables | mixtures | stackings
probabilities = arrays(np.float32, (4, 30), elements=st.floats(0, 1, width=32))

WITHOUT_T2W = [
    DecisionTable.from_number(119),
    DecisionTable.from_number(102),
    LinearMixture(MRI, (0, 0.3, 0.7)),
    Stacking(MRI, (0, 3, -2, 0.5)),
]
CONSTANT = [DecisionTable.from_number(0), DecisionTable.from_number(255), Stacking(MRI, (0, 0, 0, 1))]


@pytest.fixture
def evidence():
    return dict(zip(MRI, np.random.default_rng(0).random((3, 5, 7), dtype=np.float32), strict=True))


def test_each_family_follows_its_formula(evidence):
    t2w, dwi, adc = evidence.values()
    expected = {
        LinearMixture(MRI, (0.2, 0.3, 0.5)): 0.2 * t2w + 0.3 * dwi + 0.5 * adc,
        Stacking(MRI, (1, 2, -3, 0.5)): 1 / (1 + np.exp(-(t2w + 2 * dwi - 3 * adc + 0.5))),
        DecisionTable.from_number(119): 1 - (1 - dwi) * (1 - adc),
        DecisionTable.from_number(31): 1 - (1 - t2w) * (1 - dwi * adc),
    }
    for rule, values in expected.items():
        np.testing.assert_allclose(rule(evidence), values, atol=1e-6)


@given(tables, probabilities)
def test_a_table_gives_the_probability_of_a_positive_row_under_independent_inputs(table, values):
    expected = np.zeros(values.shape[1])
    for row, decision in zip(np.ndindex(2, 2, 2, 2), table.decisions, strict=True):
        expected += decision * np.where(np.array(row)[:, None], values, 1 - values).prod(axis=0)
    np.testing.assert_allclose(table(dict(zip(MODALITIES, values, strict=True))), expected, atol=1e-6)


@given(rules, probabilities)
def test_any_rule_gives_new_float32_probabilities_without_warnings(rule, values):
    before = values.copy()
    with warnings.catch_warnings(action="error"):
        result = rule(dict(zip(MODALITIES, values, strict=True)))
    assert result.dtype == np.float32
    assert 0 <= result.min() <= result.max() <= 1
    assert not np.shares_memory(result, values)
    assert np.array_equal(values, before)


@pytest.mark.parametrize("rule", WITHOUT_T2W)
def test_an_ignored_input_can_be_absent_or_nan_without_changing_the_result(rule, evidence):
    expected = rule(evidence).tobytes()
    assert rule.used_inputs == ("dwi", "adc")
    assert rule(evidence | {"t2w": np.full((5, 7), np.nan)}).tobytes() == expected
    assert rule({name: evidence[name] for name in rule.used_inputs}).tobytes() == expected


@pytest.mark.parametrize("rule", WITHOUT_T2W)
def test_a_missing_used_input_is_rejected(rule, evidence):
    with pytest.raises(MissingInputError) as error:
        rule({"dwi": evidence["dwi"]})
    assert error.value.name == "adc"


@pytest.mark.parametrize("rule", CONSTANT)
def test_a_constant_rule_takes_its_shape_from_any_array(rule):
    result = rule({"other": np.array([[np.nan, np.inf, 0]], np.float32)})
    assert rule.is_constant
    assert (result.shape, result.dtype) == ((1, 3), np.float32)
    np.testing.assert_allclose(result, rule.corners(MRI)[0])
    with pytest.raises(MissingInputError, check=lambda error: error.name == "evidence"):
        rule({})


@pytest.mark.parametrize("rule", WITHOUT_T2W + CONSTANT)
def test_torch_gives_the_same_values_and_correct_gradients(rule, evidence):
    import torch

    tensors = {name: torch.from_numpy(values) for name, values in evidence.items()}
    assert rule(tensors).dtype == torch.float32
    np.testing.assert_allclose(rule(tensors), rule(evidence), atol=1e-6)
    inputs = torch.stack(list(tensors.values())).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda stack: rule(dict(zip(MRI, stack, strict=True))), inputs)


def test_a_saturated_stacking_rule_keeps_finite_gradients():
    import torch

    dwi = torch.tensor([0.0, 1.0], requires_grad=True)
    Stacking(["dwi"], (400, -200))({"dwi": dwi}).sum().backward()
    assert dwi.grad.isfinite().all()


def test_the_package_imports_no_library_but_numpy():
    script = "import sys, hypercombiner.rules; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"torch", "scipy", "SimpleITK", "pydantic"} & set(loaded.stdout.split())


def test_a_rule_number_is_the_decision_vector_with_its_first_entry_most_significant():
    assert DecisionTable.from_number(31).decisions == (0, 0, 0, 1, 1, 1, 1, 1)
    for number in range(256):
        table = DecisionTable.from_number(number)
        assert table.number == number
        assert tuple(table.corners(MRI)) == table.decisions


def test_corners_follow_the_given_order_and_take_unlisted_inputs_as_negative():
    rule = LinearMixture(("t2w", "dwi", "pet"), (0.125, 0.25, 0.625))
    assert rule.corners(MRI).tolist() == [0, 0, 0.25, 0.25, 0.125, 0.125, 0.375, 0.375]
    assert rule.corners(("pet", "t2w")).tolist() == [0, 0.125, 0.625, 0.75]


def test_twenty_tables_of_three_inputs_are_monotone():
    assert sum(DecisionTable.from_number(number).is_monotone for number in range(256)) == 20


def test_stacking_is_monotone_unless_a_weight_is_negative():
    assert Stacking(MRI, (1, 0, 2, -5)).is_monotone
    assert not Stacking(MRI, (1, -0.1, 2, 5)).is_monotone


def test_a_value_at_the_threshold_is_positive_despite_rounding():
    assert 0.1 + 0.7 < 0.8
    assert LinearMixture(MRI, (0.1, 0.7, 0.2)).acts_as(0.8).decisions == (0, 0, 0, 1, 0, 0, 1, 1)
    assert LinearMixture(MRI, (0.1, 0.7, 0.2)).acts_as(0.800001).decisions == (0, 0, 0, 1, 0, 0, 0, 1)
    assert Stacking(["dwi"], (0.3, -0.1 - 0.2)).acts_as(0.5).decisions == (0, 1)
    assert DecisionTable.from_number(1).acts_as(1e-12).number == 1


@pytest.mark.parametrize("weight", [0.33, 0.333, 0.335])
def test_a_rounded_alpha_is_normalised(weight):
    assert LinearMixture(MRI, [weight] * 3).alpha == pytest.approx([1 / 3] * 3)


@given(rules)
def test_rules_are_immutable_hashable_and_picklable(rule):
    assert {pickle.loads(pickle.dumps(rule)), rule} == {rule}
    with pytest.raises(AttributeError):
        rule.modalities = MRI


def test_lists_and_arrays_make_the_same_rule_as_tuples():
    assert {LinearMixture(list(MRI), np.array([1, 0, 0]))} == {LinearMixture(MRI, (1.0, 0.0, 0.0))}
    assert LinearMixture(MRI, (1, 0, 0)) != DecisionTable.from_number(15)


@pytest.mark.parametrize(
    ("create_rule", "arguments", "name", "problem"),
    [
        (LinearMixture, (MRI, (np.nan, 0.5, 0.5)), "alpha", "value"),
        (LinearMixture, (MRI, (-0.1, 0.6, 0.5)), "alpha", "negative"),
        (LinearMixture, (MRI, (0.3, 0.3, 0.3)), "alpha", "sum"),
        (LinearMixture, (MRI, (0, 0, 0)), "alpha", "sum"),
        (LinearMixture, (MRI, (0.5, 0.5)), "alpha", "length"),
        (LinearMixture, (("dwi", "dwi"), (0.5, 0.5)), "modalities", "duplicate"),
        (LinearMixture, ("pet", (0.2, 0.3, 0.5)), "modalities", "value"),
        (LinearMixture, ((), ()), "modalities", "length"),
        (LinearMixture, (list("abcdefghi"), [1 / 9] * 9), "modalities", "length"),
        (Stacking, (MRI, (1, 1, 1)), "beta", "length"),
        (Stacking, (MRI, (1, 1, 1, np.inf)), "beta", "value"),
        (Stacking, (MRI, (1e39, 1, 1, 1)), "beta", "value"),
        (DecisionTable, (MRI, (0, 1)), "decisions", "length"),
        (DecisionTable, (["dwi"], (0, 0.5)), "decisions", "value"),
        (DecisionTable.from_number, (256,), "number", "value"),
        (DecisionTable.from_number, (-1,), "number", "value"),
        (DecisionTable.from_number, (1.5,), "number", "value"),
    ],
)
def test_invalid_parameters_are_rejected(create_rule, arguments, name, problem):
    with pytest.raises(InvalidRuleError) as error:
        create_rule(*arguments)
    assert (error.value.name, error.value.problem) == (name, problem)
