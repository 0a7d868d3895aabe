import csv
import itertools

import numpy as np
import pytest

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.images import read_image
from hypercombiner.radiomics.errors import MaskError
from hypercombiner.radiomics.families import FEATURE_CLASSES
from hypercombiner.radiomics.shape import shape_features
from support.pyradiomics_reference import import_pyradiomics

MESH_FEATURES = {"MeshVolume", "SurfaceArea", "SurfaceVolumeRatio", "Sphericity"}
IBSI_TAGS = {
    "morph_volume": "MeshVolume",
    "morph_vol_approx": "VoxelVolume",
    "morph_area_mesh": "SurfaceArea",
    "morph_av": "SurfaceVolumeRatio",
    "morph_sphericity": "Sphericity",
    "morph_diam": "Maximum3DDiameter",
    "morph_pca_maj_axis": "MajorAxisLength",
    "morph_pca_min_axis": "MinorAxisLength",
    "morph_pca_least_axis": "LeastAxisLength",
    "morph_pca_elongation": "Elongation",
    "morph_pca_flatness": "Flatness",
}


def make_mask(array, spacing=(3, 0.5, 0.7)):
    return Volume(np.asarray(array, np.uint8), Grid(np.shape(array), np.diag([*spacing, 1])))


def has_ambiguous_face(array):
    """Return whether two voxels share only an edge. PyRadiomics' mesh may have a hole there."""
    planes = [np.moveaxis(array != 0, axis, 0) for axis in range(3)]
    corners = [(a[:, 1:, 1:], a[:, :-1, :-1], a[:, 1:, :-1], a[:, :-1, 1:]) for a in planes]
    return any(((a == b) & (c == d) & (a != c)).any() for a, b, c, d in corners)


def assert_matches_pyradiomics(mask, mesh_tolerance=None):
    """If a face is ambiguous, compare mesh features within `mesh_tolerance`, or skip them if it is None."""
    shape = import_pyradiomics("radiomics.shape")
    image = Volume(mask.array != 0, mask.grid).crop(mask.get_bounding_box()).to_sitk()
    expected, actual = shape.RadiomicsShape(image, image).execute(), shape_features(mask)
    assert actual.keys() == expected.keys()
    is_ambiguous = has_ambiguous_face(mask.array)
    for name, value in actual.items():  # PyRadiomics returns its eigenvalues as complex numbers.
        if tolerance := mesh_tolerance if is_ambiguous and name in MESH_FEATURES else 1e-6:
            assert value == pytest.approx(float(np.real(expected[name])), rel=tolerance, abs=1e-6), name


def test_every_2x2x2_configuration_matches_pyradiomics():
    for bits in itertools.product((0, 1), repeat=8):
        if sum(bits) > 1:
            assert_matches_pyradiomics(make_mask(np.reshape(bits, (2, 2, 2))))


def test_real_lesions_match_pyradiomics(real_data):
    masks = [mask for path in real_data.rglob("*_lesion.nii.gz") if (mask := read_image(path)).array.any()]
    assert len(masks) > 40
    for mask in masks:
        assert_matches_pyradiomics(mask, mesh_tolerance=0.01)


def test_ibsi_phantom_matches_the_consensus_values(real_data):
    directory = real_data / "reference/ibsi-phantom"
    with (directory / "reference-values.csv").open(encoding="utf-8-sig") as file:
        rows = {row["tag"]: row for row in csv.DictReader(file) if row["dataset"] == "digital phantom"}
    mask = read_image(directory / "mask.nii.gz")
    actual, count = shape_features(mask), np.count_nonzero(mask.array)
    for name in "MajorAxisLength", "MinorAxisLength", "LeastAxisLength":
        actual[name] *= (count / (count - 1)) ** 0.5  # The consensus divides by n - 1, and PyRadiomics by n.
    for tag, name in IBSI_TAGS.items():
        value, tolerance = float(rows[tag]["reference value"]), float(rows[tag]["tolerance"])
        assert actual[name] == pytest.approx(value, abs=tolerance), name


def test_mesh_of_one_voxel_is_an_octahedron():
    actual = shape_features(make_mask([[[1]]], spacing=(2, 2, 2)))
    assert tuple(actual) == FEATURE_CLASSES["shape"]
    assert actual["VoxelVolume"] == 8
    assert actual["MeshVolume"] == pytest.approx(4 / 3)
    assert actual["SurfaceArea"] == pytest.approx(4 * 3**0.5)
    assert actual["Maximum3DDiameter"] == actual["Maximum2DDiameterSlice"] == 2
    assert (actual["MajorAxisLength"], actual["Elongation"], actual["Flatness"]) == (0, 1, 1)


def test_line_has_zero_minor_axis():
    actual = shape_features(make_mask(np.ones((1, 1, 500))))
    assert actual["MinorAxisLength"] == actual["Elongation"] == actual["Flatness"] == 0
    assert actual["Maximum3DDiameter"] == pytest.approx(500 * 0.7)


def test_large_sphere_matches_the_analytic_values():
    squares = ((np.indices((101,) * 3) - 50) ** 2).sum(axis=0)
    actual = shape_features(make_mask(squares <= 49**2, spacing=(1, 1, 1)))
    assert actual["MeshVolume"] == pytest.approx(4 / 3 * np.pi * 49**3, rel=0.005)
    assert actual["Maximum3DDiameter"] == pytest.approx(99)
    assert actual["Flatness"] == pytest.approx(1)


def test_mesh_is_closed_where_voxels_share_only_an_edge():
    """The volume of an open mesh depends on its position, so the volumes of two copies would not add up."""
    irregular = np.random.default_rng(0).random((6, 6, 6)) < 0.5
    assert has_ambiguous_face(irregular)
    two_copies = np.concatenate([irregular, np.zeros((9, 6, 6)), irregular])
    single_volume, double_volume = (
        shape_features(make_mask(array))["MeshVolume"] for array in (irregular, two_copies)
    )
    assert double_volume == pytest.approx(2 * single_volume)


def test_empty_mask_is_rejected():
    with pytest.raises(MaskError, check=lambda error: error.problem == "empty"):
        shape_features(make_mask(np.zeros((2, 2, 2))))
