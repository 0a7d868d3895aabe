"""Decorators that compile functions with numba on first use, and cache the machine code between runs.

numba's own cache has no checksum, ignores changes to a function's callees in other files, and can mix up
entries that two processes write at once. So numba only ever sees a private scratch directory. Its files are
kept between runs in an ArrayCache, with one checksummed and atomically written entry per signature.
"""

import logging
import sys
import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
import platformdirs

from hypercombiner.errors import FileAccessError
from hypercombiner.utils.cache import ArrayCache
from hypercombiner.utils.digest import compute_digest
from hypercombiner.utils.filesystem import create_scratch_directory

logger = logging.getLogger(__name__)

# Index casts for inner loops: an unsigned index skips numba's check for negative indices.
unsigned, signed = cast(Callable[[int], int], np.uintp), cast(Callable[[int], int], np.intp)

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_COMPILE_LOCK = threading.Lock()


def jit_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile an entry point that Python calls with positional arguments. It releases the GIL."""
    # Hash the sources at import: by the first call, the files may no longer match the loaded code.
    source_digests = [_hash_sources(directory) for directory in sorted(_find_source_directories(function))]
    digest = compute_digest(function.__module__, function.__name__, source_digests)
    dispatchers: dict[Hashable, Any] = {}

    @wraps(function)
    def call_kernel(*arguments: Any) -> Any:
        if (type_key := _get_type_key(arguments)) not in dispatchers:
            signature = tuple(map(numba.typeof, arguments))
            with _COMPILE_LOCK:
                dispatchers[type_key] = _load_or_compile(function, signature, digest)
        return dispatchers[type_key](*arguments)

    return cast(F, call_kernel)


def jit_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only compiled code calls. It is cached as part of each calling kernel."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def jit_reduction[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper whose floating-point sums may be reordered, so that LLVM can vectorise them."""
    return cast(F, numba.njit(no_cpython_wrapper=True, fastmath={"reassoc"}, **_OPTIONS)(function))


def _get_type_key(value: object) -> object:
    """Identify the numba type of `value`. numba.typeof holds the GIL too long to run on every call."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    return (type(value), *map(_get_type_key, value)) if isinstance(value, tuple) else type(value)


def _find_source_directories(function: Any) -> set[Path]:
    """Return the directories of the module of `function` and of all helpers that it imports, recursively."""
    helpers = [value for value in function.__globals__.values() if numba.extending.is_jitted(value)]
    imported = [helper.py_func for helper in helpers if helper.__module__ != function.__module__]
    return {Path(function.__code__.co_filename).parent}.union(*map(_find_source_directories, imported))


@cache
def _hash_sources(directory: Path) -> str:
    return compute_digest(Path(__file__), sorted(directory.glob("*.py")))


@cache
def _load_or_compile(function: Any, signature: tuple[Any, ...], source_digest: str) -> Any:
    """Return a numba dispatcher for `signature`. A cache that is unusable costs only compilation time."""
    key = compute_digest(source_digest, str(signature), numba.__version__, sys.version)
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("hypercombiner", appauthor=False)
    kernel_cache = ArrayCache(Path(root) / "kernels")  # Private to its owner: numba unpickles the contents.
    dispatcher = uncached = numba.njit(nogil=True, **_OPTIONS)(function)
    try:
        with create_scratch_directory() as scratch:
            for name, content in (kernel_cache.load_entry(key) or {}).items():
                (scratch / name).parent.mkdir(exist_ok=True)
                (scratch / name).write_bytes(content.data)
            # numba reads CACHE_DIR when it creates a dispatcher. Other users of numba keep their setting.
            previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(scratch)
            try:
                dispatcher = numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
            finally:
                numba.config.CACHE_DIR = previous
            if Path(dispatcher.stats.cache_path).parent != scratch:
                return uncached  # numba fell back to another directory, whose contents are unverified.
            dispatcher.compile(signature)
            if dispatcher.stats.cache_misses:
                logger.debug("Compiled %s.%s.", function.__module__, function.__name__)
                files = {path.relative_to(scratch).as_posix(): path for path in scratch.glob("*/*.nb[ic]")}
                kernel_cache.save_entry(key, {name: np.fromfile(files[name], np.uint8) for name in files})
    except (OSError, FileAccessError, RuntimeError) as error:  # RuntimeError: numba found no directory.
        logger.debug("The kernel cache is unavailable: %s", error)
    return dispatcher if dispatcher.signatures else uncached
