"""A cohort's evaluation report, from a background run of `discover` or `evaluate` or from its directory."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from CombinerSegLib.background_task import BackgroundTask
from CombinerSegLib.logic import CombinerSegLogic
from hypercombiner.worker import handlers
from RuleExplorerLib.scheduler import get_rule_inference_config

if TYPE_CHECKING:
    from hypercombiner.evaluation.report import EvaluationReport

RESUME_ADVICE = "Start it again to resume."


class Cohort:
    """It belongs to no scene, so a run continues and a report stays open from one patient to the next."""

    def __init__(self, combiner: CombinerSegLogic) -> None:
        self._combiner, self.task = combiner, BackgroundTask(crash_advice=RESUME_ADVICE)
        self.report: EvaluationReport | None = None
        self.report_directory = Path()
        self.is_selected = False
        """Whether the panel shows this report instead of the open case's."""

    def open_report(self, path: Path) -> None:
        """Open the report at `path`. If that raises InputError, the previous report stays open."""
        from hypercombiner.evaluation.report import load_evaluation_report

        self.report, self.is_selected = load_evaluation_report(path), True
        self.report_directory = path if path.is_dir() else path.parent
        if not self.task.is_running:
            self.task.cancel()
            self.task.worker.skipped_cases = {}

    def start_run(self, path: Path, output_directory: Path, *, evaluate: bool, **options: Any) -> None:
        """Start `discover`, or `evaluate` of CombinerSeg's rule, with its models and registration.

        `options` are further fields of `EvaluationConfig`. The report opens when the run has finished.
        """
        from hypercombiner.batch.config import CohortConfig
        from hypercombiner.evaluation.config import EvaluationConfig

        def open_report(_: None) -> None:
            self.open_report(output_directory)

        config = EvaluationConfig(
            cohort=CohortConfig(path),
            output_directory=output_directory,
            inference=get_rule_inference_config(self._combiner),
            rule=self._combiner.state.rule_choice if evaluate else None,
            **options,
        )
        self.task.cancel()
        self.task.submit(handlers.run_cohort, open_report, "Starting", config=config)

    def cancel_run(self) -> None:
        if self.task.is_running:
            self.task.cancel(f"Cancelled. {RESUME_ADVICE}")
