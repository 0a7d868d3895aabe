"""Neighbourhood grey-tone difference matrix: the distance of each level from the mean of its neighbours."""

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels.simd import DIRECTION_COUNT
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch, get_changes, list_occupied_greys
from hypercombiner.utils.jit import jit_helper, jit_kernel, unsigned

_UNIFORM_COARSENESS = 1e6
_COUNT_BITS = 5  # A packed sum holds a voxel count in its low bits, and the sum of their levels above them.
_RECIPROCALS = 1 / np.maximum(np.arange(2 * DIRECTION_COUNT + 1), 1)


def compute_features(batch: WindowBatch, records: Array) -> None:
    _slide_window(batch, batch.levels.astype(np.int32) << _COUNT_BITS | 1, records)


@jit_kernel
def _slide_window(batch: WindowBatch, packed_levels: Array, records: Array) -> None:
    frame, packed_sums = np.zeros(len(batch.is_padding), np.int32), np.zeros(len(batch.is_padding), np.int32)
    differences, buffer = np.zeros(len(batch.levels)), np.zeros(len(batch.levels), np.int32)
    for window in range(len(records)):
        leaving, entering = get_changes(batch, window)
        for voxel in leaving:
            position = batch.positions[voxel]
            packed_level, frame[position] = frame[position], 0
            for direction in range(DIRECTION_COUNT):
                packed_sums[unsigned(position + batch.neighbour_offsets[direction])] -= packed_level
        for voxel in entering:
            position, packed_level, packed_sum = batch.positions[voxel], packed_levels[batch.greys[voxel]], 0
            for direction in range(DIRECTION_COUNT):
                neighbour = unsigned(position - batch.neighbour_offsets[direction])
                packed_sums[neighbour] += packed_level  # If empty, it is overwritten when a voxel enters.
                packed_sum += frame[neighbour]
            frame[position], packed_sums[position] = packed_level, packed_sum

        differences[:] = 0
        for voxel in range(leaving.stop, entering.stop):
            position, grey = batch.positions[voxel], batch.greys[voxel]
            level, level_sum = frame[position] >> _COUNT_BITS, packed_sums[position] >> _COUNT_BITS
            neighbour_count = packed_sums[position] & (1 << _COUNT_BITS) - 1
            differences[grey] += abs(level * neighbour_count - level_sum) * _RECIPROCALS[neighbour_count]
        counts = batch.histograms[window]
        _fill_record(batch.levels, list_occupied_greys(counts, buffer), counts, differences, records[window])


@jit_helper
def _fill_record(levels: Array, greys: Array, counts: Array, differences: Array, record: Array) -> None:
    """Compute the features of one window from counts, not probabilities, with each pair of levels once."""
    voxel_count = total = weighted_total = spread = imbalance = complexity = strength = 0.0
    for index, i in enumerate(greys):
        voxel_count += counts[i]
        total += differences[i]
        weighted_total += counts[i] * differences[i]
        for j in greys[:index]:
            gap, count_sum = levels[i] - levels[j], counts[i] + counts[j]
            spread += gap * gap * counts[i] * counts[j]
            imbalance += abs(levels[i] * counts[i] - levels[j] * counts[j])
            complexity += gap * (counts[i] * differences[i] + counts[j] * differences[j]) / count_sum
            strength += gap * gap * count_sum
    pairs = len(greys) * (len(greys) - 1) / 2
    record["Coarseness"] = voxel_count / weighted_total if weighted_total else _UNIFORM_COARSENESS
    record["Contrast"] = spread * total / (pairs * voxel_count * voxel_count * voxel_count) if pairs else 0
    record["Busyness"] = weighted_total / (2 * imbalance) if imbalance else 0
    record["Complexity"] = 2 * complexity / voxel_count
    record["Strength"] = 2 * strength / (voxel_count * total) if total else 0
