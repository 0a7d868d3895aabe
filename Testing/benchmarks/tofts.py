"""Measure the error of Tofts fits on simulated curves and on a real study: `tofts.py [DATA]`.

DATA is the directory of public scans. The peers are given the true bolus time, which the engine must fit.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import dcmri
import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import curve_fit
from scipy.stats import spearmanr

sys.path[:1] = [str(Path(__file__).parents[2] / directory) for directory in ("Testing", "CombinerSeg")]
from hypercombiner.io.dicom.dce import read_dce  # noqa: E402
from hypercombiner.io.dicom.index import index_series  # noqa: E402
from hypercombiner.io.images import read_image  # noqa: E402
from hypercombiner.quantitative.dce.maps import CHUNK_VOXELS  # noqa: E402
from hypercombiner.quantitative.dce.tofts import ToftsModel  # noqa: E402
from support.simulated_dce import simulate_concentration  # noqa: E402

TISSUE_COUNT, VOXEL_COUNT, SCIPY_VOXEL_COUNT = 256, 128 * 128 * 16, 512
INJECTION_S, NOISE_MILLIMOLAR = 20, 0.01


def compute_plasma_concentration(times):
    return 1000 * dcmri.aif_parker(times, INJECTION_S) / (1 - 0.42)


def fit_with_engine(times, curves):
    model = ToftsModel.from_times(times, arrival=INJECTION_S + 10)
    fits = [model.fit(curves[start : start + CHUNK_VOXELS]) for start in range(0, len(curves), CHUNK_VOXELS)]
    return np.column_stack([np.concatenate([fit[name] for fit in fits]) for name in ("ktrans", "ve")])


def fit_with_scipy(times, curves):
    """Fit dcmri's model to each curve with SciPy's curve_fit, as dcmri itself does."""
    plasma = compute_plasma_concentration(times)

    def predict_curve(_, ktrans, ve):
        return dcmri.conc_comp(ktrans / 60 * plasma, 60 * ve / ktrans, times)

    return np.array(
        [curve_fit(predict_curve, times, curve, (0.2, 0.3), bounds=(1e-3, (5, 1)))[0] for curve in curves]
    )


def fit_linearised(times, curves):
    """Fit by Murase's (2004) linear least squares, vectorised: the fastest method in common use."""
    fine = np.arange(0, times[-1] + 1, 0.25)
    inflow = np.interp(
        times, fine, cumulative_trapezoid(compute_plasma_concentration(fine), fine / 60, initial=0)
    )
    outflow = -cumulative_trapezoid(curves, times / 60, initial=0)
    aa, ab, bb = inflow @ inflow, outflow @ inflow, np.einsum("nt,nt->n", outflow, outflow)
    ay, by = curves @ inflow, np.einsum("nt,nt->n", outflow, curves)
    ktrans, kep = np.array([bb * ay - ab * by, aa * by - ab * ay]) / (aa * bb - ab**2)
    return np.column_stack([ktrans, np.minimum(ktrans / kep, 1)])


def simulate_curves(duration_s, max_delay_s):
    """Return the times in s, the curves in mM as (voxel, time), and their true Ktrans and Ve."""
    rng, times = np.random.default_rng(0), np.arange(0, duration_s, 3.5)
    truth = np.column_stack([0.05 * 20 ** rng.random(TISSUE_COUNT), rng.uniform(0.15, 0.6, TISSUE_COUNT)])
    clean = [
        simulate_concentration(times, *tissue, INJECTION_S + rng.uniform(0, max_delay_s)) for tissue in truth
    ]
    curves, truth = (np.tile(rows, (VOXEL_COUNT // TISSUE_COUNT, 1)) for rows in (clean, truth))
    return times, (curves + rng.normal(0, NOISE_MILLIMOLAR, curves.shape)).astype(np.float32), truth


def evaluate_simulated_curves(duration_s, max_delay_s):
    times, curves, truth = simulate_curves(duration_s, max_delay_s)
    print(f"\n{duration_s} s at 3.5 s, noise {NOISE_MILLIMOLAR} mM, bolus delay 0 to {max_delay_s} s")
    print(f"{'':<16}{'Ktrans: median error, within 5%':>34}{'Ve: the same':>20}")
    for method, count in (
        (fit_with_engine, VOXEL_COUNT),
        (fit_with_scipy, SCIPY_VOXEL_COUNT),
        (fit_linearised, VOXEL_COUNT),
    ):
        errors = np.abs(method(times, curves[:count]) / truth[:count] - 1)
        cells = [f"{np.median(error):.1%}, {np.mean(error < 0.05):.0%}" for error in errors.T]
        print(f"{method.__name__:<16}{cells[0]:>34}{cells[1]:>20}")


def evaluate_real_study(data_directory):
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(data_directory / "studies/ProstateX-0000-dce.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        ktrans = read_dce(index_series(Path(directory))).volumes["ktrans"]
    reference, zones = (
        read_image(data_directory / f"studies/labels/ProstateX-0000_{name}.nii.gz")
        for name in ("ktrans", "zones")
    )
    reference = reference.resample(ktrans.grid, outside=np.nan).array
    defined = np.isfinite(ktrans.array + reference)
    for name, mask in {"gland": zones.resample_labels(ktrans.grid).array > 0, "image": True}.items():
        rho = spearmanr(ktrans.array[mask & defined], reference[mask & defined]).statistic
        print(f"Study 0000: rank correlation with the challenge's Ktrans: {rho:.3f} in the {name}")


if __name__ == "__main__":
    for settings in ((300, 0), (300, 6), (150, 6)):
        evaluate_simulated_curves(*settings)
    if sys.argv[1:]:
        evaluate_real_study(Path(sys.argv[1]))
