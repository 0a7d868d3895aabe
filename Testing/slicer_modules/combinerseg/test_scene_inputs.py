"""Conversion of the selected nodes to a case."""

import subprocess
import sys

import numpy as np
import pytest
import slicer

from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.inputs import read_case
from CombinerSegLib.scene.signatures import compute_signature, have_same_inputs
from CombinerSegLib.scene.studies import describe_patient, suggest_inputs
from host.dicom import load_study
from hypercombiner.errors import MissingInputError
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.errors import GeometryError, SelectionError, VoxelValueError
from support.errors import expect_error
from support.scene_nodes import add_plain_volume, add_zone_segmentation, assert_same_images


@pytest.mark.parametrize("number", ["0000", "0001", "0005"])
def test_a_real_study_gives_the_same_case_as_the_command_line(study, number, reopen_scene):
    load_study(study(number))
    nodes, expected = suggest_inputs(), load_case(CaseFiles(dicom=study(number)))
    assert_same_images(case := read_case(nodes), expected)
    assert case.sources == expected.sources
    description, signature = describe_patient(nodes), compute_signature(nodes)
    assert f"ProstateX-{number}" in description
    nodes = reopen_scene(nodes)
    assert describe_patient(nodes) == description
    assert have_same_inputs(signature, compute_signature(nodes))
    assert_same_images(read_case(nodes), expected)


def test_a_series_with_uneven_slices_is_suggested_resampled_and_noted(load_series):
    nodes = {"t2w": load_series("t2w", positions=(0, 3, 6, 12, 15, 18, 21))}
    assert suggest_inputs() == nodes
    case = read_case(nodes)
    image = case.images["t2w"]
    positions_mm = image.grid.to_positions([(index, 0, 0) for index in range(image.grid.shape[0])])[:, 2]
    assert np.allclose(positions_mm[[0, -1]], (0, 21), atol=0.01)
    assert np.allclose(image.array[:, 0, 0], 10 * positions_mm, atol=0.2)
    assert "missing or uneven slices" in case.notes[0]
    assert "Secret" not in str(case.notes)


def test_an_unexpected_series_and_a_low_b_value_are_noted(load_series, mri):
    notes = read_case({"t2w": mri["adc"], "dwi": load_series("dwi", b_values=(400,))}).notes
    assert "axial T2W" in notes[0]
    assert "b = 400" in notes[1]


def test_unusable_nodes_are_rejected_by_name(load_series, mri):
    scene = slicer.mrmlScene
    colour = scene.AddNewNodeByClass("vtkMRMLVectorVolumeNode", "bad")
    slicer.util.updateVolumeFromArray(colour, np.ones((4, 4, 4, 3), np.uint8))
    expected_errors = {
        colour: (NodeError, "components"),
        scene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", "bad"): (NodeError, "empty"),
        scene.AddNewNodeByClass("vtkMRMLModelNode", "bad"): (NodeError, "node_type"),
        add_plain_volume("bad", class_name="vtkMRMLLabelMapVolumeNode"): (NodeError, "node_type"),
        add_plain_volume("bad", np.eye(4, dtype=np.uint8)[None]): (GeometryError, "2d"),
        add_plain_volume("bad", np.ones((4, 4, 4), np.uint8)): (VoxelValueError, "constant"),
        load_series("pet"): (NodeError, "modality"),
        mri["t2w"]: (SelectionError, "duplicate"),
    }
    for node, (error_type, problem) in expected_errors.items():
        nodes = {"t2w": mri["t2w"], "adc": node}
        with expect_error(error_type, problem=problem, sources=(f"'{node.GetName()}'",)):
            read_case(nodes)
        assert have_same_inputs(compute_signature(nodes), compute_signature(nodes))
    assert suggest_inputs()["adc"] is mri["adc"]


def test_an_image_and_either_t2w_or_zones_are_required(mri):
    with expect_error(MissingInputError, name="images"):
        read_case({})
    with expect_error(MissingInputError, name="t2w"):
        read_case({"adc": mri["adc"]})


def test_zones_are_recognised_by_segment_name_in_any_order(mri):
    names = ["Transition zone", "PZ_left", "Peripheral zone of prostate"]
    zones = read_case({"adc": mri["adc"], "zones": add_zone_segmentation(mri["t2w"], names)}).zones
    assert zones.array[:, 2, 3].tolist() == [0, 2, 1, 1, 0]
    with expect_error(NodeError, problem="segment_names", sources=("'zones'",)) as raised:
        read_case({**mri, "zones": add_zone_segmentation(mri["t2w"], ["TZ", "PZ lesion"])})
    assert "'PZ lesion'" in raised.value.reason


def test_zones_can_be_a_labelmap_of_ones_and_twos(mri):
    labels = np.arange(240, dtype=np.uint8).reshape(5, 6, 8) % 3
    zones = add_plain_volume("zones", labels, "vtkMRMLLabelMapVolumeNode")
    assert np.array_equal(read_case({**mri, "zones": zones}).zones.array, labels)
    with expect_error(VoxelValueError, problem="label"):
        read_case({**mri, "zones": add_plain_volume("zones", labels * 2)})


def test_reading_inputs_imports_neither_qt_nor_a_package_that_slicer_lacks():
    code = f"import sys; sys.path[:] = {sys.path!r}; import CombinerSegLib.scene.inputs; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch", "pydantic", "jinja2", "safetensors", "qt"} & set(process.stdout.split())
