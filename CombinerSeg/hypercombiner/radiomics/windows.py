"""The features of the cubic window around each voxel, with the definitions of PyRadiomics."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from scipy import ndimage

from hypercombiner.data.volume import Array
from hypercombiner.errors import InvalidValueError, LimitExceededError
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.errors import MaskError
from hypercombiner.radiomics.families import FAMILIES, FEATURES
from hypercombiner.radiomics.kernels import firstorder, glcm, gldm, glrlm, glszm, ngtdm
from hypercombiner.radiomics.kernels.links import find_links
from hypercombiner.radiomics.kernels.size_matrix import GENERIC_FIELDS, GENERIC_NAMES
from hypercombiner.radiomics.kernels.sliding_window import BinnedImage, WindowBatch

MAX_RADIUS = 20
MAX_VALUES = 250_000_000  # 2 GB of results.
_SIZE_MATRIX_KERNELS = {"glrlm": glrlm, "glszm": glszm, "gldm": gldm}


def compute_window_features(
    image: Array,
    support: Array,
    centre_mask: Array,
    features: Sequence[str],
    *,
    radius: int,
    binning: Binning,
    voxel_mm3: float,
    shift: float = 0,
) -> Array:
    """Return an array of shape (feature, voxel), with the voxels of `centre_mask` in C order.

    Only the voxels of the mask `support` are binned and included in windows. `shift` is added to the
    intensities for Energy, TotalEnergy and RootMeanSquared. A value is NaN if its window has too few voxels.
    """
    support, centre_mask = support.astype(bool, copy=False), centre_mask.astype(bool, copy=False)
    _validate_request(image, support, centre_mask, features)
    (box,) = ndimage.find_objects(support.astype(np.uint8))
    binned = _bin_image(image[box], support[box], radius, binning)
    centres = np.ascontiguousarray(np.argwhere(centre_mask[box]))
    result = np.empty((len(features), len(centres)))

    def fill_columns(columns: slice) -> None:
        values = _run_kernels(binned.build_batch(centres[columns]), set(features), voxel_mm3, shift)
        for row, feature in enumerate(features):
            result[row, columns] = values[feature]

    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as executor:
        list(executor.map(fill_columns, binned.split_centres(centres)))
    return result


def _run_kernels(batch: WindowBatch, features: set[str], voxel_mm3: float, shift: float) -> dict[str, Array]:
    values: dict[str, Array] = {}
    links = None
    for family, all_names in FAMILIES.items():
        if not (names := {name for name in all_names if f"{family}_{name}" in features}):
            continue
        is_size_matrix = family in _SIZE_MATRIX_KERNELS
        fields = GENERIC_FIELDS if is_size_matrix else all_names
        records = np.zeros(len(batch.starts), [(field, np.float64) for field in fields])
        if is_size_matrix:
            links = links or find_links(batch)
            _SIZE_MATRIX_KERNELS[family].compute_features(batch, links, records)
        elif family == "firstorder":
            firstorder.compute_features(batch, names, voxel_mm3, shift, records)
        elif family == "glcm":
            glcm.compute_features(batch, names, records)
        else:
            ngtdm.compute_features(batch, records)
        for name in names:
            values[f"{family}_{name}"] = records[GENERIC_NAMES[name] if is_size_matrix else name]
    return values


def _validate_request(image: Array, support: Array, centre_mask: Array, features: Sequence[str]) -> None:
    if image.ndim != 3 or not image.shape == support.shape == centre_mask.shape:
        raise MaskError("the image and its masks must be 3D arrays of the same shape", problem="shape")
    if not centre_mask.any():
        raise MaskError("the mask is empty", problem="empty")
    if (centre_mask & ~support).any():
        raise MaskError("`centre_mask` must be a subset of `support`", problem="centres")
    if unknown := sorted(set(features) - set(FEATURES)):
        raise InvalidValueError(f"{unknown[0]} is not a voxel-wise feature", name=unknown[0])
    if len(features) * (voxel_count := np.count_nonzero(centre_mask)) > MAX_VALUES:
        reason = f"{len(features)} features of {voxel_count:,} voxels need over {8 * MAX_VALUES / 1e9:g} GB"
        raise LimitExceededError(f"{reason}; use a smaller mask or fewer features", limit=MAX_VALUES)


def _bin_image(image: Array, support: Array, radius: int, binning: Binning) -> BinnedImage:
    effective_radius = min(radius, max(image.shape) - 1)  # A larger window includes no further voxels.
    if radius < 1 or radius % 1 or effective_radius > MAX_RADIUS:
        reason = f"the kernel radius must be an integer from 1 to {MAX_RADIUS}, not {radius}"
        raise InvalidValueError(reason, name="radius")
    levels = binning.compute_levels(image[support])
    is_occupied = np.bincount(levels) > 0
    greys = np.zeros(image.shape, np.uint16)
    greys[support] = np.cumsum(is_occupied)[levels]
    occupied_levels = np.append(0.0, np.flatnonzero(is_occupied))
    return BinnedImage(np.array(image, np.float64, order="C"), greys, occupied_levels, int(effective_radius))
