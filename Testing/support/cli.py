"""Run the `hypercombiner` command in this process, with the tiny models, and read its output files."""

import csv
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from hypercombiner import cli
from hypercombiner.errors import InputError
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS, TINY_SIGNIFICANCE

_SEGMENTATION_MODELS = {"--model": TINY_MODELS, "--significance": TINY_SIGNIFICANCE}
_DEFAULT_MODELS = {
    ("demo",): _SEGMENTATION_MODELS,
    ("segment",): _SEGMENTATION_MODELS,
    ("batch",): _SEGMENTATION_MODELS,
    ("evaluate",): {"--model": TINY_MODELS},
    ("discover",): {"--model": TINY_MODELS},
    # This command has no flag for the zone network, so give it --zones.
    ("radiomics", "predict"): {"--model": TINY_RADIOMICS, "--significance": TINY_SIGNIFICANCE},
}


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str
    error: InputError | None
    """The error that `main` printed, if any."""


def add_tiny_models(*arguments):
    """Return the arguments as strings, with the tiny models inserted so that a later flag overrides them."""
    strings = list(map(str, arguments))
    for command, models in _DEFAULT_MODELS.items():
        if tuple(strings[: len(command)]) == command:
            return [*command, *(f"{flag}={path}" for flag, path in models.items()), *strings[len(command) :]]
    return strings


def run_cli(*arguments, bundled_weights=False):
    """Run `hypercombiner ARGUMENTS`. It redirects sys.stdout, so threads must call `main` instead."""
    strings = list(map(str, arguments)) if bundled_weights else add_tiny_models(*arguments)
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        mock.patch.object(cli, "format_error", wraps=cli.format_error) as format_error,
    ):
        status = cli.main(strings)
    error = format_error.call_args.args[0] if format_error.called else None
    return CommandResult(status, stdout.getvalue(), stderr.getvalue(), error)


def run_successfully(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert result.status == 0, result.stderr
    return result


def run_rejected(*arguments, **options):
    """Assert exit status 2 with one error message, and return the InputError."""
    result = run_cli(*arguments, **options)
    assert result.status == 2, result
    assert result.stderr == f"hypercombiner: error: {cli.format_error(result.error)}\n"
    return result.error


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_bytes())


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_error(error, error_type, **fields):
    """Assert that `error` is an `error_type` whose attributes include `fields`."""
    assert isinstance(error, error_type), repr(error)
    assert {name: getattr(error, name) for name in fields} == fields, repr(error)
