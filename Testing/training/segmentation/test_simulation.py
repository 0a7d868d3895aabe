from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from hypercombiner.data.case import Case
from hypercombiner.data.region import grow_zones
from hypercombiner.data.volume import Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.models.cards import LesionCard
from hypercombiner.networks.combiner import CombinerConfig
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.augmentation import augment_intensity, make_patch_grid, sample_pose
from hypercombiner_training.segmentation.lesions.finding_patches import FindingPatches
from hypercombiner_training.segmentation.lesions.patch_source import PatchSource
from hypercombiner_training.segmentation.lesions.sampler import LesionPatchSampler
from hypercombiner_training.segmentation.lesions.slabs import make_slabs
from hypercombiner_training.segmentation.simulation import (
    LesionDistribution,
    LesionParameters,
    SyntheticPatch,
)

SPACING = (3, 1, 1)
NETWORK = CombinerConfig(sees_zones=True)
CARD = LesionCard(name="", licence="", training_data="", limits="", spacing=SPACING, network=NETWORK)
RATIOS = {"t2w": 0.6, "dwi": 2.0, "adc": 0.5}
DISTRIBUTION = LesionDistribution(np.log([850, 2, 10, 1.7]), 0.05 * np.eye(4))


def make_uniform_patch(boundary_row=32, end_row=42):
    """Return a patch whose transition zone is from row 8 to `boundary_row`, and peripheral zone behind it."""
    masks = np.zeros((2, 12, 48, 48), np.float32)
    masks[0, 3:9, boundary_row:end_row, 8:40] = masks[1, 3:9, 8:boundary_row, 8:40] = 1
    images = {name: np.ones(masks.shape[1:], np.float32) for name in [*RATIOS, "pet"]}
    return SyntheticPatch(images, masks, SPACING)


@pytest.fixture(scope="module")
def source(phantom):
    return PatchSource(Subject("one", replace(phantom.case, zones=phantom.zones), phantom.lesions), CARD)


@pytest.fixture(scope="module")
def t2w_source(source):
    case = replace(source.subject.case, images={"t2w": source.subject.case.images["t2w"]})
    return replace(source, subject=replace(source.subject, case=case))


@pytest.fixture(scope="module")
def studies(study):
    return [Subject(number, load_case(CaseFiles(study(number))), None) for number in ("0003", "0007", "0008")]


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_a_lesion_changes_the_contrast_only_near_its_mask(seed):
    patch = make_uniform_patch(boundary_row=24, end_row=40)
    patch.add_lesion(LesionParameters(RATIOS, diameter_mm=14, elongation=1.5), np.random.default_rng(seed))
    distant = ndimage.distance_transform_edt(~patch.lesions, SPACING) > 10
    for name, ratio in RATIOS.items():
        contrast = (patch.images[name] - 1) / (ratio - 1)
        assert 0.55 < contrast[patch.lesions].mean() <= 1
        assert np.abs(contrast[distant]).max() < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_mimics_are_unlabelled_and_each_insertion_is_at_its_location(seed):
    rng = np.random.default_rng(seed)
    nodule, gas, anterior, peripheral = (make_uniform_patch() for _ in range(4))
    peripheral.add_lesion(LesionParameters(RATIOS, 10, 1, "peripheral"), rng)
    assert peripheral.masks[0][peripheral.lesions].mean() > 0.5
    nodule.add_nodule(rng)
    gas.add_pile_up(rng)
    anterior.add_lesion(LesionParameters(RATIOS, 10, 1, "anterior"), rng)
    assert not nodule.lesions.any()
    assert not gas.lesions.any()
    assert 0.7 < nodule.images["adc"].min() < 0.95
    assert 10 < ndimage.center_of_mass(1 - nodule.images["adc"])[1] < 30
    assert ndimage.center_of_mass(gas.images["dwi"] - 1)[1] == pytest.approx(41.5, abs=1)
    assert (gas.images["adc"] == 1).all()
    assert ndimage.center_of_mass(anterior.lesions)[1] < 14
    assert (anterior.images["pet"] == 1).all()


@pytest.mark.parametrize("seed", range(3))
def test_fast_interpolation_approximates_resampling(source, seed):
    pose, zones = sample_pose(np.random.default_rng(seed)), source.subject.zones
    grid = make_patch_grid(source.subject.case.grid, np.array([8.0, 5, 0]), pose, (6, 32, 32), SPACING)
    (actual, _, valid), expected = source.interpolate_patch(grid), source.resample_patch(grid)
    for name, image in expected.images.items():
        assert np.abs(actual.images[name] - image).mean() < 0.03
    assert np.mean(actual.lesions == expected.lesions) > 0.99
    region = Volume(grow_zones(zones, CARD.margin_mm) > 0, zones.grid)
    assert np.mean(valid == region.resample_labels(grid).array) > 0.97


@pytest.mark.parametrize(
    ("distribution", "complete_count", "minimum", "maximum"),
    [(DISTRIBUTION, 1, 20, 20), (None, 1, 0, 6), (DISTRIBUTION, 20, 34, 40)],
)
def test_complete_cases_are_oversampled_only_if_scarce_and_lesions_are_simulated(
    source, t2w_source, distribution, complete_count, minimum, maximum
):
    sources = [source] * complete_count + [t2w_source] * (21 - complete_count)
    batch = LesionPatchSampler(sources, (2, 12, 12), distribution)(40, np.random.default_rng(1))
    assert minimum <= sum(len(sample.inputs) == 3 for sample in batch) <= maximum


def test_a_batch_is_determined_by_its_seed(source, t2w_source):
    sampler = LesionPatchSampler([source, t2w_source], (4, 24, 24), DISTRIBUTION)
    np.testing.assert_equal(*(list(map(vars, sampler(4, np.random.default_rng(1)))) for _ in range(2)))


def test_intensity_augmentation_keeps_a_blank_patch_finite():
    blank = np.zeros((2, 8, 8), np.float32)
    assert all(np.isfinite(augment_intensity(blank, np.random.default_rng(seed))).all() for seed in range(10))


def test_augmentation_keeps_the_labels_aligned_with_the_lesions(source):
    for sample in LesionPatchSampler([source], (12, 48, 48))(8, np.random.default_rng(0)):
        dwi = sample.inputs["dwi"][0]
        assert dwi[sample.lesions].mean() > dwi[sample.valid["dwi"] & ~sample.lesions].mean() + 1


def test_the_fit_to_real_findings_is_plausible_and_ignores_held_out_patients(real_data, studies):
    def is_training(patient):
        return int(patient[-4:]) % 5 != 0

    findings = FindingPatches.from_file(real_data / "finding-patches.npz")
    distribution = findings.fit_distribution(studies, is_training)
    adc, dwi, diameter_mm, _ = np.exp(distribution.mean)
    assert adc == pytest.approx(850, abs=150)
    assert dwi == pytest.approx(2, abs=0.5)
    assert diameter_mm == pytest.approx(11, abs=4)

    held_out = np.array([not is_training(patient) for patient in findings.patients])[:, None, None]
    corrupted = replace(findings, adc=np.where(held_out, findings.dwi, findings.adc))
    assert np.array_equal(corrupted.fit_distribution(studies, is_training).mean, distribution.mean)


def test_a_slab_is_aligned_with_the_study_that_its_patch_came_from(real_data, studies):
    findings = FindingPatches.from_file(real_data / "finding-patches.npz")
    for study in studies:
        t2w = study.case.images["t2w"]
        mask = Volume(np.ones(t2w.grid.shape, np.uint8), t2w.grid)
        t2w_subject = Subject(f"ProstateX-{study.patient}", Case({"t2w": t2w}, mask), mask)
        adc = make_slabs(findings, [t2w_subject], studies)[0].case.images["adc"]
        expected = study.case.images["adc"].resample(adc.grid).array[2]
        assert np.corrcoef(adc.array[2].ravel(), expected.ravel())[0, 1] > 0.95
        assert np.median(adc.array[2][expected > 600] / expected[expected > 600]) == pytest.approx(
            1, abs=0.15
        )
    assert make_slabs(findings, [replace(study, patient=t2w_subject.patient)], studies) == []
