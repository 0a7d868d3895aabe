"""Conversion of the selected nodes to a validated `Case`, and of the demo case to nodes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from CombinerSegLib.scene.diffusion import compute_diffusion_inputs
from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.frames import select_frame, show_frame
from CombinerSegLib.scene.pet import check_pet_position, convert_node_to_suv
from CombinerSegLib.scene.state import INPUT_ROLES, Node, Nodes
from CombinerSegLib.scene.studies import check_single_case, get_mixed_case_notes
from CombinerSegLib.scene.transforms import copy_to_world, get_world_grid
from CombinerSegLib.scene.volumes import quote_node_name, write_tagged_volume
from CombinerSegLib.scene.zones import read_zones
from hypercombiner.data.case import Case
from hypercombiner.data.modalities import MODALITIES, MRI, get_display_name
from hypercombiner.data.phantom import make_phantom
from hypercombiner.errors import InputError, MissingInputError, add_error_context
from hypercombiner.io.assembly import InputImage, assemble_case
from hypercombiner.io.dicom.selection import get_b_value_notes, select_single_series
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.validation import check_geometry, check_size

NOTES_ATTRIBUTE = "CombinerSeg.Notes"
"""The node attribute with a JSON list of report notes on how the volume was computed."""


def read_case(
    nodes: Nodes,
    *,
    pet_registered: bool = False,
    clinical_values: Mapping[str, float] = {},
    compute_missing: bool = False,
) -> Case:
    """Copy and validate the inputs.

    `pet_registered` is the user's confirmation that PET is aligned with the MRI. `clinical_values` override
    the PET's DICOM tags. With `compute_missing`, an absent ADC map or high-b image is computed.
    """
    if not nodes.keys() & set(MODALITIES):
        raise MissingInputError("No image is selected.", name="images")
    if "t2w" not in nodes and "zones" not in nodes:
        raise MissingInputError("Select a T2W image to segment the gland, or select the zones.", name="t2w")
    origins = check_single_case(nodes)
    images: dict[str, InputImage] = {}
    notes, tag_values = list[str](), dict[str, float]()
    for role in filter(nodes.__contains__, INPUT_ROLES):
        node, name = nodes[role], quote_node_name(nodes[role])
        if role == "zones" and node.IsA("vtkMRMLSegmentationNode"):
            zones = read_zones(node, next(iter(images.values())).volume.grid)
            images[role] = InputImage(zones, "a segmentation in the scene", name, node)
            continue
        with add_error_context(name):
            if role != "zones":
                _check_node_type(node, role, origins[role].modality)
            frame, b_value = select_frame(node, role)
            stored = frame.volume
            check_size(stored.grid.shape[::-1])
            if role == "pet":
                stored, suv_notes, tag_values = convert_node_to_suv(node, stored, clinical_values)
                notes += suv_notes + check_pet_position(nodes, registered=pet_registered)
            volume = copy_to_world(node, stored, labels=role == "zones")
            check_geometry(volume.grid)
        if get_world_grid(node, stored.grid) is None:
            notes.append(f"{get_display_name(role)} was resampled, because its transform shears or warps it.")
        notes += json.loads(node.GetAttribute(NOTES_ATTRIBUTE) or "[]")
        b_text = "" if b_value is None else f", b = {b_value:g}"
        source = f"{origins[role].source}{b_text}, {volume.grid.shape[0]} slices"
        images[role] = InputImage(volume, source, name, node, tuple(frame.headers))
    computed = compute_diffusion_inputs(nodes) if compute_missing else {}
    notes = [*get_mixed_case_notes(nodes), *_get_series_notes(images, computed), *notes]
    if len({origins[role].frame_of_reference for role in MRI if role in nodes} - {""}) > 1:
        notes.append("The MRI series have different frames of reference: check that they are aligned.")
    images = {role: image for role in INPUT_ROLES if (image := computed.get(role) or images.get(role))}
    return replace(assemble_case(images, dict.fromkeys(notes)), values=tag_values | dict(clinical_values))


def show_selected_frames(nodes: Nodes) -> None:
    """Browse a multi-b DWI sequence to the frame that `read_case` uses."""
    if "dwi" in nodes:
        with suppress(InputError):
            show_frame(nodes["dwi"], select_frame(nodes["dwi"], "dwi")[0])


def get_input_title(role: str) -> str:
    return {"zones": "Zones", "ct": "CT"}.get(role, get_display_name(role))


def _check_node_type(node: Node, role: str, modality: str) -> None:
    title = get_input_title(role)
    if node.IsA("vtkMRMLLabelMapVolumeNode") or not node.IsA("vtkMRMLVolumeNode"):
        raise NodeError(f"a {node.GetNodeTagName()} node cannot be the {title} input", problem="node_type")
    if modality in {"MR", "PT", "CT", "US"} - {{"pet": "PT", "ct": "CT"}.get(role, "MR")}:
        raise NodeError(f"a series of modality {modality} cannot be the {title} input", problem="modality")


def _get_series_notes(images: Mapping[str, InputImage], computed: Mapping[str, InputImage]) -> list[str]:
    """Return the notes that the command line gives for the DICOM series of the MRI inputs."""
    notes: list[str] = []
    for role in (role for role in MRI if role in images and images[role].headers):
        series = Series(images[role].headers)
        try:
            stack, series_notes = select_single_series([series], role)
            obsolete = get_b_value_notes(stack) if role in computed else []  # The DWI has been replaced.
            notes += [note for note in series_notes if note not in obsolete]
        except InputError:  # Its message is not used: file names may identify the patient.
            if not series.first_header.is_multi_frame:
                name = get_display_name(role)
                notes.append(f"{name}: {series} has missing or uneven slices; it was used as displayed.")
    return notes


def load_demo() -> dict[str, Node]:
    """Return the phantom's volume nodes by role, overwriting the nodes of an earlier call."""
    return {
        name: write_tagged_volume("CombinerSeg.Simulated", name, f"Simulated {get_display_name(name)}", image)
        for name, image in make_phantom().case.images.items()
    }
