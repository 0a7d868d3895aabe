"""The lock and marker files that keep a batch directory to one run at a time, and let a run resume."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hypercombiner.errors import InputError, report_write_errors
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.utils import output_directory
from hypercombiner.utils.digest import compute_digest
from hypercombiner.utils.filesystem import TEMPORARY_PREFIX, acquire_lock, remove_stale_scratch_directories
from hypercombiner.utils.output_directory import OutputDirectoryError, Report

_LOCK_NAME = f"{TEMPORARY_PREFIX}batch.lock"
_STARTED_PREFIX = f"{TEMPORARY_PREFIX}started-"  # Followed by the name of a case that is in progress.
_COMPLETION_MARKER_NAME = ".finished"  # Digests of the settings, and of a case's inputs and report.
_READER_THREADS = 4  # Hashing and disk reads release the GIL.


class BatchLockError(OutputDirectoryError):
    """Another batch holds the directory's lock, or a cluster worker cannot see this batch's lock."""


@contextmanager
def lock_batch_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for this run. If the run completes, delete what killed runs left there."""
    with ExitStack() as stack:
        with report_write_errors(directory):
            output_directory.require_directory(directory)
            stack.enter_context(output_directory.create_directory_if_used(directory))
            try:
                stack.enter_context(acquire_lock(directory / _LOCK_NAME))
            except TimeoutError:
                reason = "another batch is writing to this directory; wait for it, or choose another"
                raise BatchLockError(reason, sources=(str(directory),)) from None
        yield
        remove_stale_scratch_directories(directory)
        for marker in directory.glob(f"{_STARTED_PREFIX}*"):
            marker.unlink(missing_ok=True)


def sort_interrupted_last(cases: Iterable[CohortCase], directory: Path) -> list[CohortCase]:
    """Defer any case that was in progress when a run died, since it may crash the process again."""
    return sorted(cases, key=lambda case: (directory / f"{_STARTED_PREFIX}{case.name}").exists())


def find_finished_cases(cases: Sequence[CohortCase], directory: Path, settings: str) -> dict[str, Report]:
    """Return, by case name, the unmodified reports that came from the same inputs and `settings` digest."""

    def read_current_report(case: CohortCase) -> Report:
        case_directory = directory / case.name
        with suppress(OSError, InputError):  # The case then runs again, which reports the error.
            marker = (case_directory / _COMPLETION_MARKER_NAME).read_bytes()
            if marker.startswith(settings.encode()):
                output_directory.recover_results(case_directory)
                report = output_directory.read_verified_report(case_directory)
                if report and marker == _format_marker(settings, compute_digest(case.files), report):
                    return report
        return {}

    pool = ThreadPoolExecutor(_READER_THREADS)
    try:
        reports = zip(cases, pool.map(read_current_report, cases), strict=True)
        return {case.name: report for case, report in reports if report}
    finally:
        pool.shutdown(cancel_futures=True)  # Otherwise an interrupt would wait for the whole cohort.


def write_with_completion_marker(
    case: CohortCase, directory: Path, settings: str, write_case: Callable[[Path], Report]
) -> Report:
    """Call `write_case` on the case's subdirectory, and then mark the case as finished."""
    if not (directory / _LOCK_NAME).exists():
        reason = "no batch is running in this directory; every worker must have access to the same one"
        raise BatchLockError(reason, sources=(str(directory),))
    started_marker, case_directory = directory / f"{_STARTED_PREFIX}{case.name}", directory / case.name
    try:
        with report_write_errors(directory):
            started_marker.touch()
        inputs = compute_digest(case.files)  # Before loading, so that a later change invalidates the result.
        report = write_case(case_directory)
        with report_write_errors(case_directory):
            (case_directory / _COMPLETION_MARKER_NAME).write_bytes(_format_marker(settings, inputs, report))
        return report
    finally:
        started_marker.unlink(missing_ok=True)


def _format_marker(settings: str, inputs: str, report: Report) -> bytes:
    return f"{settings} {compute_digest(inputs, json.dumps(report))}".encode()
