"""Segment MRI with a registered PET, and with a PET/CT that needs registration."""

from benchmarks.speed.context import make_row
from benchmarks.speed.table import COMMAND


def generate_rows(context):
    for name in ("pet-pelvis", "pet-body"):
        directory = context.get_input(name)
        arguments = "segment", context.get_input("study"), "--pet", directory / "pet"
        for kind, options in {"PET": ["--pet-registered"], "PET/CT": ["--ct", directory / "ct"]}.items():
            yield make_row(
                f"Segment with {kind}", COMMAND, name, context.time_command(*arguments, *options, once=True)
            )
