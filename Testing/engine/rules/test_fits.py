import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.errors import LimitExceededError
from hypercombiner.rules import (
    DecisionTable,
    enumerate_conditions,
    fit_mixture,
    fit_stacking,
    fit_stackings,
    separable_rules,
)
from hypercombiner.rules.validation import MAX_INPUTS, InvalidRuleError

# Table 2: alpha before rounding, residual, t values. The paper misprints rule 119's t values.
PAPER_MIXTURES = {
    63: ((5 / 11, 5 / 11, 1 / 11), 0.0781, (2.2048, 2.2048, 0.4410)),
    31: ((0.6, 0.2, 0.2), 0.0625, (2.3664, 0.7888, 0.7888)),
    119: ((1 / 11, 5 / 11, 5 / 11), 0.0781, (0.4410, 2.2048, 2.2048)),
}
# Tables 2, 5 and 6.
PAPER_BETAS = {
    1: (14.74, 14.74, 14.74, -37.27),
    8: (16.35, -16.74, -16.74, -8.52),
    15: (19.94, -0.36, -0.36, -9.42),
    17: (-0.35, 17.05, 17.05, -25.57),
    19: (14.23, 29.15, 14.23, -36.02),
    31: (30.67, 14.84, 14.84, -22.36),
    32: (-16.74, 16.35, -16.74, -8.52),
    34: (-0.21, 17.98, -18.37, -9.03),
    43: (17.53, 17.53, -17.74, -8.58),
    47: (31.51, 15.34, -15.49, -7.74),
    48: (-18.37, 17.98, -0.21, -9.03),
    49: (-15.23, 30.51, 14.83, -22.59),
    63: (18.17, 18.17, -0.20, -8.53),
    76: (15.38, -31.55, 15.38, -7.49),
    113: (-17.74, 17.53, 17.53, -8.58),
    117: (-15.49, 15.34, 31.51, -7.74),
    119: (-0.20, 18.17, 18.17, -8.53),
}
# Table 2. The paper misprints exp(-0.20) as 0.98.
PAPER_ODDS = {
    63: (7.78e7, 7.78e7, 0.82, 1.97e-4),
    31: (2.09e13, 2.79e6, 2.79e6, 1.95e-10),
    119: (0.82, 7.78e7, 7.78e7, 1.97e-4),
}
TABLES = [DecisionTable.from_number(number) for number in range(256)]


@pytest.fixture(scope="module")
def fits():
    return fit_stackings(TABLES)


def is_separable_by_linear_program(table):
    rows = enumerate_conditions(len(table.modalities))
    signed = np.column_stack([rows, np.ones(len(rows))]) * (1 - 2 * np.array(table.decisions))[:, None]
    return linprog(np.zeros(signed.shape[1]), signed, -np.ones(len(rows)), bounds=(None, None)).success


@pytest.mark.parametrize("number", PAPER_MIXTURES)
def test_mixture_fits_match_the_paper_to_four_decimals(number):
    alpha, residual, t_values = PAPER_MIXTURES[number]
    fit = fit_mixture(TABLES[number])
    assert fit.alpha == pytest.approx(alpha)
    assert fit.residual == pytest.approx(residual, abs=5e-5)
    assert fit.t_values == pytest.approx(t_values, abs=5e-5)


@pytest.mark.parametrize("number", PAPER_BETAS)
def test_betas_match_the_paper_to_its_last_digit(number, fits):
    assert fits[number].beta == pytest.approx(PAPER_BETAS[number], abs=0.01)


@pytest.mark.parametrize("number", PAPER_ODDS)
def test_odds_ratios_match_the_paper_to_one_percent(number, fits):
    assert fits[number].odds_ratios == pytest.approx(PAPER_ODDS[number], rel=0.01, abs=0)


@given(st.integers(1, 6).flatmap(lambda n: st.lists(st.booleans(), min_size=2**n, max_size=2**n)))
def test_mixture_fits_of_any_size_equal_plain_least_squares(decisions):
    names = list("abcdef"[: len(decisions).bit_length() - 1])
    rows, fit = enumerate_conditions(len(names)), fit_mixture(DecisionTable(names, decisions))
    assert fit.coefficients == pytest.approx(np.linalg.lstsq(rows, decisions)[0], abs=1e-12)
    covariance = np.var(decisions, ddof=1) * np.linalg.inv(rows.T @ rows)
    assert np.sqrt(np.diag(covariance)) == pytest.approx(fit.standard_error)


@pytest.mark.parametrize(("number", "acts_as"), [(119, 23), (63, 23), (31, 15)])
def test_a_mixture_fit_reports_the_decisions_that_it_changes(number, acts_as):
    fit = fit_mixture(TABLES[number])
    assert fit.rule.acts_as(0.5).number == acts_as
    assert sum(2 ** (7 - row) for row in fit.changed_rows(0.5)) == number ^ acts_as
    assert f"acts as rule {acts_as} ({TABLES[acts_as].words()}), not as rule {number}" in fit.change(0.5)


def test_a_lower_threshold_can_restore_the_rule():
    assert fit_mixture(TABLES[119]).change(0.4) == ""


def test_a_mixture_fitted_to_one_input_ignores_the_others_exactly():
    assert fit_mixture(TABLES[15]).alpha == (1, 0, 0)


@pytest.mark.parametrize(
    ("number", "problem", "reason"),
    [(0, "sum", "every weight would be zero"), (10, "negative", "ADC would need a negative weight")],
)
def test_a_table_without_a_valid_mixture_reports_the_reason(number, problem, reason):
    fit = fit_mixture(TABLES[number])
    assert fit.alpha is None
    assert fit.invalid_reason == f"Rule {number} has no valid mixture: {reason}."
    with pytest.raises(InvalidRuleError) as error:
        _ = fit.rule
    assert (error.value.name, error.value.problem) == ("alpha", problem)


def test_constant_tables_have_no_t_values():
    assert [table.number for table in TABLES if fit_mixture(table).t_values is None] == [0, 255]


def test_exactly_104_tables_are_separable_and_a_linear_program_agrees(fits):
    separable = [fit.separable for fit in fits]
    assert sum(separable) == 104
    assert separable == [is_separable_by_linear_program(table) for table in TABLES]


def test_stacking_keeps_every_decision_of_a_separable_table_and_of_no_other(fits):
    for fit in fits:
        assert fit.separable == (fit.squared_error < 3e-6) == (not fit.change())


def test_an_applied_beta_gives_exactly_zero_to_an_ignored_input(fits):
    assert fits[119].beta[0] != 0
    assert fits[119].rule.beta == (0, *fits[119].beta[1:])
    assert all(set(fit.rule.used_inputs) <= set(fit.table.used_inputs) for fit in fits)


def test_a_table_fits_the_same_alone_as_in_a_batch(fits):
    for fit in fits[::5]:
        alone = fit_stacking(fit.table)
        assert alone.beta == pytest.approx(fit.beta, abs=1e-8)
        assert alone.change() == fit.change()


@pytest.mark.parametrize(("inputs", "count"), [(1, 4), (2, 14), (3, 104), (4, 1882)])
def test_separable_rules_are_all_the_threshold_functions(inputs, count):
    rules = separable_rules(MODALITIES[:inputs])
    assert len(rules) == len({rule.acts_as(0.5) for rule in rules}) == count


def test_half_of_the_separable_rules_are_positive_without_evidence():
    assert sum(rule.acts_as(0.5).decisions[0] for rule in separable_rules(MRI)) == 52


def test_listing_rules_for_five_inputs_is_rejected():
    with pytest.raises(LimitExceededError) as error:
        separable_rules(list("abcde"))
    assert error.value.limit == 4


@pytest.mark.parametrize("inputs", range(4, MAX_INPUTS + 1))
def test_nearly_separable_large_tables_are_classified_and_fitted_correctly(inputs):
    rng, results = np.random.default_rng(inputs), set()
    for noise in np.geomspace(0.01, 1, 25):
        scores = (enumerate_conditions(inputs) - 0.5) @ rng.normal(size=inputs)
        table = DecisionTable(list("abcdefgh"[:inputs]), scores + rng.normal(0, noise, 2**inputs) > 0.3)
        results.add(separable := is_separable_by_linear_program(table))
        fit = fit_stacking(table)
        assert fit.separable == separable == (not fit.changed_rows())
    assert results == {True, False}
