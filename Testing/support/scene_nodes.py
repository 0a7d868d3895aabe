"""Tiny DICOM series and volumes in the scene. `slicer_modules/conftest.py` imports the fixtures."""

import itertools

import numpy as np
import pytest
import slicer
from pydicom import Dataset, FileMetaDataset, uid

import host
from CombinerSegLib.scene.volumes import read_volume, write_volume
from host.dicom import load_study, reset_database
from hypercombiner.data.volume import Volume
from support.geometry import make_axial_volume

SERIES_TAGS = {
    "t2w": {"ImageType": ["ORIGINAL", "PRIMARY"], "ScanningSequence": "SE", "EchoTime": 104},
    "dwi": {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"]},
    "adc": {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]},
    "ct": {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"},
    "pet": {"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "Modality": "PT", "Units": "BQML"},
}


@pytest.fixture
def load_series(tmp_path):
    """Return a function that writes and loads a tiny series. Its minimum pixel value is its b-value, or 0.

    The patient's name and the directory contain "Secret", which must not appear in any report.
    """
    series_numbers = itertools.count(1)

    def write_and_load(
        role, *, patient="P1", study=1, b_values=(None,), positions=(0, 3, 6, 9, 12), frames="b-value", **tags
    ):
        directory = tmp_path / f"Secret {(series_number := next(series_numbers))}"
        directory.mkdir()
        for b_value, position in itertools.product(b_values, positions):
            dataset = Dataset()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.update(
                {
                    "SOPClassUID": uid.MRImageStorage,
                    "SOPInstanceUID": uid.generate_uid(),
                    "PatientName": f"Secret^{patient}",
                    "PatientID": patient,
                    "StudyInstanceUID": f"1.2.{study}",
                    "StudyDate": f"2020010{study}",
                    "FrameOfReferenceUID": f"1.3.{study}",
                    "SeriesInstanceUID": f"1.4.{series_number}",
                    "SeriesNumber": series_number,
                    "SeriesDescription": role,
                    "Modality": "MR",
                    "RepetitionTime": 4000,
                    "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                    "ImagePositionPatient": [-2, -3, position],
                    "PixelSpacing": [0.5, 0.75],
                    **({} if b_value is None else {"DiffusionBValue": float(b_value)}),
                    **SERIES_TAGS[role],
                    **tags,
                }
            )
            pixels = (np.arange(48).reshape(6, 8) + 10 * position + (b_value or 0)).astype(np.uint16)
            dataset.set_pixel_data(pixels, "MONOCHROME2", 12, generate_instance_uid=False)
            dataset.save_as(directory / f"{b_value}-{position}.dcm", enforce_file_format=True)
        (node,) = load_study(directory, frames=frames)
        return node

    return write_and_load


@pytest.fixture
def mri(load_series):
    b_values = {"t2w": (None,), "dwi": (50, 400, 1400), "adc": (None,)}
    return {role: load_series(role, b_values=values) for role, values in b_values.items()}


@pytest.fixture
def reopen_scene(tmp_path):
    """Return a function that saves the scene, opens it without the DICOM files, and returns the new nodes."""

    def save_and_open(nodes):
        scene, path = slicer.mrmlScene, tmp_path / "scene.mrb"
        references = scene.AddNewNodeByClass("vtkMRMLScriptedModuleNode", "references")
        for role, node in nodes.items():
            references.SetNodeReferenceID(role, node.GetID())
        host.save_scene(path)
        host.close_scene()
        reset_database()
        host.open_scene(path)
        return {role: scene.GetFirstNodeByName("references").GetNodeReference(role) for role in nodes}

    return save_and_open


def add_plain_volume(name, array=None, class_name="vtkMRMLScalarVolumeNode"):
    """Add a volume that has neither DICOM tags nor a file."""
    node = slicer.mrmlScene.AddNewNodeByClass(class_name, name)
    array = np.arange(240, dtype=np.int16).reshape(5, 6, 8) if array is None else array
    write_volume(node, make_axial_volume(array))
    return node


def translate_node(node, distance_mm=1.0):
    transform, matrix = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode"), np.eye(4)
    matrix[0, 3] = distance_mm
    transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    node.SetAndObserveTransformNodeID(transform.GetID())
    return transform


def add_zone_segmentation(reference, names):
    """Add a segmentation on the grid of `reference`, with segment n of `names` on slice n + 1."""
    grid = read_volume(reference).grid
    labels = np.zeros(grid.shape, np.uint8)
    labels[1 : len(names) + 1, 1:4, 2:5] = np.arange(1, len(names) + 1)[:, None, None]
    labelmap = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
    write_volume(labelmap, Volume(labels, grid))
    labelmap.CreateDefaultDisplayNodes()
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "zones")
    assert slicer.vtkSlicerSegmentationsModuleLogic.ImportLabelmapToSegmentationNode(labelmap, node)
    for index, name in enumerate(names):
        node.GetSegmentation().GetNthSegment(index).SetName(name)
    return node


def assert_same_images(case, expected_case):
    assert case.images.keys() == expected_case.images.keys()
    for name, image in expected_case.images.items():
        actual, expected = case.images[name].to_canonical(), image.to_canonical()
        assert np.array_equal(actual.array, expected.array)
        assert np.allclose(actual.grid.corners, expected.grid.corners, atol=0.01)
