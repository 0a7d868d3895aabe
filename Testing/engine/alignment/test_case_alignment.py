import json
from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.alignment.case_alignment import align_case
from hypercombiner.alignment.record import apply_alignment
from hypercombiner.alignment.transform import Transform
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InputError
from hypercombiner.inference.evidence import Evidence
from hypercombiner.io.cases import load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.images import read_stored, write_image
from hypercombiner.rules import LinearMixture, ZonalRule
from support.cli import run_successfully
from support.misalignment import change_reference_frame, displace_volume, sample_gland_positions, simulate_ct

SHIFT = np.array([-5, 4, 0])


def with_images(case, **images):
    return replace(case, images={**case.images, **images})


def make_single_input_rule(name):
    return ZonalRule.for_both_zones(LinearMixture([name], [1]))


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture(scope="module")
def shifted(phantom):
    """Return a case whose diffusion images are displaced 5 mm right and 4 mm posterior."""
    images = {
        name: displace_volume(phantom.case.images[name], lambda positions: positions - SHIFT)
        for name in ("dwi", "adc")
    }
    return with_images(phantom.case, **images)


@pytest.fixture(scope="module")
def pet_ct(phantom):
    ct, matrix = change_reference_frame(simulate_ct(phantom.case.images["t2w"], phantom.zones))
    return replace(with_images(phantom.case, pet=change_reference_frame(phantom.pet)[0]), ct=ct), matrix


def test_an_aligned_case_is_measured_and_gets_no_note(phantom_evidence):
    alignment = phantom_evidence.provenance.alignment
    assert alignment["offset_mm"] < 0.7
    assert not alignment["matters"]
    assert not any("offset" in note for note in phantom_evidence.provenance.notes)


def test_an_offset_is_given_with_its_direction_and_is_not_corrected_without_a_method(shifted, phantom):
    record, (note,) = align_case(shifted, phantom.zones)
    assert record["offset_lps_mm"] == pytest.approx(SHIFT, abs=0.5)
    assert record["matters"]
    assert " right, " in note
    assert "posterior" in note
    assert apply_alignment(shifted, record) is shifted


def test_one_acquisition_moves_as_one_and_only_once(shifted, phantom):
    record, _ = align_case(shifted, phantom.zones, "rigid")
    case = apply_alignment(shifted, record)
    assert not record["matters"]
    assert case.images["t2w"] is shifted.images["t2w"]
    for name in ("dwi", "adc"):
        assert case.images[name].grid.centre - shifted.images[name].grid.centre == pytest.approx(
            -SHIFT, abs=0.5
        )
    assert apply_alignment(replace(case, notes=()), record).images == case.images


def test_images_on_different_grids_are_registered_separately(phantom):
    dwi = Transform.from_translation(-SHIFT).move(phantom.case.images["dwi"], phantom.case.grid)
    record, _ = align_case(with_images(phantom.case, dwi=dwi), phantom.zones, "rigid")
    assert record["moved"]["dwi"]["by"] == ["t2w", "dwi"]
    assert record["offset_lps_mm"] == pytest.approx(SHIFT, abs=1)


def test_without_a_t2w_nothing_is_measured_or_moved(phantom):
    case = replace(phantom.case, images={"adc": phantom.case.images["adc"]})
    assert align_case(case, phantom.zones) == (None, [])
    assert "Nothing was registered" in align_case(case, phantom.zones, "rigid")[1][0]


def test_only_the_images_that_the_result_names_can_change_it(shifted, phantom, models):
    def compute_result(case, name, register):
        return Evidence.gather(replace(case, zones=phantom.zones), models, register=register).under(
            make_single_input_rule(name)
        )

    def scramble_image(name):
        image = shifted.images[name]
        return with_images(shifted, **{name: Volume(np.roll(image.array, 9, axis=2), image.grid)})

    assert np.array_equal(
        compute_result(shifted, "dwi", None).probability,
        compute_result(scramble_image("adc"), "dwi", None).probability,
    )
    registered = compute_result(shifted, "adc", "rigid")
    assert np.array_equal(
        registered.probability, compute_result(scramble_image("dwi"), "adc", "rigid").probability
    )
    assert set(registered.used_inputs) == {"adc", "t2w"}
    assert set(replace(registered, rule=make_single_input_rule("dwi")).used_inputs) == {"dwi", "adc", "t2w"}


def test_pet_is_found_through_its_ct_anywhere_in_the_body(pet_ct, phantom):
    (case, matrix), gland = pet_ct, sample_gland_positions(phantom.zones)
    record, notes = align_case(case, phantom.zones)
    result = Transform.from_json(record["moved"]["pet"]["transform"])
    assert np.linalg.norm(result(gland) - Transform(matrix)(gland), axis=1).max() < 1.5
    assert "only on simulated CT" in notes[0]


def test_pet_whose_ct_does_not_match_stops_only_the_rules_that_use_it(pet_ct, phantom, models):
    chest = simulate_ct(phantom.case.images["t2w"], phantom.zones, length_mm=240, pelvis=False)
    case = replace(with_images(phantom.case, pet=phantom.pet), ct=chest, zones=phantom.zones)
    evidence = Evidence.gather(case, models)
    assert np.isnan(evidence.case.get_masked_image("pet").array).all()
    assert evidence.under(make_single_input_rule("adc")).labels.any()
    assert evidence.provenance.alignment["lost"].keys() == {"pet"}
    with pytest.raises(InputError) as raised:
        evidence.under(make_single_input_rule("pet"))
    assert evidence.provenance.alignment["lost"]["pet"] in str(raised.value)


def test_pet_that_is_already_on_the_mri_does_not_follow_its_ct(phantom):
    t2w = phantom.case.images["t2w"]
    ct, _ = change_reference_frame(
        simulate_ct(t2w, phantom.zones, length_mm=240), degrees=0, translation_mm=(15, 0, 0)
    )
    case = replace(phantom.case, images={"t2w": t2w, "pet": phantom.pet.resample(t2w.grid)}, ct=ct)
    record, (note,) = align_case(case, phantom.zones)
    assert np.allclose(apply_alignment(case, record).images["pet"].grid.corners, t2w.grid.corners)
    assert "PET was not moved" in note


def test_a_cohorts_ct_is_ignored_if_pet_is_registered_or_there_is_no_mri(phantom, tmp_path):
    (directory := tmp_path / "one").mkdir()
    for name in ("t2w", "pet", "ct", "zones"):
        write_image(phantom.zones.crop(phantom.zones.get_bounding_box()), directory / f"{name}.nii")
    files = read_cohort(tmp_path)[0].files
    assert load_case(files).ct
    assert load_case(files, pet_registered=True).ct is None
    (directory / "t2w.nii").unlink()
    assert read_cohort(tmp_path)[0].files.ct is None


def test_a_ct_larger_than_any_body_is_not_searched(phantom):
    ct = Volume(
        phantom.pet.array, Grid(phantom.pet.grid.shape, np.diag([30, 30, 30, 1]) @ phantom.pet.grid.affine)
    )
    record, _ = align_case(
        replace(phantom.case, images={"t2w": phantom.case.images["t2w"], "pet": ct}, ct=ct), phantom.zones
    )
    assert "it spans 4800 x 4800 x 4200 mm" in record["lost"]["pet"]


def test_the_command_corrects_the_position_of_lesions(shifted, pet_ct, phantom, tmp_path):
    images = {**shifted.images, "pet": pet_ct[0].images["pet"], "ct": pet_ct[0].ct, "zones": phantom.zones}
    arguments = ["segment", "--out", str(tmp_path / "out")]
    for name, image in images.items():
        write_image(image, path := tmp_path / f"{name}.nii.gz")
        arguments += [f"--{name}", str(path)]
    run_successfully(*arguments, "--register")
    for name in ("adc", "pet"):
        positive = read_stored(tmp_path / f"out/evidence_{name}.nii.gz").to_canonical().array > 0.5
        assert compute_dice(positive, phantom.lesions.array) > 0.55
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["alignment"]["moved"].keys() == {"dwi", "adc", "pet"}
    assert all(lesion["adc"]["p10"] < 750 and lesion["suv"]["max"] > 6 for lesion in report["lesions"][:2])


def test_diffusion_with_a_large_offset_is_rejected_until_it_is_registered(phantom, models):
    far = {
        name: Transform.from_translation([14, 0, 0]).move(phantom.case.images[name], None)
        for name in ("dwi", "adc")
    }
    case = replace(with_images(phantom.case, **far), zones=phantom.zones)
    evidence = Evidence.gather(case, models)
    assert set(evidence.under(make_single_input_rule("t2w")).evidence) == {"t2w"}
    for name in far:
        with pytest.raises(InputError) as raised:
            evidence.under(make_single_input_rule(name))
        assert raised.value.option == "register"
        assert evidence.provenance.alignment["lost"][name] in str(raised.value)
    assert evidence.provenance.alignment["offset_mm"] == pytest.approx(14, abs=0.5)
    result = Evidence.gather(case, models, register="rigid").under(make_single_input_rule("adc"))
    assert compute_dice(result.labels > 0, result.region.extract_values(phantom.lesions)) > 0.5
