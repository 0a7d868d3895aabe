"""File locks, self-cleaning scratch directories, atomic writes and directory traversal."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path, PurePath

from hypercombiner.errors import report_write_errors

TEMPORARY_PREFIX = ".hypercombiner-"
LOCK_TIMEOUT_SECONDS = 60
MAX_STUDY_FILES = 50_000


@contextmanager
def acquire_lock(path: Path, timeout: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise TimeoutError after `timeout` seconds.

    The operating system releases the lock if the process is killed.
    """
    from filelock import FileLock

    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # On Windows, releasing the lock deletes the file.
                path.unlink()


@contextmanager
def create_scratch_directory(parent: Path | None = None, *, private: bool = True) -> Iterator[Path]:
    """Yield an empty directory in `parent` (default: the system's temporary directory), then delete it.

    If the process is killed, the next call with the same `parent` deletes it. Only the owner can open a
    `private` directory. On Windows, a file that is moved out of it keeps that restriction.
    """
    parent = parent or Path(tempfile.gettempdir())
    directory = parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    with ExitStack() as stack:
        if find_spec("filelock"):  # Slicer can save a rule before the dependencies are installed.
            remove_stale_scratch_directories(parent)
            stack.enter_context(acquire_lock(directory.with_suffix(".lock"), LOCK_TIMEOUT_SECONDS))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        directory.mkdir(mode=0o700 if private else 0o777)
        yield directory


def remove_stale_scratch_directories(parent: Path) -> None:
    """Delete the scratch directories in `parent` whose lock no process holds.

    A directory can outlive its lock file, because Windows does not delete a file that is still open.
    """
    for path in parent.glob(f"{TEMPORARY_PREFIX}{'[0-9a-f]' * 16}*"):
        if path.suffix in ("", ".lock") and len(path.stem) == len(TEMPORARY_PREFIX) + 16:
            with suppress(OSError), acquire_lock(path.with_suffix(".lock")):  # In use, or another user's.
                shutil.rmtree(path.with_suffix(""), ignore_errors=True)


@contextmanager
def write_atomically(
    path: Path, *, private: bool = False, sync: bool = True, create_parents: bool = True
) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, and rename it to `path` if the block succeeds.

    Only the owner can read a `private` file. Pass `sync=False` only if readers verify a checksum.
    An OSError becomes a FileAccessError that names `path`.
    """
    with report_write_errors(path):
        if create_parents:
            path.parent.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
        path.parent.stat()  # filelock would create a missing directory.
        with create_scratch_directory(path.parent, private=private) as directory:
            yield (temporary_path := directory / path.name)
            if private:
                temporary_path.chmod(0o600)
            if sync:
                sync_file(temporary_path)
            temporary_path.replace(path)


def sync_file(path: Path) -> None:
    """Flush `path` to disk. Without this, a power failure after a rename can leave an empty file."""
    with path.open("r+b") as stream:
        os.fsync(stream)


def is_dicomdir(path: PurePath | str) -> bool:
    return PurePath(path).name.upper() in ("DICOMDIR", "DICOMDIR.", "DICOMDIR.;1")


def walk_files(root: Path) -> Iterator[Path]:
    """Yield the regular files and broken links under `root`, following links and skipping `._*` files."""
    visited, pending = set(), [root]
    while pending:
        directory = pending.pop()
        if (resolved := directory.resolve()) not in visited:
            visited.add(resolved)
            with os.scandir(directory) as listing:
                entries = sorted((e for e in listing if not e.name.startswith("._")), key=lambda e: e.name)
            pending += [directory / entry.name for entry in entries if entry.is_dir()]
            for entry in entries:
                if entry.is_file() or (entry.is_symlink() and not Path(entry).exists()):
                    yield directory / entry.name
