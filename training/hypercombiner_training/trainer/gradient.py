"""The gradient of one training step, accumulated over micro-batches and processes."""

import logging
import math
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hypercombiner.networks.device import has_bfloat16
from hypercombiner_training.trainer.distributed import all_reduce_sum, get_world_size
from hypercombiner_training.trainer.schedule import Schedule

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

logger = logging.getLogger(__name__)


class GradientAccumulator:
    """Back-propagates `task`, a module that maps a micro-batch to its loss."""

    def __init__(self, task: nn.Module, schedule: Schedule) -> None:
        self.task, self.schedule, self.device = task, schedule, next(task.parameters()).device
        self.use_bfloat16 = schedule.mixed_precision and has_bfloat16(self.device)
        if get_world_size() > 1:
            self.task = DistributedDataParallel(task, broadcast_buffers=False, find_unused_parameters=True)

    def autocast_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16)

    def compute_gradient(self, step: int, parts: list[tuple[object, int]]) -> float:
        """Store the mean gradient over all processes' parts in the parameters, and return the mean loss.

        `parts` holds this process's micro-batches, each with its seed for dropout. For some patch sizes, the
        native bfloat16 kernels of a CPU return a non-finite gradient of a finite loss. That step is then
        repeated in float32, which is also used for all later steps.
        """
        update_norms = step < self.schedule.freeze_norms_at * self.schedule.steps
        for module in self.task.modules():
            module.training = update_norms or not isinstance(module, BATCH_NORMS)
        if self.use_bfloat16 and self.device.type == "cpu":
            initial_buffers = [(buffer, buffer.clone()) for buffer in self.task.buffers()]
            loss = self._accumulate_parts(parts)
            gradients = [weight.grad for weight in self.task.parameters() if weight.grad is not None]
            if nn.utils.get_total_norm(gradients).isfinite() or not math.isfinite(loss):
                return loss
            logger.warning("The bfloat16 gradient is not finite at step %d; continuing in float32.", step)
            self.use_bfloat16 = False
            self.task.zero_grad()
            for buffer, initial in initial_buffers:
                buffer.copy_(initial)
        return self._accumulate_parts(parts)

    def _accumulate_parts(self, parts: list[tuple[object, int]]) -> float:
        """Back-propagate each part, and move the batch-norm statistics by the mean of all parts' updates."""
        task, part_count = self.task, self.schedule.parts
        norms = [module for module in task.modules() if isinstance(module, BATCH_NORMS) and module.training]
        buffers = [buffer for norm in norms if part_count > 1 for buffer in norm.buffers()]
        statistics = [(buffer, buffer.clone(), torch.zeros_like(buffer)) for buffer in buffers]
        total_loss = torch.zeros((), device=self.device)
        for number, (batch, seed) in enumerate(parts, 1):
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            no_sync = task.no_sync if isinstance(task, DistributedDataParallel) else nullcontext
            with no_sync() if number < len(parts) else nullcontext():  # Only the last part synchronises.
                with self.autocast_precision():
                    loss = task(batch)
                (loss / len(parts)).backward()
            total_loss += loss.detach()
            for buffer, initial, update in statistics:
                update += buffer - initial
                buffer.copy_(initial)
        for buffer, _, update in statistics:
            buffer += (all_reduce_sum(update) / part_count).to(buffer.dtype)
        return all_reduce_sum(total_loss).item() / part_count
