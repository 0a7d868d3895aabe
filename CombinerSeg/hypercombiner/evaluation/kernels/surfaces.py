"""Surface extraction and surface distances. A surface is an ascending array of flat voxel indices."""

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.utils.jit import jit_helper, jit_kernel


@jit_kernel
def extract_surface(image: Array, shape: tuple[int, ...], voxels: Array, bitmask: int) -> Array:
    """Return the `voxels` that match `bitmask` in the flat `image` and have a face neighbour that does not.

    The border of `image` must be 0.
    """
    row_stride, slice_stride = shape[2], shape[1] * shape[2]
    surface, count = np.empty(len(voxels), np.int64), 0
    for voxel in voxels:
        if image[voxel] & bitmask and not (
            image[voxel - 1] & bitmask
            and image[voxel + 1] & bitmask
            and image[voxel - row_stride] & bitmask
            and image[voxel + row_stride] & bitmask
            and image[voxel - slice_stride] & bitmask
            and image[voxel + slice_stride] & bitmask
        ):
            surface[count] = voxel
            count += 1
    return surface[:count]


@jit_kernel
def compute_surface_distances(points: Array, surface: Array, shape: tuple[int, ...], spacing: Array) -> Array:
    """Return the distance in mm from each of `points` to the nearest voxel of `surface`.

    `points` holds (slice, row, column) indices, sorted by column and then by row. This is a separable
    distance transform that is evaluated only at `points`.
    """
    columns, rows, cursors, ends, first_lines = _index_lines(surface, shape)
    line_squares, slice_squares, distances = np.empty(len(ends)), np.empty(shape[0]), np.empty(len(points))
    last_row = last_column = -1
    for index in range(len(points)):
        slice_index, row, column = points[index, 0], points[index, 1], points[index, 2]
        if column != last_column:
            for line in range(len(ends)):
                i = cursors[line]
                while i + 1 < ends[line] and abs(columns[i + 1] - column) <= abs(columns[i] - column):
                    i += 1
                cursors[line], line_squares[line] = i, ((columns[i] - column) * spacing[2]) ** 2
        if column != last_column or row != last_row:
            for other in range(shape[0]):
                slice_squares[other] = -1
        last_row, last_column, best_square = row, column, np.inf
        for step in range(2 * shape[0]):  # Nearest slices first, so that most are never read.
            other = slice_index + (step + 1) // 2 * (1 if step % 2 else -1)
            axial_square = ((other - slice_index) * spacing[0]) ** 2
            if axial_square >= best_square:
                break
            if 0 <= other < shape[0]:
                if slice_squares[other] < 0:
                    nearest = np.inf
                    for line in range(first_lines[other], first_lines[other + 1]):
                        nearest = min(nearest, line_squares[line] + ((rows[line] - row) * spacing[1]) ** 2)
                    slice_squares[other] = nearest
                best_square = min(best_square, slice_squares[other] + axial_square)
        distances[index] = np.sqrt(best_square)
    return distances


@jit_helper
def _index_lines(surface: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array, Array, Array]:
    """Return each voxel's column; each occupied line's row, start and end; and each slice's first line."""
    columns, rows = np.empty(len(surface), np.int64), np.empty(len(surface), np.int64)
    starts, ends = np.empty(len(surface), np.int64), np.empty(len(surface), np.int64)
    first_lines = np.empty(shape[0] + 1, np.int64)
    count = next_slice = line_end = 0
    for index in range(len(surface)):
        if surface[index] >= line_end:
            line = surface[index] // shape[2]
            while next_slice <= line // shape[1]:
                first_lines[next_slice] = count
                next_slice += 1
            rows[count], starts[count], line_end = line % shape[1], index, (line + 1) * shape[2]
            count += 1
        columns[index], ends[count - 1] = surface[index] - line_end + shape[2], index + 1
    for slice_index in range(next_slice, len(first_lines)):
        first_lines[slice_index] = count
    return columns, rows, starts, ends[:count], first_lines
