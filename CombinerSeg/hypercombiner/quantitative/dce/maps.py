"""Compute the pharmacokinetic and semi-quantitative maps of a dynamic scan."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.quantitative.dce.arrival import estimate_arrival_time, estimate_noise
from hypercombiner.quantitative.dce.contrast_agents import AGENTS, Injection, get_prostate_t1
from hypercombiner.quantitative.dce.piecewise import PiecewiseLinearModel
from hypercombiner.quantitative.dce.relaxation import SpoiledGradientEcho, compute_delta_r1
from hypercombiner.quantitative.dce.tofts import STANDARD_DOSE, ToftsModel
from hypercombiner.quantitative.errors import DceError

MAP_NAMES = ("ttp", "ktrans", "iaugc60", "ve", "ire", "me", "tonset", "twashout", "irw")
AUC_SECONDS = 60
ARTERIAL_LEAD_SECONDS = 4  # Arteries may enhance this long before the tissue does.
SLOW_FRAME_SECONDS = 15
MIN_SNR = 3
MAX_SATURATED_FRACTION = 0.05  # of the enhancing voxels
SAMPLE_VOXELS, CHUNK_VOXELS = 50_000, 2048


@dataclass(frozen=True, eq=False)
class DynamicScan:
    signal: Array
    """(time, slice, row, column)."""
    times: Array
    grid: Grid
    sequence: SpoiledGradientEcho | None = None
    """None unless the scan is known to be a plain spoiled gradient echo."""
    field_strength: float = 3
    """In tesla."""
    injection: Injection = field(default_factory=Injection)

    def sample_curves(self) -> Array:
        """Return the curves of about `SAMPLE_VOXELS` voxels from all over the image."""
        curves = self.signal.reshape(len(self.times), -1)
        return curves[:, :: curves.shape[1] // SAMPLE_VOXELS | 1].T.astype(np.float32)


def compute_maps(
    scan: DynamicScan, t1: Volume | None = None, target_grid: Grid | None = None
) -> tuple[dict[str, Volume], list[str]]:
    """Return the maps in `MAP_NAMES`, which are NaN where there is no signal, and notes for the report.

    `t1` is in seconds; where it is absent or NaN, the typical prostate T1 is used. `target_grid` limits the
    extent of the maps, and does not change their values.
    """
    times, sample = scan.times, scan.sample_curves()
    arrival = estimate_arrival_time(times, sample)
    if (duration := times[-1] - arrival) < AUC_SECONDS:
        reason = f"the scan ends {duration:.0f} s after the bolus arrives; {AUC_SECONDS} s are required"
        raise DceError(reason, problem="too_short")
    count = max(int(np.count_nonzero(times < arrival - ARTERIAL_LEAD_SECONDS)), 1)
    baseline_frames = slice(int(count > 2), count)  # The first image may not have reached the steady state.
    # Voxels that the scanner masked are all zero, and show no noise.
    noise_floor = MIN_SNR * float(np.median(estimate_noise(sample[sample.any(axis=1)])))

    default_t1, sequence = get_prostate_t1(scan.field_strength), scan.sequence
    if sequence and _exceeds_max_signal(sequence, sample, baseline_frames, noise_floor, default_t1):
        sequence = None
    box = scan.grid.get_box_around((target_grid or scan.grid).corners, 5)
    if not all((grid := scan.grid.crop(box)).shape):
        raise DceError("the scan does not overlap the other images of the case", problem="overlap")
    t1_values = t1.resample(grid, outside=np.nan).array if t1 else np.full(grid.shape, np.nan)
    t1_values = np.nan_to_num(t1_values.ravel(), nan=default_t1).astype(np.float32)

    tofts = ToftsModel.from_times(times, arrival, scan.injection.dose or STANDARD_DOSE)
    piecewise, auc_weights = PiecewiseLinearModel.from_times(times, arrival), _get_auc_weights(times, arrival)
    relaxivity = (scan.injection.agent or AGENTS[0]).get_relaxivity(scan.field_strength)
    curves = scan.signal[:, *box].reshape(len(times), -1).T
    baseline = curves[:, baseline_frames].mean(axis=1, dtype=np.float32)
    tissue_indices = np.flatnonzero(baseline > noise_floor)
    maps = {name: Volume(np.full(grid.shape, np.nan, np.float32), grid) for name in MAP_NAMES}
    for start in range(0, len(tissue_indices), CHUNK_VOXELS):
        indices = tissue_indices[start : start + CHUNK_VOXELS]
        ratios = np.divide(curves[indices], baseline[indices, None], dtype=np.float32)
        concentrations = compute_delta_r1(ratios, t1_values[indices], sequence) / relaxivity
        parameters, is_enhancing = piecewise.fit(ratios)
        parameters |= {name: values * is_enhancing for name, values in tofts.fit(concentrations).items()}
        for name, values in {**parameters, "iaugc60": concentrations @ auc_weights}.items():
            maps[name].array.put(indices, values)
    return maps, list(_get_notes(scan, arrival, None if t1 else default_t1, is_linear=not sequence))


def _exceeds_max_signal(
    sequence: SpoiledGradientEcho, curves: Array, baseline_frames: slice, noise_floor: float, t1: float
) -> bool:
    """Return whether too many curves exceed the fully relaxed signal, so that `sequence` must be wrong."""
    baseline = curves[:, baseline_frames].mean(axis=1)
    late = np.median(curves[:, baseline_frames.stop :], axis=1)
    enhancing = (baseline > 2 * noise_floor) & (late > 1.2 * baseline)
    saturated = enhancing & (late * sequence.compute_signal(np.array(1 / t1)) > baseline)
    return bool(np.count_nonzero(saturated) > MAX_SATURATED_FRACTION * np.count_nonzero(enhancing))


def _get_auc_weights(times: Array, arrival: float) -> Array:
    """Return weights that integrate a linearly interpolated curve over `AUC_SECONDS` after `arrival`."""
    fine_times = np.linspace(arrival, arrival + AUC_SECONDS, 601)
    basis = np.array([np.interp(fine_times, times, impulse) for impulse in np.eye(len(times))])
    step = fine_times[1] - fine_times[0]
    return np.asarray((basis[:, 1:] + basis[:, :-1]).sum(axis=1) * step / 2, np.float32)


def _get_notes(scan: DynamicScan, arrival: float, assumed_t1: float | None, is_linear: bool) -> Iterator[str]:
    t1 = f"an assumed T1 of {1000 * assumed_t1:.0f} ms" if assumed_t1 else "T1 from variable flip angles"
    yield (
        f"DCE maps use a population input function, {scan.injection}, and {t1}. "
        f"The agent arrives {arrival - scan.times[0]:.0f} s into the scan. Motion is not corrected."
    )
    if is_linear:
        yield (
            "DCE: the tags do not describe a plain spoiled gradient echo, so enhancement was assumed to be "
            "proportional to concentration. This underestimates high values of Ktrans, Ve and iAUGC60."
        )
    is_early = (scan.times[1:] > arrival + ARTERIAL_LEAD_SECONDS) & (scan.times[:-1] < arrival + AUC_SECONDS)
    if (interval := np.diff(scan.times)[is_early].max()) > SLOW_FRAME_SECONDS:
        yield f"DCE: the images are up to {interval:.0f} s apart, so Ktrans and TTP are only approximate."
