"""Segmentation nodes that the module writes until the user edits them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import numpy_to_vtk

from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.state import RESULT_ATTRIBUTE, Node, SceneState
from CombinerSegLib.scene.volumes import LABELMAP, create_ras_matrix, read_segments
from hypercombiner.data.volume import Grid, Volume

CONTENT_EVENTS = (
    slicer.vtkSegmentation.SourceRepresentationModified,
    slicer.vtkSegmentation.SegmentModified,  # The only event that Undo emits.
    slicer.vtkSegmentation.SegmentAdded,
    slicer.vtkSegmentation.SegmentRemoved,
    slicer.vtkMRMLTransformableNode.TransformModifiedEvent,
)


@dataclass(frozen=True)
class SegmentStyle:
    name: str
    colour: tuple[float, float, float]
    opacity_3d: float = 1.0


class ResultSegmentation:
    """The segmentation node with the role `result_<name>`.

    `on_modified` is called for every content event. Saving the scene and opening Segment Editor also emit
    those, so `check_for_edits` compares the voxels. It releases an edited node and passes it to `on_edited`.
    """

    def __init__(
        self,
        state: SceneState,
        name: str,
        styles: Sequence[SegmentStyle],
        on_modified: Callable[[], None],
        on_edited: Callable[[Node], None],
    ) -> None:
        self._state, self._name, self._role, self._styles = state, name, f"result_{name}", styles
        self._on_modified, self._on_edited = on_modified, on_edited
        self._observer = NodeObserver(CONTENT_EVENTS, self._on_content_event)
        self._written: tuple[Volume, Grid] | None = None
        self._may_be_edited = self._is_writing = False

    @property
    def node(self) -> Node | None:
        return self._state.get_node(self._role)

    def write_labels(self, labels: Volume, grid: Grid) -> None:
        """Write label n to the nth segment. `labels` covers part of `grid`, all of which can be painted."""
        self.check_for_edits()
        self._is_writing = True
        try:
            node = self.node or self._create_node(grid)
            if node.GetSegmentation().ContainsRepresentation("Closed surface"):
                node.RemoveClosedSurfaceRepresentation()  # Otherwise every write would rebuild it.
            logic = slicer.vtkSlicerSegmentationsModuleLogic
            for index in range(len(self._styles)):
                image = create_oriented_image(Volume(labels.array == index + 1, labels.grid))
                segment_id = node.GetSegmentation().GetNthSegmentID(index)
                logic.SetBinaryLabelmapToSegment(image, node, segment_id, logic.MODE_REPLACE)
        finally:
            self._is_writing = False
        self._written = labels, grid

    def adopt_node(self, written: tuple[Volume, Grid] | None) -> None:
        """Track the node of a newly opened scene. `written` is the last input of `write_labels`, if known."""
        self._written, self._may_be_edited = written, True
        self._observer.observe_nodes(self.node)

    def check_for_edits(self) -> None:
        if self._may_be_edited and (node := self.node) and not self._is_unchanged(node):
            self._observer.observe_nodes()
            self._state.set_node(self._role, None)
            node.SetAttribute(RESULT_ATTRIBUTE, "edited")
            node.SetName(slicer.mrmlScene.GenerateUniqueName(f"{node.GetName()} (edited)"))
            self._on_edited(node)
        self._may_be_edited = False

    def remove_node(self) -> None:
        self.check_for_edits()
        self._observer.observe_nodes()
        self._state.remove_node(self._role)

    def _is_unchanged(self, node: Node) -> bool:
        if not self._written or node.GetSegmentation().GetNumberOfSegments() != len(self._styles):
            return False
        labels, grid = self._written
        return np.array_equal(read_segments(node, grid).array, labels.embed(grid).array)

    def _create_node(self, grid: Grid) -> Node:
        node = self._state.create_node(self._role, "vtkMRMLSegmentationNode", self._name.title())
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().SetPreferredDisplayRepresentationName2D(LABELMAP)
        node.GetDisplayNode().SetVisibility2DFill(False)  # A fill would obscure the images.
        set_reference_geometry(node, grid)
        for style in self._styles:
            segment_id = node.GetSegmentation().AddEmptySegment("", style.name, style.colour)
            node.GetDisplayNode().SetSegmentOpacity3D(segment_id, style.opacity_3d)
        self._observer.observe_nodes(node)
        return node

    def _on_content_event(self) -> None:
        if not self._is_writing:
            self._may_be_edited = True
            self._on_modified()


def set_reference_geometry(node: Node, grid: Grid) -> None:
    """Set the voxel grid that Segment Editor paints on."""
    converter, image = slicer.vtkSegmentationConverter, Volume(np.zeros(grid.shape, bool), grid)
    geometry = converter.SerializeImageGeometry(create_oriented_image(image))
    parameter = converter.GetReferenceImageGeometryParameterName()
    node.GetSegmentation().SetConversionParameter(parameter, geometry)


def create_oriented_image(mask: Volume) -> Node:
    image = slicer.vtkOrientedImageData()
    image.SetDimensions(*map(int, mask.grid.shape[::-1]))
    scalars = numpy_to_vtk(mask.array.ravel(), deep=True, array_type=vtk.VTK_UNSIGNED_CHAR)
    image.GetPointData().SetScalars(scalars)
    image.SetImageToWorldMatrix(create_ras_matrix(mask.grid))
    return image
