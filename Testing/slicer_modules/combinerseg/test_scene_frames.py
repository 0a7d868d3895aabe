"""Diffusion series with several b-values."""

import numpy as np
import pytest
from vtk.util.numpy_support import vtk_to_numpy

from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.frames import find_sequence_browser, get_acquired_frames
from CombinerSegLib.scene.inputs import read_case, show_selected_frames
from CombinerSegLib.scene.signatures import compute_signature, have_same_inputs
from CombinerSegLib.scene.studies import describe_patient, suggest_inputs
from CombinerSegLib.scene.volumes import read_volume
from host.dicom import load_study, reset_database
from support.errors import expect_error
from support.scene_nodes import add_plain_volume, translate_node


def test_a_real_three_b_sequence_gives_its_highest_b_value(study):
    nodes = load_study(study("0005"))
    (sequence,) = filter(find_sequence_browser, nodes)
    stacked = load_study(study("0005"), frames="stacked")[nodes.index(sequence)]
    case = read_case({**suggest_inputs(), "dwi": sequence})
    assert "b = 800" in case.sources["dwi"]
    assert case.images["dwi"].array.mean() < 0.6 * read_volume(sequence).array.mean()
    with expect_error(NodeError, problem="stacked_frames"):
        read_case({**suggest_inputs(), "dwi": stacked})


@pytest.mark.parametrize(("frames", "item"), [("b-value", 2), ("time", 0)])
def test_the_highest_b_frame_is_used_whichever_frame_is_displayed(load_series, reopen_scene, frames, item):
    nodes = {"t2w": load_series("t2w"), "dwi": load_series("dwi", b_values=(50, 400, 1400), frames=frames)}
    translate_node(nodes["dwi"])
    signature = compute_signature(nodes)
    for reopened in (False, True):
        nodes = reopen_scene(nodes) if reopened else nodes
        find_sequence_browser(nodes["dwi"]).SetSelectedItemNumber(1)
        assert read_volume(nodes["dwi"]).array.min() == 400
        case = read_case(nodes)
        assert case.images["dwi"].array.min() == 1400
        assert np.allclose(case.images["dwi"].grid.centre - case.grid.centre, (-1, 0, 0))
        assert "b = 1400" in case.sources["dwi"]
        assert have_same_inputs(signature, compute_signature(nodes))
        show_selected_frames(nodes)
        assert find_sequence_browser(nodes["dwi"]).GetSelectedItemNumber() == item
        assert read_volume(nodes["dwi"]).array.min() == 1400


def test_a_scene_saved_before_first_use_keeps_its_patient_and_b_values(mri, reopen_scene):
    nodes = reopen_scene(mri)
    assert suggest_inputs() == nodes
    assert describe_patient(nodes) == "Secret P1 (ID P1)\nMRI 2020-01-01"
    assert read_case(nodes).sources["dwi"] == "series 2, b = 1400, 5 slices"


def test_a_multi_volume_gives_its_highest_b_component():
    """Emulate a multi-volume, which slicer-core lacks, as a scalar volume with one component per frame."""
    nodes = {"t2w": add_plain_volume("t2w"), "dwi": (dwi := add_plain_volume("dwi"))}
    array = np.arange(240, dtype=np.int16).reshape(5, 6, 8, 1) + np.array([50, 1400, 400], np.int16)
    dwi.GetImageData().AllocateScalars(dwi.GetImageData().GetScalarType(), 3)
    dwi.SetAttribute("MultiVolume.FrameLabels", "50.0,1400.0,400.0")
    dwi.SetAttribute("MultiVolume.FrameIdentifyingDICOMTagName", "GE.B-value")
    vtk_to_numpy(dwi.GetImageData().GetPointData().GetScalars())[:] = array.reshape(-1, 3)
    assert np.array_equal(read_case(nodes).images["dwi"].array, array[..., 1])
    dwi.SetAttribute("MultiVolume.FrameIdentifyingDICOMTagName", "TriggerTime")
    with expect_error(NodeError, problem="b_values", sources=("'dwi'",)):
        read_case(nodes)


def test_ambiguous_frames_are_rejected(load_series, mri):
    with expect_error(NodeError, problem="multiple_frames"):
        read_case({"t2w": mri["t2w"], "adc": mri["dwi"]})
    with expect_error(NodeError, problem="stacked_frames"):
        read_case({**mri, "dwi": load_series("dwi", b_values=(50, 800), frames="stacked")})
    time_sequence = load_series("dwi", b_values=(50, 800), frames="time")
    reset_database()
    with expect_error(NodeError, problem="b_values"):
        read_case({**mri, "dwi": time_sequence})


@pytest.mark.parametrize("reopened", [False, True])
def test_a_single_low_b_image_is_extrapolated_unless_it_was_calculated(load_series, reopen_scene, reopened):
    nodes = {
        "t2w": load_series("t2w"),
        "dwi": load_series("dwi", b_values=(800,)),
        "adc": load_series("adc", b_values=(900,)),
        "calculated": load_series("dwi", b_values=(1000,), SeriesDescription="CALC_BVAL"),
    }
    for role in ("dwi", "calculated"):
        get_acquired_frames(nodes[role])
    nodes = reopen_scene(nodes) if reopened else nodes
    calculated = nodes.pop("calculated")
    dwi, adc = (read_volume(nodes[role]).array for role in ("dwi", "adc"))
    case = read_case(nodes, compute_missing=True)
    assert np.allclose(case.images["dwi"].array, dwi * np.exp(-600e-6 * adc))
    assert "b = 1400 computed from b = 800 and the ADC" in case.sources["dwi"]
    assert "computed" not in read_case({**nodes, "dwi": calculated}, compute_missing=True).sources["dwi"]


def test_the_low_b_note_is_omitted_when_a_high_b_image_is_computed(load_series):
    nodes = {"t2w": load_series("t2w"), "dwi": load_series("dwi", b_values=(700,))}
    nodes["adc"] = load_series("adc", b_values=(900,))
    assert any("b = 700" in note for note in read_case(nodes).notes)
    assert not any("b = 700" in note for note in read_case(nodes, compute_missing=True).notes)
