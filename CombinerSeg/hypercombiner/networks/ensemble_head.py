"""The heads of an ensemble's members as one linear map, for inference."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from hypercombiner.networks.combiner import CombinerEnsemble, Head
from hypercombiner.networks.hypernetwork import RANK


class EnsembleHead:
    """Equals `CombinerEnsemble.compute_logits` under `head` or `none` conditioning, in batched products.

    It copies the members' weights, so it does not follow later changes to them.
    """

    def __init__(self, ensemble: CombinerEnsemble, modality: str) -> None:
        members = [ensemble.get_member(index) for index in range(len(ensemble.members))]
        branches = [member.get_branch(modality) for member in members]
        heads = [cast(Head, branch.generated) for branch in branches]
        self._base = torch.stack([torch.cat([head.weight, head.bias]) for head in heads])[:, None]
        self._base[:, 0, -1] += torch.stack([m.offsets[m.config.modalities.index(modality)] for m in members])
        self._layers: list[Callable[[Tensor], Tensor]] = []
        if hypernetworks := [branch.hypernetwork for branch in branches if branch.hypernetwork]:
            layers = zip(*(hypernetwork.coefficients for hypernetwork in hypernetworks), strict=True)
            directions = torch.stack([hypernetwork.directions for hypernetwork in hypernetworks]) / RANK
            self._layers = [*map(_stack_layers, layers), partial(_apply_linear, directions, self._base)]

    def compute_logits(self, features: Tensor, conditioning: Tensor) -> Tensor:
        """Map features (channel, voxel) and vectors (rule, 2^N) to logits (rule, voxel).

        Without conditioning, the result has one row for all rules.
        """
        member_count = len(self._base)
        parameters = (2 * conditioning - 1).expand(member_count, -1, -1) if self._layers else self._base
        for layer in self._layers:
            parameters = layer(parameters)
        parameters = parameters.transpose(0, 1) / member_count  # (rule, member, channel + 1)
        return torch.addmm(parameters[..., -1:].sum(1), parameters[..., :-1].flatten(1), features)


def _stack_layers(layers: tuple[nn.Module, ...]) -> Callable[[Tensor], Tensor]:
    """Return a function of (member, rule, channel) that applies each member's own layer."""
    if not (linear := [layer for layer in layers if isinstance(layer, nn.Linear)]):
        return layers[0].forward  # An activation has no parameters.
    weight, bias = torch.stack([x.weight.T for x in linear]), torch.stack([x.bias[None] for x in linear])
    return partial(_apply_linear, weight, bias)


def _apply_linear(weight: Tensor, bias: Tensor, values: Tensor) -> Tensor:
    return torch.baddbmm(bias, values, weight)
