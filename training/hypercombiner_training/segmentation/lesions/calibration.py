"""Selection of each modality's logit offset and of the default threshold, on held-out cases."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from scipy.special import expit, logit
from torch import nn

from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array
from hypercombiner.evaluation.overlap import DetectionCounts
from hypercombiner.models.cards import LesionCard
from hypercombiner.networks.combiner import Combiner
from hypercombiner.utils.text import format_count
from hypercombiner_training.data.folds import NO_FOLD
from hypercombiner_training.segmentation.lesions.validation import CohortScore, ValidationCase
from hypercombiner_training.segmentation.rule_sampling import get_default_rule

OFFSETS = np.arange(-4, 4.1, 0.25)
THRESHOLDS = np.arange(0.1, 0.91, 0.05).round(2)
MIN_POSITIVE_CASES = 5  # With fewer cases that have a lesion, the defaults are kept.
MIN_RELATIVE_SCORE = 0.97

type Offsets = tuple[float, ...]
type Datasets = Mapping[str, Callable[[str], Iterable[ValidationCase]]]
"""By dataset name, the most realistic first: a function that encodes a fold's cases with its network."""
type Sweeps = dict[str, list[tuple[str, list[DetectionCounts]]]]
"""By dataset name: each case's fold, and its counts under each candidate value."""


class Calibration:
    """Offsets and thresholds, keyed by the fold that was excluded from their selection.

    Each fold is evaluated with the values selected without it. Those of `NO_FOLD` are for the final network.
    """

    def __init__(self, card: LesionCard, networks: Mapping[str, nn.Module], datasets: Datasets) -> None:
        self.card, self.networks, self.datasets = card, networks, datasets
        self.branches = card.network.modalities if isinstance(next(iter(networks.values())), Combiner) else ()
        self._initial_offsets: dict[nn.Module, torch.Tensor] = {}
        excluded_folds = [NO_FOLD, *networks] if len(networks) > 1 else [NO_FOLD]
        self.offsets: dict[str, Offsets] = dict.fromkeys(excluded_folds, (0.0,) * len(self.branches))
        self.thresholds = dict.fromkeys(excluded_folds, card.threshold)

    def apply_offsets(self, network: nn.Module, offsets: Offsets) -> None:
        """Add `offsets` to those that `network` started with. The members of an ensemble keep their own."""
        if type(network) is Combiner:
            initial = self._initial_offsets.setdefault(network, network.offsets.clone())
            network.offsets.copy_(initial + initial.new_tensor(offsets))

    def select_offsets(self) -> None:
        """Shift each modality's logits so that, used alone, it scores best at the card's threshold."""
        sweeps: dict[str, Sweeps] = {name: defaultdict(list) for name in self.branches}
        thresholds = expit(logit(self.card.threshold) - OFFSETS)
        for dataset, fold, case in self._iterate_cases(self.datasets if self.branches else {}):
            for name in case.inputs:
                sweeps[name][dataset].append((fold, case.sweep_thresholds([name], thresholds)))
        for fold in self.offsets:
            self.offsets[fold] = tuple(
                _select_value(sweeps[name], fold, OFFSETS, 0) for name in self.branches
            )

    def select_threshold(self) -> None:
        """Select the threshold at which the default rule scores best."""
        sweeps: dict[Offsets, Sweeps] = {offsets: defaultdict(list) for offsets in self.offsets.values()}
        for dataset, fold, case in self._iterate_cases(self.datasets):
            for offsets in sweeps if self._is_combined(case) else ():
                self.apply_offsets(self.networks[fold], offsets)
                sweeps[offsets][dataset].append((fold, case.sweep_thresholds(case.inputs, THRESHOLDS)))
        for fold, offsets in self.offsets.items():
            self.thresholds[fold] = _select_value(sweeps[offsets], fold, THRESHOLDS, self.card.threshold)

    def compute_metrics(self, extra_datasets: Datasets) -> dict[str, float]:
        """Score each modality alone and the default rule, each on the first dataset that has a lesion.

        `extra_datasets` come last, and are never used for selection.
        """
        combined = get_default_rule(self.branches).name if self.branches else "All images"
        titles = {name: f"{get_display_name(name)} alone" for name in self.branches}
        counts = {key: defaultdict[str, list[DetectionCounts]](list) for key in [*titles.values(), combined]}
        for dataset, fold, case in self._iterate_cases({**self.datasets, **extra_datasets}):
            excluded_fold = fold if fold in self.offsets else NO_FOLD
            self.apply_offsets(self.networks[fold], self.offsets[excluded_fold])
            rules = {title: [name] for name, title in titles.items() if name in case.inputs}
            if self._is_combined(case) and len(self.branches) != 1:
                rules[combined] = list(case.inputs)
            for title, inputs in rules.items():
                counts[title][dataset] += case.sweep_thresholds(inputs, [self.thresholds[excluded_fold]])
        metrics: dict[str, float] = {}
        for title, by_dataset in counts.items():
            for dataset, cases in by_dataset.items():
                if any(case.true_count for case in cases):
                    label = f"{title} ({dataset}, {format_count(len(cases), 'case')})"
                    metrics |= {f"{label}: {key}": value for key, value in CohortScore(cases).metrics.items()}
                    break
        return metrics

    def _is_combined(self, case: ValidationCase) -> bool:
        return len(case.inputs) > 1 or len(self.branches) <= 1

    def _iterate_cases(self, datasets: Datasets) -> Iterator[tuple[str, str, ValidationCase]]:
        for name, encode_fold in datasets.items():
            yield from ((name, fold, case) for fold in self.networks for case in encode_fold(fold))


def _select_value(sweeps: Sweeps, excluded_fold: str, candidates: Array, default: float) -> float:
    """Return the near-best candidate that is closest to `default`, since few cases cannot rank them."""
    for rows in sweeps.values():
        cases = [counts for fold, counts in rows if fold != excluded_fold]
        if sum(counts[0].true_count > 0 for counts in cases) >= MIN_POSITIVE_CASES:
            scores = np.array([CohortScore(column).selection_score for column in zip(*cases, strict=True)])
            near_best = candidates[scores >= MIN_RELATIVE_SCORE * scores.max()]
            return float(near_best[np.abs(near_best - default).argmin()])
    return default
