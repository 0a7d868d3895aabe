"""A scene that release 0.3.0 saved opens with its rule, results, edits and annotations."""

import json

import slicer

import host
from hypercombiner.rules import serialize_rule
from support.combinerseg_panel import (
    drag_slider,
    get_segment_positions,
    get_table_rows,
    open_panel,
    select_tiny_models,
    wait_until_idle,
)

SIGNIFICANCE_COLUMN, CONFIDENCE_COLUMN = 6, 7  # In the table of 0.3.0.


def test_a_released_scene_opens_whole_and_can_be_run_again(released_files):
    expected = json.loads((released_files / "scene.json").read_bytes())
    host.open_scene(released_files / "scene.mrb")
    panel = open_panel()
    wait_until_idle(panel)

    def count_voxels(names):
        return {name: len(get_segment_positions(slicer.util.getNode(name))) for name in names}

    assert serialize_rule(panel.logic.results.rule_result.rule) == expected["rule"]
    rows = [row[:CONFIDENCE_COLUMN] + row[CONFIDENCE_COLUMN + 1 :] for row in expected["lesion_rows"]]
    rows.sort(key=lambda row: -float(row[SIGNIFICANCE_COLUMN]))
    assert get_table_rows(panel.lesions.table) == rows
    assert count_voxels(expected["voxel_counts"]) == expected["voxel_counts"]
    assert panel.logic.state.get_node("outlined_lesions").GetName() == "Outlined lesions"
    assert panel.logic.state.get_node("false_alarms").GetName() == "False alarms"

    select_tiny_models(panel.logic)
    panel.logic.run()
    wait_until_idle(panel)
    drag_slider(panel, panel.rule.threshold_slider, 0.6)
    assert panel.logic.results.rule_result.rule.threshold == 0.6
    user_nodes = {name: count for name, count in expected["voxel_counts"].items() if name != "Zones"}
    assert count_voxels(user_nodes) == user_nodes
