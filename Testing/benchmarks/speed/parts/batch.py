"""Cohorts of real studies, compared with TAPS on each, and the overhead of a long manifest."""

from functools import partial
from itertools import islice
from subprocess import PIPE

import psutil

from benchmarks.speed.context import HYPERCOMBINER
from benchmarks.speed.inputs import STUDIES
from benchmarks.speed.measure import MemoryMonitor, Timing, read_clock, run_command, time_function
from benchmarks.speed.table import COMMAND, Row
from support.clusters import start_local_cluster


def build_command(context, case_count):
    return *HYPERCOMBINER, "batch", context.get_manifest(case_count), "--out", context.make_output_directory()


def extrapolate_batch(context, case_count):
    """Time the first case, which includes start-up, and extrapolate from one further round of the studies."""
    command, start = build_command(context, case_count), read_clock()
    with MemoryMonitor(own=False) as memory, psutil.Popen(command, stdout=PIPE) as process:
        first, *_, last = end_times = [read_clock() - start for _ in islice(process.stdout, 1 + len(STUDIES))]
        process.kill()
    assert len(end_times) == 1 + len(STUDIES), "the run ended early"
    seconds = first + (last - first) / len(STUDIES) * (case_count - 1)
    return Timing(seconds, None, memory.peak, extrapolated=True)


def write_missing_file_manifest(context, case_count):
    """Write a manifest whose cases all fail immediately."""
    lines = [f"case-{index},{index}.nii.gz\n" for index in range(case_count)]
    path = context.make_output_directory() / "cohort.csv"
    path.write_text("case,t2w\n" + "".join(lines), encoding="utf-8")
    return path


def generate_rows(context):
    def make_batch_row(feature, count, timing):
        return Row(
            feature, COMMAND, f"{count:,} cases", count, timing, {"TAPS": context.extrapolate_taps(count)}
        )

    run_batch = partial(run_command, *build_command(context, 10))
    yield make_batch_row("Batch", 10, time_function(run_batch, once=True, own_memory=False))
    yield make_batch_row("Batch", 1000, extrapolate_batch(context, 1000))
    yield Row(
        "Batch, all finished before", COMMAND, "10 cases", 10, time_function(run_batch, own_memory=False)
    )
    for count in (100, 1000):
        timing = context.time_command(
            "batch", write_missing_file_manifest(context, count), status=1, once=True
        )
        yield Row("Batch, every file absent", COMMAND, f"{count:,} cases", count, timing)
    with start_local_cluster(2, context.make_output_directory()) as cluster:
        arguments = context.get_manifest(5), "--scheduler", cluster.scheduler_address
        timing = context.time_command("batch", *arguments, once=True)
    yield make_batch_row("Batch, two Dask workers", 5, timing)
