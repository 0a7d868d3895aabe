"""Network weights as a function of the rule (section 4.2.4 of the paper)."""

from typing import override

import torch
from torch import Tensor, nn

WIDTH = 64
RANK = 8


class Hypernetwork(nn.Module):
    """Generates every weight of a target network as a base weight plus a low-rank offset.

    The four layers are the paper's. Generating the weights directly from 64 units would take 18 million
    parameters for its U-Net, so the last layer gives `RANK` coefficients of learnt directions instead.
    """

    def __init__(self, conditioning_size: int, target: nn.Module) -> None:
        super().__init__()
        self.coefficients = nn.Sequential()
        for in_features in (conditioning_size, WIDTH, WIDTH):
            self.coefficients.extend([nn.Linear(in_features, WIDTH), nn.ReLU()])
        self.coefficients.extend([nn.Linear(WIDTH, RANK), nn.Tanh()])
        for layer in self.coefficients:
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight, a=0.5)  # This makes rules differ from the first step.
        self.directions = nn.Parameter(torch.zeros(RANK, sum(p.numel() for p in target.parameters())))

    @override
    def forward(self, conditioning: Tensor, target: nn.Module) -> dict[str, Tensor]:
        """Map conditioning vectors (..., 2^N) to the weights (..., *shape) of `target`, by name."""
        base = dict(target.named_parameters())
        offsets = self.coefficients(2 * conditioning - 1) @ self.directions / RANK
        parts = offsets.split([weight.numel() for weight in base.values()], dim=-1)
        return {
            name: weight + part.unflatten(-1, weight.shape)
            for (name, weight), part in zip(base.items(), parts, strict=True)
        }
