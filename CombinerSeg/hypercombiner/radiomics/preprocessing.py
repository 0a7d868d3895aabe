"""PyRadiomics' optional steps before filtering: normalisation, resampling and cropping."""

import numpy as np
import SimpleITK as sitk

from hypercombiner.data.volume import Array, Box, Grid, Volume
from hypercombiner.errors import LimitExceededError
from hypercombiner.radiomics.errors import ImageError, MaskError
from hypercombiner.radiomics.filters import fill_undefined_voxels
from hypercombiner.radiomics.settings import Extraction

MAX_RESAMPLED_VOXELS = 256**3


def preprocess_image(image: Volume, mask: Array, settings: Extraction) -> tuple[Volume, Array]:
    """Return the image and the mask to filter. The grid is the same object unless resampled or cropped."""
    if settings.normalise:
        image = _normalise_image(image, settings)
    if settings.spacing:
        old_spacing = image.grid.spacing.round(6)  # Further digits are rounding errors of the directions.
        new_spacing = np.array(settings.spacing[::-1])
        is_single_layer = np.array(mask[get_padded_box(mask, 0)].shape) == 1
        new_spacing = np.where((new_spacing == 0) | is_single_layer, old_spacing, new_spacing)
        if not np.allclose(old_spacing, new_spacing):
            return _resample_image(image, mask, old_spacing / new_spacing, settings)
    if settings.spacing or settings.crop:
        box = get_padded_box(mask, settings.padding)
        return image.crop(box), mask[box]
    return image, mask


def get_padded_box(mask: Array, padding: int) -> Box:
    """Return the bounding box of `mask`, enlarged by `padding` voxels and clipped to the array."""
    return Volume(mask, Grid(mask.shape, np.eye(4))).get_bounding_box(padding)


def _normalise_image(image: Volume, settings: Extraction) -> Volume:
    is_finite = np.isfinite(image.array)
    values = image.array[is_finite].astype(float)
    if values.min() == values.max():
        raise ImageError(f"the image cannot be normalised: every voxel is {values[0]:g}", problem="constant")
    limit = settings.outlier_sigmas or np.inf
    array = np.full(is_finite.shape, np.nan)
    array[is_finite] = ((values - values.mean()) / values.std(ddof=1)).clip(-limit, limit)
    return Volume(array * settings.normalised_scale, image.grid)


def _resample_image(image: Volume, mask: Array, zoom: Array, settings: Extraction) -> tuple[Volume, Array]:
    """Resample the region around `mask` by `zoom` per axis, keeping the first corner and the data type."""
    start, stop = np.array([(axis.start, axis.stop) for axis in get_padded_box(mask, 0)]).T
    new_start = np.maximum(np.floor((start - 0.5) * zoom - settings.padding), 0)
    new_stop = np.minimum(np.ceil((stop - 0.5) * zoom + settings.padding) + 1, np.ceil(mask.shape * zoom))
    spacing_text = " x ".join(f"{step:g}" for step in (image.grid.spacing / zoom)[::-1])
    if not np.prod(new_stop - new_start) <= MAX_RESAMPLED_VOXELS:
        reason = f"resampling to {spacing_text} mm would produce more than {MAX_RESAMPLED_VOXELS:,} voxels"
        raise LimitExceededError(reason, limit=MAX_RESAMPLED_VOXELS)
    new_to_old = np.diag([*1 / zoom, 1])
    new_to_old[:3, 3] = (new_start + 0.5) / zoom - 0.5
    grid = Grid(tuple(int(size) for size in new_stop - new_start), image.grid.affine @ new_to_old)

    def resample_array(array: Array, interpolator: int = sitk.sitkNearestNeighbor) -> Array:
        """Resample in index space. Nearest-neighbour ties go to the higher index."""
        tie_break = 1e-9 * (interpolator == sitk.sitkNearestNeighbor)
        source = sitk.GetImageFromArray(array)
        origin, step = (new_to_old[2::-1, 3] + tie_break).tolist(), (1 / zoom[::-1]).tolist()
        result = sitk.Resample(source, grid.shape[::-1], sitk.Transform(), interpolator, origin, step)
        return sitk.GetArrayFromImage(result)

    array = resample_array(fill_undefined_voxels(image).array, getattr(sitk, settings.interpolator))
    if (is_undefined := ~np.isfinite(image.array)).any():
        array[resample_array(is_undefined.view(np.uint8)) > 0] = np.nan
    mask = resample_array(mask.view(np.uint8)) > 0
    if not (mask & np.isfinite(array)).any():
        raise MaskError(f"the mask is empty after resampling to {spacing_text} mm", problem="too_small")
    return Volume(array, grid), mask
