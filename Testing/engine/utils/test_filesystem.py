import errno
import os
import stat
import subprocess
import sys

import pytest

from hypercombiner.errors import FileAccessError
from hypercombiner.utils.filesystem import create_scratch_directory, write_atomically
from support.filesystem import simulate_full_disk, snapshot_directory


@pytest.mark.skipif(os.name != "posix", reason="reads POSIX modes")
def test_a_scratch_directory_is_private(tmp_path):
    with create_scratch_directory(tmp_path) as directory:
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_a_scratch_directory_is_deleted_only_after_its_process_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from hypercombiner.utils.filesystem import create_scratch_directory\n"
        "with create_scratch_directory(pathlib.Path(sys.argv[1])) as directory:\n"
        "    (directory / 'scan').touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as process:
        process.stdout.readline()
        with create_scratch_directory(tmp_path):
            assert len(list(tmp_path.glob("*/scan"))) == 1
        process.kill()
    with create_scratch_directory(tmp_path):
        pass
    assert not snapshot_directory(tmp_path)


def test_the_next_call_deletes_an_undeletable_scratch_directory_but_no_similar_name(tmp_path, monkeypatch):
    with monkeypatch.context() as files_in_use:
        files_in_use.setattr("shutil.rmtree", lambda *_, **__: None)
        with create_scratch_directory(tmp_path) as directory:
            (directory / "scan").touch()
    user_names = {f"{directory.name}.mine", f"{directory.name}-mine"}
    for name in user_names:
        (tmp_path / name).mkdir()
    with create_scratch_directory(tmp_path):
        pass
    assert snapshot_directory(tmp_path).keys() == user_names


def test_a_failed_atomic_write_keeps_the_old_file_and_names_it(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with simulate_full_disk(2), pytest.raises(FileAccessError) as caught, write_atomically(path) as temporary:
        temporary.write_text("new")
    assert caught.value.sources == (str(path),)
    assert snapshot_directory(tmp_path) == {"file": b"old"}


def test_an_atomic_write_can_require_an_existing_directory(tmp_path):
    with pytest.raises(FileAccessError) as caught, write_atomically(tmp_path / "a/b", create_parents=False):
        pass
    assert caught.value.errno == errno.ENOENT
    assert not snapshot_directory(tmp_path)


def test_an_atomic_write_does_not_require_filelock(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    with write_atomically(tmp_path / "file") as temporary:
        temporary.write_text("new")
    assert snapshot_directory(tmp_path) == {"file": b"new"}


def test_an_atomic_write_syncs_the_new_file_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    contents_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: contents_at_sync.append(path.read_text()))
    with write_atomically(path) as temporary:
        temporary.write_text("new")
    assert contents_at_sync == ["old"]
    assert snapshot_directory(tmp_path) == {"file": b"new"}


def test_an_interrupted_atomic_write_keeps_the_old_file(tmp_path):
    def write_partial_file():
        with write_atomically(path) as temporary:
            temporary.write_text("ne")
            raise KeyboardInterrupt

    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_partial_file()
    assert snapshot_directory(tmp_path) == {"file": b"old"}
