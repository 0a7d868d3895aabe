"""Fitting one classifier to a set of findings."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn, optim
from torch.nn import functional as F

from hypercombiner.data.volume import Array
from hypercombiner.errors import InvalidValueError
from hypercombiner.networks.classifiers import ClassifierConfig
from hypercombiner.significance.card import PatchConfig
from hypercombiner.significance.model import build_member
from hypercombiner_training.significance.findings import FindingDataset
from hypercombiner_training.significance.recipe import Candidate, TrainingConfig
from hypercombiner_training.significance.rescans import simulate_rescan
from hypercombiner_training.trainer.descent import DivergedError, run_descent

MIN_IMPROVEMENT = 1e-4
INFERENCE_BATCH_SIZE = 32


def fit_linear(layer: nn.Linear, features: Array, significant: Array, candidate: Candidate) -> None:
    """Fit `layer` by penalised logistic regression on features of several scans, (scan, finding, feature)."""
    means, scale = features.mean(axis=0), features.std(axis=(0, 1)) + 1e-9
    rescan_covariance = np.cov((features - means).reshape(-1, len(scale)).T)
    # In this basis, the sum of both penalties is an ordinary ridge penalty.
    penalty = candidate.ridge * np.diag(scale**2) + candidate.steadiness * rescan_covariance
    basis = np.linalg.inv(np.linalg.cholesky(penalty)).T
    fit = LogisticRegression(alpha=len(means), solver="newton-cholesky", tol=1e-8)
    fit.fit(means @ basis, significant)
    layer.load_state_dict({"weight": torch.tensor(fit.coef_ @ basis.T), "bias": torch.tensor(fit.intercept_)})


@torch.no_grad()
def predict_logits(network: nn.Module, patches: Array) -> Array:
    device = next(network.eval().parameters()).device
    batches = torch.from_numpy(patches).split(INFERENCE_BATCH_SIZE)
    return np.asarray(torch.cat([network(batch.to(device)) for batch in batches]).cpu().numpy(), float)


def compute_cross_entropy(logits: Array, significant: Array) -> float:
    return float(np.logaddexp(0, np.where(significant, -logits, logits)).mean())


@dataclass(frozen=True)
class NetworkTrainer:
    patch_config: PatchConfig
    training: TrainingConfig
    seed: int
    device: torch.device

    def fit(
        self, config: ClassifierConfig, findings: FindingDataset, validation: FindingDataset | None = None
    ) -> nn.Module:
        """Train a new network. With `validation`, stop early and keep the epoch with its lowest loss."""
        if config.backbone == "ResNet" and self.training.batch == 1:
            raise InvalidValueError("batch is 1, but ResNet's batch norm needs at least 2", name="batch")
        torch.manual_seed(self.seed)
        network = build_member(config, self.patch_config).to(self.device)
        assert isinstance(network, nn.Sequential)
        if config.is_two_phase:
            backbone = config.model_copy(update={"architecture": config.backbone})
            weights = self.fit(backbone, findings, validation).state_dict()
            network.load_state_dict({key: weights[key] for key in weights if ".stages." in key}, strict=False)
        epochs = self._train_epochs(network, findings)
        if validation is None:
            list(epochs)
        else:
            self._stop_early(network, epochs, validation)
        return network.eval()

    def _stop_early(self, network: nn.Sequential, epochs: Iterator[int], validation: FindingDataset) -> None:
        standardise, classifier = network
        patches = standardise(torch.from_numpy(validation.patches)).numpy()
        best_loss, best_epoch, best_weights = np.inf, 0, deepcopy(network.state_dict())
        with suppress(DivergedError):  # A random search samples learning rates that are far too high.
            for epoch in epochs:
                loss = compute_cross_entropy(predict_logits(classifier, patches), validation.significant)
                if loss < best_loss - MIN_IMPROVEMENT:
                    best_loss, best_epoch, best_weights = loss, epoch, deepcopy(network.state_dict())
                if epoch - best_epoch >= self.training.patience:
                    break
        network.load_state_dict(best_weights)

    def _train_epochs(self, network: nn.Sequential, findings: FindingDataset) -> Iterator[int]:
        """Yield the index of each epoch after training on it."""
        training, rng = self.training, np.random.default_rng(self.seed)
        patches = torch.from_numpy(findings.patches).to(self.device)
        targets = torch.from_numpy(findings.significant).to(patches)
        (standardise, classifier), steps_per_epoch = network, max(len(patches) // training.batch, 1)
        standardised = standardise(patches)
        remaining_batches: list[Tensor] = []

        def compute_gradient(step: int) -> float:
            if not remaining_batches:
                network.train()
                order = torch.from_numpy(rng.permutation(len(patches)))
                remaining_batches.extend(order.tensor_split(steps_per_epoch))
            batch = standardised[indices := remaining_batches.pop()]
            if training.augment:
                batch = standardise(simulate_rescan(patches[indices], self.patch_config, rng, augment=True))
            loss = F.binary_cross_entropy_with_logits(classifier(batch), targets[indices])
            loss.backward()
            return loss.item()

        def get_learning_rate(step: int) -> float:
            return training.learning_rate / (1 + training.decay * step)

        optimisers, steps = [_build_optimiser(network, training)], range(training.epochs * steps_per_epoch)
        for step, _ in run_descent(network, compute_gradient, optimisers, get_learning_rate, steps):
            if not remaining_batches:
                yield step // steps_per_epoch


def _build_optimiser(network: nn.Module, training: TrainingConfig) -> optim.Optimizer:
    weights, momentum = [weight for weight in network.parameters() if weight.requires_grad], training.momentum
    if training.optimiser == "sgd":
        nesterov = training.nesterov and momentum > 0
        return optim.SGD(weights, momentum=momentum, nesterov=nesterov, foreach=True)
    if training.optimiser == "adam":
        return optim.Adam(weights, betas=(momentum, 0.999), eps=1e-7, amsgrad=training.amsgrad, fused=True)
    return optim.RMSprop(weights, alpha=momentum, eps=1e-7, foreach=True)
