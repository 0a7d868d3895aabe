import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from hypercombiner.data.volume import Volume
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes

layouts = st.sampled_from(LAYOUTS)
tilts = st.tuples(*[st.floats(-22, 22)] * 3)
NUMBERED = make_axial_volume(np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6), (3, 0.7, 0.5))


def get_positions(grid):
    return grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1))


@given(layouts, tilts)
def test_positions_agree_with_simpleitk(layout, tilt):
    volume = reorder_axes(move_volume(NUMBERED, tilt, (5, -7, 11)), *layout)
    image = volume.to_sitk()
    assert volume.grid.to_positions([1, 2, 3]) == pytest.approx(
        image.TransformIndexToPhysicalPoint((3, 2, 1))
    )
    assert image[3, 2, 1] == volume.array[1, 2, 3]
    assert Volume.from_sitk(image).grid.affine == pytest.approx(volume.grid.affine)


@given(layouts, tilts)
def test_the_canonical_order_agrees_with_simpleitk_lps_for_any_axis_order(layout, tilt):
    stored = reorder_axes(move_volume(NUMBERED, tilt), *layout)
    expected = Volume.from_sitk(sitk.DICOMOrient(stored.to_sitk(), "LPS"))
    assert np.array_equal(stored.to_canonical().array, expected.array)
    assert np.array_equal(stored.to_canonical().array, NUMBERED.array)
    assert stored.to_canonical().grid.affine == pytest.approx(expected.grid.affine)


@given(layouts, tilts)
def test_a_crop_is_embedded_at_its_original_position(layout, tilt):
    volume, box = move_volume(NUMBERED, tilt), np.s_[1:3, 0:4, 2:6]
    expected = np.zeros_like(volume.array)
    expected[box] = volume.array[box]
    stored = reorder_axes(Volume(expected, volume.grid), *layout)
    assert np.array_equal(volume.crop(box).embed(stored.grid).array, stored.array)


@given(layouts, tilts, st.sampled_from([0.6, 1, 2.5]))
def test_resampling_preserves_a_linear_field(layout, tilt, spacing):
    def compute_field(grid):
        return get_positions(grid) @ [1, -2, 3]

    grid = make_axial_volume(np.zeros((20, 60, 60))).grid
    source = reorder_axes(Volume(compute_field(grid), grid), *layout)
    target = move_volume(make_axial_volume(np.zeros((4, 5, 6)), (spacing,) * 3), tilt, (25, 25, 25)).grid
    assert source.resample(target).array == pytest.approx(compute_field(target), abs=1e-3)


def test_resampling_fills_voxels_outside_the_image():
    overlapping, distant = (move_volume(NUMBERED, shift=(x, 0, 0)).grid for x in (1, 500))
    assert np.isnan(NUMBERED.resample(distant, outside=np.nan).array).all()
    outside = np.isnan(NUMBERED.resample(overlapping, outside=np.nan).array)
    assert np.array_equal(outside, ~NUMBERED.grid.contains(get_positions(overlapping)))
    assert outside.sum() == 4 * 5 * 2


def test_fine_detail_is_averaged_and_not_aliased():
    stripes = make_axial_volume(np.tile(np.float32([0, 1]), (3, 40, 20)), (3, 0.25, 0.25))
    assert stripes.resample(stripes.grid.with_spacing((3, 1.25, 1.25))).array == pytest.approx(0.5, abs=0.05)
