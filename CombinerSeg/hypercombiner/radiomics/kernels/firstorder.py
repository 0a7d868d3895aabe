"""First-order statistics of a window's intensities."""

import math

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels.quantiles import find_quantile, group_by_grey
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch
from hypercombiner.utils.jit import jit_helper, jit_kernel, jit_reduction

_HISTOGRAM_FEATURES = {"Entropy", "Uniformity"}
_ORDER_FEATURES = {"Minimum", "10Percentile", "Median", "90Percentile", "Maximum", "Range"}
_ORDER_FEATURES |= {"InterquartileRange", "RobustMeanAbsoluteDeviation"}


def compute_features(
    batch: WindowBatch, names: set[str], voxel_mm3: float, shift: float, records: Array
) -> None:
    """Fill at least the fields `names` of `records`."""
    if names & _HISTOGRAM_FEATURES:
        counts = batch.stops - batch.starts
        records["Entropy"] = (batch.n_log_n[counts] - batch.n_log_n[batch.histograms].sum(axis=1)) / counts
        records["Uniformity"] = np.square(batch.histograms, dtype=float).sum(axis=1) / counts**2
    if names & _ORDER_FEATURES:
        _compute_order_statistics(batch, records)
    if names - _HISTOGRAM_FEATURES - _ORDER_FEATURES:
        _compute_moments(batch, float(voxel_mm3), float(shift), records)


@jit_kernel
def _compute_moments(batch: WindowBatch, voxel_mm3: float, shift: float, records: Array) -> None:
    for window in range(len(records)):
        values, record = batch.values[batch.starts[window] : batch.stops[window]], records[window]
        # This mean is exact in a uniform window, so that rounding error gives it no skewness or kurtosis.
        count, mean = len(values), values[0] + _sum_offsets(values, values[0]) / len(values)
        absolute, second, third, fourth = _compute_central_moments(values, mean)
        record["Mean"], record["MeanAbsoluteDeviation"], record["Variance"] = mean, absolute, second
        if second * second > 0:
            record["Skewness"] = third / (second * math.sqrt(second))
            record["Kurtosis"] = fourth / (second * second)
        mean_square = second + (mean + shift) * (mean + shift)
        record["RootMeanSquared"] = math.sqrt(mean_square)
        record["Energy"], record["TotalEnergy"] = count * mean_square, count * mean_square * voxel_mm3


@jit_reduction
def _sum_offsets(values: Array, reference: float) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index] - reference
    return total


@jit_reduction
def _compute_central_moments(values: Array, mean: float) -> tuple[float, float, float, float]:
    """Return the mean absolute deviation and the second, third and fourth central moments."""
    absolute = second = third = fourth = 0.0
    for index in range(len(values)):
        deviation = values[index] - mean
        square = deviation * deviation
        absolute += abs(deviation)
        second += square
        third += square * deviation
        fourth += square * square
    return absolute / len(values), second / len(values), third / len(values), fourth / len(values)


@jit_kernel
def _compute_order_statistics(batch: WindowBatch, records: Array) -> None:
    grouped, ends = np.empty(len(batch.n_log_n)), np.empty(len(batch.levels), np.intp)
    ranks = np.empty(len(grouped), np.uint32)
    for window in range(len(records)):
        voxels, record = slice(batch.starts[window], batch.stops[window]), records[window]
        values = batch.values[voxels]
        group_by_grey(values, batch.greys[voxels], batch.histograms[window], grouped, ends, ranks)
        minimum, maximum = find_quantile(grouped, ends, 0.0), find_quantile(grouped, ends, 1.0)
        record["Minimum"], record["Maximum"], record["Range"] = minimum, maximum, maximum - minimum
        record["Median"] = find_quantile(grouped, ends, 0.5)
        record["InterquartileRange"] = find_quantile(grouped, ends, 0.75) - find_quantile(grouped, ends, 0.25)
        low, high = find_quantile(grouped, ends, 0.1), find_quantile(grouped, ends, 0.9)
        record["10Percentile"], record["90Percentile"] = low, high
        record["RobustMeanAbsoluteDeviation"] = _compute_robust_deviation(values, low, high)


@jit_reduction
def _compute_robust_deviation(values: Array, low: float, high: float) -> float:
    """Return the mean absolute deviation of the values in [low, high].

    The result is NaN if there are none, as in a window of two different voxels.
    """
    count = total = deviation = 0.0
    for index in range(len(values)):
        is_between = _is_between(values[index], low, high)
        count += is_between
        total += is_between * (values[index] - low)
    mean = low + total / count
    for index in range(len(values)):
        deviation += _is_between(values[index], low, high) * abs(values[index] - mean)
    return deviation / count


@jit_helper
def _is_between(value: float, low: float, high: float) -> float:
    return 1.0 if (low <= value) & (value <= high) else 0.0
