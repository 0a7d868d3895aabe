"""Commands that must respond immediately, and the demo."""

from benchmarks.speed.context import HYPERCOMBINER, TRAIN
from benchmarks.speed.measure import run_command, time_function
from benchmarks.speed.table import COMMAND, Row

COMMANDS = {
    "--help": (*HYPERCOMBINER, "--help"),
    "rules": (*HYPERCOMBINER, "rules"),
    "rules 119": (*HYPERCOMBINER, "rules", "119"),
    "hypercombiner-train --help": (*TRAIN, "--help"),
}


def generate_rows(context):
    for name, command in COMMANDS.items():
        yield Row(
            f"`{name}`",
            COMMAND,
            "",
            1,
            time_function(lambda command=command: run_command(*command), own_memory=False),
        )
    yield Row("`demo`", COMMAND, "phantom", 1, context.time_command("demo"))
