"""Identification of the patients and studies in the scene, and of the nodes that form one case."""

from contextlib import suppress

import slicer

from CombinerSegLib.scene import dicom_origin
from CombinerSegLib.scene.dicom_origin import DicomOrigin, get_dicom_origin
from CombinerSegLib.scene.errors import MixedCaseError
from CombinerSegLib.scene.frames import get_acquired_frames, select_frame
from CombinerSegLib.scene.name_matching import get_source_directory, group_by_case, match_by_name
from CombinerSegLib.scene.pet import get_suv_rank
from CombinerSegLib.scene.state import RESULT_ATTRIBUTE, Node, Nodes
from CombinerSegLib.scene.volumes import quote_node_name
from hypercombiner.data.modalities import IMAGES, MRI, get_display_name
from hypercombiner.errors import InputError
from hypercombiner.io.dicom.selection import select_mri_series
from hypercombiner.io.dicom.series import Series, classify_content

_EXCLUDED = ("vtkMRMLLabelMapVolumeNode", "vtkMRMLTensorVolumeNode", "vtkMRMLDiffusionWeightedVolumeNode")


def suggest_inputs() -> dict[str, Node]:
    """Return the T2W, DWI and ADC of the most recently loaded MRI study, and that patient's PET.

    Without DICOM MRI in the scene, the last case is matched by name. Only a T2W file starts a new case.
    """
    origins = _list_images()
    mri_origins = [origin for origin in origins.values() if origin.modality == "MR" and origin.study_uid]
    if not mri_origins:
        cases = group_by_case(node for node, origin in origins.items() if not origin.patient_id)
        nodes = match_by_name(cases[-1]) if cases else {}
        return nodes if len(cases) == 1 or ("t2w" in nodes and get_source_directory(nodes["t2w"])) else {}
    patient_id, study_uid = mri_origins[-1].patient_id, mri_origins[-1].study_uid
    origins = {node: origin for node, origin in origins.items() if origin.patient_id == patient_id}
    nodes, _ = _select_mri(origins, study_uid)
    if pets := [node for node in reversed(origins) if origins[node].modality == "PT"]:  # The last wins a tie.
        nodes["pet"] = max(pets, key=lambda node: (get_suv_rank(node), origins[node].study_uid == study_uid))
    return nodes


def describe_patient(nodes: Nodes) -> str:
    """Return the patient and the study dates as plain text. Raises MixedCaseError for mixed inputs."""
    known = {role: origin for role, origin in check_single_case(nodes).items() if origin.patient_id}
    if not known:
        return " ".join(["These volumes have no patient ID.", *get_mixed_case_notes(nodes)])
    name = max((origin.patient_name.replace("^", " ").strip() for origin in known.values()), key=len)
    dates = {"PET" if role == "pet" else "MRI": _format_date(known[role]) for role in known if role in IMAGES}
    lines = [
        f"{name or 'Patient'} (ID {next(iter(known.values())).patient_id})",
        ", ".join(f"{modality} {dates[modality]}" for modality in sorted(dates)),
    ]
    if unknown := [get_display_name(role) for role in nodes if role not in known]:
        lines.append(f"No patient ID: {', '.join(unknown)}.")
    return "\n".join(filter(None, lines))


def explain_series_selection(nodes: Nodes) -> list[str]:
    """Return notes on where the selection differs from the suggested series, or else on the suggestion."""
    study_uids = (get_dicom_origin(nodes[role]).study_uid for role in MRI if role in nodes)
    if not (study_uid := next(filter(None, study_uids), "")):
        return []
    suggested, notes = _select_mri(_list_images(), study_uid)
    return [
        f"{get_display_name(role)} was selected manually; the suggestion is {get_dicom_origin(node).source}."
        for role, node in suggested.items()
        if nodes.get(role) is not node
    ] or notes


def get_mixed_case_notes(nodes: Nodes) -> list[str]:
    """Return a warning if the images without a patient ID appear to belong to several cases."""
    images = [node for role, node in nodes.items() if role in IMAGES]
    anonymous = [node for node in images if not get_dicom_origin(node).patient_id]
    warning = "The images differ in directory or name: check that they belong to one patient."
    return [warning] if len(group_by_case(anonymous)) > 1 else []


def check_single_case(nodes: Nodes) -> dict[str, DicomOrigin]:
    """Return each node's origin, after checking for one patient and, except for PET/CT, one study."""
    origins = {role: get_dicom_origin(node) for role, node in nodes.items()}
    patient_ids = {origin.patient_id for origin in origins.values()} - {""}
    study_uids = {origin.study_uid for role, origin in origins.items() if role not in ("pet", "ct")} - {""}
    if len(patient_ids) > 1 or len(study_uids) > 1:
        details = "".join(
            f"\n  {quote_node_name(nodes[role])}: patient ID {origin.patient_id}, {_format_date(origin)}"
            for role, origin in origins.items()
            if origin.patient_id or origin.study_uid
        )
        if len(patient_ids) > 1:
            raise MixedCaseError(f"The inputs are from different patients:{details}", level="patient")
        raise MixedCaseError(f"The inputs are from different MRI studies:{details}", level="study")
    return origins


def _format_date(origin: DicomOrigin) -> str:
    date = origin.study_date
    return f"{date[:4]}-{date[4:6]}-{date[6:]}" if len(date) == 8 else date or "date unknown"


def _list_images() -> dict[Node, DicomOrigin]:
    """Return the scalar volumes that can be inputs, in loading order, with their origins."""
    return {
        node: get_dicom_origin(node)
        for node in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
        if node.GetImageData() is not None
        and node.GetAttribute(RESULT_ATTRIBUTE) is None
        and not (node.GetHideFromEditors() or any(map(node.IsA, _EXCLUDED)))
    }


def _select_mri(origins: dict[Node, DicomOrigin], study_uid: str) -> tuple[dict[str, Node], list[str]]:
    """Select a study's T2W, DWI and ADC as the command line does, and return them with its notes."""
    study = [node for node, item in origins.items() if item.modality == "MR" and item.study_uid == study_uid]
    if not (nodes := {series: node for node in study if (series := _read_series(node))}):
        return {role: node for role, node in match_by_name(study).items() if role in MRI}, []
    selected, notes = dict[str, Node](), list[str]()
    for roles in (["t2w"], ["dwi", "adc"]):
        try:
            stacks, selection_notes = select_mri_series(list(nodes), roles)
            notes += selection_notes
            selected |= {role: nodes[stack.series] for role, stack in stacks.items()}
        except InputError:  # Slicer loads series that the engine rejects, such as those with uneven slices.
            for role in roles:
                if len(matches := [nodes[series] for series in nodes if series.sequence_type == role]) == 1:
                    selected[role] = matches[0]
    for role, node in selected.items():
        with suppress(InputError):  # These calls store the b-values and the gains in the scene.
            select_frame(node, role)
            get_acquired_frames(node)
    return selected, notes


def _read_series(node: Node) -> Series | None:
    """Return the node's series, without any parametric maps that the scanner stored among its images."""
    headers = dicom_origin.read_instance_headers(dicom_origin.get_instance_uids(node))
    images = [header for header in headers if classify_content(header) == "image"] or headers
    return Series(tuple(images)) if images else None
