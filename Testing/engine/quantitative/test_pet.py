"""PET evidence on simulated scans. With ground-truth zones and PET-only rules, no weights are involved."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hypercombiner.data.case import Case
from hypercombiner.data.checks import UnusableImageError
from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.data.phantom import BLADDER, LESIONS
from hypercombiner.data.volume import Volume
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.network_models import Model
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.unet import UNetConfig
from hypercombiner.quantitative.bladder import BLADDER_FLAG
from hypercombiner.quantitative.errors import (
    FrameOfReferenceError,
    SuvValueError,
)
from hypercombiner.quantitative.pet import (
    ASSUMED_REGISTERED_NOTE,
    SUV_CURVE_NOTE,
    UNKNOWN_FRAME_NOTE,
    check_frames_of_reference,
    check_suv_values,
    compute_suv_evidence,
)
from hypercombiner.rules import DecisionTable, LinearMixture, ZonalRule, preset
from support.errors import expect_error
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes

PET_RULE = preset("any", ["pet"])
PERIPHERAL_LESION = LESIONS["left peripheral"]


@pytest.fixture(scope="module")
def compute_evidence(phantom, models):
    return lambda pet, zones=phantom.zones: Evidence.gather(Case({"pet": pet}, zones), models)


@pytest.fixture(scope="module")
def simulate_pet(phantom):
    """Return a function that simulates a blurred PET of ellipsoids, each given as (centre, radii, SUV)."""
    grid = phantom.pet.grid
    positions = grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1))

    def render_ellipsoids(*ellipsoids, background=0.6):
        suv = np.full(grid.shape, background, np.float32)
        for centre, radii, value in ellipsoids:
            suv[(((positions - centre) / radii) ** 2).sum(axis=-1) < 1] = value
        return Volume(ndimage.gaussian_filter(suv, 0.7), grid)

    return render_ellipsoids


def add_pet(phantom, pet):
    return replace(phantom.case, images={**phantom.case.images, "pet": pet}, zones=phantom.zones)


def crop_superior(pet, top_mm):
    return pet.crop((slice(0, int(pet.grid.to_indices((0, 0, top_mm))[0]) + 1), slice(0, 40), slice(0, 40)))


def get_flags(evidence, rule=PET_RULE):
    """Return the flags of each lesion, from inferior to superior."""
    lesions = sorted(evidence.under(rule).lesions, key=lambda lesion: lesion.centre_lps_mm[2])
    return [lesion.flags for lesion in lesions]


def test_the_suv_curve_has_the_documented_values():
    suv = np.float32([-1, 0, 1, 2, 3, 4, 6, 12, 2000])
    assert compute_suv_evidence(suv) == pytest.approx(
        [0, 0, 0.004, 0.06, 0.24, 0.5, 0.835, 0.99, 1], abs=0.003
    )


@given(st.lists(st.floats(-10, 2000, width=32), min_size=2))
def test_evidence_is_monotonic_in_suv(values):
    evidence = compute_suv_evidence(np.sort(np.float32(values)))
    assert (np.diff(evidence, prepend=0, append=1) >= 0).all()


def test_frames_of_reference_must_match_unless_registration_is_confirmed():
    for registered in (False, True):
        assert check_frames_of_reference("1.2", "1.2", registered) is None
    assert check_frames_of_reference("1.2", "1.3", True) == ASSUMED_REGISTERED_NOTE
    for frames in [("", "1.2"), ("1.2", ""), ("", "")]:
        assert check_frames_of_reference(*frames, False) == UNKNOWN_FRAME_NOTE
    with expect_error(FrameOfReferenceError, option="pet_registered"):
        check_frames_of_reference("1.2", "1.3", False)


def test_both_lesions_are_found_and_only_the_spill_from_the_bladder_is_flagged(phantom, compute_evidence):
    evidence = compute_evidence(phantom.pet)
    result = evidence.under(PET_RULE)
    unflagged = {f"{lesion.side} {lesion.zone}": lesion for lesion in result.lesions if not lesion.flags}
    assert unflagged.keys() == LESIONS.keys()
    for location, (centre, _) in LESIONS.items():
        assert unflagged[location].centre_lps_mm == pytest.approx(centre, abs=1.5)
    assert (
        get_flags(evidence)
        == get_flags(evidence, replace(PET_RULE, threshold=0.3))
        == [(), (), (BLADDER_FLAG,)]
    )
    assert result.provenance.notes == (SUV_CURVE_NOTE,)
    assert result.region.zones.grid.spacing == pytest.approx(phantom.zones.grid.spacing)


@pytest.mark.parametrize("index", [5, 20, 43])
def test_the_voxel_order_of_pet_does_not_change_the_result(phantom, compute_evidence, index):
    result, expected = (
        compute_evidence(reorder_axes(phantom.pet, *LAYOUTS[index])).under(PET_RULE),
        compute_evidence(phantom.pet).under(PET_RULE),
    )
    assert np.array_equal(result.probability, expected.probability)
    assert np.array_equal(result.flags[BLADDER_FLAG], expected.flags[BLADDER_FLAG])


def test_pet_on_an_oblique_grid_shows_the_same_uptake(phantom, compute_evidence):
    grid = move_volume(Volume(None, phantom.pet.grid.with_spacing((2, 3, 3))), (20, -15, 30)).grid
    evidence = compute_evidence(reorder_axes(phantom.pet.resample(grid), *LAYOUTS[29]))
    assert (
        compute_dice(evidence.under(PET_RULE).labels, compute_evidence(phantom.pet).under(PET_RULE).labels)
        > 0.9
    )
    assert get_flags(evidence) == [(), (), (BLADDER_FLAG,)]


def test_the_flag_moves_with_an_oblique_patient(phantom, compute_evidence):
    motion = (20, 4, -6), (-60, 40, 200)
    lesions = (
        compute_evidence(move_volume(phantom.pet, *motion), move_volume(phantom.zones, *motion))
        .under(PET_RULE)
        .lesions
    )
    expected = compute_evidence(phantom.pet).under(PET_RULE).lesions
    assert [lesion.flags for lesion in lesions] == [lesion.flags for lesion in expected]


@pytest.mark.parametrize("seed", range(5))
def test_a_separate_lesion_is_not_flagged_at_any_uptake(compute_evidence, simulate_pet, seed):
    urine, tumour = np.random.default_rng(seed).uniform(15, 200, 2)
    assert get_flags(
        compute_evidence(simulate_pet((*BLADDER, urine), ((12, 10, -8), (7, 7, 7), tumour)))
    ) == [(), (BLADDER_FLAG,)]


def test_a_tumour_that_reaches_the_bladder_is_flagged(compute_evidence, simulate_pet):
    assert get_flags(compute_evidence(simulate_pet((*BLADDER, 30), ((0, -6, 6), (15, 14, 20), 40)))) == [
        (BLADDER_FLAG,)
    ]


@pytest.mark.parametrize(
    "ellipsoid",
    [
        ((0, -10, 12), (10, 10, 9), 60),
        ((0, 0, 1), (26, 23, 22), 150),
        ((5, 25, 24), (16, 16, 18), 20),
        ((34, 0, 12), (16, 16, 16), 20),
    ],
    ids=["at the base", "filling the gland", "in the seminal vesicles", "at the side wall"],
)
def test_tumours_are_not_flagged_when_bladder_uptake_is_low(compute_evidence, simulate_pet, ellipsoid):
    assert get_flags(compute_evidence(simulate_pet((*BLADDER, 1.5), ellipsoid))) == [()]


@pytest.mark.parametrize(("top_mm", "expected"), [(31, [(), (), (BLADDER_FLAG,)]), (19, [(), ()])])
def test_pet_that_ends_just_above_the_gland_is_read_with_a_note(phantom, compute_evidence, top_mm, expected):
    evidence = compute_evidence(crop_superior(phantom.pet, top_mm + 1))
    assert get_flags(evidence) == expected
    assert any("may go unflagged" in note for note in evidence.provenance.notes)


def test_missing_pet_coverage_is_never_negative_evidence(phantom, compute_evidence):
    for pet in (crop_superior(phantom.pet, 2), move_volume(phantom.pet, shift=(0, 0, 900))):
        with expect_error(UnusableImageError, problem="coverage", sources=("PET",)):
            compute_evidence(pet).under(PET_RULE)
    evidence = compute_evidence(crop_superior(phantom.pet, 12))
    assert any("PET misses" in note for note in evidence.provenance.notes)
    not_pet = evidence.under(ZonalRule.for_both_zones(DecisionTable(["pet"], [1, 0])))
    painted = evidence.region.paint(not_pet.probability).embed(phantom.zones.grid).array
    assert painted[15:].max() == 0 < painted[:14].max()


def test_zeros_are_no_uptake_and_get_a_note(compute_evidence, simulate_pet):
    evidence = compute_evidence(simulate_pet((*PERIPHERAL_LESION, 15), background=0))
    assert get_flags(evidence) == [()]
    assert any("exactly 0" in note for note in evidence.provenance.notes)


@pytest.mark.parametrize(
    ("transform", "problem"),
    [
        (lambda suv: suv * 1800, "too_high"),  # Bq/mL
        (lambda suv: suv * 40, "too_high"),  # counts
        (lambda suv: np.rint(suv * 4).astype(np.uint16), "integer"),
        (lambda suv: (suv - suv.mean()) / suv.std(), "negative"),
        (lambda suv: np.where(suv > 0.5, 40, -100), "negative"),  # CT
        (lambda suv: suv / suv.max(), "normalised"),
        (np.zeros_like, "constant"),
    ],
)
def test_values_that_are_not_suv_are_rejected(phantom, compute_evidence, transform, problem):
    with expect_error(SuvValueError, problem=problem, sources=("PET",)):
        compute_evidence(Volume(transform(phantom.pet.array), phantom.pet.grid)).under(PET_RULE)


@pytest.mark.parametrize("name", MRI)
def test_mri_given_as_pet_is_rejected(phantom, compute_evidence, name):
    with pytest.raises(SuvValueError) as error:
        compute_evidence(phantom.case.images[name]).under(PET_RULE)
    assert error.value.problem in ("too_high", "integer")


@given(st.floats(0.1, 3), st.floats(4, 600), st.integers(0, 99))
def test_any_plausible_suv_passes_but_not_in_bq_per_ml(background, peak, seed):
    suv = np.random.default_rng(seed).normal(background, background / 2, (30, 30, 30))  # Some are negative.
    suv[15:, 5:20, 5:20] = peak
    check_suv_values(make_axial_volume(suv, (4, 4, 4)))
    with expect_error(SuvValueError, problem="too_high"):
        check_suv_values(make_axial_volume(suv * 1500, (4, 4, 4)))


def test_a_tight_crop_that_is_mostly_tumour_is_accepted(compute_evidence, simulate_pet):
    pet = simulate_pet(((0, 0, 1), (30, 28, 26), 60))
    assert len(compute_evidence(pet.crop(pet.grid.get_window((0, 0, 0), 52))).under(PET_RULE).lesions) == 1


def test_pet_cannot_change_a_rule_that_ignores_it(phantom, models):
    rules = preset("pirads", MRI), ZonalRule.for_both_zones(LinearMixture(MODALITIES, (0.5, 0.25, 0.25, 0)))
    without = Evidence.gather(replace(phantom.case, zones=phantom.zones), models)
    noise = np.random.default_rng(0).exponential(2, phantom.pet.grid.shape)
    for values, usable in [(noise, True), (noise * 5000, False)]:
        evidence = Evidence.gather(add_pet(phantom, Volume(values, phantom.pet.grid)), models)
        assert ("pet" in evidence.encodings) == usable
        for rule in rules:
            assert np.array_equal(evidence.under(rule).probability, without.under(rule).probability)
    with expect_error(SuvValueError, problem="too_high", sources=("PET",)):
        evidence.under(preset("pirads+pet", MODALITIES))


def test_without_a_pet_branch_pet_enters_only_through_fusion(phantom, models):
    evidence = Evidence.gather(add_pet(phantom, phantom.pet), models)
    with_pet, without_pet = (evidence.under(preset(name, MODALITIES)) for name in ("pirads+pet", "pirads"))
    for name in MODALITIES:
        assert np.array_equal(with_pet.evidence[name], without_pet.evidence[name])
    either = 1 - (1 - without_pet.probability) * (1 - without_pet.evidence["pet"])
    assert np.abs(with_pet.probability - either).max() < 1e-6


@pytest.mark.parametrize("conditioning", ["head", "full"])
def test_a_pet_branch_replaces_the_suv_curve_and_receives_absolute_suv(
    phantom, models, compute_evidence, conditioning
):
    torch.manual_seed(0)
    config = CombinerConfig(
        MODALITIES, conditioning, False, unet=UNetConfig((4, 4), (4, 4, 4), planar_levels=1)
    )
    card = models.lesions.card.model_copy(update={"network": config})
    assert type(card).model_validate_json(card.model_dump_json()) == card
    pet_models = replace(models, lesions=Model(card, Combiner(config).eval()))
    result, doubled = (
        Evidence.gather(Case({"pet": Volume(array, phantom.pet.grid)}, phantom.zones), pet_models).under(
            PET_RULE
        )
        for array in (phantom.pet.array, 2 * phantom.pet.array)
    )
    suv_curve = compute_evidence(phantom.pet).under(PET_RULE)
    assert SUV_CURVE_NOTE not in result.provenance.notes
    assert np.abs(result.probability - suv_curve.probability).max() > 0.5
    assert not np.allclose(result.probability, doubled.probability, rtol=1e-3, atol=0)
    assert np.array_equal(result.flags[BLADDER_FLAG], suv_curve.flags[BLADDER_FLAG])
