"""Simulate a cohort for Table 3: `python -m hypercombiner_training.paper.simulate COHORT FOLDS.csv OUT`.

Each case is a real PROSTATEx study in a random pose, with simulated lesions. A lesion may be invisible in one
modality, and each modality may have its own decoy, so that no single image suffices and the rule matters.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import Generator

from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.images import write_image
from hypercombiner.models.cards import LesionCard
from hypercombiner.utils.tables import write_csv
from hypercombiner_training.data.folds import Folds, SplitConfig
from hypercombiner_training.data.subjects import SIMULATED_PREFIX, ensure_zones, load_subject
from hypercombiner_training.segmentation.augmentation import make_patch_grid, sample_pose
from hypercombiner_training.segmentation.lesions.finding_patches import FindingPatches
from hypercombiner_training.segmentation.lesions.patch_source import PatchSource
from hypercombiner_training.segmentation.simulation import LesionDistribution, SyntheticPatch

SHAPE, SPACING = (24, 64, 64), (3, 1.5, 1.5)
GRID = Grid(SHAPE, np.diag([*SPACING, 1.0])[[2, 1, 0, 3]])
CARD = LesionCard.model_validate(
    {"name": "", "licence": "", "training_data": "", "limits": "", "spacing": SPACING, "network": {}}
)
DIAMETER_RANGE_MM = (13, 22)  # Smaller lesions would be only a few voxels at the reduced scale.
INVISIBLE_PROBABILITY = DECOY_PROBABILITY = 0.3


def simulate_case(source: PatchSource, distribution: LesionDistribution, rng: Generator) -> dict[str, Array]:
    """Return the images, `zones` and `lesion` of one case, as arrays on `GRID`."""
    subject = source.subject
    grid = make_patch_grid(subject.case.grid, subject.gland_centre, sample_pose(rng), SHAPE, SPACING)
    patch = source.resample_patch(grid)

    def insert_lesion(modalities: Sequence[str]) -> Array:
        subset = SyntheticPatch({name: patch.images[name] for name in modalities}, patch.masks, SPACING)
        lesion = distribution.sample_lesion(rng, CARD.adc_reference)
        subset.add_lesion(replace(lesion, diameter_mm=rng.uniform(*DIAMETER_RANGE_MM)), rng)
        patch.images |= subset.images
        return subset.lesions

    for name in MRI:
        if rng.random() < DECOY_PROBABILITY:
            insert_lesion([name])
    for _ in range(rng.integers(1, 3)):
        invisible = rng.choice(MRI) if rng.random() < INVISIBLE_PROBABILITY else None
        patch.lesions |= insert_lesion([name for name in MRI if name != invisible])
    images = {name: image.astype(np.float32) for name, image in source.restore_intensities(patch).items()}
    return images | {"zones": subject.zones.resample_labels(grid).array, "lesion": patch.lesions}


def write_cohort(cohort: Path, fold_table: Path, output_directory: Path, copies: int) -> Path:
    """Write one directory per case, and return the manifest. The simulator is fitted to training patients."""
    is_training = Folds(SplitConfig(folds=fold_table)).is_training
    studies = [ensure_zones(load_subject(entry)) for entry in read_cohort(cohort) if entry.files.dicom]
    findings, rows = FindingPatches.from_file(cohort / "finding-patches.npz"), []
    distribution = findings.fit_distribution([s for s in studies if is_training(s.patient)], is_training)
    for study_index, study in enumerate(studies):
        source = PatchSource(study, CARD)
        for copy_index in range(copies):
            case = f"{SIMULATED_PREFIX}-{study.name}-{copy_index:02}"
            arrays = simulate_case(source, distribution, np.random.default_rng([study_index, copy_index]))
            (output_directory / case).mkdir(parents=True, exist_ok=True)
            for name, array in arrays.items():
                write_image(Volume(array, GRID), output_directory / case / f"{name}.nii")
            rows.append({"case": case, "patient": study.patient} | {n: f"{case}/{n}.nii" for n in arrays})
    write_csv(output_directory / "manifest.csv", rows)
    return output_directory / "manifest.csv"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a cohort of real studies with simulated lesions.")
    parser.add_argument("cohort", type=Path, help="the directory that hypercombiner_training.prostatex wrote")
    parser.add_argument("fold_table", type=Path, metavar="FOLDS.csv")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--copies", type=int, default=16, help="simulated cases per study (default: 16)")
    print(write_cohort(**vars(parser.parse_args())))
