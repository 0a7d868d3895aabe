"""The `hypercombiner` command. It imports the engine only after parsing, so that `--help` is fast."""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hypercombiner.cli.output import format_error
from hypercombiner.cli.parser import create_parser
from hypercombiner.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = create_parser()
    args = parser.parse_args(arguments)
    if arguments is None:  # This is the process's entry point, not a call from another program.
        # Imported objects live until exit, and scanning them for cycles takes most of a second.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    return run_command(parser.prog, lambda: _import_command(args.command)(args))


def run_command(program: str, run: Callable[[], int]) -> int:
    """Call `run` with logging configured, and return the exit status. Bad input gives one message and 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _log_to_stderr():
            status = run()
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As in `hypercombiner rules | head`. Python would flush again at exit, and fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError:
        status, message = 2, "error: there is not enough memory for this input"
    except (InputError, OSError) as error:
        status, message = 2, f"error: {format_error(error)}"
    except KeyboardInterrupt:
        status, message = 130, "interrupted"
    print(f"{program}: {message}", file=sys.stderr)
    return status


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Configure only our own loggers, not the root: pydicom's messages quote patient identifiers."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("hypercombiner", "hypercombiner_training")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.DEBUG if os.environ.get("HYPERCOMBINER_DEBUG") else logging.INFO)
            logger.addHandler(handler := logging.StreamHandler())
            stack.callback(logger.removeHandler, handler)
        yield


def _import_command(name: str) -> Callable[[argparse.Namespace], int]:
    match name:
        case "demo":
            from hypercombiner.cli.commands.segment import run_demo as run
        case "segment" | "predict":
            from hypercombiner.cli.commands.segment import run_segment as run
        case "batch":
            from hypercombiner.cli.commands.batch import run_batch as run
        case "convert":
            from hypercombiner.cli.commands.convert import run_convert as run
        case "evaluate" | "discover":
            from hypercombiner.cli.commands.evaluate import run_evaluate as run
        case "rules":
            from hypercombiner.cli.commands.rules import run_rules as run
        case "features":
            from hypercombiner.cli.commands.features import run_features as run
    return run
