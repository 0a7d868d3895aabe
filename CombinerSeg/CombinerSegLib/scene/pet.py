"""Conversion of a PET node to SUV, and checks of its alignment with the MRI."""

from collections.abc import Mapping

import numpy as np

from CombinerSegLib.scene import dicom_origin
from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.state import Node, Nodes
from CombinerSegLib.scene.transforms import get_user_transforms, iterate_parent_transforms
from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Volume
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import SliceStack
from hypercombiner.io.dicom.suv import SuvConverter
from hypercombiner.quantitative.pet import check_frames_of_reference

NOT_SUV, OTHER_SUV, BODY_WEIGHT_SUV = range(3)
_SUM_TOLERANCE = 0.05  # Smoothing, or Slicer's rounding to integers, changes a volume's sum by less.


def get_pet_units(node: Node) -> str:
    """Return the node's units (set by an SUV conversion), else its files' units, else an empty string."""
    if units := _get_node_units(node):
        return units
    units = header.units if (header := dicom_origin.read_first_header(node)) else ""
    if header and units == "GML":
        units = f"SUV{header.suv_type.lower() or 'bw'}"
    return dicom_origin.persist_attribute(node, "Units", units)


def get_suv_rank(node: Node) -> int:
    units = get_pet_units(node).lower()
    if "suvbw" in units or units in ("g/ml", "suv"):
        return BODY_WEIGHT_SUV
    return OTHER_SUV if "suv" in units else NOT_SUV


def convert_node_to_suv(
    node: Node, stored: Volume, overrides: Mapping[str, float]
) -> tuple[Volume, list[str], dict[str, float]]:
    """Return the node's `stored` volume in body-weight SUV, notes, and the clinical values in its tags.

    The node is not modified. One that already holds SUV is not converted, whatever its files' units.
    """
    units, rank = get_pet_units(node), get_suv_rank(node)
    headers = dicom_origin.read_instance_headers(dicom_origin.get_node_uids(node))
    converter = SuvConverter(Series(tuple(headers)), overrides)
    if not units or rank == BODY_WEIGHT_SUV or (rank == OTHER_SUV and (_get_node_units(node) or not headers)):
        notes = [f"PET: the units are {units}, but body-weight SUV is expected."] * (rank == OTHER_SUV)
        return stored, notes, converter.clinical_values
    if not headers or (len(headers), *headers[0].shape) != stored.grid.shape:
        cause = "its slices differ from its DICOM files" if headers else "its DICOM files are unavailable"
        raise NodeError(f"the PET is in {units}, not SUV, and {cause}; reload it", problem="units")
    factors = converter.compute_factors(headers)  # A node lists its files in slice order.
    file_voxels = SliceStack(converter.series, tuple(headers), stored.grid, None).read_volume().array
    total = stored.array.sum(dtype=float)
    if np.isclose(total, file_voxels.sum(dtype=float), rtol=_SUM_TOLERANCE):
        suv = np.multiply(stored.array, factors[:, None, None], dtype=np.float32)
        return Volume(suv, stored.grid), list(converter.notes), converter.clinical_values
    if np.isclose(total, file_voxels.sum(axis=(1, 2), dtype=float) @ factors, rtol=_SUM_TOLERANCE):
        return stored, ["PET had already been converted to body-weight SUV."], converter.clinical_values
    raise NodeError("the voxels match neither the DICOM files nor their SUV; reload them", problem="units")


def needs_pet_confirmation(nodes: Nodes) -> bool:
    """Return whether PET is in another frame of reference, with neither a CT nor a transform to align it."""
    if "pet" not in nodes or "ct" in nodes or not (mri := _get_reference(nodes)):
        return False
    frames = _get_frames_of_reference(nodes["pet"], mri)
    return len(set(frames) - {""}) > 1 and not _has_own_transform(nodes["pet"], mri)


def check_pet_position(nodes: Nodes, *, registered: bool) -> list[str]:
    """Check that PET is aligned with its CT, if there is one, or else with the MRI. Return notes."""
    pet, mri = nodes["pet"], _get_reference(nodes)
    if ct := nodes.get("ct"):
        if len({dicom_origin.get_dicom_origin(node).frame_of_reference for node in (pet, ct)} - {""}) > 1:
            reason = "the PET and the CT have different frames of reference; select the CT of this PET/CT"
            raise NodeError(reason, problem="frame_of_reference")
        if get_user_transforms(pet) != get_user_transforms(ct):
            raise NodeError("the PET and the CT have different parent transforms", problem="transforms")
        return []
    if _has_own_transform(pet, mri):
        return ["The PET's transform is assumed to register it to the MRI."]
    note = check_frames_of_reference(*_get_frames_of_reference(pet, mri), registered)
    return [note] if note else []


def _get_reference(nodes: Nodes) -> Node:
    """Return the node that PET must be aligned with, or None."""
    return next((nodes[role] for role in (*MRI, "zones") if role in nodes), None)


def _get_node_units(node: Node) -> str:
    entry = node.GetVoxelValueUnits() if node.IsA("vtkMRMLScalarVolumeNode") else None
    if entry is not None and (code := entry.GetCodeValue()) not in (None, "", "1"):  # UCUM 1 is "no units".
        return str(code)
    return "SUV" if node.GetAttribute("DICOM.RWV.instanceUID") is not None else ""


def _get_frames_of_reference(pet: Node, mri: Node) -> tuple[str, str]:
    """Return both UIDs. If one is unknown, different studies count as different frames of reference."""
    first, second = dicom_origin.get_dicom_origin(pet), dicom_origin.get_dicom_origin(mri)
    if (first.frame_of_reference and second.frame_of_reference) or first.study_uid == second.study_uid:
        return first.frame_of_reference, second.frame_of_reference
    return first.study_uid, second.study_uid


def _has_own_transform(pet: Node, mri: Node) -> bool:
    """Return whether PET has a transform that the MRI does not share, and that can therefore register it."""
    return bool(set(get_user_transforms(pet)) - set(iterate_parent_transforms(mri)))
