"""Finding patches as training cases. They are the only real cancers on DWI and ADC in the PROSTATEx extracts.

A patch is one slice around a known position, so the zones and lesion mask of the patient's T2W apply to it.
The slice is repeated into a slab, which the networks and the engine process like any other scan.
"""

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.lesions.finding_patches import CENTRE_INDEX, PIXEL_MM, FindingPatches

SLICE_COUNT, SLICE_MM = 4, 3.0
MIN_ZERO_FRACTION = 0.3  # A scan with fewer zeros has another protocol, whose ranks mean other intensities.
MIN_GLAND_AREA_MM2 = 200


def make_slabs(patches: FindingPatches, subjects: list[Subject], studies: list[Subject]) -> list[Subject]:
    """Return one slab per finding of those `subjects` that have masks but no diffusion images.

    Ranks are converted to intensities through the quantiles of `studies`.
    """
    scans = {subject.patient: subject for subject in subjects if "adc" not in subject.case.images}
    slabs = []
    for index, (adc, dwi) in enumerate(zip(*patches.estimate_intensities(studies), strict=True)):
        scan = scans.get(patches.patients[index])
        if scan is None or scan.lesion is None or patches.adc[index].min() < MIN_ZERO_FRACTION:
            continue
        grid = _make_slice_grid(patches.positions[index], scan.case.grid)
        mask_grid = grid.with_spacing((SLICE_MM, 1, 1))
        zones, lesion = scan.zones.resample_labels(mask_grid), scan.lesion.resample_labels(mask_grid)
        if np.count_nonzero(zones.array) >= MIN_GLAND_AREA_MM2:
            images = {name: _repeat_slice(Volume(a[None], grid)) for name, a in (("dwi", dwi), ("adc", adc))}
            slabs.append(Subject(scan.patient, Case(images, _repeat_slice(zones)), _repeat_slice(lesion)))
    return slabs


def _make_slice_grid(position: Array, t2w: Grid) -> Grid:
    """Return a patch's grid. Diffusion images are acquired in the plane of the T2W."""
    affine = np.eye(4)
    affine[:3, :3] = t2w.affine[:3, :3] / t2w.spacing * (SLICE_MM, PIXEL_MM, PIXEL_MM)
    affine[:3, 3] = position - affine[:3, :3] @ (0, *CENTRE_INDEX)
    return Grid((1, 32, 32), affine)


def _repeat_slice(image: Volume) -> Volume:
    box = slice(-SLICE_COUNT // 2, SLICE_COUNT // 2), *map(slice, (0, 0), image.grid.shape[1:])
    return Volume(image.array.repeat(SLICE_COUNT, axis=0), image.grid.crop(box))
