"""An nnU-Net-style backbone (section 4.2.2 of the paper). MONAI is imported only when one is built."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import ClassVar, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hypercombiner.errors import MissingInputError


def import_monai() -> ModuleType:
    """Import MONAI, first supplying `torch.jit.interface`, which MONAI 1.6 uses and torch 2.16 removed."""
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    try:
        return import_module("monai")
    except ImportError as error:
        raise MissingInputError("MONAI is required: pip install monai", name="monai") from error


@dataclass(frozen=True)
class DynUNetConfig:
    """The architecture of MONAI's DynUNet. The defaults are nnU-Net's channel counts."""

    feature_count: ClassVar[int] = 8
    filters: tuple[int, ...] = (32, 64, 128, 256, 320)
    planar_levels: int = 0
    """The number of finest levels that convolve and stride only within slices."""
    deep_supervision: int = 2
    """The number of coarser levels that are also supervised in training."""
    mirror: bool = True
    """Whether inference averages the features of the image and of its left-right mirror."""

    def __post_init__(self) -> None:
        level_count = len(self.filters)
        if not (3 <= level_count <= 7 and all(1 <= width <= 512 for width in self.filters)):
            raise ValueError(f"filters needs 3 to 7 channel counts from 1 to 512, not {self.filters}")
        if not 0 <= self.planar_levels < level_count:
            raise ValueError(f"planar_levels must be 0 to {level_count - 1}, not {self.planar_levels}")
        if not 0 <= self.deep_supervision <= level_count - 2:
            raise ValueError(f"deep_supervision must be 0 to {level_count - 2}, not {self.deep_supervision}")


class DynUNet(nn.Module):
    """Maps images (batch, channel, slice, row, column) of any size to `config.feature_count` channels.

    In training the output is (batch, feature, level, slice, row, column), with the finest level first.
    """

    def __init__(self, channels: int, config: DynUNetConfig) -> None:
        super().__init__()
        is_planar = [level < config.planar_levels for level in range(len(config.filters))]
        strides = [(1 if planar else 2, 2, 2) for planar in is_planar[:-1]]
        network = import_monai().networks.nets.DynUNet(
            3,
            channels,
            config.feature_count,
            kernel_size=[(1 if planar else 3, 3, 3) for planar in is_planar],
            strides=[(1, 1, 1), *strides],
            upsample_kernel_size=strides,
            filters=config.filters,
            deep_supervision=config.deep_supervision > 0,
            deep_supr_num=config.deep_supervision,
        )
        # MONAI's module lists each weight under two names, which a safetensors file cannot store.
        self.layers, self.output, self.coarse = network.skip_layers, network.output_block, network.heads
        self.config = config

    @override
    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return torch.stack(self._compute_levels(images, self.config.deep_supervision), dim=2)
        (features,) = self._compute_levels(images)
        if self.config.mirror:
            return (features + self._compute_levels(images.flip(-1))[0].flip(-1)) / 2
        return features

    def _compute_levels(self, images: Tensor, coarse_level_count: int = 0) -> list[Tensor]:
        slices, rows, columns = images.shape[2:]
        in_plane = 2 ** (len(self.config.filters) - 1)
        through_plane = in_plane >> self.config.planar_levels
        # Instance normalisation needs more than one voxel at the coarsest level.
        column_padding = max(-columns % in_plane, 2 * in_plane - columns)
        padded = F.pad(images, (0, column_padding, 0, -rows % in_plane, 0, -slices % through_plane))
        levels = [self.output(self.layers(padded))]
        levels += [F.interpolate(level, padded.shape[2:]) for level in self.coarse[:coarse_level_count]]
        return [level[:, :, :slices, :rows, :columns] for level in levels]
