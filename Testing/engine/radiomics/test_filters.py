import numpy as np
import pytest
import pywt
import scipy.special
import SimpleITK as sitk

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InvalidValueError, LimitExceededError
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image
from hypercombiner.radiomics.errors import ImageError
from hypercombiner.radiomics.filters import MAX_FILTERED_VOXELS, apply_filters
from hypercombiner.radiomics.settings import FILTERS, Extraction
from support.pyradiomics_reference import import_pyradiomics

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Applying `local_binary_pattern`"
)

ALL_FILTERS = Extraction(filters=FILTERS, log_sigmas=(1.5, 3))
PYRADIOMICS_FILTERS = dict(
    zip(FILTERS, ("Original", "Wavelet", "Gradient", "LoG", "LBP2D", "LBP3D"), strict=True)
)


def make_noise_image(shape=(7, 12, 9), dtype=np.float64):
    array = np.random.default_rng(0).uniform(20, 200, shape).astype(dtype)
    return Volume(array, Grid(shape, np.diag([2, 0.7, 0.6, 1])))


def filter_image(image, settings=ALL_FILTERS, mask=None):
    mask = np.ones(image.grid.shape, bool) if mask is None else mask
    return dict(apply_filters(image, mask, settings.list_images(), settings))


@pytest.fixture
def assert_matches_pyradiomics(monkeypatch):
    operations = import_pyradiomics("radiomics.imageoperations")
    if not hasattr(scipy.special, "sph_harm"):  # SciPy 1.17 removed it.

        def sph_harm(order, degree, azimuth, polar):
            return scipy.special.sph_harm_y(degree, order, polar, azimuth)

        monkeypatch.setattr(scipy.special, "sph_harm", sph_harm, raising=False)

    def compare_filters(image, mask, settings, **options):
        pair = image.to_sitk(), Volume(mask, image.grid).to_sitk()
        expected = {
            name: sitk.GetArrayFromImage(result)
            for kind in settings.filters
            for result, name, _ in getattr(operations, f"get{PYRADIOMICS_FILTERS[kind]}Image")(
                *pair, **options
            )
        }
        actual = filter_image(image, settings, mask)
        assert actual.keys() == expected.keys()
        for name, array in actual.items():
            if name.startswith("lbp-3D"):
                # PyRadiomics computes the kurtosis of a float32 image in float32.
                is_float32_kurtosis = name == "lbp-3D-k" and image.array.dtype == np.float32
                tolerance = 1e-4 if is_float32_kurtosis else 1e-6
                np.testing.assert_allclose(array[mask], expected[name][mask], atol=tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(array, expected[name], err_msg=name)

    return compare_filters


@pytest.mark.parametrize("modality", ["t2w", "adc"])
def test_real_scans_match_pyradiomics(modality, study, real_data, assert_matches_pyradiomics):
    image = load_case(CaseFiles(study("0000"))).images[modality]
    zones = read_image(real_data / "studies/labels/ProstateX-0000_zones.nii.gz")
    assert_matches_pyradiomics(
        image, zones.resample_labels(image.grid).array > 0, ALL_FILTERS, sigma=[1.5, 3.0]
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
def test_every_data_type_matches_pyradiomics_including_the_border(dtype, assert_matches_pyradiomics):
    image = make_noise_image(dtype=dtype)
    assert_matches_pyradiomics(image, np.ones(image.grid.shape, bool), ALL_FILTERS, sigma=[1.5, 3.0])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"filters": ["wavelet"], "wavelet": "db4"}, {"wavelet": "db4"}),
        (
            {"filters": ["wavelet", "lbp-2D"], "planar": True, "slice_axis": 2},
            {"force2D": True, "force2Ddimension": 2},
        ),
        ({"filters": ["gradient"], "gradient_per_mm": False}, {"gradientUseSpacing": False}),
        (
            {"filters": ["lbp-2D"], "lbp2d_radius": 1.5, "lbp2d_samples": 12, "lbp2d_method": "ror"},
            {"lbp2DRadius": 1.5, "lbp2DSamples": 12, "lbp2DMethod": "ror"},
        ),
        (
            {"filters": ["lbp-3D"], "lbp3d_levels": 4, "lbp3d_radius": 1.7, "lbp3d_subdivisions": 2},
            {"lbp3DLevels": 4, "lbp3DIcosphereRadius": 1.7, "lbp3DIcosphereSubdivision": 2},
        ),
        ({"filters": ["lbp-3D"], "lbp3d_subdivisions": 0}, {"lbp3DIcosphereSubdivision": 0}),
    ],
)
def test_filter_settings_match_pyradiomics(settings, options, assert_matches_pyradiomics):
    image = make_noise_image()
    assert_matches_pyradiomics(image, np.ones(image.grid.shape, bool), Extraction(**settings), **options)


def test_filtered_image_does_not_depend_on_the_others_requested():
    image = make_noise_image()
    for name, array in filter_image(image).items():
        ((actual_name, actual),) = apply_filters(image, np.ones(image.grid.shape, bool), [name], ALL_FILTERS)
        assert actual_name == name
        np.testing.assert_array_equal(actual, array)


@pytest.mark.parametrize(
    ("bands", "transform_count"), [(["LHL"], 3), (["LHL", "LHH"], 3), (["LLL", "HHH"], 5)]
)
def test_wavelet_bands_share_intermediate_transforms(bands, transform_count, monkeypatch):
    calls, transform = [], pywt.swtn
    monkeypatch.setattr(pywt, "swtn", lambda *args, **options: calls.append(1) or transform(*args, **options))
    image = make_noise_image()
    list(apply_filters(image, image.array > 0, [f"wavelet-{band}" for band in bands], ALL_FILTERS))
    assert len(calls) == transform_count


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_rounding_error_creates_no_pattern_in_a_constant_image(dtype):
    constant = Volume(np.full((8, 8, 8), 123.4, dtype), Grid((8, 8, 8), np.eye(4)))
    actual = {name: array[1:-1, 1:-1, 1:-1] for name, array in filter_image(constant).items()}
    assert not actual["lbp-3D-k"].any()
    np.testing.assert_allclose(actual["lbp-3D-m1"], 42**1.5 / (4 * np.pi))  # All 42 samples are set.


def test_nan_voxel_neither_propagates_nor_counts_as_zero():
    constant = Volume(np.full((8, 9, 10), 500, np.float32), Grid((8, 9, 10), np.eye(4)))
    with_nan = Volume(constant.array.copy(), constant.grid)
    with_nan.array[3, 4, 5], with_nan.array[0, 0, 0] = np.nan, np.inf
    for (name, actual), expected in zip(
        filter_image(with_nan).items(), filter_image(constant).values(), strict=True
    ):
        np.testing.assert_array_equal(
            actual, np.where(np.isfinite(with_nan.array), expected, np.nan), err_msg=name
        )


@pytest.mark.parametrize(("shape", "sigma"), [((3, 20, 20), 1), ((8, 8, 8), 30)])
def test_image_too_small_for_the_log_sigma_is_rejected(shape, sigma):
    with pytest.raises(ImageError, check=lambda error: error.problem == "too_small"):
        filter_image(make_noise_image(shape), Extraction(filters=["log"], log_sigmas=[sigma]))


def test_image_too_large_to_filter_is_rejected():
    shape = 500, 500, 500
    huge = Volume(np.broadcast_to(np.int16(1), shape), Grid(shape, np.eye(4)))
    with pytest.raises(LimitExceededError, check=lambda error: error.limit == MAX_FILTERED_VOXELS):
        filter_image(huge, mask=np.broadcast_to(True, shape))


def test_all_filters_except_log_accept_the_smallest_image():
    actual = filter_image(
        make_noise_image((2, 2, 2)), Extraction(filters=[kind for kind in FILTERS if kind != "log"])
    )
    assert len(actual) == 14
    assert all(array.shape == (2, 2, 2) and np.isfinite(array).all() for array in actual.values())


def test_filtered_image_absent_from_the_settings_is_rejected():
    image = make_noise_image()
    with pytest.raises(InvalidValueError, check=lambda error: error.name == "log-sigma-9-0-mm-3D"):
        list(apply_filters(image, image.array > 0, ["log-sigma-9-0-mm-3D"], ALL_FILTERS))
