"""Grey-level run length matrix: runs of one level along each of the 13 directions."""

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels import simd
from hypercombiner.radiomics.kernels.links import Links
from hypercombiner.radiomics.kernels.simd import DIRECTION_COUNT, LANE_COUNT, Lanes
from hypercombiner.radiomics.kernels.size_matrix import SizeMatrix, summarise_cells
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch, get_changes
from hypercombiner.utils.jit import jit_helper, jit_kernel, unsigned


def compute_features(batch: WindowBatch, links: Links, records: Array) -> None:
    _slide_window(batch, links, SizeMatrix.for_batch(batch, batch.max_width, LANE_COUNT), records)


@jit_kernel
def _slide_window(batch: WindowBatch, links: Links, matrix: SizeMatrix, records: Array) -> None:
    """Update the runs incrementally. A run grows at its tail and shrinks at its head: both store its size."""
    link_counts = np.zeros((len(batch.is_padding), LANE_COUNT), np.uint8)
    is_inside = np.zeros(len(batch.is_padding), np.uint8)
    # At grey * stride + n: the number of runs of that grey with at least n links.
    cumulative_counts = np.zeros((len(matrix.counts), LANE_COUNT), np.int32)
    lane_mask, stride = np.zeros((1, LANE_COUNT)), unsigned(matrix.stride)
    for window in range(len(records)):
        leaving, entering = get_changes(links, window)
        for link in leaving:
            voxel, direction = links.earlier[link], links.directions[link]
            head, offset = batch.positions[voxel], batch.neighbour_offsets[direction]
            count, link_counts[head, direction] = link_counts[head, direction], 0
            link_counts[unsigned(head + offset), direction] = count - 1
            link_counts[unsigned(head + count * offset), direction] = count - 1
            cumulative_counts[batch.greys[voxel] * stride + count, direction] -= 1
        for link in entering:
            voxel, direction = links.later[link], links.directions[link]
            tail, offset = batch.positions[voxel], batch.neighbour_offsets[direction]
            count = np.uint8(link_counts[unsigned(tail - offset), direction] + 1)
            link_counts[tail, direction] = link_counts[unsigned(tail - count * offset), direction] = count
            cumulative_counts[batch.greys[voxel] * stride + count, direction] += 1

        cell_count, total_links = _fill_matrix(cumulative_counts, batch.histograms[window], matrix)
        has_links = simd.store_row(lane_mask, 0, simd.where_greater(total_links, 0, 1, 0))
        if simd.sum_lanes(has_links) < DIRECTION_COUNT:
            positions = batch.positions[batch.starts[window] : batch.stops[window]]
            _fill_lane_mask(batch, positions, is_inside, lane_mask[0])
        summarise_cells(batch, matrix, cell_count, simd.load_double(lane_mask, 0), records, window)


@jit_helper
def _fill_matrix(cumulative_counts: Array, histogram: Array, matrix: SizeMatrix) -> tuple[int, Lanes]:
    """Fill `matrix`, and return its number of listed cells and the number of links in each direction."""
    cell_count, total_links = 0, simd.zeros_like(simd.load_single(cumulative_counts, 0))
    for grey in range(len(histogram)):
        if histogram[grey] == 0:
            continue
        first, size = grey * matrix.stride, 1
        links = runs = linked_runs = simd.load_single(cumulative_counts, first + 1)
        while simd.sum_lanes(runs) > 0:
            size += 1
            longer_runs = simd.load_single(cumulative_counts, first + size)
            matrix.greys[cell_count], matrix.sizes[cell_count] = grey, size
            cell_count += simd.sum_lanes(simd.store_row(matrix.counts, first + size, runs - longer_runs)) > 0
            links, runs = links + longer_runs, longer_runs
        simd.store_row(matrix.counts, first + 1, histogram[grey] - links - linked_runs)
        matrix.greys[cell_count], matrix.sizes[cell_count] = grey, 1
        cell_count += 1
        total_links += links
    return cell_count, total_links


@jit_helper
def _fill_lane_mask(batch: WindowBatch, positions: Array, is_inside: Array, lane_mask: Array) -> None:
    """Set `lane_mask` to 1 for each direction in which two voxels, adjacent or not, lie on one line."""
    for position in positions:
        is_inside[position] = 1
    for direction in range(DIRECTION_COUNT):
        lane_mask[direction] = _has_aligned_pair(batch, positions, is_inside, direction)
    for position in positions:
        is_inside[position] = 0


@jit_helper
def _has_aligned_pair(batch: WindowBatch, positions: Array, is_inside: Array, direction: int) -> bool:
    offset = batch.neighbour_offsets[direction]
    for position in positions:
        for distance in range(1, batch.max_width):
            if is_inside[position + distance * offset]:
                return True
            if batch.is_padding[position + distance * offset]:
                break
    return False
