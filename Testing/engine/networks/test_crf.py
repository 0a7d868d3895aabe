import typing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hypercombiner.networks.classifiers import Architecture, Classifier, ClassifierConfig
from hypercombiner.networks.crf import CRF, CRFConfig, CRFKernels
from support.dense_crf import run_dense_mean_field

PAPER_KERNEL_WIDTHS = st.sampled_from([0.5, 1, 2, 3])


def make_inputs(count, rows, columns, dtype=torch.float32):
    """Return random logits, and a guide with both flat regions and edges."""
    torch.manual_seed(0)
    guide = 2 * (torch.randn(count, 3, rows, 1) > 0) + 0.3 * torch.randn(count, 3, rows, columns)
    return 2 * torch.randn(count, rows, columns, dtype=dtype), guide.to(dtype)


@settings(max_examples=20)
@given(
    PAPER_KERNEL_WIDTHS,
    PAPER_KERNEL_WIDTHS,
    PAPER_KERNEL_WIDTHS,
    st.integers(1, 30),
    st.integers(1, 30),
    st.integers(1, 6),
)
def test_agrees_with_dense_mean_field(alpha, beta, gamma, rows, columns, steps):
    layer = CRF(CRFConfig(alpha=alpha, beta=beta, gamma=gamma, steps=steps)).double().requires_grad_(False)
    layer.weights.copy_(torch.tensor([2.0, 0.7]))
    unary, guide = make_inputs(1, rows, columns, torch.float64)
    expected = run_dense_mean_field(unary[0], guide[0], layer.config, layer.weights)
    torch.testing.assert_close(layer(unary, guide)[0].sigmoid(), expected, rtol=0, atol=1e-3)


def test_gradients_of_the_logits_the_guide_and_the_weights():
    def run_crf(unary, guide, weights):
        return CRFKernels(guide, CRFConfig(alpha=0.7, gamma=1, steps=3)).run_mean_field(unary, *weights)

    inputs = [*make_inputs(2, 4, 5, torch.float64), torch.tensor([1.5, 0.5], dtype=torch.float64)]
    assert torch.autograd.gradcheck(run_crf, [value.requires_grad_() for value in inputs], fast_mode=True)


def test_a_batch_agrees_with_single_images():
    layer, (unary, guide) = CRF(CRFConfig(alpha=2, gamma=2)), make_inputs(4, 20, 24)
    separate = torch.cat([layer(*pair) for pair in zip(unary.split(1), guide.split(1), strict=True)])
    torch.testing.assert_close(layer(unary, guide), separate)


def test_labels_move_to_the_edge_of_the_guide():
    guide = 3.0 * (torch.arange(20) >= 10).expand(1, 1, 12, 20)
    unary = torch.where(torch.arange(20) >= 9, 1.0, -1.0).expand(1, 12, 20)
    logits = CRFKernels(guide, CRFConfig(alpha=3)).run_mean_field(unary, 4.0, 0.0)
    assert torch.equal(logits > 0, guide[0] > 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_agrees_with_the_cpu():
    layer, (unary, guide) = CRF(CRFConfig(alpha=2)), make_inputs(3, 64, 64)
    expected = layer(unary, guide)
    torch.testing.assert_close(layer.cuda()(unary.cuda(), guide.cuda()).cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("architecture", typing.get_args(Architecture))
def test_every_trainable_weight_gets_a_gradient(architecture):
    torch.manual_seed(0)
    network = Classifier(ClassifierConfig(architecture=architecture, width=0.125), channels=3, size=64)
    logits = network(torch.randn(2, 3, 64, 64))
    assert logits.shape == (2,)
    logits.sum().backward()
    without_gradient = {
        name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()
    }
    frozen = {f"stages.{name}" for name, _ in network.stages.named_parameters()}
    assert without_gradient == (frozen if architecture == "XmasNet-CRFpp" else set())


def test_crf_xmasnet_has_the_layers_of_the_papers_tables():
    network = Classifier(ClassifierConfig(architecture="CRF-XmasNet"), channels=3, size=64)
    maps = network._compute_stage_maps(torch.zeros(2, 3, 64, 64))
    assert [tuple(map_.shape[1:]) for map_ in maps] == [(32, 64, 64), (32, 32, 32), (32, 16, 16)]
    assert {up(map_).shape[1:] for up, map_ in zip(network.upsampling, maps, strict=True)} == {(1, 64, 64)}
    assert [layer.out_features for layer in network.dense if isinstance(layer, torch.nn.Linear)] == [
        128,
        256,
        1,
    ]


@pytest.mark.parametrize(("architecture", "published"), [("VGG16", 14_714_688), ("ResNet", 23_508_032)])
def test_backbones_have_their_published_sizes(architecture, published):
    stages = Classifier(ClassifierConfig(architecture=architecture), channels=3, size=32).stages
    assert sum(weight.numel() for weight in stages.parameters()) == published
