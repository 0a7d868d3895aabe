"""Augmented training patches for lesion networks, with real and simulated lesions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from hypercombiner.data.volume import Array
from hypercombiner.preprocessing.network_input import DWI_CONTRAST, stack_input_channels, standardise_values
from hypercombiner_training.segmentation import augmentation
from hypercombiner_training.segmentation.lesions.patch_source import PatchSource
from hypercombiner_training.segmentation.lesions.task import LesionSample
from hypercombiner_training.segmentation.simulation import LesionDistribution, SyntheticPatch

# Real transition-zone cancers are anterior. On T2W, only that distinguishes them from stromal nodules.
LOCATIONS = ("anterior", "peripheral", "anywhere")


@dataclass(frozen=True)
class LesionPatchSampler:
    sources: Sequence[PatchSource]
    shape: tuple[int, ...]
    distribution: LesionDistribution | None = None
    """With a distribution, simulated lesions and mimics are inserted."""
    slabs: Sequence[PatchSource] = ()
    """Repeated single slices through real findings."""
    synthetic_dwi: bool = False

    def __call__(self, size: int, rng: Generator) -> list[LesionSample]:
        """Return `size` patches of `sources`, followed by twice as many of `slabs`.

        If lesions are simulated and a minority of the sources has all modalities, it supplies half of them.
        """
        complete = [source for source in self.sources if source.modalities == source.card.network.modalities]
        partial = [source for source in self.sources if source.modalities != source.card.network.modalities]
        is_scarce = self.distribution and 0 < len(complete) < len(partial)
        pools, first = [complete, partial] if is_scarce else [list(self.sources)], rng.integers(2)
        sample_pools = [pools[(first + index) % len(pools)] for index in range(size)]
        patches = [self._sample_patch(pool[rng.integers(len(pool))], rng) for pool in sample_pools]
        slab_indices = rng.integers(len(self.slabs), size=2 * size) if self.slabs else ()
        return patches + [self._sample_patch(self.slabs[index], rng, is_slab=True) for index in slab_indices]

    def _sample_patch(self, source: PatchSource, rng: Generator, *, is_slab: bool = False) -> LesionSample:
        card, scan, shape = source.card, source.subject.case.grid, self.shape
        lesions = source.get_positions("lesions")
        centres = lesions if len(lesions) and rng.random() < 0.65 else source.get_positions("gland")
        centre = rng.choice(centres) + rng.normal(0, 5, 3)
        if is_slab:  # A slab keeps its own slices.
            shape = (scan.shape[0], *shape[1:])
            centre = scan.to_positions([shape[0] // 2, *scan.to_indices(centre)[1:]])
        pose = augmentation.sample_pose(rng, planar=is_slab)
        grid = augmentation.make_patch_grid(scan, centre, pose, shape, card.spacing)
        patch, targets, valid = source.interpolate_patch(grid)
        real_lesions, statistics = patch.lesions.copy(), {n: source.get_statistics(n) for n in patch.images}
        if (
            self.synthetic_dwi
            and "adc" in patch.images
            and "dwi" in set(card.network.modalities) - set(targets)
        ):
            gland = patch.masks.sum(axis=0)
            patch.images["dwi"] = augmentation.synthesise_dwi(patch.images, gland, card.adc_reference, rng)
            targets["dwi"], statistics["dwi"] = targets["adc"], (1, 1 / DWI_CONTRAST)
        if self.distribution and not (is_slab and rng.random() < 0.7):
            _add_lesions(patch, self.distribution, card.adc_reference, rng)

        inputs = {}
        for name, image in augmentation.augment_diffusion(patch.images, card.adc_reference, rng).items():
            level, scale = statistics[name]
            values = standardise_values(image * (level or 1), level, scale)
            if name == "t2w":
                values = np.where(np.isnan(image), 0, augmentation.augment_intensity(values, rng, 0.6))
            # Zones are derived from T2W, and diffusion images are often misaligned by a few millimetres.
            shift = rng.normal(0, 0.6 if name == "t2w" else 1.6, 3) * (0.6, 1, 0.6) / card.spacing
            inputs[name] = stack_input_channels(values, _shift_masks(patch.masks, shift), card)
            targets[name] = np.maximum(targets[name], patch.lesions & ~real_lesions)
        return LesionSample(
            inputs, patch.lesions, {n: valid & ~np.isnan(patch.images[n]) for n in inputs}, targets
        )


def _add_lesions(
    patch: SyntheticPatch, distribution: LesionDistribution, adc_reference: float, rng: Generator
) -> None:
    """Insert lesions and mimics. Diffusion has few real lesions, so it gets more than T2W alone does."""
    has_diffusion = set(patch.images) != {"t2w"}
    if rng.random() < 0.4:
        patch.add_nodule(rng)
    if has_diffusion and rng.random() < 0.3:
        patch.add_mimic(distribution.sample_lesion(rng, adc_reference), rng)
    if has_diffusion and rng.random() < 0.15:
        patch.add_pile_up(rng)
    for _ in range(rng.choice(3, p=[0.25, 0.55, 0.2] if has_diffusion else [0.55, 0.45, 0])):
        lesion = distribution.sample_lesion(rng, adc_reference)
        location = rng.choice(LOCATIONS, p=[0.2, 0, 0.8] if has_diffusion else [0.35, 0.5, 0.15])
        patch.add_lesion(replace(lesion, location=location), rng)


def _shift_masks(masks: Array, voxel_shifts: Array) -> Array:
    for axis, shift in enumerate(voxel_shifts.round().astype(int), start=1):
        masks = masks.take(np.arange(masks.shape[axis]) - shift, axis, mode="clip")
    return masks
