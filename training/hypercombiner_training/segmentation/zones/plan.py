"""Data loading, training and validation of the gland and zone network."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np

from hypercombiner.data.modalities import ZONES
from hypercombiner.errors import InputError
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.anatomy import segment_zones
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.models.cards import AnatomyCard
from hypercombiner.models.network_models import Model
from hypercombiner.networks.zones import ZoneNet
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.subjects import Subject, load_cached_subject
from hypercombiner_training.segmentation.plan import Plan
from hypercombiner_training.segmentation.recipe import SegmentationRecipe
from hypercombiner_training.segmentation.zones.sampler import ZonePatchSampler
from hypercombiner_training.segmentation.zones.task import ZoneTask
from hypercombiner_training.trainer.losses import Teachers


class ZonePlan(Plan[AnatomyCard, ZoneNet]):
    @staticmethod
    @override
    def load_entry(recipe: SegmentationRecipe, cache: CaseCache, entry: CohortCase) -> Subject | str:
        subject = load_cached_subject(entry, cache, [], None, masked=False) if entry.files.zones else None
        return subject if subject and "t2w" in subject.case.images else "no T2W with zones"

    @override
    def build_network(self) -> ZoneNet:
        return ZoneNet(self.card.network)

    @override
    def build_task(self, network: ZoneNet, teachers: Teachers) -> ZoneTask:
        return ZoneTask(network, teachers)

    @override
    def build_samplers(self, fold: str) -> tuple[ZonePatchSampler, ZonePatchSampler | None]:
        held_out, shape = self.cohort.select_fold(fold), self.recipe.schedule.patch
        training_sampler = ZonePatchSampler(self.select_training(fold), self.card, shape)
        return training_sampler, ZonePatchSampler(held_out, self.card, shape) if held_out else None

    @override
    def evaluate_folds(self, networks: Mapping[str, ZoneNet], final: ZoneNet) -> dict[str, Any]:
        pairs = [(networks[fold], subject) for fold in networks for subject in self.cohort.select_fold(fold)]
        cases = [self._score_subject(*pair) for pair in pairs]
        return {"figures": {name: float(np.nanmean([case[name] for case in cases])) for name in cases[0]}}

    def _score_subject(self, network: ZoneNet, subject: Subject) -> dict[str, float]:
        """Return the Dice of the gland and of each zone. They are 0 if no gland is detected."""
        expected = subject.zones.array
        try:
            predicted = segment_zones(subject.case.images["t2w"], Model(self.card, network)).array
        except InputError:
            predicted = np.zeros_like(expected)
        masks = {f"{name} zone Dice": (predicted == zone, expected == zone) for zone, name in ZONES.items()}
        masks = {"gland Dice": (predicted, expected)} | masks
        return {metric: compute_dice(*pair) for metric, pair in masks.items()}
