"""The Combiner and the HyperCombiner (sections 3.2 and 3.3 of the paper): one lesion map per modality.

The rule that fuses the maps is not part of the network. A HyperCombiner receives it as a conditioning vector:
the rule's values at the 2^N corners of the input cube.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal, cast, override

import torch
from torch import Tensor, nn
from torch.func import functional_call

from hypercombiner.data.modalities import IMAGES
from hypercombiner.networks.dynunet import DynUNet, DynUNetConfig
from hypercombiner.networks.hypernetwork import Hypernetwork
from hypercombiner.networks.unet import UNet, UNetConfig

PRIOR_LOGIT = -4.0  # Lesions are rare, and starting from this prior shortens training.


@dataclass(frozen=True)
class CombinerConfig:
    """The architecture of a lesion network. The defaults are the paper's Combiner."""

    modalities: tuple[str, ...] = ("t2w", "dwi", "adc")
    conditioning: Literal["none", "head", "full"] = "none"
    """The weights that the hypernetwork generates from the rule."""
    shared: bool = True
    """Whether all modalities use the same weights."""
    sees_zones: bool = False
    """Whether the masks of the two zones are additional input channels."""
    unet: UNetConfig = field(default_factory=UNetConfig)
    unets: dict[str, UNetConfig] = field(default_factory=dict)
    """Backbones for individual modalities, which override `unet` and `dynunet`."""
    dynunet: DynUNetConfig | None = None
    """A backbone that overrides `unet`."""

    def __post_init__(self) -> None:
        if not self.modalities or len(set(self.modalities)) < len(self.modalities):
            raise ValueError(f"modalities must be a nonempty list of distinct names, not {self.modalities}")
        if unknown := [name for name in self.modalities if name not in IMAGES]:
            raise ValueError(f"the modality {unknown[0]!r} is not one of {', '.join(IMAGES)}")
        if self.unets and (self.shared or not set(self.unets) <= set(self.modalities)):
            raise ValueError("unets needs shared = false, and may name only the network's modalities")

    def build_backbone(self, branch: str = "", images: int = 1) -> UNet | DynUNet:
        """Return an untrained trunk for `branch` whose input has `images` image channels."""
        channels, config = images + 2 * self.sees_zones, self.unets.get(branch, self.dynunet or self.unet)
        return UNet(channels, config) if isinstance(config, UNetConfig) else DynUNet(channels, config)


class Branch(nn.Module):
    """One modality's network: a `fixed` part, and a `generated` part whose weights depend on the rule."""

    def __init__(self, config: CombinerConfig, name: str) -> None:
        super().__init__()
        trunk = config.build_backbone(name)
        head = Head(trunk.config.feature_count)
        self.fixed = nn.Identity() if config.conditioning == "full" else trunk
        self.generated = nn.Sequential(trunk, head) if config.conditioning == "full" else head
        size = 2 ** len(config.modalities)
        self.hypernetwork = None if config.conditioning == "none" else Hypernetwork(size, self.generated)

    def compute_features(self, images: Tensor) -> Tensor:
        """Run the part that is the same for all rules."""
        return cast(Tensor, self.fixed(images))

    def compute_logits(self, features: Tensor, conditioning: Tensor) -> Tensor:
        """Map features (batch, channel, ...) to logits (batch, ...) under one conditioning vector.

        A generated head also maps (voxel, channel) to (rule, voxel) under vectors (rule, 2^N).
        """
        weights = self.hypernetwork(conditioning, self.generated) if self.hypernetwork else {}
        if isinstance(self.generated, Head):  # Unlike `functional_call`, this path is thread-safe.
            return self.generated.forward(features, **weights)
        return cast(Tensor, functional_call(self.generated, weights, (features,)))


class Head(nn.Module):
    """A pointwise convolution to one logit, on a grid or on a list of voxels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels) / channels)
        self.bias = nn.Parameter(torch.tensor([PRIOR_LOGIT]))

    @override
    def forward(self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """Apply the generated `weight` and `bias` if they are given, and otherwise the module's own."""
        weight, bias = self.weight if weight is None else weight, self.bias if bias is None else bias
        if weight.ndim == 2:
            return torch.addmm(bias, weight, features.T)
        return features.movedim(1, -1) @ weight + bias


class Combiner(nn.Module):
    """A branch for each modality, and an offset that calibrates each modality's logits."""

    offsets: Tensor

    def __init__(self, config: CombinerConfig) -> None:
        super().__init__()
        self.config = config
        names = ("shared",) if config.shared else config.modalities
        self.branches = nn.ModuleDict({name: Branch(config, name) for name in names})
        self.register_buffer("offsets", torch.zeros(len(config.modalities)))

    def get_branch(self, modality: str) -> Branch:
        return cast(Branch, self.branches["shared" if self.config.shared else modality])

    def compute_features(self, modality: str, images: Tensor) -> Tensor:
        return self.get_branch(modality).compute_features(images)

    def compute_logits(self, modality: str, features: Tensor, conditioning: Tensor) -> Tensor:
        """Return calibrated float32 logits. `conditioning` describes the rule over `config.modalities`."""
        offset = self.offsets[self.config.modalities.index(modality)]
        return self.get_branch(modality).compute_logits(features, conditioning).float().add_(offset)


class CombinerEnsemble(Combiner):
    """The mean of several Combiners' logits. Its features are theirs, concatenated."""

    def __init__(self, members: Sequence[Combiner]) -> None:
        nn.Module.__init__(self)
        self.config, self.members = members[0].config, nn.ModuleList(members)

    def get_member(self, index: int) -> Combiner:
        return cast(Combiner, self.members[index % len(self.members)])

    @override
    def compute_features(self, modality: str, images: Tensor) -> Tensor:
        members = map(self.get_member, range(len(self.members)))
        return torch.cat([member.compute_features(modality, images) for member in members], dim=1)

    @override
    def compute_logits(self, modality: str, features: Tensor, conditioning: Tensor) -> Tensor:
        parts = enumerate(features.chunk(len(self.members), dim=1))
        logits = [self.get_member(i).compute_logits(modality, part, conditioning) for i, part in parts]
        return reduce(Tensor.add_, logits).div_(len(logits))
