"""DCE maps of a study in the DICOM database, as volume nodes."""

import json
from pathlib import Path

import numpy as np
import slicer

from CombinerSegLib.scene.dicom_origin import get_dicom_origin, read_first_header
from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.inputs import NOTES_ATTRIBUTE
from CombinerSegLib.scene.state import Node
from CombinerSegLib.scene.transforms import get_user_transforms
from CombinerSegLib.scene.volumes import quote_node_name, write_tagged_volume
from hypercombiner.data.modalities import DCE, get_display_name
from hypercombiner.io.dicom.quantitative_maps import QuantitativeMaps


def list_study_files(node: Node) -> list[Path]:
    """List the files of `node`'s study, including series that are imported but not loaded."""
    if (header := read_first_header(node)) is None:
        reason = "the volume is not from the DICOM database, so the DCE series of its study cannot be found"
        raise NodeError(reason, problem="no_dicom", sources=(quote_node_name(node),))
    series_uids = slicer.dicomDatabase.seriesForStudy(header.study_uid)
    return [Path(file) for uid in series_uids for file in slicer.dicomDatabase.filesForSeries(uid)]


def write_dce_maps(reference: Node, maps: QuantitativeMaps) -> dict[str, Node]:
    """Write the maps under the study and the user's transform of `reference`, reusing earlier nodes."""
    hierarchy, study_uid = slicer.mrmlScene.GetSubjectHierarchyNode(), get_dicom_origin(reference).study_uid
    transform_id = next((transform.GetID() for transform in get_user_transforms(reference)), None)
    nodes = {}
    for name in DCE:
        volume, title = maps.volumes[name], get_display_name(name)
        nodes[name] = node = write_tagged_volume("CombinerSeg.DCE", f"{study_uid} {name}", title, volume)
        node.SetAttribute(NOTES_ATTRIBUTE, json.dumps(maps.notes))
        node.SetAndObserveTransformNodeID(transform_id)
        node.GetDisplayNode().SetAutoWindowLevel(False)  # Arterial values would dominate the window.
        node.GetDisplayNode().SetWindowLevelMinMax(*np.nanpercentile(volume.array, [1, 99]))
        if study := hierarchy.GetItemByUID("DICOM", study_uid):
            item = hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(study, node)
            hierarchy.SetItemParent(item, study)
    return nodes
