"""The linked slice views, each showing one modality and its overlay."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import slicer
from numpy.typing import ArrayLike

from CombinerSegLib.scene.layouts import get_layout_id, get_view_name, register_layouts
from CombinerSegLib.scene.state import Node, Nodes
from CombinerSegLib.scene.transforms import get_world_grid
from CombinerSegLib.scene.volumes import get_stored_volume, to_ras
from hypercombiner.data.modalities import MODALITIES
from hypercombiner.data.volume import Grid
from hypercombiner.errors import InputError

MARGIN_MM = 30


def set_layout(inputs: Nodes) -> None:
    if modalities := [name for name in MODALITIES if name in inputs]:
        register_layouts()
        slicer.app.layoutManager().setLayout(get_layout_id(modalities))


def set_backgrounds(inputs: Nodes) -> None:
    for name, composite in _get_view_nodes("vtkMRMLSliceCompositeNode").items():
        composite.SetBackgroundVolumeID(inputs[name].GetID() if name in inputs else None)
        composite.SetLinkedControl(True)
        composite.SetHotLinkedControl(True)
        # A volume that is loaded later, possibly another patient's, must not appear under the outlines.
        composite.SetDoPropagateVolumeSelection(False)


def are_backgrounds_set(inputs: Nodes) -> bool:
    """Return whether each view shows its own modality. Segment Editor puts one image in every view."""
    composites = _get_view_nodes("vtkMRMLSliceCompositeNode").items()
    return all(node.GetNodeReference("backgroundVolume") is inputs.get(name) for name, node in composites)


def set_overlays(overlays: Mapping[str, Node | None], opacity: float) -> None:
    for name, composite in _get_view_nodes("vtkMRMLSliceCompositeNode").items():
        composite.SetForegroundVolumeID(node.GetID() if (node := overlays.get(name)) else None)
        composite.SetForegroundOpacity(opacity)


def fit_to_image(node: Node) -> None:
    with suppress(InputError):  # Running the case reports the error.
        grid = get_stored_volume(node, component=0).grid
        fit_to_grid((get_world_grid(node, grid) or grid).to_canonical())


def fit_to_grid(grid: Grid) -> None:
    """Fit every view to the middle slice of a canonical grid, in radiological orientation."""
    superior, posterior, left = to_ras((grid.affine[:3, :3] / grid.spacing).T)
    centre = to_ras(grid.to_positions([grid.shape[0] // 2, (grid.shape[1] - 1) / 2, (grid.shape[2] - 1) / 2]))
    slice_to_ras = np.eye(4)
    slice_to_ras[:3] = np.transpose([left, -posterior, superior, centre])
    width_mm = (grid.spacing * grid.shape)[1:].max() + MARGIN_MM
    for view in _get_view_nodes("vtkMRMLSliceNode").values():
        columns, rows, _ = view.GetDimensions()
        pixel_mm = float(width_mm / min(columns, rows))
        view.SetXYZOrigin(0, 0, 0)
        view.SetFieldOfView(columns * pixel_mm, rows * pixel_mm, view.GetFieldOfView()[2])
        slicer.util.updateVTKMatrixFromArray(view.GetSliceToRAS(), slice_to_ras)
        view.UpdateMatrices()


def jump_to_position(position: ArrayLike) -> None:
    """Move every view to the slice of an LPS position, and centre it if it is near the view's edge."""
    ras = to_ras(position).tolist()
    for view in _get_view_nodes("vtkMRMLSliceNode").values():
        view.JumpSliceByOffsetting(*ras)
        pixel = np.linalg.solve(slicer.util.arrayFromVTKMatrix(view.GetXYToRAS()), [*ras, 1])[:2]
        if np.abs(pixel / view.GetDimensions()[:2] - 0.5).max() > 0.4:
            view.JumpSliceByCentering(*ras)


def centre_3d_view() -> None:
    if (manager := slicer.app.layoutManager()) and manager.threeDViewCount:
        manager.threeDWidget(0).threeDView().resetFocalPoint()


def _get_view_nodes(class_name: str) -> dict[str, Node]:
    """Return the slice or composite node of each existing view, by modality."""
    nodes = {name: slicer.mrmlScene.GetSingletonNode(get_view_name(name), class_name) for name in MODALITIES}
    return {name: node for name, node in nodes.items() if node}
