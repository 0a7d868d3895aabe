"""Convert a 2D mask to polygons that contain exactly its pixel centres."""

import numpy as np
from skimage.measure import find_contours

from hypercombiner.data.volume import Array

type Ring = list[tuple[float, float]]


def trace_polygons(mask: Array) -> list[Array]:
    """Return one (N, 2) polygon of (row, column) per 8-connected component, midway between pixel centres.

    A zero-width channel joins each hole to the enclosing polygon (DICOM's keyhole technique). Readers
    disagree on whether a nested polygon is a hole, but all of them leave a keyhole empty.
    """
    start, stop = np.argwhere(mask).min(axis=0), np.argwhere(mask).max(axis=0) + 1
    padded = np.pad(mask[start[0] : stop[0], start[1] : stop[1]], 1)
    polygons: list[Ring] = []
    polygon_by_vertex: dict[tuple[float, float], Ring] = {}
    # Go from top to bottom, so that whatever lies above a hole is already part of a polygon.
    for ring in sorted(map(_rotate_to_top_vertex, find_contours(padded, 0.5, fully_connected="high"))):
        row, column = int(ring[0][0]), int(ring[0][1])
        if padded[row, column]:  # The pixel above the ring is inside the mask, so the ring is a hole.
            entrance = (np.flatnonzero(~padded[:row, column])[-1] + 0.5, float(column))
            polygon = polygon_by_vertex[entrance]
            index = polygon.index(entrance)
            polygon[index:index] = [entrance, *ring, ring[0]]
        else:
            polygons.append(polygon := ring)
        polygon_by_vertex |= dict.fromkeys(ring, polygon)
    return [_remove_collinear_vertices(np.array(polygon)) + start - 1 for polygon in polygons]


def _rotate_to_top_vertex(closed_contour: Array) -> Ring:
    ring: Ring = list(map(tuple, closed_contour[:-1].tolist()))
    top = ring.index(min(ring))
    return ring[top:] + ring[:top]


def _remove_collinear_vertices(ring: Array) -> Array:
    direction = np.sign(np.roll(ring, -1, axis=0) - ring)  # Exact, as edges run at multiples of 45 degrees.
    return np.asarray(ring[(direction != np.roll(direction, 1, axis=0)).any(axis=1)])
