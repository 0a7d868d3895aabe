"""Monte Carlo estimation of a result's sensitivity to the rule (section 3.4.3 of the paper)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.random import Generator
from scipy.special import expit, logit

from hypercombiner.data.volume import Array
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.overlap import MIN_OVERLAP
from hypercombiner.rules import LinearMixture, Rule, Stacking, ZonalRule
from hypercombiner.rules.families import interpolate_table
from hypercombiner.rules.validation import MAX_WEIGHT

DRAW_COUNT = 100
DEFAULT_SPREAD = 0.25


@dataclass(frozen=True, eq=False)
class Uncertainty:
    voxel_frequency: Array
    """For each region voxel, the fraction of the perturbed rules that predict a lesion there."""
    detection_rates: list[float]
    """For each lesion, the fraction of the perturbed rules that detect it."""

    @property
    def scaled_variance(self) -> Array:
        """The variance of the predicted mask, scaled to be 1 where half of the rules predict a lesion."""
        return np.asarray(4 * self.voxel_frequency * (1 - self.voxel_frequency))


def estimate_uncertainty(
    case: EvaluationCase,
    rule: ZonalRule,
    labels: Array,
    seed: int = 0,
    spread: float = DEFAULT_SPREAD,
    draw_count: int = DRAW_COUNT,
) -> Uncertainty:
    """Apply perturbed copies of `rule`. `labels`, one per region voxel, numbers the lesions of interest."""
    rng, sizes = np.random.default_rng(seed), np.bincount(labels)
    voxel_counts, detection_counts = np.zeros(len(labels), np.float32), np.zeros(len(sizes))
    rules = [perturb_rule(rule, rng, spread) for _ in range(draw_count)]
    for voxels in case.map_rules(case.ground_truth.find_predicted_voxels, rules):
        voxel_counts[voxels] += 1
        detection_counts += np.bincount(labels[voxels], minlength=len(sizes)) > MIN_OVERLAP * sizes
    return Uncertainty(voxel_counts / draw_count, (detection_counts[1:] / draw_count).tolist())


def perturb_rule(rule: ZonalRule, rng: Generator, spread: float) -> ZonalRule:
    """Draw a nearby rule and threshold, with relative perturbation `spread`. Ignored inputs stay ignored."""
    distinct_rules = dict.fromkeys(rule.by_zone.values())
    new = {old: _perturb_zone_rule(old, rule.threshold, rng, spread) for old in distinct_rules}
    threshold = float(expit(logit(rule.threshold) + rng.normal(0, 2 * spread)))
    return ZonalRule(new[rule.peripheral], new[rule.transition], threshold)


def _perturb_zone_rule(rule: Rule, threshold: float, rng: Generator, spread: float) -> Rule:
    if isinstance(rule, LinearMixture):
        alpha = rule.alpha * rng.lognormal(0, spread, len(rule.alpha))
        return LinearMixture(rule.modalities, alpha / alpha.sum())
    if isinstance(rule, Stacking):
        beta = rule.beta * rng.lognormal(0, spread, len(rule.beta))
        return Stacking(rule.modalities, beta.clip(-MAX_WEIGHT, MAX_WEIGHT))
    if rule.is_constant:
        return rule
    decisions = rule.corners(rule.used_inputs)
    steps = np.abs(rng.normal(0, 2 * spread, len(decisions)))
    steps[0] = 0  # Flipping the all-negative condition would predict the whole gland.
    values = (decisions + steps * (threshold - decisions)).clip(0, 1)
    return _SoftTable(rule.used_inputs, tuple(values.tolist()), rule.is_monotone)


@dataclass(frozen=True)
class _SoftTable(Rule):
    """A decision table whose decisions have each moved towards the threshold, and occasionally past it."""

    values: tuple[float, ...]
    was_monotone: bool

    @property
    @override
    def used_inputs(self) -> tuple[str, ...]:
        return self.modalities

    @property
    @override
    def is_monotone(self) -> bool:
        """That of the original table, so that voxels with missing data are treated in the same way."""
        return self.was_monotone

    @override
    def _combine_evidence(self, evidence: Mapping[str, Any]) -> Any:
        zeros = 0 * evidence[self.modalities[0]]  # If all values are equal, interpolation gives a scalar.
        return zeros + interpolate_table(evidence, self.modalities, self.values)
