"""Quantiles of a window without a full sort: a counting sort by grey, then quickselect within one grey."""

from hypercombiner.data.volume import Array
from hypercombiner.utils.jit import jit_helper, unsigned


@jit_helper
def group_by_grey(
    values: Array, greys: Array, histogram: Array, grouped: Array, ends: Array, ranks: Array
) -> None:
    """Fill `grouped` with `values` in order of grey, and `ends` with the end index of each grey's group."""
    start = 0
    for grey in range(len(histogram)):
        ends[grey] = start
        start += histogram[grey]
    for index in range(len(values)):  # Two loops, so that no store address has to wait for a count.
        ranks[index] = ends[greys[index]]
        ends[greys[index]] = ranks[index] + 1
    for index in range(len(values)):
        grouped[ranks[index]] = values[index]


@jit_helper
def find_quantile(grouped: Array, ends: Array, fraction: float) -> float:
    """Interpolate from the nearer value as numpy does: the last bit decides which voxels count as robust."""
    position = (ends[-1] - 1) * fraction
    rank = int(position)
    weight, grey = position - rank, 1
    while ends[grey] <= rank:
        grey += 1
    below = _select_rank(grouped, ends[grey - 1], ends[grey], rank)
    if weight == 0:
        return below
    while ends[grey] <= rank + 1:
        grey += 1
    above = float(grouped[rank + 1])
    for index in range(unsigned(rank + 2), unsigned(ends[grey])):
        above = min(above, grouped[index])
    return float(below + (above - below) * weight if weight < 0.5 else above - (above - below) * (1 - weight))


@jit_helper
def _select_rank(values: Array, start: int, stop: int, rank: int) -> float:
    """Partition `values[start:stop]` around the value whose sorted index is `rank`, and return that value."""
    while True:
        pivot = float(values[(start + stop) // 2])
        boundary = _partition_values(values, start, stop, pivot, False)
        if rank < boundary:
            stop = boundary
            continue
        start = _partition_values(values, boundary, stop, pivot, True)
        if rank < start:
            return pivot


@jit_helper
def _partition_values(values: Array, start: int, stop: int, pivot: float, include_equal: bool) -> int:
    """Move the values below `pivot` to the front without branching, and return the index after them."""
    for index in range(unsigned(start), unsigned(stop)):
        value = values[index]
        values[index], values[unsigned(start)] = values[unsigned(start)], value
        start += value <= pivot if include_equal else value < pivot
    return start
