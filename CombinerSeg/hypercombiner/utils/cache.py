"""An on-disk cache of named arrays, which lets a stopped evaluation or training run resume."""

import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hypercombiner.utils.digest import compute_digest
from hypercombiner.utils.filesystem import write_atomically

type Arrays = Mapping[str, NDArray[Any]]

# Pruning also covers the .npz entries of earlier releases, since they contain patient images.
_ENTRY_NAME = re.compile(r"([0-9a-f]{32,64})(-[0-9a-f]{16})?\.(safetensors|npz(\.gz)?)")


@dataclass(frozen=True)
class ArrayCache:
    """One safetensors file per key. Only the owner can read the files, since they may contain images."""

    directory: Path
    memory_map: bool = False
    """Map entries into memory, so that a cohort need not fit in RAM. This skips the checksum, which would
    read every byte. It imports torch, whose mappings keep no file descriptor open."""

    def get_or_compute(self, key: str, compute: Callable[[], Arrays], *variant: object) -> Arrays:
        """Return the entry of `key` and `variant`, calling `compute` if it is missing or corrupt.

        `key` is a hexadecimal digest. `variant` distinguishes entries that `prune_entries` keeps together.
        """
        key += f"-{compute_digest(*variant)[:16]}" if variant else ""
        if (arrays := self.load_entry(key)) is not None:
            return arrays
        self.save_entry(key, arrays := compute())
        return (self.memory_map and self.load_entry(key)) or arrays

    def load_entry(self, key: str) -> Arrays | None:
        """Return None if the entry is missing or corrupt."""
        try:
            with safe_open(self.directory / f"{key}.safetensors", "pt" if self.memory_map else "np") as file:
                metadata = file.metadata()
                arrays = {name: np.asarray(file.get_tensor(name)) for name in json.loads(metadata["names"])}
            return arrays if self.memory_map or metadata["crc32"] == _compute_checksum(arrays) else None
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            return None

    def save_entry(self, key: str, arrays: Arrays) -> None:
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        metadata = {"names": json.dumps(list(arrays)), "crc32": _compute_checksum(contiguous)}
        path = self.directory / f"{key}.safetensors"
        with write_atomically(path, private=True, sync=self.memory_map) as temporary_path:
            temporary_path.write_bytes(save(contiguous, metadata))

    def prune_entries(self, keys: Collection[str]) -> None:
        """Delete the entries of every key that is not in `keys`, and no other file."""
        for path in self.directory.glob("*"):
            if (entry := _ENTRY_NAME.fullmatch(path.name)) and entry[1] not in keys:
                path.unlink(missing_ok=True)


def encode_json(value: object) -> NDArray[np.uint8]:
    """Return `value` as an array of JSON bytes, so that an entry can include metadata."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: NDArray[Any]) -> Any:
    return json.loads(array.tobytes())


def _compute_checksum(arrays: Arrays) -> str:
    return json.dumps([(name, a.dtype.str, a.shape, zlib.crc32(a.data)) for name, a in arrays.items()])
