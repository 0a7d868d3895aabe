"""The rules used in training: a Combiner's fixed rule, or a HyperCombiner's random ones (section 3.4.2)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import PositiveFloat, model_validator

from hypercombiner import rules
from hypercombiner.data.modalities import MODALITIES
from hypercombiner.errors import InvalidValueError
from hypercombiner.rules import DecisionTable, LinearMixture, Rule, Stacking, ZonalRule
from hypercombiner.utils.settings import Settings

type RuleSampler = Callable[[Generator], Rule]

STACKING_WEIGHT_SCALE = 15  # About the magnitude of the weights that are fitted to decision tables.


class RuleConfig(Settings):
    """Without `number`, `alpha` or `beta`, a rule is sampled from the family for each batch."""

    family: Literal["mixture", "stacking", "all"] = "all"
    number: int | None = None
    """The decision table that the fixed rule is fitted to."""
    alpha: tuple[float, ...] | None = None
    beta: tuple[float, ...] | None = None
    concentration: PositiveFloat = 0.7
    """The parameter of the Dirichlet distribution of mixture weights."""
    monotone: bool = False
    """Whether to sample only stacking rules whose output never falls as evidence rises."""

    @model_validator(mode="after")
    def _check_fixed_rule(self) -> Self:
        if sum(value is not None for value in (self.number, self.alpha, self.beta)) > 1:
            raise ValueError("give only one of number, alpha and beta")
        if self.number is not None and self.family == "all":
            raise ValueError('number needs a family: "mixture" or "stacking"')
        return self

    def get_fixed_rule(self, modalities: tuple[str, ...]) -> Rule | None:
        if self.alpha is not None:
            return LinearMixture(modalities, self.alpha)
        if self.beta is not None:
            return Stacking(modalities, self.beta)
        return None if self.number is None else fit_rule(self.family, self.number, modalities)

    def list_stacking_rules(self, modalities: tuple[str, ...]) -> list[Stacking]:
        separable = [rule for rule in rules.separable_rules(modalities) if not rule.is_constant]
        return [rule for rule in separable if rule.is_monotone or not self.monotone]

    def build_sampler(self, modalities: tuple[str, ...]) -> RuleSampler:
        if rule := self.get_fixed_rule(modalities):
            if rule.is_constant:
                raise InvalidValueError("the rule in [rules] ignores every image", name="rules")
            return partial(_choose_item, [rule])
        mixtures = partial(_sample_mixture, modalities, self.concentration)
        if self.family == "mixture":
            return mixtures
        stackings: RuleSampler = partial(_sample_stacking, modalities, self.monotone)
        if len(modalities) <= rules.MAX_LISTED_INPUTS:
            stackings = partial(_choose_item, self.list_stacking_rules(modalities))
        if self.family == "stacking":
            return stackings
        defaults = partial(_choose_item, list(get_default_rule(modalities).by_zone.values()))
        return partial(_sample_any, [mixtures, stackings, partial(_sample_table, modalities), defaults])


def fit_rule(family: str, number: int, modalities: tuple[str, ...]) -> Rule:
    """Return the rule of `family` that fits decision table `number`. For "all", it is the table itself."""
    table = DecisionTable.from_number(number, modalities)
    if family == "all":
        return table
    return (rules.fit_mixture(table) if family == "mixture" else rules.fit_stacking(table)).rule


def get_default_rule(inputs: Sequence[str]) -> ZonalRule:
    """Return the rule that `segment` applies, or `any` for DCE maps alone, which no other preset covers."""
    return rules.preset(rules.get_default_preset(inputs) if set(inputs) & set(MODALITIES) else "any", inputs)


def _choose_item[T](items: Sequence[T], rng: Generator) -> T:
    return items[int(rng.integers(len(items)))]


def _sample_any(samplers: Sequence[RuleSampler], rng: Generator) -> Rule:
    return _choose_item(samplers, rng)(rng)


def _sample_mixture(modalities: tuple[str, ...], concentration: float, rng: Generator) -> Rule:
    return LinearMixture(modalities, rng.dirichlet(np.full(len(modalities), concentration)))


def _sample_table(modalities: tuple[str, ...], rng: Generator) -> Rule:
    return DecisionTable(modalities, rng.integers(2, size=2 ** len(modalities)))


def _sample_stacking(modalities: tuple[str, ...], monotone: bool, rng: Generator) -> Rule:
    """Return a random hyperplane through the unit cube, for inputs with too many tables to enumerate."""
    weights = rng.normal(0, STACKING_WEIGHT_SCALE, len(modalities))
    weights = np.abs(weights) if monotone else weights
    return Stacking(modalities, [*weights, -float(weights @ rng.random(len(modalities)))])
