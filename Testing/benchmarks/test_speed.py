"""Test the benchmark's infrastructure. No assertion depends on how long anything takes."""

import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.speed import measure, runner
from benchmarks.speed.measure import Timing
from benchmarks.speed.parts import PARTS
from benchmarks.speed.table import Row, format_table, replace_table

SMALL = Row("Sort", "Python", "few", 2, Timing(0.3, 0.05, 0.5), {"Peer": Timing(0.075, None)})
LARGE = Row("Sort", "Python", "many", 20, Timing(0.6, None), {"Peer": Timing(None, 1500, extrapolated=True)})


def test_a_features_rows_are_grouped_with_their_growth_and_ratios():
    other = Row("Sum", "command", "few", 1, Timing(12.3, 9.96))
    assert format_table([SMALL, other, LARGE]).splitlines()[2:] == [
        "| Sort | Python | few | 0.30 s | 50 ms | 0.50 |  | Peer: 75 ms, **1.5x** |",
        "|  |  | many | 0.60 s |  |  | 12x for 10x | Peer: ≈1,500 s, 2,500x |",
        "| Sum | command | few | 12 s | 10 s |  |  | None |",
    ]


def test_every_part_is_listed_and_the_page_has_table_markers():
    directory = Path(__file__).parent
    assert {path.stem for path in directory.glob("speed/parts/[!_]*.py")} == {*PARTS}
    page = (directory / "speed/RESULTS.md").read_text(encoding="utf-8")
    assert replace_table(replace_table(page, "\\1 old\n"), "new\n") == replace_table(page, "new\n") != page


def test_extrapolation_counts_a_fixed_cost_once(monkeypatch):
    durations = []
    monkeypatch.setattr(measure, "read_clock", lambda: sum(durations))
    assert measure.extrapolate_timing(lambda count: durations.append(7 + 2 * count), 10, 1000).seconds == 2007


def test_a_childs_memory_counts_and_a_failed_command_has_no_time():
    with measure.MemoryMonitor(own=False) as memory:
        code = "import sys; held = b'x' * 200_000_000; sys.stdin.read()"
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE):
            deadline = time.monotonic() + 60
            while memory.peak < 0.2 and time.monotonic() < deadline:
                time.sleep(0.02)
    assert memory.peak >= 0.2
    with pytest.raises(RuntimeError, match="status 1: broken"):
        measure.run_command(sys.executable, "-c", "raise SystemExit('broken')")


def test_finished_rows_are_stored_and_missing_or_stale_parts_are_reported(tmp_path, monkeypatch):
    def generate_then_fail(_):
        yield LARGE
        raise ValueError("no peer")

    for name, rows in {"good": lambda _: [SMALL], "bad": generate_then_fail}.items():
        monkeypatch.setitem(
            sys.modules, f"benchmarks.speed.parts.{name}", SimpleNamespace(generate_rows=rows)
        )
    monkeypatch.setattr(runner, "run_in_subprocess", lambda _, function, *arguments: function(*arguments))
    monkeypatch.setattr(runner.os, "environ", {})
    parts, first = ("bad", "good", "later"), runner.BenchmarkRunner(tmp_path, tmp_path)
    first.run_part("bad")
    first.run_part("good")

    second = runner.BenchmarkRunner(tmp_path, tmp_path)
    assert list(map(second.is_done, parts)) == [False, True, False]
    assert second.format_results(parts).endswith(
        "Not measured: later. Failed, so rows are missing: bad.\n\n" + format_table([LARGE, SMALL])
    )
    second.digest = "of changed code"
    assert not second.is_done("good")
    assert "Measured on earlier code: bad, good." in second.format_results(parts)
