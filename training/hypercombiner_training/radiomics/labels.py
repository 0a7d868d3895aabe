"""Voxel labels for training and scoring."""

import math

import numpy as np
from scipy import ndimage

from hypercombiner.data.volume import Volume
from hypercombiner.postprocessing.lesions import CONNECTIVITY
from hypercombiner_training.radiomics.settings import SamplingConfig

OUTSIDE, BENIGN, MARGIN, SMALL_FOCUS, TUMOUR = range(5)
HIGH_GRADE = 3
"""The lowest ISUP grade group that counts as high grade."""


def label_voxels(zones: Volume, lesion: Volume, sampling: SamplingConfig) -> Volume:
    """Label the canonical grid of `zones` and `lesion`. Chan et al. exclude MARGIN and SMALL_FOCUS voxels."""
    labels = np.full(zones.grid.shape, BENIGN, np.uint8)
    if lesion.array.any():
        box, spacing = lesion.get_bounding_box(sampling.margin_mm + 1), lesion.grid.spacing.round(3)
        foci, count = ndimage.label(lesion.array[box], CONNECTIVITY)
        max_areas = np.max([np.bincount(plane.ravel(), minlength=count + 1) for plane in foci], axis=0)
        is_large = max_areas * spacing[1] * spacing[2] >= math.pi * (sampling.smallest_focus_mm / 2) ** 2
        is_near = ndimage.distance_transform_edt(foci == 0, spacing) < sampling.margin_mm
        focus_labels = np.where(is_large[foci], TUMOUR, SMALL_FOCUS)
        labels[box] = np.where(foci, focus_labels, np.where(is_near, MARGIN, BENIGN))
    labels[zones.array == 0] = OUTSIDE
    return Volume(labels, zones.grid)
