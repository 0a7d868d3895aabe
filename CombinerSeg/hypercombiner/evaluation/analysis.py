"""Selection of thresholds and rules on the selection set, and their measurement on the test set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from hypercombiner.data.modalities import ZONES
from hypercombiner.data.volume import Array
from hypercombiner.evaluation.config import RankingConfig
from hypercombiner.evaluation.match_table import AREAS, GLAND, LesionMatchTable
from hypercombiner.evaluation.metrics import METRICS, RuleOutcome
from hypercombiner.evaluation.plan import Candidate, EvaluationPlan
from hypercombiner.evaluation.report import (
    Comparison,
    EvaluationReport,
    InputImportance,
    MetricValues,
    ModalityAblation,
    RuleProfile,
    RuleScore,
    round_metric,
)
from hypercombiner.evaluation.report_text import list_limitations, summarize_report
from hypercombiner.evaluation.resampling import SIGNIFICANCE_LEVEL, PatientSample, split_patients
from hypercombiner.rules import ZonalRule, fit_mixture, fit_stacking, serialize_rule

MIN_RELATIVE_DICE = 0.5
"""The fraction of the best Dice that a rule needs to be selected. Without it, predicting the whole gland
would rank first by recall, and predicting nothing by false positives."""


class CohortAnalysis:
    """The statistics of a scored cohort.

    `patients` is each case's patient index, and `is_scored`, (case, candidate), tells which candidates could
    be applied. In an evaluation, or a cohort too small to split, both sets contain every case.
    """

    def __init__(
        self,
        plan: EvaluationPlan,
        ranking: RankingConfig,
        match_table: LesionMatchTable | Sequence[Array],
        patients: Array,
        is_scored: Array,
    ) -> None:
        self.plan, self.metric, self.area, self.seed = plan, ranking.metric, ranking.area, ranking.seed
        self.match_table, self.patients, self.is_scored = match_table, patients, is_scored
        self.distances = np.full((len(patients), len(plan.candidates), len(AREAS)), np.nan, np.float32)
        """HD95 at `thresholds`, (case, candidate, area). The caller fills it in."""
        self.case_thresholds = np.zeros(is_scored.shape)
        """(case, candidate). Where the caller sets a nonzero value, it replaces that in `thresholds`."""
        self._indices = {id(candidate): index for index, candidate in enumerate(plan.candidates)}
        self._samples: dict[bytes, PatientSample] = {}

        counts = self._load_outcome(len(plan.candidates) - 1, 0).counts  # The last applies to every case.
        self.has_lesion, self.has_lesion_anywhere = counts[self.area].has_lesion, counts[GLAND].has_lesion
        split = None if plan.given else split_patients(patients, self.has_lesion, self.seed)
        self.is_split, all_cases = split is not None, np.ones(len(patients), bool)
        self.in_selection_set, self.in_test_set = (all_cases, all_cases) if split is None else (split, ~split)

    @cached_property
    def thresholds(self) -> list[float]:
        """The operating threshold of each candidate."""
        if self.plan.given:
            return [candidate.rule.threshold for candidate in self.plan.candidates]
        return [self._select_threshold(index) for index in range(len(self.plan.candidates))]

    @property
    def headline(self) -> Candidate:
        return self.plan.given or self._ranking[0][0]

    def build_report(
        self, counts: Mapping[str, int] | None = None, notes: Sequence[str] = (), **fields: Any
    ) -> EvaluationReport:
        """Add the arguments to the report. A nonzero `counts["learnt_from"]` makes it descriptive."""
        plan, counts = self.plan, self._count_patients() | {"learnt_from": 0, **(counts or {})}
        is_descriptive = bool(counts["learnt_from"]) or not (plan.given or self.is_split)
        profiles = [self._build_profile(candidate) for candidate in (self.headline, plan.pirads) if candidate]
        report = EvaluationReport(
            kind="evaluation" if plan.given else "discovery",
            verdict="",
            descriptive=is_descriptive,
            metric=self.metric,
            area=self.area,
            seed=self.seed,
            inputs=plan.inputs,
            counts=counts,
            notes=tuple(notes),
            limits=(),
            comparison=self._compare_with(plan.pirads, run_test=not is_descriptive) if plan.pirads else None,
            headline=profiles[0],
            pirads=profiles[1] if plan.pirads else None,
            availability=tuple(map(self._ablate_inputs, plan.equal_mixtures)),
            importance=tuple(entry for profile in profiles for entry in compute_importance(profile.score)),
            rules=tuple(score for _, score in self._ranking),
            **fields,
        )
        texts = {"verdict": summarize_report(report), "limits": list_limitations(report)}
        return report.model_copy(update=texts)

    def get_scored_cases(self, *candidates: Candidate) -> Array:
        """Return the mask of the cases to which all of `candidates` could be applied."""
        return np.asarray(self.is_scored[:, [self._indices[id(it)] for it in candidates]].all(axis=1))

    def get_outcome(self, candidate: Candidate) -> RuleOutcome:
        """Return the outcome at the candidate's operating threshold."""
        index = self._indices[id(candidate)]
        thresholds = np.where(
            self.case_thresholds[:, index], self.case_thresholds[:, index], self.thresholds[index]
        )
        return self._load_outcome(index, np.searchsorted(self.plan.thresholds, thresholds))

    def _load_outcome(self, index: int, threshold_index: int | Array) -> RuleOutcome:
        matches, threshold_indices = self.match_table[index], np.full(len(self.patients), threshold_index)
        return RuleOutcome(matches, threshold_indices, self.patients, self.distances[:, index])

    def _get_test_sample(self, *candidates: Candidate) -> PatientSample:
        members = self.in_test_set & self.get_scored_cases(*candidates)
        return self._samples.setdefault(members.tobytes(), PatientSample(self.patients, members, self.seed))

    def _count_patients(self) -> dict[str, int]:
        masks = {
            "patients": self.patients >= 0,
            "patients_with_lesion": self.has_lesion,
            "choosing_patients": self.in_selection_set & self.is_split,
            "reported_patients": self.in_test_set,
            "reported_patients_with_lesion": self.in_test_set & self.has_lesion,
        }
        counts = {key: len(np.unique(self.patients[mask])) for key, mask in masks.items()}
        return {"scored_cases": len(self.patients), **counts}

    def _select_threshold(self, index: int) -> float:
        """Return the best threshold on the selection set. Ties go to the one nearest the model's default."""
        metric = self.metric if METRICS[self.metric].selects_threshold else "dice"
        first, offsets = self._load_outcome(index, 0), range(len(self.plan.thresholds))
        outcomes = (replace(first, threshold_indices=first.threshold_indices + i) for i in offsets)
        values = [outcome.compute_metric(metric, self.area, self.in_selection_set)[0] for outcome in outcomes]
        scores = dict(zip(self.plan.thresholds, np.nan_to_num(values).round(9), strict=True))
        return max(scores, key=lambda threshold: (scores[threshold], -abs(threshold - self.plan.threshold)))

    @cached_property
    def _ranking(self) -> list[tuple[Candidate, RuleScore]]:
        """The listed rules, best first. Ties go to higher Dice, then monotone rules, then fewer inputs."""
        scores = [self._score_candidate(candidate) for candidate in self.plan.listed]
        selection_metrics = [(score.choosing or score.reported)[self.area] for score in scores]
        min_dice = MIN_RELATIVE_DICE * max(metrics["dice"] or 0 for metrics in selection_metrics)
        entries = []
        for candidate, score, metrics in zip(self.plan.listed, scores, selection_metrics, strict=True):
            value, dice, rule = metrics[self.metric], metrics["dice"] or 0, candidate.rule.peripheral
            cost = np.inf if value is None else -METRICS[self.metric].sign * value
            is_eligible = dice >= min_dice and dice > 0
            key = not is_eligible, cost, -dice, not rule.is_monotone, len(rule.used_inputs)
            entries.append((key, candidate, score.model_copy(update={"contender": is_eligible})))
        return [(candidate, score) for _, candidate, score in sorted(entries, key=lambda entry: entry[0])]

    def _score_candidate(self, candidate: Candidate) -> RuleScore:
        outcome, sample = self.get_outcome(candidate), self._get_test_sample(candidate)
        rule = replace(candidate.rule, threshold=self.thresholds[self._indices[id(candidate)]])
        test, selection = _compute_all_metrics(outcome, sample.members, self.in_selection_set)
        return RuleScore(
            label=candidate.label,
            family=candidate.family,
            words=rule.words(),
            document=serialize_rule(rule),
            reported=test,
            choosing=selection if self.is_split else None,
            estimate=sample.estimate_metric(outcome, self.metric, self.area),
        )

    def _build_profile(self, candidate: Candidate) -> RuleProfile:
        outcome, sample = self.get_outcome(candidate), self._get_test_sample(candidate)
        weights, curves, frocs, empty_counts = sample.members[None].astype(float), {}, {}, {}
        for area, counts in outcome.counts.items():
            curves[area] = _to_points(*counts.compute_recall_precision(weights))
            hits, false_positives, (total,) = counts.count_detections(weights)
            frocs[area] = _to_points(false_positives / weights.sum(), hits / total) if total else []
            empty_counts[area] = int(np.sum(sample.members & counts.has_lesion & np.isnan(counts.distances)))
        by_size = (outcome.counts[GLAND].compute_lesion_dice(large=large) for large in (False, True))
        small, large = (dice[sample.members[lesions["case"]]] for lesions, dice in by_size)
        p_value = mannwhitneyu(small, large).pvalue if len(small) and len(large) else np.nan
        return RuleProfile(
            score=self._score_candidate(candidate),
            estimates={
                area: {m: sample.estimate_metric(outcome, m, area) for m in METRICS} for area in AREAS
            },
            curves=curves,
            froc=frocs,
            unmarked=empty_counts,
            sizes=(len(small), len(large)),
            size_p_value=round_metric(p_value),
        )

    def _compare_with(self, baseline: Candidate, *, run_test: bool) -> Comparison:
        """Call the headline rule better or worse only if the test is significant and the interval agrees."""
        sample, sign = self._get_test_sample(self.headline, baseline), METRICS[self.metric].sign
        arguments = self.get_outcome(self.headline), self.get_outcome(baseline), self.metric, self.area
        difference = sample.estimate_difference(*arguments)
        p_value = sample.compute_p_value(*arguments) if run_test else None
        bounds = (difference.low, difference.high) if (p_value or 1) < SIGNIFICANCE_LEVEL else ()
        signs = {np.sign(sign * (bound or 0)) for bound in bounds}
        return Comparison(difference=difference, p_value=p_value, better=signs == {1}, worse=signs == {-1})

    def _ablate_inputs(self, inputs: tuple[str, ...]) -> ModalityAblation:
        ablated, full = self._find_best_candidate(inputs), self._find_best_candidate(self.plan.inputs)
        arguments = self.get_outcome(ablated), self.get_outcome(full), self.metric, self.area
        return ModalityAblation(
            inputs=inputs,
            equal=self._score_candidate(self.plan.equal_mixtures[inputs]),
            best=None if self.plan.given else self._score_candidate(ablated),
            change=self._get_test_sample(ablated, full).estimate_difference(*arguments),
        )

    def _find_best_candidate(self, inputs: tuple[str, ...]) -> Candidate:
        if self.plan.given:  # An evaluation selects nothing.
            return self.plan.equal_mixtures[inputs]
        return next(candidate for candidate, score in self._ranking if _relies_only_on(score.rule, inputs))


def compute_importance(score: RuleScore) -> list[InputImportance]:
    """Fit the rule's decisions at its threshold, separately for each zone if they differ."""
    rule, entries = score.rule, []
    tables = {ZONES[zone]: zone_rule.acts_as(rule.threshold) for zone, zone_rule in rule.by_zone.items()}
    labels = {table: f"{score.label}, {zone} zone" for zone, table in tables.items()}
    for table, zone_label in labels.items():
        label, names = zone_label if len(labels) > 1 else score.label, table.modalities
        t_values = dict(zip(names, fit_mixture(table).t_values or (), strict=False)) or None
        odds = dict(zip(names, fit_stacking(table).odds_ratios[:-1], strict=True))
        entries.append(InputImportance(label=label, words=table.words(), t_values=t_values, odds_ratios=odds))
    return entries


def _relies_only_on(rule: ZonalRule, names: Sequence[str]) -> bool:
    """Also reject a rule that is constant or positive without evidence: it says nothing about `names`."""
    used = set(rule.used_inputs)
    return bool(used) and used <= set(names) and rule.peripheral.corners(())[0] < rule.threshold


def _compute_all_metrics(outcome: RuleOutcome, *case_masks: Array) -> list[MetricValues]:
    """Return every metric in every area, for each subset of the cases."""
    weights = np.array(case_masks, float)
    values = {(area, m): outcome.compute_metric(m, area, weights) for area in AREAS for m in METRICS}
    return [
        {area: {metric: round_metric(values[area, metric][row]) for metric in METRICS} for area in AREAS}
        for row in range(len(weights))
    ]


def _to_points(xs: Array, ys: Array) -> list[tuple[float, float]]:
    points = np.column_stack([xs[0], ys[0]]).tolist()
    return [(round(x, 6), round(y, 6)) for x, y in points if np.isfinite(x + y)]
