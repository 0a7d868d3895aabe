"""The paper's U-Net (section 4.2.1), with options for thick slices."""

from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hypercombiner.networks.device import convolve_3d

LEAK = 0.2


@dataclass(frozen=True)
class UNetConfig:
    """The architecture of a U-Net. The defaults are the paper's.

    `encoder` and `decoder` are channel counts; `decoder` includes the coarsest level. `depth` is the number
    of convolutions per encoder level. The finest `planar_levels` convolve and pool only within slices. With
    `mirror`, inference averages the features of the image and of its left-right mirror.
    """

    encoder: tuple[int, ...] = (16, 32, 32, 32)
    decoder: tuple[int, ...] = (32, 32, 32, 32, 16)
    depth: int = 1
    planar_levels: int = 0
    batch_norm: bool = False
    mirror: bool = False

    def __post_init__(self) -> None:
        if len(self.decoder) != len(self.encoder) + 1:
            raise ValueError(f"decoder needs {len(self.encoder) + 1} entries, not {len(self.decoder)}")
        if not (1 <= len(self.encoder) <= 6 and 1 <= self.depth <= 4):
            raise ValueError("encoder needs 1 to 6 entries, and depth must be 1 to 4")
        if not 0 <= self.planar_levels <= len(self.decoder):
            raise ValueError(f"planar_levels must be 0 to {len(self.decoder)}, not {self.planar_levels}")
        if not all(1 <= width <= 512 for width in self.encoder + self.decoder):
            raise ValueError("the channel counts in encoder and decoder must be 1 to 512")

    @property
    def feature_count(self) -> int:
        return self.decoder[-1]

    def get_kernel_size(self, level: int) -> tuple[int, int, int]:
        return (1, 3, 3) if level < self.planar_levels else (3, 3, 3)

    def get_pool_size(self, level: int) -> tuple[int, int, int]:
        return (1, 2, 2) if level < self.planar_levels else (2, 2, 2)


class ConvBlock(nn.Module):
    """A convolution, optional batch normalisation, and a leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int, int], batch_norm: bool) -> None:
        super().__init__()
        self.padding = (kernel[0] // 2, 1, 1)
        self.conv = nn.Conv3d(inputs, outputs, kernel, padding=self.padding, bias=not batch_norm)
        self.norm = nn.BatchNorm3d(outputs, momentum=0.02) if batch_norm else nn.Identity()
        nn.init.kaiming_normal_(self.conv.weight, a=LEAK)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self._apply_activation(convolve_3d(x, self.conv.weight, self.conv.bias, self.padding))

    def _apply_activation(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(self.norm(x), LEAK)


class DecoderBlock(ConvBlock):
    """A ConvBlock over a nearest-neighbour upsampled map, concatenated with its skip connection.

    Repeating voxels and convolving with 3 taps equals one transposed convolution with 4 taps. That takes
    8 products per voxel instead of 27, and stores neither the upsampled map nor the concatenation.
    """

    @override
    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        coarse_weight, skip_weight = self.conv.weight.split([coarse.shape[1], skip.shape[1]], dim=1)
        folded = coarse_weight.transpose(0, 1).flip(2, 3, 4)
        for axis in (2, 3, 4):
            if folded.shape[axis] == 3:
                first, middle, last = folded.unbind(axis)
                folded = torch.stack([first, first + middle, middle + last, last], axis)
        stride = [pad + 1 for pad in self.padding]
        merged = convolve_3d(skip, _to_channels_last(skip_weight), self.conv.bias, self.padding)
        merged += F.conv_transpose3d(coarse, _to_channels_last(folded), stride=stride, padding=self.padding)
        return self._apply_activation(merged)


class UNet(nn.Module):
    """Maps images (batch, channel, slice, row, column) of any size to `config.feature_count` channels."""

    def __init__(self, channels: int, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, width in enumerate((*config.encoder, config.decoder[0])):
            inputs = [channels] + [width] * (config.depth - 1)
            kernel = config.get_kernel_size(level)
            blocks = [ConvBlock(count, width, kernel, config.batch_norm) for count in inputs]
            self.down.append(nn.Sequential(*blocks))
            channels = width
        for level, width in zip(reversed(range(len(config.encoder))), config.decoder[1:], strict=True):
            kernel = config.get_kernel_size(level)
            self.up.append(DecoderBlock(channels + config.encoder[level], width, kernel, config.batch_norm))
            channels = width

    @override
    def forward(self, images: Tensor) -> Tensor:
        features = self._compute_features(images)
        if self.config.mirror and not self.training:
            return (features + self._compute_features(images.flip(-1)).flip(-1)) / 2
        return features

    def _compute_features(self, images: Tensor) -> Tensor:
        slices, rows, columns = images.shape[2:]
        in_plane = 2 ** len(self.config.encoder)
        through_plane = max(in_plane >> self.config.planar_levels, 1)
        padding = (0, -columns % in_plane, 0, -rows % in_plane, 0, -slices % through_plane)
        x: Tensor = self.down[0](_to_channels_last(F.pad(images, padding)))
        skips = []
        for level, block in enumerate(self.down[1:]):
            skips.append(x)
            x = block(F.max_pool3d(x, self.config.get_pool_size(level)))
        for block in self.up:
            x = block(x, skips.pop())
        return x[:, :, :slices, :rows, :columns]


def _to_channels_last(tensor: Tensor) -> Tensor:
    """Convert to the layout in which convolutions are fastest. `contiguous` would not, for one channel."""
    return tensor.to(memory_format=torch.channels_last_3d)
