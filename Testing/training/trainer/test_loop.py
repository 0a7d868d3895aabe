import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from hypercombiner.errors import InvalidValueError
from hypercombiner_training.trainer import gradient, loop
from hypercombiner_training.trainer.checkpoint import Checkpoint, CheckpointError
from hypercombiner_training.trainer.descent import DivergedError
from hypercombiner_training.trainer.schedule import Muon, Schedule
from support.tiny_cohort import Trainer, write_cohort

CHECKPOINT = "lesions-checkpoint.safetensors"
SINGLE_THREADED = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Two cases lack DWI, so that some micro-batches leave a branch unused."""
    directory = write_cohort(tmp_path_factory.mktemp("cohort"), 4)
    (directory / "p0/dwi.nii").unlink()
    (directory / "p1/dwi.nii").unlink()
    return directory


@pytest.fixture
def train(tmp_path, cohort):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The rounding of sums depends on the thread count.
    yield Trainer(tmp_path, cohort)
    torch.set_num_threads(thread_count)


def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_run_with_workers(train, tmp_path, capsys):
    schedule = "schedule={steps=24, checkpoint_every=2, optimiser='muon', augmentation='scanner'}"
    command = [sys.executable, "-m", "hypercombiner_training", *train.build_arguments(schedule, out="killed")]
    with subprocess.Popen(command, env=SINGLE_THREADED, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed" / CHECKPOINT).exists():
            time.sleep(0.005)
        process.kill()
    with safe_open(tmp_path / "killed" / CHECKPOINT, "pt") as file:
        completed_steps = int(file.metadata()["step"])
    assert 0 < completed_steps < 24

    error = train.run_rejected(schedule, "schedule.seed=1", out="killed")
    assert (type(error), error.problem, error.option) == (CheckpointError, "run", "output_directory")
    assert train(schedule, out="killed") == 0
    assert f"| {completed_steps}/24" in capsys.readouterr().err.split("step/s")[0]
    assert train(schedule, "--workers=1", out="uninterrupted") == 0
    for name in (CHECKPOINT, "lesions.safetensors"):
        weights = [load_file(tmp_path / out / name) for out in ("killed", "uninterrupted")]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_torchrun_processes_match_one_process_at_the_same_total_batch(train, tmp_path):
    changes = "schedule={steps=6, batch=2, parts=2}", "model.network.shared=false"
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    arguments = ["-m", "hypercombiner_training", *train.build_arguments(*changes, out="two")]
    environment = SINGLE_THREADED | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *address, *arguments], env=environment, check=True, timeout=600)
    assert train(*changes, out="one") == 0
    torch.testing.assert_close(*(load_file(tmp_path / out / CHECKPOINT) for out in ("two", "one")))
    assert (tmp_path / "two/lesions.md").exists()


def test_the_part_count_must_be_a_multiple_of_the_process_count(train, monkeypatch):
    monkeypatch.setattr(loop, "get_world_size", lambda: 2)
    error = train.run_rejected()
    assert (type(error), error.name, error.option) == (InvalidValueError, "schedule.parts", "set")


def test_a_damaged_checkpoint_is_rejected(train, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / CHECKPOINT).write_bytes(b"truncated")
    error = train.run_rejected()
    assert (type(error), error.problem) == (CheckpointError, "damaged")
    assert CHECKPOINT in str(error)


def test_a_diverging_loss_stops_the_run(train, tmp_path):
    error = train.run_rejected("schedule.learning_rate=1e9")
    assert (type(error), error.step) == (DivergedError, 1)
    assert not (tmp_path / "out/lesions.safetensors").exists()


class NanGradientTask(loop.Task):
    """Has a finite loss, but a NaN gradient whenever its linear layer computes in one of `dtypes`."""

    def __init__(self, dtypes):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)))
        self.dtypes, self.used_dtypes = dtypes, []

    def forward(self, batch):
        output = self.network(self.to_tensor(batch))
        self.used_dtypes.append(output.dtype)
        if output.dtype in self.dtypes:
            output.register_hook(lambda values: values * torch.nan)
        return output.float().square().mean()


@pytest.fixture
def fit_task(tmp_path, monkeypatch):
    """Return a function that trains a NanGradientTask for three steps, as on a CPU with bfloat16."""
    monkeypatch.setattr(gradient, "has_bfloat16", lambda device: True)

    def fit_with_options(name, dtypes, **options):
        schedule, task = Schedule(steps=3, batch=8, **options), NanGradientTask(dtypes)
        trainer = loop.Loop(schedule, Checkpoint(tmp_path / name), tmp_path / "curves")
        trainer.fit(task, lambda size, rng: rng.standard_normal((size, 3), np.float32))
        return task

    return fit_with_options


@pytest.mark.parametrize("parts", [1, 2])
def test_a_non_finite_bfloat16_gradient_falls_back_to_float32(fit_task, parts, caplog):
    task = fit_task("mixed", [torch.bfloat16], parts=parts)
    expected = fit_task("float32", [], parts=parts, mixed_precision=False)
    assert task.used_dtypes == [torch.bfloat16] * parts + [torch.float32] * 3 * parts
    torch.testing.assert_close(task.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_finite_bfloat16_gradient_keeps_mixed_precision(fit_task):
    assert fit_task("mixed", []).used_dtypes == [torch.bfloat16] * 3


def test_a_gradient_that_is_also_non_finite_in_float32_stops_the_run(fit_task):
    with pytest.raises(DivergedError) as caught:
        fit_task("mixed", [torch.bfloat16, torch.float32])
    assert caught.value.step == 0


def test_muon_matches_the_pytorch_implementation():
    torch.manual_seed(0)
    kernel = torch.randn(8, 4, 3, 3, requires_grad=True)
    matrix, initial = kernel.detach().flatten(1).clone().requires_grad_(), kernel.detach().flatten(1).clone()
    optimiser = Muon([{"params": [kernel], "lr": 0.1, "weight_decay": 0.05}])
    reference = torch.optim.Muon([matrix], 0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimiser.step()
        reference.step()
    # The reference computes in bfloat16.
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - initial).norm()
