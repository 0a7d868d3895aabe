"""Extraction of classifier patches around points of a case, shared by training and inference."""

from functools import cached_property

import numpy as np
from scipy import ndimage

from hypercombiner.alignment.registration import register
from hypercombiner.data.case import Case
from hypercombiner.data.checks import UnusableImageError, crop_mri, infer_adc_scale
from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import MissingInputError, add_error_context
from hypercombiner.significance.card import PatchConfig
from hypercombiner.significance.contrast import get_patch_centre
from hypercombiner.utils.text import format_list

COVERAGE_RADIUS_MM, MIN_COVERAGE = 12, 0.8
CORE_RADIUS_MM = 4
GLAND_SAMPLE_COUNT = 2000


class PatchExtractor:
    """Extracts a patch, or raises InputError with the reason that it cannot. `zones` is on the T2W grid."""

    def __init__(self, case: Case, zones: Volume, config: PatchConfig) -> None:
        self.case, self.zones, self.config = case, zones, config

    @cached_property
    def images(self) -> dict[str, Volume]:
        """The classifier's images in canonical order, with NaN where they are undefined."""
        names = self.config.pixel_mm
        if missing := [name for name in names if name not in self.case.images]:
            needed = format_list(map(get_display_name, missing))
            raise MissingInputError(f"The classifier needs {needed}, which this case lacks", name=missing[0])
        images: dict[str, Volume] = {name: self._validate_image(name) for name in names}
        if self.config.registered:
            t2w = images["t2w"]
            for name in names.keys() - {"t2w"}:
                transform = register(t2w, images[name], self.zones, "affine").transform
                images[name] = transform.move(images[name], t2w.grid)
        return images

    def __call__(self, position: Array) -> Array:
        """Return the (channel, row, column) patch at an LPS position, in the images' own units."""
        extract = self._extract_on_t2w_axes if self.config.registered else self._extract_in_slice
        channels = []
        for name, pixel_mm in self.config.pixel_mm.items():
            image = self.images[name]
            with add_error_context(get_display_name(name)):
                if not image.grid.contains(position):
                    raise UnusableImageError("the point is outside the image", problem="coverage")
                channels.append(_fill_missing_pixels(extract(image, position, pixel_mm), pixel_mm))
        return np.stack(channels)

    def _validate_image(self, name: str) -> Volume:
        with add_error_context(get_display_name(name)):
            image = crop_mri(self.case.get_masked_image(name))
            if name == "adc":  # Rank normalisation would hide that the image is not an ADC map.
                infer_adc_scale(self._compute_gland_median(image))
        return image

    def _compute_gland_median(self, image: Volume) -> float:
        gland = np.argwhere(self.zones.array)
        sample = gland[:: len(gland) // GLAND_SAMPLE_COUNT + 1]
        values = image.sample_nearest(self.zones.grid.to_positions(sample))
        if not (values := values[values > 0]).size:
            raise UnusableImageError("the image has no data in the gland", problem="blank")
        return float(np.median(values))

    def _extract_in_slice(self, image: Volume, position: Array, pixel_mm: float) -> Array:
        """Sample the nearest slice. An axis at the patch's own spacing is copied without interpolation."""
        index, stride = image.grid.to_indices(position).round(3), (pixel_mm / image.grid.spacing[1:]).round(3)
        slice_index, *pixel = np.floor(index + 0.5).astype(int).clip(max=np.array(image.grid.shape) - 1)
        size, plane = self.config.size, image.array[slice_index]
        offsets = np.indices((size, size)).T - get_patch_centre(size)
        indices = np.where(stride == 1, pixel, index[1:]) + stride * offsets
        values = ndimage.map_coordinates(plane, indices.T, np.float32, order=1, mode="nearest")
        outside = ((indices < -0.5) | (indices > np.array(plane.shape) - 0.5)).any(axis=-1).T
        return np.where(outside, np.float32(np.nan), values)

    def _extract_on_t2w_axes(self, image: Volume, position: Array, pixel_mm: float) -> Array:
        """Resample to one slice of isotropic voxels along the axes of the T2W."""
        t2w_grid, size = self.images["t2w"].grid, self.config.size
        affine = t2w_grid.affine * [*(pixel_mm / t2w_grid.spacing), 1]
        affine[:3, 3] = position - affine[:3, :3] @ (0, *get_patch_centre(size))
        return np.asarray(image.resample(Grid((1, size, size), affine), outside=np.nan).array[0])


def _fill_missing_pixels(patch: Array, pixel_mm: float) -> Array:
    """Replace each NaN with the nearest value, unless too little around the centre was scanned."""
    offsets = np.indices(patch.shape).T - get_patch_centre(len(patch))
    distance_mm = pixel_mm * np.linalg.norm(offsets, axis=-1).T
    is_missing, core = np.isnan(patch), np.nan_to_num(patch[distance_mm <= CORE_RADIUS_MM])
    if 1 - is_missing[distance_mm <= COVERAGE_RADIUS_MM].mean() < MIN_COVERAGE:
        raise UnusableImageError("the image covers too little tissue around the point", problem="coverage")
    if not core.any() or np.nanmin(patch) == np.nanmax(patch):
        raise UnusableImageError("the image is blank at the point", problem="blank")
    nearest = ndimage.distance_transform_edt(is_missing, return_distances=False, return_indices=True)
    return np.asarray(patch[tuple(nearest)])
