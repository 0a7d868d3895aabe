"""A subject prepared for fast extraction of arbitrarily transformed patches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional as F

from hypercombiner.data.region import grow_zones
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.models.cards import LesionCard
from hypercombiner.preprocessing import network_input
from hypercombiner.utils.cache import Arrays
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.recipe import PREPROCESSING_FIELDS
from hypercombiner_training.segmentation.simulation import SyntheticPatch

OVERSAMPLING = (1, 1.5, 1.5)  # Interpolating from a grid this much finer blurs about as much as inference.
IGNORE_RADIUS_MM = 7  # Benign findings often resemble cancer, so the loss ignores voxels this close to one.


@dataclass(frozen=True, eq=False)
class PatchSource:
    subject: Subject
    card: LesionCard
    cache: CaseCache | None = None
    """With a cache, derived arrays are computed once and memory-mapped, so no worker holds the cohort."""
    benign_positions: Array | tuple[()] = ()
    """The LPS positions of benign findings, (finding, 3)."""
    grade_targets: tuple[float, float] = (0, 0)

    @cached_property
    def modalities(self) -> tuple[str, ...]:
        return tuple(name for name in self.card.network.modalities if name in self.subject.case.images)

    @cached_property
    def grid(self) -> Grid:
        return network_input.build_lesion_grid(self.subject.zones, self.card)

    def get_statistics(self, modality: str) -> tuple[float, float]:
        """Return the centre and scale that standardise an image."""
        centre, scale = self._gland_arrays[modality].tolist()
        return centre, scale

    def get_reference_intensity(self, modality: str) -> float:
        """Return the intensity that a `SyntheticPatch` scales to 1."""
        return self.get_statistics(modality)[0] or 1

    def get_positions(self, mask_name: str) -> Array:
        """Return the LPS positions, (voxel, 3), of the "gland" or of the real "lesions"."""
        return self.grid.to_positions(np.argwhere(self._gland_arrays[mask_name]))

    def resample_patch(self, grid: Grid) -> SyntheticPatch:
        images = {n: self._resample_image(n, grid) / self.get_reference_intensity(n) for n in self.modalities}
        masks = network_input.compute_zone_masks(self.subject.zones, grid)
        patch = SyntheticPatch(images, masks, self.card.spacing)
        patch.lesions |= self.subject.resample_lesions(grid)
        return patch

    def restore_intensities(self, patch: SyntheticPatch) -> dict[str, Array]:
        """Return the images of `patch` in the units of the scan, with 0 outside it."""
        return {n: np.nan_to_num(patch.images[n]) * self.get_reference_intensity(n) for n in patch.images}

    def interpolate_patch(self, grid: Grid) -> tuple[SyntheticPatch, dict[str, Array], Array]:
        """Return the images on `grid`, each image's target, and the mask of the voxels with valid targets."""
        coordinates = (2 * self._fine_grid.to_indices(_list_positions(grid)) + 1) / self._fine_grid.shape - 1
        points = torch.from_numpy(coordinates[None, ..., ::-1].astype(np.float32))
        channels = F.grid_sample(self._channels, points, align_corners=False)[0].numpy()
        images, targets = {}, {}
        for name, (values, weight, target) in zip(
            self.modalities, channels[4:].reshape(-1, 3, *grid.shape), strict=True
        ):
            images[name], targets[name] = values / np.where(weight > 0.5, weight, np.float32(np.nan)), target
        patch = SyntheticPatch(images, channels[:2], self.card.spacing)
        patch.lesions |= channels[2] > 0.5
        return patch, targets, channels[3] > 0.5

    @cached_property
    def _fine_grid(self) -> Grid:
        return self.grid.with_spacing(self.grid.spacing / OVERSAMPLING)

    @cached_property
    def _gland_arrays(self) -> Arrays:
        return self._load_arrays(self._measure_gland)

    @cached_property
    def _channels(self) -> torch.Tensor:
        return torch.from_numpy(self._load_arrays(self._stack_channels)["channels"])

    def _load_arrays(self, compute: Callable[[], Arrays]) -> Arrays:
        options = self.card.model_dump(include=PREPROCESSING_FIELDS), self.modalities, self.benign_positions
        key = compute.__name__, self.subject.key, options, self.grade_targets
        return self.cache.get_arrays(key, compute) if self.cache else compute()

    def _measure_gland(self) -> Arrays:
        gland = network_input.compute_zone_masks(self.subject.zones, self.grid).sum(axis=0) > 0.5
        targets = [self.subject.resample_target(n, self.grid, self.grade_targets) for n in self.modalities]
        arrays = {
            "gland": gland,
            "lesions": np.max(targets, axis=0) > min(filter(None, (*self.grade_targets, 1))) / 2,
        }
        for name in self.modalities:
            values = self._resample_image(name, self.grid)[gland]
            arrays[name] = np.array(network_input.compute_gland_statistics(name, values, self.card), float)
        return arrays

    def _stack_channels(self) -> Arrays:
        """Stack all masks and images on the fine grid, so that one interpolation extracts a patch."""
        grid, zones, margin_mm = self._fine_grid, self.subject.zones, self.card.margin_mm
        patch, zones = self.resample_patch(grid), zones.crop(zones.get_bounding_box(margin_mm))
        valid = Volume(grow_zones(zones, margin_mm) > 0, zones.grid).resample_labels(grid).array
        for position in self.benign_positions:
            distances_mm = np.linalg.norm(_list_positions(grid) - position, axis=-1)
            valid &= (distances_mm > IGNORE_RADIUS_MM) | patch.lesions
        channels = [*patch.masks, patch.lesions, valid]
        for name, image in patch.images.items():
            target = self.subject.resample_target(name, grid, self.grade_targets)
            channels += [np.nan_to_num(image), ~np.isnan(image), target]
        return {"channels": np.array([channels], np.float32)}

    def _resample_image(self, modality: str, grid: Grid) -> Array:
        return self.subject.case.images[modality].resample(grid, outside=np.nan).array


def _list_positions(grid: Grid) -> Array:
    return grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1))
