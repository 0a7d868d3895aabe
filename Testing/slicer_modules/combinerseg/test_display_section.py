"""The slice views. The phantom has a left posterior and a right anterior lesion."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from scipy import ndimage

import host
from hypercombiner.data.phantom import LESIONS
from hypercombiner.data.volume import Grid, Volume
from support.combinerseg_panel import (
    add_volume,
    get_background,
    get_composite_node,
    get_overlay,
    get_segment_positions,
    get_slice_node,
    get_table_rows,
    open_panel,
    run_demo,
    run_inference,
    wait_until_idle,
)
from support.geometry import move_volume, reorder_axes

LPS_TO_RAS = np.diag([-1, -1, 1, 1])
VIEW_SIZE = 320


def create_rigid_matrix(degrees, translation_mm):
    return move_volume(Volume(np.zeros(1), Grid((1, 1, 1), np.eye(4))), degrees, translation_mm).grid.affine


@pytest.mark.usefixtures("opengl")
@pytest.mark.parametrize(
    "geometry", ["oblique", "left-handed", "transformed", "oblique, permuted, transformed"]
)
def test_outlines_are_drawn_on_the_lesions_and_on_the_correct_side(phantom, tmp_path, geometry):
    tilt = create_rigid_matrix((18, -7, 9), (30, -20, 55)) if "oblique" in geometry else np.eye(4)
    motion = create_rigid_matrix((-9, 4, -12), (-14, 8, 21)) if "transformed" in geometry else np.eye(4)
    panel = open_panel()
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(LPS_TO_RAS @ motion @ LPS_TO_RAS))
    for name, image in phantom.case.images.items():
        image = Volume(image.array, Grid(image.grid.shape, tilt @ image.grid.affine))
        if "left-handed" in geometry:
            image = reorder_axes(image, (0, 1, 2), (False, False, True))
        if "permuted" in geometry:
            image = reorder_axes(image, (2, 0, 1), (True, False, False))
        sitk.WriteImage(image.to_sitk(), path := tmp_path / f"{name}.nrrd")
        node = slicer.modules.volumes.logic().AddArchetypeVolume(str(path), name, 0)
        node.SetAndObserveTransformNodeID(transform.GetID())
    run_inference(panel)

    truth, grid = (
        phantom.lesions.array,
        Grid(phantom.lesions.grid.shape, motion @ tilt @ phantom.lesions.grid.affine),
    )
    indices = np.rint(grid.to_indices(get_segment_positions(panel.logic.results.lesions.node))).astype(int)
    assert 2 * truth[*indices.T].sum() / (len(indices) + truth.sum()) > 0.7

    host.select_item(panel.display.overlay_box, "None")
    host.click_button(panel.display.zones_box)
    locations = [row[1:3] for row in get_table_rows(panel.lesions.table)]
    assert sorted(map(" ".join, locations)) == sorted(LESIONS)
    for row, (side, zone) in enumerate(locations):
        host.click_cell(panel.lesions.table, row, 0)
        pixels = host.render_slice("CombinerSegDWI", VIEW_SIZE).astype(int)
        labels, _ = ndimage.label(ndimage.binary_fill_holes(outline := pixels[..., 0] > pixels[..., 2] + 60))
        half = labels[:, VIEW_SIZE // 2 :] if side == "left" else labels[:, : VIEW_SIZE // 2]
        inside = (labels == np.bincount(half[half > 0]).argmax()) & ~outline
        ring = ndimage.binary_dilation(inside, iterations=16) & ~ndimage.binary_dilation(inside, iterations=6)
        assert inside.sum() > 500
        assert (np.argwhere(inside)[:, 0].mean() > VIEW_SIZE / 2) == (zone == "peripheral")
        assert pixels[inside].mean() > 2 * pixels[ring].mean()  # Only tumour is bright on DWI.


def test_each_view_shows_its_modality_and_overlay_and_all_jump_together():
    panel = run_demo()
    state = panel.logic.state
    names = [node.GetLayoutName() for node in slicer.app.layoutManager().layoutLogic().GetViewNodes()]
    assert names == ["CombinerSegT2W", "CombinerSegDWI", "CombinerSegADC", "1"]
    host.click_cell(panel.lesions.table, 1, 2)
    label = int(get_table_rows(panel.lesions.table)[1][0])
    offset_mm = panel.logic.results.reported_result.lesions[label - 1].centre_lps_mm[2]
    for name in ("T2W", "DWI", "ADC"):
        assert get_background(name) is state.inputs[name.lower()]
        assert get_overlay(name).GetID() == state.get_node(f"evidence_{name.lower()}").GetID()
        assert get_composite_node(name).GetLinkedControl()
        assert get_slice_node(name).GetSliceOffset() == pytest.approx(offset_mm, abs=1.5)
    host.select_item(panel.display.overlay_box, "Combined probability")
    host.drag_slider(panel.display.opacity_slider, [0.8])
    assert get_overlay("DWI").GetID() == state.get_node("probability").GetID()
    assert get_composite_node("DWI").GetForegroundOpacity() == pytest.approx(0.8)


def test_the_mask_updates_during_a_drag_and_the_surface_after_it():
    panel = run_demo()
    node, voxel_counts, had_surface = panel.logic.results.lesions.node, [], []

    def record_state():
        host.run_event_loop(0.3)
        host.wait_until(lambda: not panel.logic.worker.is_busy)
        voxel_counts.append(len(get_segment_positions(node)))
        had_surface.append(node.GetSegmentation().ContainsRepresentation("Closed surface"))

    host.drag_slider(panel.rule.threshold_slider, [0.2, 0.6, 0.9], record_state)
    wait_until_idle(panel)
    assert voxel_counts[0] > voxel_counts[1] > voxel_counts[2] > 0
    assert not any(had_surface)
    segment_id = node.GetSegmentation().GetNthSegmentID(0)
    assert node.GetClosedSurfaceInternalRepresentation(segment_id).GetNumberOfCells()


def test_the_cursor_label_shows_the_evidence_and_the_decision():
    label = run_demo().display.cursor_label
    host.move_cursor(np.multiply(LESIONS["left peripheral"][0], (-1, -1, 1)))
    evidence, decision = label.text.splitlines()
    t2w, dwi, adc = evidence.split(", ")
    assert t2w.endswith("(ignored)")
    expected = 1 - (1 - float(dwi.split()[1])) * (1 - float(adc.split()[1]))
    probability, outcome = decision.removeprefix("Peripheral zone rule (DWI or ADC): ").split(", ")
    assert float(probability) == pytest.approx(expected, abs=0.02)
    assert outcome.startswith("lesion at threshold")
    host.move_cursor((0, 0, 200))
    assert label.text.startswith("Outside the search region")


def test_other_modules_cannot_put_a_result_over_the_wrong_image(phantom):
    panel = run_demo()
    inputs, display = panel.logic.state.inputs, panel.logic.results.lesions.node.GetDisplayNode()
    get_composite_node("DWI").SetBackgroundVolumeID(inputs["t2w"].GetID())  # Segment Editor does this.
    get_composite_node("DWI").SetForegroundVolumeID(None)
    wait_until_idle(panel)
    assert (get_background("DWI"), get_overlay("DWI").GetName()) == (inputs["dwi"], "DWI evidence")

    red = slicer.mrmlScene.GetSingletonNode("Red", "vtkMRMLSliceCompositeNode")
    for image, is_drawn in [(inputs["adc"], True), (add_volume("unrelated", phantom.pet), False)]:
        red.SetBackgroundVolumeID(image.GetID())
        wait_until_idle(panel)
        assert display.IsDisplayableInView("vtkMRMLSliceNodeRed") == is_drawn
        assert display.IsDisplayableInView(get_slice_node("ADC").GetID())
