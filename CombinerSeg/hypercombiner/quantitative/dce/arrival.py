"""Estimate when the contrast agent arrives in the tissue."""

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.quantitative.errors import DceError

MIN_RELATIVE_GAIN, MIN_GAIN_TO_NOISE = 0.2, 5  # An enhancing curve must exceed both.
MIN_ENHANCING_FRACTION = 0.005  # of all curves
CLEANEST_FRACTION = 0.2  # of the enhancing curves
MIN_RELATIVE_BASELINE = 0.04  # of the late signal
ONSET_FRACTION = 0.1  # of the peak enhancement
FAST_FRAME_SECONDS = 8  # With a shorter interval, a baseline must span several frames.


def estimate_noise(curves: Array) -> Array:
    """Return each curve's noise standard deviation, from its median absolute second difference."""
    return np.asarray(np.median(np.abs(np.diff(curves, 2)), axis=1) / (0.6745 * np.sqrt(6)))


def estimate_arrival_time(times: Array, curves: Array) -> float:
    """Extrapolate the first clear rise of the typical enhancing curve linearly back to its baseline."""
    rise = (typical := _compute_typical_curve(curves)) - typical[0]
    if typical[0] < MIN_RELATIVE_BASELINE:
        reason = "the baseline is dark, as in a subtraction series; the original images are required"
        raise DceError(reason, problem="subtraction")
    onset = int(np.argmax(rise > ONSET_FRACTION * rise.max()))
    if onset == 1 and times[1] - times[0] < FAST_FRAME_SECONDS:
        raise DceError("the scan enhances from its first image, with no baseline", problem="no_baseline")
    slope = (np.diff(rise) / np.diff(times))[onset - 1 : onset + 1].max()
    return float(max(times[onset] - (rise[onset] - np.median(rise[:onset])) / slope, times[0]))


def _compute_typical_curve(curves: Array) -> Array:
    """Return the median of the cleanest enhancing curves, each relative to its late signal.

    The image mean is unsuitable: it is dominated by fat, which is bright and fluctuates with breathing.
    """
    late, noise = np.median(curves[:, -(curves.shape[1] // 3) :], axis=1), estimate_noise(curves)
    min_gain = np.maximum(MIN_RELATIVE_GAIN * curves[:, 0], MIN_GAIN_TO_NOISE * noise)
    enhancing = np.flatnonzero(late - curves[:, 0] > min_gain)
    if len(enhancing) <= MIN_ENHANCING_FRACTION * len(curves):
        reason = "the scan shows no enhancement; was the contrast agent injected, and after the first image?"
        raise DceError(reason, problem="no_enhancement")
    # Ranking by gain would favour curves whose first sample is low by chance.
    snr = curves[enhancing].std(axis=1) / (noise[enhancing] + 1e-3 * np.abs(late[enhancing]))
    cleanest = enhancing[snr >= np.quantile(snr, 1 - CLEANEST_FRACTION)]
    return np.asarray(np.median(curves[cleanest] / late[cleanest, None], axis=0))
