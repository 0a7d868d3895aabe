"""Approximation of a decision table by a linear mixture or by stacking (section 3.4 of the paper)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import NDArray

from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.errors import LimitExceededError
from hypercombiner.rules.families import DecisionTable, LinearMixture, Rule, Stacking, apply_sigmoid
from hypercombiner.rules.truth_tables import enumerate_conditions, find_separable_tables
from hypercombiner.rules.validation import InvalidRuleError, validate_input_names
from hypercombiner.utils.text import format_list

WEIGHT_DECAY = 8e-6
"""Without decay, a separable table has no finite optimum. This value, which is 1e-6 on the mean loss over
eight conditions, reproduces the paper's betas."""
MAX_NEWTON_STEPS = 100
BETA_DECIMALS = 10  # Newton's method converges to this precision; later digits are rounding error.
MAX_LISTED_INPUTS = 4  # Five inputs have 2^32 tables.


@dataclass(frozen=True)
class Fit(ABC):
    """An approximation of `table`, which can change some of its decisions."""

    table: DecisionTable

    @property
    @abstractmethod
    def rule(self) -> Rule:
        """The fitted rule."""

    def changed_rows(self, threshold: float = 0.5) -> tuple[int, ...]:
        """Return the indices of the table's rows that the fitted rule decides differently."""
        fitted = self.rule.acts_as(threshold).decisions
        return tuple(row for row, decision in enumerate(self.table.decisions) if decision != fitted[row])

    def change(self, threshold: float = 0.5) -> str:
        """Describe how the fitted rule differs from the table, or return "" if every decision is the same."""
        if (fitted := self.rule.acts_as(threshold)) == self.table:
            return ""
        return (
            f"At threshold {threshold:g} the fit acts as rule {fitted.number} ({fitted.words()}), "
            f"not as rule {self.table.number} ({self.table.words()})."
        )


@dataclass(frozen=True)
class MixtureFit(Fit):
    coefficients: tuple[float, ...]
    """The weights before normalisation. The statistics refer to these."""
    residual: float
    """The mean squared error over the conditions."""
    standard_error: float
    """Of each coefficient; it is the same for all."""

    @property
    def t_values(self) -> tuple[float, ...] | None:
        """Each input's importance. None for a constant table, which has no variance."""
        error = self.standard_error
        return tuple(coefficient / error for coefficient in self.coefficients) if error else None

    @property
    def invalid_reason(self) -> str:
        """Why the table has no valid mixture, or "" if it has one."""
        weights = zip(self.table.modalities, self.coefficients, strict=True)
        prefix = f"Rule {self.table.number} has no valid mixture"
        if negative := [get_display_name(name) for name, weight in weights if weight < 0]:
            return f"{prefix}: {format_list(negative)} would need a negative weight."
        return "" if any(self.coefficients) else f"{prefix}: every weight would be zero."

    @property
    def alpha(self) -> tuple[float, ...] | None:
        """The normalised weights, or None if the table has no valid mixture."""
        return None if self.invalid_reason else self.rule.alpha

    @property
    @override
    def rule(self) -> LinearMixture:
        """Raises InvalidRuleError if the table has no valid mixture."""
        if reason := self.invalid_reason:
            is_negative = any(self.coefficients)
            raise InvalidRuleError(reason, name="alpha", problem="negative" if is_negative else "sum")
        total = math.fsum(self.coefficients)
        return LinearMixture(self.table.modalities, [weight / total for weight in self.coefficients])


@dataclass(frozen=True)
class StackingFit(Fit):
    beta: tuple[float, ...]
    """The fitted weights, bias last."""
    squared_error: float
    """Summed over the conditions."""
    separable: bool
    """Whether stacking can express the table exactly."""

    @property
    def odds_ratios(self) -> tuple[float, ...]:
        return tuple(np.exp(self.beta).tolist())

    @property
    @override
    def rule(self) -> Stacking:
        """The rule with weights `beta`, except that an input that the table ignores has exactly zero."""
        names, used = self.table.modalities, self.table.used_inputs
        weights = [weight if name in used else 0 for name, weight in zip(names, self.beta[:-1], strict=True)]
        return Stacking(names, [*weights, self.beta[-1]])


def fit_mixture(table: DecisionTable) -> MixtureFit:
    """Fit alpha by least squares (equations 13, 14 and 17)."""
    count = len(table.modalities)
    rows, decisions = enumerate_conditions(count), np.array(table.decisions)
    # The inverse of rows.T @ rows is an integer matrix over one divisor, so a zero weight is exactly zero.
    inverse, divisor = (count + 1) * np.eye(count) - 1, (count + 1) * 2.0 ** (count - 2)
    coefficients = inverse @ (decisions @ rows) / divisor
    residual = np.mean((rows @ coefficients - decisions) ** 2)
    standard_error = math.sqrt(decisions.var(ddof=1) * inverse[0, 0] / divisor)
    return MixtureFit(table, tuple(coefficients.tolist()), float(residual), standard_error)


def fit_stacking(table: DecisionTable) -> StackingFit:
    """Fit beta by logistic regression (equations 15, 16 and 18)."""
    return fit_stackings([table])[0]


def fit_stackings(tables: Sequence[DecisionTable]) -> list[StackingFit]:
    """Fit many tables, which must have the same number of inputs, as one batch."""
    if not tables:
        return []
    count, decisions = len(tables[0].modalities), np.array([table.decisions for table in tables])
    design = np.column_stack([enumerate_conditions(count), np.ones(2**count)])
    betas = _fit_logistic_regression(design, decisions)
    errors = ((apply_sigmoid(betas @ design.T) - decisions) ** 2).sum(axis=1)
    is_separable = find_separable_tables(decisions, count)
    return list(map(StackingFit, tables, map(tuple, betas.tolist()), errors.tolist(), is_separable.tolist()))


def separable_rules(modalities: Iterable[str] = MRI) -> list[Stacking]:
    """Fit every table that stacking can express, in order of rule number. Three inputs have 104."""
    names = validate_input_names(modalities)
    if len(names) > MAX_LISTED_INPUTS:
        reason = f"rules can be listed for up to {MAX_LISTED_INPUTS} inputs, not {len(names)}"
        raise LimitExceededError(reason, limit=MAX_LISTED_INPUTS)
    decisions = enumerate_conditions(2 ** len(names))  # Row k is the decision vector of rule k.
    separable = decisions[find_separable_tables(decisions, len(names))].tolist()
    return [fit.rule for fit in fit_stackings([DecisionTable(names, row) for row in separable])]


def _fit_logistic_regression(design: NDArray[np.float64], targets: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each row of `targets`, minimise summed cross-entropy plus weight decay by Newton's method."""
    betas, decay = np.zeros((len(targets), design.shape[1])), WEIGHT_DECAY * np.eye(design.shape[1])
    for _ in range(MAX_NEWTON_STEPS):
        predictions = apply_sigmoid(betas @ design.T)
        gradient = (predictions - targets) @ design + betas @ decay
        hessian = (design.T * (predictions * (1 - predictions))[:, None]) @ design + decay
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        betas -= step
        if np.abs(step).max() < 10**-BETA_DECIMALS:
            break
    return betas.round(BETA_DECIMALS) + 0.0  # Adding zero turns -0.0 into 0.0.
