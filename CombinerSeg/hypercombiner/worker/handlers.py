"""The functions that a request can run in the child. The client imports them too, so torch loads lazily."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hypercombiner.errors import FileAccessError, InputError, add_error_context
from hypercombiner.worker.messages import CaseSkipped, Progress

if TYPE_CHECKING:
    from hypercombiner.data.case import Case
    from hypercombiner.data.volume import Volume
    from hypercombiner.evaluation.config import EvaluationConfig
    from hypercombiner.evaluation.report import Exploration
    from hypercombiner.inference.case_summary import CaseSummary
    from hypercombiner.inference.config import InferenceConfig
    from hypercombiner.inference.result import Result
    from hypercombiner.inference.runner import Runner
    from hypercombiner.io.dicom.quantitative_maps import QuantitativeMaps
    from hypercombiner.rules import ZonalRule
    from hypercombiner.significance.scores import Point, Score
    from hypercombiner.worker.server import Server


def load_case(server: Server, case: Case, config: InferenceConfig) -> CaseSummary:
    server.runner = None
    server.send_message(Progress("Loading the models", 0.1))
    import torch

    from hypercombiner.inference.runner import Runner

    server.thread_count = server.thread_count or torch.get_num_threads()
    torch.set_num_threads(server.thread_count)
    runner = Runner.from_config(config)
    runner.read(
        case, lambda step, fraction: server.send_message(Progress(step, min(0.4 + 0.6 * fraction, 1)))
    )
    if not runner.evidence.needs_forward_pass:
        torch.set_num_threads(1)  # A rule takes milliseconds, and idle threads spin on the GUI's core.
    summary, server.runner = runner.summarise_case(), runner
    return summary


def apply_rule(server: Server, rule: ZonalRule) -> Result:
    runner = server.require_runner()
    evidence, result = runner.evidence, runner.under(rule)
    if runner.evidence is not evidence:  # The GPU ran out of memory, and the CPU encoded the case again.
        server.publish_case(runner.summarise_case())
    return result


def score_points(server: Server, points: Sequence[Point]) -> list[Score]:
    with _query_case(server, "Significance scoring") as runner:
        return list(runner.scorer.score_points(points))


def compute_feature_map(server: Server, name: str) -> Volume:
    with _query_case(server, "Feature extraction") as runner:
        return runner.compute_feature_map(name)


def explore_rules(
    server: Server,
    rule: ZonalRule,
    lesions: Volume,
    false_positives: Volume,
    thresholds: Mapping[str, float],
    inputs: Sequence[str],
) -> Exploration:
    """Evaluate every candidate rule, and `rule`, against the two annotation masks."""
    from hypercombiner.evaluation import exploration

    with _query_case(server, "The rule search", use_all_threads=True) as runner:
        return exploration.explore_rules(runner.evidence, rule, lesions, false_positives, thresholds, inputs)


def estimate_uncertainty(
    server: Server, rule: ZonalRule, labels: Volume, seed: int, spread: float
) -> tuple[Volume, list[float]]:
    """Return the uncertainty map of `rule`, and the detection rate of each lesion in `labels`."""
    from hypercombiner.evaluation import uncertainty
    from hypercombiner.evaluation.case import EvaluationCase

    with _query_case(server, "Uncertainty estimation", use_all_threads=True) as runner:
        case, region = EvaluationCase.from_evidence(runner.evidence), runner.evidence.region
        estimate = uncertainty.estimate_uncertainty(case, rule, region.extract_values(labels), seed, spread)
        return region.paint(estimate.scaled_variance), estimate.detection_rates


def export_result(
    _: Server, case: Case, result: Result, output_directory: Path, kinds: Collection[str]
) -> list[Path]:
    """Write the maps and reports, and return the paths of the DICOM objects among them."""
    from hypercombiner.reporting.results import write_results

    report = write_results(case, result, output_directory, kinds)
    return [output_directory / name for name in report["exports"]]


def compute_dce_maps(_: Server, files: list[Path], study_name: str) -> QuantitativeMaps:
    """Fit the DCE series among `files`. Errors refer to the files as `study_name`."""
    from hypercombiner.io.dicom.dce import read_dce
    from hypercombiner.io.dicom.index import index_files

    with add_error_context(study_name):
        return read_dce(index_files(files))


def run_cohort(server: Server, config: EvaluationConfig) -> None:
    """Run `discover` or `evaluate`, and report the progress of each stage and each case that fails."""
    from hypercombiner.batch.jobs import CaseFailure
    from hypercombiner.evaluation.config import STAGES
    from hypercombiner.evaluation.evaluator import run_evaluation

    def observe_stage(stage: str, outcomes: Iterable[Any], total: int) -> Iterator[Any]:
        def report_progress(count: int) -> None:
            step = f"Step {STAGES.index(stage) + 1} of {len(STAGES)}. {stage}: {count} of {total} cases"
            server.send_message(Progress(step, count / max(total, count, 1)))

        report_progress(0)
        for count, outcome in enumerate(outcomes, start=1):
            if isinstance(outcome, CaseFailure):
                server.send_message(CaseSkipped(outcome.case.name, outcome.message))
            report_progress(count)
            yield outcome

    try:
        run_evaluation(config, observe_stage)
    except OSError as error:
        raise FileAccessError(str(error), errno=error.errno) from error


@contextmanager
def _query_case(server: Server, task: str, *, use_all_threads: bool = False) -> Iterator[Runner]:
    """Yield the runner for a read-only task. Any exception becomes an InputError, so the case survives."""
    import torch

    runner, thread_count = server.require_runner(), torch.get_num_threads()
    torch.set_num_threads(server.thread_count if use_all_threads else thread_count)
    try:
        yield runner
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{task} failed ({type(error).__name__}: {error}).") from error
    finally:
        torch.set_num_threads(thread_count)
