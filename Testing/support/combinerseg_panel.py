"""Drive the CombinerSeg panel through its widgets in the test host, and inspect the scene."""

import time
from pathlib import Path

import numpy as np
import psutil
import SimpleITK as sitk
import slicer

import host
from CombinerSegLib.scene.volumes import write_volume
from hypercombiner.io.images import read_image
from support.tiny_models import TINY_MODELS, TINY_SIGNIFICANCE

MODULE_DIRECTORY = Path(__file__).parents[2] / "CombinerSeg"


def select_tiny_models(logic):
    """Select the tiny models. Like every option, they are reset when the scene is closed."""
    logic.set_option("model", TINY_MODELS)
    logic.set_option("significance", TINY_SIGNIFICANCE)


def open_panel(*, bundled_weights=False):
    """Open the module. Unless `bundled_weights`, select the tiny models if the scene has no model yet."""
    panel = host.load_module(MODULE_DIRECTORY, "CombinerSeg")[1].panel
    if not (bundled_weights or panel.logic.state["model"] or panel.logic.results.summary):
        select_tiny_models(panel.logic)
    return panel


def wait_until_idle(panel):
    host.wait_until(lambda: panel.logic.is_idle, timeout=180)


def run_inference(panel):
    wait_until_idle(panel)
    host.click_button(panel.run.run_button)
    wait_until_idle(panel)
    assert panel.run.status_label.text == ""


def open_demo():
    panel = open_panel()
    host.click_button(panel.inputs.demo_button)
    return panel


def run_demo():
    run_inference(panel := open_demo())
    return panel


def select_zones(panel, path):
    """Use a zone mask as an input, because the tiny zone network cannot segment a real scan."""
    wait_until_idle(panel)
    host.select_item(panel.inputs.selectors["zones"], add_volume("zones", read_image(path)))


def drag_slider(panel, slider, *values):
    host.drag_slider(slider, values)
    wait_until_idle(panel)


def save_and_reopen(panel, directory):
    host.save_scene(directory / "scene.mrb")
    host.open_scene(directory / "scene.mrb")
    wait_until_idle(panel)


def export_result(panel, parent_directory, dicom_formats=()):
    """Export, wait, and return the output directory."""
    directory = panel.logic.export(parent_directory, dicom_formats)
    wait_until_idle(panel)
    assert panel.lesions.export_label.text.startswith(f"Exported to {directory}")
    return directory


def find_interpreter(process):
    """Return the Python process that a worker's launcher has started."""
    launcher = psutil.Process(process.child.pid)
    while not (children := launcher.children(recursive=True)):
        assert process.is_alive
        time.sleep(0.002)
    return children[-1]


def add_volume(name, volume, class_name="vtkMRMLScalarVolumeNode"):
    node = slicer.mrmlScene.AddNewNodeByClass(class_name, name)
    write_volume(node, volume)
    node.CreateDefaultDisplayNodes()
    return node


def get_slice_node(modality):
    return slicer.mrmlScene.GetSingletonNode(f"CombinerSeg{modality}", "vtkMRMLSliceNode")


def get_composite_node(modality):
    return slicer.mrmlScene.GetSingletonNode(f"CombinerSeg{modality}", "vtkMRMLSliceCompositeNode")


def get_background(modality):
    return get_composite_node(modality).GetNodeReference("backgroundVolume")


def get_overlay(modality="T2W"):
    return get_composite_node(modality).GetNodeReference("foregroundVolume")


def get_segment_positions(node):
    """Return the LPS voxel centres of the first segment, shape (n, 3), using only Slicer's own API."""
    image, matrix = slicer.vtkOrientedImageData(), slicer.util.vtkMatrixFromArray(np.eye(4))
    node.GetBinaryLabelmapRepresentation(node.GetSegmentation().GetNthSegmentID(0), image)
    if image.IsEmpty():
        return np.empty((0, 3))
    image.GetImageToWorldMatrix(matrix)
    voxels = np.asarray(image.GetPointData().GetScalars()).reshape(image.GetDimensions()[::-1])
    ijk = np.argwhere(voxels)[:, ::-1] + image.GetExtent()[::2]
    matrix = slicer.util.arrayFromVTKMatrix(matrix)
    return (ijk @ matrix[:3, :3].T + matrix[:3, 3]) * (-1, -1, 1)


def matches_mask_file(node, path):
    """Return whether a segmentation contains exactly the nonzero voxels of an image file."""
    image = sitk.ReadImage(path)
    indices = list(map(image.TransformPhysicalPointToContinuousIndex, get_segment_positions(node).tolist()))
    expected = np.argwhere(sitk.GetArrayViewFromImage(image))[:, ::-1]
    return set(map(tuple, np.round(indices, 1).tolist())) == set(map(tuple, expected.tolist()))


def paint_segment(node, centre_lps, radius_voxels=4, erase=False):
    """Paint or erase a square in the first segment, with the call that Segment Editor's brush makes."""
    segmentation, converter = node.GetSegmentation(), slicer.vtkSegmentationConverter
    brush, matrix = slicer.vtkOrientedImageData(), slicer.util.vtkMatrixFromArray(np.eye(4))
    geometry = segmentation.GetConversionParameter(converter.GetReferenceImageGeometryParameterName())
    converter.DeserializeImageGeometry(geometry, brush, False)
    brush.AllocateScalars(3, 1)
    brush.GetWorldToImageMatrix(matrix)
    i, j, k = np.rint(matrix.MultiplyPoint([*np.multiply(centre_lps, (-1, -1, 1)), 1])[:3]).astype(int)
    voxels = np.asarray(brush.GetPointData().GetScalars()).reshape(brush.GetDimensions()[::-1])
    voxels[:] = erase
    voxels[k, j - radius_voxels : j + radius_voxels, i - radius_voxels : i + radius_voxels] = not erase
    logic = slicer.vtkSlicerSegmentationsModuleLogic
    mode = logic.MODE_MERGE_MIN if erase else logic.MODE_MERGE_MAX
    assert logic.SetBinaryLabelmapToSegment(brush, node, segmentation.GetNthSegmentID(0), mode)


def get_table_rows(table):
    columns = range(table.columnCount)
    return [[table.item(row, column).text() for column in columns] for row in range(table.rowCount)]


def get_lesion_rows_by_label(panel):
    """Return the lesion table's rows by label, in label order. The table is sorted by significance."""
    return dict(sorted((int(row[0]), row) for row in get_table_rows(panel.lesions.table)))


def select_calibrated_model(panel, directory):
    """Select a directory from `write_calibrated_model`, and its own significance score."""
    panel.logic.set_option("model", directory)
    panel.logic.set_option("significance", None)
    wait_until_idle(panel)


def get_result_nodes():
    nodes = slicer.util.getNodesByClass("vtkMRMLNode")
    return [node for node in nodes if node.GetAttribute("CombinerSeg.Result")]
