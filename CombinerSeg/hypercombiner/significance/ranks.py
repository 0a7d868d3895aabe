"""Normalisation of a patch by its own values, independent of the image's scale and field of view."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def compute_ranks(images: Tensor, weights: Tensor) -> Tensor:
    """Return each pixel's weighted mid-rank, from 0 to 1, within its image (..., row, column)."""
    values = images.flatten(-2).contiguous()
    ordered, order = values.sort()
    below = F.pad(weights.expand_as(images).flatten(-2).gather(-1, order).cumsum(-1), (1, 0))
    low, high = (below.gather(-1, torch.searchsorted(ordered, values, right=side)) for side in (False, True))
    return ((low + high) / (2 * below[..., -1:])).view(images.shape)


class Standardise(nn.Module):
    """Scales each channel of each patch, or its ranks if `by_rank`, to zero mean and unit variance."""

    def __init__(self, *, by_rank: bool) -> None:
        super().__init__()
        self.by_rank = by_rank

    @override
    def forward(self, patches: Tensor) -> Tensor:
        if self.by_rank:
            patches = compute_ranks(patches, patches.new_ones(1))
        deviation, mean = torch.std_mean(patches, (-2, -1), correction=0, keepdim=True)
        return (patches - mean) / deviation.clamp(min=1e-12)
