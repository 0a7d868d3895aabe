"""Connected-component labelling of a probability map at many thresholds.

The voxels form one list in scan order, with a gap entry wherever an image row is interrupted. A lesion is
then a few runs of that list, so a rule that predicts the whole gland costs little more than any other.
"""

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.utils.jit import jit_helper, jit_kernel, signed, unsigned

LINE, COLUMN, BIN_1_COUNT, TRUTH_COUNT = range(4)
"""The columns of `scan`, which has one row per voxel. A line is an image row, numbered across slices.
The counts are of the preceding voxels that are in bin 1, and in a true lesion."""


@jit_kernel
def find_lesions(
    probability: Array,
    thresholds: Array,
    min_size: float,
    indices: Array,
    scan: Array,
    slice_height: int,
    bins: Array,
    bin_count: int,
    mask: Array,
) -> list[tuple[Array, Array]]:
    """Find the 26-connected lesions of at least `min_size` voxels at each of the ascending `thresholds`.

    `indices` maps each listed voxel to its entry in `probability`, and is negative for a gap. `bins` assigns
    each voxel to a histogram bin; bins 0 and 1 are the two zones outside the true lesions. Unless `mask` is
    empty, the lesions' voxels are set in it. Return, per threshold, each lesion's peak probability and its
    histogram, (lesion, bin).
    """
    values, max_runs = np.empty(len(indices), np.float32), len(indices) // 2 + 1
    for voxel in range(len(indices)):
        values[voxel] = probability[unsigned(indices[voxel])] if indices[voxel] >= 0 else np.float32(-1)
    runs, next_runs = np.empty((max_runs, 2), np.int32), np.empty((max_runs, 2), np.int32)
    ranges, next_ranges = np.empty((max_runs, 2), np.float32), np.empty((max_runs, 2), np.float32)
    runs[0, 0], runs[0, 1], ranges[0, 0], ranges[0, 1], run_count = 0, len(values), -1, 1, signed(1)
    first_runs, results = np.empty(scan[-1, LINE] + 2, np.int32), []
    for threshold in thresholds:
        run_count = _split_runs(values, threshold, runs[:run_count], ranges, next_runs, next_ranges)
        runs, next_runs, ranges, next_ranges = next_runs, runs, next_ranges, ranges
        labels = _connect_runs(runs[:run_count], scan, slice_height, first_runs)
        lesion_count = _label_runs(labels, runs, min_size)
        peaks, histograms = np.zeros(lesion_count, np.float32), np.zeros((lesion_count, bin_count), np.int32)
        for run in range(run_count):
            lesion, start, stop = labels[run], unsigned(runs[run, 0]), unsigned(runs[run, 1])
            if lesion < 0:
                continue
            peaks[lesion] = max(peaks[lesion], ranges[run, 1])
            if scan[stop, TRUTH_COUNT] > scan[start, TRUTH_COUNT]:
                for voxel in range(start, stop):
                    histograms[lesion, bins[voxel]] += 1
            else:
                bin_1_count = scan[stop, BIN_1_COUNT] - scan[start, BIN_1_COUNT]
                histograms[lesion, 0] += runs[run, 1] - runs[run, 0] - bin_1_count
                histograms[lesion, 1] += bin_1_count
            if len(mask):
                for voxel in range(start, stop):
                    mask[voxel] = True
        results.append((peaks, histograms))
    return results


@jit_helper
def _split_runs(
    values: Array, threshold: float, runs: Array, ranges: Array, new_runs: Array, new_ranges: Array
) -> int:
    """Write the runs at a higher `threshold`, and their value ranges. Return the number of runs.

    Only runs whose range contains `threshold` are scanned.
    """
    count, one = 0, unsigned(1)
    for run in range(len(runs)):
        index, stop = unsigned(runs[run, 0]), unsigned(runs[run, 1])
        low, high = ranges[run, 0], ranges[run, 1]
        if low >= threshold:
            new_runs[count, 0], new_runs[count, 1] = index, stop
            new_ranges[count, 0], new_ranges[count, 1] = low, high
            count += 1
        elif high >= threshold:
            while index < stop:
                if values[index] >= threshold:
                    new_runs[count, 0], low, high = index, values[index], values[index]
                    while index < stop and values[index] >= threshold:
                        low, high = min(low, values[index]), max(high, values[index])
                        index += one
                    new_runs[count, 1], new_ranges[count, 0], new_ranges[count, 1] = index, low, high
                    count += 1
                index += one
    return count


@jit_helper
def _connect_runs(runs: Array, scan: Array, slice_height: int, first_runs: Array) -> Array:
    """Return each run's union-find parent: an earlier run of the same lesion, or the run itself.

    `first_runs` is a work buffer for the first run of each line.
    """
    parents, extents = np.empty(len(runs), np.int32), np.empty((len(runs), 2), np.int32)
    next_line = 0
    for run in range(len(runs)):
        line, left = scan[runs[run, 0], LINE], scan[runs[run, 0], COLUMN]
        right, root = left + runs[run, 1] - runs[run, 0], run
        parents[run], extents[run, 0], extents[run, 1] = run, left, right
        while next_line <= line:
            first_runs[next_line] = run
            next_line += 1
        # The neighbours are in the previous line, and in three lines of the previous slice.
        for first_line, line_count in ((line - 1, 1), (line - slice_height - 1, 3)):
            start, stop = first_runs[first_line], first_runs[first_line + line_count]
            for neighbour in range(unsigned(start), unsigned(stop)):
                if (extents[neighbour, 0] <= right) & (left <= extents[neighbour, 1]):
                    other_root = parents[neighbour]
                    while parents[other_root] != other_root:
                        parents[other_root] = parents[parents[other_root]]
                        other_root = parents[other_root]
                    parents[max(root, other_root)] = min(root, other_root)
                    root = min(root, other_root)
    return parents


@jit_helper
def _label_runs(parents: Array, runs: Array, min_size: float) -> int:
    """Replace each run's parent by its lesion index, or -1 below `min_size`. Return the lesion count."""
    sizes, count = np.zeros(len(parents), np.int32), 0
    for run in range(len(parents)):
        parents[run] = parents[parents[run]]  # A parent precedes its children, so it points at its root.
        sizes[parents[run]] += runs[run, 1] - runs[run, 0]
    for run in range(len(parents)):
        if parents[run] != run:
            parents[run] = parents[parents[run]]
        elif sizes[run] >= min_size:
            parents[run] = count
            count += 1
        else:
            parents[run] = -1
    return count
