"""Patient space is the same under any rotation, shear or axis order. SimpleITK is the reference."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import pdist

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.postprocessing.lesions import label_lesions, measure_diameters, measure_lesions
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes

seeds = st.integers(0, 2**32 - 1)
layouts = st.sampled_from(LAYOUTS)


def pose_randomly(volume, rng, degrees=22):
    """Rotate and translate `volume` at random, and shear its axes by up to one degree."""
    skew = np.eye(4)
    skew[:3, :3] += rng.uniform(-0.008, 0.008, (3, 3))
    sheared = Volume(volume.array, Grid(volume.grid.shape, skew @ volume.grid.affine))
    return move_volume(sheared, rng.uniform(-degrees, degrees, 3), rng.uniform(-300, 300, 3))


def make_random_volume(rng, degrees=22):
    values = rng.uniform(1, 2, rng.integers(4, 14, 3)).astype(np.float32)
    return pose_randomly(make_axial_volume(values, rng.uniform(0.6, 4, 3)), rng, degrees)


def make_parallel_grid(grid, rng, scales):
    affine = grid.affine @ np.diag([*scales, 1])
    affine[:3, 3] = grid.to_positions(rng.uniform(-2, 2, 3))
    return Grid(tuple(rng.integers(1, 16, 3).tolist()), affine)


def resample_with_simpleitk(volume, grid, interpolator=sitk.sitkLinear):
    target = Volume(np.zeros(grid.shape, np.uint8), grid).to_sitk()
    return sitk.GetArrayFromImage(sitk.Resample(volume.to_sitk(), target, sitk.Transform(), interpolator))


def list_positions(grid):
    return grid.to_positions(np.argwhere(np.ones(grid.shape)))


@given(seeds, layouts, st.booleans())
def test_interpolation_agrees_with_simpleitk(seed, layout, parallel):
    rng = np.random.default_rng(seed)
    volume = reorder_axes(make_random_volume(rng, 180), *layout)
    if parallel:
        grid = make_parallel_grid(volume.grid, rng, rng.uniform(0.3, 1, 3) * rng.choice([1, 1, -1], 3))
    else:
        grid = pose_randomly(make_axial_volume(np.zeros((9, 9, 9)), (0.5, 0.4, 0.5)), rng, 180).grid
        grid.affine[:3, 3] = volume.grid.centre + rng.normal(size=3)
    assert volume.resample(grid).array == pytest.approx(resample_with_simpleitk(volume, grid), abs=1e-5)
    nearest = resample_with_simpleitk(volume, grid, sitk.sitkNearestNeighbor).ravel()
    assert np.array_equal(np.nan_to_num(volume.sample_nearest(list_positions(grid))), nearest)


@given(seeds, layouts)
def test_downsampling_is_the_same_for_parallel_and_permuted_axes(seed, layout):
    rng = np.random.default_rng(seed)
    volume = make_random_volume(rng)
    grid = make_parallel_grid(volume.grid, rng, rng.uniform(0.5, 4, 3))
    expected = reorder_axes(volume, *layout).resample(grid, outside=np.nan).array
    np.testing.assert_allclose(volume.resample(grid, outside=np.nan).array, expected, atol=1e-5)


@pytest.mark.parametrize("spacing", [(0.6, 0.6, 0.6), (1, 0.5, 0.5), (3, 0.19, 0.19)])
def test_downsampling_reduces_noise_at_least_as_much_as_voxel_averaging(spacing):
    noise = make_axial_volume(np.random.default_rng(0).standard_normal((40, 80, 80)), spacing)
    coarse = noise.resample(noise.grid.with_spacing((3, 1, 1))).array
    assert 0.6 < coarse.std() / np.sqrt(np.prod(spacing) / 3) < 1


@given(seeds, layouts)
def test_cropping_and_embedding_agree_with_simpleitk(seed, layout):
    rng = np.random.default_rng(seed)
    volume = reorder_axes(make_random_volume(rng, 180), *layout)
    box = tuple(slice(int(rng.integers(0, 2)), int(rng.integers(3, size + 1))) for size in volume.grid.shape)
    expected, cropped = Volume.from_sitk(volume.to_sitk()[box[::-1]]), volume.crop(box)
    assert np.array_equal(cropped.array, expected.array)
    assert cropped.grid.affine == pytest.approx(expected.grid.affine)
    for grid in (volume.grid.to_canonical(), volume.grid.with_padding(5)):
        assert np.array_equal(
            cropped.embed(grid).array, resample_with_simpleitk(expected, grid, sitk.sitkNearestNeighbor)
        )


@given(seeds, layouts)
def test_reordering_moves_no_voxel_at_any_angle(seed, layout):
    volume = make_random_volume(np.random.default_rng(seed), 180)
    canonical = reorder_axes(volume, *layout).to_canonical()
    assert np.array_equal(canonical.array, volume.to_canonical().array)
    assert np.array_equal(canonical.sample_nearest(list_positions(volume.grid)), volume.array.ravel())


@given(seeds, layouts, st.sampled_from(["left", "right"]))
def test_a_lesion_keeps_its_side_position_and_size(seed, layout, side):
    labels = np.zeros((12, 50, 50), np.uint8)
    labels[2:10, 5:25, 5:45], labels[2:10, 25:45, 5:45] = 2, 1
    zones = pose_randomly(make_axial_volume(labels), np.random.default_rng(seed), 15)
    lesion_mask = np.zeros(labels.shape, np.float32)
    lesion_mask[5:7, 32:38, slice(36, 42) if side == "left" else slice(8, 14)] = (
        1  # +x is the patient's left.
    )
    region = Region.from_zones(reorder_axes(zones, *layout).to_canonical(), 4)
    values = region.extract_values(
        reorder_axes(Volume(lesion_mask, zones.grid), *LAYOUTS[seed % len(LAYOUTS)])
    )
    (lesion,) = measure_lesions(region, label_lesions(region, values, 0.5, 0), values, {}, {})

    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(Volume(lesion_mask > 0, zones.grid).to_sitk())
    assert (lesion.side, lesion.zone, lesion.sector.split()[0]) == (side, "peripheral", side)
    assert lesion.centre_lps_mm == pytest.approx(shapes.GetCentroid(1))
    assert lesion.volume_ml == pytest.approx(shapes.GetPhysicalSize(1) / 1000, rel=1e-3)


@given(
    seeds, st.sampled_from([(1, 130, 20), (3, 120, 12), (110, 1, 12), (120, 6, 1), (1, 150, 1), (60, 6, 6)])
)
def test_diameters_of_large_and_of_flat_lesions_agree_with_a_brute_force_search(seed, shape):
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), 1)
    indices, grid = (
        np.argwhere(noise > np.quantile(noise, 0.3)),
        pose_randomly(make_axial_volume(noise, (3, 0.5, 0.5)), rng).grid,
    )
    points, pixel = grid.to_positions(indices), grid.spacing[1:].mean()
    axial_diameter = max(
        pdist(points[indices[:, 0] == level]).max(initial=0) for level in np.unique(indices[:, 0])
    )
    assert measure_diameters(indices, grid) == pytest.approx(
        (pdist(points).max() + pixel, axial_diameter + pixel)
    )
