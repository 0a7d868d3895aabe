"""What each part of the benchmark receives: its inputs, its output directories and our commands."""

import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.speed import inputs
from benchmarks.speed.measure import Timing, run_command, time_function
from benchmarks.speed.peers import time_taps
from benchmarks.speed.table import Row

HYPERCOMBINER = (sys.executable, "-m", "hypercombiner")
TRAIN = (sys.executable, "-m", "hypercombiner_training")
SUBPROCESS_CODE = """
import pathlib, pickle, sys
path = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps(function(*arguments)))
"""


def run_in_subprocess(python, function, *arguments):
    """Return `function(*arguments)` from a new process, so that its memory and imports do not persist."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "call.pickle")).write_bytes(pickle.dumps((function, arguments)))
        subprocess.run([python, "-P", "-c", SUBPROCESS_CODE, path], check=True)
        return pickle.loads(path.read_bytes())


@dataclass(frozen=True)
class BenchmarkContext:
    cohort: Path
    work_directory: Path
    """Holds the inputs and the compiled kernels between runs."""
    taps_file: Path
    """Holds the timings of TAPS, which several parts share."""
    scratch_directory: Path
    engine_python: str = sys.executable
    """The interpreter that has the peers. A part that needs slicer-core runs on another."""

    def get_input(self, name):
        """Return the path of one of `inputs.INPUTS`, which is created on first use."""
        if not (path := self.work_directory / "inputs" / name).exists():
            run_in_subprocess(self.engine_python, inputs.create_input, name, self.cohort, path.parent)
        return path

    def get_segment_arguments(self, name):
        """Return the arguments that pass this DICOM study, or these images, to `segment`."""
        if not ((directory := self.get_input(name)) / "t2w.nii.gz").exists():
            return [directory]
        return [f"--{image}={directory / image}.nii.gz" for image in ("t2w", "dwi", "adc")]

    def load_case(self, name):
        return inputs.read_case(self.get_input(name))

    def get_manifest(self, case_count):
        return self.get_input("manifests") / f"{case_count}.csv"

    def make_output_directory(self):
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def time_command(self, *arguments, once=False, status=0):
        """Time `hypercombiner` from its start to its exit, each time with a new output directory."""

        def run_once():
            run_command(*HYPERCOMBINER, *arguments, "--out", self.make_output_directory(), status=status)

        return time_function(run_once, once=once, own_memory=False)

    def clear_kernel_cache(self):
        """Make the next cold run compile its kernels, as the first run on a machine does."""
        shutil.rmtree(self.work_directory / "kernels", ignore_errors=True)

    def time_taps(self, *, exclude_imports=False):
        """Return the timing of TAPS on the typical T2W. It is slow, so it runs only once."""
        if not self.taps_file.exists():
            arguments = self.get_input("usual") / "t2w.nii.gz", self.make_output_directory()
            timings = run_in_subprocess(self.engine_python, time_taps, *arguments)
            self.taps_file.write_text(json.dumps(list(map(asdict, timings))), encoding="utf-8")
        return Timing(**json.loads(self.taps_file.read_text(encoding="utf-8"))[exclude_imports])

    def extrapolate_taps(self, case_count):
        first, each = self.time_taps().seconds, self.time_taps(exclude_imports=True).seconds
        return Timing(first + each * (case_count - 1), None, extrapolated=True)


def make_row(feature, interface, input_name, timing, peers=None):
    """Return a row for one of `inputs.INPUTS`."""
    label, size, _ = inputs.INPUTS[input_name]
    return Row(feature, interface, label, size, timing, peers or {})
