"""Find PET uptake near the gland that is continuous with the bladder, and so may be urine."""

import numpy as np
from scipy import ndimage

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.quantitative.pet import CROP_MARGIN_MM, POSITIVE_SUV

BLADDER_FLAG = "PET uptake is continuous with the bladder"
SPACING_MM = 2
SPILL_OVER_MM = 6  # How far the uptake of an intense tumour appears to extend beyond the gland.
EDGE_WIDTH_MM = 4
MIN_BLADDER_ML = 5
MIN_TRUNCATED_BLADDER_ML = 0.5  # if the scan ends inside the bladder
MAX_POSTERIOR_MM, MAX_LATERAL_MM = 10, 25  # from the centre of the gland to that of the bladder
MIN_SUPERIOR_COVERAGE_MM = 15


def segment_bladder_uptake(pet: Volume, zones: Volume) -> Array:
    """Return a mask on the grid of `zones`: positive voxels connected to the bladder, and their edge."""
    grid = zones.grid.with_padding(CROP_MARGIN_MM).with_spacing(SPACING_MM)
    suv = pet.resample(grid, outside=np.nan).array
    gland = Volume(zones.array > 0, zones.grid).resample(grid).array >= 0.5
    positive = suv >= POSITIVE_SUV
    bladder = _find_bladder(positive, np.isnan(suv), gland, grid)
    connected = ndimage.binary_propagation(bladder, np.ones((3, 3, 3)), positive)
    # A lower rule threshold turns the edge into lesions too. The edge stops short of any separate uptake.
    edge = (suv >= POSITIVE_SUV / 2) & ~ndimage.maximum_filter(positive & ~connected, 5)
    connected = ndimage.binary_dilation(connected, iterations=EDGE_WIDTH_MM // SPACING_MM, mask=edge)
    return np.asarray(Volume(connected, grid).resample(zones.grid).array >= 0.5)


def get_bladder_coverage_note(pet_grid: Grid, zones: Volume) -> str | None:
    """Return a note if the PET ends too close above the gland to show the bladder."""
    top_index = [zones.get_bounding_box()[0].stop - 0.5, *(np.array(zones.grid.shape[1:]) - 1) / 2]
    if pet_grid.contains(np.add(zones.grid.to_positions(top_index), (0, 0, MIN_SUPERIOR_COVERAGE_MM))):
        return None
    coverage = f"PET ends less than {MIN_SUPERIOR_COVERAGE_MM} mm above the gland"
    return f"{coverage}, so uptake from the bladder may go unflagged."


def _find_bladder(positive: Array, outside_scan: Array, gland: Array, grid: Grid) -> Array:
    """Return the large positive components that are outside and above the gland, and near its midline."""
    structure, iterations = ndimage.generate_binary_structure(3, 2), SPILL_OVER_MM // SPACING_MM
    labels, _ = ndimage.label(positive & ~ndimage.binary_dilation(gland, structure, iterations))
    truncated_labels = set(np.unique(labels[:-1][outside_scan[1:]]))
    gland_centre = grid.to_positions(np.argwhere(gland).mean(axis=0))
    bladder = np.zeros_like(positive)
    for label, indices in ndimage.value_indices(labels, ignore_value=0).items():
        min_volume_ml = MIN_TRUNCATED_BLADDER_ML if label in truncated_labels else MIN_BLADDER_ML
        if len(indices[0]) * grid.voxel_ml >= min_volume_ml:
            centre = np.mean(indices, axis=1)
            left, posterior, superior = grid.to_positions(centre) - gland_centre
            is_above = superior > 0 and posterior < MAX_POSTERIOR_MM and abs(left) < MAX_LATERAL_MM
            # The spill-over of a very intense tumour surrounds the gland, and so is centred inside it.
            bladder[indices] = is_above and not gland[tuple(np.rint(centre).astype(int))]
    return bladder
