"""Image filters, with the names, values and data types of PyRadiomics."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pywt
import SimpleITK as sitk
from scipy import ndimage

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InvalidValueError, LimitExceededError
from hypercombiner.radiomics.binary_patterns import compute_lbp_2d, compute_lbp_3d
from hypercombiner.radiomics.errors import ImageError
from hypercombiner.radiomics.settings import Extraction, Filter

MAX_FILTERED_VOXELS = 50_000_000  # The wavelet bands of an image of this size take about 3 GB.

type NamedArrays = Iterator[tuple[str, Array]]


def apply_filters(image: Volume, mask: Array, names: Collection[str], settings: Extraction) -> NamedArrays:
    """Yield the filtered images `names`, in the order of `settings.list_images()`.

    3D binary patterns are 0 outside `mask`. A NaN or infinite voxel is NaN in each filtered image. The
    filters read the nearest finite value there, so that it does not propagate to its neighbours.
    """
    _validate_request(image.grid, names, settings)
    is_undefined = ~np.isfinite(image.array)
    if needs_filling := is_undefined.any() and set(names) != {"original"}:
        image = fill_undefined_voxels(image)
    for kind in dict.fromkeys(settings.filters):
        if outputs := [name for name in dict.fromkeys(settings.list_filter_outputs(kind)) if name in names]:
            for name, array in _apply_filter(kind, image, mask, outputs, settings):
                yield name, np.where(is_undefined, np.nan, array) if needs_filling else array


def fill_undefined_voxels(image: Volume) -> Volume:
    """Replace each NaN or infinite voxel by the nearest finite value."""
    if not (is_undefined := ~np.isfinite(image.array)).any():
        return image
    nearest = ndimage.distance_transform_edt(
        is_undefined, image.grid.spacing, return_distances=False, return_indices=True
    )
    return Volume(image.array[tuple(nearest)], image.grid)


def _validate_request(grid: Grid, names: Collection[str], settings: Extraction) -> None:
    """Check all filters before the first one runs, since each image can take minutes to map."""
    if unknown := sorted(set(names) - set(available := settings.list_images())):
        reason = f"{unknown[0]} is not one of the filtered images: {', '.join(available)}"
        raise InvalidValueError(reason, name=unknown[0])
    if set(names) - {"original"} and math.prod(grid.shape) > MAX_FILTERED_VOXELS:
        reason = f"filters accept at most {MAX_FILTERED_VOXELS:,} voxels; crop the image, or set preCrop"
        raise LimitExceededError(f"{reason} in a parameter file", limit=MAX_FILTERED_VOXELS)
    for name, sigma_mm in zip(settings.list_filter_outputs("log"), settings.log_sigmas, strict=True):
        min_shape = np.maximum(np.ceil(sigma_mm / grid.spacing.round(6)) + 1, 4)
        if name in names and (grid.shape < min_shape).any():
            actual, minimum = (" x ".join(f"{n:g}" for n in shape[::-1]) for shape in (grid.shape, min_shape))
            reason = f"a Laplacian of Gaussian of {sigma_mm:g} mm needs at least {minimum} voxels"
            raise ImageError(f"{reason}, but the image has {actual}", problem="too_small")


def _apply_filter(
    kind: Filter, image: Volume, mask: Array, names: list[str], settings: Extraction
) -> NamedArrays:
    indices = [settings.list_filter_outputs(kind).index(name) for name in names]
    match kind:
        case "original":
            yield kind, image.array
        case "wavelet":
            axes = [axis for axis in (2, 1, 0) if not (settings.planar and axis == settings.slice_axis)]
            yield from _split_bands(image.array, "wavelet-", axes, names, settings.wavelet)
        case "gradient":
            gradient = sitk.GradientMagnitude(image.to_sitk(), settings.gradient_per_mm)
            yield kind, sitk.GetArrayFromImage(gradient)
        case "log":
            for name, index in zip(names, indices, strict=True):
                sigma_mm = settings.log_sigmas[index]
                result = sitk.LaplacianRecursiveGaussian(image.to_sitk(), sigma_mm, normalizeAcrossScale=True)
                yield name, sitk.GetArrayFromImage(result)
        case "lbp-2D":
            yield kind, compute_lbp_2d(image.array, settings)
        case "lbp-3D":
            for name, values in zip(names, compute_lbp_3d(image.array, mask, indices, settings), strict=True):
                array = np.zeros(mask.shape)
                array[mask] = values
                yield name, array


def _split_bands(array: Array, name: str, axes: Sequence[int], names: list[str], wavelet: str) -> NamedArrays:
    """Apply one undecimated wavelet step per axis, recursing only into the bands that lead to `names`."""
    if not axes:
        yield name, array
        return
    axis, size = axes[0], array.shape[axes[0]]
    if size % 2:  # The transform is periodic, and needs an even length.
        array = array.take(range(size + 1), axis, mode="wrap")
    (bands,) = pywt.swtn(array, wavelet, level=1, axes=[axis])
    for letter, key in ("L", "a"), ("H", "d"):
        band = bands.pop(key)[(slice(None),) * axis + (slice(size),)]
        if any(requested.startswith(name + letter) for requested in names):
            yield from _split_bands(band, name + letter, axes[1:], names, wavelet)
