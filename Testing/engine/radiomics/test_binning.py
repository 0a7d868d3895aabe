import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hypercombiner.errors import InvalidValueError
from hypercombiner.radiomics.binning import MAX_LEVELS, Binning
from hypercombiner.radiomics.errors import ImageError, MaskError, TooManyLevelsError
from support.pyradiomics_reference import import_pyradiomics

SEEDS = st.integers(0, 2**32)
NOISE = np.random.default_rng(0).normal(size=20_000)


@given(
    SEEDS,
    st.sampled_from([np.int16, np.float32, np.float64]),
    st.sampled_from(
        [Binning(0.1), Binning(1), Binning(2.5), Binning(25), Binning(count=1), Binning(count=30)]
    ),
    st.sampled_from([0, 1, 200]),
)
def test_levels_match_pyradiomics_even_on_bin_edges(seed, dtype, binning, spread):
    rng = np.random.default_rng(seed)
    values = ((rng.integers(-500, 500) + rng.integers(spread + 1, size=300)) / 10).astype(dtype)
    operations = import_pyradiomics("radiomics.imageoperations")
    expected, _ = operations.binImage(values, binWidth=binning.width, binCount=binning.count)
    assert np.array_equal(binning.compute_levels(values), expected)


def test_maximum_of_an_integer_type_does_not_overflow():
    assert Binning(25).compute_levels(np.array([0, 24, 25, 255], np.uint8)).tolist() == [1, 1, 2, 11]


@given(st.floats(-8, 8), st.floats(-50, 50))
def test_automatic_width_is_round_at_any_scale(exponent, offset):
    values = (NOISE + offset) * 10**exponent
    resolved = Binning().resolve_width(values)
    assert re.fullmatch(r"[1235]\.0+e.*", f"{resolved.width:e}")
    low, high = np.quantile(resolved.compute_levels(values), [0.001, 0.999])
    assert 31 <= high - low <= 65
    assert np.array_equal(Binning().compute_levels(values), resolved.compute_levels(values))


@pytest.mark.parametrize("outlier", [1e4, -1e4])
@pytest.mark.parametrize("size", [200, 20_000])
def test_one_outlier_does_not_collapse_the_other_levels(outlier, size):
    levels = Binning().compute_levels(np.append(NOISE[:size], outlier))
    assert 30 <= np.ptp(levels[:-1]) <= 100


def test_extreme_outlier_widens_the_automatic_bins():
    assert len(np.unique(Binning().compute_levels(np.append(NOISE, 1e30)))) <= MAX_LEVELS


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64])
def test_small_integers_keep_their_levels(dtype):
    values = (np.arange(1000) % 10).astype(dtype)
    assert np.array_equal(Binning().compute_levels(values), values.astype(int) + 1)


def test_bins_below_float32_resolution_are_evenly_spaced():
    values = (1e6 + np.arange(16) / 16).astype(np.float32)
    assert np.diff(Binning(1 / 64).compute_levels(values)).tolist() == [4] * 15


def test_constant_and_nearly_constant_values():
    assert Binning(1e-20).compute_levels(np.full(5, 1e20)).tolist() == [1] * 5
    assert Binning().compute_levels(np.full(5, 0.3)).tolist() == [1] * 5
    assert len(np.unique(Binning().compute_levels(np.append(np.zeros(5000), [0.001, 0.002])))) == 3


def test_explicit_binning_resolves_to_itself():
    assert Binning(count=7).resolve_width(NOISE) == Binning(count=7)
    assert Binning(width=0.3).resolve_width(NOISE) == Binning(width=0.3)


@pytest.mark.parametrize("width", [0.001, 1e-12, 1e-30])
def test_too_many_levels_are_rejected_with_a_usable_width(width):
    with pytest.raises(TooManyLevelsError) as raised:
        Binning(width).compute_levels(NOISE)
    error = raised.value
    assert error.limit == MAX_LEVELS
    assert f"{error.suggested_width:g}" in str(error)
    assert (
        MAX_LEVELS / 2.5 < len(np.unique(Binning(error.suggested_width).compute_levels(NOISE))) <= MAX_LEVELS
    )


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        *[({"width": width}, "width") for width in (0, -1, np.nan, np.inf)],
        *[({"count": count}, "count") for count in (0, 2.5, MAX_LEVELS + 1)],
        ({"width": 1, "count": 1}, "count"),
    ],
)
def test_invalid_settings_are_rejected(settings, name):
    with pytest.raises(InvalidValueError, check=lambda error: error.name == name):
        Binning(**settings)


@pytest.mark.parametrize("binning", [Binning(), Binning(1), Binning(count=8)])
@pytest.mark.parametrize(
    ("values", "error_type", "problem"),
    [
        ([], MaskError, "empty"),
        ([1, np.nan], ImageError, "undefined"),
        ([1, -np.inf], ImageError, "undefined"),
        ([1, 1e300], ImageError, "overflow"),
    ],
)
def test_unusable_values_are_rejected(binning, values, error_type, problem):
    with pytest.raises(error_type, check=lambda error: error.problem == problem):
        binning.compute_levels(np.array(values))
