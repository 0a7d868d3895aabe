"""The child process, with its pipes and its private directory."""

import atexit
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from hypercombiner.errors import add_error_context, report_write_errors
from hypercombiner.utils.filesystem import create_scratch_directory
from hypercombiner.worker import READY

LAUNCH_SCRIPT = Path(__file__).with_name("launch.py")


class ChildProcess:
    def __init__(self, python: str) -> None:
        with ExitStack() as stack, report_write_errors(Path(tempfile.gettempdir())):
            self.directory = stack.enter_context(create_scratch_directory())
            with (self.directory / "log.txt").open("wb") as log, add_error_context(f"Cannot start {python}"):
                self.child = subprocess.Popen(
                    [python, str(LAUNCH_SCRIPT), str(self.directory)],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            self._cleanup = stack.pop_all()
        assert self.child.stdin
        assert self.child.stdout
        self.requests, self.responses = self.child.stdin, self.child.stdout
        os.set_blocking(self.responses.fileno(), False)
        self._buffer, self._is_ready = bytearray(), False

    @property
    def is_alive(self) -> bool:
        return self.child.poll() is None

    def write_line(self, line: bytes) -> None:
        with suppress(OSError):  # The child has died, which the next poll reports.
            self.requests.write(line)

    def read_lines(self) -> list[bytes]:
        """Return the complete lines that have arrived, without blocking."""
        while chunk := self.responses.read(1 << 16):
            self._buffer += chunk
        if not self._is_ready:  # Python's start-up may print.
            _, marker, remainder = self._buffer.partition(READY)
            if not marker:
                return []
            self._buffer, self._is_ready = remainder, True
        *lines, self._buffer = self._buffer.split(b"\n")
        return list(map(bytes, lines))

    def describe_exit(self) -> str:
        """Return the last line of a dead child's log, or else its exit status."""
        with suppress(OSError, IndexError):
            if self.child.returncode > 0:
                log = (self.directory / "log.txt").read_text(encoding="utf-8", errors="replace")
                return log.strip().splitlines()[-1]
        return f"exit status {self.child.returncode}"

    def close(self) -> None:
        self.requests.close()  # `child` may be only a launcher. This ends the interpreter behind it.
        self.responses.close()
        self.child.kill()
        self.child.wait()
        self._cleanup.close()
        if self.directory.exists():  # Windows locks the files until that interpreter has exited.
            atexit.register(shutil.rmtree, self.directory, ignore_errors=True)
