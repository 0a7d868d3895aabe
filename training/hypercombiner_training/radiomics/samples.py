"""Sampling of training voxels. Each case contributes equally, whatever the size of its gland or tumour."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from tqdm import tqdm

import hypercombiner
from hypercombiner.data.volume import Array
from hypercombiner.radiomics.prepared_case import PreparedCase
from hypercombiner.utils.cache import ArrayCache
from hypercombiner.utils.digest import compute_digest, compute_source_digest
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.radiomics.cohort import RadiomicsCohort
from hypercombiner_training.radiomics.fitting import has_enough_patients
from hypercombiner_training.radiomics.labels import BENIGN, HIGH_GRADE, TUMOUR

_FLIPS = ((), (0,), (1,), (2,))


@dataclass(frozen=True, eq=False)
class VoxelSamples:
    """Training data. Each array has one row per sampled voxel."""

    features: Sequence[str]
    table: Array
    intensities: Array
    """One column per source image of `features`."""
    is_tumour: Array
    patients: Array
    grades: Array
    """The grade group of the voxel's case, or 0 if it is unknown."""

    @classmethod
    def from_cohort(cls, cohort: RadiomicsCohort, cache: ArrayCache) -> Self:
        subjects = tqdm(cohort.subjects, "Extracting features", disable=None)
        batches = [batch for subject in subjects for batch in _sample_subject(subject, cohort, cache)]
        return cls(cohort.features, *map(np.concatenate, zip(*batches, strict=True)))

    @property
    def is_graded(self) -> Array:
        return np.asarray(self.is_tumour & (self.grades > 0))

    def can_fit_grade(self, row_mask: Array, fold_count: int) -> bool:
        """Return whether the rows in `row_mask` have enough patients of each grade for `fold_count` folds."""
        rows = row_mask & self.is_graded
        return has_enough_patients(self.grades[rows] >= HIGH_GRADE, self.patients[rows], fold_count)

    def select_rows(self, rows: Array) -> "VoxelSamples":
        arrays = (self.table, self.intensities, self.is_tumour, self.patients, self.grades)
        return VoxelSamples(self.features, *(array[rows] for array in arrays))

    def select_columns(self, features: Sequence[str]) -> Array:
        return select_columns(self.table, self.features, features)


def select_columns(table: Array, column_names: Sequence[str], selected_names: Sequence[str]) -> Array:
    indices = {name: index for index, name in enumerate(column_names)}
    return np.asarray(table.take([indices[name] for name in selected_names], axis=1))


def get_feature_table(
    cache: ArrayCache, case: PreparedCase, features: Sequence[str], centres: Array, flip: tuple[int, ...] = ()
) -> Array:
    """Return `case.compute_table(features, centres, flip)`, cached under a digest of all its inputs."""
    settings = compute_source_digest(hypercombiner), case.card.extraction, case.card.spacing, features, flip
    key = compute_digest(*settings, centres, case.gland.mask, case.gland.transition, case.images, case.values)
    return cache.get_or_compute(key, lambda: {"table": case.compute_table(features, centres, flip)})["table"]


def _sample_subject(subject: Subject, cohort: RadiomicsCohort, cache: ArrayCache) -> Iterator[list[Array]]:
    """Yield the sample arrays of each flip. Benign voxels are flipped too, to avoid label leakage."""
    sampling = cohort.recipe.sampling
    case, ground_truth = cohort.prepare_subject(subject)
    labels = ground_truth.resample_labels(case.gland.grid).array * (case.gland.mask & ~case.missing_mask)
    flips = _FLIPS if sampling.flips and (labels == TUMOUR).any() else _FLIPS[:1]
    rng = np.random.default_rng([cohort.recipe.seed, zlib.crc32(subject.name.encode())])
    counts = {TUMOUR: sampling.tumour_voxels, BENIGN: math.ceil(sampling.benign_voxels / len(flips))}
    for flip in flips:
        centres = np.zeros(labels.shape, bool)
        for label, count in counts.items():
            centres.put(rng.permutation(np.flatnonzero(labels == label))[:count], True)
        row_count = np.count_nonzero(centres)
        yield [
            get_feature_table(cache, case, cohort.features, centres, flip),
            np.reshape([image[centres] for image in case.images.values()], (len(case.images), row_count)).T,
            labels[centres] == TUMOUR,
            np.full(row_count, subject.patient),
            np.full(row_count, subject.grade or 0),
        ]
