"""The client side of a pool on a Dask cluster."""

import io
import json
import pickle
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import cloudpickle
from distributed import Client, Future, KilledWorker, Security, wait
from distributed.comm.addressing import get_address_host_port
from distributed.comm.core import CommClosedError

from hypercombiner.batch import cluster_worker
from hypercombiner.batch.jobs import CaseFailure, Job, Outcome, summarize_error
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.cohort_case import CohortCase

CONNECT_TIMEOUT_SECONDS = 10
NO_WORKER_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 1


class SchedulerError(InputError):
    """The Dask cluster cannot be used."""

    problem: Literal["address", "certificates", "unreachable", "no_workers", "paused", "lost", "other"]
    option: str | None = "scheduler"


class ClusterPool:
    """Sends each worker one case at a time. Dask reassigns the case of a worker that dies."""

    def __init__(self, client: Client, name: str, config: InferenceConfig) -> None:
        self.client, self.name = client, name
        self.run_id, self.pickled_config = secrets.token_hex(8), _pickle_portably(config)

    def load_models(self) -> None:
        """Load the models on one worker, to validate them. The others load them with their first case."""
        with self._translate_errors():
            future = self._submit_task(cluster_worker.load_models)
            while not self._poll_futures([future]):
                pass
            future.result()
            future.release()

    def map_cases[T](self, job: Job[T], cases: Iterable[CohortCase]) -> Iterator[Outcome[T]]:
        pending, running = iter(cases), dict["Future[Any]", CohortCase]()
        with self._translate_errors():
            while True:
                for case in islice(pending, max(self._wait_for_workers() - len(running), 0)):
                    running[self._submit_task(cluster_worker.run_case, _pickle_portably((job, case)))] = case
                if not running:
                    return
                for future in self._poll_futures(list(running)):
                    case = running.pop(future)
                    try:
                        outcome = replace(future.result(), case=case)
                    except KilledWorker as error:
                        outcome = CaseFailure(case, f"{error.allowed_failures + 1} workers died on this case")
                    future.release()
                    yield outcome

    def _submit_task(self, task: Callable[..., Any], *arguments: bytes) -> "Future[Any]":
        return self.client.submit(task, self.run_id, self.pickled_config, *arguments, pure=False)

    def _poll_futures(self, futures: "list[Future[Any]]") -> "list[Future[Any]]":
        """Return the futures that finish within one poll interval, after which the workers may differ."""
        with suppress(TimeoutError), self.client.as_current():
            wait(futures, POLL_INTERVAL_SECONDS, return_when="FIRST_COMPLETED")
        if not (done := [future for future in futures if future.done()]):
            self._wait_for_workers()
        return done

    def _wait_for_workers(self) -> int:
        """Return the number of active workers, once it is at least 1."""
        deadline = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
        while True:
            if (scheduler := self.client.scheduler) is None:
                raise CommClosedError
            workers = self.client.sync(scheduler.identity)["workers"].values()
            if count := sum(map(_is_active, workers)):
                return count
            if time.monotonic() > deadline:
                reason = f"the cluster has had no active worker for {NO_WORKER_TIMEOUT_SECONDS} s"
                reason += "; its workers are paused, so raise their --memory-limit" if workers else ""
                raise SchedulerError(reason, problem="paused" if workers else "no_workers")
            time.sleep(POLL_INTERVAL_SECONDS)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Attribute every exception to the cluster, since a job's own errors arrive as values."""
        with add_error_context(self.name):
            try:
                yield
            except InputError:
                raise
            except (CancelledError, CommClosedError):
                reason = "the connection to the scheduler was lost; run the command again to resume"
                raise SchedulerError(reason, problem="lost") from None
            except Exception as error:
                raise SchedulerError(summarize_error(error), problem="other") from None


@contextmanager
def connect_cluster(scheduler: str, config: InferenceConfig) -> Iterator[ClusterPool]:
    with add_error_context(scheduler):
        address = _resolve_address(scheduler)
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, RuntimeError) as error:
            reason = f"cannot connect to the Dask scheduler: {summarize_error(error)}"
            raise SchedulerError(reason, problem="unreachable") from None
    with client:
        pool = ClusterPool(client, scheduler, config)
        try:
            pool.load_models()
            yield pool
        finally:
            with suppress(Exception):  # The cluster may have shut down.
                client.run(cluster_worker.release_models, pool.run_id, on_error="ignore")


def _resolve_address(scheduler: str) -> str:
    """Return the address that `scheduler` is, or that its scheduler file contains.

    It is validated here, because a Dask client that starts with an invalid address cannot be closed.
    """
    try:
        path = Path(scheduler)
        address: str = json.loads(path.read_bytes())["address"] if path.is_file() else scheduler
        host, port = get_address_host_port(address)
    except (OSError, ValueError, LookupError, TypeError, ImportError):
        host, port = "", 0
    if not (host and 0 < port < 2**16):
        reason = "the scheduler must be an address, such as tcp://host:8786, or a scheduler file"
        raise SchedulerError(reason, problem="address")
    if address.startswith(("tls:", "wss:")) and not Security().get_connection_args("client")["ssl_context"]:
        reason = "a TLS address requires certificates; set distributed.comm.tls in Dask's configuration"
        raise SchedulerError(reason, problem="certificates")
    return address


def _is_active(worker: dict[str, Any]) -> bool:
    """Dask pauses a worker that is low on memory. It finishes its case, but may never start another."""
    return worker["status"] != "paused" or bool(worker["metrics"].get("task_counts", {}).get("executing"))


class _AbsolutePathPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: object) -> Any:
        return (Path, (str(item.absolute()),)) if isinstance(item, Path) else super().reducer_override(item)


def _pickle_portably(item: object) -> bytes:
    """Make paths absolute, since a worker has its own working directory.

    Sending bytes also keeps the scheduler from importing the engine.
    """
    _AbsolutePathPickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
    return stream.getvalue()
