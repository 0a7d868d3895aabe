"""A reference for the CRF: mean-field inference by its definition, over all pixel pairs and both labels."""

import torch


def run_dense_mean_field(unary, guide, config, weights):
    """Return the probability of label 1, for `unary` (row, column) and `guide` (channel, row, column)."""
    positions = torch.cartesian_prod(*map(torch.arange, unary.shape)).to(unary)
    features = guide.flatten(1).T
    spatial, intensity = (
        torch.cdist(positions, positions).square_(),
        torch.cdist(features, features).square_(),
    )
    exponents = (
        spatial / (-2 * config.alpha**2) + intensity / (-2 * config.beta**2),
        spatial / (-2 * config.gamma**2),
    )
    kernels = [exponent.clamp_(min=-30).exp_() for exponent in exponents]  # The clamp avoids slow denormals.
    pairwise = sum(weight / k.sum(1, keepdim=True) * k for weight, k in zip(weights, kernels, strict=True))
    pairwise.fill_diagonal_(0)
    potts = 1 - torch.eye(2).to(unary)
    energy = torch.stack([torch.zeros_like(unary), -unary], -1).flatten(0, 1)
    q = torch.softmax(-energy, 1)
    for _ in range(config.steps):
        q = torch.softmax(-energy - pairwise @ q @ potts, 1)
    return q[:, 1].view_as(unary)
