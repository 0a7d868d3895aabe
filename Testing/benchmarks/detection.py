"""Measure the lesion ensemble out of fold, through the path of `segment`: `detection.py COHORT [PART ...]`.

COHORT has the layout of PROSTATEx_masks. Each patient is processed by the member that held them out, with the
rule, threshold and score that were fitted without their fold. The zone model is the same for all.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from perturbations import PERTURBATIONS
from sklearn.metrics import average_precision_score, roc_auc_score

from hypercombiner.errors import InputError
from hypercombiner.evaluation.bootstrap import compute_percentile_interval, draw_resamples
from hypercombiner.evaluation.findings import FindingMatcher, Findings
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.runner import Runner
from hypercombiner.io.cases import load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import select_held_out_member
from hypercombiner.rules import LinearMixture, ZonalRule

PRESETS = ("pirads", "majority", "any")
CALIBRATION_BIN_COUNT = 5


@dataclass
class Outcome:
    """One case under one rule. A missed finding has the score 0."""

    finding_scores: np.ndarray
    false_positive_scores: np.ndarray
    dice: float
    case_score: float | None


class CaseMatcher:
    """The findings of the runner's current case. Later results are matched on that case's voxels."""

    def __init__(self, runner, entry):
        self.runner, self.region = runner, runner.evidence.region
        findings = Findings.from_files(entry.lesions, runner.case.grid.to_canonical())
        self.matcher = FindingMatcher(self.region, findings, 0)

    def match_result(self, result):
        """Match the lesions of `result`, each with its significance as its confidence."""
        result = self.runner.scored(result)
        scores = np.array([0, *(lesion.significance or 0.005 for lesion in result.lesions)], np.float32)
        image = result.region.paint(scores[result.labels]).resample_labels(self.region.zones.grid)
        return self._match_scores(self.region.extract_values(image), result.case_score)

    def match_rule(self, rule=None, case=None):
        """Apply `rule`, after reading any new `case`. If that is rejected, all findings count as missed."""
        try:
            if case:
                self.runner.read(case)
            return self.match_result(self.runner.under(rule))
        except InputError as error:
            print(f"Rejected: {error}")
            return self._match_scores(np.zeros(len(self.region.voxels), np.float32), None)

    def _match_scores(self, scores, case_score):
        (matches,) = self.matcher.match_findings(scores, [0.001])
        return Outcome(matches.hit_confidences, matches.false_positives, matches.dice, case_score)


def iterate_cases(runner, cohort, names):
    """Yield each training patient who has the images `names`, after selecting their held-out member."""
    models = runner.models
    assert models.lesions.card.members, "the lesion model must be an ensemble of folds"
    for entry in read_cohort(cohort):
        member = select_held_out_member(models.lesions, [hash_patient_id(entry.patient)])
        if member and set(names) <= set(entry.files.images):
            runner.models = replace(models, lesions=member)
            yield entry, load_case(replace(entry.files, images={n: entry.files.images[n] for n in names}))
    runner.models = models


def list_lesion_scores(outcomes):
    """Return the labels and the scores of all predicted lesions."""
    hits = np.concatenate([case.finding_scores[case.finding_scores > 0] for case in outcomes])
    scores = np.concatenate([hits, *(case.false_positive_scores for case in outcomes)])
    return np.arange(len(scores)) < len(hits), scores


def list_case_scores(outcomes):
    """Return the labels and the scores of the cases that have a case score."""
    scored = [case for case in outcomes if case.case_score is not None]
    return np.array([len(case.finding_scores) > 0 for case in scored]), np.array(
        [case.case_score for case in scored]
    )


def compute_sensitivity(outcomes):
    return np.mean(np.concatenate([case.finding_scores for case in outcomes]) > 0)


def compute_calibration_error(labels, scores):
    bins = np.array_split(np.argsort(scores, kind="stable"), CALIBRATION_BIN_COUNT)
    return sum(abs(np.sum(labels[indices] - scores[indices])) for indices in bins) / len(scores)


DETECTION_METRICS = {
    "sensitivity": compute_sensitivity,
    "false positives": lambda cases: np.mean([len(case.false_positive_scores) for case in cases]),
    "Dice": lambda cases: np.mean([case.dice for case in cases if len(case.finding_scores)]),
}
RANKING_METRICS = {
    "lesion AP": lambda cases: (
        average_precision_score(*list_lesion_scores(cases)) * compute_sensitivity(cases)
    ),
    "patient AUROC": lambda cases: roc_auc_score(*list_case_scores(cases)),
}


def print_metrics(title, outcomes, metrics, baseline=None):
    """Print each metric, or its paired difference from `baseline`, with a 95% interval."""

    def evaluate_metric(metric, indices):
        value = metric([outcomes[index] for index in indices])
        return value - metric([baseline[index] for index in indices]) if baseline else value

    is_positive = np.array([len(case.finding_scores) > 0 for case in outcomes])
    strata = [np.flatnonzero(mask) for mask in (is_positive, ~is_positive) if mask.any()]
    draws = zip(strata, draw_resamples(*map(len, strata)), strict=True)
    resamples = np.hstack([stratum[indices] for stratum, indices in draws])
    print(f"{title} ({len(outcomes)} patients, {sum(len(case.finding_scores) for case in outcomes)} cancers)")
    for name, metric in metrics.items():
        low, high = compute_percentile_interval([evaluate_metric(metric, indices) for indices in resamples])
        print(
            f"  {name}: {evaluate_metric(metric, range(len(outcomes))):.3f} ({low:.2f} to {high:.2f})",
            flush=True,
        )


def measure_detection(runner, cohort):
    outcomes, zone_dice = defaultdict(list), []
    for entry, case in iterate_cases(runner, cohort, ("t2w", "adc")):
        try:
            evidence = runner.read(replace(case, zones=None))
        except InputError as error:
            print(f"Rejected: {error}")
            missed = Outcome(
                np.zeros(sum(lesion.grade >= 2 for lesion in entry.lesions)), np.zeros(0), 0, None
            )
            for name in ("default", "smoothed", *PRESETS):
                outcomes[name].append(missed)
            continue
        predicted, expert = evidence.zones.array, case.zones.resample_labels(evidence.zones.grid).array
        zone_dice.append(
            [compute_dice(predicted, expert), *(compute_dice(predicted == z, expert == z) for z in (1, 2))]
        )
        matcher = CaseMatcher(runner, entry)
        for name in ("default", *PRESETS):
            outcomes[name].append(matcher.match_rule(name))
        if hash_patient_id(entry.patient) not in runner.models.anatomy.card.training_patients:
            outcomes["new zones"].append(outcomes["default"][-1])
        runner.evidence = evidence.with_smoothing()
        outcomes["smoothed"].append(matcher.match_rule())
    default = outcomes["default"]
    print(f"{sum(case.case_score is None for case in default)} patients have no case score")
    print_metrics("Default rule", default, DETECTION_METRICS | RANKING_METRICS)
    print_metrics(
        "Not in the zone model's training set", outcomes["new zones"], DETECTION_METRICS | RANKING_METRICS
    )
    for name in PRESETS:
        print_metrics(name, outcomes[name], DETECTION_METRICS)
    print_metrics("Change with smoothing", outcomes["smoothed"], DETECTION_METRICS, default)
    for name, (labels, scores) in {
        "Lesions": list_lesion_scores(default),
        "Cases": list_case_scores(default),
    }.items():
        error, brier = compute_calibration_error(labels, scores), np.mean((labels - scores) ** 2)
        print(
            f"{name}: calibration error {error:.3f}, Brier score {brier:.3f} ({labels.var():.3f} if constant)"
        )
    scores = np.array([np.concatenate([case.finding_scores for case in outcomes[name]]) for name in PRESETS])
    is_stable = np.ptp(scores[:, scores.all(axis=0)], axis=0) <= 0.1
    print(f"The score varies by at most 0.1 between presets in {is_stable.sum()} of {len(is_stable)} cancers")
    print("Gland, peripheral and transition Dice:", np.mean(zone_dice, axis=0).round(3))
    print(f"Lowest gland Dice: {min(zone_dice)[0]:.3f}")


def measure_robustness(runner, cohort):
    outcomes = defaultdict(list)
    for entry, case in iterate_cases(runner, cohort, ("t2w", "adc")):
        if entry.grade >= 2:
            zones = runner.read(replace(case, zones=None)).zones
            matcher = CaseMatcher(runner, entry)
            outcomes[None].append(matcher.match_rule())
            for name, perturb in PERTURBATIONS.items():
                images = perturb(dict(case.images))  # An unchanged T2W gives the same zones.
                known_zones = zones if images["t2w"] is case.images["t2w"] else None
                outcomes[name].append(
                    matcher.match_rule(case=replace(case, images=images, zones=known_zones))
                )
    for name in PERTURBATIONS:
        print_metrics(f"Change with {name}", outcomes[name], DETECTION_METRICS, outcomes[None])


def measure_dwi_effect(runner, cohort):
    """Compare ADC alone with the default rule for DWI and ADC. Most cases need the experts' zones."""
    without_dwi, with_dwi = [], []
    for entry, case in iterate_cases(runner, cohort, ("dwi", "adc")):
        runner.read(case)
        matcher, threshold = CaseMatcher(runner, entry), runner.get_default_rule(case).threshold
        with_dwi.append(matcher.match_rule())
        without_dwi.append(
            matcher.match_rule(ZonalRule.for_both_zones(LinearMixture(["adc"], [1]), threshold))
        )
    print_metrics("ADC alone", without_dwi, DETECTION_METRICS)
    print_metrics("Change with DWI", with_dwi, DETECTION_METRICS, without_dwi)


def measure_test_patients(runner, cohort):
    for entry in read_cohort(cohort):
        if hash_patient_id(entry.patient) not in runner.models.lesions.card.training_patients:
            runner.read(load_case(replace(entry.files, zones=None)))
            print(entry.name, CaseMatcher(runner, entry).match_rule())


PARTS = {
    "detection": measure_detection,
    "robustness": measure_robustness,
    "dwi": measure_dwi_effect,
    "test": measure_test_patients,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--model", type=Path, help="a model file or directory (default: the bundled models)")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](Runner(arguments.model), arguments.cohort)
