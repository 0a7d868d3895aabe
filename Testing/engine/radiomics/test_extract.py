import subprocess
import sys

import numpy as np
import pytest
import yaml
from pydantic import ValidationError
from scipy import ndimage

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InvalidValueError, LimitExceededError
from hypercombiner.radiomics import extract
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.errors import ImageError, MaskError, TooManyLevelsError
from hypercombiner.radiomics.extract import feature_maps, feature_values
from hypercombiner.radiomics.parameters import read_parameters
from hypercombiner.radiomics.preprocessing import preprocess_image
from hypercombiner.radiomics.settings import FILTERS, Extraction
from support.pyradiomics_reference import import_pyradiomics

GRID = Grid((9, 26, 23), np.array([[0, 0.6, 0.48, 5], [0, -0.8, 0.36, -9], [2, 0, 0, 3], [0, 0, 0, 1]]))
_NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=GRID.shape), 0.7)
IMAGE = Volume((400 + 300 * _NOISE).astype(np.int16), GRID)
MASK = np.zeros(GRID.shape, bool)
MASK[3:6, 9:14, :5] = True
MASK[3, 9, 0] = False
FEATURE_SUBSET = ("firstorder_Mean", "firstorder_TotalEnergy", "glcm_Contrast", "glszm_ZoneEntropy")
SETTINGS = Extraction(kernel_radius=2, feature_names=FEATURE_SUBSET)
FEATURE_CLASSES = {"firstorder": ["TotalEnergy", "Entropy"], "glcm": ["Idn"], "glrlm": ["RunEntropy"]}
IMAGE_TYPES = {"Original": {}, "Wavelet": {}, "LoG": {"sigma": [1.5]}, "Gradient": {}}


def compute_values(image=IMAGE, mask=MASK, settings=SETTINGS, **options):
    return dict(feature_values(image, mask, settings.list_features(), settings, **options))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "document",
    [
        {"setting": {"label": 1}},
        {"setting": {"force2D": True}, "voxelSetting": {"kernelRadius": 2}},
        {
            "setting": {"force2D": True, "force2Ddimension": 2, "binWidth": 3},
            "imageType": {"Wavelet": {}, "LBP2D": {"binWidth": 1}},
            "featureClass": FEATURE_CLASSES,
        },
        {
            "setting": {"binWidth": 10, "voxelArrayShift": 50},
            "voxelSetting": {"maskedKernel": False, "kernelRadius": 2},
            "imageType": IMAGE_TYPES | {"Wavelet": {"binCount": 7, "voxelArrayShift": 0}},
            "featureClass": FEATURE_CLASSES,
        },
        {
            "setting": {"normalize": True, "normalizeScale": 90, "removeOutliers": 1.4, "preCrop": True},
            "imageType": IMAGE_TYPES,
            "featureClass": FEATURE_CLASSES,
        },
        {
            "setting": {
                "resampledPixelSpacing": [0.93, 0.93, 0.93],
                "padDistance": 3,
                "normalize": True,
                "binWidth": 0.3,
            },
            "imageType": IMAGE_TYPES,
            "featureClass": FEATURE_CLASSES,
        },
        {
            "setting": {"resampledPixelSpacing": [0.43, 0.43, 0], "interpolator": "sitkLinear"},
            "imageType": IMAGE_TYPES,
            "featureClass": FEATURE_CLASSES,
        },
    ],
    ids=["defaults", "2D", "2D filters", "unmasked", "normalised", "resampled", "resampled in plane"],
)
def test_parameter_file_gives_the_same_maps_as_pyradiomics(document, tmp_path):
    extractor = import_pyradiomics("radiomics.featureextractor").RadiomicsFeatureExtractor
    (path := tmp_path / "params.yaml").write_text(yaml.safe_dump(document))
    pair = IMAGE.to_sitk(), Volume(MASK, GRID).to_sitk()
    results = extractor(str(path), initValue=np.nan, additionalInfo=False).execute(*pair, voxelBased=True)
    expected = {name: Volume.from_sitk(image) for name, image in results.items()}
    actual = compute_values(settings=read_parameters(path).extraction)
    assert actual.keys() == expected.keys()

    # Each voxel must have the value of the nearest voxel in PyRadiomics' map.
    grid, is_mapped = next((volume.grid, np.isfinite(volume.array)) for volume in expected.values())
    offsets = GRID.to_positions(np.argwhere(MASK))[:, None] - grid.to_positions(np.argwhere(is_mapped))
    nearest = np.linalg.norm(offsets, axis=2).argmin(axis=1)
    for name, reference in expected.items():
        np.testing.assert_allclose(
            actual[name], reference.array[is_mapped][nearest], rtol=1e-6, atol=1e-9, err_msg=name
        )


@pytest.mark.parametrize("spacing", [(2, 2, 2), (0.8, 0.8, 0.8), (1, 1, 0)])
def test_resampling_matches_pyradiomics_midway_between_voxels(spacing):
    """Use an axis-aligned grid: on an oblique one, rounding errors break the ties in PyRadiomics' mask."""
    operations = import_pyradiomics("radiomics.imageoperations")
    image = Volume(IMAGE.array, Grid(GRID.shape, np.diag([3, 0.5, 0.5, 1])[[2, 1, 0, 3]]))
    pair = image.to_sitk(), Volume(MASK, image.grid).to_sitk()
    reference, reference_mask = map(
        Volume.from_sitk, operations.resampleImage(*pair, resampledPixelSpacing=spacing)
    )
    resampled, resampled_mask = preprocess_image(image, MASK, Extraction(spacing=spacing))
    np.testing.assert_allclose(resampled.grid.affine, reference.grid.affine, atol=1e-9)
    np.testing.assert_array_equal(resampled.array, reference.array)
    np.testing.assert_array_equal(resampled_mask, reference_mask.array)


def test_settings_round_trip_through_json():
    settings = Extraction(filters=FILTERS, log_sigmas=[2], bin_widths={"lbp-3D-k": 0.1}, spacing=(1, 1, 0))
    assert Extraction.model_validate_json(settings.model_dump_json()) == settings
    assert "log-sigma-2-0-mm-3D_glcm_Contrast" in settings.list_features()
    assert len(settings.list_features()) == 15 * 93


def test_settings_import_neither_numba_nor_torch():
    code = "import sys, hypercombiner.radiomics.settings; print({'numba', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "fields",
    [
        {"bin_width": 5, "bin_count": 8},
        {"bin_widths": {"wavelet-LLX": 5}},
        {"feature_names": ["Contrast"]},
        {"kernel_radius": 0},
        {"kernelRadius": 2},
    ],
)
def test_invalid_settings_are_rejected(fields):
    with pytest.raises(ValidationError):
        Extraction(**fields)


def test_most_specific_binning_takes_precedence():
    settings = Extraction(bin_count=8, bin_widths={"wavelet": 5, "wavelet-LLL": 50})
    actual = [settings.get_binning(name) for name in ("original", "wavelet-HHH", "wavelet-LLL")]
    assert actual == [Binning(count=8), Binning(5), Binning(50)]


def test_reported_binning_reproduces_the_automatic_one():
    automatic, binnings = Extraction(filters=FILTERS, feature_names=FEATURE_SUBSET), {}
    first = compute_values(settings=automatic, binnings=binnings)
    widths = {name: binning.width for name, binning in binnings.items()}
    assert widths["wavelet-LLL"] > 10 * widths["lbp-3D-k"]
    np.testing.assert_equal(
        compute_values(settings=automatic.model_copy(update={"bin_widths": widths})), first
    )


@pytest.mark.parametrize("overrides", [{}, {"planar": True, "slice_axis": 1}, {"spacing": (0.9, 0.9, 0.9)}])
def test_subset_of_voxels_has_the_same_values_as_the_full_mask(overrides):
    settings = SETTINGS.model_copy(update=overrides)
    at = MASK & (IMAGE.array % 3 == 0)
    expected = {name: row[at[MASK]] for name, row in compute_values(settings=settings).items()}
    for name, row in compute_values(settings=settings, at=at).items():
        np.testing.assert_allclose(row, expected[name], rtol=1e-9)
    assert [len(row) for row in compute_values(settings=settings, at=np.zeros_like(at)).values()] == [
        0
    ] * len(FEATURE_SUBSET)


def test_only_requested_features_are_computed_in_batches(monkeypatch):
    expected, batches, compute = compute_values(), [], extract.compute_window_features
    monkeypatch.setattr(extract, "MAX_BATCH_VALUES", 3 * MASK.sum())
    monkeypatch.setattr(
        extract,
        "compute_window_features",
        lambda *args, **options: batches.append(args[3]) or compute(*args, **options),
    )
    all_filters = Extraction(kernel_radius=2, filters=FILTERS)
    np.testing.assert_equal(dict(feature_values(IMAGE, MASK, list(expected), all_filters)), expected)
    assert batches == [FEATURE_SUBSET[:3], FEATURE_SUBSET[3:]]


def test_mask_on_another_grid_is_aligned_by_position():
    mask = Volume(MASK * 7, GRID)
    other = mask.crop(mask.get_bounding_box()).to_canonical()
    other = other.resample_labels(other.grid.with_spacing(other.grid.spacing / 3))
    expected = compute_values()
    for name, volume in feature_maps(IMAGE, other, SETTINGS, outside=-1):
        assert volume.grid is GRID
        assert (volume.array[~MASK] == -1).all()
        np.testing.assert_array_equal(volume.array[MASK], expected[name])


def test_nan_voxel_is_excluded_like_a_voxel_outside_the_mask():
    with_nan, reduced_mask = IMAGE.array.astype(float), MASK.copy()
    with_nan[4, 11, 2], reduced_mask[4, 11, 2] = np.nan, False
    expected = compute_values(mask=reduced_mask)
    for name, row in compute_values(Volume(with_nan, GRID)).items():
        np.testing.assert_array_equal(row[reduced_mask[MASK]], expected[name])
        assert np.isnan(row[~reduced_mask[MASK]]).all()


@pytest.mark.parametrize(
    "overrides",
    [{"filters": FILTERS}, {"masked_kernel": False}, {"normalise": True, "spacing": (0.9, 0.9, 0.9)}],
)
def test_nan_does_not_propagate_to_other_voxels(overrides):
    with_nan = IMAGE.array.astype(np.float32)
    with_nan[4, 11, 2] = with_nan[4, 11, 5] = np.nan
    for name, row in compute_values(
        Volume(with_nan, GRID), settings=SETTINGS.model_copy(update=overrides)
    ).items():
        np.testing.assert_array_equal(np.isnan(row), np.isnan(with_nan[MASK]), err_msg=name)


def test_mean_of_a_single_voxel_is_its_value():
    single_voxel = np.zeros_like(MASK)
    single_voxel[0, 0, 0] = True
    actual = compute_values(mask=single_voxel, settings=Extraction(filters=FILTERS))
    assert actual["original_firstorder_Mean"] == [IMAGE.array[0, 0, 0]]
    assert len(actual) == 17 * 93


def test_constant_image_has_no_contrast_under_any_filter():
    constant = Volume(np.full(GRID.shape, 7, np.int16), GRID)
    settings = Extraction(filters=FILTERS, feature_names=["glcm_Contrast"])
    actual = compute_values(constant, np.roll(MASK, 8, axis=2), settings)
    assert [name for name, row in actual.items() if row.any()] == []


DISTANT_GRID = Grid(GRID.shape, GRID.affine + np.eye(4, k=3) * 1000)
CONSTANT = Volume(np.ones(GRID.shape), GRID)


@pytest.mark.parametrize(
    ("image", "mask", "overrides", "error_type", "fields"),
    [
        (IMAGE, Volume(MASK * 0, GRID), {}, MaskError, {"problem": "empty"}),
        (IMAGE, Volume(MASK, DISTANT_GRID), {}, MaskError, {"problem": "no_overlap"}),
        (
            Volume(np.where(MASK, np.nan, 1), GRID),
            Volume(MASK, GRID),
            {},
            ImageError,
            {"problem": "undefined"},
        ),
        (IMAGE, CONSTANT, {"bin_width": 1e-6}, TooManyLevelsError, {"sources": ("original image",)}),
        (CONSTANT, CONSTANT, {"normalise": True}, ImageError, {"problem": "constant"}),
        (IMAGE, CONSTANT, {"spacing": (0.001,) * 3}, LimitExceededError, {"limit": 256**3}),
        (IMAGE, Volume(MASK, GRID), {"spacing": (90,) * 3}, MaskError, {"problem": "too_small"}),
    ],
)
def test_invalid_input_is_rejected(image, mask, overrides, error_type, fields):
    with pytest.raises(error_type, check=lambda error: fields.items() <= vars(error).items()):
        list(feature_maps(image, mask, SETTINGS.model_copy(update=overrides)))


def test_unknown_feature_is_rejected():
    with pytest.raises(InvalidValueError, check=lambda error: error.name == "original_glcm_Contrats"):
        list(feature_values(IMAGE, MASK, ["original_glcm_Contrats"], SETTINGS))
