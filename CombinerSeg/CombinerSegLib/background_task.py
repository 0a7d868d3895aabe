"""Worker requests that are polled from Qt's event loop, so that the window stays responsive."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import slicer

from CombinerSegLib.signals import Signal, create_timer
from hypercombiner.errors import InputError
from hypercombiner.worker.client import Request, Worker, WorkerCrashedError


@dataclass(frozen=True)
class Status:
    text: str = ""
    progress: float | None = None
    """The completed fraction of the running request, from 0 to 1."""
    error: InputError | None = None

    @classmethod
    def from_error(cls, error: InputError) -> Self:
        return cls(str(error), error=error)

    @property
    def is_error(self) -> bool:
        return self.error is not None


class BackgroundTask:
    """A worker process, its poll timer and its status.

    The process exits when idle unless `persistent`. `crash_advice` is appended to a crash message.
    """

    def __init__(
        self, *, persistent: bool = False, poll_interval_ms: int = 20, crash_advice: str = "Try again."
    ) -> None:
        self.worker = Worker(shutil.which("PythonSlicer") or "PythonSlicer", persistent=persistent)
        self.status_changed = Signal()
        self.polled = Signal()
        """Emitted after any message from the worker has been handled."""
        self._status, self._crash_advice = Status(), crash_advice
        self._timer = create_timer(poll_interval_ms, self._on_timeout, repeats=True)

    @property
    def is_running(self) -> bool:
        return self.worker.is_busy

    @property
    def status(self) -> Status:
        return self._status

    @status.setter
    def status(self, status: Status) -> None:
        if status != self._status:
            self._status = status
            self.status_changed.emit()

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Store an InputError in `status` instead of raising it."""
        try:
            yield
        except InputError as error:
            self.status = Status.from_error(error)

    def submit[T](
        self, handler: Callable[..., T], on_success: Callable[[T], object], description: str = "", **args: Any
    ) -> None:
        """Queue `handler(**args)`. Only a request with a `description` shows its progress in `status`."""

        def handle_success(value: T) -> None:
            if description:
                self.status = Status()
            with self.capture_errors():
                on_success(value)

        def handle_failure(error: InputError) -> None:
            if isinstance(error, WorkerCrashedError):
                self.status = Status(f"{error} {self._crash_advice}", error=error)
            elif not self.worker.get_pending(handler):  # Otherwise a newer request may still succeed.
                self.status = Status.from_error(error)

        self.worker.submit(Request(handler, args, handle_success, handle_failure, description))
        if not self._timer.active:
            self._timer.start()
        self._show_progress()

    def cancel(self, text: str = "") -> None:
        """End the worker process, and set the status to `text`."""
        self._timer.stop()
        self.worker.stop()
        self.status = Status(text)

    def poll(self) -> bool:
        """Handle the worker's messages, and return whether there were any."""
        if has_messages := self.worker.poll():
            self._show_progress()
            self.polled.emit()
        if not self.is_running:
            self._timer.stop()
        return has_messages

    def _on_timeout(self) -> None:
        if not slicer.mrmlScene.IsBatchProcessing():
            self.poll()

    def _show_progress(self) -> None:
        if (progress := self.worker.progress) and progress.step:
            self.status = Status(progress.step, progress.fraction)
