"""Assert on the type and the fields of an InputError."""

from contextlib import contextmanager

import pytest


@contextmanager
def expect_error(error_type, *mentioned_values, **fields):
    """Expect `error_type` with `fields`, and a message that includes each value, such as a path, in order."""
    with pytest.raises(error_type) as exception_info:
        yield exception_info
    error = exception_info.value
    assert {name: getattr(error, name) for name in fields} == fields, error
    remainder = str(error)
    for value in map(str, mentioned_values):
        assert value in remainder, error
        remainder = remainder.partition(value)[2]
