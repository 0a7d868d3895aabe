"""Process-group helpers that work both under `torchrun` and in a single process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed as dist

TIMEOUT = timedelta(hours=4)  # One process may still be loading the cohort while another waits.


@contextmanager
def join_process_group(device: torch.device) -> Iterator[torch.device]:
    """Join the process group that `torchrun` configured, if any, and yield this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank. Only rank 0 reports progress and writes files other than the cache."""
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """Sum `values` over all processes, in place."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values
