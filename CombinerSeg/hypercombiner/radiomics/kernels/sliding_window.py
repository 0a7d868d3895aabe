"""The sliding window that all feature families share.

Voxels enter and leave a window in the same order, so each window is a contiguous range of one queue. A step
along an image row removes one plane from the head of the queue and appends one to its tail. Any other move
replaces all planes.

Each voxel also has a position: its flat index in a frame, padded by one voxel, that holds all windows of the
row. Positions increase along the queue, so an entering voxel is adjacent only to its 13 earlier neighbours,
and a leaving voxel only to its 13 later ones. Pairs, runs and neighbourhoods therefore end at the window's
border without a bounds check.

A "grey" is the 1-based rank of a grey level among the levels that occur in the image. Grey 0 means no voxel.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels.simd import DIRECTION_COUNT
from hypercombiner.utils.jit import jit_helper, jit_kernel, unsigned

# Batches are small enough to fit in the CPU cache and to be distributed evenly among threads.
_BATCH_QUEUE_LENGTH, _BATCH_WINDOW_COUNT = 200_000, 4096


class WindowBatch(NamedTuple):
    """A batch of windows, stored as ranges of one queue of voxels."""

    starts: Array  # (window,): the queue index of each window's first voxel
    stops: Array
    histograms: Array  # (window, grey)
    values: Array  # (queue,): intensities
    greys: Array  # (queue,)
    positions: Array  # (queue,): flat indices into the frame
    is_padding: Array  # the flattened frame
    plane_size: int  # the number of positions in one plane of the frame
    neighbour_offsets: Array  # (direction,): from a position to its later neighbours
    levels: Array  # (grey,): the grey level of each grey
    max_width: int  # the longest side of a window, in voxels
    n_log_n: Array  # n log2(n), for n up to twice the voxel count of a full window


class BinnedImage(NamedTuple):
    """An image with its greys, which are 0 at voxels that no window may include."""

    values: Array
    greys: Array
    levels: Array
    radius: int

    @property
    def window_shape(self) -> Array:
        return np.minimum(2 * self.radius + 1, self.greys.shape)

    def split_centres(self, centres: Array) -> Iterator[slice]:
        """Split window centres, of shape (n, 3) and in C order, into batches of about equal cost."""
        depth, height, width = self.window_shape
        steps = np.diff(centres, axis=0, prepend=centres[:1])
        new_planes = np.where(steps[:, :2].any(axis=1), width, np.minimum(steps[:, 2], width))
        costs = np.maximum(new_planes * depth * height / _BATCH_QUEUE_LENGTH, 1 / _BATCH_WINDOW_COUNT)
        boundaries = np.flatnonzero(np.diff(np.cumsum(costs).astype(int))) + 1
        return itertools.starmap(slice, itertools.pairwise([0, *boundaries, len(centres)]))

    def build_batch(self, centres: Array) -> WindowBatch:
        """Build the queue of the windows around `centres`, of shape (n, 3) and in C order."""
        low = np.maximum(centres - self.radius, 0)
        high = np.minimum(centres + self.radius + 1, self.greys.shape)
        # If a window is in the same row as the previous one, only the planes beyond that one enter.
        is_same_row = (centres[1:, :2] == centres[:-1, :2]).all(axis=1)
        first_new = np.maximum(low[:, 2], np.append(0, is_same_row * high[:-1, 2]))
        capacity = ((high - low)[:, :2].prod(axis=1) * (high[:, 2] - first_new)).sum() + 1

        frame = np.pad(np.zeros((self.greys.shape[2], *self.window_shape[:2]), bool), 1, constant_values=True)
        directions = np.array(list(itertools.product((-1, 0, 1), repeat=3))[DIRECTION_COUNT + 1 :])
        counts = np.arange(2 * self.window_shape.prod() + 1)
        batch = WindowBatch(
            starts=np.empty(len(centres), np.uintp),
            stops=np.empty(len(centres), np.uintp),
            histograms=np.zeros((len(centres), len(self.levels)), np.int32),
            values=np.empty(capacity),
            greys=np.empty(capacity, np.uint16),
            positions=np.empty(capacity, np.uint32),
            is_padding=frame.ravel(),
            plane_size=frame.strides[0],
            neighbour_offsets=directions @ frame.strides,
            levels=self.levels,
            max_width=int(self.window_shape.max()),
            n_log_n=xlogy(counts, counts) / np.log(2),
        )
        _fill_queue(batch, self.values, self.greys, low, high, first_new, frame.strides[1])
        return batch


@jit_kernel
def _fill_queue(
    batch: WindowBatch, values: Array, greys: Array, low: Array, high: Array, first_new: Array, row_size: int
) -> None:
    start = stop = 0
    for window in range(len(low)):
        histogram = batch.histograms[window]
        if first_new[window] == low[window, 2]:  # No plane is shared with the previous window.
            start = stop
        else:
            for grey in range(len(histogram)):
                histogram[grey] = batch.histograms[window - 1, grey]
            while batch.positions[start] < (low[window, 2] + 1) * batch.plane_size and start < stop:
                histogram[batch.greys[start]] -= 1
                start += 1
        for x in range(first_new[window], high[window, 2]):
            for z in range(low[window, 0], high[window, 0]):
                offset = (x + 1) * batch.plane_size + (z - low[window, 0] + 1) * row_size + 1 - low[window, 1]
                for y in range(low[window, 1], high[window, 1]):
                    if greys[z, y, x]:
                        batch.values[stop], batch.greys[stop] = values[z, y, x], greys[z, y, x]
                        batch.positions[stop] = offset + y
                        histogram[greys[z, y, x]] += 1
                        stop += 1
        batch.starts[window], batch.stops[window] = start, stop


@jit_helper
def get_changes(queue: Any, window: int) -> tuple[range, range]:
    """Return the ranges of a voxel or link queue that leave and enter between `window - 1` and `window`."""
    start = queue.starts[window - 1] if window else unsigned(0)
    stop = queue.stops[window - 1] if window else unsigned(0)
    return range(start, queue.starts[window]), range(stop, queue.stops[window])


@jit_helper
def list_occupied_greys(histogram: Array, buffer: Array) -> Array:
    """Return the greys with a nonzero count in ascending order, as a view of `buffer`."""
    count = 0
    for grey in range(len(histogram)):
        buffer[count] = grey
        count += histogram[grey] > 0
    return buffer[:count]
