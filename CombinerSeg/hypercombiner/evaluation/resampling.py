"""Splits, confidence intervals and permutation tests. The patient is always the sampling unit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.evaluation.bootstrap import RESAMPLE_COUNT, compute_percentile_interval, draw_resamples
from hypercombiner.evaluation.metrics import METRICS, RuleOutcome
from hypercombiner.evaluation.report import Estimate, round_metric

SIGNIFICANCE_LEVEL = 0.05
MIN_PATIENTS_PER_SET = 6  # With fewer, no two-sided permutation test can reach SIGNIFICANCE_LEVEL.
MIN_PATIENTS_FOR_INTERVAL = 5  # With fewer, bootstrap intervals are far too narrow.
DRAWS_PER_BATCH = 100  # Bounds the memory use.


def split_patients(patients: Array, has_lesion: Array, seed: int) -> Array | None:
    """Return the case mask of a stratified half of the patients, or None if too few have a lesion."""
    is_positive = np.bincount(patients, has_lesion) > 0
    if is_positive.sum() < 2 * MIN_PATIENTS_PER_SET:
        return None
    rng, is_selected = np.random.default_rng(seed), np.zeros(len(is_positive), bool)
    for stratum in map(np.flatnonzero, (is_positive, ~is_positive)):
        is_selected[rng.permutation(stratum)[: len(stratum) // 2]] = True
    return np.asarray(is_selected[patients])


@dataclass(frozen=True, eq=False)
class PatientSample:
    """A subset of a cohort's cases. All rules are evaluated on the same resamples of it."""

    patients: Array
    """The patient index of each case of the cohort."""
    members: Array
    """The mask of the cases in the subset."""
    seed: int = 0

    def compute_value(self, outcome: RuleOutcome, metric: str, area: str) -> float:
        return float(outcome.compute_metric(metric, area, self.members.astype(float))[0])

    def estimate_metric(self, outcome: RuleOutcome, metric: str, area: str) -> Estimate:
        """Return the value, with a 95% interval if enough patients contribute to it."""
        support = self._count_support(outcome, metric, area)
        return self._estimate_statistic(partial(outcome.compute_metric, metric, area), support)

    def estimate_difference(
        self, first: RuleOutcome, second: RuleOutcome, metric: str, area: str
    ) -> Estimate:
        """Estimate `first` minus `second`, paired by patient."""
        first, second = first.with_paired_distances(second), second.with_paired_distances(first)
        return self._estimate_statistic(
            lambda w: first.compute_metric(metric, area, w) - second.compute_metric(metric, area, w),
            min(self._count_support(outcome, metric, area) for outcome in (first, second)),
        )

    def compute_p_value(
        self, first: RuleOutcome, second: RuleOutcome, metric: str, area: str
    ) -> float | None:
        """Run a two-sided paired permutation test, which randomly swaps each patient's two results."""
        first, second = first.with_paired_distances(second), second.with_paired_distances(first)
        observed = abs(self.compute_value(first, metric, area) - self.compute_value(second, metric, area))
        if np.isnan(observed):
            return None
        compute_metric = partial(first.concatenate_with(second).compute_metric, metric, area)

        def compute_difference(swapped: Array) -> Array:
            weights = [self.members - swapped, swapped]
            difference = compute_metric(np.hstack(weights)) - compute_metric(np.hstack(weights[::-1]))
            return np.asarray(abs(difference))

        swaps = np.random.default_rng(self.seed).integers(2, size=self._resamples.shape, dtype=np.uint8)
        extreme_count = np.sum(~(self._evaluate_draws(compute_difference, swaps) < observed - 1e-12))
        return float((1 + extreme_count) / (1 + RESAMPLE_COUNT))

    @cached_property
    def _resamples(self) -> Array:
        """How often each resample contains each patient, (resample, patient)."""
        included = np.unique(self.patients[self.members])
        counts = np.zeros((RESAMPLE_COUNT, self.patients.max() + 1), np.uint8)
        (draws,) = draw_resamples(len(included), seed=self.seed)
        counts[:, included] = [np.bincount(draw, minlength=len(included)) for draw in draws]
        return counts

    def _count_support(self, outcome: RuleOutcome, metric: str, area: str) -> int:
        """Count the patients in the smallest of the groups that the metric needs."""
        groups = np.atleast_2d(METRICS[metric].get_support(outcome.counts[area]))
        return min(len(np.unique(self.patients[self.members & group])) for group in groups)

    def _estimate_statistic(self, statistic: Callable[[Array], Array], support: int) -> Estimate:
        value = round_metric(statistic(self.members[None].astype(float))[0])
        if value is None or support < MIN_PATIENTS_FOR_INTERVAL:
            return Estimate(value=value)
        low, high = compute_percentile_interval(self._evaluate_draws(statistic, self._resamples))
        return Estimate(value=value, low=round_metric(low), high=round_metric(high))

    def _evaluate_draws(self, statistic: Callable[[Array], Array], draws: Array) -> Array:
        """Expand `draws`, (draw, patient), to case weights, and return one value per draw."""
        batches, mask = np.split(draws, RESAMPLE_COUNT // DRAWS_PER_BATCH), self.members.astype(float)
        return np.concatenate([statistic(batch[:, self.patients] * mask) for batch in batches])
