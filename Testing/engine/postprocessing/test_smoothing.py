from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.data.modalities import MRI
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.postprocessing.smoothing import SMOOTHING_NOTE, Smoother
from hypercombiner.rules import preset

DIFFUSION = preset("pirads", ("dwi", "adc"), 0.5)


@pytest.fixture(scope="module")
def region(phantom):
    return Region.from_zones(phantom.zones, 4)


@pytest.fixture(scope="module")
def noisy(phantom, region):
    """Return the ground-truth lesion mask, and a noisy probability map of it."""
    ground_truth = region.extract_values(phantom.lesions) > 0
    noise = np.random.default_rng(0).normal(0, 0.12, len(ground_truth))
    return ground_truth, (0.35 + 0.3 * ground_truth + noise).clip(0.01, 0.99).astype(np.float32)


def test_smoothing_denoises_a_map(phantom, region, noisy):
    ground_truth, probability = noisy
    smoothed = Smoother(phantom.case, region)(probability, preset("pirads", MRI, 0.5))
    assert smoothed.dtype == np.float32
    assert np.sum((smoothed >= 0.5) != ground_truth) < np.sum((probability >= 0.5) != ground_truth) / 10


def test_only_the_rules_images_guide_the_smoothing(phantom, region, noisy):
    def smooth_with_mirrored(name=None):
        images = {
            n: Volume(v.array[..., ::-1] if n == name else v.array, v.grid)
            for n, v in phantom.case.images.items()
        }
        smoother = Smoother(replace(phantom.case, images=images), region)
        smoother(noisy[1], preset("pirads", MRI, 0.5))  # Its cached kernels must not be reused.
        return smoother(noisy[1], DIFFUSION)

    baseline = smooth_with_mirrored()
    assert np.array_equal(smooth_with_mirrored("t2w"), baseline)
    assert not np.array_equal(smooth_with_mirrored("adc"), baseline)


def test_zero_probability_stays_zero(phantom, region):
    probability = (np.arange(len(region.voxels)) % 50 > 0).astype(np.float32)
    assert np.array_equal(Smoother(phantom.case, region)(probability, DIFFUSION), probability)


def test_a_smoothed_result_has_a_note_and_keeps_its_evidence(phantom_evidence):
    baseline, smoothed = phantom_evidence.under(DIFFUSION), phantom_evidence.with_smoothing().under(DIFFUSION)
    assert smoothed.provenance.notes == (*baseline.provenance.notes, SMOOTHING_NOTE)
    assert np.array_equal(smoothed.evidence["adc"], baseline.evidence["adc"])
    assert not np.array_equal(smoothed.labels, baseline.labels)
