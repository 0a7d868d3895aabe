"""Semi-quantitative maps from a piecewise linear fit of each curve: baseline, rise, plateau and washout."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hypercombiner.data.volume import Array

ONSET_OFFSETS = np.arange(-8, 25, 2.0)  # seconds from the arrival
MIN_RISE_SECONDS = 4
CANDIDATE_COUNT = 48  # of peak times per onset, and of washout times
MIN_ENHANCEMENT_Z, MIN_WASHOUT_Z = 5, 3  # in standard errors


@dataclass(frozen=True, eq=False)
class PiecewiseLinearModel:
    """The candidate pairs of onset and peak time for one set of sample times."""

    times: Array
    onsets: Array
    peaks: Array
    ramps: Array
    """(candidate, time): 0 until the onset, rising to 1 at the peak and after it."""
    bases: Array
    """(2, candidate, time): the ramp and a decline from the peak, orthonormalised."""

    @classmethod
    def from_times(cls, times: Array, arrival: float) -> Self:
        starts = np.unique(np.maximum(arrival + ONSET_OFFSETS, times[0]))
        onsets = np.repeat(starts, CANDIDATE_COUNT)
        peaks = onsets + np.geomspace(MIN_RISE_SECONDS, times[-1] - starts, CANDIDATE_COUNT, axis=1).ravel()
        ramps = ((times - onsets[:, None]) / (peaks - onsets)[:, None]).clip(0, 1)
        rising, falling = _normalise_rows(ramps), -np.maximum(times - peaks[:, None] - 1e-6, 0)
        falling = _normalise_rows(falling - rising * (falling * rising).sum(axis=1, keepdims=True))
        return cls(times, onsets, peaks, ramps.astype(np.float32), np.array([rising, falling], np.float32))

    def fit(self, ratios: Array) -> tuple[dict[str, Array], Array]:
        """Fit curves of signal over baseline. Return the parameters, and a mask of the enhancing curves."""
        gains = ratios - 1
        rising, falling = (np.maximum(part, 0, out=part) for part in gains @ self.bases.swapaxes(1, 2))
        best = (np.square(rising, out=rising) + np.square(falling, out=falling)).argmax(axis=1)
        rise, fall = rising[np.arange(len(best)), best], falling[np.arange(len(best)), best]
        variance = np.maximum(np.square(gains).sum(axis=1) - rise - fall, 1e-6) / max(len(self.times) - 4, 1)
        enhances = rise > MIN_ENHANCEMENT_Z**2 * variance
        onset, peak, end = self.onsets[best], self.peaks[best], self.times[-1]
        washout_time, washout_rate, plateau = self._fit_washout(gains, best, variance)
        parameters = {
            "ttp": np.where(enhances, peak - onset, end - self.onsets[0]),  # 0 would mean the fastest rise.
            "ire": np.where(enhances, plateau / (peak - onset), 0),
            "me": 1 + np.where(enhances, plateau, 0),
            "tonset": np.where(enhances, onset, end) - self.times[0],
            "twashout": np.where(enhances & (washout_rate > 0), washout_time - self.times[0], 0),
            "irw": np.where(enhances, washout_rate, 0),
        }
        return parameters, enhances

    def _fit_washout(self, gains: Array, best: Array, variance: Array) -> tuple[Array, Array, Array]:
        """Return each curve's washout time, washout rate (0 unless significant) and plateau height."""
        ramps, rows = self.ramps[best], np.arange(len(best))
        starts = np.linspace(self.peaks.min(), self.times[-3], CANDIDATE_COUNT)
        declines = -np.maximum(self.times - starts[:, None], 0).astype(np.float32)
        # Regress each curve on its ramp and on each decline, by the normal equations.
        ramp_energy, projection = np.square(ramps).sum(axis=1), (ramps * gains).sum(axis=1)
        overlap = ramps @ declines.T / ramp_energy[:, None]
        energy = np.maximum(np.square(declines).sum(axis=1) - np.square(overlap) * ramp_energy[:, None], 1e-6)
        rates = np.maximum(gains @ declines.T - overlap * projection[:, None], 0) / energy
        explained = np.square(rates) * energy * (starts >= self.peaks[best, None])
        index = explained.argmax(axis=1)
        rate = rates[rows, index] * (explained[rows, index] > MIN_WASHOUT_Z**2 * variance)
        return starts[index], rate, np.maximum(projection / ramp_energy - rate * overlap[rows, index], 0)


def _normalise_rows(rows: Array) -> Array:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9))
