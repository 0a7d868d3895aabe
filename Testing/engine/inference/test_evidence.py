"""The guarantees of `Evidence`, on the phantom."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from hypercombiner.data.case import Case
from hypercombiner.data.checks import SequenceTypeError, UnusableImageError, ZoneMaskError
from hypercombiner.data.modalities import MRI
from hypercombiner.data.phantom import LESIONS
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.network_models import load_models
from hypercombiner.rules import DecisionTable, LinearMixture, Stacking, ZonalRule, preset
from support.fake_source import FakeEvidenceSource
from support.geometry import LAYOUTS, move_volume, reorder_axes
from support.tiny_models import TINY_MODELS

PIRADS = preset("pirads", MRI)


def replace_images(case, **images):
    return replace(case, images={**case.images, **images})


def create_rules_ignoring(name):
    is_used = [float(other != name) for other in MRI]
    mixture = LinearMixture(MRI, np.divide(is_used, 2))
    stacking = Stacking(MRI, [*np.multiply(is_used, 18), -9])
    return [ZonalRule.for_both_zones(rule) for rule in (mixture, stacking, stacking.acts_as(0.5))]


def get_image_error(case, models):
    """Return the problem and the sources of the UnusableImageError that segmenting `case` must raise."""
    with pytest.raises(UnusableImageError) as raised:
        Evidence.gather(case, models).under(PIRADS)
    return raised.value.problem, raised.value.sources


def test_the_gland_and_both_lesions_are_found(phantom, phantom_evidence):
    result = phantom_evidence.under(PIRADS)
    assert compute_dice(result.region.zones.embed(phantom.zones.grid).array, phantom.zones.array) > 0.85
    centres = {f"{lesion.side} {lesion.zone}": lesion.centre_lps_mm for lesion in result.lesions}
    assert len(result.lesions) == len(LESIONS)
    for name, (centre, _) in LESIONS.items():
        assert centres[name] == pytest.approx(centre, abs=2.5)


@pytest.mark.parametrize("ignored", MRI)
def test_noise_in_an_ignored_modality_changes_no_voxel(zoned_case, conditioned_models, ignored):
    clean, grid = Evidence.gather(zoned_case, conditioned_models), zoned_case.images[ignored].grid
    rng = np.random.default_rng(0)
    for noise in (rng.uniform(0, 2500, grid.shape), rng.normal(0, 30, grid.shape)):
        noisy_case = replace_images(zoned_case, **{ignored: Volume(noise, grid)})
        noisy = Evidence.gather(noisy_case, conditioned_models)
        for rule in create_rules_ignoring(ignored):
            assert np.array_equal(noisy.under(rule).probability, clean.under(rule).probability)


def test_the_probability_is_the_rule_applied_to_the_reported_evidence(conditioned_evidence):
    result = conditioned_evidence.under(PIRADS)
    t2w, dwi, adc = (result.evidence[name].astype(float) for name in MRI)
    expected_by_zone = 1 - (1 - dwi) * (1 - adc), 1 - (1 - t2w) * (1 - dwi * adc)
    for span, expected in zip(result.region.spans.values(), expected_by_zone, strict=True):
        np.testing.assert_allclose(result.probability[span], expected[span], rtol=0, atol=1e-6)


def test_each_zone_is_conditioned_on_its_own_rule(conditioned_evidence):
    evidence = conditioned_evidence
    zonal = evidence.under(PIRADS)
    uniform = [evidence.under(ZonalRule.for_both_zones(rule)) for rule in PIRADS.by_zone.values()]
    for span, result in zip(evidence.region.spans.values(), uniform, strict=True):
        np.testing.assert_allclose(zonal.probability[span], result.probability[span], rtol=0, atol=1e-5)
    is_conditioned = evidence.models.lesions.card.network.conditioning != "none"
    assert np.allclose(*(result.evidence["dwi"] for result in uniform), rtol=1e-3, atol=0) != is_conditioned


@pytest.mark.parametrize("index", [5, 20, 43])
def test_the_axis_order_of_the_images_changes_nothing(phantom, phantom_evidence, models, index):
    images = {
        name: reorder_axes(phantom.case.images[name], *LAYOUTS[index + n]) for n, name in enumerate(MRI)
    }
    result, expected = Evidence.gather(Case(images), models).under(PIRADS), phantom_evidence.under(PIRADS)
    assert np.array_equal(result.labels, expected.labels)
    assert result.region.zones.grid.affine == pytest.approx(expected.region.zones.grid.affine)


def test_lesions_move_with_an_oblique_patient(phantom, phantom_evidence, models):
    motion = (25, 4, -6), (-60, 40, 200)
    images = {name: move_volume(image, *motion) for name, image in phantom.case.images.items()}
    result, expected = Evidence.gather(Case(images), models).under(PIRADS), phantom_evidence.under(PIRADS)
    moved_labels = move_volume(expected.region.paint(expected.labels), *motion)
    labels = result.region.paint(result.labels).resample_labels(moved_labels.grid)
    assert compute_dice(labels.array, moved_labels.array) > 0.99
    assert [lesion.side for lesion in result.lesions] == [lesion.side for lesion in expected.lesions]


def test_a_mirrored_patient_has_the_lesions_on_the_other_side(phantom, models):
    images = {name: Volume(image.array[..., ::-1], image.grid) for name, image in phantom.case.images.items()}
    lesions = Evidence.gather(Case(images), models).under(PIRADS).lesions
    assert {f"{lesion.side} {lesion.zone}" for lesion in lesions} == {"right peripheral", "left transition"}


@pytest.mark.parametrize(("name", "factor"), [("adc", 1e-3), ("adc", 1e-6), ("dwi", 37), ("t2w", 0.01)])
def test_units_and_gain_change_nothing(phantom, phantom_evidence, models, name, factor):
    image = phantom.case.images[name]
    case = replace_images(phantom.case, **{name: Volume(image.array * np.float32(factor), image.grid)})
    result, expected = Evidence.gather(case, models).under(PIRADS), phantom_evidence.under(PIRADS)
    np.testing.assert_allclose(result.probability, expected.probability, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "names", [names for size in (1, 2) for names in itertools.combinations(MRI, size)], ids="+".join
)
def test_any_subset_of_modalities_finds_the_peripheral_lesion(phantom, models, names):
    coarse_grid = phantom.zones.grid.with_spacing((2, 1.3, 1.3))
    zones = None if "t2w" in names else reorder_axes(phantom.zones.resample_labels(coarse_grid), *LAYOUTS[29])
    case = Case({name: phantom.case.images[name] for name in names}, zones)
    result = Evidence.gather(case, models).under(preset("pirads", names))
    assert set(result.evidence) == set(names)
    centre, _ = LESIONS["left peripheral"]
    assert any(lesion.centre_lps_mm == pytest.approx(centre, abs=3) for lesion in result.lesions)


def test_custom_sources_replace_the_networks(phantom, zoned_case, models):
    evidence = Evidence.gather(zoned_case, models, sources=[FakeEvidenceSource("adc", phantom.lesions)])
    result = evidence.under(preset("any", ["adc"]))
    assert list(result.evidence) == ["adc"]
    assert np.array_equal(result.labels > 0, result.region.extract_values(phantom.lesions))


def test_an_added_source_cannot_replace_the_users_map(phantom, zoned_case, models):
    evidence = Evidence.gather(replace(zoned_case, evidence={"mine": phantom.lesions}), models)
    extended = evidence.with_source(FakeEvidenceSource("other", phantom.lesions))
    assert list(extended.encodings) == [*MRI, "mine", "other"]
    with pytest.raises(InvalidValueError) as raised:
        evidence.with_source(FakeEvidenceSource("mine", phantom.lesions))
    assert (raised.value.name, raised.value.option) == ("mine", "evidence")


def test_a_rule_that_needs_an_absent_modality_is_rejected(zoned_case, models):
    evidence = Evidence.gather(replace(zoned_case, images={"t2w": zoned_case.images["t2w"]}), models)
    with pytest.raises(MissingInputError) as raised:
        evidence.under(ZonalRule.for_both_zones(DecisionTable.from_number(63)))
    assert raised.value.name == "dwi"


@pytest.mark.parametrize(("name", "missing"), [("T2", "images"), ("adc", "zones")])
def test_a_case_needs_a_known_image_and_either_t2w_or_zones(phantom, models, name, missing):
    with pytest.raises(MissingInputError) as raised:
        Evidence.gather(Case({name: phantom.case.images["adc"]}), models)
    assert raised.value.name == missing


def test_swapped_dwi_and_adc_are_both_unusable(zoned_case, models):
    case = replace_images(zoned_case, dwi=zoned_case.images["adc"], adc=zoned_case.images["dwi"])
    evidence = Evidence.gather(case, models)
    assert (evidence.unusable["dwi"].modality, evidence.unusable["adc"].problem) == ("dwi", "values")
    with pytest.raises(SequenceTypeError):
        evidence.under(PIRADS)


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_part_of_the_gland_with_no_data_is_never_reported_as_normal(zoned_case, models, is_padded):
    def crop_dwi(first_slice):
        dwi = zoned_case.images["dwi"].crop(np.s_[first_slice:21, 0:64, 0:64])
        return replace_images(zoned_case, dwi=dwi.embed(zoned_case.images["dwi"].grid) if is_padded else dwi)

    assert get_image_error(crop_dwi(10), models) == ("coverage", ("DWI",))
    evidence = Evidence.gather(crop_dwi(6), models)
    assert any("DWI misses" in note for note in evidence.provenance.notes)
    assert len(evidence.under(PIRADS).lesions) == len(LESIONS)
    not_dwi = evidence.under(ZonalRule.for_both_zones(DecisionTable(["dwi"], [1, 0])))
    assert evidence.region.paint(not_dwi.probability).embed(zoned_case.grid).array[:6].max() == 0


def test_a_blank_wedge_through_the_gland_is_rejected(zoned_case, models):
    adc = zoned_case.images["adc"]
    slices, _, columns = np.indices(adc.grid.shape)
    case = replace_images(zoned_case, adc=Volume(adc.array * (columns < 24 + slices), adc.grid))
    assert get_image_error(case, models) == ("coverage", ("ADC",))


def test_the_first_image_must_cover_the_gland_whatever_the_rule(zoned_case, models):
    case = replace_images(zoned_case, t2w=zoned_case.images["t2w"].crop(np.s_[0:8, 0:256, 0:256]))
    with pytest.raises(UnusableImageError) as raised:
        Evidence.gather(case, models)
    assert (raised.value.problem, raised.value.sources) == ("coverage", ("T2W",))


@pytest.mark.parametrize(("labels", "problem"), [((0, 1, 1), "labels"), ((0, 2, 1), "swapped")])
def test_zones_that_would_apply_the_wrong_rule_are_rejected(zoned_case, models, labels, problem):
    zones = Volume(np.uint8(labels)[zoned_case.zones.array], zoned_case.zones.grid)
    with pytest.raises(ZoneMaskError) as raised:
        Evidence.gather(replace(zoned_case, zones=zones), models)
    assert raised.value.problem == problem


def test_a_scan_that_ends_inside_the_gland_gets_a_note(zoned_case, models, phantom_evidence):
    case = replace_images(zoned_case, t2w=zoned_case.images["t2w"].crop(np.s_[0:15, 0:256, 0:256]))
    assert any("edge of the scan" in note for note in Evidence.gather(case, models).provenance.notes)
    assert not any("edge of the scan" in note for note in phantom_evidence.provenance.notes)


def test_a_sagittal_t2w_is_rejected(phantom, models):
    case = Case({"t2w": move_volume(phantom.case.images["t2w"], (0, 90, 0))})
    assert get_image_error(case, models) == ("orientation", ("T2W",))


@pytest.mark.parametrize("kind", ["noise", "ramp", "corner"])
def test_an_image_without_a_gland_is_rejected(phantom, models, kind):
    t2w = phantom.case.images["t2w"]
    image = {
        "noise": Volume(np.random.default_rng(0).random(t2w.grid.shape), t2w.grid),
        "ramp": Volume(np.indices(t2w.grid.shape).sum(axis=0), t2w.grid),
        "corner": t2w.crop(np.s_[0:21, 0:256, 0:70]),
    }[kind]
    assert get_image_error(Case({"t2w": image}), models) == ("no_gland", ("T2W",))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_agrees_with_the_cpu(phantom, phantom_evidence):
    cuda_evidence = Evidence.gather(phantom.case, load_models(TINY_MODELS, "cuda"))
    results = cuda_evidence.under(PIRADS), phantom_evidence.under(PIRADS)
    assert compute_dice(*(r.region.paint(r.labels).embed(phantom.case.grid).array for r in results)) > 0.99
