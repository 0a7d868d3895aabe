"""Validation of rule parameters. Each `validate_` function returns the value in its stored form."""

import math
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Literal

from hypercombiner.data.modalities import RULE_INPUTS, get_display_name
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.utils.text import format_list

MAX_INPUTS = 8
MAX_WEIGHT = 1e6  # Keeps every weighted sum finite in float32.
ALPHA_TOLERANCE = 0.005  # The error of one weight that was rounded to two decimals.


class InvalidRuleError(InvalidValueError):
    """The rule parameter `name` is invalid."""

    problem: Literal["value", "length", "duplicate", "negative", "sum"] = "value"


def normalize_input_name(name: str) -> str:
    """Convert a typed name such as " T2W" to "t2w". Names of user-supplied inputs keep their case."""
    name = name.strip()
    return name.lower() if name.lower() in RULE_INPUTS else name


def validate_input_names(modalities: Iterable[str]) -> tuple[str, ...]:
    names = tuple(modalities)
    if isinstance(modalities, str) or not all(isinstance(name, str) and name.strip() for name in names):
        raise InvalidRuleError(f"modalities must be a list of names, not {modalities!r}", name="modalities")
    if not 1 <= len(names) <= MAX_INPUTS:
        reason = f"a rule takes 1 to {MAX_INPUTS} inputs, not {len(names)}"
        raise InvalidRuleError(reason, name="modalities", problem="length")
    if duplicates := [name for name in names if names.count(name) > 1]:
        reason = f"the input {get_display_name(duplicates[0])} is listed more than once"
        raise InvalidRuleError(reason, name="modalities", problem="duplicate")
    return names


def validate_weights(parameter: str, values: Iterable[float], names: tuple[str, ...]) -> tuple[float, ...]:
    """Require one finite number for each of `names`."""
    weights = tuple(values)
    if len(weights) != len(names):
        expected = format_list(map(get_display_name, names))
        reason = f"{parameter} needs one value for each of {expected}, but has {len(weights)}"
        raise InvalidRuleError(reason, name=parameter, problem="length")
    for weight in weights:
        if not (_is_number(weight) and abs(weight) <= MAX_WEIGHT):
            reason = f"{parameter} must contain numbers of magnitude up to {MAX_WEIGHT:,.0f}, not {weight!r}"
            raise InvalidRuleError(reason, name=parameter)
    return tuple(float(weight) + 0.0 for weight in weights)  # Adding zero turns -0.0 into 0.0.


def validate_alpha(values: Iterable[float], names: tuple[str, ...]) -> tuple[float, ...]:
    """Require weights on the simplex, and normalise a sum that differs from 1 only through rounding."""
    alpha = validate_weights("alpha", values, names)
    if min(alpha) < 0:
        reason = f"alpha cannot be negative, but contains {min(alpha):g}"
        raise InvalidRuleError(reason, name="alpha", problem="negative")
    total = math.fsum(alpha)
    if math.isclose(total, 1):
        return alpha  # Not normalised again, so that a saved rule loads as an equal one.
    if round(abs(total - 1) / len(alpha), 9) > ALPHA_TOLERANCE:
        raise InvalidRuleError(f"alpha must sum to 1, not {total:g}", name="alpha", problem="sum")
    return tuple(weight / total for weight in alpha)


def validate_decisions(values: Iterable[int], input_count: int) -> tuple[int, ...]:
    decisions = tuple(values)
    if len(decisions) != 2**input_count:
        reason = f"a table over {input_count} inputs needs {2**input_count} decisions, not {len(decisions)}"
        raise InvalidRuleError(reason, name="decisions", problem="length")
    if invalid := [decision for decision in decisions if decision not in (0, 1)]:
        raise InvalidRuleError(f"decisions must be 0 or 1, not {invalid[0]!r}", name="decisions")
    return tuple(map(int, decisions))


def validate_threshold(threshold: float) -> float:
    if not (_is_number(threshold) and 0 < threshold < 1):
        raise InvalidRuleError(f"threshold must be above 0 and below 1, not {threshold!r}", name="threshold")
    return float(threshold)


def require_inputs(required: Iterable[str], available: Collection[str]) -> None:
    """Raise MissingInputError for an absent input, which must never be treated as "no lesion"."""
    if missing := [name for name in required if name not in available]:
        needed, given = (format_list(map(get_display_name, names)) for names in (missing, available))
        reason = f"the rule depends on {needed}, but the available inputs are: {given or 'none'}"
        raise MissingInputError(reason, name=missing[0])


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
