"""Context managers that simulate full disks, read-only files and interrupts."""

import ctypes
import os
import stat
import sys
from contextlib import ExitStack, contextmanager

import pytest

_WRITE_EVENTS = ("open", "os.mkdir", "os.rename")
_REMOVE_EVENTS = ("os.remove", "os.rmdir")
_OVERRIDE_CAPABILITIES = 0b110  # Linux's CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
_handlers = []


def snapshot_directory(directory):
    """Return the bytes of every file, and False for every subdirectory, by relative path."""
    paths = directory.rglob("*")
    return {path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def simulate_full_disk(max_file_bytes):
    """Make the operating system truncate every file at `max_file_bytes`, whichever library writes it."""
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def make_read_only(directory):
    return revoke_permissions(0o222, directory, *directory.rglob("*"))


@contextmanager
def revoke_permissions(bits, *paths):
    """Clear the mode `bits` of `paths`, and drop the capabilities that let root ignore file modes."""
    if sys.platform != "linux":
        pytest.skip("needs Linux file modes and capabilities")
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    with ExitStack() as stack:
        for path in paths:
            stack.callback(path.chmod, mode := stat.S_IMODE(path.stat().st_mode))
            path.chmod(mode & ~bits)
        stack.callback(libc.capset, header, type(sets)(*sets))
        sets[0] &= ~_OVERRIDE_CAPABILITIES
        assert libc.capset(header, sets) == 0
        yield


@contextmanager
def inject_error(directory, step, error):
    """Raise `error` at the change to `directory` with index `step`. Yield a list of the attempted changes.

    An OSError persists like a full disk, on which only removals succeed. Any other error is raised once.
    """
    is_persistent, attempts = isinstance(error, OSError), []
    events = _WRITE_EVENTS if is_persistent else _WRITE_EVENTS + _REMOVE_EVENTS

    def handle_event(event, arguments):
        if event not in events or str(directory) not in str(arguments[0]):
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event == "os.mkdir" and os.path.isdir(arguments[0]):  # noqa: PTH112
            return
        attempts.append(event)
        if len(attempts) == step + 1 or (is_persistent and len(attempts) > step):
            raise error

    if not _handlers:  # An audit hook cannot be removed, so one hook serves every test.
        _handlers.append(None)
        sys.addaudithook(lambda event, arguments: _handlers[0] and _handlers[0](event, arguments))
    _handlers[0] = handle_event
    try:
        yield attempts
    finally:
        _handlers[0] = None


def create_symlink(path, target):
    try:
        path.symlink_to(target, target.is_dir())
    except OSError:
        pytest.skip("needs permission to create symbolic links")
