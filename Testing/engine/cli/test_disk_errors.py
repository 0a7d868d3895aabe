"""Read-only directories, full disks and interrupts. `utils/test_output_directory.py` covers kills."""

import errno
import itertools
import shutil

import pytest

from hypercombiner.errors import FileAccessError
from hypercombiner.io.images import read_image, write_image
from hypercombiner.utils.output_directory import read_verified_report, recover_results
from support.cli import assert_error, read_csv
from support.filesystem import (
    inject_error,
    make_read_only,
    revoke_permissions,
    simulate_full_disk,
    snapshot_directory,
)
from support.tiny_cohort import make_case

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("command", ["segment", "convert", "batch", "evaluate", "discover", "features"])
@pytest.mark.parametrize("out", [".", "new/out"])
def test_a_read_only_output_directory_is_reported(expect_rejection, tmp_path, command, out):
    with make_read_only(tmp_path):
        error = expect_rejection(command, tmp_path / out)
    assert_error(error, FileAccessError, errno=errno.EACCES, sources=(str(tmp_path / out),))
    assert not snapshot_directory(tmp_path)


def test_the_parent_of_the_output_directory_may_be_read_only(expect_success, tmp_path):
    (tmp_path / "mine").mkdir()
    with revoke_permissions(0o222, tmp_path):
        for _ in range(2):
            expect_success("segment", tmp_path / "mine")
    assert read_verified_report(tmp_path / "mine")


def test_an_unreadable_series_is_not_treated_as_absent(expect_rejection, inputs, tmp_path):
    study = shutil.copytree(inputs / "study", tmp_path / "study")
    for path in study.glob("3-*"):
        path.rename(path.with_name(f"adc{path.name}"))
    with revoke_permissions(0o444, *study.glob("adc*")):
        error = expect_rejection(["convert", study], tmp_path / "out")
    assert_error(error, FileAccessError, errno=errno.EACCES)
    assert "adc3-01.dcm" in str(error)


@pytest.mark.parametrize("command", ["segment", "convert", "features"])
def test_a_full_disk_keeps_the_previous_results(expect_success, expect_rejection, tmp_path, command):
    expect_success(command, tmp_path)
    before = snapshot_directory(tmp_path)
    for max_file_bytes in (0, 100, max(map(len, before.values())) - 1):
        with simulate_full_disk(max_file_bytes):
            error = expect_rejection(command, tmp_path)
        assert_error(error, FileAccessError, sources=(str(tmp_path),))
        assert snapshot_directory(tmp_path) == before


def test_a_batch_on_a_full_disk_records_the_cause_and_can_resume(run_command, expect_success, tmp_path):
    with simulate_full_disk(2000):
        assert run_command("batch", tmp_path).status == 1
    assert list(snapshot_directory(tmp_path)) == ["summary.csv"]
    assert "cannot write" in read_csv(tmp_path / "summary.csv")[0]["message"]
    expect_success("batch", tmp_path)


def test_the_demo_leaves_no_truncated_image_that_later_runs_would_keep(expect_rejection, tmp_path):
    with simulate_full_disk(800_000):
        error = expect_rejection("demo", tmp_path)
    assert_error(error, FileAccessError, sources=(str(tmp_path / "simulated/t2w.nii.gz"),))
    assert not snapshot_directory(tmp_path / "simulated")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_truncated_image_write_always_raises(tmp_path, suffix):
    volume, path = make_case(0)["t2w"], tmp_path / f"t2w{suffix}"
    write_image(volume, path)
    assert (read_image(path).array == volume.array).all()
    for max_file_bytes in (0, 400, path.stat().st_size - 1):
        expected = pytest.raises(OSError, check=lambda error: error.errno in (errno.EFBIG, errno.EIO))
        with simulate_full_disk(max_file_bytes), expected:
            write_image(volume, path)


@pytest.mark.parametrize("error", [DISK_FULL, KeyboardInterrupt()], ids=["full", "interrupt"])
@pytest.mark.parametrize(
    ("command", "has_previous"), [("convert", False), ("convert", True), ("batch", True)]
)
def test_a_failure_at_any_write_leaves_the_old_or_the_new_results(
    run_command, expect_success, tmp_path, monkeypatch, command, has_previous, error
):
    monkeypatch.setattr("hypercombiner.reporting.results.render_html_report", lambda *_: "")  # For speed.
    case, option = {"convert": (".", "--series=dwi=2"), "batch": ("p0", "--threshold=0.7")}[command]
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    if has_previous:
        expect_success(command, old / "out")
        (old / "out" / case / "notes.txt").write_text("mine")
    expect_success(command, new, option)
    reports = [read_verified_report(old / "out" / case), read_verified_report(new / case)]
    assert reports[0] != reports[1]

    for step in itertools.count():
        out = shutil.copytree(old, tmp_path / f"step-{step}") / "out"
        with inject_error(out.parent, step, error) as attempted_writes:
            result = run_command(command, out, option)
        if len(attempted_writes) <= step:
            break
        if error is DISK_FULL:
            assert result.status in (1, 2)
            assert DISK_FULL.strerror in result.stderr
            recover_results(out / case)
        else:
            assert (result.status, result.stderr) == (130, "hypercombiner: interrupted\n")
        assert read_verified_report(out / case) in reports
        assert not has_previous or (out / case / "notes.txt").read_text() == "mine"
    assert result.status == 0
    assert step > 10


@pytest.mark.parametrize(
    "stage",
    [
        "batch.config.load_case",
        *(f"inference.runner.Runner.{method}" for method in ("from_config", "read", "under", "scored")),
        "reporting.results.render_html_report",
    ],
)
@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 2, "not enough memory")],
)
def test_an_interrupt_or_memory_error_at_any_stage_leaves_no_files(
    run_command, tmp_path, monkeypatch, stage, error, status, message
):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(f"hypercombiner.{stage}", raise_error)
    result = run_command("segment", tmp_path / "new/out")
    assert result.status == status
    assert message in result.stderr
    assert not snapshot_directory(tmp_path)
