import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy import ndimage

from hypercombiner.reporting.export.contours import trace_polygons


@given(st.integers(0, 10_000), st.floats(0.05, 0.95))
def test_each_component_is_one_polygon_that_contains_exactly_its_pixel_centres(seed, density):
    mask = np.random.default_rng(seed).random((17, 23)) < density
    components, component_count = ndimage.label(mask, np.ones((3, 3)))
    polygons = trace_polygons(mask)
    assert len(polygons) == component_count
    offset = np.array([1e-3, 2e-3])  # Moves the centres off the zero-width keyhole channels.
    centres = np.argwhere(np.ones_like(mask)) + offset
    for polygon in polygons:
        inside = Path(polygon).contains_points(centres).reshape(mask.shape)
        assert np.array_equal(inside, components == components[inside][0])
        # The shoelace formula. A hole with the same winding direction as its outline would add to the area.
        rows, columns = polygon.T
        area = abs(np.sum(rows * np.roll(columns, 1) - columns * np.roll(rows, 1))) / 2
        assert inside.sum() - 0.5 <= area < 2 * inside.sum()
