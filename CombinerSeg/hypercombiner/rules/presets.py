"""Named rules that adapt to a case's available inputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import compress

from hypercombiner.data.modalities import MODALITIES, MRI, get_display_name
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.rules.families import DecisionTable
from hypercombiner.rules.truth_tables import enumerate_conditions
from hypercombiner.rules.validation import validate_input_names
from hypercombiner.rules.zonal import DEFAULT_RULE_NAME, ZonalRule
from hypercombiner.utils.text import format_list

PRESETS = {
    "pirads": "DWI or ADC in the peripheral zone; T2W, or both DWI and ADC, in the transition zone",
    "pirads+pet": "as pirads, or PET",
    "any": "any input",
    "majority": "more than half of the inputs",
    "all": "every input",
}
"""Each preset's name, and the condition under which it is positive."""

_DIFFUSION = frozenset({"dwi", "adc"})
_VOTES: dict[str, Callable[[set[str], set[str]], bool]] = {
    "any": lambda positive, _: bool(positive),
    "majority": lambda positive, available: 2 * len(positive) > len(available),
    "all": lambda positive, available: positive == available,
}


@dataclass(frozen=True)
class RuleChoice:
    """A user's choice of rule, which is resolved once the case and the model are known."""

    rule: ZonalRule | str | None = None
    """An explicit rule, a preset's name, or None or "default" for the model's default rule."""
    threshold: float | None = None
    """None selects the threshold of the model's default rule, or for any other rule the model's."""

    @property
    def is_default(self) -> bool:
        return not self.rule or self.rule == DEFAULT_RULE_NAME

    def resolve_rule(
        self, available: Collection[str], model_threshold: float, default_rule: ZonalRule | None = None
    ) -> ZonalRule:
        """Adapt a preset to the `available` inputs. An explicit rule can still depend on absent ones.

        `default_rule` is the model's rule for these inputs. Without one, the default is a preset.
        """
        if self.is_default and default_rule:
            return replace(default_rule, threshold=self.threshold or default_rule.threshold)
        threshold = self.threshold or model_threshold
        if isinstance(self.rule, ZonalRule):
            return replace(self.rule, threshold=threshold)
        name = get_default_preset(available) if self.is_default else str(self.rule)
        return preset(name, available, threshold)


def get_default_preset(available: Collection[str]) -> str:
    return "pirads+pet" if "pet" in available else "pirads"


def preset(name: str, available: Collection[str], threshold: float = 0.5) -> ZonalRule:
    """Build one of `PRESETS` over the `available` inputs. The rule's `note` describes any adaptation."""
    if name not in PRESETS:
        raise InvalidValueError(f"unknown preset {name!r}; use {format_list(PRESETS, 'or')}", name="preset")
    expected = MODALITIES if name == "pirads+pet" else MRI
    inputs = [modality for modality in expected if modality in available]
    if name in _VOTES:
        inputs += [other for other in available if other not in expected]
    if not inputs:
        reason = f"the {name} preset needs {format_list(map(get_display_name, expected), 'or')}"
        raise MissingInputError(reason, name=expected[0])
    names = validate_input_names(inputs)
    conditions = [set(compress(names, row)) for row in enumerate_conditions(len(names))]
    peripheral, transition = (
        DecisionTable(names, [_VOTES.get(name, decide)(positive, set(names)) for positive in conditions])
        for decide in (_decide_peripheral, _decide_transition)
    )
    rule = ZonalRule(peripheral, transition, threshold, name)
    if absent := [get_display_name(modality) for modality in expected if modality not in inputs]:
        return replace(rule, note=f"Adapted to work without {format_list(absent)} ({rule.words()}).")
    return rule


def _decide_peripheral(positive: set[str], available: set[str]) -> bool:
    dominant = available & _DIFFUSION or {"t2w"}
    return "pet" in positive or bool(positive & dominant)


def _decide_transition(positive: set[str], available: set[str]) -> bool:
    diffusion = available & _DIFFUSION
    min_count = 2 if "t2w" in available else 1  # One diffusion image never overrides a negative T2W.
    return "pet" in positive or "t2w" in positive or (len(diffusion) >= min_count and diffusion <= positive)
