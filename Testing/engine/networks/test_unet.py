import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from benchmarks.unet import compute_mask_dice, compute_reference_logits, make_blob_images
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.unet import DecoderBlock, UNet, UNetConfig


def test_the_default_network_has_the_papers_size():
    assert sum(weight.numel() for weight in Combiner(CombinerConfig()).parameters()) == 284_097


@torch.no_grad()
def test_the_fast_path_equals_the_papers_layers():
    torch.manual_seed(0)
    branch, images = Combiner(CombinerConfig()).get_branch("t2w"), make_blob_images(2, 32)
    torch.testing.assert_close(
        branch.compute_logits(branch.compute_features(images), None), compute_reference_logits(branch, images)
    )


@torch.no_grad()
def test_masks_in_bfloat16_agree_with_plain_float32():
    torch.manual_seed(0)
    branch, images = Combiner(CombinerConfig()).get_branch("t2w"), make_blob_images(1, 48)
    with torch.autocast("cpu", torch.bfloat16):
        features = branch.compute_features(images)
        logits = branch.compute_logits(features, None)
    assert features.dtype == torch.bfloat16
    assert compute_mask_dice(logits, compute_reference_logits(branch, images)) >= 0.99


@pytest.mark.parametrize(("kernel", "scale"), [((3, 3, 3), (2, 2, 2)), ((1, 3, 3), (1, 2, 2))])
def test_folded_upsampling_has_the_same_values_and_gradients(kernel, scale):
    torch.manual_seed(0)
    block, coarse = DecoderBlock(5, 4, kernel, batch_norm=False).double(), torch.randn(2, 3, 3, 4, 5).double()
    upsampled = F.interpolate(coarse, scale_factor=scale)
    skip = torch.randn_like(upsampled[:, :2])
    outputs = block(coarse, skip), F.leaky_relu(block.conv(torch.cat([upsampled, skip], 1)), 0.2)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), block.conv.weight) for y in outputs))


@pytest.mark.parametrize("size", [(1, 5, 9), (19, 33, 16)])
def test_the_output_has_the_size_of_the_input(size):
    network = UNet(1, UNetConfig((4, 4), (4, 4, 6), planar_levels=1))
    assert network(torch.zeros(1, 1, *size)).shape == (1, 6, *size)


@torch.no_grad()
def test_with_mirror_a_mirrored_image_gives_the_mirrored_features():
    torch.manual_seed(0)
    network = UNet(1, UNetConfig((4, 4), (4, 4, 6), planar_levels=1, mirror=True))
    images = torch.randn(1, 1, 5, 9, 11)
    assert not torch.allclose(
        network(images.flip(-1)), network(images).flip(-1), atol=0.01
    )  # Training does not mirror.
    torch.testing.assert_close(network.eval()(images.flip(-1)), network(images).flip(-1))


def test_rules_and_networks_need_only_numpy_and_torch():
    code = (
        "import sys, hypercombiner.rules, hypercombiner.networks.combiner, hypercombiner.networks.device;"
        "print({'SimpleITK', 'scipy', 'pydantic', 'monai', 'pydicom', 'safetensors'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
