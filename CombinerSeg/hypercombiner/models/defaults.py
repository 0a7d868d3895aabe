"""The default rule and the significance score that a lesion model stores for each set of inputs."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hypercombiner.data.modalities import IMAGES
from hypercombiner.errors import InputError
from hypercombiner.rules import DEFAULT_RULE_NAME, ZonalRule, deserialize_rule
from hypercombiner.utils.settings import Settings

Coefficient = Annotated[float, Field(ge=-1000, le=1000)]  # No logit can then overflow.


class ScoreCoefficients(Settings):
    """Logistic regressions from each image's smoothed evidence to a lesion's score, and on to a case's."""

    weights: dict[str, Coefficient] = Field(min_length=1)
    bias: Coefficient
    case_slope: Coefficient
    case_bias: Coefficient

    @property
    def used_inputs(self) -> tuple[str, ...]:
        """The inputs with a nonzero weight."""
        return tuple(name for name, weight in self.weights.items() if weight)


class InputDefaults(Settings):
    """What was fitted on out-of-fold evidence, for the cases that have exactly these `inputs`."""

    inputs: tuple[str, ...]
    rule: dict[str, Any]
    """The content of a rule file."""
    score: ScoreCoefficients

    @property
    def zonal_rule(self) -> ZonalRule:
        return replace(deserialize_rule(self.rule), name=DEFAULT_RULE_NAME)

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        try:
            rule = self.zonal_rule
        except InputError as error:
            raise ValueError(f"rule: {error}") from error
        if rule.peripheral.is_constant or rule.transition.is_constant:
            raise ValueError("rule: a default rule must use an input in each zone")
        if not {*rule.used_inputs, *self.score.weights} <= set(self.inputs):
            raise ValueError(f"the rule and the score may use only the inputs {self.inputs}")
        return self


def find_defaults(candidates: Iterable[InputDefaults], available: Collection[str]) -> InputDefaults | None:
    """Return the defaults for the images among the `available` inputs, if any were fitted."""
    images = set(available) & set(IMAGES)
    return next((defaults for defaults in candidates if set(defaults.inputs) == images), None)


def find_score_defaults(candidates: Iterable[InputDefaults], usable: Collection[str]) -> InputDefaults | None:
    """Return the defaults for the largest fitted subset of the `usable` inputs, if there is one."""
    subsets = [defaults for defaults in candidates if set(defaults.inputs) <= set(usable)]
    return max(subsets, key=lambda defaults: len(defaults.inputs), default=None)
