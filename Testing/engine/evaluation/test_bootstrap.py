import numpy as np
import pytest
from scipy import stats

from hypercombiner.evaluation.bootstrap import RESAMPLE_COUNT, compute_percentile_interval, draw_resamples


def test_each_stratum_is_resampled_separately_and_reproducibly():
    first, second = draw_resamples(3, 7)
    assert (first.shape, second.shape) == ((RESAMPLE_COUNT, 3), (RESAMPLE_COUNT, 7))
    assert (set(first.flat), set(second.flat)) == (set(range(3)), set(range(7)))
    assert np.array_equal(draw_resamples(3, 7)[1], second)
    assert not np.array_equal(draw_resamples(3, 7, seed=1)[1], second)


def test_the_interval_of_a_mean_matches_scipy():
    values = np.random.default_rng(0).random(40)
    (resamples,) = draw_resamples(len(values))
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert compute_percentile_interval(values[resamples].mean(axis=1)) == pytest.approx(expected, abs=0.01)


def test_undefined_resamples_are_ignored():
    assert compute_percentile_interval([np.nan, *range(101)]) == (2.5, 97.5)
