"""Pools run a job on many cases, loading the models once per process."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from hypercombiner.batch.jobs import Job, Outcome, create_runner, run_job
from hypercombiner.errors import InputError
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.cohort_case import CohortCase

if TYPE_CHECKING:
    from hypercombiner.inference.runner import Runner


class Pool(Protocol):
    def map_cases[T](self, job: Job[T], cases: Iterable[CohortCase]) -> Iterator[Outcome[T]]:
        """Yield one outcome per case, in order of completion. Each process runs one case at a time."""


@dataclass(frozen=True)
class LocalPool:
    runner: "Runner"

    def map_cases[T](self, job: Job[T], cases: Iterable[CohortCase]) -> Iterator[Outcome[T]]:
        return (run_job(job, self.runner, case) for case in cases)


def open_pool(config: InferenceConfig, scheduler: str | None = None) -> AbstractContextManager[Pool]:
    """Open a pool in this process or on a Dask cluster. A bad model or device raises before any case runs."""
    if scheduler is None:
        return nullcontext(LocalPool(create_runner(config)))
    try:
        from hypercombiner.batch.cluster import connect_cluster
    except ModuleNotFoundError as error:
        reason = f"running on a cluster requires Dask; install it with `pip install distributed` ({error})"
        raise InputError(reason, option="scheduler") from None
    return connect_cluster(scheduler, config)
