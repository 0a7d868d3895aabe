import numpy as np
import pytest
from scipy import ndimage
from scipy.special import expit

from hypercombiner.data.region import Region
from hypercombiner.models.defaults import ScoreCoefficients
from hypercombiner.significance import evidence_score
from hypercombiner.significance.evidence_score import EvidenceScorer, compute_score_features, find_neighbours

COEFFICIENTS = ScoreCoefficients(weights={"adc": 1.5, "dwi": 0}, bias=1, case_slope=0.5, case_bias=-1)


@pytest.fixture(scope="module")
def region(phantom):
    return Region.from_zones(phantom.zones, 4)


@pytest.fixture(scope="module")
def positions(region):
    return region.zones.grid.to_positions(region.get_indices())


@pytest.fixture(scope="module")
def centre(region):
    return tuple(region.gland_sample.mean(axis=0).tolist())


def score_point(region, adc, point):
    scorer = EvidenceScorer(COEFFICIENTS, region, {"adc": adc, "dwi": np.full_like(adc, np.nan)})
    return scorer.score_points([point])[0], scorer.case_score


def test_the_features_equal_a_gaussian_filter(region):
    values = np.random.default_rng(0).random(len(region.voxels)) ** 4
    sigma = evidence_score.SMOOTHING_MM / region.zones.grid.spacing
    expected = ndimage.gaussian_filter(region.paint(values).array, sigma, mode="constant")
    expected = np.log(expected.ravel()[region.voxels] + evidence_score.EVIDENCE_FLOOR)
    np.testing.assert_allclose(compute_score_features(region, values), expected, atol=1e-5)


def test_the_neighbours_equal_an_exhaustive_search(region, positions):
    for point in [*positions[:: len(positions) // 6], (500, 0, 0)]:
        is_near = np.linalg.norm(positions - point, axis=1) <= evidence_score.SEARCH_RADIUS_MM + 1e-3
        assert np.array_equal(find_neighbours(region, tuple(point)), np.flatnonzero(is_near))


def test_uniform_evidence_gives_the_logistic_regression_and_ignores_a_zero_weight(region, centre):
    score, case_score = score_point(region, np.full(len(region.voxels), 0.48), centre)
    logit = 1 + 1.5 * np.log(0.5)
    assert (score.value, case_score) == pytest.approx((expit(logit), expit(logit / 2 - 1)), abs=1e-3)


def test_points_near_one_peak_get_the_same_score(region, positions, centre):
    adc = np.exp(-(np.linalg.norm(positions - centre, axis=1) ** 2) / 50)
    points = [(centre[0] + offset_mm, *centre[1:]) for offset_mm in (0, 4, 20)]
    peak, near, far = EvidenceScorer(COEFFICIENTS, region, {"adc": adc}).score_points(points)
    assert peak.value == near.value > 10 * far.value


def test_missing_data_gives_no_score_and_does_not_lower_a_neighbouring_score(region, positions, centre):
    adc = np.full(len(region.voxels), 0.48)
    expected, _ = score_point(region, adc, centre)
    adc[np.abs(positions[:, 0] - centre[0]) > 1] = np.nan
    score, case_score = score_point(region, adc, centre)
    assert (score.value, case_score) == (pytest.approx(expected.value, abs=0.01), None)
    score, _ = score_point(region, adc, (centre[0] + 3, *centre[1:]))
    assert (score.value, score.note) == (None, evidence_score.MISSING_DATA_NOTE)


def test_missing_data_outside_the_gland_keeps_the_case_score(region, centre):
    adc = np.where(region.extract_values(region.zones) > 0, 0.48, np.nan)
    assert score_point(region, adc, centre)[1] == pytest.approx(expit(0.75 * np.log(0.5) - 0.5), abs=1e-3)


def test_an_image_without_any_data_gives_no_scores(region, centre):
    score, case_score = score_point(region, np.full(len(region.voxels), np.nan), centre)
    assert (score.value, case_score) == (None, None)


def test_a_point_outside_the_region_has_no_score(region):
    score, _ = score_point(region, np.zeros(len(region.voxels)), (500, 0, 0))
    assert (score.value, score.note) == (None, evidence_score.OUTSIDE_REGION_NOTE)
