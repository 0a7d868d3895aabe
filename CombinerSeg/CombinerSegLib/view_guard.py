"""Prevents other modules' changes to the slice views from showing a result over the wrong image."""

import slicer
import vtk

from CombinerSegLib.scene import views
from CombinerSegLib.scene.derived_images import get_displaced_inputs, get_displayed_inputs
from CombinerSegLib.scene.dicom_origin import get_dicom_origin
from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.state import RESULT_ATTRIBUTE, Node, SceneState, list_result_segmentations
from CombinerSegLib.signals import Callback, create_timer


class ViewGuard:
    """Recheck the views after each change. `on_restored` is called when their backgrounds were reset."""

    def __init__(self, state: SceneState, on_restored: Callback) -> None:
        self._state, self._on_restored = state, on_restored
        self.timer = create_timer(0, self._check_views)
        self._observer = NodeObserver([vtk.vtkCommand.ModifiedEvent], self.request_check)

    def request_check(self) -> None:
        if not self._state.error:
            self.timer.start()

    def release_scene(self) -> None:
        self.timer.stop()
        self._observer.observe_nodes()

    def _check_views(self) -> None:
        if slicer.mrmlScene.IsBatchProcessing():
            return  # EndBatchProcessEvent requests another check.
        inputs = get_displayed_inputs(self._state)
        if not views.are_backgrounds_set(inputs):
            views.set_backgrounds(inputs)
            self._on_restored()
        composite_nodes = slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode")
        _restrict_segmentation_views(self._state, composite_nodes)
        self._observer.observe_nodes(*composite_nodes)


def _restrict_segmentation_views(state: SceneState, composite_nodes: list[Node]) -> None:
    """Show result segmentations only in 3D, and over an input or another series of its study.

    An input that registration moved is excluded, and a moved PET excludes every PET and CT.
    """
    images, moved = get_displayed_inputs(state).values(), get_displaced_inputs(state)
    unmoved = [node for name, node in state.inputs.items() if name not in {*moved, "ct"}]
    studies = {get_dicom_origin(node).study_uid for node in unmoved} - {""}

    def is_aligned(image: Node | None) -> bool:
        if not image or image in map(state.get_node, moved):
            return False
        if image in images or image.GetAttribute(RESULT_ATTRIBUTE):
            return True
        origin = get_dicom_origin(image)
        return origin.study_uid in studies and not ("pet" in moved and origin.modality in ("PT", "CT"))

    allowed = slicer.util.getNodesByClass("vtkMRMLViewNode")
    for composite in composite_nodes:
        if is_aligned(composite.GetNodeReference("backgroundVolume")):
            allowed.append(slicer.mrmlScene.GetSingletonNode(composite.GetLayoutName(), "vtkMRMLSliceNode"))
    view_ids = tuple(view.GetID() for view in allowed if view)
    for node in list_result_segmentations():
        if (display := node.GetDisplayNode()) and display.GetViewNodeIDs() != view_ids:
            display.SetViewNodeIDs(view_ids)
