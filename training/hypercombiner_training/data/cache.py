"""Preprocessed cases, memory-mapped from disk so that a cohort need not fit in RAM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, override

import numpy as np

import hypercombiner
import hypercombiner_training
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.utils.cache import ArrayCache, Arrays, decode_json, encode_json
from hypercombiner.utils.digest import compute_digest, compute_source_digest

type Volumes = dict[str, Volume]


@dataclass(frozen=True)
class CaseCache:
    """A cache whose keys include the source code, because preprocessing may change within a version."""

    directory: Path

    def get_arrays(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """Return the result of `compute`, which must depend only on `key`."""
        digest = compute_digest(compute_source_digest(hypercombiner, hypercombiner_training), key)
        return ArrayCache(self.directory, memory_map=True).get_or_compute(digest, compute)

    def get_volumes(self, key: str, compute: Callable[[], tuple[Volumes, Any]]) -> tuple[Volumes, Any]:
        """Return the volumes and the JSON-serialisable metadata that `compute` returns."""

        def compute_arrays() -> Arrays:
            volumes, metadata = compute()
            header = encode_json([{name: v.grid.affine.tolist() for name, v in volumes.items()}, metadata])
            return {"header": header} | {name: volume.array for name, volume in volumes.items()}

        arrays = self.get_arrays(key, compute_arrays)
        affines, metadata = decode_json(arrays["header"])
        grids = {name: Grid(arrays[name].shape, np.array(affine)) for name, affine in affines.items()}
        return {name: _MappedVolume(arrays[name], grids[name], (self, key, name)) for name in grids}, metadata


@dataclass(frozen=True, eq=False)
class _MappedVolume(Volume):
    """A volume that is pickled by reference, so that loader workers share its pages and copy no voxels."""

    reference: tuple[CaseCache, str, str]

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return _remap_volume, self.reference


def _remap_volume(cache: CaseCache, key: str, name: str) -> Volume:
    return _remap_entry(cache, key)[name]


@lru_cache(1)  # The volumes of one entry are unpickled consecutively.
def _remap_entry(cache: CaseCache, key: str) -> Volumes:
    def raise_deleted() -> tuple[Volumes, None]:
        raise FileNotFoundError(f"{cache.directory}: a cached case was deleted during training")

    return cache.get_volumes(key, raise_deleted)[0]
