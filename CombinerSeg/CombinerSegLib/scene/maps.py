"""Volume nodes of the probability, evidence, grade, radiomic feature and uncertainty maps."""

import numpy as np

from CombinerSegLib.scene.state import Node, SceneState
from CombinerSegLib.scene.volumes import read_volume, write_volume
from hypercombiner.data.modalities import IMAGES, RADIOMICS, get_display_name
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InputError
from hypercombiner.inference.result import Result

# Node roles and overlay names. Scenes store these values.
PROBABILITY, GRADE, FEATURE, UNCERTAINTY = "probability", "grade", "feature", "doubt"
MIN_VISIBLE_VALUE = 0.1


def get_evidence_role(modality: str) -> str:
    return f"evidence_{modality}"


def write_maps(state: SceneState, result: Result) -> None:
    state.remove_node(UNCERTAINTY)  # It was computed for the previous rule.
    maps = {PROBABILITY: ("Probability", result.probability)}
    for modality, values in result.evidence.items():
        maps[get_evidence_role(modality)] = f"{get_display_name(modality)} evidence", values
    for role, (name, values) in maps.items():
        write_volume(state.get_node(role) or _create_map_node(state, role, name), result.region.paint(values))
    if not state.get_node(GRADE) and result.grades is not None:  # Grades do not depend on the rule.
        _write_discrete_map(state, GRADE, "Radiomics grade", result.region.paint(result.grades), 1, (1, 2))


def write_feature_map(state: SceneState, name: str, feature: Volume) -> None:
    """Write a feature map. Its NaN voxels get a value below the display threshold, and are not drawn."""
    is_defined = np.isfinite(feature.array)
    values = feature.array[is_defined] if is_defined.any() else np.zeros(1)
    scale = max(float(np.abs(values).max()), 1e-6)
    volume = Volume(np.where(is_defined, feature.array, np.float32(-2 * scale)), feature.grid)
    low, high = np.percentile(values, [1, 99]).tolist()
    window = low, high if high > low else low + scale
    _write_discrete_map(state, FEATURE, name, volume, -1.5 * scale, window)


def write_uncertainty_map(state: SceneState, volume: Volume | None) -> None:
    state.remove_node(UNCERTAINTY)
    if volume:
        # Cyan distinguishes it from the evidence maps, which use the same layer.
        write_volume(node := _create_map_node(state, UNCERTAINTY, "Uncertainty", "Cyan"), volume)
        # With a window from 0, low uncertainty would be black, like a lesion on T2W.
        node.GetDisplayNode().SetWindowLevelMinMax(-0.2, 1)


def read_map(state: SceneState, role: str, region: Region) -> Array:
    """Return a stored map's value at each voxel of `region`."""
    if not (node := state.get_node(role)):
        raise InputError(f"The {role} volume is missing.")
    volume, grid = read_volume(node), region.zones.grid
    if volume.grid.shape != grid.shape or not np.allclose(volume.grid.corners, grid.corners, atol=0.05):
        raise InputError(f"The {role} volume has been moved.")
    return np.asarray(volume.array.ravel()[region.voxels])


def remove_maps(state: SceneState) -> None:
    for role in (PROBABILITY, GRADE, FEATURE, UNCERTAINTY, *map(get_evidence_role, (*IMAGES, RADIOMICS))):
        state.remove_node(role)


def _write_discrete_map(
    state: SceneState, role: str, name: str, volume: Volume, min_visible: float, window: tuple[float, float]
) -> None:
    """Write a map that is drawn without interpolation, because intermediate values would be misleading."""
    state.remove_node(role)
    write_volume(node := _create_map_node(state, role, name), volume)
    display = node.GetDisplayNode()
    display.SetInterpolate(False)
    display.SetWindowLevelMinMax(*window)
    display.SetThreshold(min_visible, node.GetImageData().GetScalarRange()[1] + abs(min_visible))


def _create_map_node(state: SceneState, role: str, name: str, colour_table: str = "Iron") -> Node:
    node = state.create_node(role, "vtkMRMLScalarVolumeNode", name)
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetAutoWindowLevel(False)
    display.SetWindowLevelMinMax(0, 1)
    display.SetThreshold(MIN_VISIBLE_VALUE, 2)
    display.SetApplyThreshold(True)
    display.SetAndObserveColorNodeID(f"vtkMRMLColorTableNode{colour_table}")
    return node
