"""The spoiled gradient echo signal equation, solved for T1 and for the change in R1 = 1 / T1."""

from dataclasses import dataclass

import numpy as np

from hypercombiner.data.volume import Array

T1_RANGE = (0.1, 5.0)  # seconds: from below that of fat to above that of urine
MAX_DELTA_R1 = 40  # 1/s, or about 10 mM. Near saturation, the signal no longer resolves concentrations.


@dataclass(frozen=True)
class SpoiledGradientEcho:
    """A steady-state sequence, with `repetition_time` in seconds and `flip_angle` in degrees."""

    repetition_time: float
    flip_angle: float

    def compute_signal(self, r1: Array) -> Array:
        """Return the signal at relaxation rate `r1` (1/s), as a fraction of the fully relaxed signal."""
        recovered, cosine = -np.expm1(-self.repetition_time * r1), float(np.cos(np.radians(self.flip_angle)))
        return np.asarray(recovered / (1 - cosine + cosine * recovered))

    def compute_rate(self, signal: Array) -> Array:
        """Invert `compute_signal`."""
        signal, cosine = signal.clip(0, 0.999), float(np.cos(np.radians(self.flip_angle)))
        return np.asarray(-np.log1p(-signal * (1 - cosine) / (1 - cosine * signal)) / self.repetition_time)


def fit_t1(signals: Array, flip_angles: Array, repetition_time: float) -> Array:
    """Fit T1 in seconds to `signals` of shape (..., flip angle). It is NaN outside `T1_RANGE`."""
    # S / sin(angle) is linear in S / tan(angle), with the slope exp(-TR / T1).
    x, y = signals / np.tan(np.radians(flip_angles)), signals / np.sin(np.radians(flip_angles))
    x -= x.mean(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        t1 = -repetition_time / np.log((x * y).sum(axis=-1) / (x * x).sum(axis=-1))
    return np.where((t1 > T1_RANGE[0]) & (t1 < T1_RANGE[1]), t1, np.nan).astype(np.float32)


def compute_delta_r1(ratios: Array, t1: Array, sequence: SpoiledGradientEcho | None) -> Array:
    """Convert curves of signal over baseline to the change in R1 (1/s), linearly if `sequence` is None."""
    r10 = 1 / t1[:, None]  # before the injection
    r1 = sequence.compute_rate(ratios * sequence.compute_signal(r10)) if sequence else ratios * r10
    return np.asarray(np.minimum(r1 - r10, MAX_DELTA_R1))
