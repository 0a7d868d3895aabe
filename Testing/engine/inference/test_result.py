import json

import numpy as np
import pytest

from hypercombiner.data.volume import Volume
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.result import OUTSIDE_REGION_NOTE
from hypercombiner.rules import preset


@pytest.fixture(scope="module")
def result(phantom_evidence):
    return phantom_evidence.under(preset("pirads", ["t2w", "dwi", "adc"]))


def test_unchanged_outlines_give_the_same_measurements(result, phantom):
    edited = result.with_outlines(result.region.paint(result.labels > 0).embed(phantom.case.grid))
    assert result.lesions
    assert edited.edited
    assert edited.lesions == result.lesions
    assert edited.provenance == result.provenance


def test_outlines_are_lesions_even_if_small_adjacent_or_far_from_the_gland(result, phantom):
    grid = phantom.case.grid
    outlines = np.zeros(grid.shape, np.uint8)
    outlines[10, 120:124, 120:124], outlines[10, 120:124, 124:126], outlines[0, 3, 250] = 1, 2, 1
    edited = result.with_outlines(Volume(outlines, grid))
    by_voxel_count = {round(lesion.volume_ml / grid.voxel_ml): lesion for lesion in edited.lesions}
    assert set(by_voxel_count) == {16, 8, 1}
    assert (by_voxel_count[1].side, by_voxel_count[1].share_outside_gland) == ("left", 1)
    assert by_voxel_count[1].centre_lps_mm == pytest.approx(grid.to_positions([0, 3, 250]))
    assert edited.provenance.notes[-1] == OUTSIDE_REGION_NOTE


def test_empty_outlines_give_no_lesion(result, phantom):
    outlines = Volume(np.zeros(phantom.case.grid.shape, np.uint8), phantom.case.grid)
    assert result.with_outlines(outlines).lesions == []


def test_a_position_gives_its_zone_and_voxel(result):
    region = result.region
    for index in np.random.default_rng(0).integers(len(region.voxels), size=50):
        position = region.zones.grid.to_positions(region.get_indices([index])[0] + [0.4, -0.4, 0.3])
        assert region.find_voxel(position) == (region.memberships[index], index)
    assert region.find_voxel(region.zones.grid.to_positions([0, 0, 0])) is None
    assert region.find_voxel([500, 0, 0]) is None


def test_a_case_summary_round_trips_through_json(result, phantom):
    flags, inputs, options = {"a warning": result.labels == 1}, ("t2w", "adc"), ("register",)
    summary = CaseSummary(
        phantom.case.grid, result.region, result.provenance, flags, inputs, 0.4, None, options
    )
    restored = CaseSummary.from_json(json.loads(json.dumps(summary.to_json())))
    assert (restored.provenance, restored.inputs, restored.threshold) == (result.provenance, inputs, 0.4)
    assert restored.suggested_options == options
    assert restored.region.spans == result.region.spans
    assert np.array_equal(restored.region.voxels, result.region.voxels)
    assert np.array_equal(restored.region.zones.grid.affine, result.region.zones.grid.affine)
    assert np.array_equal(restored.flags["a warning"], flags["a warning"])
