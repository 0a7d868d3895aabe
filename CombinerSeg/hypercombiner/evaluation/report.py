"""The report of `evaluate` and `discover`. The field names are the keys of their report.json."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from hypercombiner.errors import InputError, LimitExceededError, add_error_context
from hypercombiner.evaluation.match_table import AREAS
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.plan import format_rule_label
from hypercombiner.rules import ZonalRule, deserialize_rule, load_rule
from hypercombiner.utils.output_directory import REPORT_FILE_NAME
from hypercombiner.utils.settings import Settings, format_validation_error

FORMAT_VERSION = 1
MAX_REPORT_BYTES = 100_000_000

type MetricValues = dict[str, dict[str, float | None]]
"""By area, then by metric. None means undefined."""


class ReportFileError(InputError):
    """A file is not a readable report of `evaluate` or `discover`."""

    problem: Literal["json", "kind", "version", "content"]


def round_metric(value: float) -> float | None:
    return round(float(value), 6) if math.isfinite(value) else None


def _require_all_metrics(*tables: Mapping[str, Mapping[str, object]]) -> None:
    if any(not METRICS.keys() <= table.get(area, {}).keys() for table in tables for area in AREAS):
        raise ValueError("some metrics are missing")


class Estimate(Settings):
    """A value and its 95% patient-level bootstrap interval."""

    value: float | None
    low: float | None = None
    high: float | None = None


class RuleScore(Settings):
    """The metrics of one rule at its threshold."""

    label: str
    family: str
    words: str
    """The rule's description."""
    document: dict[str, Any]
    """The rule, as in a rule file."""
    reported: MetricValues
    """Measured on the test set."""
    estimate: Estimate
    """The ranking metric on the test set."""
    choosing: MetricValues | None = None
    """Measured on the selection set, if the cohort was split."""
    contender: bool = True
    """Whether the rule's Dice is high enough for it to be selected."""

    @cached_property
    def rule(self) -> ZonalRule:
        return deserialize_rule(self.document)

    @property
    def display_name(self) -> str:
        return format_rule_label(self.label)

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        _ = self.rule
        _require_all_metrics(self.reported, self.choosing or self.reported)
        return self


class RuleProfile(Settings):
    """A rule's intervals and curves on the test set. Each mapping is by area."""

    score: RuleScore
    estimates: dict[str, dict[str, Estimate]]
    curves: dict[str, list[tuple[float, float]]]
    """(recall, precision) at ascending thresholds."""
    froc: dict[str, list[tuple[float, float]]]
    """(false positives per case, PI-CAI sensitivity)."""
    unmarked: dict[str, int]
    """The number of cases with a true lesion but no prediction, for which HD95 is undefined."""
    sizes: tuple[int, int]
    """The numbers of small and of large true lesions."""
    size_p_value: float | None
    """From a Mann-Whitney test between the Dice of small and of large lesions."""

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        if not AREAS.keys() <= self.curves.keys() & self.froc.keys():
            raise ValueError("some curves are missing")
        _require_all_metrics(self.estimates)
        return self


class Comparison(Settings):
    """The headline rule minus the `pirads` preset, in the ranking metric."""

    difference: Estimate
    p_value: float | None
    better: bool
    worse: bool


class ModalityAblation(Settings):
    """The performance with only a subset of the inputs."""

    inputs: tuple[str, ...]
    equal: RuleScore
    """Their equal-weight mixture."""
    best: RuleScore | None
    """In a discovery, the highest-ranked rule that uses no other input."""
    change: Estimate
    """The paired difference from using all inputs."""

    @property
    def score(self) -> RuleScore:
        return self.best or self.equal


class InputImportance(Settings):
    """Each input's statistics in the fits to a rule's decisions (equations 17 and 18)."""

    label: str
    words: str
    t_values: dict[str, float] | None
    odds_ratios: dict[str, float]


class EvaluationReport(Settings):
    kind: Literal["evaluation", "discovery"]
    format_version: int = FORMAT_VERSION
    verdict: str
    """A summary of the result in a few sentences."""
    descriptive: bool
    """Whether test-set patients were also used to select the rule or to train a model."""
    metric: str
    area: str
    seed: int
    inputs: tuple[str, ...]
    counts: dict[str, int]
    notes: tuple[str, ...]
    limits: tuple[str, ...]
    comparison: Comparison | None
    headline: RuleProfile
    """The evaluated rule, or the one that the discovery selected."""
    pirads: RuleProfile | None
    availability: tuple[ModalityAblation, ...]
    importance: tuple[InputImportance, ...]
    rules: tuple[RuleScore, ...]
    """In order of rank."""
    problems: dict[str, str] = Field(default_factory=dict)
    """Each excluded case, with the reason."""
    models: dict[str, dict[str, str]] = Field(default_factory=dict)
    chosen_on: tuple[str, ...] = ()
    """The image checksums of a discovery's selection set."""

    @property
    def profiles(self) -> list[RuleProfile]:
        return [self.headline, self.pirads] if self.pirads else [self.headline]

    def get_contribution(self, name: str) -> tuple[Estimate, Estimate | None]:
        """Return an input's performance alone, and the change without it (None if it is the only input)."""
        ablations = {ablation.inputs: ablation for ablation in self.availability}
        without = ablations.get(tuple(other for other in self.inputs if other != name))
        return ablations[(name,)].score.estimate, without.change if without else None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.metric not in METRICS or self.area not in AREAS:
            raise ValueError(f"the metric {self.metric!r} or the area {self.area!r} is unknown")
        if not {(name,) for name in self.inputs} <= {ablation.inputs for ablation in self.availability}:
            raise ValueError("some inputs have no metrics")
        return self


class RuleCaseMetrics(Settings):
    """One rule's predictions on one case, and their agreement with the user's annotations."""

    lesion_count: int
    volume_ml: float
    detects_lesion: list[bool]
    """One entry per outlined lesion."""
    rejects_false_positive: list[bool]
    """One entry per region that is annotated as a false positive."""


class Exploration(Settings):
    """The results of every rule on one case."""

    report: EvaluationReport
    """Its ground truth is the outlined lesions."""
    rule_metrics: dict[str, RuleCaseMetrics]
    """By rule label."""


def read_selection_checksums(rule_file: Path | None) -> frozenset[str]:
    """Return `chosen_on` of the report beside `rule_file`, if that report's discovery selected the rule."""
    if not rule_file or not rule_file.is_file():
        return frozenset()
    try:
        report, rule = load_evaluation_report(rule_file.with_name(REPORT_FILE_NAME)), load_rule(rule_file)
    except InputError:
        return frozenset()
    return frozenset(report.chosen_on if report.headline.score.rule.by_zone == rule.by_zone else ())


def load_evaluation_report(path: Path) -> EvaluationReport:
    """Read a report. `path` is a JSON file, an output directory, or any other file in that directory."""
    if path.suffix.lower() != ".json":
        path = (path if path.is_dir() else path.parent) / REPORT_FILE_NAME
    with add_error_context(path):
        if path.stat().st_size > MAX_REPORT_BYTES:
            reason = f"an evaluation report cannot exceed {MAX_REPORT_BYTES // 10**6} MB"
            raise LimitExceededError(reason, limit=MAX_REPORT_BYTES)
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ReportFileError(f"not valid JSON: {error}", problem="json") from error
        if not isinstance(fields, dict) or fields.get("kind") not in ("evaluation", "discovery"):
            raise ReportFileError("not the report of a rule evaluation or discovery", problem="kind")
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            reason = f"report format {version!r} needs another release of HyperCombiner"
            raise ReportFileError(reason, problem="version")
        try:
            return EvaluationReport.model_validate({key: fields[key] for key in fields if key != "files"})
        except ValidationError as error:
            reason = f"the report is damaged: {format_validation_error(error)[:300]}"
            raise ReportFileError(reason, problem="content") from error
