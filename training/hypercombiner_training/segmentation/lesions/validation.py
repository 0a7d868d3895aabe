"""Held-out cases, processed by the inference engine and scored with the lesion matching of `evaluate`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
import torch

from hypercombiner.data.case import Case
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.evaluation.ground_truth import GroundTruth
from hypercombiner.evaluation.overlap import DetectionCounts
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.models.network_models import LesionModel
from hypercombiner.rules import ZonalRule
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.early_fusion import FusionNet
from hypercombiner_training.segmentation.lesions.crops import PreprocessedCase
from hypercombiner_training.segmentation.lesions.patch_source import PatchSource
from hypercombiner_training.segmentation.rule_sampling import get_default_rule
from hypercombiner_training.segmentation.simulation import LesionDistribution

SIMULATED_CASE_COUNT = 40


@dataclass(frozen=True)
class ValidationCase:
    """A case that a network has encoded, with its ground truth."""

    inputs: tuple[str, ...]
    ground_truth: GroundTruth
    predict_probability: Callable[[ZonalRule], Array]
    """Returns one value per voxel of the search region."""

    @classmethod
    def from_combiner(cls, model: LesionModel, subject: Subject) -> Self:
        assert subject.lesion is not None
        inputs = tuple(name for name in model.card.network.modalities if name in subject.case.images)
        zones = subject.zones.resample_labels(subject.lesion.grid)
        encoded = EncodedCase.from_case(subject.case, zones, model, inputs)
        ground_truth = GroundTruth.from_mask(encoded.region, subject.lesion, model.card.smallest_lesion_ml)
        return cls(inputs, ground_truth, lambda rule: next(encoded.predict_probabilities([rule])))

    @classmethod
    @torch.inference_mode()
    def from_fusion(cls, network: FusionNet, subject: Subject, case: PreprocessedCase) -> Self:
        """Run the early-fusion baseline, whose prediction is the same under every rule."""
        assert subject.lesion is not None
        region = Region.from_zones(subject.zones, case.card.margin_mm)
        images = torch.from_numpy(network.stack_inputs(case.to_sample().inputs)).to(network.head.bias.device)
        logits = Volume(network(images[None])[0].cpu().numpy(), case.volumes["region"].grid)
        region_logits = region.extract_values(logits.resample(region.zones.grid, outside=-np.inf))
        probability = torch.from_numpy(region_logits).sigmoid().numpy()
        ground_truth = GroundTruth.from_mask(region, subject.lesion, case.card.smallest_lesion_ml)
        return cls(case.modalities, ground_truth, lambda rule: probability)

    def sweep_thresholds(self, inputs: Sequence[str], thresholds: Iterable[float]) -> list[DetectionCounts]:
        """Count the detections of the default rule for `inputs` at each of `thresholds`."""
        probability = self.predict_probability(get_default_rule(inputs))
        return [self.ground_truth.count_detections(probability, float(value)) for value in thresholds]


def simulate_cases(sources: Sequence[PatchSource], distribution: LesionDistribution) -> Iterator[Subject]:
    """Yield a reproducible series of copies of `sources`, each with one inserted lesion."""
    for index in range(SIMULATED_CASE_COUNT if sources else 0):
        source, rng = sources[index % len(sources)], np.random.default_rng(index)
        patch = source.resample_patch(grid := source.grid)
        patch.add_lesion(distribution.sample_lesion(rng, source.card.adc_reference), rng)
        images = {name: Volume(image, grid) for name, image in source.restore_intensities(patch).items()}
        yield Subject(source.subject.patient, Case(images, source.subject.zones), Volume(patch.lesions, grid))


@dataclass(frozen=True)
class CohortScore:
    """The detection counts of several cases, of which at least one has a lesion."""

    cases: Sequence[DetectionCounts]

    @property
    def dice(self) -> float:
        """The mean over the cases with a lesion."""
        return fmean(case.dice for case in self.cases if case.true_count)

    @property
    def sensitivity(self) -> float:
        return sum(case.detected_count for case in self.cases) / sum(case.true_count for case in self.cases)

    @property
    def selection_score(self) -> float:
        """Dice plus lesion-level F1, which rewards both accurate outlines and an accurate lesion list."""
        errors = sum(case.true_count - case.detected_count + case.false_positive_count for case in self.cases)
        hits = sum(case.detected_count for case in self.cases)
        return self.dice + 2 * hits / (2 * hits + errors)

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {"lesion Dice": self.dice, "lesion sensitivity": self.sensitivity}
        negative = [case for case in self.cases if not case.true_count]
        for name, cases in {"case": self.cases, "negative case": negative}.items():
            if cases:
                metrics[f"false positives per {name}"] = fmean(case.false_positive_count for case in cases)
        return metrics
