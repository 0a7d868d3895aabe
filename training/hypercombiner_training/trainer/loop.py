"""The training loop of all segmentation networks. It is independent of images and rules.

Each micro-batch has its own seed, so the result depends neither on interruptions nor on the number of
processes and loader workers.
"""

import multiprocessing
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from statistics import fmean
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange

from hypercombiner.data.volume import Array
from hypercombiner.errors import InputError, InvalidValueError
from hypercombiner_training.trainer.checkpoint import Checkpoint
from hypercombiner_training.trainer.descent import run_descent
from hypercombiner_training.trainer.distributed import all_reduce_sum, get_rank, get_world_size
from hypercombiner_training.trainer.gradient import GradientAccumulator
from hypercombiner_training.trainer.schedule import Schedule

MAX_GRADIENT_NORM = 2.0
PREVIEW_BATCH_COUNT = 4

type Sampler[B] = Callable[[int, np.random.Generator], B]
"""Returns a batch of the given size that depends only on the generator. Loader workers unpickle it."""


class Task[B](nn.Module, ABC):
    """A network and its loss, for batches of type `B`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @override
    @abstractmethod
    def forward(self, batch: B) -> Tensor:
        """Return the loss."""

    def render_preview(self, batch: B) -> Array | None:
        """Return an image of the network's prediction: (row, column, RGB), from 0 to 1."""
        return None

    def get_lr_multiplier(self, parameter_name: str) -> float:
        return 1

    def to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(next(self.network.parameters()).device)


@dataclass(frozen=True)
class _MicroBatches[B](Dataset[tuple[B, int]]):
    """Maps (step, part) to a micro-batch and its seed for dropout."""

    sampler: Sampler[B]
    schedule: Schedule

    @override
    def __getitem__(self, step_and_part: tuple[int, int]) -> tuple[B, int]:
        rng = np.random.default_rng([self.schedule.seed, *step_and_part])
        return self.sampler(self.schedule.batch // self.schedule.parts, rng), int(rng.integers(2**63))


@dataclass(frozen=True)
class Loop:
    schedule: Schedule
    checkpoint: Checkpoint
    log_directory: Path
    """The directory for TensorBoard's event files."""
    worker_count: int = 0
    """The number of processes that sample batches."""

    def fit[B](self, task: Task[B], sampler: Sampler[B], held_out: Sampler[B] | None = None) -> None:
        """Train `task`, resuming from the checkpoint if it exists. `held_out` batches are only logged."""
        schedule, network, is_main = self.schedule, task.network, get_rank() == 0
        get_rate = schedule.get_learning_rate
        optimisers = schedule.build_optimisers(network, task.get_lr_multiplier)
        start = self.checkpoint.restore_state(network, optimisers)
        if all_reduce_sum(task.to_tensor(np.array(start))) != start * get_world_size():
            reason = f"{self.checkpoint.path} differs between machines; it must be on a shared disk"
            raise InputError(reason, option="output_directory")
        accumulator, part_count = GradientAccumulator(task, schedule), len(get_local_parts(schedule))
        batches = self._load_batches(sampler, start, type(task).__module__)

        def compute_gradient(step: int) -> float:
            return accumulator.compute_gradient(step, list(islice(batches, part_count)))

        options = {"initial": start, "total": schedule.steps, "mininterval": 2, "disable": not is_main}
        should_log, recent_losses = is_main and start < schedule.steps, deque[float](maxlen=100)
        with (
            trange(start, schedule.steps, desc=self.log_directory.name, unit="step", **options) as steps,
            SummaryWriter(self.log_directory, purge_step=start) if should_log else nullcontext() as writer,
        ):
            updates = run_descent(network, compute_gradient, optimisers, get_rate, steps, MAX_GRADIENT_NORM)
            for step, loss in updates:
                if not writer:
                    continue
                recent_losses.append(loss)
                steps.set_postfix(loss=f"{fmean(recent_losses):.3f}", refresh=False)
                writer.add_scalar("loss/training", loss, step)
                writer.add_scalar("learning rate", get_rate(step), step)
                if step + 1 == schedule.steps or (step + 1) % schedule.checkpoint_every == 0:
                    if held_out:
                        dataset = _MicroBatches(held_out, schedule)
                        _log_held_out(writer, step, task, dataset, accumulator.autocast_precision())
                    writer.flush()
                    self.checkpoint.save_state(step + 1, network, optimisers)
        network.eval()

    def _load_batches[B](self, sampler: Sampler[B], start: int, preload: str) -> Iterator[tuple[B, int]]:
        """Start the loader. The module `preload` is imported once for all workers, where that is possible."""
        context = None
        if self.worker_count:  # Forking this process could deadlock a worker, because it has threads.
            context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
            context.set_forkserver_preload([preload])
        keys = product(range(start, self.schedule.steps), get_local_parts(self.schedule))
        dataset = _MicroBatches(sampler, self.schedule)
        options = {"num_workers": self.worker_count, "multiprocessing_context": context}
        return iter(DataLoader(dataset, None, sampler=keys, collate_fn=tuple, **options))  # type: ignore[arg-type]


def get_local_parts(schedule: Schedule) -> range:
    """Return the indices of the micro-batches of each step that this process computes."""
    if schedule.parts % (count := get_world_size()):
        reason = f"schedule.parts is {schedule.parts}, but {count} processes need a multiple of {count}"
        raise InvalidValueError(f"{reason} that divides schedule.batch", name="schedule.parts", option="set")
    return range(get_rank(), schedule.parts, count)


@torch.no_grad()
def _log_held_out[B](
    writer: SummaryWriter, step: int, task: Task[B], dataset: _MicroBatches[B], precision: torch.autocast
) -> None:
    """Log the loss and the previews of the same few held-out batches at every checkpoint."""
    task.network.eval()
    batches = [dataset[index, 0][0] for index in range(PREVIEW_BATCH_COUNT)]
    with precision:
        writer.add_scalar("loss/held out", fmean(float(task(batch)) for batch in batches), step)
    for index, batch in enumerate(batches):
        if (preview := task.render_preview(batch)) is not None:
            writer.add_image(f"held out/{index}", preview, step, dataformats="HWC")
