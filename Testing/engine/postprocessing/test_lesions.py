import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.postprocessing.lesions import label_lesions, measure_lesions
from support.geometry import make_axial_volume, move_volume


def make_region(tilt=(0, 0, 0), margin_mm=0):
    """Return the region of a cuboid gland, 40 mm wide, whose posterior half is peripheral zone."""
    zones = np.zeros((12, 60, 60), np.uint8)
    zones[2:10, 10:30, 10:50], zones[2:10, 30:50, 10:50] = 2, 1
    return Region.from_zones(move_volume(make_axial_volume(zones), tilt, (-80, 30, 0)), margin_mm)


def find_lesions(region, image, min_volume_ml=0):
    values = image.ravel()[region.voxels]
    labels = label_lesions(region, values, 0.5, min_volume_ml)
    return labels, measure_lesions(region, labels, values, {"adc": values / 2}, {})


@given(st.integers(0, 10_000), st.floats(0.001, 0.08))
def test_lesions_and_their_sizes_agree_with_simpleitk(seed, density):
    region = make_region(tilt=(15, 0, 5))
    image = np.zeros(region.zones.grid.shape, np.float32)
    image[:, :16, 20:] = np.random.default_rng(seed).random((8, 16, 20)) < density
    labels, lesions = find_lesions(region, image)
    components = sitk.ConnectedComponent(Volume(image > 0, region.zones.grid).to_sitk(), True)
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(components)
    assert len(lesions) == shapes.GetNumberOfLabels()
    painted = region.paint(labels).array
    for lesion in lesions:
        (component,) = map(int, np.unique(sitk.GetArrayFromImage(components)[painted == lesion.label]))
        points = region.zones.grid.to_positions(np.argwhere(painted == lesion.label))
        assert lesion.volume_ml == pytest.approx(shapes.GetPhysicalSize(component) / 1000)
        assert lesion.centre_lps_mm == pytest.approx(shapes.GetCentroid(component))
        assert lesion.largest_diameter_mm == pytest.approx(pdist(points).max(initial=0) + 1, abs=1e-4)


def test_side_is_the_patients_and_is_relative_to_the_glands_midline():
    region = make_region()
    image = np.zeros(region.zones.grid.shape, np.float32)
    image[1:5, 30:31, 30:40] = 0.9  # Towards +x, though all of this gland lies at negative x.
    image[2, 2:6, 2:6] = 0.8
    image[6, 2:6, 14:24] = 0.7
    _, lesions = find_lesions(region, image)
    assert [(lesion.side, lesion.crosses_midline, lesion.zone) for lesion in lesions] == [
        ("left", False, "peripheral"),
        ("right", False, "transition"),
        ("right", True, "transition"),
    ]
    first = lesions[0]
    assert (first.confidence, first.evidence["adc"]) == pytest.approx((0.9, 0.45))
    assert (first.axial_diameter_mm, first.largest_diameter_mm) == pytest.approx((10, np.hypot(9, 9) + 1))


def test_small_components_are_removed_and_the_threshold_is_inclusive():
    region = make_region()
    image = np.zeros(region.zones.grid.shape, np.float32)
    image[1, 1, :8], image[4, 1, :9] = 1, 0.5
    _, (lesion,) = find_lesions(region, image, min_volume_ml=0.027)
    assert (lesion.label, lesion.confidence) == (1, 0.5)


def test_the_margin_takes_the_nearest_zones_rule():
    region = make_region(margin_mm=4)
    zone = np.zeros(len(region.voxels), np.uint8)
    for label, span in region.spans.items():
        zone[span] = label
    assert region.paint(zone).array[4, :, 24].tolist() == [2] * 24 + [1] * 24
    assert region.paint(zone).array[4, 0, 0] == 0
