"""Selection, fitting and calibration of a classifier, and nested cross-validation of all three."""

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from torch import nn

from hypercombiner.data.volume import Array
from hypercombiner.errors import InvalidValueError
from hypercombiner.significance.contrast import ContrastClassifier, ContrastConfig
from hypercombiner.significance.model import Ensemble
from hypercombiner_training.significance import fitting
from hypercombiner_training.significance.findings import FindingDataset, require_both_classes
from hypercombiner_training.significance.recipe import Candidate, SignificanceRecipe
from hypercombiner_training.significance.rescans import simulate_rescan


def fit_calibration(logits: Array, significant: Array) -> tuple[float, float]:
    """Return Platt scaling's slope and intercept. Anti-correlated logits are mapped to the prevalence."""
    fit = LogisticRegression(alpha=0.01, solver="newton-cholesky").fit(logits[:, None], significant)
    if fit.coef_[0, 0] <= 0:
        return 0.0, float(np.log(significant.mean() / (1 - significant.mean())))
    return float(fit.coef_[0, 0]), float(fit.intercept_[0])


def compute_drift(logits: Array) -> float:
    """Return the 95th percentile of the change in probability under rescans. `logits` is (scan, finding)."""
    return float(np.quantile(np.abs(expit(logits[1:]) - expit(logits[0])), 0.95))


class ModelSelector:
    """`seed` determines the rescans, the inner folds and the initial weights. Scan 0 is the real scan."""

    def __init__(
        self, recipe: SignificanceRecipe, findings: FindingDataset, seed: int, device: torch.device
    ) -> None:
        assert recipe.selection
        self.findings, self.patch_config, self.config = findings, recipe.model.patches, recipe.selection
        self.seed, self.device, self.pixel_mm = seed, device, list(self.patch_config.pixel_mm.values())
        rng, patches = np.random.default_rng(seed), torch.from_numpy(findings.patches)
        rescans = [simulate_rescan(patches, self.patch_config, rng) for _ in range(self.config.rescans)]
        self.scans, self.features = torch.stack([patches, *rescans]), {}
        for config in self.config.networks:
            if isinstance(config, ContrastConfig):
                network = ContrastClassifier(config, self.pixel_mm)
                self.features[config] = np.stack([network.compute_features(x).double() for x in self.scans])

    def predict_out_of_fold(self, folds: Array) -> Array:
        """Return calibrated logits, (scan, finding), each from an ensemble selected without its fold."""
        logits = np.empty(self.scans.shape[:2])
        for fold in np.unique(folds):
            _, ensemble = self.select_ensemble(np.flatnonzero(folds != fold))
            (slope, intercept), held_out = ensemble.calibration, np.flatnonzero(folds == fold)
            member_logits = [self._predict_logits(member, held_out) for member in ensemble.members]
            logits[:, held_out] = slope * np.mean(member_logits, axis=0) + intercept
        return logits

    def select_ensemble(self, indices: Array) -> tuple[list[Candidate], Ensemble]:
        """Rank the candidates on inner folds of the findings at `indices`, by excess drift and then by loss.

        Return the best ones, and their ensemble, fitted to all those findings and calibrated out of fold.
        """
        targets, candidates = self.findings.significant[indices], self.config.list_candidates()
        splits, excess_drifts, losses = self._split_inner_folds(indices), [], []
        all_logits = np.empty((len(candidates), len(self.scans), len(indices)))
        for candidate, logits in zip(candidates, all_logits, strict=True):
            for training, held_out in splits:
                network = self._fit_candidate(candidate, indices[training])
                logits[:, held_out] = self._predict_logits(network, indices[held_out])
            slope, intercept = fit_calibration(logits[0], targets)
            excess_drifts.append(max(compute_drift(slope * logits + intercept) - self.config.most_drift, 0))
            losses.append(fitting.compute_cross_entropy(slope * logits[0] + intercept, targets))
        best = np.lexsort((losses, excess_drifts))[: self.config.keep]
        members = [candidates[index] for index in best]
        networks = [self._fit_candidate(member, indices) for member in members]
        return members, Ensemble(networks, fit_calibration(all_logits[best, 0].mean(axis=0), targets))

    def _split_inner_folds(self, indices: Array) -> list[tuple[Array, Array]]:
        targets, patients = self.findings.significant[indices], self.findings.patients[indices]
        count = self.config.inner_folds
        if min(len(set(patients[targets])), len(set(patients[~targets]))) < count:
            reason = f"selection.inner_folds is {count}, so training needs {count} patients of each class"
            raise InvalidValueError(reason, name="selection.inner_folds")
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=self.seed)
        for training, _ in (splits := list(splitter.split(indices, targets, patients))):
            require_both_classes(targets[training], "every inner training set")
        return splits

    def _fit_candidate(self, candidate: Candidate, indices: Array) -> nn.Module:
        config, findings = candidate.network, self.findings[indices]
        if isinstance(config, ContrastConfig):
            network, features = ContrastClassifier(config, self.pixel_mm), self.features[config][:, indices]
            fitting.fit_linear(network.linear, features, findings.significant, candidate)
            return network
        trainer = fitting.NetworkTrainer(self.patch_config, candidate.training, self.seed, self.device)
        return trainer.fit(config, findings)

    def _predict_logits(self, network: nn.Module, indices: Array) -> Array:
        """Return (scan, finding)."""
        if isinstance(network, ContrastClassifier):
            features = self.features[network.config][:, indices].astype(np.float32)
            return fitting.predict_logits(network.linear, features)[..., 0]
        return np.stack([fitting.predict_logits(network, scan.numpy()[indices]) for scan in self.scans])
