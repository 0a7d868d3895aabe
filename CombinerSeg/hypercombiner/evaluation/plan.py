"""The candidate rules of an evaluation or a discovery, and the thresholds at which they are scored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product, starmap
from typing import Self

import numpy as np

from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.errors import InputError, LimitExceededError
from hypercombiner.rules import (
    DecisionTable,
    LinearMixture,
    Rule,
    RuleChoice,
    ZonalRule,
    enumerate_conditions,
    preset,
    separable_rules,
)
from hypercombiner.utils.text import format_list

THRESHOLDS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
GRID_STEPS = 10
MAX_INPUTS = 4
PIRADS_LABEL, GIVEN_LABEL = "PI-RADS", "given rule"
DEFAULT_LABEL = "default rule"
"""Labels identify rules in report.json and the CSV files. Display them through `format_rule_label`."""


def format_rule_label(label: str) -> str:
    """Name the `pirads` preset as a preset, because its output is not a PI-RADS category."""
    return label.replace(PIRADS_LABEL, "pirads preset")


@dataclass(frozen=True)
class Candidate:
    label: str
    rule: ZonalRule
    """The rule over the plan's inputs, at its default threshold."""
    choice: RuleChoice | None = None
    """If set, it is resolved against each case's own inputs and replaces `rule`."""

    @property
    def family(self) -> str:
        return self.rule.peripheral.family if self.rule.peripheral == self.rule.transition else "zonal"


@dataclass(frozen=True)
class EvaluationPlan:
    """A discovery selects among `listed`. An evaluation scores `given`, and `listed` is only context."""

    inputs: tuple[str, ...]
    threshold: float
    """The lesion model's default."""
    listed: tuple[Candidate, ...] = ()
    given: Candidate | None = None
    offered_inputs: tuple[str, ...] = ()
    """The inputs that any case has, which can exceed `inputs`. The report describes presets over these."""
    known_thresholds: Mapping[str, float] = field(default_factory=dict)
    """Thresholds, by label, that replace `threshold`."""
    case_thresholds: tuple[float, ...] = ()
    """The thresholds that individual cases use, because of their inputs or their ensemble member."""

    @classmethod
    def for_discovery(cls, inputs: Sequence[str], threshold: float) -> Self:
        validate_input_count(inputs)
        stackings = separable_rules(inputs) if len(inputs) < MAX_INPUTS else []
        rules = {f"table {table.number}": table for table in _list_tables(inputs)} | _list_mixtures(inputs)
        rules |= {f"stacking {rule.acts_as(0.5).number}": rule for rule in stackings}
        plan = cls(tuple(inputs), threshold)
        return replace(plan, listed=tuple(starmap(plan._create_candidate, rules.items())))

    @classmethod
    def for_evaluation(
        cls,
        inputs: Sequence[str],
        threshold: float,
        choice: RuleChoice,
        offered_inputs: Sequence[str] = (),
        default_rule: ZonalRule | None = None,
    ) -> Self:
        plan = cls(tuple(inputs[:MAX_INPUTS]), threshold, offered_inputs=tuple(offered_inputs or inputs))
        listed = tuple(starmap(plan._create_candidate, _list_mixtures(plan.inputs).items()))
        return replace(plan, listed=listed).with_given_rule(choice, default_rule=default_rule)

    def with_given_rule(
        self,
        choice: RuleChoice,
        thresholds: Mapping[str, float] | None = None,
        default_rule: ZonalRule | None = None,
    ) -> Self:
        """Return an evaluation of `choice`, with the listed rules at `thresholds` (by label) as context."""
        rule = choice.resolve_rule(self.offered_inputs or self.inputs, self.threshold, default_rule)
        plan = replace(self, known_thresholds=thresholds or {})
        listed = tuple(plan._create_candidate(old.label, old.rule.peripheral) for old in self.listed)
        label = PIRADS_LABEL if rule == plan._preset else GIVEN_LABEL
        label = DEFAULT_LABEL if choice.is_default and default_rule else label
        return replace(plan, listed=listed, given=Candidate(label, rule, choice))

    @cached_property
    def equal_mixtures(self) -> dict[tuple[str, ...], Candidate]:
        """The equal-weight mixture of each nonempty subset of the inputs."""
        mixtures = {}
        for size in range(1, len(self.inputs) + 1):
            for subset in combinations(self.inputs, size):
                label = "equal " + "+".join(map(get_display_name, subset))
                rule = LinearMixture(self.inputs, [(name in subset) / size for name in self.inputs])
                mixtures[subset] = self._create_candidate(label, rule)
        return mixtures

    @cached_property
    def pirads(self) -> Candidate | None:
        """The baseline. None if there is no MR input, or if the given rule is the preset itself."""
        if not (rule := self._preset) or (self.given and self.given.rule == rule):
            return None
        choice = RuleChoice("pirads", self.known_thresholds.get(PIRADS_LABEL))
        return Candidate(PIRADS_LABEL, rule, choice if self.given else None)

    @cached_property
    def _preset(self) -> ZonalRule | None:
        inputs = self.offered_inputs or self.inputs
        threshold = self.known_thresholds.get(PIRADS_LABEL, self.threshold)
        return preset("pirads", inputs, threshold) if set(inputs) & set(MRI) else None

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        return (*self.listed, *self.equal_mixtures.values(), *filter(None, [self.pirads, self.given]))

    @cached_property
    def thresholds(self) -> tuple[float, ...]:
        defaults = [candidate.rule.threshold for candidate in self.candidates]
        return tuple(sorted({*THRESHOLDS, *defaults, *self.case_thresholds}))

    def resolve_rules(
        self, usable: Collection[str], resolve_choice: Callable[[RuleChoice], ZonalRule], threshold: float
    ) -> list[ZonalRule | None]:
        """Return each candidate's rule as `segment` would apply it to a case, or None if it cannot be.

        `threshold` is the default of the network that scores the case.
        """
        is_complete = set(self.inputs) <= set(usable)
        rules: list[ZonalRule | None] = [None] * len(self.candidates)
        for index, candidate in enumerate(self.candidates):
            if candidate.choice:
                with suppress(InputError):
                    rule = resolve_choice(candidate.choice)
                    rule.require_inputs(usable)
                    rules[index] = rule
            elif is_complete:
                rules[index] = replace(candidate.rule, threshold=threshold) if self.given else candidate.rule
        return rules

    def _create_candidate(self, label: str, rule: Rule) -> Candidate:
        threshold = self.known_thresholds.get(label, self.threshold)
        return Candidate(label, ZonalRule(rule, rule, threshold, label))


def validate_input_count(inputs: Sequence[str]) -> None:
    if len(inputs) > MAX_INPUTS:
        names = format_list(map(get_display_name, inputs))
        reason = f"rules can be compared over at most {MAX_INPUTS} inputs; choose among {names}"
        raise LimitExceededError(reason, limit=MAX_INPUTS, option="inputs")


def _list_mixtures(inputs: Sequence[str]) -> dict[str, Rule]:
    """Return the mixtures on a grid over the simplex, by label."""
    grid = product(range(GRID_STEPS + 1), repeat=len(inputs))
    alphas = ([step / GRID_STEPS for step in steps] for steps in grid if sum(steps) == GRID_STEPS)
    return {"alpha " + " ".join(f"{w:.1f}" for w in alpha): LinearMixture(inputs, alpha) for alpha in alphas}


def _list_tables(inputs: Sequence[str]) -> list[DecisionTable]:
    """Return all decision tables, or, for four inputs, the 168 monotone ones among the 65,536."""
    decisions = enumerate_conditions(2 ** len(inputs))
    if len(inputs) == MAX_INPUTS:
        cubes = decisions.reshape(-1, *[2] * len(inputs))
        effects = [np.diff(cubes, axis=axis + 1).reshape(len(cubes), -1) for axis in range(len(inputs))]
        decisions = decisions[np.hstack(effects).min(axis=1) >= 0]
    return [DecisionTable(inputs, row) for row in decisions.tolist()]
