"""The complete workflow on real studies, through the panel's widgets, compared with the command line."""

import numpy as np
import slicer

import host
from CombinerSegLib.scene.errors import MixedCaseError
from host.dicom import load_study, reset_database
from support.cli import read_report, run_successfully
from support.combinerseg_panel import (
    drag_slider,
    get_lesion_rows_by_label,
    get_segment_positions,
    get_slice_node,
    get_table_rows,
    matches_mask_file,
    open_panel,
    paint_segment,
    run_inference,
    select_zones,
    wait_until_idle,
)


def test_load_run_change_the_rule_edit_save_reopen_and_export(study, real_data, tmp_path):
    def matches_command_line(*options):
        run_successfully("segment", study("0000"), "--zones", zones_path, *options, "--out", tmp_path / "cli")
        assert len(get_segment_positions(results.lesions.node)) > 0
        return matches_mask_file(results.lesions.node, tmp_path / "cli/lesions.nii.gz")

    panel, zones_path = open_panel(), real_data / "studies/labels/ProstateX-0000_zones.nii.gz"
    rule, editor, results = panel.rule, panel.rule.decision_table, panel.logic.results
    load_study(study("0000"))
    wait_until_idle(panel)
    nodes = {role: selector.currentNode() for role, selector in panel.inputs.selectors.items()}
    series_numbers = {role: node.GetName().split(":")[0] for role, node in nodes.items() if node}
    assert series_numbers == {"t2w": "4", "dwi": "8", "adc": "7"}
    assert "ProstateX-0000" in panel.inputs.patient_label.text

    select_zones(panel, zones_path)
    run_inference(panel)
    assert matches_command_line()
    expected = [[lesion["side"], lesion["zone"]] for lesion in read_report(tmp_path / "cli")["lesions"]]
    assert [row[1:3] for row in get_lesion_rows_by_label(panel).values()] == expected

    host.click_button(rule.per_zone_box)
    drag_slider(panel, rule.alpha.sliders["t2w"], 0.3, 0.25, 0.2)
    assert matches_command_line("--alpha", "0.2,0.4,0.4")
    drag_slider(panel, rule.beta.sliders["bias"], -11, -9, -7)
    assert matches_command_line("--beta", "8,8,8,-7")
    drag_slider(panel, rule.threshold_slider, 0.6, 0.7)
    assert matches_command_line("--beta", "8,8,8,-7", "--threshold", "0.7")
    assert editor.number_box.value == 127
    host.click_cell(editor.table, 3, 4)
    wait_until_idle(panel)
    assert editor.number_box.value == 119
    assert matches_command_line("--rule", "119", "--threshold", "0.7")

    edited, row_count = results.lesions.node, panel.lesions.table.rowCount
    paint_segment(edited, results.summary.region.zones.grid.to_positions([2, 8, 8]))
    edited_positions = get_segment_positions(edited)
    drag_slider(panel, rule.threshold_slider, 0.5, 0.3)
    assert np.array_equal(get_segment_positions(edited), edited_positions)
    assert results.edited.node is edited
    assert matches_command_line("--rule", "119", "--threshold", "0.3")
    rows = get_table_rows(panel.lesions.table)
    assert len(rows) == row_count + 1

    view = get_slice_node("DWI")
    slice_to_ras = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())
    host.save_scene(tmp_path / "scene.mrb")
    host.close_scene()
    reset_database()
    wait_until_idle(panel)
    assert panel.lesions.table.rowCount == 0
    host.open_scene(tmp_path / "scene.mrb")
    wait_until_idle(panel)
    assert not panel.logic.worker.process
    np.testing.assert_allclose(slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS()), slice_to_ras, atol=0.001)
    assert panel.inputs.selectors["adc"].currentNode().GetName().startswith("7:")
    assert (editor.number_box.value, rule.threshold_slider.value) == (119, 0.3)
    assert get_table_rows(panel.lesions.table) == rows
    assert matches_mask_file(results.lesions.node, tmp_path / "cli/lesions.nii.gz")

    drag_slider(panel, rule.threshold_slider, 0.4, 0.6)
    assert matches_command_line("--rule", "119", "--threshold", "0.6")
    np.testing.assert_allclose(get_segment_positions(results.edited.node), edited_positions, atol=0.01)
    assert len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode")) == 3

    host.expect_dialog("getExistingDirectory", str(tmp_path))
    host.expect_dialog("openUrl", True)
    host.click_button(panel.lesions.export_button)
    wait_until_idle(panel)
    (directory,) = tmp_path.glob("CombinerSeg-*")
    assert matches_mask_file(results.edited.node, directory / "lesions.nii.gz")
    assert read_report(directory)["edited_by_hand"]
    assert "edited" in (directory / "report.html").read_text(encoding="utf-8")
    assert "ProstateX-0000" not in (directory / "report.json").read_text()


def test_loading_another_patient_removes_the_results_of_the_first(study, real_data):
    panel = open_panel()
    logic, results = panel.logic, panel.logic.results
    load_study(study("0005"))
    select_zones(panel, real_data / "studies/labels/ProstateX-0005_zones.nii.gz")
    run_inference(panel)
    first_inputs, edited = logic.state.inputs, results.lesions.node
    paint_segment(edited, results.summary.region.zones.grid.centre)

    slicer.util.selectModule("DICOM")
    second_nodes = load_study(study("0000"))
    wait_until_idle(panel)
    assert all(node in second_nodes for node in logic.state.inputs.values())
    assert "ProstateX-0000" in panel.inputs.patient_label.text
    assert slicer.util.getNodesByClass("vtkMRMLSegmentationNode") == [edited]
    assert not edited.GetDisplayVisibility()
    assert panel.lesions.table.rowCount == 0
    slicer.util.selectModule("CombinerSeg")
    select_zones(panel, real_data / "studies/labels/ProstateX-0000_zones.nii.gz")
    run_inference(panel)
    assert not results.reported_result.edited

    host.select_item(panel.inputs.selectors["t2w"], first_inputs["t2w"])
    host.click_button(panel.run.run_button)
    assert (type(logic.status.error), logic.status.error.level) == (MixedCaseError, "patient")
    assert panel.inputs.patient_label.text == panel.run.status_label.text == str(logic.status.error)
    assert not logic.worker.is_busy

    for role in ("dwi", "adc", "zones"):
        host.select_item(panel.inputs.selectors[role], first_inputs[role])
    run_inference(panel)
    assert results.edited.node is edited
    assert edited.GetDisplayVisibility()
