"""Voxel-wise reference values from PyRadiomics."""

import logging
import warnings

import numpy as np
import pytest
import SimpleITK as sitk

from hypercombiner.radiomics.families import FAMILIES


def import_pyradiomics(module="radiomics"):
    """Import a PyRadiomics module without its deprecation warnings, or skip the test."""
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(module)


def create_calculator(family, image, support, centre_mask, *, radius, binning, voxel_mm3, shift=0, batch=1):
    """Create one family's calculator. A batch size of 1 avoids PyRadiomics' defect with empty directions."""
    radiomics = import_pyradiomics()
    radiomics.logger.setLevel(logging.CRITICAL)
    volume = sitk.GetImageFromArray(image)
    volume.SetSpacing((voxel_mm3, 1, 1))
    is_masked = not support.all()
    calculator = radiomics.getFeatureClasses()[family](
        volume,
        sitk.GetImageFromArray((support if is_masked else centre_mask).astype(np.uint8)),
        voxelBased=True,
        maskedKernel=is_masked,
        kernelRadius=radius,
        voxelBatch=batch,
        voxelArrayShift=shift,
        initValue=np.nan,
        binWidth=binning.width,
        binCount=binning.count,
    )
    calculator.labelledVoxelCoordinates = np.array(np.nonzero(centre_mask))
    return calculator


def compute_reference_features(image, support, centre_mask, families=FAMILIES, **settings):
    """Return each feature's values at the voxels of `centre_mask`, by feature name."""
    values = {}
    with warnings.catch_warnings(action="ignore"):
        for family in families:
            maps = create_calculator(family, image, support, centre_mask, **settings).execute()
            for name in FAMILIES[family]:
                values[f"{family}_{name}"] = sitk.GetArrayFromImage(maps[name])[centre_mask]
    return values
