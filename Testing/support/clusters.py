"""A Dask cluster that only this machine can reach."""

import logging

from distributed import Nanny, Scheduler, SpecCluster, Worker

LOOPBACK_ONLY = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def start_local_cluster(worker_count, directory, memory_limit=0, **scheduler):
    """Start single-threaded worker processes, which their nannies restart if they die.

    With a `memory_limit`, the workers run in this process, so that no nanny kills them for exceeding it.
    """
    options = {
        "nthreads": 1,
        "memory_limit": memory_limit,
        "local_directory": str(directory),
        "silence_logs": logging.FATAL,
    }
    return SpecCluster(
        {
            name: {"cls": Worker if memory_limit else Nanny, "options": LOOPBACK_ONLY | options}
            for name in range(worker_count)
        },
        {"cls": Scheduler, "options": LOOPBACK_ONLY | {"port": 0} | scheduler},
        silence_logs=logging.FATAL,
    )
