"""The paper's U-Net in plain PyTorch, as a baseline and a reference. It needs only torch."""

import torch
from torch.nn import functional as F

from hypercombiner.networks.unet import LEAK


def compute_reference_logits(branch, images):
    """Run the branch's weights layer by layer, as the paper describes them."""

    def apply_block(conv, x):
        return F.leaky_relu(F.conv3d(x, conv.weight.contiguous(), conv.bias, padding=1), LEAK)

    x, skips = images, []
    for (down,) in branch.fixed.down[:-1]:
        skips.append(apply_block(down.conv, x))
        x = F.max_pool3d(skips[-1], 2)
    x = apply_block(branch.fixed.down[-1][0].conv, x)
    for up in branch.fixed.up:
        x = apply_block(up.conv, torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))
    return F.conv3d(x, branch.generated.weight.view(1, -1, 1, 1, 1), branch.generated.bias)[:, 0]


def make_blob_images(count, size):
    """Return bright blobs on a noisy background, in 0..1, as (count, 1, size, size, size)."""
    coarse = F.interpolate(torch.randn(count, 1, 8, 8, 8), size=(size,) * 3, mode="trilinear")
    return 0.9 * torch.sigmoid(12 * (coarse - 0.8)) + 0.1 * torch.rand_like(coarse)


def compute_mask_dice(logits, expected):
    """Return the Dice of two masks. The weights are random, so a mask is the 10% most extreme voxels."""
    median = expected.median()
    threshold = (expected - median).abs().flatten()[::7].quantile(0.9)
    first, second = ((values.float() - median).abs() > threshold for values in (logits, expected))
    return 2 * (first & second).sum() / (first.sum() + second.sum())
