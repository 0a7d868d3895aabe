import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.sr.codedict import codes

from hypercombiner.data.region import Region
from hypercombiner.postprocessing.lesions import measure_lesions
from hypercombiner.postprocessing.sectors import SectorMap
from hypercombiner.reporting.export.structures import get_sector_code
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes

OFFSETS = {  # Lateral and posterior offsets from the gland's centre, in mm.
    "PZa": (18, -7),
    "PZpl": (16, 9),
    "PZpm": (5, 16),
    "TZa": (6, -4),
    "TZp": (8, 4),
    "AS": (4, -15),
}
LEVELS = {"apex": -12, "mid": 0, "base": 12}
SECTOR_POSITIONS = {
    f"{side} {level} {part}": (sign * x, y, z)
    for side, sign in [("left", 1), ("right", -1)]
    for level, z in LEVELS.items()
    for part, (x, y) in (OFFSETS | ({"CZ": (4, 12)} if level == "base" else {})).items()
}


def make_gland():
    """Return a cylinder of 44 x 40 x 36 mm around the origin, with a U-shaped peripheral zone."""
    z, y, x = np.ogrid[-21:21:15j, -25:25:51j, -25:25:51j]
    zones = (((x / 22) ** 2 + (y / 20) ** 2 < 1) & (z > -18) & (z <= 18)).astype(np.uint8)
    zones[((x / 13) ** 2 + ((y + 5) / 19) ** 2 < 1) & (zones > 0)] = 2
    return move_volume(make_axial_volume(zones), shift=(-25, -25, -21))


def measure_lesions_at(zones, lesion_positions):
    region = Region.from_zones(zones, 4)
    labels = np.zeros(len(region.voxels), np.uint16)
    for label, positions in enumerate(lesion_positions, start=1):
        labels[[region.find_voxel(position)[1] for position in positions]] = label
    return measure_lesions(region, labels, np.ones(len(labels)), {}, {})


@given(
    st.sampled_from(LAYOUTS),
    st.tuples(st.floats(-25, 25), st.floats(-8, 8), st.floats(-8, 8)),
    st.tuples(*[st.floats(-200, 200)] * 3),
)
def test_sectors_are_in_patient_space_for_any_rotation_and_axis_order(layout, tilt, shift):
    gland = make_gland()
    rotated = move_volume(gland, tilt, shift)
    lesion_positions = [
        [rotated.grid.to_positions(gland.grid.to_indices(position))] for position in SECTOR_POSITIONS.values()
    ]
    lesions = measure_lesions_at(reorder_axes(rotated, *layout), lesion_positions)
    assert [lesion.sector for lesion in lesions] == list(SECTOR_POSITIONS)
    assert [lesion.side for lesion in lesions] == [name.split()[0] for name in SECTOR_POSITIONS]


def test_each_sector_has_the_matching_dicom_code():
    terms = {
        "apex": ["apical"],
        "mid": ["middle"],
        "base": ["basal"],
        "PZa": ["anterior", "peripheral"],
        "PZpl": ["posterolateral", "peripheral"],
        "PZpm": ["posteromedial", "peripheral"],
        "TZa": ["anterior", "transition"],
        "TZp": ["posterior", "transition"],
        "AS": ["stroma"],
    }
    for name in SECTOR_POSITIONS:
        side, level, part = name.split()
        expected = {side, *(["central"] if part == "CZ" else terms[level] + terms[part])}
        assert expected <= set(get_sector_code(name).meaning.lower().split())
    unused = {
        code.meaning.lower()
        for code in set(codes.CID6304.concepts.values()) - set(map(get_sector_code, SECTOR_POSITIONS))
    }
    assert unused == {"left seminal vesicle", "right seminal vesicle", "male external urethral sphincter"}


def test_a_lesion_lists_its_sectors_and_its_main_sector_is_on_its_side():
    right = [(-5, 16, 0), (-6, 16, 0), (-7, 16, 0), (-8, 16, 0), (-4, 16, 0)]
    left = [(5, 16, 0), (6, 16, 0), (7, 16, 0), (16, 9, 0), (17, 9, 0), (16, 9, 12)]
    (lesion,) = measure_lesions_at(make_gland(), [right + left])
    assert (lesion.side, lesion.crosses_midline, lesion.sector) == ("left", True, "left mid PZpm")
    assert lesion.sectors == pytest.approx(
        {"right mid PZpm": 5 / 11, "left mid PZpm": 3 / 11, "left mid PZpl": 2 / 11}
    )


def test_beyond_the_gland_the_nearest_level_applies():
    sectors = SectorMap(make_gland())
    assert [
        str(sector) for sector in sectors.compute_fractions(np.array([[5, 30, 60], [-30, 9, -60]]), 1)
    ] == [
        "right apex PZpl",
        "left base PZpm",
    ]
