"""The options of `evaluate` and `discover`. They are picklable, and this module does not import torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from hypercombiner.batch.config import CohortConfig
from hypercombiner.errors import InputError, InvalidValueError
from hypercombiner.evaluation.match_table import AREAS, GLAND
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.plan import validate_input_count
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.rules import RuleChoice
from hypercombiner.rules.validation import normalize_input_name, validate_input_names

STAGES = ("Encoding cases", "Scoring rules", "Measuring surface distances", "Estimating uncertainty")


@dataclass(frozen=True)
class RankingConfig:
    """The metric and the area by which rules are ranked and compared."""

    metric: str = "dice"
    area: str = GLAND
    seed: int = 0
    """Seeds the split, the bootstrap, the permutation test and the uncertainty maps."""

    def __post_init__(self) -> None:
        for name, choices in (("metric", METRICS), ("area", AREAS)):
            if (value := getattr(self, name)) not in choices:
                raise InvalidValueError(f"{name} must be one of {list(choices)}, not {value!r}", name=name)
        if self.seed < 0:
            raise InvalidValueError(f"seed must be at least 0, not {self.seed}", name="seed", option="seed")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    cohort: CohortConfig
    output_directory: Path
    inference: InferenceConfig = field(default_factory=InferenceConfig)
    rule: RuleChoice | None = None
    """The rule to evaluate. None discovers the best rule instead."""
    rule_file: Path | None = None
    """The file that `rule` came from. If a discovery wrote it, that discovery's selection set is excluded."""
    ranking: RankingConfig = RankingConfig()
    inputs: tuple[str, ...] = ()
    """The inputs that rules may use. By default, those that at least half of the cases have."""
    include_trained: bool = False
    """Also score patients who were used to train a model or to select the rule."""
    write_uncertainty_maps: bool = False
    cache_directory: Path | None = None
    """A cache that runs can share. By default the cache is in `output_directory`, and is pruned."""

    def __post_init__(self) -> None:
        if not self.inputs:
            return
        try:
            object.__setattr__(self, "inputs", validate_input_names(map(normalize_input_name, self.inputs)))
            validate_input_count(self.inputs)
            if self.rule:
                self.rule.resolve_rule(self.inputs, 0.5).require_inputs(self.inputs)
        except InputError as error:
            raise replace(error, option="inputs") from None
