"""One rule per prostate zone, with a shared threshold."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Self

from hypercombiner.data.modalities import PERIPHERAL, TRANSITION, ZONES, get_display_name
from hypercombiner.rules.families import LinearMixture, Rule
from hypercombiner.rules.validation import require_inputs, validate_threshold

DEFAULT_RULE_NAME = "default"


@dataclass(frozen=True)
class ZonalRule:
    """The rules and the threshold that turn evidence into a lesion mask."""

    peripheral: Rule
    transition: Rule
    threshold: float = 0.5
    name: str = ""
    note: str = ""
    """Describes how a preset was adapted to absent inputs."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", validate_threshold(self.threshold))

    @classmethod
    def for_both_zones(cls, rule: Rule, threshold: float = 0.5) -> Self:
        return cls(rule, rule, threshold)

    @property
    def by_zone(self) -> dict[int, Rule]:
        return {PERIPHERAL: self.peripheral, TRANSITION: self.transition}

    @property
    def used_inputs(self) -> tuple[str, ...]:
        """The inputs that can change the value in either zone."""
        used = {*self.peripheral.used_inputs, *self.transition.used_inputs}
        names = dict.fromkeys(self.peripheral.modalities + self.transition.modalities)
        return tuple(name for name in names if name in used)

    def words(self) -> str:
        """Describe when the rule is positive, naming the zones only if they differ."""
        descriptions = {zone: self._describe_zone_rule(rule) for zone, rule in self.by_zone.items()}
        if descriptions[PERIPHERAL] == descriptions[TRANSITION]:
            return descriptions[PERIPHERAL]
        return "; ".join(f"{ZONES[zone]} zone: {text}" for zone, text in descriptions.items())

    def _describe_zone_rule(self, rule: Rule) -> str:
        """A default mixture is fitted to graded evidence, which its binary decisions would misdescribe."""
        if self.name != DEFAULT_RULE_NAME or not isinstance(rule, LinearMixture):
            return rule.words(self.threshold)
        terms = [f"{100 * weight:.3g}% {get_display_name(name)}" for name, weight in rule.weights.items()]
        return f"{' + '.join(terms).removeprefix('100% ')} evidence is at least {self.threshold:g}"

    def require_inputs(self, available: Collection[str]) -> None:
        """Raise MissingInputError if the rule depends on an input that is not `available`."""
        require_inputs(self.used_inputs, available)

    def to_dict(self) -> dict[str, Any]:
        """Return the rule as JSON values, for reports and rule files."""
        zones = {
            ZONES[zone]: {"family": rule.family} | {key: list(value) for key, value in asdict(rule).items()}
            for zone, rule in self.by_zone.items()
        }
        return {"name": self.name, "note": self.note, "threshold": self.threshold, **zones}
