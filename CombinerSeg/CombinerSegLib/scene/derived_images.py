"""Registered or computed images, which the networks received instead of the input nodes.

The views show these. The input nodes are never moved or modified.
"""

from collections.abc import Collection

from CombinerSegLib.scene.state import Node, SceneState
from CombinerSegLib.scene.volumes import write_volume
from hypercombiner.alignment.record import AlignmentRecord
from hypercombiner.data.case import Case
from hypercombiner.data.modalities import MODALITIES, get_display_name

# Scenes store these values, and node names show them. A LOST image could not be registered.
COMPUTED, REGISTERED, LOST = "computed", "registered", "lost"
_ROLES = {name: f"read_{name}" for name in MODALITIES}


def record_derivations(
    state: SceneState, computed: Collection[str], alignment: AlignmentRecord | None
) -> None:
    groups: dict[str, Collection[str]] = {COMPUTED: computed}
    if alignment:
        groups |= {REGISTERED: alignment["moved"], LOST: alignment["lost"]}
    derivations = {name: [step for step, names in groups.items() if name in names] for name in MODALITIES}
    state["as_read"] = {name: steps for name, steps in derivations.items() if steps}


def find_unwritten_images(state: SceneState) -> dict[str, list[str]]:
    """Return the derivation steps of each image whose node has not been created, or was deleted."""
    derivations = _get_derivations(state)
    names = [name for name in derivations if not state.get_node(_ROLES[name])]
    return {name: derivations[name] for name in names if LOST not in derivations[name]}


def write_derived_images(state: SceneState, aligned_case: Case) -> None:
    for name, steps in find_unwritten_images(state).items():
        if name not in aligned_case.images:
            continue
        title = f"{get_display_name(name)} ({', '.join(steps)})"
        node = state.create_node(_ROLES[name], "vtkMRMLScalarVolumeNode", title)
        write_volume(node, aligned_case.images[name])
        node.CreateDefaultDisplayNodes()
        if (input_node := state.get_node(name)) and (input_display := input_node.GetDisplayNode()):
            display = node.GetDisplayNode()
            display.SetAndObserveColorNodeID(input_display.GetColorNodeID())
            if COMPUTED not in steps and name != "pet":  # Computed images and SUV have other value ranges.
                display.SetAutoWindowLevel(False)
                display.SetWindowLevel(input_display.GetWindow(), input_display.GetLevel())


def remove_derived_images(state: SceneState) -> None:
    state["as_read"] = None
    for role in _ROLES.values():
        state.remove_node(role)


def get_displayed_inputs(state: SceneState) -> dict[str, Node]:
    """Return the inputs with derived images substituted, omitting the CT and any that failed to register."""
    nodes = state.inputs | {name: state.get_node(_ROLES[name]) for name in _get_derivations(state)}
    return {name: node for name, node in nodes.items() if node and name != "ct"}


def get_displaced_inputs(state: SceneState) -> set[str]:
    """Return the roles of the input nodes that are not aligned with the results."""
    return {name for name, steps in _get_derivations(state).items() if steps != [COMPUTED]}


def _get_derivations(state: SceneState) -> dict[str, list[str]]:
    return state["as_read"] or {}
