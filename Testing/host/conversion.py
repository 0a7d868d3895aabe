"""Check the values that are passed to Qt. PythonQt accepts more, but corrupts them: None becomes "None"."""

import enum
import inspect
import types
import typing
from collections.abc import Sequence
from functools import cache

import numpy as np
import PySide6  # noqa: F401 - provides shibokensupport
from shibokensupport.signature import get_signature

PRIMITIVE_TYPES = {str: (str,), bool: (bool,), int: (int,), float: (int, float)}


class Enum(int):
    """An integer that remembers its enum, to choose between overloads."""

    def __new__(cls, member):
        self = super().__new__(cls, member.value)
        self.member = member
        return self


def convert_argument(value, annotation):
    """Convert `value` for a parameter with this annotation, or raise TypeError."""
    if isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"numpy's {type(value).__name__} is not safe to pass to Qt")
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = typing.get_args(annotation)
        if value is None and type(None) in options and not PRIMITIVE_TYPES.keys() & set(options):
            return None
        if isinstance(value, Enum) and type(value.member) in options:
            return value.member
        for option in options:
            # PySide adds conversions that PythonQt lacks, as from str to QUrl.
            if option is options[0] or option not in (str, bytes, int, type(None)):
                try:
                    return convert_argument(value, option)
                except TypeError:
                    continue
    elif annotation in PRIMITIVE_TYPES:
        if isinstance(value, PRIMITIVE_TYPES[annotation]):
            return annotation(value)
    elif typing.get_origin(annotation) in (Sequence, list):
        if isinstance(value, list | tuple):
            return [convert_argument(item, typing.get_args(annotation)[0]) for item in value]
    elif annotation in (typing.Any, object, inspect.Parameter.empty) or not isinstance(annotation, type):
        return (
            [convert_argument(item, object) for item in value]
            if isinstance(value, list | tuple)
            else _strip_enum(value)
        )
    elif issubclass(annotation, enum.Enum):
        if isinstance(value, int) and isinstance(getattr(value, "member", annotation(value)), annotation):
            return annotation(value)
    elif isinstance(value, annotation):
        return value
    raise TypeError(f"{value!r} is not a {getattr(annotation, '__name__', annotation)}")


def call_overload(function, arguments, name, declared=None):
    """Call the first overload that takes these arguments. `declared` is the unbound form of `function`."""
    reasons = []
    for parameters in _get_overloads(declared or function):
        if (
            sum(parameter.default is parameter.empty for parameter in parameters)
            <= len(arguments)
            <= len(parameters)
        ):
            try:
                converted = [
                    convert_argument(argument, parameter.annotation)
                    for argument, parameter in zip(arguments, parameters, strict=False)
                ]
            except (TypeError, ValueError) as error:
                reasons.append(str(error))
            else:
                return function(*converted)
    raise ValueError(f"{name}: {'; '.join(reasons) or f'no overload takes {len(arguments)} arguments'}")


def _strip_enum(value):
    return int(value) if isinstance(value, Enum) else value


@cache
def _get_overloads(function):
    if isinstance(function, type) and inspect.isfunction(function.__init__):
        function = function.__init__
    signatures = inspect.signature(function) if inspect.isfunction(function) else get_signature(function)
    return [
        [
            parameter
            for parameter in signature.parameters.values()
            if parameter.name != "self" and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        for signature in (signatures if isinstance(signatures, list) else [signatures])
    ]
