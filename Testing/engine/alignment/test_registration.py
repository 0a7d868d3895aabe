import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from hypercombiner.alignment import registration
from hypercombiner.alignment.image_pair import ImagePair
from hypercombiner.alignment.registration import EXCESSIVE_DISTORTION, NO_MATCH, REDUCED_AGREEMENT, register
from hypercombiner.alignment.similarity import TrilinearSampler, compute_mutual_information
from hypercombiner.alignment.transform import Transform
from hypercombiner.alignment.transform_models import AffineModel, BSplineModel, RigidModel
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_stored
from support import misalignment
from support.geometry import LAYOUTS, reorder_axes
from support.misalignment import displace_volume, sample_gland_positions


@pytest.fixture(scope="module")
def images(phantom):
    return phantom.case.images["t2w"], phantom.case.images["adc"], phantom.zones


def compute_errors_mm(result, to_source, zones):
    gland = sample_gland_positions(zones)
    return np.linalg.norm(to_source(result.transform(gland)) - gland, axis=1)


def displace_adc(images, make_displacement, seed):
    to_source = make_displacement(np.random.default_rng(seed), sample_gland_positions(images[2]).mean(axis=0))
    return displace_volume(images[1], to_source), to_source


@pytest.mark.parametrize("seed", range(3))
def test_10_mm_and_5_degrees_are_recovered_within_1_mm(images, seed):
    (t2w, _, zones), (adc, to_source) = (
        images,
        displace_adc(images, misalignment.make_rigid_displacement, seed),
    )
    result = register(t2w, adc, zones)
    assert compute_errors_mm(result, to_source, zones).max() < 1
    assert np.linalg.norm(result.offsets, axis=1).mean() == pytest.approx(10, abs=0.6)


def test_a_real_study_is_recovered_within_1_mm_of_its_own_registration(study, real_data):
    case = load_case(CaseFiles(study("0005")))
    zones = read_stored(next((real_data / "studies/labels").glob("*0005_zones*")))
    t2w, adc, gland = case.images["t2w"], case.images["adc"], sample_gland_positions(zones)
    reference = register(t2w, adc, zones).transform(gland)
    for seed in range(2):
        shifted, to_source = displace_adc((t2w, adc, zones), misalignment.make_rigid_displacement, seed)
        assert (
            np.linalg.norm(
                to_source(register(t2w, shifted, zones).transform(gland)) - reference, axis=1
            ).mean()
            < 1
        )


@pytest.mark.parametrize(
    ("method", "make_displacement"),
    [("affine", misalignment.make_affine_displacement), ("deformable", misalignment.make_local_displacement)],
)
def test_distortion_that_rigid_registration_leaves_is_corrected(images, method, make_displacement):
    (t2w, original, zones), (adc, to_source) = images, displace_adc(images, make_displacement, 1)
    rigid, result = register(t2w, adc, zones), register(t2w, adc, zones, method)
    assert result.method == method
    assert compute_errors_mm(result, to_source, zones).mean() < min(
        0.7 * compute_errors_mm(rigid, to_source, zones).mean(), 1
    )

    transform = Transform.from_json(json.loads(json.dumps(result.transform.to_json())))
    gland = zones.resample_labels(original.grid).array > 0
    before, after = (
        np.abs(image.resample(original.grid).array - original.array)[gland].mean()
        for image in (rigid.transform.move(adc, t2w.grid), transform.move(adc, t2w.grid))
    )
    assert after < before


def test_a_rigid_move_keeps_every_voxel_and_agrees_with_simpleitk(images):
    t2w, adc, _ = images
    sitk_transform = sitk.Euler3DTransform((0, 0, 0), 0.05, -0.03, 0.08, (3, -4, 2))
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = (
        np.reshape(sitk_transform.GetMatrix(), (3, 3)),
        sitk_transform.GetTranslation(),
    )
    registered = Transform(matrix).move(adc, t2w.grid)
    assert registered.array is adc.array
    expected = sitk.Resample(
        adc.to_sitk(), t2w.to_sitk(), sitk_transform, sitk.sitkLinear, 0, sitk.sitkFloat32
    )
    assert np.allclose(registered.resample(t2w.grid).array, sitk.GetArrayViewFromImage(expected), atol=0.1)


def test_the_result_is_independent_of_axis_order(images):
    (t2w, _, zones), (adc, _) = images, displace_adc(images, misalignment.make_rigid_displacement, 0)
    stored = [reorder_axes(image, *LAYOUTS[index + 1]) for index, image in enumerate((t2w, adc, zones))]
    assert np.allclose(
        register(*stored).transform.matrix, register(t2w, adc, zones).transform.matrix, atol=0.01
    )


@pytest.mark.filterwarnings("error")
def test_the_scale_of_an_image_does_not_matter_and_extreme_values_are_clipped(images):
    (t2w, _, zones), (adc, to_source) = images, displace_adc(images, misalignment.make_rigid_displacement, 0)
    assert (
        compute_errors_mm(register(t2w, Volume(adc.array * -1e-30, adc.grid), zones), to_source, zones).mean()
        < 1
    )
    moderate, extreme = (
        compute_errors_mm(
            register(t2w, Volume(np.where(adc.array > 900, size, -size), adc.grid), zones), to_source, zones
        )
        for size in (1.0, 1e200)
    )
    assert extreme == pytest.approx(moderate, abs=0.05)


def test_resampling_keeps_a_small_lesions_depth_and_a_masks_extent(images):
    array = np.full((9, 20, 20), 1400.0)
    array[:, 9:11, 9:11], array[:, :5] = 700, 0
    adc = Volume(array, Grid(array.shape, images[1].grid.affine))
    sheared = np.eye(4)
    sheared[0, 1] = 1e-4
    moved = Transform(sheared).move(adc, adc.grid)
    lesion = adc.grid.crop(np.s_[4:5, 9:11, 9:11]).with_spacing((3, 0.8, 0.8))
    assert moved.resample(lesion).array.mean() <= adc.resample(lesion).array.mean()
    assert (moved.array == 0).mean() == 0.25
    assert moved.array[:, :15][moved.array[:, :15] > 0].min() > 1000


def test_unrelated_images_are_not_registered(images):
    t2w, adc, zones = images
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=adc.grid.shape), 1)
    others = [Volume(array, adc.grid) for array in (noise, np.ones_like(noise), np.full_like(noise, np.nan))]
    thin, far = adc.crop(np.s_[0:2, 0:64, 0:64]), Transform.from_translation((0, 0, 500)).move(adc, t2w.grid)
    for other in (*others, thin, far):
        result = register(t2w, other, zones, "deformable")
        assert (result.method, result.offsets, result.rejected) == (None, None, {"rigid": NO_MATCH})
        assert np.array_equal(result.transform.matrix, np.eye(4))


@pytest.mark.parametrize("offset_mm", [1.5, 3])
def test_a_fit_that_reduces_edge_agreement_is_rejected(images, monkeypatch, offset_mm):
    monkeypatch.setattr(ImagePair, "fit", lambda *_: Transform.from_translation((offset_mm, 0, 0)))
    result = register(*images)
    assert (result.method, result.rejected) == (None, {"rigid": REDUCED_AGREEMENT})
    assert result.rigid.matrix[0, 3] == (offset_mm if result.offsets is not None else 0)
    assert np.array_equal(result.transform.matrix, np.eye(4))


def test_a_fit_that_distorts_falls_back_to_the_previous_method(images, monkeypatch):
    monkeypatch.setattr(registration, "STRETCH_LIMITS", (0.99, 1.01))
    result = register(
        images[0], displace_adc(images, misalignment.make_affine_displacement, 1)[0], images[2], "affine"
    )
    assert (result.method, result.rejected, result.transform.is_rigid) == (
        "rigid",
        {"affine": EXCESSIVE_DISTORTION},
        True,
    )


def test_a_fold_has_negative_stretches():
    assert (Transform(np.diag([-1.0, 1, 1, 1])).compute_stretches(np.zeros((1, 3))) < 0).all()


@pytest.mark.parametrize("model_type", [RigidModel, AffineModel, BSplineModel])
def test_each_model_maps_positions_like_its_transform_and_has_correct_gradients(model_type):
    rng = np.random.default_rng(0)
    positions, gradients = rng.uniform(-30, 30, (2, 200, 3))
    model = model_type(
        Transform(misalignment.change_reference_frame(Volume(np.zeros(1), Grid((1,), np.eye(4))), 20, 5)[1]),
        positions,
    )
    parameters, step = rng.normal(size=(2, model.parameter_count))
    assert np.allclose(model.map_positions(parameters), model.to_transform(parameters)(positions), atol=0.002)
    difference = (
        (model.map_positions(parameters + step / 100) - model.map_positions(parameters - step / 100))
        * gradients
    ).sum() * 50
    assert model.backpropagate_gradients(parameters, gradients) @ step == pytest.approx(difference, rel=0.01)
    difference = (
        model.compute_penalty(parameters + step / 100)[0] - model.compute_penalty(parameters - step / 100)[0]
    ) * 50
    assert model.compute_penalty(parameters)[1] @ step == pytest.approx(difference)


def test_sampled_values_and_derivatives_match_references():
    rng = np.random.default_rng(0)
    image, _ = misalignment.change_reference_frame(
        Volume(rng.integers(0, 2, (6, 7, 8)) * 1.0, Grid((6, 7, 8), np.eye(4))), 30, 0
    )
    indices = rng.integers(0, 5, (4000, 3)) + rng.uniform(0.1, 0.9, (4000, 3))
    positions, step = image.grid.to_positions(indices), rng.normal(size=3) / 100
    values, gradients = (sampler := TrilinearSampler(image, positions))(positions)
    assert np.allclose(values, ndimage.map_coordinates(image.array, indices.T, order=1), atol=1e-5)
    assert np.allclose(
        sampler(positions + step)[0] - sampler(positions - step)[0], 2 * gradients @ step, atol=1e-4
    )

    fixed, perturbation = (
        (values + rng.normal(0, 0.1, 4000)).clip(0, 1),
        1e-4 * values * (1 - values) * (values - 0.5),
    )
    information, derivatives = compute_mutual_information(fixed, values.astype(float))
    assert compute_mutual_information(fixed, values + perturbation)[0] - information == pytest.approx(
        derivatives @ perturbation, rel=0.05
    )
