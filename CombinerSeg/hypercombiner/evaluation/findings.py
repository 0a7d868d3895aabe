"""A case's outlined findings with their grades, and the matching of predictions to either outline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import LimitExceededError
from hypercombiner.evaluation.ground_truth import (
    MAX_LESION_COUNT,
    PICAI_MIN_IOU,
    GroundTruth,
    assign_confidences,
    read_lesion_mask,
)
from hypercombiner.io.cohort_case import LesionFiles
from hypercombiner.postprocessing.lesions import CONNECTIVITY

OUTLINED_IMAGES = ("t2w", "adc")
SIGNIFICANT_GRADE = 2


@dataclass(frozen=True, eq=False)
class Findings:
    labels: Mapping[str, Volume]
    """For each of `OUTLINED_IMAGES`, a label map in which finding i has the label i + 1."""
    grades: Sequence[int]
    """Each finding's grade group, in ascending order. An ungraded finding has `SIGNIFICANT_GRADE`."""

    @classmethod
    def from_files(cls, lesions: Sequence[LesionFiles], grid: Grid) -> Self:
        """Read the masks onto `grid`. A finding with one outline has it on both images."""
        outlines = [
            (SIGNIFICANT_GRADE if lesion.grade is None else lesion.grade, voxels)
            for lesion in lesions
            for voxels in _read_outlines(lesion, grid)
        ]
        _enforce_finding_limit(len(outlines))
        outlines.sort(key=lambda outline: outline[0])  # Where findings overlap, the higher grade is on top.
        labels = np.zeros((len(OUTLINED_IMAGES), *grid.shape), np.uint8)
        for label, (_, voxels) in enumerate(outlines, start=1):
            for array, name in zip(labels, OUTLINED_IMAGES, strict=True):
                array.put(voxels.get(name, next(iter(voxels.values()))), label)
        # A finding that others cover entirely could never be hit.
        visible = np.union1d(0, labels[labels > 0])
        labels[labels > 0] = np.searchsorted(visible, labels[labels > 0])
        volumes = {name: Volume(array, grid) for name, array in zip(OUTLINED_IMAGES, labels, strict=True)}
        return cls(volumes, [outlines[label - 1][0] for label in visible[1:].tolist()])

    @property
    def significant_count(self) -> int:
        return sum(grade >= SIGNIFICANT_GRADE for grade in self.grades)

    def get_labels(self, modality: str) -> Volume:
        """Return the outlines that fit an image: the ADC's for diffusion, and the T2W's for any other."""
        return self.labels["adc" if modality in ("dwi", "adc") else "t2w"]

    def get_significant_mask(self, modality: str) -> Volume:
        labels = self.get_labels(modality)
        return Volume(labels.array > len(self.grades) - self.significant_count, labels.grid)


def _read_outlines(lesion: LesionFiles, grid: Grid) -> list[dict[str, Array]]:
    """Return the flat voxel indices of each finding in `lesion`, by image. An empty mask has no finding.

    Unless `is_single_finding`, each component of the first mask is a finding, and each component of the
    second belongs to the finding with the nearest centroid.
    """
    findings: list[dict[str, Array]] = []
    centroids: list[Array] = []
    for name, path in lesion.masks.items():
        mask = read_lesion_mask(path, grid, remove_specks=lesion.is_single_finding).array
        voxels, is_first = np.flatnonzero(mask), not findings
        labels = mask if lesion.is_single_finding else ndimage.label(mask, CONNECTIVITY)[0]
        components, inverse = np.unique(labels.ravel()[voxels], return_inverse=True)
        _enforce_finding_limit(len(components))
        for members in (voxels[inverse == index] for index in range(len(components))):
            centroid = grid.to_positions(np.mean(np.unravel_index(members, grid.shape), axis=1))
            if is_first:
                findings.append({name: members})
                centroids.append(centroid)
            else:
                nearest = findings[np.linalg.norm(centroids - centroid, axis=1).argmin()]
                nearest[name] = np.union1d(nearest.get(name, members), members)
    return findings


def _enforce_finding_limit(count: int) -> None:
    if count > MAX_LESION_COUNT:
        reason = f"the lesion masks have {count:,} components; the limit is {MAX_LESION_COUNT}"
        raise LimitExceededError(reason, limit=MAX_LESION_COUNT)


@dataclass(frozen=True)
class FindingMatches:
    """A prediction at one threshold, under PI-CAI's hit criterion."""

    hit_confidences: Array
    """For each significant finding, the peak of the lesion that hits either of its outlines, or 0."""
    false_positives: Array
    """The peak of each lesion that hits no outline of a significant finding."""
    dice: float
    """Against the T2W outlines. It is NaN if both masks are empty."""


class FindingMatcher:
    """Matches predictions to significant findings. A lesion on any other finding is a false positive."""

    def __init__(self, region: Region, findings: Findings, min_volume_ml: float) -> None:
        skipped_count = len(findings.grades) - findings.significant_count
        self._finding_count = findings.significant_count
        self._truths = [
            GroundTruth(region, Volume(v.array.clip(skipped_count) - skipped_count, v.grid), min_volume_ml)
            for v in map(findings.get_labels, OUTLINED_IMAGES)
        ]

    def match_findings(self, probability: Array, thresholds: Sequence[float]) -> Iterator[FindingMatches]:
        """Yield the matches of the region's `probability` at each of the ascending `thresholds`."""
        predictions = [truth.measure_predictions(probability, thresholds) for truth in self._truths]
        threshold_indices, peaks, counts, _ = predictions[0]  # Only the overlaps depend on the outline.
        ious = np.zeros((len(peaks), self._finding_count))
        for outline in predictions:
            columns = ious[:, : outline.ious.shape[1]]
            np.maximum(columns, outline.ious, out=columns)
        hit_confidences = np.zeros((len(thresholds), self._finding_count), np.float32)
        assign_confidences(ious, threshold_indices, peaks, hit_confidences)
        is_unmatched, true_size = (ious < PICAI_MIN_IOU).all(1), self._truths[0].lesions["size"].sum()
        for index, hits in enumerate(hit_confidences):
            rows = threshold_indices == index
            total_size = true_size + counts[rows].sum()
            dice = 2 * counts[rows, 1:].sum() / total_size if total_size else np.nan
            yield FindingMatches(hits, peaks[rows & is_unmatched], float(dice))

    def classify_lesions(self, labels: Array) -> list[bool]:
        """Return whether each lesion of `label_lesions` hits a significant finding."""
        (matches,) = self.match_findings(labels.astype(np.float32), [0.5])
        return [label not in matches.false_positives for label in range(1, int(labels.max()) + 1)]
