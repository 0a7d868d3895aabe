"""Help, error messages and logging, which all commands share."""

import logging
import os
import subprocess
import sys

import pytest

from hypercombiner.cli import main, run_command
from hypercombiner.cli.output import format_error
from hypercombiner.cli.parser import create_parser
from hypercombiner.errors import InputError
from hypercombiner.evaluation.metrics import METRICS

COMMANDS = ["demo", "segment", "batch", "convert", "evaluate", "discover", "rules", "radiomics"]


@pytest.mark.parametrize("command", [*COMMANDS, "radiomics features", "radiomics predict"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, check=lambda exit: exit.code == 0):
        main([*command.split(), "--help"])
    assert f"hypercombiner {command}" in capsys.readouterr().out


def test_building_the_parser_imports_no_large_library():
    libraries = {"torch", "numpy", "SimpleITK", "pydantic", "pydicom"}
    script = f"import sys, hypercombiner.cli as c; c.create_parser(); print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("metric", METRICS)
def test_the_parser_accepts_every_metric(metric):
    assert (
        create_parser().parse_args(["discover", "cohort", "--out=out", "--metric", metric]).metric == metric
    )


@pytest.mark.parametrize(
    ("reason", "option", "expected"),
    [
        ("bad", None, "file: bad"),
        ("bad.", "trust_kinds", "file: bad (see --trust-kinds)"),
        ("bad:\n  detail", "output_directory", "file: bad: (see --out)\n  detail"),
        ("bad --seed", "seed", "file: bad --seed"),
    ],
)
def test_an_error_message_names_the_flag_of_its_option_once(reason, option, expected):
    assert format_error(InputError(reason, option=option, sources=("file",))) == expected


@pytest.mark.parametrize(("debug", "expected"), [("", "info\n"), ("1", "debug\ninfo\n")])
def test_only_our_own_log_messages_are_printed_and_only_during_the_command(
    debug, expected, capsys, monkeypatch
):
    def log_messages():
        logger.debug("debug")
        logger.info("info")
        logging.getLogger("pydicom").warning("a patient's name")
        return 0

    logger = logging.getLogger("hypercombiner.test")
    monkeypatch.setenv("HYPERCOMBINER_DEBUG", debug)
    assert run_command("program", log_messages) == 0
    logger.info("after the command")
    assert capsys.readouterr().err == expected


@pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe differently")
def test_a_closed_pipe_prints_no_error():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "hypercombiner", "rules", "119"]
    process = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")
