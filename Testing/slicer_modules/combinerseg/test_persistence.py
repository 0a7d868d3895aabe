"""Manual edits are never lost, and results never outlive their inputs."""

import numpy as np
import pytest
import slicer

import host
from support.combinerseg_panel import (
    drag_slider,
    export_result,
    get_result_nodes,
    get_segment_positions,
    get_table_rows,
    matches_mask_file,
    open_panel,
    paint_segment,
    run_demo,
    run_inference,
    save_and_reopen,
    wait_until_idle,
)
from support.scene_nodes import translate_node

BENIGN_POSITION = (-15, 12, -9)
RULE_SUMMARY, EDITED_SUMMARY = "2 lesions, detected by the rule", "2 lesions, edited manually"


@pytest.fixture
def panel():
    return run_demo()


def test_saving_is_not_an_edit(panel, tmp_path):
    host.save_scene(tmp_path / "scene.mrb")
    wait_until_idle(panel)
    assert panel.logic.results.edited.node is None
    host.open_scene(tmp_path / "scene.mrb")
    wait_until_idle(panel)
    assert panel.lesions.summary_label.text.startswith(RULE_SUMMARY)


def test_the_table_follows_each_edit_and_the_source_can_be_switched(panel):
    section = panel.lesions
    host.click_button(section.edit_button)
    editor = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
    assert editor.GetSourceVolumeNode() is panel.logic.state.get_node("t2w")
    paint_segment(edited := editor.GetSegmentationNode(), BENIGN_POSITION)
    wait_until_idle(panel)
    assert get_table_rows(section.table)[-1][:4] == ["3", "right", "peripheral", "0.05"]
    assert panel.logic.state.get_node("table").GetNumberOfRows() == 3
    paint_segment(edited, BENIGN_POSITION, erase=True)
    wait_until_idle(panel)
    assert section.summary_label.text.startswith(EDITED_SUMMARY)

    slicer.util.selectModule("CombinerSeg")
    host.select_item(section.source_box, 0)
    wait_until_idle(panel)
    assert section.summary_label.text.startswith(RULE_SUMMARY)
    assert slicer.mrmlScene.IsNodePresent(edited)
    assert np.array_equal(
        get_segment_positions(panel.logic.results.lesions.node), get_segment_positions(edited)
    )
    host.select_item(section.source_box, 'Report "Lesions (edited)"')
    wait_until_idle(panel)
    assert section.summary_label.text.startswith(EDITED_SUMMARY)
    assert edited.GetDisplayVisibility()


def test_undo_and_redo_reach_the_table_and_the_export(panel, tmp_path):
    edited, history = panel.logic.results.lesions.node, slicer.vtkSegmentationHistory()
    history.SetSegmentation(edited.GetSegmentation())
    history.SaveState()
    paint_segment(edited, BENIGN_POSITION)
    wait_until_idle(panel)
    for restore_state, lesion_count in [(history.RestorePreviousState, 2), (history.RestoreNextState, 3)]:
        restore_state()
        wait_until_idle(panel)
        assert panel.lesions.table.rowCount == lesion_count
        assert matches_mask_file(edited, export_result(panel, tmp_path) / "lesions.nii.gz")


def test_node_names_and_visibility_are_preserved(panel, tmp_path):
    results = panel.logic.results
    results.lesions.node.SetName("Index lesion")
    save_and_reopen(panel, tmp_path)
    results.zones.node.SetDisplayVisibility(False)
    drag_slider(panel, panel.rule.threshold_slider, 0.7)
    assert (results.lesions.node.GetName(), results.rule_result.rule.threshold) == ("Index lesion", 0.7)
    assert not results.zones.node.GetDisplayVisibility()


def test_a_second_edited_copy_keeps_the_first(panel):
    copies = []
    for threshold in (0.8, 0.3):
        copies.append(panel.logic.results.lesions.node)
        paint_segment(copies[-1], BENIGN_POSITION)
        drag_slider(panel, panel.rule.threshold_slider, threshold)
    run_inference(panel)
    assert all(map(slicer.mrmlScene.IsNodePresent, copies))
    assert [bool(copy.GetDisplayVisibility()) for copy in copies] == [False, True]


def test_an_edit_made_before_the_module_is_opened_is_preserved(panel, tmp_path):
    host.save_scene(tmp_path / "scene.mrb")
    host.reset_application()
    host.open_scene(tmp_path / "scene.mrb")
    paint_segment(edited := slicer.util.getNode("Lesions"), BENIGN_POSITION)
    expected, panel = get_segment_positions(edited), open_panel()
    drag_slider(panel, panel.rule.threshold_slider, 0.9)
    assert np.array_equal(get_segment_positions(edited), expected)
    assert panel.lesions.table.rowCount == 3


def test_edited_zones_are_preserved_and_can_become_the_input(panel):
    results = panel.logic.results
    zones, label_sum = results.zones.node, results.summary.region.zones.array.sum()
    assert "Test zones" in panel.limits.label.text
    paint_segment(zones, (26, 4, 0))
    wait_until_idle(panel)
    assert '"Zones (edited)" is not in use' in panel.lesions.stale_label.text
    host.select_item(panel.inputs.selectors["zones"], zones)
    run_inference(panel)
    assert slicer.mrmlScene.IsNodePresent(zones)
    assert results.summary.region.zones.array.sum() > label_sum
    assert "Test zones" not in panel.limits.label.text


def modify_voxel(node):
    slicer.util.arrayFromVolume(node)[10, 30, 30] += 1
    slicer.util.arrayFromVolumeModified(node)


def remove_node(node):
    slicer.mrmlScene.RemoveNode(node)


@pytest.mark.parametrize("change_node", [translate_node, modify_voxel, remove_node])
def test_results_are_removed_when_an_input_changes_but_not_when_it_is_renamed(panel, change_node):
    adc = panel.logic.state.get_node("adc")
    adc.SetName("<b>renamed</b>")
    wait_until_idle(panel)
    assert panel.lesions.table.rowCount == 2
    change_node(adc)
    wait_until_idle(panel)
    assert (get_result_nodes(), panel.lesions.table.rowCount) == ([], 0)
    assert "An input has changed" in panel.run.status_label.text
    assert panel.inputs.selectors["adc"].currentNode() in (adc, None)


def test_deleted_result_nodes_are_recreated(panel):
    roles = sorted(node.GetAttribute("CombinerSeg.Result") for node in get_result_nodes())
    for node in get_result_nodes():
        remove_node(node)
    drag_slider(panel, panel.rule.threshold_slider, 0.6)
    assert sorted(node.GetAttribute("CombinerSeg.Result") for node in get_result_nodes()) == roles


def test_a_scene_without_alignment_fields_opens_with_its_results(panel, tmp_path):
    state, rows = panel.logic.state, get_table_rows(panel.lesions.table)
    summary, signatures = state["survey"], state["signatures"]
    del summary["provenance"]["alignment"]
    for record in (*signatures["inputs"].values(), *signatures["image"].values()):
        del record["frames"]
    state["survey"], state["signatures"] = summary, signatures
    state.get_parameter_node().UnsetParameter("as_read")
    save_and_reopen(panel, tmp_path)
    assert get_table_rows(panel.lesions.table) == rows != []
    assert panel.alignment.offset_label.text.startswith("Run measures")


def test_a_scene_without_its_maps_keeps_its_segmentation_and_runs_again(panel, tmp_path):
    remove_node(panel.logic.state.get_node("probability"))
    save_and_reopen(panel, tmp_path)
    assert len(get_segment_positions(slicer.util.getNode("Lesions")))
    run_inference(panel)
    assert panel.lesions.summary_label.text.startswith(RULE_SUMMARY)


@pytest.mark.parametrize(
    ("key", "value", "message"), [("format_version", "2", "newer HyperCombiner"), ("rule", "{", "invalid")]
)
def test_a_newer_or_corrupt_scene_is_not_modified(panel, tmp_path, key, value, message):
    panel.logic.state.get_parameter_node().SetParameter(key, value)
    node_count = len(get_result_nodes())
    save_and_reopen(panel, tmp_path)
    assert message in panel.scene_error_label.text
    assert not panel.run.run_button.visible
    assert len(get_result_nodes()) == node_count
    host.close_scene()
    assert (panel.scene_error_label.text, panel.run.run_button.visible) == ("", True)
