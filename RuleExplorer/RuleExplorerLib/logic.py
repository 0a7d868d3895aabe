"""The module's logic, without widgets: the scores of all rules on the open case and on a cohort."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from CombinerSegLib.background_task import BackgroundTask, Status
from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.scene.maps import UNCERTAINTY
from CombinerSegLib.signals import Signal
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.result import Result
from hypercombiner.rules import PRESETS, RuleChoice, ZonalRule, preset
from hypercombiner.worker import handlers
from RuleExplorerLib.cohort import Cohort
from RuleExplorerLib.exploration import CaseExploration, get_rule_key, list_scores
from RuleExplorerLib.scene.annotations import FALSE_POSITIVES, LESIONS, Annotations
from RuleExplorerLib.scheduler import Query, RequestScheduler

if TYPE_CHECKING:
    from hypercombiner.evaluation.report import EvaluationReport

SEED = 0
DEFAULT_SPREAD = 0.25  # As in the command line's reports.


class RuleExplorerLogic:
    """Follow CombinerSeg's case and rule, and emit `changed` when anything that the panel shows has changed.

    Rules are scored only while `is_active`. The uncertainty map is also kept up to date while it is shown.
    """

    def __init__(self, combiner: CombinerSegLogic) -> None:
        self.combiner, self.state, self.changed = combiner, combiner.state, Signal()
        self.scheduler, self.cohort = RequestScheduler(combiner), Cohort(combiner)
        self.lesions = Annotations(LESIONS, self.state, combiner.request_update)
        self.false_positives = Annotations(FALSE_POSITIVES, self.state, combiner.request_update)
        self.annotation_error: Status | None = None
        self.is_active, self.spread = False, DEFAULT_SPREAD
        self.result: Result | None = None
        """CombinerSeg's result under its rule, without manual edits."""
        self.exploration: CaseExploration | None = None
        self.detection_rates: list[float] = []
        """For each lesion of `result`, the fraction of perturbed rules that detect it, once computed."""
        self.original_choice: RuleChoice | None = None
        """The user's own rule, while one from `apply_rule` replaces it."""
        self._applied_choice: RuleChoice | None = None
        self._uncertainty_map: Volume | None = None
        self._summary: CaseSummary | None = None
        self._case_key: object = None
        self._search_query: Query | None = None
        self._connections = [
            (combiner.updated, self._update_case),
            (combiner.scene_released, self._release_scene),
            (combiner.scene_loaded, self.changed.emit),
            (self.scheduler.task.polled, lambda: self._on_polled(self.scheduler.task)),
            (self.cohort.task.polled, lambda: self._on_polled(self.cohort.task)),
        ]
        for signal, callback in self._connections:
            signal.connect(callback)

    @property
    def is_idle(self) -> bool:
        return self.combiner.is_idle and not (self.scheduler.task.is_running or self.cohort.task.is_running)

    @property
    def shows_cohort(self) -> bool:
        return self.cohort.is_selected and self.cohort.report is not None

    @property
    def report(self) -> EvaluationReport | None:
        if self.shows_cohort:
            return self.cohort.report
        return self.exploration.report if self.exploration else None

    @property
    def has_ground_truth(self) -> bool:
        """Whether `report` has valid metrics. Without ground truth, every lesion is a false positive."""
        return self.shows_cohort or bool(self.exploration and self.exploration.lesion_count)

    @property
    def applicable_cohort_report(self) -> EvaluationReport | None:
        """The cohort's report, if the open case has all of its inputs."""
        report = self.cohort.report
        return report if report and self._summary and {*report.inputs} <= {*self._summary.inputs} else None

    def notify_changed(self) -> None:
        """Emit `changed`, and request an update, which starts any query that has become necessary."""
        self.combiner.request_update()
        self.changed.emit()

    def apply_rule(self, rule: ZonalRule) -> None:
        """Make `rule` CombinerSeg's, with its threshold. A preset or the default adapts to the next case."""
        inputs, choice = self.combiner.available_inputs, RuleChoice(rule, rule.threshold)
        rule.require_inputs(inputs)
        with suppress(InputError):  # The preset can use none of these inputs.
            if rule.name in PRESETS and preset(rule.name, inputs, rule.threshold) == rule:
                choice = RuleChoice(rule.name, rule.threshold)
        if (default := self.combiner.default_rule) and replace(default, threshold=rule.threshold) == rule:
            choice = RuleChoice(None, None if rule == default else rule.threshold)
        if self.state.rule_choice != self._applied_choice:
            self.original_choice = self.state.rule_choice
        self.combiner.set_rule_choice(choice)
        self._applied_choice = self.state.rule_choice

    def restore_rule(self) -> None:
        """Give CombinerSeg the rule that it had before `apply_rule`."""
        if self.original_choice:
            self.combiner.set_rule_choice(self.original_choice)
        self.original_choice = self._applied_choice = None

    def close(self) -> None:
        for signal, callback in self._connections:
            signal.disconnect(callback)
        self.cohort.cancel_run()
        self._release_scene()

    def _on_polled(self, task: BackgroundTask) -> None:
        if not task.is_running:  # Start the next query without waiting for the debounce.
            self.combiner.update_now()
        self.changed.emit()

    def _release_scene(self) -> None:
        self.scheduler.task.cancel()
        self._set_case(None)
        self.result = self.original_choice = None

    def _update_case(self) -> None:
        """Discard stale results, and schedule the queries for missing ones."""
        self.result, queries = self.combiner.results.rule_result, []
        self._set_case(self.combiner.results.summary if self.result else None)
        if self.state.rule_choice != self._applied_choice:
            self.original_choice = None
        if self.result:
            uncertainty_query = self._update_uncertainty(self.result)
            if self.is_active:
                queries = [uncertainty_query, *self._update_exploration(self.result.rule)]
            elif self.state["overlay"] == UNCERTAINTY:
                queries = [uncertainty_query]
        self.scheduler.schedule_queries(queries)
        self.changed.emit()

    def _set_case(self, summary: CaseSummary | None) -> None:
        if summary is self._summary:
            return
        # A reopened scene gets a new summary at its first change of rule, although the case is the same.
        self._summary, case_key = summary, summary and (self.state["survey"], self.state["signatures"])
        if case_key != self._case_key:
            self._case_key, self.annotation_error, self.detection_rates = case_key, None, []
            self.exploration = self._uncertainty_map = self._search_query = None
            self.scheduler.unload_case()
            image = (self.state["signatures"]["image"], summary.grid) if summary else None
            self.lesions.set_image(image)
            self.false_positives.set_image(image)

    def _update_uncertainty(self, result: Result) -> Query:
        """Show the uncertainty of `result` if it has been computed, and return the query that computes it."""
        key, previous_map = (get_rule_key(result.rule), self.spread), self._uncertainty_map
        latest_key, latest = self.scheduler.get_latest_result(handlers.estimate_uncertainty)
        self._uncertainty_map, self.detection_rates = latest if latest_key == key else (None, [])
        is_removed = previous_map and not self.state.get_node(UNCERTAINTY)
        if is_removed or self._uncertainty_map is not previous_map:
            self.combiner.set_uncertainty_map(self._uncertainty_map)
        labels = result.region.paint(result.labels)
        arguments = {"rule": result.rule, "labels": labels, "seed": SEED, "spread": self.spread}
        return Query(handlers.estimate_uncertainty, key, "Estimating uncertainty", arguments)

    def _update_exploration(self, rule: ZonalRule) -> list[Query]:
        """Show the rule scores if they are current, and return the query that computes them, if any.

        New annotations or thresholds repeat the search. A new rule does so only if the search lacked it.
        """
        self.exploration, self.annotation_error, cohort = None, None, self.applicable_cohort_report
        cohort_scores = list_scores(cohort) if cohort else []
        try:
            search: dict[str, Any] = {
                "lesions": self.lesions.get_mask(),
                "false_positives": self.false_positives.get_mask(),
                "inputs": cohort.inputs if cohort else (),
                "thresholds": {score.label: score.rule.threshold for score in cohort_scores},
            }
        except InputError as error:
            self.annotation_error = Status.from_error(error)
            return []
        latest_key, latest = self.scheduler.get_latest_result(handlers.explore_rules)
        if latest_key and latest_key[0] == search:
            self.exploration = latest
        key = search, get_rule_key(rule)
        lacks_rule = self.exploration and key[1] not in self.exploration.metrics
        if lacks_rule or not self._search_query or self._search_query.key[0] != search:
            self._search_query = Query(
                handlers.explore_rules, key, "Scoring rules", search | {"rule": rule}, CaseExploration
            )
        return [self._search_query]
