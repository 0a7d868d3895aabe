"""Significance scores of lesions and of placed points."""

import numpy as np
import pytest
import slicer

import host
from CombinerSegLib.scene.scores import POINTS
from CombinerSegLib.scene.volumes import to_ras
from hypercombiner.postprocessing.smoothing import SMOOTHING_NOTE
from hypercombiner.worker import handlers
from support.cli import read_report
from support.combinerseg_panel import (
    export_result,
    get_lesion_rows_by_label,
    get_table_rows,
    paint_segment,
    run_demo,
    save_and_reopen,
    wait_until_idle,
)

SIGNIFICANCE_COLUMN = 6
BENIGN_POSITION = (-15, 12, -9)


def test_lesions_and_points_are_scored_saved_and_exported(tmp_path):
    panel = run_demo()
    section, state = panel.significance, panel.logic.state
    lesion_score = get_lesion_rows_by_label(panel)[1][SIGNIFICANCE_COLUMN]
    assert float(lesion_score) > 0.4

    host.click_button(section.add_button)
    interaction = slicer.mrmlScene.GetNodeByID("vtkMRMLInteractionNodeSingleton")
    selection = slicer.mrmlScene.GetNodeByID("vtkMRMLSelectionNodeSingleton")
    assert interaction.GetCurrentInteractionMode() == interaction.Place
    points = slicer.mrmlScene.GetNodeByID(selection.GetActivePlaceNodeID())
    points.AddControlPoint(to_ras(panel.logic.results.reported_result.scoring_points[0]).tolist())
    wait_until_idle(panel)
    assert get_table_rows(section.table) == [["P1", lesion_score, ""]]
    points.SetNthControlPointPosition(0, *to_ras(BENIGN_POSITION))
    points.AddControlPoint([0, 0, 500])
    wait_until_idle(panel)
    benign, outside = point_rows = get_table_rows(section.table)
    assert float(benign[1]) < 0.1
    assert (outside[1], "T2W" in outside[2]) == ("", True)

    paint_segment(panel.logic.results.lesions.node, BENIGN_POSITION)
    report = read_report(export_result(panel, tmp_path))
    assert report["lesions"][2]["significance"] == pytest.approx(float(benign[1]), abs=0.02)
    assert [point["lps_mm"] for point in report["points"]] == [list(BENIGN_POSITION), [0, 0, 500]]

    lesion_rows = get_table_rows(panel.lesions.table)
    save_and_reopen(panel, tmp_path)
    assert panel.logic.worker.process is None
    assert (get_table_rows(panel.lesions.table), get_table_rows(section.table)) == (lesion_rows, point_rows)

    points = state.get_node(POINTS)
    panel.logic.set_inputs({**state.inputs, "t2w": state.get_node("adc"), "adc": None})
    wait_until_idle(panel)
    assert (state.get_node(POINTS), points.GetDisplayVisibility(), section.table.rowCount) == (None, False, 0)


def test_points_can_be_removed():
    panel = run_demo()
    host.click_button(panel.significance.add_button)
    panel.logic.state.get_node(POINTS).AddControlPoint(to_ras(BENIGN_POSITION).tolist())
    wait_until_idle(panel)
    host.click_button(panel.significance.clear_button)
    wait_until_idle(panel)
    assert (panel.logic.results.reported_result.points, panel.significance.table.visible) == ((), False)


@pytest.mark.bundled_weights
def test_selecting_another_classifier_changes_only_the_scores():
    panel = run_demo()
    before = panel.logic.results.reported_result
    host.select_item(panel.significance.model_box, "crf-xmasnet")
    wait_until_idle(panel)
    after = panel.logic.results.reported_result
    assert "CRF-XmasNet" in panel.limits.label.text
    assert np.array_equal(after.labels, before.labels)
    assert after.lesions[0].significance not in (None, before.lesions[0].significance)


def test_smoothing_runs_the_case_again_and_a_drag_requests_scores_only_once(monkeypatch):
    panel = run_demo()
    results, worker = panel.logic.results, panel.logic.worker
    unsmoothed = results.reported_result
    host.click_button(panel.run.smooth_box)
    wait_until_idle(panel)
    assert SMOOTHING_NOTE in panel.lesions.notes_label.text
    assert not np.array_equal(results.reported_result.labels, unsmoothed.labels)

    submitted, submit = [], worker.submit
    monkeypatch.setattr(
        worker, "submit", lambda request: (submitted.append(request.handler), submit(request))
    )
    host.drag_slider(panel.rule.threshold_slider, np.linspace(0.5, 0.02, 8))
    assert set(submitted) == {handlers.apply_rule}
    wait_until_idle(panel)
    assert submitted.count(handlers.score_points) <= 1
    assert all(row[SIGNIFICANCE_COLUMN] for row in get_table_rows(panel.lesions.table))
