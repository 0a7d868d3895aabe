"""Features that Chan et al. do not use: position in the gland, and local means wider than a window."""

from functools import cache

import numpy as np
from scipy import ndimage

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.gland import Gland

_AXES = ("gland_superior", "gland_posterior", "gland_lateral")
POSITION_FEATURES = ("gland_transition", "gland_depth", *_AXES)
CONTEXT_FEATURES = {
    f"context_{kind}{sigma_mm}mm": (kind, sigma_mm)
    for kind in ("Mean", "Zonal", "Contrast", "Asymmetry")
    for sigma_mm in (1, 2, 4)
}
_SURROUND_SIGMA_MM = 8
_TRANSITION_SIGMA_MM = 1.5


def compute_position_feature(gland: Gland, name: str, centre_mask: Array) -> Array:
    """Return one of `POSITION_FEATURES` at the voxels of `centre_mask`.

    Depth is in millimetres. Coordinates are z-scores among the gland's voxels.
    """
    if name == "gland_transition":
        return np.asarray(gland.smooth_image(gland.transition, _TRANSITION_SIGMA_MM)[centre_mask])
    if name == "gland_depth":
        return np.asarray(ndimage.distance_transform_edt(gland.mask, gland.grid.spacing)[centre_mask])
    gland_indices, indices = (np.nonzero(mask)[_AXES.index(name)] for mask in (gland.mask, centre_mask))
    z_scores = (indices - gland_indices.mean()) / max(gland_indices.std(), 1)
    return np.asarray(np.abs(z_scores) if name == "gland_lateral" else z_scores)


class ContextFeatures:
    """The local means of an image: plain, and relative to the zone, the surroundings or the opposite side."""

    def __init__(self, gland: Gland, image: Array) -> None:
        self._gland = gland
        self._get_mean = cache(lambda sigma_mm: gland.smooth_image(image, sigma_mm))
        get_centred_image = cache(lambda: _subtract_zone_medians(gland, image))
        self._get_zonal_mean = cache(lambda sigma_mm: gland.smooth_image(get_centred_image(), sigma_mm))

    def compute_feature(self, name: str, centre_mask: Array) -> Array:
        """Return one of `CONTEXT_FEATURES` at the voxels of `centre_mask`."""
        kind, sigma_mm = CONTEXT_FEATURES[name]
        mean = self._get_zonal_mean(sigma_mm) if kind == "Zonal" else self._get_mean(sigma_mm)
        values: Array = mean[centre_mask]
        if kind == "Contrast":
            values -= self._get_mean(_SURROUND_SIGMA_MM)[centre_mask]
        elif kind == "Asymmetry":
            slices, rows, columns = np.nonzero(centre_mask)
            mirrored = [slices, rows, 2 * np.nonzero(self._gland.mask)[2].mean() - columns]
            values -= ndimage.map_coordinates(mean, mirrored, order=1, mode="nearest")
        return values


def _subtract_zone_medians(gland: Gland, image: Array) -> Array:
    centred = image.copy()
    for zone in (gland.transition, gland.mask & ~gland.transition):
        if zone.any():
            centred[zone] -= np.median(image[zone])
    return centred
