import pytest
import torch

from hypercombiner.data.modalities import MRI
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.dynunet import DynUNet, DynUNetConfig, import_monai
from hypercombiner.networks.unet import UNetConfig
from hypercombiner.rules import DecisionTable

TINY = UNetConfig((4, 4), (4, 4, 4))
CONDITIONING_VECTORS = [
    torch.tensor(DecisionTable.from_number(number).corners(MRI)).float() for number in (119, 31)
]


def run_network(network, images, conditioning, modality="dwi"):
    return network.compute_logits(modality, network.compute_features(modality, images), conditioning)


@pytest.mark.parametrize("conditioning", ["head", "full"])
def test_a_hypercombiner_learns_a_different_map_for_each_rule(conditioning):
    torch.manual_seed(0)
    network, images = (
        Combiner(CombinerConfig(conditioning=conditioning, unet=TINY)),
        torch.rand(1, 1, 4, 8, 8),
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(150):
        errors = [
            (run_network(network, images, CONDITIONING_VECTORS[i]) - target).square().mean()
            for i, target in enumerate((-5, -2))
        ]
        optimiser.zero_grad()
        sum(errors).backward()
        optimiser.step()
    assert max(errors) < 0.1


@pytest.mark.parametrize(("conditioning", "count"), [("head", 17), ("full", 284_097)])
def test_the_conditioning_decides_which_weights_are_generated(conditioning, count):
    branch = Combiner(CombinerConfig(conditioning=conditioning)).get_branch("t2w")
    assert (
        sum(
            weight.numel()
            for weight in branch.hypernetwork(CONDITIONING_VECTORS[0], branch.generated).values()
        )
        == count
    )


@pytest.mark.parametrize("shared", [True, False])
def test_modalities_share_weights_only_if_shared(shared):
    network, images = Combiner(CombinerConfig(shared=shared, unet=TINY)), torch.rand(1, 1, 4, 8, 8)
    assert (
        torch.equal(*(run_network(network, images, CONDITIONING_VECTORS[0], name) for name in ("t2w", "adc")))
        == shared
    )


def test_the_dynunet_agrees_with_monai_and_is_mirror_symmetric():

    torch.manual_seed(0)
    network = DynUNet(1, DynUNetConfig((4, 6, 8), planar_levels=1, deep_supervision=1))
    strides = [(1, 2, 2), (2, 2, 2)]
    reference = import_monai().networks.nets.DynUNet(
        3, 1, 8, [(1, 3, 3), 3, 3], [1, *strides], strides, (4, 6, 8), deep_supervision=True
    )
    reference.skip_layers.load_state_dict(network.layers.state_dict())
    reference.output_block.load_state_dict(network.output.state_dict())
    images = torch.rand(1, 1, 4, 8, 8)
    torch.testing.assert_close(network(images), reference(images).transpose(1, 2))
    torch.testing.assert_close(network.eval()(images), network(images.flip(-1)).flip(-1))
    assert network(torch.rand(1, 1, 1, 3, 3)).shape == (1, 8, 1, 3, 3)


def test_a_modality_may_have_a_planar_branch_of_its_own():
    planar = UNetConfig((4, 4), (4, 4, 6), planar_levels=3)
    network = Combiner(CombinerConfig(shared=False, unet=TINY, unets={"dwi": planar}))
    images = torch.rand(1, 1, 3, 8, 8)
    single_slice = {
        name: run_network(network, images[:, :, 1:2], None, name)[:, 0] for name in ("dwi", "t2w")
    }
    is_planar = [
        torch.allclose(run_network(network, images, None, name)[:, 1], single_slice[name], atol=1e-5)
        for name in single_slice
    ]
    assert is_planar == [True, False]
