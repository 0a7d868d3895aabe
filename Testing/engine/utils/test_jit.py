"""The kernel cache saves compilation time, and can never change a result."""

import importlib
import logging
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from hypercombiner.utils import jit
from support.filesystem import make_read_only, simulate_full_disk

KERNEL_SOURCE = """
from hypercombiner.utils.jit import jit_kernel
from sample_helper import get_factor

@jit_kernel
def scale_value(value):
    return get_factor() * value
"""
HELPER_SOURCE = """
from hypercombiner.utils.jit import jit_helper

@jit_helper
def get_factor():
    return 2
"""


def unload_modules():
    for name in "sample_kernel", "sample_helper":
        sys.modules.pop(name, None)


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Return a function that imports the kernel afresh, as a new process would."""
    for name, source in {"sample_kernel": KERNEL_SOURCE, "sample_helper": HELPER_SOURCE}.items():
        (directory := tmp_path / "install" / name).mkdir(parents=True)
        (directory / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(directory)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_afresh():
        jit._hash_sources.cache_clear()
        unload_modules()
        return importlib.import_module("sample_kernel").scale_value

    yield import_afresh
    unload_modules()


@pytest.fixture
def is_recompiled(import_kernel):
    """Return a function that checks a fresh kernel's result, and returns whether numba had to compile it."""

    def run_kernel(expected=42):
        kernel = import_kernel()
        with numba.core.event.install_recorder("numba:compile") as recorder:
            assert kernel(21) == expected
        return bool(recorder.buffer)

    return run_kernel


def test_kernel_is_compiled_once_and_leaves_only_a_private_cache_entry(is_recompiled, tmp_path):
    assert [is_recompiled(), is_recompiled()] == [True, False]
    (entry,) = (tmp_path / "cache/kernels").iterdir()
    assert os.name == "nt" or entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0
    assert not any((tmp_path / "temporary").iterdir())
    assert not any((tmp_path / "install").rglob("__pycache__"))
    assert str(tmp_path / "cache") == numba.config.CACHE_DIR


def test_changing_a_helper_in_another_directory_recompiles_the_kernel(is_recompiled, tmp_path):
    assert is_recompiled()
    (tmp_path / "install/sample_helper/sample_helper.py").write_text(HELPER_SOURCE.replace("2", "3"))
    assert [is_recompiled(expected=63), is_recompiled(expected=63)] == [True, False]


def test_source_edited_after_import_is_not_cached_under_the_new_digest(import_kernel, tmp_path):
    old_kernel = import_kernel()
    (tmp_path / "install/sample_helper/sample_helper.py").write_text(HELPER_SOURCE.replace("2", "3"))
    assert old_kernel(21) == 42
    assert import_kernel()(21) == 63


def test_kernel_runs_if_its_source_is_deleted_after_import(import_kernel, tmp_path):
    kernel = import_kernel()
    (tmp_path / "install/sample_kernel/sample_kernel.py").unlink()
    assert kernel(21) == 42


def test_unverified_numba_cache_is_never_used(is_recompiled, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "InTreeCacheLocator")
    assert [is_recompiled(), is_recompiled()] == [True, True]
    assert not any(tmp_path.rglob("*.nbc"))


def test_each_signature_has_its_own_entry_when_threads_compile_at_once(import_kernel, tmp_path):
    arguments = [21, 0.25, np.float32(0.5)] * 3
    for kernel in import_kernel(), import_kernel():
        with ThreadPoolExecutor(len(arguments)) as executor:
            assert list(executor.map(kernel, arguments)) == [42, 0.5, 1] * 3
    assert len(list((tmp_path / "cache/kernels").iterdir())) == 3


def flip_bit(content, fraction):
    index = int(len(content) * fraction)
    return content[:index] + bytes([content[index] ^ 16]) + content[index + 1 :]


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    **{f"bit at {f}": lambda content, f=f: flip_bit(content, f) for f in (0, 0.01, 0.3, 0.6, 0.999)},
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_entry_is_recompiled_once(is_recompiled, tmp_path, corrupt):
    assert is_recompiled()
    (entry,) = (tmp_path / "cache/kernels").iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [is_recompiled(), is_recompiled()] == [True, False]


def test_kernel_runs_on_a_full_disk_with_a_cold_or_warm_cache(is_recompiled, caplog):
    caplog.set_level(logging.DEBUG, jit.__name__)
    for is_cold in True, False:
        with simulate_full_disk(100):
            assert is_recompiled()
        assert [is_recompiled(), is_recompiled()] == [is_cold, False]
    assert "unavailable" in caplog.text


def test_read_only_installation_is_cached(is_recompiled, tmp_path):
    with make_read_only(tmp_path / "install"):
        assert [is_recompiled(), is_recompiled()] == [True, False]


def test_read_only_cache_is_still_read(is_recompiled, tmp_path):
    assert is_recompiled()
    with make_read_only(tmp_path / "cache"):
        assert not is_recompiled()


def test_kernel_runs_if_nothing_can_be_written(is_recompiled, tmp_path):
    with make_read_only(tmp_path):
        assert [is_recompiled(), is_recompiled()] == [True, True]
    (tmp_path / "cache").touch()
    assert [is_recompiled(), is_recompiled()] == [True, True]


def test_second_process_compiles_nothing_and_unused_kernels_are_never_compiled(tmp_path):
    script = """if True:
        import numpy as np
        from numba.core import event
        from hypercombiner.radiomics import binning, windows
        image, mask = np.arange(8).reshape(2, 2, 2), np.ones((2, 2, 2), bool)
        settings = {"radius": 1, "binning": binning.Binning(), "voxel_mm3": 1}
        with event.install_recorder("numba:compile") as recorder:
            entropy = windows.compute_window_features(image, mask, mask, ["firstorder_Entropy"], **settings)
        assert np.allclose(entropy, 3)
        print(bool(recorder.buffer))
    """
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    outputs = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [output.strip() for output in outputs] == [b"True", b"False"]
    assert len(list((tmp_path / "kernels").iterdir())) == 1
