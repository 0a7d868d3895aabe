"""Manually edited lesion segmentations. They are hidden when unused, and never overwritten or deleted."""

import json
from collections.abc import Callable

import slicer

from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.segmentations import CONTENT_EVENTS
from CombinerSegLib.scene.signatures import Signature, have_same_inputs, have_same_voxels
from CombinerSegLib.scene.state import Node
from CombinerSegLib.scene.volumes import read_segments
from hypercombiner.data.volume import Grid, Volume

DRAWN_ON_ATTRIBUTE = "CombinerSeg.DrawnOn"
"""The node attribute with the signature of the image that a segmentation was edited on."""
IN_USE_ATTRIBUTE = "CombinerSeg.InUse"
EDITED_COLOUR = (0.25, 0.9, 0.35)


class EditedLesions:
    """The edited copy in use. It is hidden while another image is selected, and returns with its image."""

    _node: Node | None = None
    _image_signature: Signature | None = None
    _labels: Volume | None = None

    def __init__(self, on_modified: Callable[[], None]) -> None:
        self._on_modified, self._observer = on_modified, NodeObserver(CONTENT_EVENTS, self._invalidate_labels)

    @property
    def node(self) -> Node | None:
        return self._node if self._node and slicer.mrmlScene.IsNodePresent(self._node) else None

    @property
    def copies(self) -> list[Node]:
        """Every copy that was edited on the current image's voxels, even if the image has moved since."""
        image = self._image_signature
        return [node for node, drawn_on in _list_copies() if image and have_same_voxels(drawn_on, image)]

    def add_copy(self, node: Node, image_signature: Signature | None) -> None:
        """Use a newly edited segmentation instead of any earlier one."""
        if (segmentation := node.GetSegmentation()).GetNumberOfSegments():
            segmentation.GetNthSegment(0).SetColor(EDITED_COLOUR)
        self._image_signature = image_signature
        self.select_copy(node)

    def select_copy(self, node: Node | None) -> None:
        """Report the lesions of `node`, or those of the rule if it is None."""
        for copy in self.copies:
            copy.RemoveAttribute(IN_USE_ATTRIBUTE)
        if node:
            node.SetAttribute(DRAWN_ON_ATTRIBUTE, json.dumps(self._image_signature or {}))
            node.SetAttribute(IN_USE_ATTRIBUTE, "true")
        self.set_image(self._image_signature)

    def set_image(self, signature: Signature | None) -> None:
        """Use the copy that was last in use on the image with `signature`, and hide the others."""
        self.release_node()
        self._image_signature = signature
        for node, drawn_on in reversed(_list_copies()):
            if signature and node.GetAttribute(IN_USE_ATTRIBUTE) and have_same_inputs(drawn_on, signature):
                self._node = self._node or node
            node.SetDisplayVisibility(node is self._node)
        self._observer.observe_nodes(self._node)

    def release_node(self) -> None:
        self._observer.observe_nodes()
        self._node = self._image_signature = self._labels = None

    def read_labels(self, grid: Grid) -> Volume | None:
        """Return the copy in use as labels on `grid`, or None if no copy is in use."""
        if not self.node:
            return None
        if self._labels is None or self._labels.grid is not grid:
            self._labels = read_segments(self._node, grid)
        return self._labels

    def _invalidate_labels(self) -> None:
        self._labels = None
        self._on_modified()


def open_segment_editor(segmentation: Node, image: Node) -> Node:
    """Switch to Segment Editor, and return its parameter node."""
    if not (editor := slicer.mrmlScene.GetSingletonNode("SegmentEditor", "vtkMRMLSegmentEditorNode")):
        editor = slicer.vtkMRMLSegmentEditorNode()
        editor.SetSingletonTag("SegmentEditor")
        editor = slicer.mrmlScene.AddNode(editor)
    editor.SetAndObserveSegmentationNode(segmentation)
    editor.SetAndObserveSourceVolumeNode(image)
    slicer.util.selectModule("SegmentEditor")
    return editor


def _list_copies() -> list[tuple[Node, Signature]]:
    nodes = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    return [(node, json.loads(text)) for node in nodes if (text := node.GetAttribute(DRAWN_ON_ATTRIBUTE))]
