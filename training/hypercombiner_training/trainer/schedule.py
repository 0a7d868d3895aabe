"""The optimisation schedule of a recipe, and the Muon optimiser."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, Self, override

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from hypercombiner.utils.settings import Settings


class Schedule(Settings):
    steps: PositiveInt
    batch: int = Field(ge=1, le=4096)
    """The number of samples per step, over all processes."""
    parts: PositiveInt = 1
    """The number of equal micro-batches per step. They are divided among the processes."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 3e-3
    weight_decay: float = Field(0.05, ge=0)
    freeze_norms_at: float = Field(0.7, ge=0, le=1)
    """The fraction of steps after which batch norms use running statistics. Small batches are noisy."""
    mixed_precision: bool = True
    checkpoint_every: PositiveInt = 200
    seed: int = Field(0, ge=0, lt=2**63)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.batch % self.parts:
            raise ValueError(f"batch ({self.batch}) must be a multiple of parts ({self.parts})")
        return self

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate under a short linear warm-up and a cosine decay."""
        progress = step / self.steps
        return self.learning_rate * min(0.05 + progress / 0.03, 1) * (1 + math.cos(math.pi * progress)) / 2

    def build_optimisers(self, network: nn.Module, get_multiplier: Callable[[str], float]) -> list[Optimizer]:
        """Group the parameters by optimiser, weight decay and learning-rate multiplier.

        Only convolution kernels have weight decay. `get_multiplier` takes a parameter's name.
        """
        groups: dict[type[AdamW | Muon], dict[tuple[float, float], dict[str, Any]]] = defaultdict(dict)
        for name, weight in network.named_parameters():
            is_kernel = weight.ndim >= 4
            optimiser = Muon if self.optimiser == "muon" and is_kernel and weight.shape[-1] == 3 else AdamW
            decay, multiplier = self.weight_decay * is_kernel, get_multiplier(name)
            new_group = {"params": [], "weight_decay": decay, "lr_multiplier": multiplier}
            groups[optimiser].setdefault((decay, multiplier), new_group)["params"].append(weight)
        return [optimiser(list(by_options.values())) for optimiser, by_options in groups.items()]


class Muon(Optimizer):
    """Orthogonalised Nesterov momentum, scaled to the size of an AdamW update.

    `torch.optim.Muon` accepts only matrices, and computes in bfloat16, which many processors lack.
    """

    def __init__(self, groups: list[dict[str, object]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @override
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                nesterov = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
                update = _orthogonalise_matrix(nesterov.flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.reshape(weight.shape), alpha=-0.2 * group["lr"] * max(update.shape) ** 0.5)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1 with five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
