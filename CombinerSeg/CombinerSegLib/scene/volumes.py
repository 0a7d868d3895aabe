"""Conversion between volume or segmentation nodes (RAS, with transforms) and the engine's volumes (LPS)."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import ArrayLike
from vtk.util import numpy_support

from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.state import Node
from CombinerSegLib.scene.transforms import LPS_TO_RAS, copy_to_world, get_world_grid, resample_to_world
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import add_error_context

LABELMAP = "Binary labelmap"
_REVERSE_AXES = np.eye(4)[[2, 1, 0, 3]]  # Between (i, j, k) and (slice, row, column), in either direction.


def to_ras(lps: ArrayLike) -> Array:
    return np.asarray(np.asarray(lps) @ LPS_TO_RAS[:3, :3])


to_lps = to_ras  # The conversion is its own inverse.


def create_ras_matrix(grid: Grid) -> Any:
    """Return the grid's IJK-to-RAS `vtkMatrix4x4`."""
    return slicer.util.vtkMatrixFromArray(LPS_TO_RAS @ grid.affine @ _REVERSE_AXES)


def quote_node_name(node: Node) -> str:
    """Return the node's name for error messages. Reports must not use it: it may identify the patient."""
    return f"'{node.GetName()}'"


def write_volume(node: Node, volume: Volume) -> None:
    """Copy `volume` into a volume node at its world position, and remove the node's parent transform."""
    storable_dtypes = {"bool": np.uint8, "int64": np.int32, "float16": np.float32}
    array = volume.array.astype(storable_dtypes.get(volume.array.dtype.name, volume.array.dtype), copy=False)
    with slicer.util.NodeModify(node):
        node.SetAndObserveTransformNodeID(None)
        node.SetIJKToRASMatrix(create_ras_matrix(volume.grid))
        slicer.util.updateVolumeFromArray(node, array)


def write_tagged_volume(attribute: str, tag: str, name: str, volume: Volume) -> Node:
    """Write to the scalar volume whose `attribute` equals `tag`, creating it as `name` if there is none."""
    nodes, scene = slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode"), slicer.mrmlScene
    if not (node := {node.GetAttribute(attribute): node for node in nodes}.get(tag)):
        node = scene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", scene.GenerateUniqueName(name))
        node.SetAttribute(attribute, tag)
    write_volume(node, volume)
    node.CreateDefaultDisplayNodes()
    return node


def read_volume(node: Node) -> Volume:
    """Return a copy of a volume node's voxels, with its parent transforms applied."""
    with add_error_context(quote_node_name(node)):
        return copy_to_world(node, get_stored_volume(node), labels=node.IsA("vtkMRMLLabelMapVolumeNode"))


def get_stored_volume(node: Node, component: int | None = None) -> Volume:
    """Return a view of a volume node's voxels, or of one component, without its parent transforms."""
    image: Any = node.GetImageData() if node.IsA("vtkMRMLVolumeNode") else None
    if not _has_voxels(image):
        raise NodeError("the node has no image data", problem="empty")
    if component is None and (count := image.GetNumberOfScalarComponents()) > 1:
        raise NodeError(f"the volume has {count} components per voxel; expected 1", problem="components")
    node.GetIJKToRASMatrix(matrix := vtk.vtkMatrix4x4())
    return _wrap_image(image, matrix, component or 0)


def read_segments(node: Node, grid: Grid, only: Collection[int] | None = None) -> Volume:
    """Return the segments, including hidden ones, as labels from 1. Later segments overwrite earlier ones.

    `only` restricts the result to the segments with these indices.
    """
    labels = np.zeros(grid.shape, np.min_scalar_type(node.GetSegmentation().GetNumberOfSegments()))
    with add_error_context(quote_node_name(node)):
        for index, mask in iterate_stored_segments(node):
            if only is not None and index not in only:
                continue
            world = get_world_grid(node, mask.grid)
            box = grid.get_box_around(world.corners) if world else tuple(map(slice, (0, 0, 0), grid.shape))
            if not labels[box].size:
                continue
            if world and _is_same_lattice(world, grid):
                inside = Volume(mask.array, world).embed(grid.crop(box))
            else:
                inside = resample_to_world(node, mask, grid.crop(box), labels=True)
            labels[box][inside.array.view(bool)] = index + 1
    return Volume(labels, grid)


def iterate_stored_segments(node: Node) -> Iterator[tuple[int, Volume]]:
    """Yield the index and the cropped mask of each non-empty segment, without parent transforms."""
    segmentation = node.GetSegmentation()
    if not segmentation.ContainsRepresentation(LABELMAP):  # It has only surfaces, so convert a copy.
        segmentation = slicer.vtkSegmentation()
        segmentation.DeepCopy(node.GetSegmentation())
        segmentation.CreateRepresentation(LABELMAP)
    layers: dict[int, Volume | None] = {}  # Segments that do not overlap share one layer.
    for index in range(segmentation.GetNumberOfSegments()):
        segment = segmentation.GetNthSegment(index)
        layer_index = segmentation.GetLayerIndex(segmentation.GetNthSegmentID(index), LABELMAP)
        if layer_index not in layers:
            layers[layer_index] = _read_layer(segment.GetRepresentation(LABELMAP))
        if layer := layers[layer_index]:
            mask = (layer.array == segment.GetLabelValue()).view(np.uint8)
            if cropped := _crop_to_foreground(Volume(mask, layer.grid)):
                yield index, cropped


def _read_layer(image: Any) -> Volume | None:
    if not _has_voxels(image):
        return None
    image.GetImageToWorldMatrix(matrix := vtk.vtkMatrix4x4())
    return _crop_to_foreground(_wrap_image(image, matrix, 0))


def _crop_to_foreground(volume: Volume) -> Volume | None:
    """Crop to the positive voxels, or return None if there are none. `max` is much faster than `any`."""
    slices = np.flatnonzero(volume.array.max(axis=(1, 2)) > 0)
    if not slices.size:
        return None
    plane = volume.array[slices[0] : slices[-1] + 1].max(axis=0) > 0
    indices = slices, np.flatnonzero(plane.any(axis=1)), np.flatnonzero(plane.any(axis=0))
    return volume.crop(tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in indices))


def _is_same_lattice(part: Grid, whole: Grid) -> bool:
    """Return whether the grids' voxel centres coincide, in any axis order."""
    rounded = np.rint(steps := np.linalg.solve(whole.affine, part.affine))
    error = np.abs(steps - rounded) @ (*part.shape, 1)
    return bool(error.max() < 0.1 and np.abs(rounded[:3, :3]).sum() == 3 and rounded.any(0).all())


def _has_voxels(image: Any) -> bool:
    return bool(image and image.GetNumberOfPoints() > 0 and image.GetPointData().GetScalars() is not None)


def _wrap_image(image: Any, ijk_to_ras: Any, component: int) -> Volume:
    shape = image.GetDimensions()[::-1]
    array = numpy_support.vtk_to_numpy(image.GetPointData().GetScalars()).reshape(*shape, -1)[..., component]
    affine = LPS_TO_RAS @ slicer.util.arrayFromVTKMatrix(ijk_to_ras)
    affine[:, 3] = affine @ (*image.GetExtent()[::2], 1)
    return Volume(array, Grid(shape, affine @ _REVERSE_AXES))
