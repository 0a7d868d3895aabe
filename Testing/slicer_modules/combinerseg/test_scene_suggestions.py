"""Which nodes are suggested as inputs, and which must not be combined."""

import itertools

import numpy as np
import pytest
import slicer

from CombinerSegLib.scene.errors import MixedCaseError
from CombinerSegLib.scene.inputs import read_case
from CombinerSegLib.scene.studies import describe_patient, suggest_inputs
from host.dicom import convert_to_suv
from hypercombiner.io.images import write_image
from support.errors import expect_error
from support.geometry import make_axial_volume
from support.scene_nodes import add_plain_volume


def load_image_file(directory, name):
    directory.mkdir(exist_ok=True)
    write_image(make_axial_volume(np.ones((3, 3, 3), np.uint8)), path := directory / f"{name}.nrrd")
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(path), name, 0)


def test_the_last_study_is_suggested_with_the_same_patients_pet(load_series, mri):
    activity, suv = load_series("pet", study=2), convert_to_suv(load_series("pet", study=2), 0.01)
    convert_to_suv(load_series("pet", study=2), 0.01, "{SUVlbm}g/ml")
    other_pet = convert_to_suv(load_series("pet", patient="P2", study=3), 0.01)
    load_series("t2w", ScanOptions="FS")
    assert suggest_inputs() == {**mri, "pet": suv}
    assert describe_patient(suggest_inputs()) == "Secret P1 (ID P1)\nMRI 2020-01-01, PET 2020-01-02"
    slicer.mrmlScene.RemoveNode(suv)
    assert suggest_inputs()["pet"] not in (activity, other_pet)
    other_t2w = load_series("t2w", patient="P2", study=4)
    assert suggest_inputs() == {"t2w": other_t2w, "pet": other_pet}
    follow_up = load_series("adc", study=5)
    assert suggest_inputs().keys() == {"adc", "pet"}
    assert suggest_inputs()["adc"] is follow_up


def test_mixed_patients_and_studies_are_rejected_even_without_the_files(load_series, mri, reopen_scene):
    nodes = {
        **mri,
        "patient": load_series("adc", patient="P2", study=2),
        "study": load_series("adc", study=3),
    }
    for reopened in (False, True):
        nodes = reopen_scene(nodes) if reopened else nodes
        for function, level in itertools.product((describe_patient, read_case), ("patient", "study")):
            with expect_error(MixedCaseError, level=level) as raised:
                function({"t2w": nodes["t2w"], "adc": nodes[level]})
            assert all(f"'{nodes[key].GetName()}'" in raised.value.reason for key in ("t2w", level))
        with expect_error(MixedCaseError, level="patient"):
            describe_patient({"t2w": nodes["t2w"], "pet": nodes["patient"]})


def test_moving_a_series_in_the_subject_hierarchy_does_not_change_its_patient(load_series, mri):
    other, hierarchy = load_series("adc", patient="P2", study=2), slicer.mrmlScene.GetSubjectHierarchyNode()
    study = hierarchy.GetItemParent(hierarchy.GetItemByDataNode(mri["t2w"]))
    hierarchy.SetItemParent(hierarchy.GetItemByDataNode(other), study)
    with expect_error(MixedCaseError, level="patient"):
        read_case({**mri, "adc": other})
    assert "P1" not in describe_patient({"adc": other})


def test_studies_without_a_patient_id_are_not_combined(load_series):
    t2w = load_series("t2w", patient="")
    load_series("pet", patient="", study=2)
    assert suggest_inputs() == {"t2w": t2w}


@pytest.mark.parametrize(
    ("names", "expected_roles"),
    [
        (["t2w", "dwi", "adc", "pet", "zones"], ["t2w", "dwi", "adc", "pet"]),
        (["10_t2w", "10_hbv", "10_adc", "10_t2_sag"], ["t2w", "dwi", "adc"]),
        (["t2_tse_tra", "ep2d_diff_ADC", "dwi_b50", "dwi_b1400"], ["t2w", "adc"]),
        (["10_t2w", "11_adc"], []),
        (["t2w", "adc", "t2w_1"], []),
        (["MRHead", "peter"], []),
    ],
)
def test_volumes_without_dicom_are_suggested_only_by_unambiguous_names(names, expected_roles):
    nodes = [add_plain_volume(name) for name in names]
    add_plain_volume("T2W evidence").SetAttribute("CombinerSeg.Result", "t2w")
    add_plain_volume("adc", class_name="vtkMRMLLabelMapVolumeNode")
    assert suggest_inputs() == dict(zip(expected_roles, nodes, strict=False))


def test_the_last_directory_of_image_files_is_suggested(tmp_path):
    for patient in ("a", "b"):
        nodes = {name: load_image_file(tmp_path / patient, name) for name in ("t2w", "adc")}
        assert suggest_inputs() == nodes


def test_image_files_are_not_combined_across_directories_or_with_dicom(tmp_path, load_series):
    nodes = {name: load_image_file(tmp_path / name, name) for name in ("t2w", "adc")}
    assert suggest_inputs() == {}
    assert "belong to one patient" in describe_patient(nodes)
    assert describe_patient({"adc": nodes["adc"]}) == "These volumes have no patient ID."
    t2w = load_series("t2w")
    assert suggest_inputs() == {"t2w": t2w}
    assert describe_patient({**nodes, "t2w": t2w}).endswith("No patient ID: ADC.")
