"""Kill a batch of 100 DICOM studies, five of them corrupt, twice: `resuming.py COHORT [CASES]`.

The cohort's whole studies are repeated. The first run is killed after 60% of the cases. The second runs on
two Dask workers, one of which is killed. The third must find nothing left to do.
"""

import csv
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil
from distributed import Client

sys.path.insert(0, str(Path(__file__).parents[1]))

from hypercombiner.utils.output_directory import read_verified_report
from support.clusters import start_local_cluster

CORRUPTIONS = {
    "emptied": lambda files: [file.unlink() for file in files],
    "truncated": lambda files: [os.truncate(file, file.stat().st_size - 500) for file in files[::7]],
    "zeroed": lambda files: [file.write_bytes(bytes(file.stat().st_size)) for file in files],
    "thinned": lambda files: [file.unlink() for file in files[5::7]],
    "absent": lambda files: shutil.rmtree(files[0].parents[1]),
}


def make_cohort(source, directory, count):
    """Write a manifest with evenly spaced corrupt studies, and return each case's study by name."""
    studies = sorted({path.parent.resolve() for path in source.glob("*/series-*")})
    valid = enumerate(islice(cycle(studies), count - len(CORRUPTIONS)))
    cases = [(f"case-{index:03}", study) for index, study in valid]
    for index, (name, corrupt_files) in enumerate(CORRUPTIONS.items()):
        copy = shutil.copytree(studies[2], directory / name, copy_function=shutil.copyfile)
        corrupt_files(sorted(copy.glob("series-*/*")))
        cases.insert(1 + index * count // len(CORRUPTIONS), (name, copy))
    with (directory / "cohort.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("case", "dicom"), *cases])
    return dict(cases)


def start_batch(directory, *options):
    command = [Path(sys.executable).with_name("hypercombiner"), "batch", directory / "cohort.csv", *options]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return psutil.Popen([*command, "--device", "cpu", "--out", directory / "out"], text=True, **streams)


def run_and_kill(directory, count, period):
    end_times, memory = [], []
    with start_batch(directory) as process:
        for _ in islice(process.stdout, count):
            end_times.append(time.perf_counter())
            memory.append(process.memory_info().rss / 1e9)
        time.sleep(0.8 * (end_times[-1] - end_times[-2]))
        process.kill()
    print(f"Killed after {count} valid cases")
    rounds = [
        statistics.mean(memory[start : start + period]) for start in range(0, count - period + 1, period)
    ]
    print(f"  memory over each round of {period} studies: {', '.join(f'{gb:.2f}' for gb in rounds)} GB")


def run_with_killed_worker(directory):
    with (
        start_local_cluster(2, directory / "dask") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        killed_pid, *_ = client.run(os.getpid).values()
        with start_batch(directory, "--scheduler", cluster.scheduler_address) as process:
            new_lines = (line for line in process.stdout if "skipped" not in line)
            next(new_lines)
            psutil.Process(killed_pid).kill()
            count = sum(1 for _ in new_lines)
        assert (process.returncode, killed_pid in client.run(os.getpid).values()) == (1, False)
    print(f"{count} more on two Dask workers, one of them killed")


def get_report_times(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("case-*/report.json")}


def check_outputs(output_directory, cases):
    with (output_directory / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["case"] for row in rows] == list(cases)
    assert [row["case"] for row in rows if row["status"] != "ok"] == list(CORRUPTIONS)
    valid = cases.keys() - CORRUPTIONS.keys()
    assert {path.name for path in output_directory.iterdir()} == {*valid, "summary.csv"}
    volumes_by_study = {}
    for name in valid:
        report = read_verified_report(output_directory / name)
        assert {path.name for path in (output_directory / name).iterdir()} == {
            *report["files"],
            "report.json",
            ".finished",
        }
        volumes = report["gland_volume_ml"], [lesion["volume_ml"] for lesion in report["lesions"]]
        assert volumes_by_study.setdefault(cases[name], volumes) == volumes, (
            f"{name} differs from other copies of its study"
        )
    print(f"{len(valid)} done and {len(CORRUPTIONS)} failed, each once; repeats agree; nothing is left over")


def main(source, count=100):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, output_directory = Path(temporary_directory), Path(temporary_directory, "out")
        cases = make_cohort(Path(source), directory, int(count))
        run_and_kill(
            directory, (len(cases) - len(CORRUPTIONS)) * 3 // 5, len({*cases.values()}) - len(CORRUPTIONS)
        )
        first = get_report_times(output_directory)
        run_with_killed_worker(directory)
        second = get_report_times(output_directory)
        print(f"{len(first.items() - second.items())} of the first run's {len(first)} cases were done again")
        check_outputs(output_directory, cases)
        with start_batch(directory) as process:
            process.communicate()
        assert get_report_times(output_directory) == second
        print("A rerun skipped them all")


if __name__ == "__main__":
    main(*sys.argv[1:])
