"""RuleExplorer on a simulated case that is open in CombinerSeg."""

import numpy as np
import pytest
import slicer
from scipy.spatial.transform import Rotation

import host
from CombinerSegLib.scene.maps import UNCERTAINTY
from CombinerSegLib.scene.volumes import read_segments, read_volume
from hypercombiner.data.modalities import MRI
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.uncertainty import estimate_uncertainty
from hypercombiner.inference.evidence import Evidence
from hypercombiner.rules import DecisionTable, ZonalRule
from hypercombiner.worker.client import WorkerCrashedError
from support.combinerseg_panel import (
    get_overlay,
    get_segment_positions,
    get_table_rows,
    open_panel,
    paint_segment,
    run_inference,
)
from support.rule_explorer_panel import (
    add_case,
    annotate_lesion,
    click_rule,
    get_column_cells,
    get_column_titles,
    get_rule_cells,
    open_explorer,
    sort_by_column,
    wait_until_explorer_idle,
    write_planted_case,
)


@pytest.fixture(scope="module")
def case_directory(tmp_path_factory):
    return write_planted_case(tmp_path_factory.mktemp("planted"))


def read_result_mask(combiner):
    results = combiner.logic.results
    return read_segments(results.lesions.node, results.summary.region.zones.grid).array > 0


def test_a_clicked_rule_changes_the_mask_and_annotations_select_the_agreeing_rules(case_directory, models):
    combiner = open_panel()
    add_case(combiner, case_directory)
    run_inference(combiner)
    original_rule, original_mask = combiner.logic.rule, read_result_mask(combiner)
    panel, evidence = open_explorer(), Evidence.gather(combiner.logic.read_case(), models)
    table, threshold = panel.rules.table, models.lesions.card.threshold
    assert slicer.util.getModuleLogic("RuleExplorer") is panel.logic
    assert panel.summary.summary_label.text.startswith("426 rules on T2W, DWI and ADC were applied")
    assert "Dice" not in get_column_titles(table), "without annotations there is no ground truth"
    assert panel.logic.scheduler.task.worker.process.child is not combiner.logic.worker.process.child

    sort_by_column(panel, "Volume (mL)")
    sort_by_column(panel, "Volume (mL)")
    volumes = list(map(float, get_column_cells(table, "Volume (mL)")))
    assert volumes == sorted(volumes, reverse=True)
    click_rule(panel, "table 15")
    t2w_rule = ZonalRule.for_both_zones(DecisionTable(MRI, [0, 0, 0, 0, 1, 1, 1, 1]), threshold)
    mask = read_result_mask(combiner)
    assert np.array_equal(mask, evidence.region.paint(evidence.under(t2w_rule).labels > 0).array)
    assert mask.any()
    assert not np.array_equal(mask, original_mask)
    assert combiner.rule.description_label.text.splitlines()[0].endswith(": T2W.")
    assert combiner.rule.threshold_slider.value == threshold
    assert get_column_cells(table, "Rule")[table.currentRow()] == "table 15"
    assert (
        get_rule_cells(panel, "table 15")["Volume (mL)"] == f"{mask.sum() * evidence.zones.grid.voxel_ml:.2f}"
    )

    # A manual edit survives the next click, and so does the user's original rule.
    edited = combiner.logic.results.lesions.node
    paint_segment(edited, evidence.region.zones.grid.centre)
    edited_positions = get_segment_positions(edited)
    click_rule(panel, "table 127")
    assert np.array_equal(get_segment_positions(edited), edited_positions)
    assert combiner.logic.results.edited.node is edited
    assert "manually edited lesions" in panel.rules.current_rule_label.text

    result = combiner.logic.results.rule_result
    lesion, false_positive = (result.labels == label for label in (1, len(result.lesions)))
    annotate_lesion(panel, 0, panel.annotations.accept_button)
    annotate_lesion(panel, len(result.lesions) - 1, panel.annotations.reject_button)
    assert get_rule_cells(panel, "table 127")["Agreement"] == "1 of 2"
    assert (
        "detects 1 of 1 true lesion and rejects 0 of 1 false positive" in panel.rules.current_rule_label.text
    )
    assert get_rule_cells(panel, "table 0")["Precision"] == "undefined"
    assert get_rule_cells(panel, "table 255")["Agreement"] == "0 of 2", "the whole gland is no detection"
    host.click_button(panel.rules.agreeing_box)
    agreeing = [row.score for row in panel.rules.rows if row.rank]
    assert set(get_column_cells(table, "Agreement")) == {"2 of 2"}
    assert panel.summary.summary_label.text.startswith(f"{len(agreeing)} of 426 rules")
    for score in agreeing[::8]:
        predicted = evidence.under(score.rule).labels > 0
        assert predicted[lesion].mean() >= 0.1 >= predicted[false_positive].mean(), score.label

    annotate_lesion(panel, 0, panel.annotations.reject_button)
    assert "overlaps a false positive" in panel.summary.status_label.text
    assert table.rowCount == 0, "the scores for the earlier annotations must not remain"
    host.click_cell(panel.annotations.table, 2, 0)
    wait_until_explorer_idle(panel)
    assert (table.rowCount > 0, panel.summary.status_label.text) == (True, "")

    host.click_button(panel.rules.restore_button)
    wait_until_explorer_idle(panel)
    assert combiner.logic.rule == original_rule
    assert np.array_equal(read_result_mask(combiner), original_mask)


def test_uncertainty_and_annotations_stay_with_their_image(case_directory, models, tmp_path):
    """The images are oblique and left-handed, under a transform. Two inputs keep the rule count small."""
    combiner, matrix = open_panel(), np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = (
        Rotation.from_euler("xz", (9, -14), degrees=True).as_matrix(),
        (20, -7, 31),
    )
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    slicer.util.updateTransformMatrixFromArray(transform, matrix)
    add_case(combiner, case_directory, ("t2w", "adc"), tilt_degrees=12, parent=transform)
    run_inference(combiner)
    panel, state = open_explorer(), combiner.logic.state
    annotate_lesion(panel, 0, panel.annotations.accept_button)
    host.click_button(panel.uncertainty.overlay_box)
    wait_until_explorer_idle(panel)

    result, evidence = combiner.logic.results.rule_result, Evidence.gather(combiner.logic.read_case(), models)
    expected = estimate_uncertainty(EvaluationCase.from_evidence(evidence), result.rule, result.labels)
    rates = get_column_cells(panel.uncertainty.table, "Detection rate")
    assert rates == [f"{rate:.0%}" for rate in expected.detection_rates]
    uncertainty, grid = read_volume(state.get_node(UNCERTAINTY)), result.region.zones.grid
    positions = grid.to_positions(np.transpose(np.unravel_index(result.region.voxels, grid.shape)))
    indices = np.rint(uncertainty.grid.to_indices(positions)).astype(int)
    assert expected.scaled_variance.max() > 0.5
    assert np.allclose(uncertainty.array[tuple(indices.T)], expected.scaled_variance)
    assert get_overlay() is state.get_node(UNCERTAINTY)
    annotation_node, centroid = panel.logic.lesions.node, positions[result.labels == 1].mean(axis=0)
    assert np.allclose(get_segment_positions(annotation_node).mean(axis=0), centroid, atol=0.01)

    # In CombinerSeg, the previous rule's uncertainty is removed with its mask, and the new rule's follows.
    slicer.util.selectModule("CombinerSeg")
    host.drag_slider(combiner.rule.threshold_slider, [0.8])
    host.wait_until(lambda: combiner.logic.results.rule_result is not result)
    assert state.get_node(UNCERTAINTY) is None
    wait_until_explorer_idle(panel)
    assert get_overlay() is state.get_node(UNCERTAINTY) is not None
    assert not np.array_equal(read_volume(state.get_node(UNCERTAINTY)).array, uncertainty.array)
    host.save_scene(tmp_path / "scene.mrb")

    # Once the images move, nothing from the old position is shown or used.
    slicer.util.selectModule("RuleExplorer")
    wait_until_explorer_idle(panel)
    assert get_rule_cells(panel, "given rule")["Threshold"] == "0.8"
    slicer.util.updateTransformMatrixFromArray(transform, np.eye(4))
    wait_until_explorer_idle(panel)
    assert state.get_node(UNCERTAINTY) is None
    assert panel.rules.table.rowCount == panel.uncertainty.table.rowCount == 0
    slicer.util.selectModule("CombinerSeg")
    run_inference(combiner)
    slicer.util.selectModule("RuleExplorer")
    wait_until_explorer_idle(panel)
    assert not panel.logic.exploration.is_annotated
    assert slicer.mrmlScene.IsNodePresent(annotation_node)
    assert not annotation_node.GetDisplayVisibility()

    # Closing the scene drops a running query, and ends its process.
    worker = panel.logic.scheduler.task.worker
    host.drag_slider(panel.uncertainty.spread_slider, [0.5])
    host.wait_until(lambda: worker.is_busy)
    process = worker.process
    host.close_scene()
    wait_until_explorer_idle(panel)
    assert not process.is_alive
    assert (state.get_node(UNCERTAINTY), panel.rules.table.rowCount) == (None, 0)

    host.open_scene(tmp_path / "scene.mrb")
    host.wait_until(lambda: worker.is_busy)
    host.click_button(panel.summary.cancel_button)
    wait_until_explorer_idle(panel)
    assert (panel.summary.status_label.text, worker.process) == ("Cancelled.", None)
    assert get_table_rows(panel.annotations.table) == [["True lesion", "True lesion 1"]]
    assert panel.logic.lesions.node.GetDisplayVisibility()
    host.click_button(panel.summary.resume_button)
    host.wait_until(lambda: worker.is_busy)
    worker.process.child.kill()
    wait_until_explorer_idle(panel)
    assert isinstance(panel.logic.scheduler.status.error, WorkerCrashedError)
    assert panel.summary.status_label.text == panel.logic.scheduler.status.text
    assert panel.summary.resume_button.enabled
