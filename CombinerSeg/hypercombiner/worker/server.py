"""The child's side. Each request gets one final message, or the process exits and the client reports it."""

from __future__ import annotations

import binascii
import zlib
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from uuid import uuid4

from hypercombiner.errors import InputError, MissingInputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.result import Result
from hypercombiner.worker import READY
from hypercombiner.worker.messages import CaseLoaded, Response, RuleApplied, decode_message, encode_message
from hypercombiner.worker.shared_maps import SharedMaps

if TYPE_CHECKING:
    from hypercombiner.inference.runner import Runner


class Server:
    maps: SharedMaps

    def __init__(self, directory: Path, responses: BinaryIO) -> None:
        self.directory, self.responses = directory, responses
        self.runner: Runner | None = None
        """None unless the most recent case was loaded successfully."""
        self.thread_count = 0
        """torch's default, once torch is imported."""
        responses.write(READY)

    def handle_request(self, line: bytes) -> None:
        try:
            try:
                handler, arguments = decode_message(line)
            except (binascii.Error, zlib.error):
                raise InputError("The background process received a corrupt request.") from None
            match handler(self, **arguments):
                case CaseSummary() as summary:
                    self.publish_case(summary)
                case Result() as result:
                    self.maps.write_result(result)
                    self.send_message(RuleApplied(tuple(result.evidence)))
                case value:  # A task without a case can return whole volumes, which a file passes faster.
                    self.send_message(Response(value), None if self.runner else self.directory)
        except InputError as error:
            self.send_message(_to_shared_error_type(error))

    def send_message(self, message: object, directory: Path | None = None) -> None:
        self.responses.write(encode_message(message, directory))
        self.responses.flush()

    def require_runner(self) -> Runner:
        if not self.runner:
            raise MissingInputError("The background process has no case loaded.", name="case")
        return self.runner

    def publish_case(self, summary: CaseSummary) -> None:
        """Allocate the shared maps and send `summary`. If the disk is full, the case is unloaded."""
        runner, self.runner = self.runner, None
        path = self.directory / f"{uuid4().hex}.maps"
        self.maps, self.runner = SharedMaps(path, summary, create=True), runner
        self.send_message(CaseLoaded(summary.to_json(), path))


def _to_shared_error_type(error: InputError) -> InputError:
    """Convert `error` to its nearest class in `errors`, since unpickling another could import torch."""
    shared_type = next(base for base in type(error).__mro__ if base.__module__ == InputError.__module__)
    assert issubclass(shared_type, InputError)
    return shared_type(**{field.name: getattr(error, field.name) for field in fields(shared_type)})
