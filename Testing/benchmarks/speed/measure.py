"""Timing and memory measurement, which the engine and its peers share."""

import os
import statistics
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import override

import psutil

CPU_TIME_VARIABLE = "HYPERCOMBINER_BENCHMARK_CPU_TIME"
MAX_REPEATS, REPEAT_SECONDS = 5, 1.5
SAMPLE_SECONDS, SAMPLES_PER_PROCESS_SCAN = 0.02, 20


@dataclass(frozen=True)
class Timing:
    """The seconds of the first call, the median seconds of later calls, and the peak memory in GB."""

    cold: float | None
    warm: float | None
    peak: float | None = None
    extrapolated: bool = False

    @property
    def seconds(self):
        return self.cold if self.warm is None else self.warm


def read_clock():
    """Return the wall time, or with --cpu-time the processor time of this process and its descendants."""
    if not os.environ.get(CPU_TIME_VARIABLE):
        return time.perf_counter()
    seconds = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds


class MemoryMonitor(threading.Thread):
    """Sample the total resident memory of this process's descendants, and of itself if `own`."""

    def __init__(self, *, own=True):
        super().__init__()
        self.own, self.peak, self.finished = own, 0.0, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.finished.set()
        self.join()

    @override
    def run(self):
        process, processes, samples = psutil.Process(), [], 0
        while not self.finished.wait(SAMPLE_SECONDS) or not samples:
            # A scan of the process table costs far more than a sample.
            if samples % SAMPLES_PER_PROCESS_SCAN == 0 or not processes:
                processes = [process] * self.own + process.children(recursive=True)
            self.peak, samples = max(self.peak, sum(map(_get_resident_bytes, processes)) / 1e9), samples + 1


def _get_resident_bytes(process):
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def measure_seconds(function):
    start = read_clock()
    function()
    return read_clock() - start


def time_function(function, *, once=False, own_memory=True):
    """Call `function`. Unless `once`, repeat it up to `MAX_REPEATS` times, until `REPEAT_SECONDS` pass."""
    with MemoryMonitor(own=own_memory) as memory:
        cold, warm_times = measure_seconds(function), []
        while not once and len(warm_times) < MAX_REPEATS and sum(warm_times) < REPEAT_SECONDS:
            warm_times.append(measure_seconds(function))
    return Timing(cold, statistics.median(warm_times) if warm_times else None, memory.peak)


def extrapolate_timing(function, sample_count, count):
    """Extrapolate to `count` items from 1 and `sample_count` items, so that a fixed cost counts once."""
    fixed = min(measure_seconds(lambda: function(1)) for _ in range(2))
    per_item = (measure_seconds(lambda: function(sample_count)) - fixed) / (sample_count - 1)
    return Timing(None, fixed + per_item * (count - 1), extrapolated=True)


def run_command(*command, status=0):
    """Run a command, and raise RuntimeError unless it exits with `status`, so that no failure is timed."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if process.returncode != status:
        raise RuntimeError(
            f"status {process.returncode}: {(process.stderr or process.stdout).strip()[-500:]}"
        )
