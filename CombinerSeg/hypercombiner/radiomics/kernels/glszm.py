"""Grey-level size zone matrix. A zone is a 26-connected set of voxels with one level.

A zone can split as the window moves, but a connected component within one plane cannot. So these in-plane
components, and the edges between those of adjacent planes, are found once, and each window only merges them.
"""

from typing import NamedTuple

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels.links import Links
from hypercombiner.radiomics.kernels.size_matrix import SizeMatrix, summarise_items
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch, get_changes
from hypercombiner.utils.jit import jit_helper, jit_kernel, signed, unsigned

_IN_PLANE_DIRECTION_COUNT = 4  # The first directions stay within one plane of the queue.


class _Components(NamedTuple):
    """In-plane connected components, numbered in queue order."""

    labels: Array  # (queue,): the component of each voxel
    greys: Array  # (component,)
    sizes: Array


def compute_features(batch: WindowBatch, links: Links, records: Array) -> None:
    labels = np.arange(batch.stops[-1], dtype=np.uint32)
    components = _Components(labels, np.empty_like(labels, np.uint16), np.zeros_like(labels))
    matrix = SizeMatrix.for_batch(batch, int((batch.stops - batch.starts).max()))
    _slide_window(batch, links, components, matrix, records)


@jit_kernel
def _slide_window(
    batch: WindowBatch, links: Links, components: _Components, matrix: SizeMatrix, records: Array
) -> None:
    parents, sizes = np.zeros(matrix.stride, np.uint32), np.zeros(matrix.stride, np.uint32)
    zone_greys, zone_sizes = np.zeros(matrix.stride, np.uint16), np.zeros(matrix.stride, np.uint32)
    edges = np.empty((2, signed(links.stops[-1])), np.uint32)
    sources, targets, last_target = edges[0], edges[1], np.zeros(len(components.sizes), np.uint32)
    component_stop = edge_start = edge_stop = 0
    for window in range(len(records)):
        entering = get_changes(links, window)[1]
        for link in entering:
            if links.directions[link] < _IN_PLANE_DIRECTION_COUNT:
                _merge_sets(components.labels, links.earlier[link], links.later[link])
        component_stop = _label_components(batch, components, get_changes(batch, window)[1], component_stop)
        for link in entering:
            source, target = components.labels[links.earlier[link]], components.labels[links.later[link]]
            if source != target:  # The link joins two planes.
                sources[edge_stop], targets[edge_stop] = source, target
                edge_stop += last_target[source] != target  # Drops most duplicates; the rest are harmless.
                last_target[source] = target

        first = components.labels[batch.starts[window]]
        while edge_start < edge_stop and sources[edge_start] < first:
            edge_start += 1
        greys, initial_sizes = components.greys[first:component_stop], components.sizes[first:component_stop]
        for component in range(len(greys)):
            parents[component], sizes[component] = component, initial_sizes[component]
        for edge in range(unsigned(edge_start), unsigned(edge_stop)):
            _merge_sets(parents, unsigned(sources[edge] - first), unsigned(targets[edge] - first))
        zone_count = unsigned(0)
        for reverse_index in range(len(greys)):
            component = unsigned(len(greys) - 1 - reverse_index)
            parent, size = parents[component], sizes[component]
            zone_greys[zone_count], zone_sizes[zone_count] = greys[component], size
            zone_count += unsigned(parent == component)
            sizes[parent] += size
        summarise_items(batch, matrix, zone_greys[:zone_count], zone_sizes, records, window)


@jit_helper
def _label_components(batch: WindowBatch, components: _Components, voxels: range, count: int) -> int:
    """Replace the union-find parent of each of `voxels` by its component. Return the new component count."""
    for voxel in voxels:
        parent, components.labels[voxel] = components.labels[voxel], count
        component = components.labels[voxel] = components.labels[parent]
        count += parent == voxel
        components.greys[component] = batch.greys[voxel]
        components.sizes[component] += 1
    return count


@jit_helper
def _merge_sets(parents: Array, first: int, second: int) -> None:
    """Merge two union-find sets with Rem's algorithm, which keeps `parents[index] <= index`."""
    while parents[first] != parents[second]:
        if parents[first] < parents[second]:
            first, second = second, first
        parents[first], old_parent = parents[second], parents[first]
        if old_parent == first:
            return
        first = old_parent
