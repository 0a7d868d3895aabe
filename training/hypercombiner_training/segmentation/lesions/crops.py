"""Cases preprocessed exactly as for inference, and random crops of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from hypercombiner.data.modalities import ZONES, get_display_name
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.evaluation.ground_truth import GroundTruth
from hypercombiner.models.cards import LesionCard
from hypercombiner.networks.dynunet import import_monai
from hypercombiner.preprocessing import network_input
from hypercombiner.quantitative.pet import check_suv_values
from hypercombiner.utils.digest import compute_digest
from hypercombiner_training.data.cache import CaseCache, Volumes
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.lesions.task import LesionSample
from hypercombiner_training.segmentation.recipe import PREPROCESSING_FIELDS

FOREGROUND_FRACTION = 0.5  # The fraction of a positive case's crops that are centred on a lesion.


@dataclass(frozen=True, eq=False)
class PreprocessedCase:
    """Volumes on the network's grid: zones, `lesions`, `region`, and each image with its `valid` mask."""

    volumes: Volumes
    card: LesionCard

    @classmethod
    def from_subject(cls, subject: Subject, card: LesionCard, cache: CaseCache) -> Self:
        """Preprocess `subject` through `cache`. An InputError lists every image that cannot be used."""
        options = card.model_dump(include=PREPROCESSING_FIELDS)
        key = compute_digest(subject.key, options, card.network.modalities)
        return cls(cache.get_volumes(key, lambda: (_preprocess_subject(subject, card), None))[0], card)

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(name for name in self.card.network.modalities if name in self.volumes)

    def to_sample(self, arrays: Mapping[str, Array] | None = None) -> LesionSample:
        """Return the whole grid as a sample, or else `arrays`, which are a crop of `volumes`."""
        arrays = arrays or {name: volume.array for name, volume in self.volumes.items()}
        masks, names = np.array([arrays[zone] for zone in ZONES.values()]), self.modalities
        inputs = {name: network_input.stack_input_channels(arrays[name], masks, self.card) for name in names}
        valid = {name: arrays[f"valid {name}"] > 0.5 for name in names}
        return LesionSample(inputs, arrays["lesions"] > 0.5, valid)


@dataclass(frozen=True)
class CropSampler:
    """Samples crops without augmentation, as for the paper's U-Net, or with nnU-Net's augmentation."""

    cases: Sequence[PreprocessedCase]
    shape: tuple[int, ...]
    augment: bool = False

    def __call__(self, size: int, rng: Generator) -> list[LesionSample]:
        return [self._sample_crop(self.cases[int(rng.integers(len(self.cases)))], rng) for _ in range(size)]

    def _sample_crop(self, case: PreprocessedCase, rng: Generator) -> LesionSample:
        lesions, shape = case.volumes["lesions"].array, np.array(self.shape)
        is_foreground = lesions.any() and rng.random() < FOREGROUND_FRACTION
        centres = np.flatnonzero(lesions if is_foreground else case.volumes["region"].array)
        start = np.unravel_index(rng.choice(centres), lesions.shape) - shape // 2
        start = np.clip(start + rng.integers(-shape // 4, shape // 4 + 1), 0, (lesions.shape - shape).clip(0))
        patch = np.zeros((len(case.volumes), *shape), np.float32)
        for channel, volume in zip(patch, case.volumes.values(), strict=True):
            crop = volume.array[tuple(map(slice, start, start + shape))]
            channel[tuple(map(slice, crop.shape))] = crop
        if not self.augment:
            return case.to_sample(dict(zip(case.volumes, patch, strict=True)))
        spatial, intensity = (t.set_random_state(int(rng.integers(2**31))) for t in _build_transforms())
        arrays = dict(zip(case.volumes, np.asarray(spatial(patch)), strict=True))
        arrays |= {name: np.asarray(intensity(arrays[name][None]))[0] for name in case.modalities}
        return case.to_sample(arrays)


@cache
def _build_transforms() -> tuple[Any, Any]:
    """Return nnU-Net's spatial and intensity transforms. The gland is symmetric only from left to right."""
    transforms = import_monai().transforms
    spatial = [
        transforms.RandAffine(0.36, (np.pi / 6, 0, 0), scale_range=(0, 0.3, 0.3), padding_mode="zeros"),
        transforms.RandFlip(0.5, spatial_axis=2),
    ]
    intensity = [
        transforms.RandGaussianNoise(0.1, std=0.3),
        transforms.RandGaussianSmooth((0, 0), (0.5, 1), (0.5, 1), prob=0.1),
        transforms.RandScaleIntensity(0.25, 0.15),
        transforms.RandSimulateLowResolution(0.125, zoom_range=(0.5, 1)),
        transforms.RandAdjustContrast(0.1, (0.7, 1.5), invert_image=True, retain_stats=True),
        transforms.RandAdjustContrast(0.3, (0.7, 1.5), retain_stats=True),
    ]
    return transforms.Compose(spatial), transforms.Compose(intensity)


def _preprocess_subject(subject: Subject, card: LesionCard) -> Volumes:
    grid = network_input.build_lesion_grid(subject.zones, card)
    masks = network_input.compute_zone_masks(subject.zones, grid)
    region = Region.from_zones(subject.zones, card.margin_mm)
    arrays = dict(zip(ZONES.values(), masks, strict=True)) | {"lesions": subject.resample_lesions(grid)}
    arrays["region"] = region.paint(np.ones(len(region.voxels), bool)).resample_labels(grid).array
    if subject.lesion and subject.has_lesion:  # Reject now any mask that validation would reject at the end.
        GroundTruth.from_mask(region, subject.lesion, card.smallest_lesion_ml)
    errors = []
    for name in filter(subject.case.images.__contains__, card.network.modalities):
        image = subject.case.images[name]
        try:
            with add_error_context(get_display_name(name)):
                if name == "pet":
                    check_suv_values(Volume(np.nan_to_num(image.array), image.grid))
                arrays[name], missing = network_input.preprocess_image(name, image, grid, masks, card)
                arrays[f"valid {name}"] = arrays["region"] & ~missing
        except InputError as error:
            errors.append(error)
    if errors:
        raise replace(errors[0], reason="; ".join(map(str, errors)), sources=())
    return {name: Volume(array, grid) for name, array in arrays.items()}
