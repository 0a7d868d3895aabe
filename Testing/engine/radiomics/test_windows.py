import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hypercombiner.errors import InvalidValueError, LimitExceededError
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image
from hypercombiner.radiomics.binning import MAX_LEVELS, Binning
from hypercombiner.radiomics.errors import ImageError, MaskError, TooManyLevelsError
from hypercombiner.radiomics.families import FAMILIES, FEATURES
from hypercombiner.radiomics.windows import MAX_RADIUS, MAX_VALUES, compute_window_features
from support.pyradiomics_reference import compute_reference_features

SETTINGS = {"radius": 2, "binning": Binning(1), "voxel_mm3": 0.75, "shift": 7}
TEXTURE = 30 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(12, 24, 30)), 1)
FULL_MASK = np.ones(TEXTURE.shape, bool)


def compute_features(image, support, centre_mask=None, names=FEATURES, **settings):
    values = compute_window_features(
        image, support, support if centre_mask is None else centre_mask, names, **SETTINGS | settings
    )
    return dict(zip(names, values, strict=True))


def assert_matches_pyradiomics(image, support, centre_mask=None, families=FAMILIES, **settings):
    """Compute over the whole support, so that windows slide, and compare at `centre_mask`."""
    centre_mask = support if centre_mask is None else centre_mask
    expected = compute_reference_features(image, support, centre_mask, families, **SETTINGS | settings)
    if "ngtdm" in families:  # PyRadiomics divides by a rounding error where the exact divisor is 0.
        expected["ngtdm_Busyness"][expected["ngtdm_Busyness"] > 1e12] = 0
    for name, values in compute_features(image, support, names=list(expected), **settings).items():
        # The square root of a rounding error is 1e-8, in PyRadiomics too.
        tolerance = 1e-7 if name in ("glcm_MCC", "glcm_Imc2") else 1e-9
        np.testing.assert_allclose(
            values[centre_mask[support]], expected[name], rtol=1e-6, atol=tolerance, err_msg=name
        )


def sample_mask(mask, count, seed=0):
    sample = np.zeros_like(mask)
    sample.flat[np.random.default_rng(seed).permutation(np.flatnonzero(mask))[:count]] = True
    return sample


def make_mask(*index):
    mask = np.zeros(TEXTURE.shape, bool)
    mask[index] = True
    return mask


@pytest.fixture(scope="module")
def scans(study, real_data):
    """Return each image with its gland mask, cropped so that the gland touches the image border."""
    images = load_case(CaseFiles(study("0000"))).images
    zones = read_image(next((real_data / "studies" / "labels").glob("*0000_zones*")))
    crops = {}
    for name in ("t2w", "adc"):
        gland = zones.resample_labels(images[name].grid)
        slices, rows, columns = gland.get_bounding_box(4)
        box = (slices, rows, slice(columns.start, (columns.start + columns.stop) // 2))
        crops[name] = images[name].array[box], gland.array[box] > 0
    return crops


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(
    ("name", "radius", "binning"),
    [
        ("t2w", 4, Binning(25)),
        ("t2w", 1, Binning(count=32)),
        ("adc", 4, Binning(50)),
        ("adc", 2, Binning(100)),
    ],
)
def test_real_scans_match_pyradiomics(scans, name, radius, binning, masked):
    image, gland = scans[name]
    inner, at_image_border = ndimage.binary_erosion(gland), gland.copy()
    at_image_border[..., :-1] = False
    centre_mask = sample_mask(inner, 20) | sample_mask(gland & ~inner, 20) | sample_mask(at_image_border, 10)
    assert centre_mask.sum() > 45
    assert_matches_pyradiomics(
        image, gland if masked else np.ones_like(gland), centre_mask, radius=radius, binning=binning
    )


@given(
    st.integers(0, 2**32),
    st.permutations([1, 2, 3]),
    st.sampled_from([0.15, 0.4, 0.8, 1]),
    st.integers(1, 3),
    st.sampled_from([Binning(1), Binning(2.5), Binning(count=5)]),
)
def test_random_volumes_match_pyradiomics(seed, min_shape, density, radius, binning):
    rng = np.random.default_rng(seed)
    shape = rng.integers(min_shape, 9)
    image = rng.choice(rng.integers(-40, 60, rng.integers(1, 9)), shape) / 4
    support = rng.random(shape) < density
    support.flat[rng.choice(support.size, 2, replace=False)] = True
    assert_matches_pyradiomics(image, support, sample_mask(support, 8, seed), radius=radius, binning=binning)


DEGENERATE_MASKS = {
    "isolated voxels": make_mask(slice(0, 9, 4), 3, slice(0, 9, 4)),
    "voxels in line that do not touch": make_mask(3, 3, slice(0, 9, 2)),
    "two voxels": make_mask(3, 3, slice(3, 5)),
    "one row": make_mask(3, 3, slice(8)),
    "one column": make_mask(slice(8), 3, 3),
    "one diagonal": make_mask(range(7), range(7), range(7)),
    "one slice": make_mask(3, slice(4), slice(6)),
    "one plane across the rows": make_mask(slice(4), slice(6), 3),
}


@pytest.mark.parametrize("image", [TEXTURE, np.full(TEXTURE.shape, 3.0)], ids=["textured", "one level"])
@pytest.mark.parametrize("shape", DEGENERATE_MASKS)
def test_degenerate_masks_match_pyradiomics(image, shape):
    assert_matches_pyradiomics(image, DEGENERATE_MASKS[shape])


def test_constant_windows_in_a_textured_image_match_pyradiomics():
    image = TEXTURE.copy()
    image[:, :, 8:20] = 2
    assert_matches_pyradiomics(image, FULL_MASK, make_mask(5, 5))


@pytest.mark.parametrize("pattern", ["chequered", "distinct", "two tissues"])
def test_extreme_and_repeated_eigenvalues_match_pyradiomics(pattern):
    z, y, x = np.indices((4, 4, 5))
    image = {"chequered": (x + y + z) % 2, "distinct": 20 * z + 5 * y + x, "two tissues": 9 * (z > 1) + x % 2}
    full_mask = np.ones(x.shape, bool)
    assert_matches_pyradiomics(image[pattern], full_mask, sample_mask(full_mask, 4), ["glcm"], radius=4)


def test_empty_levels_below_an_outlier_keep_their_numbers():
    image = TEXTURE.copy()
    image[5, 5, 5] = 400
    assert_matches_pyradiomics(image, FULL_MASK, make_mask(5, 5, slice(2, 9, 2)))


def test_mcc_with_the_maximum_level_count_matches_a_dense_solver():
    image = np.random.default_rng(0).permutation(np.arange(40 * 41) % MAX_LEVELS).reshape(1, 40, 41)
    full_mask, centre = np.ones(image.shape, bool), np.zeros(image.shape, bool)
    centre[0, 20, 20] = True
    levels, expected = image[0], []
    for first, second in [
        (levels[1:], levels[:-1]),
        (levels[:, 1:], levels[:, :-1]),
        (levels[1:, 1:], levels[:-1, :-1]),
        (levels[1:, :-1], levels[:-1, 1:]),
    ]:
        counts = np.zeros((MAX_LEVELS, MAX_LEVELS))
        np.add.at(counts, (first, second), 1)
        counts += counts.T
        roots = np.sqrt(np.maximum(counts.sum(axis=0), 1))
        expected.append(np.sort(np.abs(np.linalg.eigvalsh(counts / np.outer(roots, roots))))[-2])
    values = compute_features(image, full_mask, centre, radius=MAX_RADIUS)
    assert values["glcm_MCC"] == pytest.approx(np.mean(expected), rel=1e-6)
    assert np.isfinite(list(values.values())).all()


def test_constant_window_has_zero_moments_despite_rounding():
    values = compute_features(np.full(TEXTURE.shape, 0.1), FULL_MASK, names=FEATURES[:18])
    for name in ("Variance", "Skewness", "Kurtosis", "MeanAbsoluteDeviation", "RobustMeanAbsoluteDeviation"):
        assert not values[f"firstorder_{name}"].any()


def test_single_voxel_has_statistics_but_no_pairs_or_runs():
    values = compute_features(TEXTURE, make_mask(3, 3, 3))
    assert values["firstorder_Mean"] == values["firstorder_Median"] == TEXTURE[3, 3, 3]
    assert values["glszm_ZonePercentage"] == values["gldm_LargeDependenceEmphasis"] == values["glcm_MCC"] == 1
    undefined = {name for name in FEATURES if np.isnan(values[name])}
    assert undefined == {name for name in FEATURES if name.startswith(("glcm", "glrlm"))} - {"glcm_MCC"}


def test_feature_does_not_depend_on_the_others_requested():
    centre_mask = make_mask(5, 5)
    all_values = compute_features(TEXTURE, FULL_MASK, centre_mask)
    for name in FEATURES:
        assert np.array_equal(
            compute_features(TEXTURE, FULL_MASK, centre_mask, [name])[name], all_values[name]
        ), name


def test_rows_are_in_the_requested_order():
    names = ["ngtdm_Contrast", "firstorder_Mean", "glcm_Contrast", "firstorder_Mean"]
    all_values = compute_features(TEXTURE, FULL_MASK, make_mask(5, 5))
    rows = compute_window_features(TEXTURE, FULL_MASK, make_mask(5, 5), names, **SETTINGS)
    assert np.array_equal(rows, [all_values[name] for name in names])


@pytest.mark.parametrize("count", [40, 3000])
def test_sparse_centres_match_incrementally_updated_windows(count):
    image = np.tile(TEXTURE[:3, :4], 30) + 1e6
    full_mask = np.ones(image.shape, bool)
    centre_mask = sample_mask(full_mask, count)
    dense, sparse = compute_features(image, full_mask), compute_features(image, full_mask, centre_mask)
    for name in FEATURES:
        np.testing.assert_allclose(sparse[name], dense[name][centre_mask.ravel()], rtol=1e-12, err_msg=name)


def test_values_do_not_depend_on_the_thread_count(monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        results.append(list(compute_features(TEXTURE, FULL_MASK).values()))
    assert np.array_equal(*results)


def test_values_do_not_depend_on_memory_layout_or_voxels_outside_the_support():
    support = TEXTURE > -2
    unusual_layout = np.asfortranarray(np.where(support, TEXTURE, np.nan)).astype(">f8")
    unusual_layout.flags.writeable = False
    values = compute_features(unusual_layout, np.asfortranarray(support * 255))
    np.testing.assert_array_equal(list(values.values()), list(compute_features(TEXTURE, support).values()))


def test_huge_radius_covers_all_of_a_small_region():
    region = make_mask(slice(4), slice(5), slice(6))
    values = compute_features(TEXTURE, region, radius=10**12)
    assert values["firstorder_Median"] == pytest.approx(np.median(TEXTURE[region]))


@pytest.mark.parametrize(
    ("overrides", "error_type", "fields"),
    [
        ({"centre_mask": ~FULL_MASK}, MaskError, {"problem": "empty"}),
        ({"support": ~FULL_MASK}, MaskError, {"problem": "empty"}),
        ({"support": make_mask(1), "centre_mask": make_mask(2)}, MaskError, {"problem": "centres"}),
        ({"support": FULL_MASK[1:]}, MaskError, {"problem": "shape"}),
        ({"image": TEXTURE[0], "support": FULL_MASK[0]}, MaskError, {"problem": "shape"}),
        ({"image": np.where(make_mask(1, 1, 1), np.nan, TEXTURE)}, ImageError, {"problem": "undefined"}),
        ({"names": ["glcm_Homogeneity1"]}, InvalidValueError, {"name": "glcm_Homogeneity1"}),
        ({"binning": Binning(0.001)}, TooManyLevelsError, {"limit": MAX_LEVELS}),
        ({"names": FEATURES * 400}, LimitExceededError, {"limit": MAX_VALUES}),
        *[
            ({"radius": r}, InvalidValueError, {"name": "radius"})
            for r in (0, -1, 1.5, MAX_RADIUS + 1, 10**12)
        ],
    ],
)
def test_invalid_input_is_rejected(overrides, error_type, fields):
    with pytest.raises(error_type, check=lambda error: fields.items() <= vars(error).items()):
        compute_features(**{"image": TEXTURE, "support": FULL_MASK} | overrides)
