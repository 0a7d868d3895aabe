"""The base class of validated settings that are read from files, such as model cards and recipes."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Millimetres = Annotated[float, Field(ge=0.3, le=10)]


class Settings(BaseModel):
    """Immutable values read from a file. An unknown key is an error."""

    # With `str_max_length` set, pydantic also rejects lone surrogates, which no report could encode.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, str_max_length=100_000
    )


def format_validation_error(error: ValidationError) -> str:
    """Return all of the invalid keys and their messages on one line."""
    return "; ".join(
        f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ") for item in error.errors()
    )
