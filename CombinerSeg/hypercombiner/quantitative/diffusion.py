"""Compute ADC and high-b images with the mono-exponential model. b-values are in s/mm²."""

from collections.abc import Collection, Mapping

import numpy as np

from hypercombiner.data.modalities import ADC_UNITS
from hypercombiner.data.volume import Array, Volume

HIGH_B_VALUE = 1400.0
_MIN_B_TO_EXTRAPOLATE = 600
_MAX_B_FOR_ADC = 1000  # Above it, the decay is no longer mono-exponential.
_MIN_B_RANGE = 300
_MEDIAN_ADC_RANGE = (200, 4000)  # in 10^-6 mm^2/s: from suppressed fat to free water


def can_fit_decay(b_values: Collection[float]) -> bool:
    return bool(b_values) and max(b_values) - min(b_values) >= _MIN_B_RANGE


def has_low_b_range(b_values: Collection[float]) -> bool:
    """Return whether the low b-values suffice for a fit. High ones underestimate the ADC."""
    return can_fit_decay([b for b in b_values if b <= _MAX_B_FOR_ADC])


def select_adc_b_values(b_values: Collection[float]) -> list[float]:
    """Return the b-values to fit an ADC to: the low ones if they suffice, and otherwise all."""
    return sorted(b for b in b_values if b <= _MAX_B_FOR_ADC or not has_low_b_range(b_values))


def should_compute_high_b(max_b_value: float) -> bool:
    """Return whether an acquired b-value is too low to use directly, but high enough to extrapolate from."""
    return _MIN_B_TO_EXTRAPOLATE <= max_b_value < HIGH_B_VALUE


def compute_adc(images: Mapping[float, Volume]) -> Volume:
    """Fit the ADC in 10^-6 mm²/s to images on one grid, by b-value. It is 0 where an image has no signal."""
    decay, _ = _fit_decay({b: images[b] for b in select_adc_b_values(images)})
    return Volume(decay * np.float32(1e6), next(iter(images.values())).grid)


def compute_high_b(images: Mapping[float, Volume], adc: Volume | None = None) -> Volume:
    """Extrapolate to `HIGH_B_VALUE` from several b-values, or from the highest and `adc` in 10^-6 mm²/s."""
    highest = images[max(images)]
    if adc:
        decay, signal, b = adc.array * 1e-6, np.where(adc.array > 0, highest.array, 0), max(images)
    else:
        (decay, signal), b = _fit_decay(images), float(np.mean([*images]))
    return Volume((signal * np.exp((b - HIGH_B_VALUE) * decay.clip(0))).astype(np.float32), highest.grid)


def standardise_adc_units(adc: Volume) -> Volume | None:
    """Convert an ADC map to 10^-6 mm²/s. Return None if its central median is implausible in every unit."""
    centre = adc.array[tuple(slice(size // 4, size - size // 4) for size in adc.array.shape)]
    median = np.median(centre[centre > 0]) if (centre > 0).any() else 0
    for factor in ADC_UNITS:
        if _MEDIAN_ADC_RANGE[0] <= median * factor <= _MEDIAN_ADC_RANGE[1]:
            return adc if factor == 1 else Volume((adc.array * factor).astype(np.float32), adc.grid)
    return None


def _fit_decay(images: Mapping[float, Volume]) -> tuple[Array, Array]:
    """Fit a line to the log signal. Return the non-negative decay in mm²/s, and the signal at the mean b."""
    signals = np.array([image.array for image in images.values()], np.float32)
    has_signal = (signals > 0).all(axis=0)
    log_signals = np.log(np.where(has_signal, signals, 1))
    b = np.array([*images], np.float32)
    b -= b.mean()
    decay = (-b[:, None, None, None] / (b @ b) * log_signals).sum(axis=0)
    return decay.clip(0), np.exp(log_signals.mean(axis=0)) * has_signal
