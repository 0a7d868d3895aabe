"""Labelling and measurement of lesions, which are the connected components of a thresholded map."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from hypercombiner.data.modalities import ZONES
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Grid
from hypercombiner.postprocessing.sectors import SectorMap

CONNECTIVITY = np.ones((3, 3, 3), bool)
MIN_CROSSING_FRACTION = 0.2
MIN_SECTOR_FRACTION = 0.1
MIN_HULL_POINT_COUNT = 100


@dataclass(frozen=True)
class Lesion:
    """A lesion's entry in `report.json`. Sides are the patient's, and positions are in LPS mm."""

    label: int
    side: str
    crosses_midline: bool
    zone: str
    volume_ml: float
    largest_diameter_mm: float
    axial_diameter_mm: float
    share_outside_gland: float
    confidence: float
    """The highest probability in the lesion."""
    evidence: dict[str, float]
    """The mean of each input's evidence over the lesion."""
    centre_lps_mm: tuple[float, ...]
    peak_lps_mm: tuple[float, ...]
    flags: tuple[str, ...] = ()
    """The warnings that apply to the lesion."""
    significance: float | None = None
    significance_note: str | None = "No classifier was run."
    """The reason that there is no significance, or a warning about it."""
    significance_lps_mm: tuple[float, ...] | None = None
    """The point that was scored."""
    sector: str = ""
    """The PI-RADS sector on its side and in its zone that contains most of it, such as `left mid PZpl`."""
    sectors: dict[str, float] = field(default_factory=dict)
    """The fraction of the lesion in `sector`, and in each other sector that contains at least 10% of it."""


def label_lesions(region: Region, probability: Array, threshold: float, min_volume_ml: float) -> Array:
    """Label the 26-connected components at or above `threshold`, by decreasing confidence and then size."""
    positive = np.flatnonzero(probability >= threshold)
    components = _label_components(region.get_indices(positive).T)
    min_size = compute_min_voxel_count(min_volume_ml, region.zones.grid)
    return _rank_components(positive, components, probability, min_size)


def compute_min_voxel_count(min_volume_ml: float, grid: Grid) -> float:
    """Convert a minimum volume to voxels, with a tolerance for rounding in the file's voxel size."""
    return min_volume_ml / grid.voxel_ml - 1e-4


def label_outlines(region: Region, outlines: Array, probability: Array) -> Array:
    """Label the connected components of each nonzero value in `outlines`, ordered as in `label_lesions`."""
    positive = np.flatnonzero(outlines)
    values, components = outlines[positive].astype(int), np.zeros(len(positive), int)
    for (members,) in ndimage.value_indices(values).values() if values.size else ():
        components[members] = components.max() + _label_components(region.get_indices(positive[members]).T)
    return _rank_components(positive, components, probability, 1)


def _rank_components(positive: Array, components: Array, probability: Array, min_size: float) -> Array:
    labels = np.zeros(len(probability), np.uint16)
    sizes = np.bincount(components)
    peaks = np.zeros(len(sizes), probability.dtype)
    np.maximum.at(peaks, components, probability[positive])
    order = np.lexsort((-sizes, -peaks.round(3)))
    retained = order[sizes[order] >= max(min_size, 1)]
    numbers = np.zeros(len(sizes), np.uint16)
    numbers[retained] = np.arange(1, len(retained) + 1)
    labels[positive] = numbers[components]
    return labels


def _label_components(indices: Array) -> Array:
    """Return the component of each voxel in `indices` (3, n), collapsing runs of empty planes for speed."""
    if not indices.size:
        return np.zeros(0, int)
    packed = []
    for axis in indices:
        occupied = np.bincount(axis) > 0
        packed.append((np.cumsum(occupied | np.roll(occupied, 1)) - 1)[axis])
    mask = np.zeros([axis.max() + 1 for axis in packed], bool)
    mask[tuple(packed)] = True
    return np.asarray(ndimage.label(mask, CONNECTIVITY)[0][tuple(packed)])


def measure_lesions(
    region: Region,
    labels: Array,
    probability: Array,
    evidence: Mapping[str, Array],
    flags: Mapping[str, Array],
) -> list[Lesion]:
    """Measure each label, in order. Every array has one value per region voxel."""
    if not labels.any():
        return []
    grid = region.zones.grid
    sector_map, memberships = SectorMap(region.zones), region.memberships
    lesions = []
    for label, (members,) in sorted(ndimage.value_indices(labels, ignore_value=0).items()):
        indices = region.get_indices(members)
        positions = grid.to_positions(indices)
        fractions = sector_map.compute_fractions(positions, memberships[members])
        left = round(sum(fraction for sector, fraction in fractions.items() if sector.side == "left"), 9)
        side = "left" if left > 0.5 else "right"
        zone = ZONES[int(np.bincount(memberships[members]).argmax())]
        main = max(fractions, key=lambda sector: (sector.side == side, sector.zone == zone))
        sectors = {str(s): part for s, part in fractions.items() if part >= MIN_SECTOR_FRACTION or s == main}
        largest, axial = measure_diameters(indices, grid)
        lesion = Lesion(
            label=int(label),
            side=side,
            crosses_midline=bool(min(left, 1 - left) >= MIN_CROSSING_FRACTION),
            zone=zone,
            volume_ml=len(members) * grid.voxel_ml,
            largest_diameter_mm=largest,
            axial_diameter_mm=axial,
            share_outside_gland=float(np.mean(region.zones.array[tuple(indices.T)] == 0)),
            confidence=float(probability[members].max()),
            evidence={name: float(values[members].mean()) for name, values in evidence.items()},
            centre_lps_mm=tuple(positions.mean(axis=0).tolist()),
            peak_lps_mm=tuple(positions[probability[members].argmax()].tolist()),
            flags=tuple(text for text, mask in flags.items() if mask[members].any()),
            sector=str(main),
            sectors=sectors,
        )
        lesions.append(lesion)
    return lesions


def measure_diameters(indices: Array, grid: Grid) -> tuple[float, float]:
    """Return the 3D and in-slice diameters in mm: the largest distance between voxels, plus one pixel."""
    indices = indices[np.lexsort(indices.T[::-1])]
    new_row = np.diff(indices[:, :2], axis=0, prepend=-1).any(axis=1)
    ends = indices[new_row | np.roll(new_row, -1)]  # Only the ends of a row can be extreme points.
    slices = np.split(ends, np.flatnonzero(np.diff(ends[:, 0])) + 1)
    hulls = [grid.to_positions(voxels[_find_hull(voxels[:, 1:])]) for voxels in slices]
    points, pixel_mm = np.concatenate(hulls), float(grid.spacing[1:].mean())
    return _measure_span(points[_find_hull(points)]) + pixel_mm, max(map(_measure_span, hulls)) + pixel_mm


def _find_hull(points: Array) -> Array | slice:
    """Return the indices of the convex hull's vertices, or of all points if there are too few to benefit."""
    if len(points) <= MIN_HULL_POINT_COUNT:
        return slice(None)
    from scipy.spatial import ConvexHull

    return np.asarray(ConvexHull(points, qhull_options="QJ").vertices)  # QJ accepts coplanar points.


def _measure_span(points: Array) -> float:
    points = points - points[0]
    squares = (points**2).sum(axis=1)
    return float(np.sqrt((squares[:, None] + squares - 2 * points @ points.T).max()))
