"""A file-system error or an interrupt either stops `discover` with a clear error, or changes no result."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hypercombiner.cli import main
from hypercombiner.data.volume import Volume
from hypercombiner.evaluation import jobs, match_table, outputs
from hypercombiner.evaluation.charts import Chart
from hypercombiner.evaluation.config import STAGES
from hypercombiner.evaluation.evaluator import StageError
from hypercombiner.evaluation.report import load_evaluation_report
from hypercombiner.io.images import write_image
from support.cli import add_tiny_models, run_cli, run_rejected, run_successfully
from support.filesystem import make_read_only, simulate_full_disk, snapshot_directory
from support.tiny_cohort import GRID, write_cohort


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), 3, ["dwi"])


@pytest.fixture(scope="module", autouse=True)
def _skip_rendering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outputs, "render_html", lambda *_: "")
        patch.setattr(jobs, "plot_uncertainty_overlay", lambda *_: Chart(b""))
        yield


@pytest.fixture(scope="module")
def reference(cohort, tmp_path_factory):
    """Return the output directory of a run without errors."""
    output = tmp_path_factory.mktemp("reference")
    run_successfully("discover", cohort, "--out", output)
    return output


def read_tables(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.csv")}


def test_a_complete_cache_can_be_read_only(cohort, reference, tmp_path):
    with make_read_only(reference / "cache"):
        run_successfully("discover", cohort, "--cache", reference / "cache", "--out", tmp_path)
    assert read_tables(tmp_path) == read_tables(reference)


@pytest.mark.parametrize("condition", ["read-only", "full", "not a directory"])
def test_an_unwritable_cache_stops_the_run_instead_of_excluding_cases(cohort, reference, tmp_path, condition):
    cache = shutil.copytree(reference / "cache", tmp_path / "cache")
    max(cache.iterdir(), key=os.path.getsize).unlink()
    if condition == "not a directory":
        cache = next(cache.iterdir())
    before = snapshot_directory(tmp_path)
    with make_read_only(cache) if condition == "read-only" else simulate_full_disk(20_000):
        error = run_rejected("discover", cohort, "--cache", cache, "--out", tmp_path / "out")
    assert (type(error), error.stage, error.option) == (StageError, STAGES[0], "cache_directory")
    assert str(error).startswith(f"{cache}: ")
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("stage", "job"), [(1, jobs.SweepJob), (2, jobs.DistanceJob), (3, jobs.UncertaintyJob)]
)
@pytest.mark.parametrize("event", ["interrupt", "cache deleted"])
def test_a_run_that_stops_at_any_stage_resumes_to_the_same_results(
    cohort, reference, tmp_path, monkeypatch, stage, job, event
):
    cache, run_job = tmp_path / "new" / "cache", job.__call__
    command = "discover", cohort, "--cache", cache, "--out", tmp_path / "out"

    def run_failing_job(*arguments):
        if event == "interrupt":
            raise KeyboardInterrupt
        shutil.rmtree(cache)
        return run_job(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(job, "__call__", run_failing_job)
        status, _, _, error = run_cli(*command)
    if event == "interrupt":
        assert status == 130
    else:
        assert (status, type(error), error.stage, error.option) == (
            2,
            StageError,
            STAGES[stage],
            "cache_directory",
        )
        assert str(error).startswith(f"{cache}: ")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    run_successfully(*command)
    assert read_tables(tmp_path / "out") == read_tables(reference)


def test_a_case_that_fails_after_the_split_stops_the_run(cohort, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs.DistanceJob, "__call__", lambda *_: 1 / 0)
    error = run_rejected("discover", cohort, "--cache", reference / "cache", "--out", tmp_path)
    assert (type(error), error.stage, error.sources) == (StageError, STAGES[2], ("p0",))


def test_concurrent_runs_into_one_directory_keep_complete_results_and_user_files(cohort, reference, tmp_path):
    (tmp_path / "cache").mkdir()
    for name in ("notes.txt", "cache/notes.txt"):
        (tmp_path / name).write_text("mine")
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(main, [add_tiny_models("discover", cohort, "--out", tmp_path)] * 2)) == [0, 0]
    assert read_tables(tmp_path) == read_tables(reference)
    assert snapshot_directory(tmp_path).keys() == {
        *snapshot_directory(reference),
        "notes.txt",
        "cache/notes.txt",
    }


def test_results_do_not_depend_on_the_match_table_buffer_size(cohort, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(match_table, "MAX_BUFFERED_BYTES", 0)
    run_successfully("discover", cohort, "--cache", reference / "cache", "--out", tmp_path)
    assert read_tables(tmp_path) == read_tables(reference)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("dwi", np.nan, "DWI"),
        ("dwi", 7, "DWI"),
        ("lesion", np.nan, "NaN"),
        ("lesion", 1, "half of the image"),
    ],
)
def test_a_case_with_a_nan_or_constant_image_is_excluded(cohort, tmp_path, name, value, reason):
    modified = shutil.copytree(cohort, tmp_path / "cohort")
    write_image(Volume(np.full(GRID.shape, value, np.float32), GRID), modified / f"p1/{name}.nii")
    assert run_cli("discover", modified, "--out", tmp_path / "out").status == 1
    report = load_evaluation_report(tmp_path / "out")
    assert (report.counts["scored_cases"], list(report.problems)) == (2, ["p1"])
    assert reason in report.problems["p1"]
