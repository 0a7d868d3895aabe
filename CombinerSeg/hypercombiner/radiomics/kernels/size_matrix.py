"""The features that GLRLM, GLSZM and GLDM share. Each of them is a matrix of counts by grey and by size."""

import re
from typing import NamedTuple

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.families import FAMILIES
from hypercombiner.radiomics.kernels import simd
from hypercombiner.radiomics.kernels.simd import LANE_COUNT, Lanes, sum_lanes
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch
from hypercombiner.utils.jit import jit_helper, signed, unsigned

_FAMILY_TERMS = "Run|Length|Size|Zone|Area|Dependence"
GENERIC_NAMES = {
    name: re.sub(_FAMILY_TERMS, "", name).replace("Short", "Small").replace("Long", "Large")
    for name in FAMILIES["glrlm"] + FAMILIES["glszm"] + FAMILIES["gldm"]
}
"""The record field that holds each feature: that of ShortRunEmphasis is SmallEmphasis."""
GENERIC_FIELDS = tuple(sorted(set(GENERIC_NAMES.values())))


class SizeMatrix(NamedTuple):
    """Counts, as scalars or as rows of lanes, with accumulators that are reset to zero after each use."""

    counts: Array  # indexed by grey * stride + size
    stride: int
    greys: Array  # (cell,): the list of cells to summarise
    sizes: Array
    by_size: Array
    by_grey: Array
    small_by_grey: Array
    large_by_grey: Array

    @classmethod
    def for_batch(cls, batch: WindowBatch, max_size: int, *lane_shape: int) -> "SizeMatrix":
        grey_count, stride = len(batch.levels), max_size + 2
        # A window cannot occupy more cells than it has voxels, summed over the lanes.
        max_cell_count = min(grey_count * stride, LANE_COUNT * len(batch.n_log_n))
        counts = np.zeros((grey_count * stride, *lane_shape), np.float32 if lane_shape else np.int32)
        greys, sizes = np.empty((2, max_cell_count), np.uint32)
        by_size = np.zeros((stride, *lane_shape))
        return cls(counts, stride, greys, sizes, by_size, *np.zeros((3, grey_count, *lane_shape)))


@jit_helper
def summarise_items(
    batch: WindowBatch, matrix: SizeMatrix, greys: Array, sizes: Array, records: Array, window: int
) -> None:
    """Fill `records[window]` from a list of zones or voxels, each with a grey and a size."""
    cell_count, stride = unsigned(0), unsigned(matrix.stride)
    for item in range(len(greys)):
        grey, size = greys[item], sizes[item]
        count = matrix.counts[grey * stride + size]
        matrix.greys[cell_count], matrix.sizes[cell_count] = grey, size
        matrix.counts[grey * stride + size] = count + 1
        cell_count += unsigned(count == 0)
    lane_mask = simd.zeros_like(simd.load_double(matrix.counts, 0)) + 1
    summarise_cells(batch, matrix, signed(cell_count), lane_mask, records, window)
    for cell in range(cell_count):
        matrix.counts[matrix.greys[cell] * stride + matrix.sizes[cell]] = 0


@jit_helper
def summarise_cells(
    batch: WindowBatch, matrix: SizeMatrix, cell_count: int, lane_mask: Lanes, records: Array, window: int
) -> None:
    """Fill `records[window]` from the first `cell_count` cells, averaged over the lanes in `lane_mask`."""
    n_log_n = voxel_count = size_squares = zero = simd.zeros_like(lane_mask)
    for cell in range(cell_count):
        grey, size = matrix.greys[cell], matrix.sizes[cell]
        n, square = simd.load_double(matrix.counts, grey * matrix.stride + size), float(size) * size
        n_log_n += simd.look_up(batch.n_log_n, n)
        simd.add_to_row(matrix.by_size, size, n)
        simd.add_to_row(matrix.by_grey, grey, n)
        simd.add_to_row(matrix.small_by_grey, grey, n * (1 / square))
        simd.add_to_row(matrix.large_by_grey, grey, n * square)
    for size in matrix.sizes[:cell_count]:
        n = _pop_row(matrix.by_size, size)
        voxel_count += n * size
        size_squares += n * n

    count = grey_squares = offsets = offset_squares = small = large = low = high = zero
    small_low = small_high = large_low = large_high = zero
    # With offsets from a nearby level, the variance is a difference of exact sums.
    reference_level = batch.levels[matrix.greys[0]]
    for grey in range(len(batch.levels)):
        if batch.histograms[window, grey]:
            n = _pop_row(matrix.by_grey, grey)
            square, offset = batch.levels[grey] ** 2, batch.levels[grey] - reference_level
            small_sum, large_sum = _pop_row(matrix.small_by_grey, grey), _pop_row(matrix.large_by_grey, grey)
            count += n
            grey_squares += n * n
            offsets += n * offset
            offset_squares += n * (offset * offset)
            low += n * (1 / square)
            high += n * square
            small += small_sum
            small_low += small_sum * (1 / square)
            small_high += small_sum * square
            large += large_sum
            large_low += large_sum * (1 / square)
            large_high += large_sum * square

    record, lane_weight = records[window], lane_mask / sum_lanes(lane_mask)  # NaN if the mask is all zero.
    inverse = 1 / simd.where_greater(count, 0, count, 1)
    weight = lane_weight * inverse
    record["SmallEmphasis"], record["LargeEmphasis"] = sum_lanes(weight * small), sum_lanes(weight * large)
    record["LowGrayLevelEmphasis"] = sum_lanes(weight * low)
    record["HighGrayLevelEmphasis"] = sum_lanes(weight * high)
    record["SmallLowGrayLevelEmphasis"] = sum_lanes(weight * small_low)
    record["SmallHighGrayLevelEmphasis"] = sum_lanes(weight * small_high)
    record["LargeLowGrayLevelEmphasis"] = sum_lanes(weight * large_low)
    record["LargeHighGrayLevelEmphasis"] = sum_lanes(weight * large_high)
    record["GrayLevelNonUniformity"] = sum_lanes(weight * grey_squares)
    record["GrayLevelNonUniformityNormalized"] = sum_lanes(weight * inverse * grey_squares)
    record["NonUniformity"] = sum_lanes(weight * size_squares)
    record["NonUniformityNormalized"] = sum_lanes(weight * inverse * size_squares)
    record["GrayLevelVariance"] = sum_lanes(weight * inverse * (count * offset_squares - offsets * offsets))
    record["Variance"] = sum_lanes(weight * inverse * (count * large - voxel_count * voxel_count))
    record["Entropy"] = sum_lanes(weight * (simd.look_up(batch.n_log_n, count) - n_log_n))
    record["Percentage"] = sum_lanes(lane_weight * count / simd.where_greater(voxel_count, 0, voxel_count, 1))


@jit_helper
def _pop_row(sums: Array, row: int) -> Lanes:
    """Return a row of `sums` and reset it to zero."""
    value = simd.load_double(sums, row)
    simd.store_row(sums, row, 0)
    return value
