"""The eight architectures of Lapa et al. (2020): patches (batch, channel, row, column) to logits."""

from collections.abc import Callable
from typing import Literal, Self, cast, override

import torch
from pydantic import Field
from torch import Tensor, nn

from hypercombiner.networks.crf import CRF, CRFConfig
from hypercombiner.utils.settings import Settings

Architecture = Literal[
    "XmasNet", "AlexNet", "VGG16", "ResNet", "XmasNet-CRFpp", "CRF-XmasNet", "CRF-AlexNet", "CRF-VGG16"
]
type WidthScaler = Callable[[int], int]
SIZE_STEP = 32  # The deepest backbones halve a patch five times.
CRF_HIDDEN_SIZES = (128, 256)


class ClassifierConfig(Settings):
    architecture: Architecture
    width: float = Field(default=1, gt=0, le=1)
    """The multiplier of the number of channels or units in every layer."""
    crf: CRFConfig = CRFConfig()

    @property
    def backbone(self) -> str:
        return self.architecture.removeprefix("CRF-").removesuffix("-CRFpp")

    @property
    def has_crf(self) -> bool:
        return "CRF" in self.architecture

    @property
    def is_two_phase(self) -> bool:
        """Whether the backbone is first trained without the CRF, and then frozen."""
        return self.architecture.endswith("pp")


class Classifier(nn.Module):
    """A backbone of three stages, followed by dense layers.

    With a CRF, each stage also gives one map at the patch's size. The CRF refines their sum, guided by the
    patch, and the dense layers receive the result together with the last stage's features.
    """

    def __init__(self, config: ClassifierConfig, channels: int, size: int) -> None:
        super().__init__()
        self.config = config

        def scale_width(count: int) -> int:
            return max(round(count * config.width), 2)

        build_stages, hidden_sizes = BACKBONES[config.backbone]
        self.stages = nn.ModuleList(build_stages(channels, scale_width)).eval()
        with torch.no_grad():
            maps = self._compute_stage_maps(torch.zeros(1, channels, size, size))
        feature_count = maps[-1].numel()
        if config.has_crf:
            self.upsampling = nn.ModuleList(_build_upsampling(m.shape[1], size // m.shape[2]) for m in maps)
            self.crf, hidden_sizes, feature_count = CRF(config.crf), CRF_HIDDEN_SIZES, feature_count + size**2
        self.dense = nn.Sequential()
        for count in map(scale_width, hidden_sizes):
            self.dense.extend([nn.Linear(feature_count, count), nn.ReLU(), nn.Dropout(0.5)])
            feature_count = count
        self.dense.append(nn.Linear(feature_count, 1))
        self.stages.requires_grad_(not config.is_two_phase)
        self.train()

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stages.train(mode and not self.config.is_two_phase)
        return self

    @override
    def forward(self, patches: Tensor) -> Tensor:
        maps = self._compute_stage_maps(patches.contiguous(memory_format=torch.channels_last))
        features = maps[-1].flatten(1)
        if self.config.has_crf:
            unary = torch.cat([up(map_) for up, map_ in zip(self.upsampling, maps, strict=True)], 1).sum(1)
            features = torch.cat([features, self.crf(unary, patches).sigmoid().flatten(1)], 1)
        return cast(Tensor, self.dense(features)[:, 0])

    def _compute_stage_maps(self, patches: Tensor) -> list[Tensor]:
        return [patches := stage(patches) for stage in self.stages]


def _build_conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, *, norm: bool) -> nn.Sequential:
    """Return a convolution, batch normalisation if `norm` is true, and a ReLU."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=not norm)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layer, *[nn.BatchNorm2d(outputs)] * norm, nn.ReLU(inplace=True))


def _build_block(inputs: int, outputs: int, depth: int, *, norm: bool) -> nn.Sequential:
    return nn.Sequential(*(_build_conv(outputs if i else inputs, outputs, norm=norm) for i in range(depth)))


def _build_upsampling(channels: int, factor: int) -> nn.Sequential:
    upsampling = [nn.ConvTranspose2d(1, 1, factor, factor)] * (factor > 1)
    return nn.Sequential(nn.Conv2d(channels, 1, 1), *upsampling)


def _build_xmasnet(channels: int, scale: WidthScaler) -> list[nn.Module]:
    count = scale(32)
    second = nn.Sequential(nn.MaxPool2d(2), _build_block(count, count, 2, norm=True))
    return [_build_block(channels, count, 2, norm=True), second, nn.MaxPool2d(2)]


def _build_alexnet(channels: int, scale: WidthScaler) -> list[nn.Module]:
    first, outer, inner = map(scale, (96, 256, 384))
    norm, pool = nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2, 1)
    last = _build_block(outer, inner, 2, norm=False), _build_conv(inner, outer, norm=False)
    return [
        _build_conv(channels, first, 11, 4, norm=False),
        nn.Sequential(norm, pool, _build_conv(first, outer, 5, norm=False)),
        nn.Sequential(norm, pool, *last, pool),
    ]


def _build_vgg16(channels: int, scale: WidthScaler) -> list[nn.Module]:
    counts, pool = [channels, *map(scale, (64, 128, 256, 512, 512))], nn.MaxPool2d(2)
    a, b, c, d, e = (_build_block(counts[i], counts[i + 1], 2 if i < 2 else 3, norm=False) for i in range(5))
    return [a, nn.Sequential(pool, b, pool, c), nn.Sequential(pool, d, pool, e, pool)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _build_conv(inputs, inner, 1, stride, norm=True),
            _build_conv(inner, inner, norm=True),
            _build_conv(inner, 4 * inner, 1, norm=True)[:-1],
        )
        same = inputs == 4 * inner and stride == 1
        self.shortcut = nn.Identity() if same else _build_conv(inputs, 4 * inner, 1, stride, norm=True)[:-1]

    @override
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.residual(x) + self.shortcut(x))


def _build_resnet50(channels: int, scale: WidthScaler) -> list[nn.Module]:
    inputs, blocks = scale(64), nn.Sequential(nn.MaxPool2d(3, 2, 1))
    stem = _build_conv(channels, inputs, 7, 2, norm=True)
    for level, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            inner = scale(64 << level)
            blocks.append(_Bottleneck(inputs, inner, 2 if level and not index else 1))
            inputs = 4 * inner
    return [stem, blocks, nn.AdaptiveAvgPool2d(1)]


BACKBONES: dict[str, tuple[Callable[[int, WidthScaler], list[nn.Module]], tuple[int, ...]]] = {
    "XmasNet": (_build_xmasnet, (1024, 1024)),
    "AlexNet": (_build_alexnet, (4096, 4096)),
    "VGG16": (_build_vgg16, (4096, 4096)),
    "ResNet": (_build_resnet50, ()),
}
"""The function that builds each backbone's stages, and the sizes of its hidden dense layers."""
