"""Compare networks and rules on the best device with the CPU. This needs only numpy, torch and pytest.

Without a GPU, the tests compare float32 on the CPU with float64.
"""

import copy

import numpy as np
import pytest
import torch

from benchmarks.unet import compute_mask_dice, compute_reference_logits, make_blob_images
from hypercombiner.data.modalities import MRI
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.device import autocast_if_supported, choose_device
from hypercombiner.rules import DecisionTable, LinearMixture, Stacking

DEVICE = choose_device()


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected).norm() / expected.norm())


@torch.no_grad()
def test_reduced_precision_gives_the_same_mask_as_float32():
    branch, images = Combiner(CombinerConfig()).get_branch("t2w"), make_blob_images(1, 48)
    expected = compute_reference_logits(branch, images)
    with autocast_if_supported(DEVICE):
        actual = branch.to(DEVICE).compute_logits(branch.compute_features(images.to(DEVICE)), None)
    assert compute_mask_dice(actual.cpu(), expected) >= 0.99


@pytest.mark.parametrize("conditioning", ["none", "head", "full"])
def test_maps_and_gradients_equal_those_in_float64(conditioning, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network, images = Combiner(CombinerConfig(conditioning=conditioning)), make_blob_images(1, 16)
    conditioning_vector = torch.tensor(DecisionTable.from_number(119).corners(MRI))

    def run_on_device(device, dtype):
        moved = copy.deepcopy(network).to(device, dtype)
        logits = moved.compute_logits(
            "dwi",
            moved.compute_features("dwi", images.to(device, dtype)),
            conditioning_vector.to(device, dtype),
        )
        logits.square().mean().backward()
        gradients = [weight.grad.flatten() for weight in moved.parameters() if weight.grad is not None]
        return logits.detach() - logits.detach().mean(), torch.cat(gradients)

    for actual, expected in zip(
        run_on_device(DEVICE, torch.float32), run_on_device("cpu", torch.float64), strict=True
    ):
        assert compute_relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize(
    "rule",
    [LinearMixture(MRI, [0.2, 0.5, 0.3]), Stacking(MRI, [3, 5, -2, -4]), DecisionTable.from_number(31)],
)
def test_rules_combine_tensors_on_their_device(rule):
    maps = dict(zip(MRI, np.random.default_rng(0).random((3, 1000), np.float32), strict=True))
    actual = rule({name: torch.from_numpy(values).to(DEVICE) for name, values in maps.items()})
    assert actual.device.type == DEVICE.type
    np.testing.assert_allclose(actual.cpu().numpy(), rule(maps), atol=1e-6)
