"""Radiomics predictions and single feature maps, on the phantom and on a real study."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from hypercombiner.data.case import Case
from hypercombiner.data.checks import UnusableImageError
from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError, InvalidValueError, MissingInputError
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.sources.radiomics import RadiomicsSource
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.quantitative.errors import SuvValueError
from hypercombiner.radiomics import prepared_case
from hypercombiner.radiomics.card import RadiomicsCard
from hypercombiner.radiomics.classifiers import RandomForest
from hypercombiner.radiomics.errors import ImageError, MaskError
from hypercombiner.radiomics.extract import feature_values
from hypercombiner.radiomics.model import RadiomicsModel, load_radiomics_model, save_radiomics_model
from hypercombiner.radiomics.predict import SIMULATED_NOTE, compute_feature_map, predict_radiomics
from hypercombiner.radiomics.prepared_case import PreparedCase
from hypercombiner.radiomics.settings import FILTERS, Extraction
from hypercombiner.rules import DecisionTable, ZonalRule
from support.model_fuzzing import with_edited_card
from support.tiny_cohort import make_case
from support.tiny_models import TINY_RADIOMICS

MEAN = "original_firstorder_Mean"


def make_stump(feature, threshold=0.0, scores=(0.0, 1.0), **card):
    """Return a decision stump that gives `scores[1]` where `feature` exceeds `threshold`."""
    forest = RandomForest(*map(np.array, ([0], [0, -1, -1], [threshold, *scores], [2, -1, -1])))
    texts = dict.fromkeys(("name", "licence", "training_data", "limits"), "A test.")
    settings = {"extraction": {"kernel_radius": 2, "bin_count": 16}, "features": [feature], "importance": [1]}
    return RadiomicsModel(RadiomicsCard(**texts, **settings, **card), forest)


ALL_FILTERS_CARD = make_stump("psa").card.model_copy(
    update={"extraction": Extraction(kernel_radius=4, bin_count=32, filters=FILTERS)}
)


def with_images(case, **images):
    return replace(case, images={**case.images, **images})


@pytest.fixture(scope="module")
def tiny_model():
    return load_radiomics_model(TINY_RADIOMICS)


@pytest.fixture(scope="module")
def case(phantom):
    return with_images(phantom.case, pet=phantom.pet)


@pytest.fixture(scope="module")
def prediction(tiny_model, phantom):
    return predict_radiomics(tiny_model, phantom.case, phantom.zones)


def test_model_trained_on_phantoms_finds_the_phantom_lesions(prediction, phantom):
    gland, lesions = phantom.zones.array > 0, phantom.lesions.array
    image = prediction.tumour
    assert (image.grid, image.array.dtype) == (phantom.zones.grid, np.float32)
    assert not image.array[~gland].any()
    assert 0 <= image.array.min() < image.array.max() <= 1
    predicted, (labels, count) = prediction.tumour.array >= 0.5, ndimage.label(lesions)
    for label in range(1, count + 1):
        is_scored = gland & np.isin(labels, (0, label))
        assert roc_auc_score(lesions[is_scored], image.array[is_scored]) > 0.95
        assert predicted[labels == label].any()
    assert predicted[gland & ~lesions].mean() < 0.1


@pytest.mark.bundled_weights
def test_bundled_model_gives_a_valid_map(phantom):
    tumour = predict_radiomics(load_radiomics_model("t2w"), phantom.case, phantom.zones).tumour.array
    assert 0 <= tumour.min() < tumour.max() <= 1
    assert not tumour[phantom.zones.array == 0].any()


def test_grade_needs_a_grade_classifier_and_simulated_training_is_noted(phantom):
    plain, simulated = make_stump("gland_depth"), make_stump("gland_depth", simulated=True)
    ungraded = predict_radiomics(plain, phantom.case, phantom.zones)
    assert (ungraded.grade, ungraded.notes) == (None, ())
    graded = predict_radiomics(
        replace(simulated, grade_classifier=plain.tumour_classifier), phantom.case, phantom.zones
    )
    assert graded.notes == (SIMULATED_NOTE,)
    assert graded.grade.array.max() > 0 == graded.grade.array[phantom.zones.array == 0].max()


def test_operating_point_maps_to_one_half_up_to_the_gland_outline(phantom):
    model = make_stump("gland_depth", scores=(0.8, 0.8), operating_point=0.8)
    tumour = predict_radiomics(model, phantom.case, phantom.zones).tumour.array
    np.testing.assert_allclose(tumour, 0.5 * (phantom.zones.array > 0), atol=1e-6)


@pytest.mark.parametrize(
    ("feature", "threshold", "scores"),
    [(f"adc_{MEAN}", 1000, (1.0, 0.0)), (f"pet_{MEAN}", 5, (0.0, 1.0)), (f"t2w_{MEAN}", -0.8, (1.0, 0.0))],
)
def test_each_image_is_read_in_its_own_units_and_geometry(case, phantom, feature, threshold, scores):
    predicted = (
        predict_radiomics(make_stump(feature, threshold, scores), case, phantom.zones).tumour.array >= 0.5
    )
    labels, count = ndimage.label(phantom.lesions.array)
    for lesion in (labels == label for label in range(1, count + 1)):
        near = predicted & ndimage.binary_dilation(lesion, np.ones((3, 5, 5)))
        centres = [phantom.zones.grid.to_positions(ndimage.center_of_mass(mask)) for mask in (near, lesion)]
        assert np.linalg.norm(np.subtract(*centres)) < 1.5
        assert predicted[lesion].mean() > 0.6


def test_only_the_model_features_are_computed_and_progress_increases(phantom, monkeypatch):
    requests, fractions = [], []
    monkeypatch.setattr(
        prepared_case, "feature_values", lambda *a: requests.append(a[2]) or feature_values(*a)
    )
    predict_radiomics(
        make_stump(f"t2w_{MEAN}"),
        phantom.case,
        phantom.zones,
        lambda step, fraction: fractions.append(fraction),
    )
    assert requests == [[MEAN]]
    assert 0 == fractions[0] < fractions[1] < fractions[2] < 1


def test_scale_voxel_order_and_surroundings_do_not_affect_features_or_scores(tiny_model, prediction, phantom):
    t2w = phantom.case.images["t2w"]
    near_gland = ndimage.binary_dilation(phantom.zones.array > 0, np.ones((3, 7, 7)))
    other = Volume(np.where(near_gland, t2w.array * 3.7 + 50, 4000), t2w.grid)
    other = other.crop(phantom.zones.get_bounding_box(6))
    other = Volume.from_sitk(sitk.DICOMOrient(other.to_sitk(), "IRA"))
    case, zones = Case({"t2w": other}), phantom.zones.embed(other.grid.to_canonical())
    tumour = predict_radiomics(tiny_model, case, zones).tumour.embed(t2w.grid)
    np.testing.assert_allclose(tumour.array, prediction.tumour.array, atol=0.01)

    features = [f"t2w_{image}_firstorder_Mean" for image in ALL_FILTERS_CARD.extraction.list_images()]
    tables = []
    for inputs in (phantom.case, phantom.zones), (case, zones):
        prepared = PreparedCase.from_case(ALL_FILTERS_CARD, *inputs, features)
        tables.append(prepared.compute_table(features, prepared.gland.get_lattice((7, 7, 7))))
    expected, actual = tables
    assert (np.abs(actual - expected).mean(axis=0) < 0.05 * expected.std(axis=0)).all()


def test_one_outlier_voxel_does_not_change_the_map(tiny_model, phantom, prediction):
    t2w = phantom.case.images["t2w"]
    with_outlier = t2w.array.copy()
    with_outlier[tuple(np.rint(t2w.grid.to_indices((-15, 12, -9))).astype(int))] = 4095
    tumour = predict_radiomics(
        tiny_model, with_images(phantom.case, t2w=Volume(with_outlier, t2w.grid)), phantom.zones
    ).tumour
    assert compute_dice(tumour.array >= 0.5, prediction.tumour.array >= 0.5) > 0.95


def test_raw_study_and_its_8_bit_crop_give_the_same_prediction(tiny_model, study, real_data):
    case = load_case(CaseFiles(study("0005"), zones=real_data / "studies/labels/ProstateX-0005_zones.nii.gz"))
    t2w = case.images["t2w"].to_canonical()
    zones = case.zones.resample_labels(t2w.grid)
    box = t2w.grid.get_window(t2w.grid.centre, (1000, 63.5, 63.5))
    crop = Volume(np.uint8(t2w.array / t2w.array.max() * 255), t2w.grid).crop(box)
    raw = predict_radiomics(tiny_model, case, zones).tumour.array[zones.array > 0]
    cropped = (
        predict_radiomics(tiny_model, Case({"t2w": crop}), zones.crop(box))
        .tumour.embed(t2w.grid)
        .array[zones.array > 0]
    )
    assert np.abs(raw - cropped).mean() < 0.005
    assert np.abs(raw - cropped).max() < 0.1  # Rounding to 8 bits moves some voxels across bin edges.
    assert compute_dice(raw >= 0.5, cropped >= 0.5) > 0.97


def test_flipping_changes_wavelet_features_but_not_unfiltered_ones(phantom):
    features = ["t2w_original_glcm_Contrast", "gland_posterior", "t2w_wavelet-LHL_firstorder_Mean"]
    prepared = PreparedCase.from_case(ALL_FILTERS_CARD, phantom.case, phantom.zones, features)
    lattice = prepared.gland.get_lattice((7, 7, 7))
    plain, flipped = (
        prepared.compute_table(features, lattice),
        prepared.compute_table(features, lattice, flip=(1,)),
    )
    np.testing.assert_allclose(flipped[:, :2], plain[:, :2], rtol=1e-5)
    assert np.abs(flipped[:, 2] - plain[:, 2]).mean() > 0.1 * plain[:, 2].std()


def test_context_and_position_features_describe_a_dark_lesion(phantom):
    def get_value(position, feature):
        image = compute_feature_map(make_stump("psa"), phantom.case, phantom.zones, feature)
        return image.array[tuple(np.rint(image.grid.to_indices(position)).astype(int))]

    lesion, mirrored, centre = (15, 10.5, 0), (-15, 10.5, 0), (0, -3, 0)
    assert (
        get_value(lesion, "t2w_context_Asymmetry2mm")
        < -2
        < 2
        < get_value(mirrored, "t2w_context_Asymmetry2mm")
    )
    assert (
        get_value(lesion, "t2w_context_Zonal2mm")
        < -2
        < -0.5
        < get_value(mirrored, "t2w_context_Zonal2mm")
        < 0.5
    )
    assert get_value(lesion, "t2w_context_Contrast1mm") < -1
    assert get_value(centre, "gland_transition") > 0.99 > 0.2 > get_value(lesion, "gland_transition")
    assert get_value(lesion, "gland_lateral") == pytest.approx(get_value(mirrored, "gland_lateral"), abs=0.1)
    assert get_value(centre, "gland_depth") > 12 > get_value(lesion, "gland_depth")


def test_any_feature_of_any_image_can_be_mapped(case, phantom):
    model, gland = make_stump("psa"), phantom.zones.array > 0
    in_mm2 = with_images(case, adc=Volume(case.images["adc"].array / 1e6, case.images["adc"].grid))
    mean = compute_feature_map(model, in_mm2, phantom.zones, f"adc_{MEAN}").array
    assert np.median(mean[gland]) == pytest.approx(1400, abs=150)
    assert mean[phantom.lesions.array].min() == pytest.approx(680, abs=50)
    contrast = compute_feature_map(model, case, phantom.zones, "dwi_wavelet-HLL_glcm_Contrast")
    assert contrast.grid is phantom.zones.grid
    assert (np.isnan(contrast.array) == ~gland).all()


@pytest.mark.parametrize("name", ["original_glcm_Contrast", "t2w_original_glcm_Nice", "t2w_x_glcm_Id", "t2w"])
def test_unknown_feature_is_rejected(phantom, name):
    with pytest.raises(InvalidValueError, check=lambda error: error.name in name):
        compute_feature_map(make_stump("psa"), phantom.case, phantom.zones, name)


def test_clinical_and_pet_values_are_features_and_a_missing_one_is_rejected(case, phantom):
    def is_positive(feature, threshold, **values):
        return predict_radiomics(
            make_stump(feature, threshold), replace(case, values=values), phantom.zones
        ).tumour.array.any()

    assert [is_positive("psa", 10, psa=psa) for psa in (9, 11)] == [False, True]
    assert [is_positive("pet_SUVmax", suv) for suv in (9, 14)] == [
        True,
        False,
    ]  # The bladder has an SUV of 25.
    assert [is_positive("pet_SUVmean", suv) for suv in (1.8, 3)] == [True, False]
    with pytest.raises(MissingInputError, check=lambda error: error.name == "psa"):
        is_positive("psa", 10, age=60)


@pytest.mark.parametrize(
    ("name", "degrade", "error_type", "problem"),
    [
        ("pet", lambda v: Volume(v.array * 5000, v.grid), SuvValueError, "too_high"),
        ("pet", lambda v: v.crop(np.s_[0:15, 0:40, 0:40]), UnusableImageError, "coverage"),
        ("adc", lambda v: v.crop(np.s_[0:10, 0:64, 0:64]), UnusableImageError, "coverage"),
        ("adc", lambda v: v.crop(np.s_[0:2, 20:30, 20:30]), UnusableImageError, "coverage"),
        ("adc", lambda v: Volume(v.array / 40, v.grid), UnusableImageError, "values"),
        ("t2w", lambda v: Volume(v.array * 0, v.grid), UnusableImageError, "blank"),
        ("t2w", lambda v: Volume(v.array * 0 + 7, v.grid), ImageError, "constant"),
        ("t2w", lambda v: v.resample(v.grid.with_spacing((0.5, 0.5, 4))), UnusableImageError, "orientation"),
    ],
)
def test_unusable_image_is_rejected_by_name(case, phantom, name, degrade, error_type, problem):
    degraded = with_images(case, **{name: degrade(case.images[name])})
    with pytest.raises(error_type) as raised:
        predict_radiomics(make_stump(f"{name}_{MEAN}"), degraded, phantom.zones)
    assert (raised.value.sources, raised.value.problem) == ((get_display_name(name),), problem)


def test_missing_image_is_rejected_by_name(case, phantom):
    with pytest.raises(MissingInputError, check=lambda error: error.name == "ktrans"):
        predict_radiomics(make_stump(f"ktrans_{MEAN}"), case, phantom.zones)


def test_score_is_nan_with_a_note_outside_an_image(case, phantom):
    truncated = with_images(case, adc=case.images["adc"].crop(np.s_[0:15, 0:64, 0:64]))
    predicted = predict_radiomics(make_stump(f"adc_{MEAN}"), truncated, phantom.zones)
    gland = phantom.zones.array > 0
    assert gland[15:].any()
    assert (np.isnan(predicted.tumour.array[15:]) == gland[15:]).all()
    assert predicted.tumour.array[:15][gland[:15]].min() == pytest.approx(1)
    (note,) = predicted.notes
    assert "ADC" in note


@pytest.mark.parametrize("defect", ["absent", "undefined"])
def test_negated_radiomics_is_never_positive_where_its_image_has_no_data(phantom_evidence, defect):
    case, gland = phantom_evidence.case, phantom_evidence.zones.array > 0
    adc = case.images["adc"]
    if defect == "absent":
        case = with_images(case, adc=adc.crop(np.s_[0:15, 0:64, 0:64]))
    else:
        case = replace(case, undefined={"adc": Volume(np.indices(adc.grid.shape)[0] >= 15, adc.grid)})
    source = RadiomicsSource(make_stump(f"adc_{MEAN}", scores=(0.0, 0.0)))
    evidence = replace(phantom_evidence, case=case).with_source(source)
    result = evidence.under(ZonalRule.for_both_zones(DecisionTable(["radiomics"], [1, 0])))
    probability = result.region.paint(result.probability).embed(evidence.zones.grid).array
    assert gland[15:].any()
    assert not probability[15:].any()
    assert probability[:15][gland[:15]].min() == 1


@pytest.mark.parametrize(("voxels", "problem"), [([], "empty"), ([(10, 128, 128)], "too_small")])
def test_zones_without_a_gland_are_rejected(phantom, voxels, problem):
    zones = np.zeros_like(phantom.zones.array)
    for voxel in voxels:
        zones[voxel] = 1
    with pytest.raises(MaskError, check=lambda error: error.problem == problem):
        predict_radiomics(make_stump(f"t2w_{MEAN}"), phantom.case, Volume(zones, phantom.zones.grid))


def test_fuzzed_card_is_rejected_or_gives_valid_scores(tmp_path):
    model, images = make_stump("t2w_original_firstorder_Energy", spacing=(3, 2, 2)), make_case(0)
    extraction = model.card.extraction.model_copy(update={"feature_names": ("firstorder_Energy",)})
    model = replace(model, card=model.card.model_copy(update={"extraction": extraction}))
    save_radiomics_model(model, tmp_path / "valid")

    @settings(max_examples=150)
    @given(with_edited_card(tmp_path / "valid"))
    def check_file(content):
        (tmp_path / "fuzzed").write_bytes(content)
        with suppress(InputError):
            predicted = predict_radiomics(
                load_radiomics_model(tmp_path / "fuzzed"), Case({"t2w": images["t2w"]}), images["zones"]
            )
            assert ((predicted.tumour.array >= 0) & (predicted.tumour.array <= 1)).all()
            predictions.append(predicted)

    predictions = []
    check_file()
    assert 0 < len(predictions) < 100
