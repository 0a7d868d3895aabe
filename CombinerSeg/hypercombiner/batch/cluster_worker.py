"""The worker side of a pool on a Dask cluster: GPU assignment, and the runner of the current run."""

import pickle
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
from distributed import get_worker

from hypercombiner.batch.jobs import Outcome, create_runner, run_job
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.utils.filesystem import acquire_lock

if TYPE_CHECKING:
    from hypercombiner.inference.runner import Runner

_case_lock = threading.Lock()  # All of a worker's threads work on one case at a time.
_runners: dict[str, "Runner"] = {}
_gpu_locks = ExitStack()


def load_models(run_id: str, pickled_config: bytes) -> None:
    with _case_lock:
        _get_runner(run_id, pickled_config)


def run_case(run_id: str, pickled_config: bytes, pickled_job_and_case: bytes) -> Outcome[Any]:
    import torch

    job, case = pickle.loads(pickled_job_and_case)
    with _case_lock:
        torch.set_num_threads(get_worker().state.nthreads)
        return run_job(job, _get_runner(run_id, pickled_config), case)


def release_models(run_id: str) -> None:
    """Free the run's models, and unlock the GPU if no other run uses it."""
    if _runners.pop(run_id, None):
        import torch

        torch.cuda.empty_cache()
    if not _runners:
        _gpu_locks.close()


def create_runner_on_free_gpu(config: InferenceConfig, locks: ExitStack) -> "Runner":
    """Use a GPU that no other worker has locked. If none is free, use the CPU unless `device` is "cuda"."""
    import torch

    if config.device == "cpu" or not torch.cuda.is_available():
        return create_runner(config)
    directory = Path(platformdirs.user_cache_dir("hypercombiner", appauthor=False))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for index in range(torch.cuda.device_count()):
        with suppress(TimeoutError):
            uuid = torch.cuda.get_device_properties(index).uuid
            locks.enter_context(acquire_lock(directory / f"gpu-{uuid}.lock"))
            return create_runner(replace(config, device=f"cuda:{index}"))
    return create_runner(replace(config, device="cpu") if config.device == "auto" else config)


def _get_runner(run_id: str, pickled_config: bytes) -> "Runner":
    """Reload the models for each new run, since their files may have changed."""
    if run_id not in _runners:
        release_models(next(iter(_runners), run_id))
        _runners[run_id] = create_runner_on_free_gpu(pickle.loads(pickled_config), _gpu_locks)
    return _runners[run_id]
