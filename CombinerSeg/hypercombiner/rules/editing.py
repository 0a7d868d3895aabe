"""Copies of a rule with one change, as a slider or check box makes it."""

from collections.abc import Sequence

from hypercombiner.rules.families import DecisionTable, LinearMixture, Rule, Stacking


def with_inputs(rule: Rule, names: Sequence[str]) -> Rule:
    """Express the same rule over the inputs `names`, which must include its `used_inputs`."""
    if isinstance(rule, LinearMixture):
        return LinearMixture(names, [rule.weights.get(name, 0) for name in names])
    if isinstance(rule, Stacking):
        return Stacking(names, [*(rule.weights.get(name, 0) for name in names), rule.beta[-1]])
    return DecisionTable(names, rule.corners(names))


def with_alpha(rule: LinearMixture, index: int, weight: float) -> LinearMixture:
    """Set one weight. The others keep their proportions, or become equal if they were all zero."""
    if len(rule.alpha) == 1:
        return rule
    others = _replace_item(rule.alpha, index, 0)
    if not any(others):
        others = _replace_item([1] * len(others), index, 0)
    alpha = [other / sum(others) * (1 - weight) for other in others]
    return LinearMixture(rule.modalities, _replace_item(alpha, index, weight))


def with_beta(rule: Stacking, index: int, weight: float) -> Stacking:
    return Stacking(rule.modalities, _replace_item(rule.beta, index, weight))


def with_decision(table: DecisionTable, row: int, positive: bool) -> DecisionTable:
    return DecisionTable(table.modalities, _replace_item(table.decisions, row, positive))


def _replace_item[T](values: Sequence[T], index: int, value: T) -> list[T]:
    return [*values[:index], value, *values[index + 1 :]]
