"""The network that segments the prostate zones."""

from typing import override

from torch import Tensor, nn
from torch.nn import functional as F

from hypercombiner.networks.unet import UNet, UNetConfig


class ZoneNet(nn.Module):
    """Maps T2W images (batch, 1, ...) to background, peripheral and transition logits (batch, 3, ...)."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.trunk = UNet(1, config)
        self.head = nn.Conv3d(config.decoder[-1], 3, 1)

    @override
    def forward(self, images: Tensor) -> Tensor:
        # A matrix product keeps the gradient channels-last, in which the trunk is several times faster.
        features = self.trunk(images).movedim(1, -1)
        return F.linear(features, self.head.weight.flatten(1), self.head.bias).movedim(-1, 1)
