"""Construction and loading of significance classifiers."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import override

import torch
from torch import Tensor, nn

from hypercombiner.models.files import ModelFileError, resolve_model_path
from hypercombiner.models.network_models import Model, read_network_model
from hypercombiner.networks.classifiers import Classifier
from hypercombiner.significance import BUNDLED_CLASSIFIERS, CLASSIFIER_FILE_NAME, DEFAULT_CLASSIFIER
from hypercombiner.significance.card import MemberConfig, PatchConfig, SignificanceCard
from hypercombiner.significance.contrast import ContrastClassifier, ContrastConfig
from hypercombiner.significance.ranks import Standardise

MAX_LOGIT = math.log(99)  # A few hundred training findings cannot support longer odds.


class Ensemble(nn.Module):
    """Maps patches (batch, channel, row, column), in any units, to its members' calibrated mean logit."""

    def __init__(self, members: Iterable[nn.Module], calibration: tuple[float, float]) -> None:
        super().__init__()
        self.members, self.calibration = nn.ModuleList(members), calibration

    @override
    def forward(self, patches: Tensor) -> Tensor:
        slope, intercept = self.calibration
        logits = slope * torch.stack([member(patches) for member in self.members]).mean(0) + intercept
        return logits.clamp(-MAX_LOGIT, MAX_LOGIT)


type SignificanceModel = Model[SignificanceCard, Ensemble]


def build_member(config: MemberConfig, patch_config: PatchConfig) -> nn.Module:
    """Return an untrained ensemble member."""
    if isinstance(config, ContrastConfig):
        return ContrastClassifier(config, list(patch_config.pixel_mm.values()))
    network = Classifier(config, len(patch_config.pixel_mm), patch_config.size)
    return nn.Sequential(Standardise(by_rank=patch_config.ranks), network)


def load_classifier(choice: str | Path = DEFAULT_CLASSIFIER) -> SignificanceModel:
    """Load a classifier on the CPU, from a bundled name, a model file or a training output directory."""
    path = resolve_model_path(choice, BUNDLED_CLASSIFIERS, CLASSIFIER_FILE_NAME)
    return read_network_model(path, torch.device("cpu"), [SignificanceCard], _build_ensemble)


def _build_ensemble(card: SignificanceCard) -> Ensemble:
    if not card.members:
        raise ModelFileError("the model card lists no members", problem="card")
    return Ensemble((build_member(config, card.patches) for config in card.members), card.calibration)
