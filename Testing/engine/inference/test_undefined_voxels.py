"""A NaN voxel must not be treated as 0, which resembles tumour on ADC, T2W and TTP."""

import numpy as np
import pytest

from hypercombiner.data.volume import Volume
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.sources.radiomics import RadiomicsSource
from hypercombiner.io.assembly import InputImage, assemble_case
from hypercombiner.radiomics.model import load_radiomics_model
from hypercombiner.rules import preset
from support.tiny_models import TINY_RADIOMICS

HEALTHY_POSITION = (-14, 10, -3)


def make_sphere_mask(grid, radius_mm):
    positions = grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1))
    return np.linalg.norm(positions - HEALTHY_POSITION, axis=-1) <= radius_mm


def make_case_with_nan(phantom, name, mask):
    volumes = {**phantom.case.images, "zones": phantom.zones}
    volumes[name] = Volume(np.where(mask, np.nan, volumes[name].array), volumes[name].grid)
    return assemble_case({key: InputImage(volume, key, key, key) for key, volume in volumes.items()})


@pytest.mark.parametrize("name", ["t2w", "adc"])
@pytest.mark.parametrize("radius_mm", [2.5, 5])
def test_an_undefined_sphere_is_not_a_lesion(phantom, models, name, radius_mm):
    case = make_case_with_nan(phantom, name, make_sphere_mask(phantom.case.images[name].grid, radius_mm))
    evidence = Evidence.gather(case, models).with_source(
        RadiomicsSource(load_radiomics_model(TINY_RADIOMICS))
    )
    labels = evidence.region.paint(evidence.under(preset("any", [name, "radiomics"])).labels)
    assert not labels.array[make_sphere_mask(labels.grid, radius_mm)].any()


def test_scattered_undefined_voxels_hide_no_lesion(phantom, models):
    mask = np.random.default_rng(0).random(phantom.case.images["adc"].grid.shape) < 0.03
    result = Evidence.gather(make_case_with_nan(phantom, "adc", mask), models).under(preset("any", ["adc"]))
    assert sorted(lesion.side for lesion in result.lesions) == ["left", "right"]


def test_resampling_ignores_undefined_voxels(phantom):
    grid = phantom.case.images["adc"].grid
    target = grid.with_spacing(1.3)
    values = Volume(np.where(make_sphere_mask(grid, 8), np.nan, 7.0), grid).resample(target, outside=7).array
    assert np.isnan(values[make_sphere_mask(target, 5)]).all()
    np.testing.assert_allclose(values[~np.isnan(values)], 7, rtol=1e-5)
    assert not np.isnan(values[~make_sphere_mask(target, 11)]).any()
