"""Application of a node's parent transforms. Positions are LPS in mm, as in the engine."""

from collections.abc import Iterator, Sequence

import numpy as np
import SimpleITK as sitk
import slicer
import vtk
from vtk.util import numpy_support

from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.state import Node
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.io.validation import check_geometry, check_size

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Its own inverse.
_WARP_STEP_MM = 2  # Inverting a warp at every voxel would take seconds.


def iterate_parent_transforms(node: Node) -> Iterator[Node]:
    """Yield the transform nodes above `node`, nearest first."""
    while (node := node.GetParentTransformNode()) is not None:
        yield node


def get_user_transforms(node: Node) -> list[Node]:
    """Return the parent transforms, except the one with which Slicer corrects uneven slice spacing."""
    parents = iterate_parent_transforms(node)
    return [parent for parent in parents if "acquisition transform" not in (parent.GetName() or "")]


def transform_to_world(node: Node, positions: Array) -> Array:
    return _transform_positions(positions, node.GetParentTransformNode(), None)


def get_world_grid(node: Node, grid: Grid) -> Grid | None:
    """Return `grid` after the node's transforms, or None if they shear or warp it."""
    matrix = vtk.vtkMatrix4x4()
    if (parent := node.GetParentTransformNode()) is not None:
        if not parent.IsTransformToWorldLinear():
            return None
        parent.GetMatrixTransformToWorld(matrix)
    world = Grid(grid.shape, LPS_TO_RAS @ slicer.util.arrayFromVTKMatrix(matrix) @ LPS_TO_RAS @ grid.affine)
    if not np.isfinite(world.affine).all() or not world.voxel_ml:
        raise NodeError("the image-to-world matrix is singular or not finite", problem="geometry")
    axes = world.affine[:3, :3] / world.spacing
    return world if np.allclose(axes.T @ axes, np.eye(3), atol=2e-3) else None


def copy_to_world(node: Node, volume: Volume, *, labels: bool = False) -> Volume:
    """Return a copy of the node's `volume` in world space, resampled only if it is sheared or warped."""
    if grid := get_world_grid(node, volume.grid):
        return Volume(volume.array.copy(), grid)
    return resample_to_world(node, volume, _fit_world_grid(node, volume.grid), labels=labels)


def resample_to_world(node: Node, volume: Volume, grid: Grid, *, labels: bool) -> Volume:
    """Resample the node's `volume` to a world-space `grid`, with 0 outside the volume."""
    # ITK works in voxel indices here. The displacement from target to source is sampled on a coarser lattice.
    steps = np.maximum(_WARP_STEP_MM // grid.spacing, 1)
    axes = [np.arange(0, size - 1 + step + 0.5, step) for size, step in zip(grid.shape, steps, strict=True)]
    targets = create_lattice(axes)
    positions = _transform_positions(grid.to_positions(targets), None, node.GetParentTransformNode())
    field = sitk.GetImageFromArray((volume.grid.to_indices(positions) - targets)[..., ::-1], isVector=True)
    field.SetSpacing(steps[::-1].tolist())
    image = sitk.Resample(
        sitk.GetImageFromArray(volume.array if labels else volume.array.astype(np.float32)),
        [int(size) for size in grid.shape[::-1]],
        sitk.DisplacementFieldTransform(field),
        sitk.sitkNearestNeighbor if labels else sitk.sitkLinear,
    )
    return Volume(sitk.GetArrayFromImage(image), grid)


def create_lattice(axes: Sequence[Array]) -> Array:
    """Return every combination of three index arrays, with the shape (slices, rows, columns, 3)."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _fit_world_grid(node: Node, grid: Grid) -> Grid:
    """Return an orthogonal grid that covers the transformed voxels, with their spacing and slice planes."""
    check_size(grid.shape[::-1])
    indices = create_lattice([np.linspace(0, size - 1, 9) for size in grid.shape]).reshape(-1, 3)
    positions = transform_to_world(node, grid.to_positions(indices))
    steps = np.linalg.lstsq(indices - indices.mean(axis=0), positions - positions.mean(axis=0))[0].T
    axes, lengths = np.linalg.qr(steps[:, ::-1])  # Columns first, so that a tilt preserves the slice planes.
    affine = np.eye(4)
    affine[:3, :3] = (axes * np.diag(lengths))[:, ::-1]
    check_geometry(fitted := Grid(grid.shape, affine.copy()))
    fitted_indices = fitted.to_indices(positions)
    intervals = np.maximum(np.rint(extent := np.ptp(fitted_indices, axis=0)), 1)
    affine[:3, :3] *= extent / intervals
    affine[:3, 3] = fitted.to_positions(fitted_indices.min(axis=0))
    shape = tuple(int(count) + 1 for count in intervals)
    check_size(shape[::-1])
    return Grid(shape, affine)


def _transform_positions(positions: Array, source: Node, target: Node) -> Array:
    """Map positions from the space of one transform node to that of another. None is world space."""
    transform, flip = vtk.vtkGeneralTransform(), LPS_TO_RAS[:3, :3]
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(source, target, transform)
    points, transformed = vtk.vtkPoints(), vtk.vtkPoints()
    points.SetData(numpy_support.numpy_to_vtk(positions.reshape(-1, 3) @ flip, deep=True))
    transformed.SetDataTypeToDouble()
    transform.TransformPoints(points, transformed)
    return np.reshape(numpy_support.vtk_to_numpy(transformed.GetData()) @ flip, positions.shape)
