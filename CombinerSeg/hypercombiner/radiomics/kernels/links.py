"""Links: pairs of adjacent voxels with the same grey. Runs, zones and dependences are all built from them."""

from typing import NamedTuple

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels.simd import DIRECTION_COUNT
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch, get_changes
from hypercombiner.utils.jit import jit_kernel, signed, unsigned


class Links(NamedTuple):
    """A queue of links. An entering plane appends its links to the previous plane, then those within it."""

    starts: Array  # (window,): the index of each window's first link
    stops: Array
    earlier: Array  # (link,): the two voxels, as indices into the voxel queue
    later: Array
    directions: Array


def find_links(batch: WindowBatch) -> Links:
    queue = np.empty((3, DIRECTION_COUNT * len(batch.greys)), np.uint32)
    links = Links(np.empty_like(batch.starts), np.empty_like(batch.stops), *queue)
    _fill_queue(batch, links)
    return links


@jit_kernel
def _fill_queue(batch: WindowBatch, links: Links) -> None:
    grey_at, voxel_at = np.zeros(len(batch.is_padding), np.uint16), np.zeros(len(batch.is_padding), np.uint32)
    start = stop = unsigned(0)
    for window in range(len(batch.starts)):
        leaving, entering = get_changes(batch, window)
        for position in batch.positions[leaving.start : leaving.stop]:
            grey_at[position] = 0
        while start < stop and links.earlier[start] < leaving.stop:
            start += unsigned(1)

        first = last = signed(entering.start)
        while first < entering.stop:
            plane_end = (batch.positions[first] // batch.plane_size + 1) * batch.plane_size
            while last < entering.stop and batch.positions[last] < plane_end:
                grey_at[batch.positions[last]], voxel_at[batch.positions[last]] = batch.greys[last], last
                last += 1
            positions, greys = batch.positions[first:last], batch.greys[first:last]
            for direction in range(DIRECTION_COUNT - 1, -1, -1):
                offset, first_link = batch.neighbour_offsets[direction], stop
                for index in range(len(positions)):
                    links.later[stop] = first + index
                    stop += unsigned(grey_at[unsigned(positions[index] - offset)] == greys[index])
                for link in range(first_link, stop):
                    links.earlier[link] = voxel_at[unsigned(batch.positions[links.later[link]] - offset)]
                    links.directions[link] = direction
            first = last
        links.starts[window], links.stops[window] = start, stop
