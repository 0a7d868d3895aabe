"""The patient-level percentile bootstrap."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLE_COUNT = 2000


def draw_resamples(*stratum_sizes: int, seed: int = 0) -> list[NDArray[np.int64]]:
    """Resample each stratum's patients with replacement. Return indices, (resample, patient), per stratum."""
    rng = np.random.default_rng(seed)
    return [rng.integers(size, size=(RESAMPLE_COUNT, size)) for size in stratum_sizes]


def compute_percentile_interval(values: ArrayLike) -> tuple[float, float]:
    """Return the 95% interval of a statistic's resampled `values`, ignoring undefined (NaN) resamples."""
    low, high = np.nanpercentile(np.asarray(values), [2.5, 97.5])
    return float(low), float(high)
