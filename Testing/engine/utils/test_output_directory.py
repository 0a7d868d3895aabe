import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hypercombiner.errors import FileAccessError
from hypercombiner.utils.output_directory import (
    OverwriteError,
    read_verified_report,
    recover_results,
    stage_new_files,
    stage_results,
    write_report,
)
from support.filesystem import snapshot_directory

# Copies the directory before each file-system change. Each copy is what a kill at that moment would leave.
SNAPSHOT_SCRIPT = """
import shutil, sys
from pathlib import Path
from hypercombiner.utils.output_directory import stage_results, write_report

root, destination = map(Path, sys.argv[1:])
snapshots, is_copying = [], False

def take_snapshot(event, _):
    global is_copying
    if not is_copying and event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"):
        is_copying = True
        snapshots.append(shutil.copytree(root, destination / str(len(snapshots))))
        is_copying = False

import filelock
sys.addaudithook(take_snapshot)
with stage_results(root / "out", "test") as directory:
    for name in "bcd":
        (directory / name).write_text("new")
    write_report(directory, {"kind": "test", "text": "new"})
"""


def write_results(output_directory, text, names):
    with stage_results(output_directory, "test") as directory:
        for name in names:
            (directory / name).write_text(text)
        write_report(directory, {"kind": "test", "text": text})


@pytest.mark.parametrize("has_previous", [False, True])
def test_a_kill_at_any_step_mixes_no_runs_and_the_next_run_recovers(tmp_path, has_previous):
    (root := tmp_path / "root").mkdir()
    if has_previous:
        write_results(root / "out", "old", "abc")
        (root / "out/mine").write_text("mine")
    subprocess.run([sys.executable, "-c", SNAPSHOT_SCRIPT, root, tmp_path / "snapshots"], check=True)
    recovered_texts = set()
    for snapshot in (tmp_path / "snapshots").iterdir():
        out = snapshot / "out"
        assert len({path.read_text() for path in out.glob("[a-d]")}) <= 1
        assert has_previous or not out.exists() or read_verified_report(out)
        if out.exists():
            recover_results(recovered := shutil.copytree(out, tmp_path / "recovered" / snapshot.name))
            recovered_texts.add(read_verified_report(recovered)["text"])
        write_results(out, "next", "de")
        expected = {"out", "out/d", "out/e", "out/report.json", *["out/mine"] * has_previous}
        assert snapshot_directory(snapshot).keys() == expected
        assert read_verified_report(out)["text"] == "next"
    assert recovered_texts == {"new", *["old"] * has_previous}


def test_recovery_keeps_a_file_that_the_user_created_after_the_commit(tmp_path, monkeypatch):
    def deny_access(*_):
        raise PermissionError(errno.EACCES, "In use")

    write_results(tmp_path, "old", "a")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.replace", deny_access)
        with pytest.raises(FileAccessError, check=lambda error: error.errno == errno.EACCES):
            write_results(tmp_path, "new", "b")
    (tmp_path / "b").write_text("mine")
    with pytest.raises(OverwriteError, check=lambda error: error.sources == (str(tmp_path / "b"),)):
        recover_results(tmp_path)
    assert (tmp_path / "b").read_text() == "mine"


def test_concurrent_writers_leave_one_complete_result(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write_results(tmp_path / "out", str(n), ["a", f"b{n}"]), range(12)))
    text = read_verified_report(tmp_path / "out")["text"]
    assert snapshot_directory(tmp_path).keys() == {"out", "out/a", f"out/b{text}", "out/report.json"}


@pytest.mark.skipif(os.name != "posix", reason="reads POSIX modes")
def test_results_have_the_default_permissions(tmp_path):
    write_results(tmp_path / "out", "", "a")
    (tmp_path / "plain").mkdir()
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_new_files_replace_nothing_even_if_a_file_appears_meanwhile(tmp_path):
    def write_files(names, interfere=lambda: None):
        with stage_new_files(tmp_path, names) as directory:
            for name in names:
                (directory / name).write_text("new")
            interfere()

    write_files("a")
    with pytest.raises(OverwriteError):
        write_files("ab", pytest.fail)
    with pytest.raises(OverwriteError):
        write_files("bc", lambda: (tmp_path / "c").write_text("mine"))
    assert snapshot_directory(tmp_path) == {"a": b"new", "c": b"mine"}
