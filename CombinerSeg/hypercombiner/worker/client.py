"""The parent's side. No call waits for the child: `Worker.poll` collects whatever it has finished."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from hypercombiner.errors import InputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.worker import messages
from hypercombiner.worker.handlers import apply_rule, load_case
from hypercombiner.worker.messages import Progress
from hypercombiner.worker.process import ChildProcess
from hypercombiner.worker.shared_maps import SharedMaps


class WorkerCrashedError(InputError):
    """The child process has ended, and its case and queued requests are lost."""


@dataclass(frozen=True, eq=False)
class Request[T]:
    """A call of a function in `handlers`, with the callbacks that `Worker.poll` runs when it ends."""

    handler: Callable[..., T]
    arguments: Mapping[str, Any]
    on_success: Callable[[T], object]
    """That of `load_case` runs again if a later rule moves the case from the GPU to the CPU."""
    on_failure: Callable[[InputError], object]
    """It also receives any InputError that `on_success` raises."""
    description: str = "Starting"
    """The progress text until the child reports a step."""


class Worker:
    """Run one request at a time in a child process, which holds at most one case.

    The child starts with the first request. Unless `persistent`, it ends after the last.
    """

    def __init__(self, python: str, *, persistent: bool = True) -> None:
        self.python, self.persistent = python, persistent
        self.process: ChildProcess | None = None
        self.progress: Progress | None = None
        """None unless a request is running."""
        self.skipped_cases: dict[str, str] = {}
        """The cause of each case that the most recent request has skipped, by name."""
        self._queue: dict[object, Request[Any]] = {}
        self._running: Request[Any] | None = None
        self._load_request: Request[Any] | None = None
        self._maps: SharedMaps | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._queue)

    @property
    def is_loading(self) -> bool:
        return self.get_pending(load_case) is not None

    @property
    def summary(self) -> CaseSummary | None:
        """The summary of the loaded case."""
        return self._maps.summary if self._maps else None

    def submit(self, request: Request[Any]) -> None:
        """Queue `request`, in place of any queued request with the same handler. Rules are sent first.

        Raises InputError if the child cannot be started, or the arguments cannot be written.
        """
        if request.handler is load_case:
            self.unload_case()
            case = replace(request.arguments["case"], headers=())  # Only an export needs the DICOM headers.
            self._load_request = request = replace(request, arguments={**request.arguments, "case": case})
        self._queue[request.handler] = request
        if not self._running:
            self._send_request(self._pop_request())

    def get_pending(self, handler: Callable[..., object]) -> Request[Any] | None:
        """Return the newest queued or running request of `handler`."""
        running = self._running if self._running and self._running.handler is handler else None
        return self._queue.get(handler, running)

    def poll(self) -> bool:
        """Run the callbacks of finished requests, and send the next. Return whether anything arrived."""
        if not (process := self.process):
            return False
        is_alive, lines = process.is_alive, process.read_lines()  # In this order, no last line is missed.
        for line in lines:
            if self.process is process:  # A callback may have stopped it.
                self._handle_line(line)
        if self.process is process and not is_alive:
            self._report_crash(process.describe_exit())
        while self._queue and not self._running:
            try:
                self._send_request(request := self._pop_request())
            except InputError as error:
                request.on_failure(error)
        return bool(lines) or not is_alive

    def unload_case(self) -> None:
        """Drop the case and all requests. An idle child keeps running, so the next case loads sooner."""
        if self._running:
            self.stop()
        self._maps = self._load_request = None
        self._queue.clear()

    def stop(self) -> None:
        """End the child and drop all requests, without running their callbacks."""
        self._running = self.progress = None
        self.unload_case()
        if self.process:
            self.process.close()
            self.process = None

    def _pop_request(self) -> Request[Any]:
        return self._queue.pop(apply_rule if apply_rule in self._queue else next(iter(self._queue)))

    def _send_request(self, request: Request[Any]) -> None:
        if self.process and not (self._maps or self.process.is_alive):
            self.process.close()
            self.process = None
        self.process = self.process or ChildProcess(self.python)
        # A child with no case may still be starting, so a large request would block on its pipe.
        directory = None if self._maps else self.process.directory
        call = request.handler, dict(request.arguments)
        try:
            self.process.write_line(messages.encode_message(call, directory))
        except InputError:
            self.stop()
            raise
        self._running, self.progress, self.skipped_cases = request, Progress(request.description, 0), {}

    def _handle_line(self, line: bytes) -> None:
        request, value = self._running, cast(Any, None)
        try:
            match messages.decode_message(line):
                case Progress() as progress if request:
                    self.progress = progress
                    return
                case messages.CaseSkipped(name, cause):
                    self.skipped_cases[name] = cause
                    return
                case messages.CaseLoaded(summary_json, maps_path) if self._load_request:
                    self._maps = SharedMaps(maps_path, CaseSummary.from_json(summary_json))
                    request, value = self._load_request, self.summary
                case messages.RuleApplied(input_names) if request and self._maps:
                    value = self._maps.read_result(request.arguments["rule"], input_names)
                case messages.Response(value) | (InputError() as value) if request:
                    pass
                case message:
                    raise TypeError(message)
        except Exception as error:
            self._report_crash(f"invalid response: {type(error).__name__}")
        else:
            self._finish_request(request, value)

    def _finish_request(self, request: Request[Any], value: object) -> None:
        if request is self._running:
            self._running = self.progress = None
        if request is self._load_request and not self._maps:
            self.unload_case()
        if not (self.persistent or self.is_busy):
            self.stop()
        try:
            if isinstance(value, InputError):
                raise value
            request.on_success(value)
        except InputError as error:
            request.on_failure(error)

    def _report_crash(self, cause: str) -> None:
        request = self._running or self._load_request
        self.stop()
        if request:
            request.on_failure(WorkerCrashedError(f"The background process crashed ({cause})."))
