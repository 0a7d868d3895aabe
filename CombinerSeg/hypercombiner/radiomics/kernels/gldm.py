"""Grey-level dependence matrix. A voxel's dependence is 1 plus the number of neighbours with its level."""

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels.links import Links
from hypercombiner.radiomics.kernels.simd import DIRECTION_COUNT
from hypercombiner.radiomics.kernels.size_matrix import SizeMatrix, summarise_items
from hypercombiner.radiomics.kernels.sliding_window import WindowBatch, get_changes
from hypercombiner.utils.jit import jit_kernel


def compute_features(batch: WindowBatch, links: Links, records: Array) -> None:
    dependences = np.ones(len(batch.greys), np.uint32)
    _slide_window(batch, links, dependences, SizeMatrix.for_batch(batch, 2 * DIRECTION_COUNT + 1), records)


@jit_kernel
def _slide_window(batch: WindowBatch, links: Links, sizes: Array, matrix: SizeMatrix, records: Array) -> None:
    for window in range(len(records)):
        leaving, entering = get_changes(links, window)
        for link in leaving:
            sizes[links.later[link]] -= 1
        for link in entering:
            sizes[links.earlier[link]] += 1
            sizes[links.later[link]] += 1
        voxels = slice(batch.starts[window], batch.stops[window])
        summarise_items(batch, matrix, batch.greys[voxels], sizes[voxels], records, window)
