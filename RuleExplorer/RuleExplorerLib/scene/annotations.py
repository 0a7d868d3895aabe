"""The user's annotations of a case: segmentations of true lesions and of false positives."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import slicer
import vtk

from CombinerSegLib.scene import segmentations
from CombinerSegLib.scene.edits import DRAWN_ON_ATTRIBUTE
from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.signatures import Signature, have_same_inputs
from CombinerSegLib.scene.state import RESULT_ATTRIBUTE, Node, SceneState
from CombinerSegLib.scene.studies import check_single_case
from CombinerSegLib.scene.volumes import LABELMAP, iterate_stored_segments, quote_node_name, read_segments
from CombinerSegLib.scene.zones import parse_zone_name
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InputError

GLAND_NAMES = ("gland", "prostate", "prostate gland", "whole gland")
REJECTION_REASONS = {
    "result": "is the rule's own result. Accept its lesions one by one instead.",
    "zones": "is the zone segmentation.",
    "reported": "holds the lesions that CombinerSeg reports, so it cannot hold false positives.",
    "surfaces": "is stored as surfaces, so no segment can be added. Select None first.",
    "outside": "lies outside the images.",
}


class AnnotationError(InputError):
    """A segmentation cannot serve as annotations."""

    problem: str
    """A key of `REJECTION_REASONS`."""


class AnnotationKind(NamedTuple):
    role: str
    """Scenes store this value."""
    name: str
    colour: tuple[float, float, float]


class Segment(NamedTuple):
    id: str
    name: str
    is_included: bool


LESIONS = AnnotationKind("outlined_lesions", "True lesion", (0.25, 0.9, 0.35))
FALSE_POSITIVES = AnnotationKind("false_alarms", "False positive", (0.75, 0.45, 1.0))


class Annotations:
    """The included segments of one segmentation node. No existing segment is ever changed or deleted.

    A node attribute holds the signature of the annotated image. The selection is thus saved with the scene,
    is never used for another patient or after the image has moved, and returns with the image.
    """

    def __init__(self, kind: AnnotationKind, state: SceneState, on_modified: Callable[[], None]) -> None:
        self.kind, self._state, self._on_modified = kind, state, on_modified
        self._attribute = f"RuleExplorer.{kind.role}"
        self._observer = NodeObserver(segmentations.CONTENT_EVENTS, self._invalidate_mask)
        self._image: tuple[Signature, Grid] | None = None
        self._node: Node | None = None
        self._mask: Volume | None = None
        self._mask_source: tuple[Node | None] | None = None
        """The node that `_mask` was read from, while the mask is valid."""

    @property
    def node(self) -> Node | None:
        return self._node if self._node and slicer.mrmlScene.IsNodePresent(self._node) else None

    def list_segments(self) -> list[Segment]:
        """Return the node's segments. Those named as the gland or a zone are excluded by default."""
        if not (node := self.node):
            return []
        segments, overrides = [], self._read_attribute(node).get("ticks", {})
        for segment_id in node.GetSegmentation().GetSegmentIDs():
            name = node.GetSegmentation().GetSegment(segment_id).GetName() or ""
            is_anatomy = parse_zone_name(name) or name.strip().lower() in GLAND_NAMES
            segments.append(Segment(segment_id, name, overrides.get(segment_id, not is_anatomy)))
        return segments

    def set_image(self, image: tuple[Signature, Grid] | None) -> None:
        """Find the segmentation that annotates the image with this signature and canonical grid."""
        self._image, self._node, self._mask, self._mask_source = image, None, None, None
        for node in slicer.util.getNodesByClass("vtkMRMLSegmentationNode"):
            if image and have_same_inputs(self._read_attribute(node).get("image", {}), image[0]):
                self._node = node
        self._observer.observe_nodes(self._node)
        if self._node and _is_module_node(self._node):
            self._node.SetDisplayVisibility(True)  # CombinerSeg hides it whenever the case changes.

    def select_node(self, node: Node | None) -> None:
        """Use `node` for the current image. Raises InputError if it is unsuitable."""
        assert self._image
        if node is self.node:
            return
        if node:
            if node is self._state.get_node("result_lesions"):
                raise _create_error(node, "result")
            if node in (self._state.get_node("result_zones"), self._state.get_node("zones")):
                raise _create_error(node, "zones")
            if self.kind is FALSE_POSITIVES and node.GetAttribute(DRAWN_ON_ATTRIBUTE):
                raise _create_error(node, "reported")
            check_single_case({**self._state.inputs, "annotations": node})
        while previous := self.node:  # A cloned node has the attribute too.
            previous.RemoveAttribute(self._attribute)
            self.set_image(self._image)
        if node:
            node.SetAttribute(self._attribute, json.dumps({"image": self._image[0]}))
        self.set_image(self._image)

    def set_included(self, segment_id: str, is_included: bool) -> None:
        node = self.node
        assert node
        record = self._read_attribute(node)
        record.setdefault("ticks", {})[segment_id] = is_included
        node.SetAttribute(self._attribute, json.dumps(record))
        if _is_module_node(node):
            node.GetDisplayNode().SetSegmentVisibility(segment_id, is_included)
        self._invalidate_mask()

    def add_segment(self, mask: Volume | None = None) -> str:
        """Add a segment, empty or with a `mask` in world space, and return its ID."""
        node = self.node or self._create_node()
        segmentation, segment = node.GetSegmentation(), slicer.vtkSegment()
        if segmentation.GetSourceRepresentationName() != LABELMAP:
            raise _create_error(node, "surfaces")
        name = f"{self.kind.name} {segmentation.GetNumberOfSegments() + 1}"
        if not mask:
            return str(segmentation.AddEmptySegment("", name, self.kind.colour))
        image = segmentations.create_oriented_image(mask)
        if parent := node.GetParentTransformNode():
            parent.GetTransformFromWorld(from_world := vtk.vtkGeneralTransform())
            slicer.vtkOrientedImageDataResample.TransformOrientedImage(image, from_world)
        segment.SetName(name)
        segment.SetColor(self.kind.colour)
        segment.AddRepresentation(LABELMAP, image)
        segmentation.AddSegment(segment)
        return str(segmentation.GetSegmentIdBySegment(segment))

    def read_mask(self, indices: list[int]) -> Volume:
        """Return the union of the segments at `indices`, on the image's grid."""
        assert self._image
        grid = self._image[1]
        labels = read_segments(self.node, grid, indices).array if indices else np.zeros(grid.shape, bool)
        return Volume(labels > 0, grid)

    def get_mask(self) -> Volume:
        """Return the union of the included segments. It is the same object until its voxels change."""
        node = self.node
        if not self._mask or self._mask_source != (node,):
            included = [index for index, segment in enumerate(self.list_segments()) if segment.is_included]
            mask = self.read_mask(included)
            is_empty = included and not mask.array.any()
            if is_empty and any(index in included for index, _ in iterate_stored_segments(node)):
                raise _create_error(node, "outside")
            if not (self._mask and np.array_equal(mask.array, self._mask.array)):
                self._mask = mask
            self._mask_source = (node,)
        return self._mask

    def _create_node(self) -> Node:
        assert self._image
        node = self._state.create_node(self.kind.role, "vtkMRMLSegmentationNode", f"{self.kind.name}s")
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().SetVisibility2DFill(False)
        node.GetDisplayNode().SetSliceIntersectionThickness(2)
        segmentations.set_reference_geometry(node, self._image[1])
        self.select_node(node)
        return node

    def _read_attribute(self, node: Node) -> dict[str, Any]:
        return dict(json.loads(node.GetAttribute(self._attribute) or "{}"))

    def _invalidate_mask(self) -> None:
        self._mask_source = None
        self._on_modified()


def _is_module_node(node: Node) -> bool:
    """Return whether this module created `node`. The display of any other node is the user's."""
    return node.GetAttribute(RESULT_ATTRIBUTE) in (LESIONS.role, FALSE_POSITIVES.role)


def _create_error(node: Node, problem: str) -> AnnotationError:
    return AnnotationError(f"{quote_node_name(node)} {REJECTION_REASONS[problem]}", problem=problem)
