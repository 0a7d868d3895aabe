"""Training patches for the gland and zone network."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from hypercombiner.data.modalities import ZONES
from hypercombiner.data.volume import Array, Volume
from hypercombiner.models.cards import AnatomyCard
from hypercombiner.preprocessing.network_input import compute_window_statistics, standardise_values
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.augmentation import augment_intensity, make_patch_grid, sample_pose
from hypercombiner_training.segmentation.simulation import LesionParameters, SyntheticPatch

IGNORE_LABEL = -1
MIN_FULL_VIEW_MM = 120


class ZonePatchSampler:
    """Samples augmented T2W patches with their zone labels.

    A network trained only on crops of the gland would detect glands throughout the pelvis. So scans with a
    full field of view also supply patches far from the gland, and the background around the crops.
    """

    def __init__(self, subjects: list[Subject], card: AnatomyCard, shape: tuple[int, ...]) -> None:
        self.subjects, self.card, self.shape = subjects, card, shape
        self.full_views = [subject for subject in subjects if _has_full_view(subject)]
        self.statistics = {
            s: compute_window_statistics(s.case.images["t2w"], s.gland_centre, card.window_mm)
            for s in subjects
        }

    def __call__(self, size: int, rng: Generator) -> list[Array]:
        """Return a batch of images and a batch of labels, each (sample, slice, row, column)."""
        return [np.stack(part) for part in zip(*(self.sample_patch(rng) for _ in range(size)), strict=True)]

    def sample_patch(self, rng: Generator) -> tuple[Array, Array]:
        """Return a standardised image, and labels that are `IGNORE_LABEL` outside the subject's scan."""
        choice, pose = rng.random(), sample_pose(rng)
        if choice < 0.035:
            return self._sample_noise_patch(rng)
        if choice < 0.27 and self.full_views:
            subject = self.full_views[rng.integers(len(self.full_views))]
            shift_mm = rng.uniform(-1, 1, 3) * ([70, 70, 9] if choice < 0.2 else [12, 12, 9])
        else:
            subject = self.subjects[rng.integers(len(self.subjects))]
            shift_mm = rng.normal(0, [7, 7, 5])

        patch = self._resample_patch(subject, shift_mm, pose)
        values, scanned = patch.array, ~np.isnan(patch.array)
        labels = subject.zones.resample_labels(patch.grid).array.astype(np.int64)
        labels[~scanned] = IGNORE_LABEL
        if (labels > 0).any() and rng.random() < 0.45:
            values = self._add_tumour(values, labels, rng)
        image = self._standardise_patch(subject, values)
        if self.full_views and subject not in self.full_views and rng.random() < 0.8:
            donor = self.full_views[rng.integers(len(self.full_views))]
            offset_mm = subject.gland_centre + shift_mm - subject.case.grid.centre
            background = self._standardise_patch(donor, self._resample_patch(donor, offset_mm, pose).array)
            image = np.where(scanned | ~scanned.any(axis=(1, 2), keepdims=True), image, background)
        return np.where(np.isnan(image), 0, augment_intensity(np.nan_to_num(image), rng)), labels

    def _resample_patch(self, subject: Subject, shift_mm: Array, pose: Array) -> Volume:
        """Return a T2W patch centred `shift_mm` (LPS) from the gland's centre, with NaN outside the scan."""
        t2w = subject.case.images["t2w"]
        grid = make_patch_grid(t2w.grid, subject.gland_centre + shift_mm, pose, self.shape, self.card.spacing)
        return t2w.resample(grid, outside=np.nan)

    def _standardise_patch(self, subject: Subject, values: Array) -> Array:
        return np.where(np.isnan(values), np.nan, standardise_values(values, *self.statistics[subject]))

    def _add_tumour(self, values: Array, labels: Array, rng: Generator) -> Array:
        """Insert a dark tumour, which must not be mistaken for transition zone and get that zone's rule."""
        reference = np.abs(values[labels > 0]).mean() or 1
        masks = np.array([labels == zone for zone in ZONES], np.float32)
        patch = SyntheticPatch({"t2w": values / reference}, masks, self.card.spacing)
        tumour = LesionParameters({"t2w": rng.uniform(0.4, 0.8)}, rng.uniform(9, 28), rng.uniform(1, 2))
        patch.add_lesion(tumour, rng)
        return np.asarray(patch.images["t2w"] * reference)

    def _sample_noise_patch(self, rng: Generator) -> tuple[Array, Array]:
        """Return blurred noise labelled as background, so that an image without a gland yields no gland."""
        noise = ndimage.gaussian_filter(rng.normal(size=self.shape), rng.random() ** 2 * np.array([2, 5, 5]))
        mean, deviation = noise.mean(), noise.std() / rng.uniform(0.2, 1.1)
        return standardise_values(noise.astype(np.float32), mean, deviation), np.zeros(self.shape, np.int64)


def _has_full_view(subject: Subject) -> bool:
    return bool((subject.case.grid.spacing * subject.case.grid.shape)[1:].min() >= MIN_FULL_VIEW_MM)
