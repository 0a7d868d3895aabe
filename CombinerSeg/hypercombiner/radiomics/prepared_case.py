"""The resampled and normalised inputs of a radiomics model. Training and prediction share this code."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.checks import UnusableImageError, check_coverage, infer_adc_scale, resample_mri
from hypercombiner.data.modalities import CLINICAL_VALUES, MRI, get_display_name
from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import MissingInputError, add_error_context
from hypercombiner.quantitative import pet
from hypercombiner.radiomics import context
from hypercombiner.radiomics.card import PET_FEATURES, SCALAR_FEATURES, RadiomicsCard, get_source_images
from hypercombiner.radiomics.errors import ImageError
from hypercombiner.radiomics.extract import feature_values
from hypercombiner.radiomics.filters import NamedArrays
from hypercombiner.radiomics.gland import Gland
from hypercombiner.utils.text import format_list

_FILL_SIGMA_MM = 1
_CLIP_PERCENTILES = (0.5, 99.5)  # Otherwise one outlier would shift every bin edge, and so the whole map.


@dataclass(frozen=True, eq=False)
class PreparedCase:
    """Images on the gland's grid. ADC and SUV keep their units; the others are standardised in the gland.

    Outside the gland, each image is a smooth extrapolation of its inside. The filters, which read beyond the
    outline, therefore give the same result for any crop that contains the gland.
    """

    card: RadiomicsCard
    gland: Gland
    images: dict[str, Array]
    values: dict[str, float]
    missing_mask: Array
    """The gland voxels at which at least one image has no data."""
    notes: tuple[str, ...]

    @classmethod
    def from_case(cls, card: RadiomicsCard, case: Case, zones: Volume, features: Sequence[str]) -> Self:
        """Prepare the images from which `features` are computed."""
        names = get_source_images(features)
        labels = {name: f"{name} ({value[0]})" for name, value in CLINICAL_VALUES.items() if name in features}
        _require_inputs(labels, case.values)
        _require_inputs({name: get_display_name(name) for name in names}, case.images)
        gland = Gland.from_zones(zones, card.spacing)
        images, values, missing_mask, notes = {}, dict(case.values), np.zeros_like(gland.mask), []
        for name in names:
            with add_error_context(case.describe_input(name)):
                array, has_data = _resample_image(name, case.get_masked_image(name), gland)
                notes.append(check_coverage(name, has_data[gland.mask].mean()))
                if name == "pet":
                    image = case.images[name]
                    pet.check_suv_values(image.crop(pet.get_pet_crop_box(image.grid, gland.grid)))
                    values |= zip(PET_FEATURES, (array[has_data].max(), array[has_data].mean()), strict=True)
                else:
                    array = _normalise_image(name, array, has_data)
            images[name] = np.where(has_data, array, gland.smooth_image(array, _FILL_SIGMA_MM, has_data))
            missing_mask |= gland.mask & ~has_data
        return cls(card, gland, images, values, missing_mask, tuple(filter(None, notes)))

    def compute_table(
        self,
        features: Sequence[str],
        centre_mask: Array,
        flip: tuple[int, ...] = (),
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> Array:
        """Return a float32 table of shape (voxel, feature), with the voxels of `centre_mask` in C order.

        Texture is computed on the images flipped along the axes `flip`. An undefined value, such as the
        texture of an isolated voxel, becomes 0.
        """
        table = np.empty((np.count_nonzero(centre_mask), len(features)), np.float32)
        columns = {name: index for index, name in enumerate(features)}
        for completed, (name, values) in enumerate(self._compute_columns(features, centre_mask, flip)):
            progress(completed / len(features))
            table[:, columns[name]] = np.nan_to_num(values).clip(-1e30, 1e30)
        return table

    @cached_property
    def _contexts(self) -> dict[str, context.ContextFeatures]:
        """Each image's local means. They do not depend on the flip, so all flips of a case share them."""
        return {name: context.ContextFeatures(self.gland, image) for name, image in self.images.items()}

    def _compute_columns(self, features: Sequence[str], centres: Array, flip: tuple[int, ...]) -> NamedArrays:
        textures: dict[str, list[str]] = {}
        for feature in features:
            source, _, name = feature.partition("_")
            if feature in SCALAR_FEATURES:
                yield feature, np.full(np.count_nonzero(centres), self.values[feature])
            elif feature in context.POSITION_FEATURES:
                yield feature, context.compute_position_feature(self.gland, feature, centres)
            elif name in context.CONTEXT_FEATURES:
                yield feature, self._contexts[source].compute_feature(name, centres)
            else:
                textures.setdefault(source, []).append(name)
        for source, names in textures.items():
            indices = np.arange(centres.size).reshape(centres.shape)
            arrays = self.images[source], self.gland.mask, centres, indices
            image, mask, flipped, indices = (np.ascontiguousarray(np.flip(array, flip)) for array in arrays)
            volume, order = Volume(image, self.gland.grid), np.argsort(indices[flipped])
            for name, values in feature_values(volume, mask, names, self.card.extraction, flipped):
                yield f"{source}_{name}", values[order]


def _require_inputs(labels: dict[str, str], available: Container[str]) -> None:
    if missing := [name for name in labels if name not in available]:
        reason = f"the radiomics model needs {format_list(labels[n] for n in missing)}, which the case lacks"
        raise MissingInputError(reason, name=missing[0], option=missing[0])


def _resample_image(name: str, image: Volume, gland: Gland) -> tuple[Array, Array]:
    """Return `image` on the gland's grid, and the mask of the gland voxels at which it has data."""
    if not image.array.any():
        raise UnusableImageError("the image is blank", problem="blank")
    if name not in MRI:  # In PET and in DCE maps, 0 is a valid measurement.
        array = image.resample(gland.grid, outside=np.nan).array
        return array, gland.mask & np.isfinite(array)
    array, missing_mask = resample_mri(image, gland.grid)
    return array, gland.mask & ~missing_mask


def _normalise_image(name: str, array: Array, has_data: Array) -> Array:
    low, high = np.percentile(array[has_data], _CLIP_PERCENTILES)
    array = array.clip(float(low), float(high))
    median, deviation = float(np.median(array[has_data])), float(array[has_data].std(dtype=float))
    if deviation <= 1e-5 * abs(median):
        raise ImageError(f"the image has the constant value {median:g} inside the gland", problem="constant")
    return array * infer_adc_scale(median) if name == "adc" else (array - median) / deviation
