"""The three rule families: linear mixture, stacking and decision table.

The formulas use only operators and methods that numpy arrays and torch tensors have in common.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, cast, override

import numpy as np
from numpy.typing import NDArray

from hypercombiner.data.modalities import MRI
from hypercombiner.errors import MissingInputError
from hypercombiner.rules import validation
from hypercombiner.rules.description import describe_decisions
from hypercombiner.rules.truth_tables import enumerate_conditions

THRESHOLD_TOLERANCE = 1e-9  # Relative. With it, 0.1 + 0.7 reaches a threshold of 0.8.


@dataclass(frozen=True)
class Rule(ABC):
    """An immutable function from one probability per input to a combined probability."""

    family: ClassVar[str]
    modalities: tuple[str, ...]

    def __init__(self, modalities: Iterable[str]) -> None:
        object.__setattr__(self, "modalities", validation.validate_input_names(modalities))

    @property
    @abstractmethod
    def used_inputs(self) -> tuple[str, ...]:
        """The inputs that can change the value."""

    @property
    @abstractmethod
    def is_monotone(self) -> bool:
        """Whether more evidence never lowers the value."""

    @abstractmethod
    def _combine_evidence(self, evidence: Mapping[str, Any]) -> Any:
        """Evaluate the formula, reading only `used_inputs`. A constant rule returns a plain number."""

    @property
    def is_constant(self) -> bool:
        return not self.used_inputs

    def __call__[ArrayT](self, evidence: Mapping[str, ArrayT]) -> ArrayT:
        """Combine numpy arrays or torch tensors, voxel by voxel, into a new one. Reads only `used_inputs`."""
        validation.require_inputs(self.used_inputs, evidence)
        if self.used_inputs:
            return cast(ArrayT, self._combine_evidence(evidence))
        if not evidence:
            raise MissingInputError("a constant rule needs one input, for its shape", name="evidence")
        template: Any = next(iter(evidence.values()))
        return cast(ArrayT, template**0 * float(self._combine_evidence({})))  # NaN ** 0 is also 1.

    def corners(self, modalities: Iterable[str]) -> NDArray[np.float64]:
        """Return the values at the 2^N conditions over `modalities`. Any other input is taken as 0."""
        names = tuple(modalities)
        rows = enumerate_conditions(len(names)).astype(np.float64)
        zeros = dict.fromkeys(self.modalities, np.zeros(len(rows)))
        return self(zeros | dict(zip(names, rows.T, strict=True)))

    def acts_as(self, threshold: float) -> DecisionTable:
        """Return the decisions for inputs of exactly 0 or 1. A value equal to `threshold` is positive."""
        lower_bound = validation.validate_threshold(threshold) * (1 - THRESHOLD_TOLERANCE)
        return DecisionTable(self.modalities, self.corners(self.modalities) >= lower_bound)

    def words(self, threshold: float = 0.5) -> str:
        """Describe when the rule is positive at `threshold`, for example "DWI or ADC"."""
        table = self.acts_as(threshold)
        return describe_decisions(table.used_inputs, table.corners(table.used_inputs).astype(int).tolist())


class _WeightedRule(Rule):
    """A rule that is an increasing function of a weighted sum."""

    weights: Mapping[str, float]
    """The nonzero weights, by input."""

    def _set_weights(self, values: Iterable[float]) -> None:
        weights = {name: value for name, value in zip(self.modalities, values, strict=True) if value}
        object.__setattr__(self, "weights", weights)

    @property
    @override
    def used_inputs(self) -> tuple[str, ...]:
        return tuple(self.weights)

    @property
    @override
    def is_monotone(self) -> bool:
        return all(weight > 0 for weight in self.weights.values())

    def _sum_evidence(self, evidence: Mapping[str, Any], bias: float) -> Any:
        return sum((evidence[name] * weight for name, weight in self.weights.items()), bias)


@dataclass(frozen=True)
class LinearMixture(_WeightedRule):
    """A weighted sum whose weights `alpha` are non-negative and sum to 1."""

    family = "mixture"
    alpha: tuple[float, ...]

    def __init__(self, modalities: Iterable[str], alpha: Iterable[float]) -> None:
        super().__init__(modalities)
        object.__setattr__(self, "alpha", validation.validate_alpha(alpha, self.modalities))
        self._set_weights(self.alpha)

    @override
    def _combine_evidence(self, evidence: Mapping[str, Any]) -> Any:
        return self._sum_evidence(evidence, 0.0).clip(0, 1)


@dataclass(frozen=True)
class Stacking(_WeightedRule):
    """The sigmoid of a weighted sum plus a bias. The bias is the last entry of `beta`."""

    family = "stacking"
    beta: tuple[float, ...]

    def __init__(self, modalities: Iterable[str], beta: Iterable[float]) -> None:
        super().__init__(modalities)
        beta = validation.validate_weights("beta", beta, (*self.modalities, "the bias"))
        object.__setattr__(self, "beta", beta)
        self._set_weights(beta[:-1])

    @override
    def _combine_evidence(self, evidence: Mapping[str, Any]) -> Any:
        return apply_sigmoid(self._sum_evidence(evidence, self.beta[-1]))


@dataclass(frozen=True)
class DecisionTable(Rule):
    """One decision per condition, in the order 000 to 111, interpolated multilinearly."""

    family = "table"
    decisions: tuple[int, ...]

    def __init__(self, modalities: Iterable[str], decisions: Iterable[int]) -> None:
        super().__init__(modalities)
        object.__setattr__(self, "decisions", validation.validate_decisions(decisions, len(self.modalities)))

    @classmethod
    def from_number(cls, number: int, modalities: Iterable[str] = MRI) -> DecisionTable:
        names = validation.validate_input_names(modalities)
        row_count = 2 ** len(names)
        if not (isinstance(number, Integral) and 0 <= number < 2**row_count):
            reason = f"a rule number must be from 0 to {2**row_count - 1}, not {number!r}"
            raise validation.InvalidRuleError(reason, name="number")
        return cls(names, map(int, f"{number:0{row_count}b}"))

    @property
    def number(self) -> int:
        """The decisions as a binary number, most significant bit first."""
        return int("".join(map(str, self.decisions)), 2)

    @cached_property
    @override
    def used_inputs(self) -> tuple[str, ...]:
        return tuple(name for name, effect in self._compute_effects().items() if effect.any())

    @property
    @override
    def is_monotone(self) -> bool:
        return all(effect.min() >= 0 for effect in self._compute_effects().values())

    def _compute_effects(self) -> dict[str, NDArray[np.int64]]:
        """Return the changes in the decision when each input turns positive."""
        cube = np.reshape(self.decisions, (2,) * len(self.modalities))
        return {name: np.diff(cube, axis=axis) for axis, name in enumerate(self.modalities)}

    @override
    def _combine_evidence(self, evidence: Mapping[str, Any]) -> Any:
        return interpolate_table(evidence, self.modalities, self.decisions)


def apply_sigmoid(logit: Any) -> Any:
    if hasattr(logit, "sigmoid"):  # torch's own keeps the gradient finite when it saturates.
        return logit.sigmoid()
    with np.errstate(over="ignore", under="ignore"):
        return 1 / (1 + np.exp(-logit))


def interpolate_table(
    evidence: Mapping[str, Any],
    names: tuple[str, ...],
    corners: tuple[float, ...],
    cache: dict[tuple[float, ...], Any] | None = None,
) -> Any:
    """Interpolate multilinearly between `corners`, the values at the conditions over `names`.

    The recursion blends the table's two halves by its first input. `cache` holds each distinct subtable's
    result, so equal halves are the same object, and the input that separates them is never read.
    """
    cache = cache or {(value,): float(value) for value in corners}
    if corners not in cache:
        halves = corners[: len(corners) // 2], corners[len(corners) // 2 :]
        low, high = (interpolate_table(evidence, names[1:], half, cache) for half in halves)
        cache[corners] = low if low is high else evidence[names[0]] * (high - low) + low
    return cache[corners]
