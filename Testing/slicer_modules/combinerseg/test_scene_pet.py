"""PET and its CT as inputs."""

import numpy as np
import pytest
import slicer

import host
from CombinerSegLib.scene.errors import MixedCaseError, NodeError
from CombinerSegLib.scene.inputs import read_case
from CombinerSegLib.scene.pet import needs_pet_confirmation
from CombinerSegLib.scene.studies import describe_patient
from host.dicom import convert_to_suv
from hypercombiner.data.modalities import CLINICAL_VALUES
from hypercombiner.errors import MissingInputError
from hypercombiner.quantitative.errors import FrameOfReferenceError
from hypercombiner.quantitative.pet import ASSUMED_REGISTERED_NOTE, UNKNOWN_FRAME_NOTE
from support.combinerseg_panel import open_panel, wait_until_idle
from support.errors import expect_error
from support.scene_nodes import add_plain_volume, translate_node


def test_pet_must_be_convertible_to_suv_and_its_sources_omit_the_patients_name(
    load_series, mri, reopen_scene
):
    nodes = {**mri, "pet": load_series("pet")}
    with expect_error(MissingInputError, name="weight_kg", sources=("'4: pet'",)):
        read_case(nodes)
    assert "pet" in read_case({**mri, "pet": load_series("pet", Units="GML")}).images
    lean_body_suv = convert_to_suv(load_series("pet"), 0.01, "{SUVlbm}g/ml")
    assert "SUVlbm" in read_case({**mri, "pet": lean_body_suv}).notes[0]
    case = read_case({**mri, "pet": convert_to_suv(load_series("pet"), 0.01)})
    assert case.notes == ()
    assert "Secret" in case.locations["pet"]
    assert "Secret" not in str(case.sources)
    with expect_error(NodeError, problem="units"):
        read_case(reopen_scene(nodes))


def test_the_panel_names_the_field_for_a_missing_weight_or_activity(load_series, mri):
    pet, panel = load_series("pet", DecayCorrection="ADMIN"), open_panel()
    wait_until_idle(panel)
    for name, value in {"weight_kg": 80.0, "activity_mbq": 200.0}.items():
        host.click_button(panel.run.run_button)
        assert panel.logic.status.error.name == name
        assert panel.run.status_label.text.endswith(f'See Inputs > "{CLINICAL_VALUES[name][0]}".')
        panel.inputs.value_boxes[name].value = value
        assert "An SUV parameter has changed" in panel.run.status_label.text
    expected = slicer.util.arrayFromVolume(pet) * 80 / 200_000
    assert np.allclose(panel.logic.read_case().images["pet"].array, expected)


def test_the_ct_must_be_a_ct_in_the_frame_of_reference_of_the_pet(load_series, mri):
    nodes = {
        **mri,
        "pet": convert_to_suv(load_series("pet", study=2), 0.01),
        "ct": load_series("ct", study=2),
    }
    assert not needs_pet_confirmation(nodes)
    assert read_case(nodes).ct.grid.shape == (5, 6, 8)
    assert describe_patient(nodes).endswith("MRI 2020-01-01, PET 2020-01-02")
    with expect_error(NodeError, problem="frame_of_reference"):
        read_case({**nodes, "ct": load_series("ct", study=3)})
    with expect_error(MixedCaseError, level="patient"):
        read_case({**nodes, "ct": load_series("ct", patient="P2", study=4)})
    with expect_error(NodeError, problem="modality"):
        read_case({**nodes, "ct": load_series("t2w", study=2)})


@pytest.mark.parametrize("reopened", [False, True])
def test_pet_in_another_frame_needs_a_transform_or_confirmation(load_series, mri, reopen_scene, reopened):
    nodes = {**mri, "pet": convert_to_suv(load_series("pet", study=2, positions=(0, 3, 9, 12)), 0.01)}
    nodes = reopen_scene(nodes) if reopened else nodes
    assert needs_pet_confirmation(nodes)
    with expect_error(FrameOfReferenceError, option="pet_registered") as raised:
        read_case(nodes)
    assert "--" not in str(raised.value)
    assert read_case(nodes, pet_registered=True).notes[0] == ASSUMED_REGISTERED_NOTE
    registration = translate_node(nodes["pet"].GetParentTransformNode())  # Above the acquisition transform.
    assert not needs_pet_confirmation(nodes)
    assert "The PET's transform" in read_case(nodes).notes[0]
    nodes["t2w"].SetAndObserveTransformNodeID(registration.GetID())
    assert needs_pet_confirmation(nodes)


def test_pet_with_an_unknown_frame_of_reference_is_accepted_with_a_note(mri):
    nodes = {**mri, "pet": add_plain_volume("Secret PET")}
    assert not needs_pet_confirmation(nodes)
    assert not needs_pet_confirmation(mri)
    assert read_case(nodes).notes[0] == UNKNOWN_FRAME_NOTE
    assert "Secret" not in str(read_case(nodes).sources)
