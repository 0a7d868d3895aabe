"""Run each part in its own process, and store its rows."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.speed.context import BenchmarkContext, run_in_subprocess
from benchmarks.speed.measure import CPU_TIME_VARIABLE
from benchmarks.speed.parts import SLICER_PARTS
from benchmarks.speed.table import Row, format_table
from hypercombiner.utils.filesystem import write_atomically

ROOT = Path(__file__).parents[3]
SOURCE_DIRECTORIES = [ROOT / name for name in ("CombinerSeg", "RuleExplorer", "training")]
SLICER_PYTHON = ROOT / ".venv-slicer" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def compute_source_digest():
    """Return a digest of the product's code and weights."""
    patterns = ("*.py", "*.safetensors")
    paths = [path for root in SOURCE_DIRECTORIES for pattern in patterns for path in root.rglob(pattern)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()


class BenchmarkRunner:
    def __init__(self, cohort, work_directory, *, cpu_time=False):
        self.cohort, self.work_directory, self.cpu_time = cohort.resolve(), work_directory.resolve(), cpu_time
        self.results_directory = self.work_directory / ("cpu-time" if cpu_time else "wall-time")
        self.digest = compute_source_digest()

    def load_result(self, part):
        path = self.results_directory / f"{part}.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None

    def is_done(self, part):
        return (
            bool(result := self.load_result(part))
            and not result["failure"]
            and result["digest"] == self.digest
        )

    def run_part(self, part):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [*SOURCE_DIRECTORIES, ROOT / "Testing"]))
        os.environ["NUMBA_CACHE_DIR"] = str(self.work_directory / "kernels")
        os.environ[CPU_TIME_VARIABLE] = "1" if self.cpu_time else ""
        self.results_directory.mkdir(parents=True, exist_ok=True)
        start, taps_file = time.perf_counter(), self.results_directory / f"taps-{self.digest[:12]}.json"
        python = SLICER_PYTHON if part in SLICER_PARTS else sys.executable
        with tempfile.TemporaryDirectory(dir=self.work_directory, ignore_cleanup_errors=True) as scratch:
            context = BenchmarkContext(self.cohort, self.work_directory, taps_file, Path(scratch))
            try:
                rows, failure = run_in_subprocess(python, _time_part, part, context)
            except (subprocess.CalledProcessError, FileNotFoundError) as error:
                print(error, file=sys.stderr)
                rows, failure = [], repr(error)
        with write_atomically(self.results_directory / f"{part}.json") as path:
            result = {"rows": rows, "failure": failure, "digest": self.digest}
            path.write_text(json.dumps(result, indent=1), encoding="utf-8")
        outcome = "FAILED" if failure else "done"
        print(f"{part}: {outcome} after {time.perf_counter() - start:.0f} s", file=sys.stderr)

    def format_results(self, parts):
        """Return the table, after a description of the machine and of any missing or stale parts."""
        results = {part: result for part in parts if (result := self.load_result(part))}
        warnings = {
            "Not measured": [part for part in parts if part not in results],
            "Failed, so rows are missing": [part for part in results if results[part]["failure"]],
            "Measured on earlier code": [part for part in results if results[part]["digest"] != self.digest],
        }
        sentences = [f"{title}: {', '.join(names)}." for title, names in warnings.items() if names]
        rows = [Row.from_json(row) for result in results.values() for row in result["rows"]]
        return " ".join([self._describe_machine(), *sentences]) + "\n\n" + format_table(rows)

    def _describe_machine(self):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
        return (
            f"{'Processor' if self.cpu_time else 'Wall'} time on {cores} core(s) of {_get_processor_name()}, "
            f"with {platform.system()}, Python {platform.python_version()} and torch {version('torch')}."
        )


def _time_part(part, context):
    """Return the finished rows, and the error that prevented any others."""
    rows = []
    try:
        if part in SLICER_PARTS:
            import_module("host").start_application()  # Before anything imports `qt`.
        for row in import_module(f"benchmarks.speed.parts.{part}").generate_rows(context):
            rows.append(asdict(row))
            print(format_table([row]).splitlines()[-1], file=sys.stderr, flush=True)
    except Exception as error:
        traceback.print_exc()
        return rows, repr(error)
    return rows, None


def _get_processor_name():
    """Read /proc/cpuinfo if it exists, since on Linux `platform` gives only the architecture."""
    cpu_info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    return match[1] if (match := re.search(r"model name\s*: (.*)", cpu_info)) else platform.processor()
