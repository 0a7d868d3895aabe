"""Tofts fits of simulated curves, and all nine maps from the DICOM files."""

from functools import partial

from benchmarks import tofts
from benchmarks.speed.context import make_row
from benchmarks.speed.measure import extrapolate_timing, time_function
from benchmarks.speed.table import COMMAND, PYTHON, Row

SAMPLE_COUNT = 128


def generate_rows(context):
    times, volume, _ = tofts.simulate_curves(duration_s=300, max_delay_s=6)
    for curves in (volume[: len(volume) // 10], volume):
        timing, count = time_function(partial(tofts.fit_with_engine, times, curves)), len(curves)
        peers = {
            "SciPy": extrapolate_timing(
                lambda sample_count: tofts.fit_with_scipy(times, volume[:sample_count]), SAMPLE_COUNT, count
            ),
            "linearised": time_function(partial(tofts.fit_linearised, times, curves)),
        }
        yield Row("Tofts fit", PYTHON, f"{count:,} curves", count, timing, peers)
    for name in ("dce-30", "dce-300"):
        timing = context.time_command("convert", context.get_input(name), once=name != "dce-30")
        yield make_row("Convert, with DCE maps", COMMAND, name, timing)
