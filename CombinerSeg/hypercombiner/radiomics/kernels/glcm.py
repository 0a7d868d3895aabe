"""Grey-level co-occurrence matrix: the levels of adjacent voxels, in each of the 13 directions.

Ordered pairs are counted incrementally as the window slides. The features use unordered pairs, so each
window's matrix is then gathered into a row-major lower triangle, with one SIMD lane per direction.
"""

from typing import NamedTuple

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.families import FAMILIES
from hypercombiner.radiomics.kernels import simd
from hypercombiner.radiomics.kernels.eigenvalues import compute_spectral_radius
from hypercombiner.radiomics.kernels.simd import DIRECTION_COUNT, LANE_COUNT, Lanes, load_double, sum_lanes
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch, get_changes, list_occupied_greys
from hypercombiner.utils.jit import jit_helper, jit_kernel, signed, unsigned

_MOMENT_FEATURES = {"Autocorrelation", "Correlation", "SumSquares"}  # These need sums and differences.
_SUM_FEATURES = _MOMENT_FEATURES | {"JointAverage", "SumAverage", "SumEntropy"}
_SUM_FEATURES |= {"ClusterProminence", "ClusterShade", "ClusterTendency"}
_JOINT_FEATURES = {"Imc1", "Imc2", "JointEnergy", "JointEntropy", "MaximumProbability"}
_DIFFERENCE_FEATURES = _MOMENT_FEATURES | (set(FAMILIES["glcm"]) - _SUM_FEATURES - _JOINT_FEATURES - {"MCC"})


class _PairBins(NamedTuple):
    """The distinct values of the sum, or of the absolute difference, of two levels."""

    values: Array
    indices: Array  # (grey, grey): the index into `values`

    @classmethod
    def from_table(cls, table: Array) -> "_PairBins":
        values, indices = np.unique(table, return_inverse=True)
        return cls(values, indices.reshape(table.shape).astype(np.uint32))


class _Matrix(NamedTuple):
    """The co-occurrence matrices of one window, restricted to the greys that occur in it."""

    greys: Array
    pairs: Array  # the lower triangle
    marginals: Array  # each pair counts once for each of its two greys
    count: Lanes  # the number of pairs, or 1 in a direction that has none
    lane_weight: Lanes  # for the mean over directions: 0 in an empty direction, and NaN if all are empty


def compute_features(batch: WindowBatch, names: set[str], records: Array) -> None:
    """Fill at least the fields `names` of `records`."""
    sums = _PairBins.from_table(np.add.outer(batch.levels, batch.levels))
    differences = _PairBins.from_table(np.abs(np.subtract.outer(batch.levels, batch.levels)))
    groups = _SUM_FEATURES, _DIFFERENCE_FEATURES, _JOINT_FEATURES, {"MCC"}
    _slide_window(batch, sums, differences, tuple(bool(names & group) for group in groups), records)
    if len(batch.levels) == 2:  # An image with one level has no second eigenvalue. PyRadiomics returns 1.
        records["MCC"] = 1


@jit_kernel
def _slide_window(
    batch: WindowBatch, sums: _PairBins, differences: _PairBins, enabled: tuple[bool, ...], records: Array
) -> None:
    needs_sums, needs_differences, needs_joint, needs_mcc = enabled
    size = len(batch.levels)
    grey_at, buffer = np.zeros(len(batch.is_padding), np.uint16), np.zeros(size, np.uint16)
    counts = np.zeros((size, size, LANE_COUNT), np.int32)  # Grey 0 collects pairs with an empty position.
    pairs = np.zeros((size * (size + 1) // 2, LANE_COUNT), np.float32)
    marginals = np.zeros((size, LANE_COUNT), np.float32)
    work32, work64 = np.zeros((4 * size, LANE_COUNT), np.float32), np.zeros((2 * size, LANE_COUNT))
    histogram = np.zeros((max(len(sums.values), len(differences.values)), LANE_COUNT), np.float32)
    for window in range(len(records)):
        leaving, entering = get_changes(batch, window)
        for voxel in leaving:
            position, grey = batch.positions[voxel], batch.greys[voxel]
            grey_at[position] = 0
            for direction in range(DIRECTION_COUNT):
                counts[grey, grey_at[unsigned(position + batch.neighbour_offsets[direction])], direction] -= 1
        for voxel in entering:
            position, grey = batch.positions[voxel], batch.greys[voxel]
            grey_at[position] = grey
            for direction in range(DIRECTION_COUNT):
                counts[grey_at[unsigned(position - batch.neighbour_offsets[direction])], grey, direction] += 1

        greys = list_occupied_greys(batch.histograms[window], buffer)
        matrix = _gather_matrix(counts, greys, pairs, marginals)
        record, weight = records[window], matrix.lane_weight
        tendency = mean = simd.zeros_like(matrix.count)
        if needs_sums:
            mean, tendency = _compute_sum_features(batch, matrix, sums, histogram, record)
        if needs_differences:
            contrast = _compute_difference_features(batch, matrix, differences, histogram, record)
            variance, covariance = (tendency + contrast) / 4, (tendency - contrast) / 4
            record["SumSquares"] = sum_lanes(weight * variance)
            record["Autocorrelation"] = sum_lanes(weight * (covariance + mean * mean / 4))
            correlation = simd.where_greater(variance, 0, covariance / variance, 1)
            record["Correlation"] = sum_lanes(weight * correlation)
        if needs_joint:
            _compute_joint_features(batch, matrix, record)
        if needs_mcc:  # This overwrites `matrix.pairs`, so it must come last.
            record["MCC"] = sum_lanes(weight * _compute_mcc(matrix, work32, work64))


@jit_helper
def _gather_matrix(counts: Array, greys: Array, pairs: Array, marginals: Array) -> _Matrix:
    cell, count = 0, simd.zeros_like(load_double(pairs, 0))
    for i in range(len(greys)):
        simd.store_row(marginals, i, 0)
        row_sum = simd.zeros_like(simd.load_single(pairs, 0))
        for j in range(i + 1):
            n = simd.load_single(counts[greys[i]], greys[j]) + simd.load_single(counts[greys[j]], greys[i])
            n = simd.store_row(pairs, cell, n if j < i else n / 2)
            simd.add_to_row(marginals, j, n)
            row_sum += n
            cell += 1
        simd.add_to_row(marginals, i, row_sum)
        count += row_sum
    lane_mask = simd.where_greater(count, 0, 1, 0)
    return _Matrix(greys, pairs, marginals, count + 1 - lane_mask, lane_mask / sum_lanes(lane_mask))


@jit_helper
def _fill_histogram(matrix: _Matrix, bins: _PairBins, first: int, last: int, histogram: Array) -> None:
    for index in range(first, last + 1):
        simd.store_row(histogram, index, 0)
    cell, greys = 0, matrix.greys
    for i in range(len(greys)):
        for j in range(i + 1):
            simd.add_to_row(histogram, bins.indices[greys[i], greys[j]], simd.load_single(matrix.pairs, cell))
            cell += 1


@jit_helper
def _compute_sum_features(
    batch: WindowBatch, matrix: _Matrix, sums: _PairBins, histogram: Array, record: Array
) -> tuple[Lanes, Lanes]:
    """Fill the sum features of `record`, and return the mean and the variance of a pair's sum."""
    lowest, highest = matrix.greys[0], matrix.greys[-1]
    first, last = signed(sums.indices[lowest, lowest]), sums.indices[highest, highest]
    _fill_histogram(matrix, sums, first, last, histogram)
    mean = second = third = fourth = n_log_n = simd.zeros_like(matrix.count)
    for index in range(first, last + 1):
        mean += load_double(histogram, index) * sums.values[index]
        n_log_n += simd.look_up(batch.n_log_n, load_double(histogram, index))
    mean /= matrix.count
    for index in range(first, last + 1):
        deviation = sums.values[index] - mean
        squares = load_double(histogram, index) * deviation * deviation
        second += squares
        third += squares * deviation
        fourth += squares * deviation * deviation
    weight, sum_average = matrix.lane_weight / matrix.count, sum_lanes(matrix.lane_weight * mean)
    record["SumAverage"], record["JointAverage"] = sum_average, sum_average / 2
    record["SumEntropy"] = sum_lanes(weight * (simd.look_up(batch.n_log_n, matrix.count) - n_log_n))
    record["ClusterTendency"], record["ClusterShade"] = sum_lanes(weight * second), sum_lanes(weight * third)
    record["ClusterProminence"] = sum_lanes(weight * fourth)
    return mean, second / matrix.count


@jit_helper
def _compute_difference_features(
    batch: WindowBatch, matrix: _Matrix, differences: _PairBins, histogram: Array, record: Array
) -> Lanes:
    """Fill the difference features of `record`, and return the mean square of a pair's difference."""
    last, max_level = differences.indices[matrix.greys[0], matrix.greys[-1]], batch.levels[-1]
    _fill_histogram(matrix, differences, 0, last, histogram)
    weight = matrix.lane_weight / matrix.count
    first = second = n_log_n = simd.zeros_like(matrix.count)
    for index in range(last + 1):
        n, gap = load_double(histogram, index), differences.values[index]
        first += n * gap
        second += n * (gap * gap)
        n_log_n += simd.look_up(batch.n_log_n, n)
        probability = sum_lanes(weight * n)  # These features are linear in it, so it is averaged first.
        record["Id"] += probability / (1 + gap)
        record["Idm"] += probability / (1 + gap * gap)
        record["Idn"] += probability / (1 + gap / max_level)
        record["Idmn"] += probability / (1 + gap * gap / (max_level * max_level))
        record["InverseVariance"] += probability * (1 / (gap * gap) if gap else 0)
    record["DifferenceAverage"], record["Contrast"] = sum_lanes(weight * first), sum_lanes(weight * second)
    record["DifferenceVariance"] = sum_lanes(weight / matrix.count * (matrix.count * second - first * first))
    record["DifferenceEntropy"] = sum_lanes(weight * (simd.look_up(batch.n_log_n, matrix.count) - n_log_n))
    return second / matrix.count


@jit_helper
def _compute_joint_features(batch: WindowBatch, matrix: _Matrix, record: Array) -> None:
    """Fill the joint features. The symmetric matrix has each pair in two cells, or twice on the diagonal."""
    squares = largest = joint_n_log_n = marginal_n_log_n = simd.zeros_like(matrix.count)
    cell = 0
    for i in range(len(matrix.greys)):
        for j in range(i):
            n = load_double(matrix.pairs, cell + j)
            squares += 2 * n * n
            joint_n_log_n += 2 * simd.look_up(batch.n_log_n, n)
            largest = simd.where_greater(n, largest, n, largest)
        n = 2 * load_double(matrix.pairs, cell + i)
        squares += n * n
        joint_n_log_n += simd.look_up(batch.n_log_n, n)
        largest = simd.where_greater(n, largest, n, largest)
        cell += i + 1
        marginal_n_log_n += simd.look_up(batch.n_log_n, load_double(matrix.marginals, i))
    total, weight = 2 * matrix.count, matrix.lane_weight
    n_log_n = simd.look_up(batch.n_log_n, total)
    joint_entropy, entropy = (n_log_n - joint_n_log_n) / total, (n_log_n - marginal_n_log_n) / total
    information = 2 * entropy - joint_entropy
    record["JointEnergy"] = sum_lanes(weight * squares / (total * total))
    record["MaximumProbability"] = sum_lanes(weight * largest / total)
    record["JointEntropy"] = sum_lanes(weight * joint_entropy)
    record["Imc1"] = sum_lanes(weight * simd.where_greater(entropy, 0, (0 - information) / entropy, 0))
    imc2_squared = simd.where_greater(information, 0, 1 - simd.exp_lanes(-2 * information), 0)
    record["Imc2"] = sum_lanes(weight * simd.sqrt_lanes(imc2_squared))


@jit_helper
def _compute_mcc(matrix: _Matrix, work32: Array, work64: Array) -> Lanes:
    """Return the maximal correlation coefficient: the square root of the second eigenvalue of Q.

    Q is similar to the square of the symmetric matrix p(i, j) / sqrt(p(i) p(j)), which has the eigenvalue 1
    with the eigenvector sqrt(p). Once that component is subtracted, the coefficient is the spectral radius.
    """
    size, cell, normaliser = len(matrix.greys), 0, 1 / simd.sqrt_lanes(2 * matrix.count)
    for i in range(size):
        marginal = load_double(matrix.marginals, i)
        scale = simd.store_row(work64, i, simd.where_greater(marginal, 0, 1 / simd.sqrt_lanes(marginal), 0))
        root = simd.store_row(work64, size + i, marginal * scale * normaliser)
        simd.add_to_row(matrix.pairs, cell + i, load_double(matrix.pairs, cell + i))
        for j in range(i + 1):
            entry = load_double(matrix.pairs, cell) * scale * load_double(work64, j)
            simd.store_row(matrix.pairs, cell, entry - root * load_double(work64, size + j))
            cell += 1
    return compute_spectral_radius(matrix.pairs, size, work32, work64)
