import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from distributed import Client

from hypercombiner.batch import cluster as cluster_module
from hypercombiner.batch import cluster_worker
from hypercombiner.batch.cluster import SchedulerError
from hypercombiner.batch.jobs import CaseSuccess
from hypercombiner.batch.pool import open_pool
from hypercombiner.errors import InputError
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.models.files import ModelFileError
from support.cli import run_rejected
from support.clusters import start_local_cluster
from support.tiny_models import TINY_MODELS, TINY_SIGNIFICANCE

CONFIG = InferenceConfig(TINY_MODELS, significance=TINY_SIGNIFICANCE)


def make_cases(*names):
    return [CohortCase(name, CaseFiles(Path(name))) for name in names]


def index_outcomes(outcomes):
    pairs = [(o.case.name, o.value if isinstance(o, CaseSuccess) else o.message) for o in outcomes]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def get_scheduler_problem(scheduler):
    with pytest.raises(SchedulerError) as caught, open_pool(CONFIG, scheduler):
        pass
    assert (caught.value.sources, caught.value.option) == ((scheduler,), "scheduler")
    return caught.value.problem


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_local_cluster(1, tmp_path_factory.mktemp("dask"), allowed_failures=1) as running:
        yield running


@pytest.mark.parametrize("on_cluster", [False, True])
def test_each_case_has_one_outcome_and_shares_the_models_but_no_state(on_cluster, request):
    def inspect_runner(runner, case):
        if case.name == "invalid":
            raise InputError("two patients:\n  ID 123456")
        if case.name == "large":
            raise MemoryError
        had_evidence, runner.evidence = hasattr(runner, "evidence"), case
        return id(runner.models), had_evidence

    address = request.getfixturevalue("cluster").scheduler_address if on_cluster else None
    with open_pool(CONFIG, address) as pool:
        outcomes = index_outcomes(pool.map_cases(inspect_runner, make_cases("a", "invalid", "large", "b")))
        outcomes |= index_outcomes(pool.map_cases(inspect_runner, make_cases("c")))
    expected = dict.fromkeys("abc", (outcomes["a"][0], False))
    assert outcomes == expected | {"invalid": "two patients:", "large": "MemoryError"}


def test_a_worker_gets_absolute_paths_and_one_case_at_a_time_and_is_released(cluster, tmp_path, monkeypatch):
    def return_paths(directory, _, case):
        return directory, case.files.dicom

    monkeypatch.chdir(tmp_path)
    pending = iter(make_cases("a", "b", "c"))
    with open_pool(CONFIG, cluster.scheduler_address) as pool:
        first = next(pool.map_cases(partial(return_paths, Path("out")), pending))
    assert first == CaseSuccess(make_cases("a")[0], (tmp_path / "out", tmp_path / "a"))
    assert list(pending) == make_cases("b", "c")
    with Client(cluster, set_as_default=False) as client:
        assert list(client.run(lambda: len(cluster_worker._runners)).values()) == [0]


def test_a_missing_model_is_rejected_before_any_case(cluster, phantom_files, tmp_path):
    (tmp_path / "cohort.csv").write_text(f"case,t2w\none,{phantom_files}/t2w.nii.gz\n")
    options = ["--scheduler", cluster.scheduler_address, "--model", "absent", "--out", tmp_path / "out"]
    error = run_rejected("batch", tmp_path / "cohort.csv", *options)
    assert (type(error), error.problem, Path(error.sources[-1]).name) == (ModelFileError, "missing", "absent")
    assert not (tmp_path / "out").exists()


def test_a_case_that_kills_every_worker_does_not_affect_the_others(cluster):
    def crash_on_one_case(_, case):
        return os._exit(1) if case.name == "crash" else "ok"

    with open_pool(CONFIG, cluster.scheduler_address) as pool:
        outcomes = index_outcomes(pool.map_cases(crash_on_one_case, make_cases("a", "crash", "b")))
    assert outcomes == {"a": "ok", "crash": "2 workers died on this case", "b": "ok"}


def test_a_cluster_without_workers_and_a_stopped_cluster_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "NO_WORKER_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(cluster_module, "CONNECT_TIMEOUT_SECONDS", 1)
    scheduler_file = str(tmp_path / "scheduler.json")
    with start_local_cluster(0, tmp_path, scheduler_file=scheduler_file) as empty_cluster:
        address = empty_cluster.scheduler_address
        assert get_scheduler_problem(scheduler_file) == "no_workers"
    assert get_scheduler_problem(address) == "unreachable"


def test_a_cluster_whose_workers_are_paused_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "NO_WORKER_TIMEOUT_SECONDS", 0)
    with start_local_cluster(1, tmp_path, memory_limit="1MB") as paused_cluster:
        while paused_cluster.scheduler.running:
            time.sleep(0.05)
        assert get_scheduler_problem(paused_cluster.scheduler_address) == "paused"


@pytest.mark.parametrize(
    ("scheduler", "problem"),
    [
        *((text, "address") for text in ["", "absent.json", "foo://x", "tcp://127.0.0.1", "127.0.0.1:99999"]),
        (__file__, "address"),
        ("tls://127.0.0.1:8786", "certificates"),
    ],
)
def test_an_unusable_address_is_rejected_without_connecting(scheduler, problem, monkeypatch):
    monkeypatch.setattr(cluster_module, "Client", lambda *_, **__: pytest.fail("a client was created"))
    assert get_scheduler_problem(scheduler) == problem


def test_the_error_without_dask_names_the_package_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, cluster_module.__name__)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match="pip install distributed") as caught:
        open_pool(CONFIG, "unused")
    assert caught.value.option == "scheduler"


@pytest.mark.parametrize(("requested", "fallback"), [("auto", "cpu"), ("cuda", "cuda")])
def test_each_simulated_gpu_is_assigned_to_one_worker(tmp_path, monkeypatch, requested, fallback):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_, **__: tmp_path / "cache")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr(cluster_worker, "create_runner", lambda config: config.device)
    assign = partial(cluster_worker.create_runner_on_free_gpu, InferenceConfig(device=requested))
    with ExitStack() as first, ExitStack() as others:
        assert [assign(first), assign(others), assign(others)] == ["cuda:0", "cuda:1", fallback]
        first.close()
        assert assign(others) == "cuda:0"
    assert not list((tmp_path / "cache").iterdir())
