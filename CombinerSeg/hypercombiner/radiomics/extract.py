"""Voxel-wise feature values and feature maps of an image within a mask."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
from scipy.spatial import KDTree

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InvalidValueError, add_error_context
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.errors import ImageError, MaskError
from hypercombiner.radiomics.families import FEATURES
from hypercombiner.radiomics.filters import NamedArrays, apply_filters
from hypercombiner.radiomics.preprocessing import get_padded_box, preprocess_image
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.radiomics.windows import compute_window_features

MAX_BATCH_VALUES = 2**25  # 256 MB. A larger request is computed in batches of features.


def feature_maps(
    image: Volume,
    mask: Volume,
    settings: Extraction,
    *,
    outside: float = 0,
    binnings: dict[str, Binning] | None = None,
) -> Iterator[tuple[str, Volume]]:
    """Yield the name and the float64 map, on the grid of `image`, of each feature that `settings` select.

    `mask` may be on any grid. Maps hold `outside` where it is 0. See `feature_values` for `binnings`.
    """
    inside = align_mask(mask, image.grid)
    voxels = np.flatnonzero(inside)
    for name, values in feature_values(image, inside, settings.list_features(), settings, binnings=binnings):
        array = np.full(inside.shape, outside, float)
        array.put(voxels, values)
        yield name, Volume(array, image.grid)


def align_mask(mask: Volume, grid: Grid) -> Array:
    """Return a boolean array of the voxels of `grid` whose centre lies in `mask`."""
    inside = (mask.array != 0) & np.isfinite(mask.array)
    if not inside.any():
        raise MaskError("the mask is empty", problem="empty")
    inside = Volume(inside, mask.grid).resample_labels(grid).array
    if not inside.any():
        raise MaskError("the mask covers no voxel of the image", problem="no_overlap")
    return np.asarray(inside)


def feature_values(
    image: Volume,
    mask: Array,
    features: Sequence[str],
    settings: Extraction,
    at: Array | None = None,
    *,
    binnings: dict[str, Binning] | None = None,
) -> NamedArrays:
    """Yield each of `features` with its values, in C order, at the voxels of `at` (default: `mask`).

    `features` are full names, such as original_glcm_Contrast. They are yielded grouped by filtered image, so
    their order may change. `at` must be a subset of `mask`. A NaN or infinite voxel is excluded from every
    window, and its own values are NaN. The binning used for each filtered image is stored in `binnings`.
    """
    features_by_image = _group_by_image(features)
    mask = mask.astype(bool, copy=False)
    centre_mask = mask if at is None else at.astype(bool, copy=False)
    if not mask.any():
        raise MaskError("the mask is empty", problem="empty")
    if (centre_mask & ~mask).any():
        raise ValueError("`at` must be a subset of `mask`")
    if not (is_finite := np.isfinite(image.array))[mask].any():
        raise ImageError("the image is NaN or infinite at every voxel of the mask", problem="undefined")
    has_value, centre_mask = is_finite[centre_mask], centre_mask & is_finite
    if not centre_mask.any():
        yield from ((name, np.full(len(has_value), np.nan)) for name in dict.fromkeys(features))
        return

    source, mask = preprocess_image(image, mask, settings)
    is_finite = np.isfinite(source.array)
    centre_indices: Array | slice = slice(None)
    if source.grid is not image.grid:
        positions = image.grid.to_positions(np.argwhere(centre_mask))
        centre_mask, centre_indices = _find_nearest_voxels(positions, Volume(mask & is_finite, source.grid))
    box = get_padded_box(mask, settings.kernel_radius)
    support = np.zeros_like(mask)
    support[box] = is_finite[box] & (mask[box] | (not settings.masked_kernel))

    for name, array in apply_filters(source, support, features_by_image, settings):
        with add_error_context(f"{name} image"):
            binning = settings.get_binning(name)
            if binning == Binning() and _is_rounding_noise(name, array[support], source.array[support]):
                binning = Binning(count=1)
            binning = binning.resolve_width(array[support])
            if binnings is not None:
                binnings[name] = binning
            cropped, shift = Volume(array, source.grid).crop(box), settings.get_shift(name)
            for feature, computed in _compute_in_batches(
                cropped, support[box], centre_mask[box], features_by_image[name], binning, shift, settings
            ):
                values = np.full(len(has_value), np.nan)
                values[has_value] = computed[centre_indices]
                yield f"{name}_{feature}", values


def _group_by_image(features: Sequence[str]) -> dict[str, list[str]]:
    """Return the features of each filtered image, sorted so that those of one family are adjacent."""
    groups: dict[str, set[str]] = {}
    for full_name in features:
        image, _, feature = full_name.partition("_")
        if feature not in FEATURES:
            reason = f"{full_name} is not a feature name, such as original_glcm_Contrast"
            raise InvalidValueError(reason, name=full_name)
        groups.setdefault(image, set()).add(feature)
    return {image: sorted(names, key=FEATURES.index) for image, names in groups.items()}


def _is_rounding_noise(name: str, values: Array, unfiltered: Array) -> bool:
    """Detect the LoG filter's noise in a uniform region, which an automatic width would show as texture."""
    return name.startswith("log") and bool(np.ptp(values) < 1e-9 * np.abs(unfiltered, dtype=float).max())


def _find_nearest_voxels(positions: Array, mask: Volume) -> tuple[Array, Array]:
    """Return a mask of the voxels of `mask` nearest to `positions`, and each position's index among them."""
    voxels = np.argwhere(mask.array)
    nearest = KDTree(mask.grid.to_positions(voxels)).query(positions)[1]
    distinct, indices = np.unique(nearest, return_inverse=True)
    nearest_mask = np.zeros_like(mask.array)
    nearest_mask[tuple(voxels[distinct].T)] = True
    return nearest_mask, indices


def _compute_in_batches(
    image: Volume,
    support: Array,
    centres: Array,
    features: list[str],
    binning: Binning,
    shift: float,
    settings: Extraction,
) -> NamedArrays:
    array, radius, voxel_mm3 = image.array, settings.kernel_radius, 1000 * image.grid.voxel_ml
    order: Array | slice = slice(None)
    if settings.planar:
        arrays = array, support, centres, np.arange(array.size).reshape(array.shape)
        array, support, centres, indices = (_tile_slices(a, settings.slice_axis, radius) for a in arrays)
        order = np.argsort(indices[centres])
    for batch in batched(features, max(MAX_BATCH_VALUES // int(centres.sum()), 1)):
        rows = compute_window_features(
            array, support, centres, batch, radius=radius, binning=binning, voxel_mm3=voxel_mm3, shift=shift
        )
        yield from ((feature, row[order]) for feature, row in zip(batch, rows, strict=True))


def _tile_slices(array: Array, axis: int, gap: int) -> Array:
    """Lay out the slices along `axis` in one plane, `gap` rows apart, so that no window spans two of them."""
    slices = np.pad(np.moveaxis(array, axis, 0), ((0, 0), (0, gap), (0, 0)))
    return slices.reshape(1, -1, slices.shape[2])
