"""From the input files to the report, compared with TAPS, which segments only the gland."""

from functools import partial

from benchmarks.speed.context import make_row
from benchmarks.speed.measure import time_function
from benchmarks.speed.table import COMMAND, PYTHON
from hypercombiner.inference.runner import Runner
from hypercombiner.reporting.results import write_results

INPUT_NAMES = ("study", "t2w-1024", "t2w-isotropic", "gland-150ml")


def segment_case(context, runner, name):
    runner.read(case := context.load_case(name))
    write_results(case, runner.scored(runner.under("pirads")), context.make_output_directory())


def generate_rows(context):
    for name in (*INPUT_NAMES, "dce-300"):
        timing = context.time_command("segment", *context.get_segment_arguments(name), once=name != "study")
        yield make_row("Segment", COMMAND, name, timing, {"TAPS": context.time_taps()})
    runner = Runner(device="cpu")
    for name in INPUT_NAMES:
        timing = time_function(partial(segment_case, context, runner, name))
        yield make_row("Segment", PYTHON, name, timing, {"TAPS": context.time_taps(exclude_imports=True)})
