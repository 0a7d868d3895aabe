"""The user's annotations, on a synthetic result. No network runs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import slicer
import vtk
from scipy.spatial.transform import Rotation

import host
from CombinerSegLib.scene.errors import MixedCaseError
from CombinerSegLib.scene.segmentations import create_oriented_image
from CombinerSegLib.scene.signatures import compute_signature
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.inference.result import Provenance
from hypercombiner.rules import preset
from hypercombiner.worker import handlers
from RuleExplorerLib.scene.annotations import AnnotationError
from support.combinerseg_panel import add_volume, get_table_rows, open_panel, paint_segment
from support.geometry import make_axial_volume
from support.rule_explorer_panel import annotate_lesion, open_explorer, wait_until_explorer_idle

LESION_BOX, OTHER_BOX = np.s_[3:6, 8:16, 20:28], np.s_[2:5, 20:26, 4:10]


def make_rigid_matrix(degrees, translation):
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), translation])
    return matrix


AXIAL_GRID = make_axial_volume(np.zeros((8, 32, 32)), (3, 1, 1)).grid
GRID = Grid(AXIAL_GRID.shape, make_rigid_matrix((14, 0, 6), (5, -9, 20)) @ AXIAL_GRID.affine)


def make_mask(box):
    mask = np.zeros(GRID.shape, bool)
    mask[box] = True
    return mask


def add_image(seed):
    return add_volume("image", Volume(np.random.default_rng(seed).random(GRID.shape, np.float32), GRID))


def add_segmentation(grid=GRID, **masks):
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Reader")
    node.CreateDefaultDisplayNodes()
    for name, mask in masks.items():
        node.AddSegmentFromBinaryLabelmapRepresentation(create_oriented_image(Volume(mask, grid)), name)
    return node


def show_case(panel, image, boxes=(LESION_BOX,), models=None):
    """Give CombinerSeg a result for `image`, with a lesion in each box."""
    combiner = panel.logic.combiner
    wait_until_explorer_idle(panel)
    combiner.set_inputs({"t2w": image})
    region = Region.from_zones(Volume(np.ones(GRID.shape, np.uint8), GRID), 0)
    summary = CaseSummary(GRID, region, Provenance(models or {}, "cpu", ()), {}, ("t2w",), 0.5)
    label_map = sum(label * make_mask(box) for label, box in enumerate(boxes, start=1))
    labels = region.extract_values(Volume(label_map, GRID)).astype(np.uint16)
    values, signature = (labels > 0).astype(np.float32), compute_signature({"t2w": image})
    combiner.results.begin_case(summary, {"inputs": signature, "image": signature})
    combiner.results.show_result(
        summary.build_result(preset("pirads", ["t2w"]), {"t2w": values}, values, labels)
    )
    combiner.notify_changed()
    wait_until_explorer_idle(panel)


@pytest.fixture
def requests():
    """The requests that the panel's worker was given. None is run."""
    return []


@pytest.fixture
def panel(monkeypatch, requests):
    open_panel()
    panel = open_explorer()
    monkeypatch.setattr(panel.logic.scheduler.task.worker, "submit", requests.append)
    monkeypatch.setattr(panel.logic.combiner, "read_case", lambda: "the case")
    show_case(panel, add_image(0))
    return panel


def select_lesions(panel, node):
    host.select_item(panel.annotations.selectors[panel.logic.lesions], node)
    wait_until_explorer_idle(panel)


def assert_rejected(panel, annotations, node, error_type):
    """Check that the panel shows the error of selecting `node`, and return that error."""
    with pytest.raises(error_type) as raised:
        annotations.select_node(node)
    host.select_item(selector := panel.annotations.selectors[annotations], node)
    assert panel.annotations.message_label.text == str(raised.value)
    assert node not in (selector.currentNode(), annotations.node)
    return raised.value


@pytest.mark.parametrize("is_warp", [False, True])
def test_annotations_are_read_and_added_in_world_space(panel, is_warp):
    matrix, flip = make_rigid_matrix((0, 20, -30), (40, 3, -12)), np.diag([-1, -1, 1, 1])
    node = add_segmentation(
        Grid(GRID.shape, np.linalg.solve(matrix, GRID.affine)), Other=make_mask(OTHER_BOX)
    )
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    slicer.util.updateTransformMatrixFromArray(transform, flip @ matrix @ flip)
    if is_warp:  # The same motion, in a form that Slicer does not know to be linear.
        source, target, spline = vtk.vtkPoints(), vtk.vtkPoints(), vtk.vtkThinPlateSplineTransform()
        for point in np.random.default_rng(0).uniform(-80, 80, (8, 3)):
            source.InsertNextPoint(point)
            target.InsertNextPoint((flip @ matrix @ flip @ [*point, 1])[:3])
        spline.SetBasisToR()
        spline.SetSourceLandmarks(source)
        spline.SetTargetLandmarks(target)
        transform.SetAndObserveTransformToParent(spline)
    node.SetAndObserveTransformNodeID(transform.GetID())
    select_lesions(panel, node)
    assert np.array_equal(panel.logic.lesions.get_mask().array, make_mask(OTHER_BOX))
    annotate_lesion(panel, 0, panel.annotations.accept_button)
    differences = panel.logic.lesions.get_mask().array != make_mask(OTHER_BOX) | make_mask(LESION_BOX)
    assert differences.sum() <= 0.15 * make_mask(LESION_BOX).sum() * is_warp  # A warp resamples it twice.


def test_the_highlighted_lesion_is_the_one_that_is_annotated(panel):
    show_case(panel, add_image(1), (LESION_BOX, OTHER_BOX))
    host.click_cell(panel.uncertainty.table, 0, 0)
    host.press_key(panel.uncertainty.table, "Down")
    host.click_button(panel.annotations.reject_button)
    assert np.array_equal(panel.logic.false_positives.get_mask().array, make_mask(OTHER_BOX))


def test_a_false_positive_is_never_added_to_the_lesions_that_combinerseg_reports(panel):
    edited = panel.logic.combiner.results.lesions.node
    paint_segment(edited, GRID.to_positions([6, 22, 22]))
    wait_until_explorer_idle(panel)
    assert assert_rejected(panel, panel.logic.false_positives, edited, AnnotationError).problem == "reported"
    annotate_lesion(panel, 0, panel.annotations.reject_button)
    assert edited.GetSegmentation().GetNumberOfSegments() == 1
    select_lesions(panel, edited)
    assert panel.logic.lesions.node is edited


@pytest.mark.parametrize(("changed_kind", "is_stopped"), [("significance", False), ("lesions", True)])
def test_only_the_models_that_rules_use_must_match_combinersegs(panel, requests, changed_kind, is_stopped):
    kinds = ("lesions", "significance")
    models = {kind: {"name": kind, "sha256": "a", "licence": "", "limits": f"Of {kind}."} for kind in kinds}
    show_case(panel, add_image(1), models=models)
    provenance = Provenance(models | {changed_kind: {"sha256": "b"}}, "cpu", ())
    requests[-1].on_success(replace(panel.logic.combiner.results.summary, provenance=provenance))
    assert (panel.logic.scheduler.stop_status is not None) == is_stopped
    assert [f"Of {kind}." in panel.limits_label.text for kind in kinds] == [True, False]


def test_only_checked_segments_are_included_and_the_gland_starts_unchecked(panel):
    masks = {"Focus": make_mask(OTHER_BOX), "Prostate": make_mask(np.s_[:]), "PZ": make_mask(LESION_BOX)}
    select_lesions(panel, add_segmentation(**masks))
    assert np.array_equal(panel.logic.lesions.get_mask().array, masks["Focus"])
    host.click_cell(panel.annotations.table, 0, 0)
    host.click_cell(panel.annotations.table, 2, 0)
    assert np.array_equal(panel.logic.lesions.get_mask().array, masks["PZ"])


def test_an_edit_that_changes_no_voxel_does_not_repeat_the_rule_search(panel):
    select_lesions(panel, add_segmentation(Focus=make_mask(OTHER_BOX)))
    mask = panel.logic.lesions.get_mask()
    panel.logic.lesions.add_segment()
    assert panel.logic.lesions.get_mask() is mask


def test_the_node_attributes_that_scenes_store_are_read(panel):
    image, record = add_image(1), {"ticks": {"Excluded": False}}
    for role, box in (("outlined_lesions", LESION_BOX), ("false_alarms", OTHER_BOX)):
        node = add_segmentation(Focus=make_mask(box))
        node.AddSegmentFromBinaryLabelmapRepresentation(
            create_oriented_image(Volume(make_mask(np.s_[0]), GRID)), "Other", None, "Excluded"
        )
        node.SetAttribute(
            f"RuleExplorer.{role}", json.dumps(record | {"image": compute_signature({"t2w": image})})
        )
    show_case(panel, image)
    assert np.array_equal(panel.logic.lesions.get_mask().array, make_mask(LESION_BOX))
    assert np.array_equal(panel.logic.false_positives.get_mask().array, make_mask(OTHER_BOX))


def test_drawing_opens_the_editor_on_a_new_segment_and_each_stroke_is_included(panel):
    annotations = panel.logic.false_positives
    host.click_button(panel.annotations.draw_buttons[annotations])
    editor = slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")
    assert slicer.util.moduleSelector().selectedModule == "SegmentEditor"
    assert editor.GetSegmentationNode() is annotations.node
    assert editor.GetSelectedSegmentID() == annotations.node.GetSegmentation().GetNthSegmentID(0)
    assert not annotations.get_mask().array.any()
    paint_segment(annotations.node, GRID.to_positions([4, 12, 24]))
    assert np.array_equal(annotations.get_mask().array, make_mask(np.s_[4, 8:16, 20:28]))
    slicer.mrmlScene.RemoveNode(annotations.node)
    assert not annotations.get_mask().array.any()


def test_annotations_are_not_used_for_another_image_and_return_with_their_own(panel):
    annotate_lesion(panel, 0, panel.annotations.accept_button)
    first_image, node = panel.logic.state.inputs["t2w"], panel.logic.lesions.node
    show_case(panel, add_image(1))
    assert not panel.logic.lesions.get_mask().array.any()
    assert (get_table_rows(panel.annotations.table), node.GetDisplayVisibility()) == ([], False)
    show_case(panel, first_image)
    assert np.array_equal(panel.logic.lesions.get_mask().array, make_mask(LESION_BOX))
    assert node.GetDisplayVisibility()


def test_the_case_is_loaded_with_combinersegs_options_and_dropped_when_they_change(panel, requests):
    combiner = panel.logic.combiner
    for key, value in {"register": "rigid", "model": "models", "smooth": True}.items():
        combiner.set_option(key, value)
    wait_until_explorer_idle(panel)
    assert panel.uncertainty.table.rowCount == 0
    show_case(panel, combiner.state.inputs["t2w"])
    expected = {"case": "the case", "config": InferenceConfig(Path("models"), register="rigid")}
    assert (requests[-1].handler, requests[-1].arguments) == (handlers.load_case, expected)
    assert "Smoothing is on" in panel.summary.settings_label.text


def test_unsuitable_segmentations_are_rejected(panel):
    lesions, results = panel.logic.lesions, panel.logic.combiner.results
    assert assert_rejected(panel, lesions, results.lesions.node, AnnotationError).problem == "result"
    zones = panel.logic.state.get_node("result_zones")
    assert assert_rejected(panel, lesions, zones, AnnotationError).problem == "zones"
    distant_grid = Grid(GRID.shape, make_rigid_matrix((0, 0, 0), (0, 0, 500)) @ GRID.affine)
    select_lesions(panel, add_segmentation(distant_grid, Distant=make_mask(LESION_BOX)))
    error = panel.logic.annotation_error.error
    assert (error.problem, panel.summary.status_label.text) == ("outside", str(error))

    hierarchy = slicer.vtkMRMLSubjectHierarchyNode.GetSubjectHierarchyNode(slicer.mrmlScene)
    foreign = add_segmentation(Focus=make_mask(LESION_BOX))
    for name, node in (("A", panel.logic.state.inputs["t2w"]), ("B", foreign)):
        patient = hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), name)
        hierarchy.SetItemUID(patient, "DICOM", name)
        hierarchy.CreateItem(patient, node)
    assert assert_rejected(panel, lesions, foreign, MixedCaseError).level == "patient"
