"""A node's DICOM identity: from its files if the database has them, otherwise from the subject hierarchy."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import slicer

from CombinerSegLib.scene.dicom_database import get_open_database
from CombinerSegLib.scene.state import Node
from hypercombiner.io.dicom.header import SliceHeader, read_headers


@dataclass(frozen=True)
class DicomOrigin:
    """Unknown fields are empty strings."""

    patient_id: str
    patient_name: str
    study_uid: str
    study_date: str
    modality: str
    series_number: str
    frame_of_reference: str

    @property
    def source(self) -> str:
        """A description for reports. The node's name is not used, because it may identify the patient."""
        return f"series {self.series_number}" if self.series_number else "a volume in the scene"


def get_dicom_origin(node: Node) -> DicomOrigin:
    hierarchy, item = _get_hierarchy_item(node)

    def get_parent_value(level: str, attribute: str | None = None) -> str:
        """Return an attribute of the node's patient or study item, by default its DICOM UID."""
        if not (parent := item and hierarchy.GetItemAncestorAtLevel(item, level)):
            return ""
        if attribute:
            return str(hierarchy.GetItemAttribute(parent, attribute))
        return str(hierarchy.GetItemUID(parent, "DICOM"))

    header, parent_id = read_first_header(node), get_parent_value("Patient")
    # The files take precedence, because a node can be dragged to another patient.
    # Slicer names a patient without an ID after the study, so do the same.
    patient_id = (header.patient_id or f"Patient-{header.study_uid}") if header else parent_id
    return DicomOrigin(
        patient_id=patient_id,
        patient_name=get_parent_value("Patient", "DICOM.PatientName") if patient_id == parent_id else "",
        study_uid=header.study_uid if header else get_parent_value("Study"),
        study_date=header.study_date if header else get_parent_value("Study", "DICOM.StudyDate"),
        modality=header.modality if header else _get_attribute(node, "DICOM.Modality"),
        series_number=str(header.series_number) if header else _get_attribute(node, "DICOM.SeriesNumber"),
        frame_of_reference=persist_attribute(
            node, "FrameOfReference", header.frame_of_reference if header else None
        ),
    )


def get_instance_uids(node: Node) -> list[str]:
    """Return the node's SOP instance UIDs, or those of every frame if it is a sequence's proxy."""
    hierarchy, item = _get_hierarchy_item(node)
    return str(hierarchy.GetItemUID(item, "DICOMInstanceUID") if item else "").split() or get_node_uids(node)


def get_node_uids(node: Node) -> list[str]:
    return str(node.GetAttribute("DICOM.instanceUIDs") or "").split()


def read_instance_headers(uids: list[str]) -> list[SliceHeader]:
    """Return the header of each slice of each instance, or an empty list if any file is unreadable."""
    if (database := get_open_database()) is None:
        return []
    try:
        files = [_read_cached_headers(uid, database.fileForInstance(uid)) for uid in dict.fromkeys(uids)]
    except LookupError:
        return []
    return [header for headers in files for header in headers]


def read_first_header(node: Node) -> SliceHeader | None:
    return next(iter(read_instance_headers(get_instance_uids(node)[:1])), None)


def persist_attribute(node: Node, name: str, value: str | None) -> str:
    """Store `value` in the scene, for use without the DICOM files. Return it, or else the stored value."""
    hierarchy, item = _get_hierarchy_item(node)
    stored = _get_attribute(node, f"CombinerSeg.{name}")
    if item and value and value != stored:
        hierarchy.SetItemAttribute(item, f"CombinerSeg.{name}", value)
    return value or stored


def _get_attribute(node: Node, name: str) -> str:
    hierarchy, item = _get_hierarchy_item(node)
    return str(hierarchy.GetItemAttribute(item, name)) if item else ""


def _get_hierarchy_item(node: Node) -> tuple[Node, int]:
    """Return the subject hierarchy and the node's item ID, which is 0 if it has none."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    return hierarchy, hierarchy.GetItemByDataNode(node)


@lru_cache(maxsize=20_000)
def _read_cached_headers(uid: str, path: str) -> list[SliceHeader]:
    """Read one file. `uid` is part of the key because paths are reused; failures raise and are not cached."""
    if not (isinstance(headers := read_headers(Path(path)) if path else None, list) and headers):
        raise LookupError(uid)
    return headers
