"""The messages between the client and its child, and their encoding as one line each.

Messages are pickled. They pass only through the child's own pipes and its private directory.
"""

import base64
import pickle
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from hypercombiner.errors import add_error_context, report_write_errors


@dataclass(frozen=True)
class Progress:
    step: str
    fraction: float


@dataclass(frozen=True)
class CaseSkipped:
    """One case of a cohort failed, and the run continues."""

    name: str
    cause: str


@dataclass(frozen=True)
class CaseLoaded:
    summary_json: dict[str, Any]
    maps_path: Path


@dataclass(frozen=True)
class RuleApplied:
    """The shared maps hold a new result, with one evidence map for each of `input_names`."""

    input_names: tuple[str, ...]


@dataclass(frozen=True)
class Response:
    value: Any


def encode_message(message: object, directory: Path | None = None) -> bytes:
    """Return a checksummed line that holds `message`, or the path of its file in `directory`."""
    if directory:
        path = directory / f"{uuid4().hex}.message"
        with report_write_errors(directory.parent):
            try:
                with path.open("wb") as file:
                    pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)
            except OSError:
                path.unlink(missing_ok=True)
                raise
        message = path
    return base64.b64encode(zlib.compress(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), 1)) + b"\n"


def decode_message(line: bytes) -> Any:
    """Return the message of a line. Its file, if any, is deleted, so that no image stays on disk."""
    message = pickle.loads(zlib.decompress(base64.b64decode(line)))
    if isinstance(path := message, Path):
        with add_error_context(path), path.open("rb") as file:
            message = pickle.load(file)
        path.unlink()
    return message
