"""Segmentation losses and distillation targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Teachers:
    """An ensemble to distil. `weight` is the fraction of each target that its mean prediction supplies."""

    networks: Sequence[nn.Module] = ()
    weight: float = 0

    @torch.no_grad()
    def soften_target(self, target: Tensor, predict: Callable[[nn.Module], Tensor]) -> Tensor:
        if not self.networks:
            return target
        return target.lerp(torch.stack([predict(network) for network in self.networks]).mean(0), self.weight)


def compute_soft_dice(predicted: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Return the soft Dice coefficient over the last axis."""
    return (2 * (predicted * target).sum(-1) + smoothing) / (predicted.sum(-1) + target.sum(-1) + smoothing)


def compute_lesion_loss(logits: Tensor, target: Tensor, entropy_weight: float) -> Tensor:
    """Return the paper's Equation 3 for (level, voxel) logits.

    As in nnU-Net's deep supervision, each coarser level has half the weight of the level before it.
    """
    entropy = F.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none")
    dice = compute_soft_dice(logits.sigmoid(), target, smoothing=10)
    losses = entropy_weight * entropy.sum(-1) / max(logits.shape[-1], 1) + 1 - dice
    level_weights = 0.5 ** torch.arange(len(logits), device=logits.device)
    return (losses * level_weights).sum() / level_weights.sum()
