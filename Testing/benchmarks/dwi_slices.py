"""Measure the paired effect of DWI on single slices, out of fold: `dwi_slices.py COHORT FINDING_PATCHES`.

Most patients have real high-b data only as one patch of ranks through each finding, which the lesion model
never trains on. The patch is repeated through the volume, and only its own slice is scored. Each patient
contributes one slice, through a significant finding if they have one.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from detection import DETECTION_METRICS, RANKING_METRICS, Outcome, iterate_cases, print_metrics
from scipy import ndimage, stats

from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError
from hypercombiner.evaluation.ground_truth import PICAI_MIN_IOU
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.runner import Runner
from hypercombiner.io.images import read_image
from hypercombiner.rules import LinearMixture, ZonalRule
from hypercombiner.significance.evidence_score import EvidenceScorer

PATCH_SIZE = 32
ADC_CHANNEL, DWI_CHANNEL = 1, 2
MIN_RANK_CORRELATION = 0.99
DWI_WEIGHTS = (0.5, 0)  # The first raises InputError if either image is unusable.


def build_dwi(adc, position, patch, intensities):
    """Return a DWI on the grid of `adc` and its slice index, or None if `patch` is not from that ADC."""
    index, row, column = adc.grid.to_indices(position).round().astype(int)
    padding = [
        (start, size - start - PATCH_SIZE)
        for start, size in zip((row - 15, column - 16), adc.grid.shape[1:], strict=True)
    ]
    if np.min(padding) < 0 or not 0 <= index < adc.grid.shape[0]:
        return None
    adc_patch = adc.array[index, row - 15 : row + 17, column - 16 : column + 16]
    if not stats.spearmanr(adc_patch.ravel(), patch[ADC_CHANNEL].ravel()).statistic >= MIN_RANK_CORRELATION:
        return None
    image = np.pad(np.quantile(intensities, patch[DWI_CHANNEL]), padding, "reflect").astype(np.float32)
    return Volume(np.repeat(image[None], adc.grid.shape[0], axis=0), adc.grid), index


def match_slice(labels, outlines, score):
    """Match the connected components of one slice with the significant `outlines` on it."""
    components, count = ndimage.label(labels, np.ones((3, 3)))
    masks = [components == label for label in range(1, count + 1)]
    is_hit = np.array(
        [[(m & o).sum() >= PICAI_MIN_IOU * (m | o).sum() for o in outlines] for m in masks], bool
    )
    is_hit = is_hit.reshape(count, len(outlines))
    dice = compute_dice(labels, np.any(outlines, axis=0)) if outlines else 0
    return Outcome(is_hit.any(axis=0).astype(float), np.flatnonzero(~is_hit.any(axis=1)), dice, score)


def measure_slice(runner, position, grid, index, outlines, dwi_weight):
    """Give DWI the fraction `dwi_weight` of ADC's weight, in the default rule and in the score for ADC."""
    evidence, alpha = runner.evidence, {"dwi": dwi_weight, "adc": 1 - dwi_weight}
    defaults = next(d for d in runner.models.lesions.card.defaults if d.inputs == ("adc",))
    mixture = LinearMixture(list(alpha), list(alpha.values()))
    result = runner.under(ZonalRule.for_both_zones(mixture, defaults.zonal_rule.threshold))
    weights = {name: fraction * defaults.score.weights["adc"] for name, fraction in alpha.items()}
    maps = {name: evidence.predict_own_evidence(name) for name in alpha}
    scorer = EvidenceScorer(defaults.score.model_copy(update={"weights": weights}), evidence.region, maps)
    (score,) = scorer.score_points([tuple(position)])
    labels = result.region.paint(result.labels).resample_labels(grid).array[index]
    return match_slice(labels > 0, outlines, score.value)


def main(cohort, patches_path):
    runner, patches = Runner(register="none"), dict(np.load(patches_path))
    # The ranks are mapped to the intensity distribution of one real DWI.
    intensities = next(iterate_cases(Runner(), cohort, ("dwi",)))[1].images["dwi"].array
    outcomes = {weight: [] for weight in DWI_WEIGHTS}
    for entry, case in iterate_cases(runner, cohort, ("adc",)):
        adc, rows = case.images["adc"].to_canonical(), np.flatnonzero(patches["proxid"] == entry.patient)
        if not len(rows):
            continue
        row = rows[patches["clinsig"][rows].argmax()]
        position = patches["pos"][row]
        if not (built := build_dwi(adc, position, patches["x"][row], intensities)):
            continue
        dwi, index = built
        paths = [
            lesion.masks["adc"] for lesion in entry.lesions if lesion.grade >= 2 and "adc" in lesion.masks
        ]
        masks = [read_image(path).resample_labels(adc.grid).array[index] > 0 for path in paths]
        outlines = [mask for mask in masks if mask.any()]
        try:
            runner.read(replace(case, images={"dwi": dwi, "adc": adc}))
            measured = [measure_slice(runner, position, adc.grid, index, outlines, w) for w in DWI_WEIGHTS]
        except InputError as error:
            print(f"Rejected: {error}")
            continue
        for weight, outcome in zip(DWI_WEIGHTS, measured, strict=True):
            outcomes[weight].append(outcome)
    metrics = DETECTION_METRICS | {"AUROC of the finding's score": RANKING_METRICS["patient AUROC"]}
    with_dwi, without_dwi = outcomes.values()
    print_metrics("ADC alone", without_dwi, metrics)
    print_metrics("Change with DWI", with_dwi, metrics, without_dwi)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
