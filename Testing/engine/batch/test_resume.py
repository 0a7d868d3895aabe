import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest
from distributed import Client

from hypercombiner.batch.resume import BatchLockError, write_with_completion_marker
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.io.images import write_image
from hypercombiner.models.network_models import save_model
from hypercombiner.utils.filesystem import TEMPORARY_PREFIX
from hypercombiner.utils.output_directory import read_verified_report
from support.cli import add_tiny_models, read_csv, run_cli, run_successfully
from support.clusters import start_local_cluster
from support.filesystem import snapshot_directory
from support.tiny_models import TINY_MODELS

EXPECTED_STATUSES = [("a", "ok"), ("b", "failed"), ("c", "ok"), ("d", "ok")]


@pytest.fixture(scope="module")
def reference(phantom, tmp_path_factory):
    """Return a directory with a `cohort` that has one truncated image, and its results in `out`."""
    root = tmp_path_factory.mktemp("batch")
    (first := root / "cohort/a").mkdir(parents=True)
    write_image(phantom.case.images["dwi"], first / "dwi.nii.gz")
    write_image(phantom.zones.crop(phantom.zones.get_bounding_box(3)), first / "zones.nii.gz")
    for name in "bcd":
        shutil.copytree(first, first.with_name(name))
    os.truncate(root / "cohort/b/dwi.nii.gz", 2000)
    assert run_cli("batch", root / "cohort", "--out", root / "out").status == 1
    return root


@pytest.fixture
def rerun_is_skipped(reference, tmp_path, monkeypatch):
    """Return a function that reruns a copy of the first case, and returns whether it was skipped."""
    for directory in ("cohort/a", "out/a"):
        shutil.copytree(reference / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)

    def is_skipped(*options):
        result = run_successfully("batch", "cohort", *options, "--out", "out")
        return "1 done (1 skipped as finished)" in result.stdout

    return is_skipped


def read_summary(output_directory):
    return read_csv(output_directory / "summary.csv")


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_matches_reference(output_directory, reference):
    def get_lesion_sides(directory):
        return [lesion["side"] for lesion in read_verified_report(directory)["lesions"]]

    assert [(row["case"], row["status"]) for row in read_summary(output_directory)] == EXPECTED_STATUSES
    assert snapshot_directory(output_directory).keys() == snapshot_directory(reference / "out").keys()
    for name in "acd":
        assert get_lesion_sides(output_directory / name) == get_lesion_sides(reference / "out" / name)


def test_a_finished_case_is_skipped_after_a_move_and_keeps_its_row(rerun_is_skipped, reference, tmp_path):
    before = (tmp_path / "out/a/report.json").stat().st_mtime_ns
    assert rerun_is_skipped()
    assert (tmp_path / "out/a/report.json").stat().st_mtime_ns == before
    assert read_summary(tmp_path / "out") == read_summary(reference / "out")[:1]
    assert not list((reference / "out").rglob(f"{TEMPORARY_PREFIX}*"))


@pytest.mark.parametrize(
    "options",
    [["--alpha", "dwi=1"], ["--threshold", "0.61"], ["--pet-registered"], ["--register"], ["--redo"]],
)
def test_different_options_rerun_the_case(rerun_is_skipped, options):
    assert not rerun_is_skipped(*options)


@pytest.mark.parametrize("model", ["mine", "mine/lesions.safetensors"])
def test_a_different_model_with_the_same_name_reruns_the_case(rerun_is_skipped, models, tmp_path, model):
    (path := tmp_path / "mine/lesions.safetensors").parent.mkdir()
    shutil.copy(TINY_MODELS / path.name, path)
    assert not rerun_is_skipped("--model", model)
    path.with_name("log.txt").touch()
    assert rerun_is_skipped("--model", model)
    save_model(models.lesions.card.model_copy(update={"name": "mine"}), models.lesions.network, path)
    assert not rerun_is_skipped("--model", model)


def test_a_modified_input_or_a_missing_result_reruns_the_case(rerun_is_skipped, phantom, tmp_path):
    dwi = phantom.case.images["dwi"]
    write_image(replace(dwi, array=dwi.array + 1), tmp_path / "cohort/a/dwi.nii.gz")
    assert not rerun_is_skipped()
    (tmp_path / "out/a/lesions.nii.gz").unlink()
    assert not rerun_is_skipped()
    assert rerun_is_skipped()


def test_results_that_segment_replaced_are_not_finished(rerun_is_skipped):
    inputs = ["--dwi=cohort/a/dwi.nii.gz", "--zones=cohort/a/zones.nii.gz"]
    run_successfully("segment", *inputs, "--threshold", "0.9", "--out", "out/a")
    assert not rerun_is_skipped()


@pytest.mark.usefixtures("rerun_is_skipped")
def test_a_modified_result_is_preserved_and_fails_its_case(tmp_path):
    (tmp_path / "out/a/lesions.nii.gz").write_text("edited")
    assert run_cli("batch", "cohort", "--out", "out").status == 1
    assert "lesions.nii.gz: " in read_summary(tmp_path / "out")[0]["message"]
    assert (tmp_path / "out/a/lesions.nii.gz").read_text() == "edited"


def test_a_rerun_with_nothing_to_do_loads_no_model(rerun_is_skipped, monkeypatch):
    monkeypatch.setattr("hypercombiner.inference.runner.Runner.from_config", pytest.fail)
    assert rerun_is_skipped()


def test_a_worker_without_access_to_the_batch_directory_writes_nothing(tmp_path):
    with pytest.raises(BatchLockError):
        write_with_completion_marker(CohortCase("a", CaseFiles()), tmp_path / "out", "", pytest.fail)
    assert not snapshot_directory(tmp_path)


def test_a_run_killed_while_writing_resumes_with_that_case_last(reference, tmp_path):
    out = tmp_path / "out"
    command = ["batch", reference / "cohort", "--out", out]
    script = (
        "import os, sys; from hypercombiner.cli import main\n"
        "def exit_on_commit(event, arguments):\n"
        "    if event == 'os.rename' and os.path.basename(arguments[1]) == 'c': os._exit(9)\n"
        "sys.addaudithook(exit_on_commit); main()"
    )
    process = subprocess.run([sys.executable, "-c", script, *add_tiny_models(*command)], capture_output=True)
    assert process.returncode == 9
    assert [row["case"] for row in read_summary(out)] == ["a", "b"]
    assert list(out.glob(f"{TEMPORARY_PREFIX}*/results/report.json"))
    assert not (out / "c").exists()

    result = run_cli(*command)
    *progress_lines, last_line = result.stdout.splitlines()
    assert result.status == 1
    assert [line.partition("] ")[2][0] for line in progress_lines] == ["d", "c"]
    assert last_line.startswith("3 done (1 skipped as finished), 1 failed")
    assert_matches_reference(out, reference)


def test_a_killed_worker_loses_no_case_and_a_local_rerun_skips_its_results(reference, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with (
        start_local_cluster(1, tmp_path / "dask") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        (pid,) = client.run(os.getpid).values()

        def kill_worker():
            wait_until(lambda: list(out.glob(f"{TEMPORARY_PREFIX}started-[cd]")))
            psutil.Process(pid).kill()

        (thread := threading.Thread(target=kill_worker, daemon=True)).start()
        monkeypatch.chdir(tmp_path)
        command = ["batch", os.path.relpath(reference / "cohort"), "--out", "out"]
        assert run_cli(*command, "--scheduler", cluster.scheduler_address).status == 1
        thread.join()
        assert pid not in client.run(os.getpid).values()
    assert_matches_reference(out, reference)
    assert read_summary(out)[1]["message"] == read_summary(reference / "out")[1]["message"]
    result = run_cli(*command)
    assert result.status == 1
    assert "3 done (3 skipped as finished)" in result.stdout
