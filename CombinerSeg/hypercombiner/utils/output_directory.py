"""Replace the results in an output directory as one transaction, without overwriting a user's file.

`report.json` lists the SHA-256 of every other result, which distinguishes results from the user's files.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hypercombiner.errors import InputError, report_write_errors
from hypercombiner.utils import filesystem
from hypercombiner.utils.digest import hash_file
from hypercombiner.utils.filesystem import TEMPORARY_PREFIX, acquire_lock, create_scratch_directory

REPORT_FILE_NAME = "report.json"
_EDITED_KEY = "edited_by_hand"  # Marks results that no run can reproduce.
_COMMITTED_NAME = f"{TEMPORARY_PREFIX}ready"  # Holds complete results until they move into its parent.
_LOCK_NAME = f"{TEMPORARY_PREFIX}moving.lock"

type Report = dict[str, Any]


class OutputDirectoryError(InputError):
    """The output directory cannot be used. `sources` names the path that is in the way."""

    option: str | None = "output_directory"


class OutputIsFileError(OutputDirectoryError):
    """The output directory's path is an existing file."""


class OverwriteError(OutputDirectoryError):
    """Writing the results would destroy a file that a run cannot reproduce."""


class InputOverwriteError(OverwriteError):
    """An input of this run is a previous result that the run would replace."""


class ResultKindError(OverwriteError):
    """The directory contains the results of a different command."""


class EditedResultsError(OverwriteError):
    """The directory contains manually edited lesions."""


@contextmanager
def stage_results(output_directory: Path, kind: str) -> Iterator[Path]:
    """Yield a staging directory whose files replace the results in `output_directory` after the block.

    Only the unmodified files of a previous run of the same `kind` are replaced or deleted. A failure before
    the commit leaves `output_directory` unchanged; after it, `recover_results` completes the replacement.
    """
    with report_write_errors(output_directory):
        require_directory(output_directory)
        recover_results(output_directory)
        _require_kind(output_directory, kind)
        parent = output_directory if output_directory.is_dir() else output_directory.parent
        filesystem.remove_stale_scratch_directories(output_directory.parent)  # From a killed first run.
        with create_directory_if_used(parent), create_scratch_directory(parent, private=False) as scratch:
            (staging_directory := scratch / "results").mkdir()
            yield staging_directory
            _commit_results(staging_directory, output_directory, kind)


def write_report(staging_directory: Path, content: Report) -> Report:
    """Write and return `content` plus the checksum of each staged file. Call it after all other writes."""
    report = content | {"files": {path.name: hash_file(path) for path in sorted(staging_directory.iterdir())}}
    text = json.dumps(report, indent=2, allow_nan=False) + "\n"
    (staging_directory / REPORT_FILE_NAME).write_text(text, encoding="utf-8")
    for path in staging_directory.iterdir():
        filesystem.sync_file(path)
    return report


@contextmanager
def stage_new_files(output_directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory, then move the files `names` into `output_directory`, replacing nothing."""
    _require_absent(output_directory, names)
    with (
        report_write_errors(output_directory),
        create_directory_if_used(output_directory),
        create_scratch_directory(output_directory, private=False) as staging_directory,
    ):
        yield staging_directory
        _require_absent(output_directory, names)
        for name in names:
            filesystem.sync_file(staging_directory / name)
        for name in names:
            (staging_directory / name).rename(output_directory / name)


@contextmanager
def create_directory_if_used(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents, and afterwards delete those that are new and still empty."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()


def recover_results(directory: Path) -> None:
    """Complete a killed run's committed replacement, and delete its uncommitted files."""
    filesystem.remove_stale_scratch_directories(directory)
    if (directory / _COMMITTED_NAME).exists() or (directory / _LOCK_NAME).exists():
        with acquire_lock(directory / _LOCK_NAME, filesystem.LOCK_TIMEOUT_SECONDS):
            _move_committed_files(directory)


def list_previous_results(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that a run wrote and that are unmodified."""
    if not (report := _read_report(directory)):
        return set()
    checksums = report["files"]
    listed = [path for path in directory.iterdir() if path.name in checksums and path.is_file()]
    return {REPORT_FILE_NAME} | {path.name for path in listed if hash_file(path) == checksums[path.name]}


def read_verified_report(directory: Path) -> Report:
    """Return the report in `directory`, or `{}` if it or any file that it lists is missing or modified."""
    report = _read_report(directory)
    return report if report and list_previous_results(directory) >= report["files"].keys() else {}


def require_directory(path: Path) -> None:
    if path.is_file():
        raise OutputIsFileError("the output path is a file, not a directory", sources=(str(path),))


def require_inputs_preserved(inputs: Iterable[Path], directory: Path) -> None:
    """Raise InputOverwriteError if one of `inputs` is a previous result in `directory`."""
    for path in inputs:
        resolved = path.resolve()
        if resolved.parent == directory.resolve() and resolved.name in list_previous_results(directory):
            reason = "this input is a previous result that the run would replace"
            raise InputOverwriteError(reason, sources=(str(path),))


def _read_report(directory: Path) -> Report:
    """Return `{}` unless `directory` has a report with checksums."""
    try:
        report = json.loads((directory / REPORT_FILE_NAME).read_bytes())
        return {**report, "files": dict(report["files"])}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def _require_kind(directory: Path, kind: str) -> None:
    if (report := _read_report(directory)) and report.get("kind") != kind:
        reason = "the directory contains the results of another command, which would be lost"
        raise ResultKindError(reason, sources=(str(directory),))


def _require_absent(directory: Path, names: Iterable[str], subject: str = "this file") -> None:
    if existing := sorted(name for name in names if (directory / name).exists()):
        reason = f"{subject} would be overwritten; move it, or choose another output directory"
        raise OverwriteError(reason, sources=(str(directory / existing[0]),))


def _list_replaceable_files(source: Path, directory: Path) -> set[str]:
    """Return the previous results, or raise OverwriteError if another file has a name that is in `source`."""
    previous, names = list_previous_results(directory), {path.name for path in source.iterdir()}
    _require_absent(directory, names - previous, "this file is not an unmodified previous result, and")
    return previous


def _commit_results(staging_directory: Path, directory: Path, kind: str) -> None:
    """Commit with one rename: to `directory` if that is new, and otherwise to a subdirectory of it."""
    if not directory.is_dir():
        try:
            staging_directory.rename(directory)
            return
        except OSError:
            if not directory.is_dir():  # Otherwise a concurrent run has just created it.
                raise
    with acquire_lock(directory / _LOCK_NAME, filesystem.LOCK_TIMEOUT_SECONDS):
        _move_committed_files(directory)
        _require_kind(directory, kind)
        if _read_report(directory).get(_EDITED_KEY) and not _read_report(staging_directory).get(_EDITED_KEY):
            reason = "the directory contains manually edited lesions, which would be lost"
            raise EditedResultsError(reason, sources=(str(directory),))
        _list_replaceable_files(staging_directory, directory)
        try:
            staging_directory.rename(directory / _COMMITTED_NAME)
            _move_committed_files(directory)
        finally:  # An interrupt must not leave some of the results in the hidden subdirectory.
            _move_committed_files(directory)


def _move_committed_files(directory: Path) -> None:
    """Replace the previous results with the committed ones. This is safe to interrupt and repeat.

    The old report is deleted last and the new one is moved last, so the files of two runs never mix.
    """
    if not (committed := directory / _COMMITTED_NAME).exists():
        return
    if (committed / REPORT_FILE_NAME).exists():
        for name in sorted(_list_replaceable_files(committed, directory), key=REPORT_FILE_NAME.__eq__):
            (directory / name).unlink()
    for path in sorted(committed.iterdir(), key=lambda path: path.name == REPORT_FILE_NAME):
        path.replace(directory / path.name)
    committed.rmdir()
