import os
import stat

import numpy as np
import psutil
import pytest

from hypercombiner.utils.cache import ArrayCache, decode_json, encode_json
from hypercombiner.utils.digest import compute_digest

KEY = compute_digest("key")
ARRAYS = {
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "empty": np.zeros((0, 3), np.float32),
    "mask": np.array([True, False]),
    "scalar": np.array(2.5),
    "metadata": encode_json({"name": "é"}),
}


@pytest.mark.parametrize("memory_map", [False, True])
def test_an_entry_is_computed_once_and_keeps_its_order_shapes_and_types(tmp_path, memory_map):
    cache = ArrayCache(tmp_path / "cache", memory_map)
    for compute in (lambda: ARRAYS, pytest.fail):
        arrays = cache.get_or_compute(KEY, compute)
        assert list(arrays) == list(ARRAYS)
        for name, expected in ARRAYS.items():
            np.testing.assert_array_equal(arrays[name], expected, strict=True)
        assert decode_json(arrays["metadata"]) == {"name": "é"}


def test_a_memory_mapped_entry_keeps_no_file_open(tmp_path):
    arrays = ArrayCache(tmp_path, memory_map=True).get_or_compute(KEY, lambda: ARRAYS)
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    assert arrays["scalar"] == 2.5


def test_no_corrupt_or_truncated_entry_gives_wrong_arrays(tmp_path):
    cache = ArrayCache(tmp_path)
    cache.save_entry(KEY, ARRAYS)
    (path,) = tmp_path.iterdir()
    intact = path.read_bytes()
    for index, byte in enumerate(intact):
        for content in (intact[:index], intact[:index] + bytes([byte ^ 1]) + intact[index + 1 :]):
            path.write_bytes(content)
            np.testing.assert_equal(cache.load_entry(KEY) or ARRAYS, ARRAYS)


def test_pruning_keeps_every_variant_of_the_given_keys_and_all_other_files(tmp_path):
    cache, other_key = ArrayCache(tmp_path), compute_digest("other")
    user_names = {"model.safetensors", "mine.npz.gz"}
    # Entries in the formats of earlier releases contain images too.
    old_names = {other_key[:32] + suffix for suffix in (".npz", ".npz.gz", f"-{'0' * 16}.npz")}
    for name in user_names | old_names:
        (tmp_path / name).touch()
    for key in (KEY, other_key):
        for variant in (1, 2):
            cache.get_or_compute(key, lambda variant=variant: {"variant": np.array(variant)}, variant)
    cache.prune_entries([KEY])
    assert [cache.get_or_compute(KEY, pytest.fail, variant)["variant"] for variant in (1, 2)] == [1, 2]
    assert {path.name for path in tmp_path.iterdir() if not path.name.startswith(KEY)} == user_names


@pytest.mark.skipif(os.name != "posix", reason="reads POSIX modes")
def test_only_the_owner_can_read_the_cache(tmp_path):
    ArrayCache(directory := tmp_path / "cache").save_entry(KEY, ARRAYS)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())] == [0o700, 0o600]
