"""Content digests, which identify the inputs of a cached or finished computation."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from itertools import islice
from pathlib import Path
from types import ModuleType

import numpy as np

from hypercombiner.utils.filesystem import MAX_STUDY_FILES, is_dicomdir, walk_files


def compute_digest(*items: object) -> str:
    """Return the SHA-256 of scalars, bytes, arrays, paths, collections, dataclasses and pydantic models.

    A path contributes its name and contents. So moving a cohort keeps its digest, and an edit that preserves
    the modification time changes it.
    """
    return hashlib.sha256(json.dumps(_to_json(items)).encode()).hexdigest()


@cache
def compute_source_digest(*packages: ModuleType) -> str:
    """Return the digest of the packages' source files, which can change while the version does not."""
    paths = (path for package in packages for path in sorted(Path(package.__path__[0]).rglob("*")))
    return compute_digest([path for path in paths if path.suffix in (".py", ".html", ".csv")])


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's contents."""
    with path.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _to_json(item: object) -> object:
    match item:
        case Enum():
            return item.name
        case None | str() | int() | float():
            return item
        case bytes():
            return hashlib.sha256(item).hexdigest()
        case Path():
            return [item.name, _hash_contents(item)]
        case np.ndarray() | np.generic():
            return [item.dtype.str, item.shape, _to_json(item.tobytes())]
        case Mapping():
            return [_to_json(pair) for pair in item.items()]
        case set() | frozenset():
            return sorted(map(_to_json, item), key=json.dumps)
        case list() | tuple():
            return [_to_json(element) for element in item]
    if is_dataclass(item):
        return [type(item).__name__, {f.name: _to_json(getattr(item, f.name)) for f in fields(item)}]
    if hasattr(item, "model_dump"):  # Importing pydantic for an isinstance check would slow start-up.
        return [type(item).__name__, _to_json(item.model_dump())]
    raise TypeError(f"cannot compute the digest of a {type(item).__name__}")


def _hash_contents(path: Path) -> object:
    """Return a random value for an unreadable path: it matches nothing, and the loader reports the cause."""
    with suppress(OSError):
        if is_dicomdir(path):
            path = path.parent
        if path.is_file():
            return hash_file(path)
        files, depth = list(islice(walk_files(path), MAX_STUDY_FILES + 1)), len(path.parts)
        if len(files) <= MAX_STUDY_FILES:
            return [("/".join(file.parts[depth:]), file.exists() and hash_file(file)) for file in files]
    return secrets.token_hex(16)
