"""Fit the DCE models to simulated curves."""

import itertools

import dcmri
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares

from hypercombiner.data.volume import Grid
from hypercombiner.quantitative.dce.arrival import estimate_arrival_time
from hypercombiner.quantitative.dce.contrast_agents import AGENTS, Injection
from hypercombiner.quantitative.dce.maps import MAP_NAMES, DynamicScan, compute_maps
from hypercombiner.quantitative.dce.piecewise import PiecewiseLinearModel
from hypercombiner.quantitative.dce.relaxation import SpoiledGradientEcho, compute_delta_r1, fit_t1
from hypercombiner.quantitative.dce.tofts import ToftsModel, compute_parker_aif
from hypercombiner.quantitative.errors import (
    DceError,
)
from support.errors import expect_error
from support.simulated_dce import FLIP_ANGLE, RELAXIVITY, TR, simulate_concentration, simulate_signal

TIMES = np.arange(0, 300, 3.5)
TISSUES = list(itertools.product((0.08, 0.2, 0.45, 1.0), (0.15, 0.3, 0.5)))


@pytest.fixture(scope="module")
def tofts():
    return ToftsModel.from_times(TIMES, arrival=30)


def make_scan(curves, times=TIMES, **settings):
    """Return a scan of two slices, with one column per curve."""
    array = np.tile(np.transpose(curves)[:, None, None], (1, 2, 1, 1))
    return DynamicScan(
        array,
        times,
        Grid(array.shape[1:], np.eye(4)),
        **{"sequence": SpoiledGradientEcho(TR, FLIP_ANGLE), **settings},
    )


def fit_curves(*arguments, **settings):
    maps, notes = compute_maps(make_scan(*arguments, **settings))
    return {name: volume.array[0, 0] for name, volume in maps.items()}, " ".join(notes)


def test_the_input_function_and_the_agents_are_the_published_ones():
    np.testing.assert_allclose(compute_parker_aif(TIMES) * 0.58, 1000 * dcmri.aif_parker(TIMES), rtol=1e-6)
    for agent, field_strength in itertools.product(AGENTS, (1.5, 3.0)):
        name = agent.name.replace("gadobenate", "gadobenade")
        assert agent.get_relaxivity(field_strength) == pytest.approx(
            dcmri.relaxivity(field_strength, "plasma", name) / 1000
        )
        assert agent.molarity == dcmri.ca_conc(agent.name)


@pytest.mark.parametrize("injection", [13, 22.2, 37])
def test_exact_curves_give_their_parameters_for_any_bolus_time(tofts, injection):
    fitted = tofts.fit(np.array([simulate_concentration(TIMES, *tissue, injection) for tissue in TISSUES]))
    np.testing.assert_allclose(np.column_stack([fitted["ktrans"], fitted["ve"]]), TISSUES, rtol=0.02)


@pytest.mark.parametrize(("ktrans", "ve"), TISSUES)
def test_noisy_signal_gives_ktrans_and_ve_within_5_percent(ktrans, ve):
    clean = simulate_signal(simulate_concentration(TIMES, ktrans, ve))
    noise = np.random.default_rng(0).normal(0, clean[0] / 30, (2, 200, len(TIMES)))
    maps, _ = fit_curves(np.hypot(clean + noise[0], noise[1]))
    for name, expected in (("ktrans", ktrans), ("ve", ve)):
        assert np.median(np.abs(maps[name] / expected - 1)) < 0.05
        assert np.median(maps[name]) == pytest.approx(expected, rel=0.02)


def test_the_fit_matches_scipy_least_squares(tofts):
    def simulate_curve(parameters):
        return simulate_concentration(TIMES, *parameters)

    rng = np.random.default_rng(1)
    for tissue in TISSUES[::5]:
        curve = simulate_curve([*tissue, 21]) + rng.normal(0, 0.03, len(TIMES))
        best = least_squares(lambda p, c=curve: simulate_curve(p) - c, [*tissue, 21], diff_step=1e-2).x
        fitted = tofts.fit(curve[None])
        assert (fitted["ktrans"][0], fitted["ve"][0]) == pytest.approx(best[:2], rel=0.025)


@given(st.floats(0.3, 4), st.floats(0, 3), st.floats(8, 40))
def test_concentration_and_t1_invert_the_signal_equation(t1, millimolar, flip):
    before, after = simulate_signal([0, millimolar], t1, flip)
    rise = compute_delta_r1(np.array([[after / before]]), np.array([t1]), SpoiledGradientEcho(TR, flip))
    assert rise.item() == pytest.approx(RELAXIVITY * millimolar, abs=1e-6)
    angles = np.array([2, 5, flip])
    signals = np.concatenate([simulate_signal([0], t1, angle) for angle in angles])
    assert fit_t1(signals, angles, TR) == pytest.approx(t1, rel=1e-4)


def test_a_piecewise_linear_curve_gives_its_breakpoints_and_slopes():
    washout = np.interp(TIMES, [32, 62, 120, 300], [1, 2.5, 2.5, 1.96])
    plateau = np.interp(TIMES, [36, 136], [1, 1.8])
    noise = np.random.default_rng(0).normal(0, 0.02, (3, 100, len(TIMES)))
    curves = (np.array([washout, plateau, 1 + 0 * plateau])[:, None] + noise).reshape(300, -1)
    maps, enhances = PiecewiseLinearModel.from_times(TIMES, 30).fit(curves)
    fitted = {name: np.median(values.reshape(3, -1), axis=1) for name, values in maps.items()}
    assert enhances.reshape(3, -1).mean(axis=1).tolist() == [1, 1, 0]
    assert fitted["tonset"][:2] == pytest.approx([32, 36], abs=2)
    assert fitted["ttp"][:2] == pytest.approx([30, 100], rel=0.1)
    assert fitted["me"] == pytest.approx([2.5, 1.8, 1], rel=0.02)
    assert fitted["ire"] == pytest.approx([0.05, 0.008, 0], rel=0.1)
    assert fitted["twashout"] == pytest.approx([120, 0, 0], abs=8)
    assert fitted["irw"] == pytest.approx([0.003, 0, 0], rel=0.1)


def test_maps_order_tumour_benign_and_non_enhancing_tissue():
    tissues = [simulate_concentration(TIMES, 0.6, 0.3), simulate_concentration(TIMES, 0.1, 0.4), 0 * TIMES]
    curves = np.array([*simulate_signal(tissues), 0 * TIMES]) + np.random.default_rng(0).normal(
        0, 3, (4, len(TIMES))
    )
    maps, _ = fit_curves(np.abs(curves))
    assert all(np.isnan(maps[name][3]) for name in MAP_NAMES)
    assert (np.diff(maps["ttp"][:3]) > 0).all()
    assert all((np.diff(maps[name][:3]) < 0).all() for name in ("ktrans", "iaugc60", "ire"))
    assert maps["irw"][0] > 0 == maps["irw"][1] == maps["ktrans"][2] == maps["ve"][2]
    minute = np.arange(0, 86, 0.25)  # The tissue starts to enhance 6 s into the input function.
    assert maps["iaugc60"][0] == pytest.approx(simulate_concentration(minute, 0.6, 0.3).sum() / 4, rel=0.03)


@pytest.mark.parametrize("injection", [10, 20, 90])
def test_arrival_time_is_robust_to_fluctuating_fat_signal(injection):
    rng = np.random.default_rng(injection)
    gland = np.tile(simulate_signal(simulate_concentration(TIMES, 0.2, 0.3, injection)), (100, 1))
    fat = 5000 * (1 + rng.uniform(0, 0.3, (2000, 1)) * rng.normal(0, 0.5, len(TIMES)))
    curves = np.vstack([gland, fat, np.zeros_like(fat)])
    curves = np.abs(curves + rng.normal(0, gland[0, 0] / 10, curves.shape))
    assert estimate_arrival_time(TIMES, curves) == pytest.approx(injection + 6, abs=2.5)
    with expect_error(DceError, problem="no_enhancement"):
        estimate_arrival_time(TIMES, curves[100:])


def test_the_dose_and_the_agent_scale_ktrans():
    injection = Injection.from_label("Gadovist 1.0", volume_ml=4, weight_kg=80)
    curve = simulate_signal(simulate_concentration(TIMES, 0.3, 0.4, dose=0.05) * 5.0 / RELAXIVITY)
    maps, notes = fit_curves([curve], injection=injection)
    assert maps["ktrans"] == pytest.approx(0.3, rel=0.02)
    assert "0.050 mmol/kg of gadobutrol" in notes
    assert Injection.from_label("Dotarem", 150, 80).dose is Injection.from_label("yes", 15, 80).dose is None


def test_signal_above_the_sequence_maximum_is_converted_linearly():
    curves = [simulate_signal(simulate_concentration(TIMES, 0.4, 0.4))]
    maps, notes = fit_curves(curves, sequence=SpoiledGradientEcho(0.05, 10))
    assert "proportional" in notes
    assert maps["ktrans"] == fit_curves(curves, sequence=None)[0]["ktrans"]
    assert 0.25 < maps["ktrans"] < 0.4


@pytest.mark.parametrize("times", [np.arange(0, 300, 12.0), np.r_[0, np.arange(24, 200, 5.0)]])
def test_slow_or_uneven_sampling_is_supported(times):
    maps, _ = fit_curves([simulate_signal(simulate_concentration(times, 0.3, 0.4))], times)
    assert (maps["ktrans"][0], maps["ve"][0]) == pytest.approx((0.3, 0.4), rel=0.05)


@pytest.mark.parametrize(
    ("span", "problem"),
    [(np.s_[:6], "no_enhancement"), (np.s_[:20], "too_short"), (np.s_[8:], "no_baseline")],
)
def test_a_scan_that_misses_part_of_the_bolus_is_rejected(span, problem):
    with expect_error(DceError, problem=problem):
        fit_curves([simulate_signal(simulate_concentration(TIMES, 0.3, 0.4))[span]], TIMES[span])


def test_a_subtraction_is_rejected():
    curve = simulate_signal(simulate_concentration(TIMES, 0.3, 0.4))
    with expect_error(DceError, problem="subtraction"):
        fit_curves([curve - curve[0] + 2])
