"""`segment` and `batch` through the headless script, with the test host's start-up in place of Slicer's."""

import host
from benchmarks.speed.context import make_row
from benchmarks.speed.measure import time_function
from benchmarks.speed.table import HEADLESS, Row

SCRIPT = host.calls.ROOT / "Resources/headless.py"


def time_script(context, *arguments, once):
    def run_once():
        host.run_script(SCRIPT, [*arguments, "--out", context.make_output_directory()]).check_returncode()

    return time_function(run_once, once=once, own_memory=False)


def generate_rows(context):
    for name in ("study", "t2w-1024"):
        timing = time_script(context, "segment", *context.get_segment_arguments(name), once=name != "study")
        yield make_row("Segment", HEADLESS, name, timing, {"TAPS": context.time_taps()})
    timing = time_script(context, "batch", context.get_manifest(5), once=True)
    yield Row("Batch", HEADLESS, "5 cases", 5, timing, {"TAPS": context.extrapolate_taps(5)})
