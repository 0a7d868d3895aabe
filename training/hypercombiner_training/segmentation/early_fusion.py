"""The paper's early-fusion baseline (section 4.2.2): one network for all images, and therefore no rule.

It exists only for comparison. The engine rejects it, because it has no per-modality evidence.
"""

from collections.abc import Mapping
from typing import Literal, override

import numpy as np
from torch import Tensor, nn

from hypercombiner.data.volume import Array
from hypercombiner.models.cards import LesionCard
from hypercombiner.networks.combiner import CombinerConfig, Head


class FusionCard(LesionCard):
    kind: Literal["fusion"] = "fusion"  # type: ignore[assignment]


class FusionNet(nn.Module):
    def __init__(self, config: CombinerConfig) -> None:
        super().__init__()
        self.config = config
        self.trunk = config.build_backbone(images=len(config.modalities))
        self.head = Head(self.trunk.config.feature_count)

    @override
    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.trunk(images))
        return logits.float()

    def stack_inputs(self, inputs: Mapping[str, Array]) -> Array:
        """Stack each modality's image channel, then any zone channels. A missing image is all zeros."""
        first = next(iter(inputs.values()))
        images = [inputs[name][:1] if name in inputs else 0 * first[:1] for name in self.config.modalities]
        return np.concatenate([*images, first[1:]])
