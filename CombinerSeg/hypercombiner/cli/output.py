"""Terminal output: error messages that name flags, and the progress of a cohort."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

from hypercombiner.batch.jobs import CaseFailure, Outcome
from hypercombiner.data.modalities import CLINICAL_VALUES
from hypercombiner.errors import InvalidValueError

_BAR_FORMAT = "{percentage:3.0f}% |{bar:20}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
# The engine parameters whose flag is not simply their name with dashes.
_FLAGS = {
    "output_directory": "--out",
    "cache_directory": "--cache",
    "exports": "--export",
    "images": "--t2w, --dwi and --adc",
}


def make_argument_error(name: str, value: object, reason: str) -> InvalidValueError:
    return InvalidValueError(reason, name=name, sources=(f"{get_flag(name)} {value}",))


def format_error(error: Exception) -> str:
    """Return the message, with the flag that can resolve the error at the end of its first line."""
    option = getattr(error, "option", None)
    return _append_hint(str(error), option and get_flag(option))


def show_progress[T](
    outcomes: Iterable[Outcome[T]], total: int, describe: Callable[[T], str] = lambda _: "done"
) -> Iterator[Outcome[T]]:
    """Yield the outcomes, printing a line for each, and add the flag or column to each failure's message.

    A terminal shows a live progress bar. In a log, each line starts with a static one.
    """
    from tqdm import tqdm

    start = time.monotonic()
    with tqdm(total=total, bar_format=_BAR_FORMAT) if sys.stderr.isatty() else nullcontext() as bar:
        for count, outcome in enumerate(outcomes, start=1):
            if isinstance(outcome, CaseFailure):
                hint = outcome.option and get_flag(outcome.option)
                if outcome.option in CLINICAL_VALUES:
                    hint = f"the manifest column {outcome.option}"
                outcome = replace(outcome, message=_append_hint(outcome.message, hint))
                line, stream = f"{outcome.case.name}: failed: {outcome.message}", sys.stderr
            else:
                line, stream = f"{outcome.case.name}: {describe(outcome.value)}", sys.stdout
            yield outcome
            if bar is None:
                elapsed = time.monotonic() - start
                meter = tqdm.format_meter(count, total, elapsed, ascii=" #", bar_format=_BAR_FORMAT)
                print(meter, line, file=stream, flush=True)
            else:
                bar.update()
                bar.write(line, stream)


def get_flag(option: str) -> str:
    return _FLAGS.get(option, f"--{option.replace('_', '-')}")


def _append_hint(message: str, hint: str | None) -> str:
    if not hint or hint in message:
        return message
    first_line, newline, rest = message.partition("\n")
    return f"{first_line.removesuffix('.')} (see {hint}){newline}{rest}"
