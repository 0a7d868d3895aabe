"""Errors that a user can fix, and the causes that several packages share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import dataclass_transform, override

_WINDOWS_FILE_IN_USE_CODES = (5, 32)


@dataclass_transform(eq_default=False, kw_only_default=True)
@dataclass(eq=False)
class InputError(Exception):
    """Bad input. The attributes that a subclass annotates become its keyword-only fields."""

    reason: str
    _: KW_ONLY
    option: str | None = None
    """The parameter that can resolve the error. Each front end names its own flag or control for it."""
    sources: tuple[str, ...] = ()
    """The files or inputs that `reason` refers to, outermost first."""

    @override
    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, kw_only=True)

    @override
    def __str__(self) -> str:
        return ": ".join((*self.sources, self.reason))

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return self.__new__, (type(self),), vars(self)


class FileAccessError(InputError):
    """The operating system could not read or write a file."""

    errno: int | None


class InvalidValueError(InputError):
    """A parameter, key or column has a value that is not allowed."""

    name: str


class MissingInputError(InputError):
    """A required image, value or column is absent."""

    name: str


class LimitExceededError(InputError):
    """An input is larger than a documented limit."""

    limit: float


@contextmanager
def add_error_context(source: Path | str) -> Iterator[None]:
    """Prepend `source` to any InputError, keeping its type, and convert OSError to FileAccessError."""
    try:
        yield
    except InputError as error:
        raise replace(error, sources=(str(source), *error.sources)) from None
    except OSError as error:
        reason = "no such file or directory" if isinstance(error, FileNotFoundError) else error.strerror
        raise FileAccessError(reason or str(error), errno=error.errno, sources=(str(source),)) from None


@contextmanager
def report_write_errors(target: Path) -> Iterator[None]:
    """Convert OSError to a FileAccessError that names `target`, not the temporary file behind it."""
    try:
        yield
    except OSError as error:
        reason = f"cannot write here: {error.strerror or error}"
        if getattr(error, "winerror", 0) in _WINDOWS_FILE_IN_USE_CODES:
            reason += "; close any program that has its files open"
        raise FileAccessError(reason, errno=error.errno, sources=(str(target),)) from error
