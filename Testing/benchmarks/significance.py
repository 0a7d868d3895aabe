"""Compare scores of stored patches with those of patches from the scans: `significance.py COHORT`."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from hypercombiner.inference.runner import Runner
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.significance.model import load_classifier
from hypercombiner.significance.scorer import SignificanceScorer
from hypercombiner_training.significance.findings import read_patch_file

TEST_STUDIES = ("0000", "0004", "0005")
RESAMPLINGS = {
    "100 mm, at 0.8 mm": (100, 0.8, None),
    "72 mm, at 0.8 mm": (72, 0.8, None),
    "100 mm, 1 mm cubes": (100, 1, 1),
}
"""The side of the crop around the gland, the pixel size and the slice spacing, in mm."""


def resample_case(case, centre, side_mm, pixel_mm, slice_mm):
    images = {}
    for name, image in case.images.items():
        crop = image.crop(image.grid.get_window(centre, (60, side_mm, side_mm)))
        images[name] = crop.resample(
            crop.grid.with_spacing((slice_mm or crop.grid.spacing[0], pixel_mm, pixel_mm))
        )
    return replace(case, images=images)


def score_study(cohort, number, classifier):
    case, runner = load_case(CaseFiles(dicom=cohort / f"ProstateX-{number}")), Runner(device="cpu")
    region, model = runner.read(case).region, load_classifier(classifier)
    print(number)
    stored = read_patch_file(cohort / "finding-patches.npz", model.card.patches)
    stored = stored[stored.patients == f"ProstateX-{number}"]
    scores = {"stored": model.network(torch.from_numpy(stored.patches)).sigmoid().numpy()}
    resampled_cases = {
        name: resample_case(case, region.zones.grid.centre, *sizes) for name, sizes in RESAMPLINGS.items()
    }
    for name, variant in {"raw": case, **resampled_cases}.items():
        scores[name] = np.array(
            [
                score.value
                for score in SignificanceScorer(model, variant, region, {}).score_points(stored.positions)
            ],
            float,
        )
    for index, values in enumerate(np.transpose(list(scores.values()))):
        truth = "significant" if stored.significant[index] else "not significant"
        description = "; ".join(f"{name} {value:.3f}" for name, value in zip(scores, values, strict=True))
        print(f"  {stored.zones[index]}, {truth}: {description}; range {np.ptp(values):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("studies", nargs="*", default=TEST_STUDIES)
    parser.add_argument("--significance", default="bundled")
    arguments = parser.parse_args()
    with torch.inference_mode():
        for number in arguments.studies:
            score_study(arguments.cohort, number, arguments.significance)
