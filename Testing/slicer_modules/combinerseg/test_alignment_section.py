"""Registration from the panel, and its effect on the views, the scene and the export."""

import numpy as np
import slicer

import host
from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.volumes import read_volume
from hypercombiner.io.images import write_image
from hypercombiner.reporting.export.source import ExportSourceError
from support.cli import read_report, run_successfully
from support.combinerseg_panel import (
    add_volume,
    export_result,
    get_background,
    get_segment_positions,
    matches_mask_file,
    open_demo,
    open_panel,
    paint_segment,
    run_inference,
    wait_until_idle,
)
from support.errors import expect_error
from support.misalignment import change_reference_frame, displace_volume, simulate_ct
from support.scene_nodes import translate_node

SHIFT_MM = np.array([-5, 4, 0])


def sample_lesion_values(modality, panel):
    """Return the values of a view's background inside the lesions, located by Slicer's own matrix."""
    node, matrix = get_background(modality), slicer.util.vtkMatrixFromArray(np.eye(4))
    assert node.GetParentTransformNode() is None
    node.GetRASToIJKMatrix(matrix)
    ras = get_segment_positions(panel.logic.results.lesions.node) * (-1, -1, 1)
    matrix = slicer.util.arrayFromVTKMatrix(matrix)
    i, j, k = np.rint(ras @ matrix[:3, :3].T + matrix[:3, 3]).astype(int).T
    return slicer.util.arrayFromVolume(node)[k, j, i]


def are_lesions_drawn_over(node, panel):
    slicer.mrmlScene.GetSingletonNode("Red", "vtkMRMLSliceCompositeNode").SetBackgroundVolumeID(node.GetID())
    wait_until_idle(panel)
    return "vtkMRMLSliceNodeRed" in panel.logic.results.lesions.node.GetDisplayNode().GetViewNodeIDs()


def test_registration_reaches_the_views_the_scene_and_the_export(phantom, tmp_path):
    images, arguments = dict(phantom.case.images), ["segment", "--out", tmp_path / "cli"]
    for name in ("dwi", "adc"):
        images[name] = displace_volume(images[name], lambda positions: positions - SHIFT_MM)
    panel = open_panel()
    section, results = panel.alignment, panel.logic.results
    assert not section.register_button.enabled
    for name, image in images.items():
        add_volume(name, image)
        write_image(image, path := tmp_path / f"{name}.nii.gz")
        arguments += [f"--{name}", path]
    run_inference(panel)
    assert " 6." in section.offset_label.text
    assert section.offset_label.styleSheet
    paint_segment(edited := results.lesions.node, (0, 0, 0))

    host.click_button(section.register_button)
    assert panel.logic.worker.is_loading  # The click has returned while the worker is still running.
    wait_until_idle(panel)
    assert "rigid" in (offset_text := section.offset_label.text)
    assert not section.offset_label.styleSheet
    assert results.edited.node is edited
    run_successfully(*arguments, "--register", "rigid")
    assert matches_mask_file(results.lesions.node, tmp_path / "cli/lesions.nii.gz")
    adc = panel.logic.state.get_node("adc")
    assert np.allclose(read_volume(adc).grid.corners, images["adc"].grid.corners)
    assert np.median(sample_lesion_values("ADC", panel)) < 850
    assert are_lesions_drawn_over(get_background("ADC"), panel)
    assert not are_lesions_drawn_over(adc, panel)

    slicer.mrmlScene.RemoveNode(get_background("ADC"))
    wait_until_idle(panel)
    host.save_scene(tmp_path / "scene.mrb")
    host.close_scene()
    host.open_scene(tmp_path / "scene.mrb")
    wait_until_idle(panel)
    assert section.offset_label.text == offset_text
    assert get_background("ADC").GetName().startswith("ADC (registered)")
    assert np.median(sample_lesion_values("ADC", panel)) < 850
    host.select_item(panel.lesions.source_box, 0)  # The edited copy outlines the unregistered lesions.
    lesions = read_report(export_result(panel, tmp_path))["lesions"]
    assert max(lesion["adc"]["median"] for lesion in lesions) < 1000  # The adjacent tissue has 1300 or more.
    host.click_button(panel.lesions.export_dicom_button)
    assert isinstance(error := panel.logic.export_task.status.error, ExportSourceError)
    assert str(error).removesuffix(".") in panel.lesions.export_label.text

    assert section.register_button.text == "Undo registration"
    host.click_button(section.register_button)
    wait_until_idle(panel)
    assert get_background("ADC") is panel.logic.state.get_node("adc")
    assert not slicer.util.getNodes("*(registered)*")


def test_registration_is_reset_for_another_case(phantom):
    wait_until_idle(panel := open_demo())
    host.select_item(panel.alignment.method_box, "Deformable")
    assert not panel.logic.worker.is_busy
    host.click_button(panel.alignment.register_button)
    assert panel.logic.state["register"] == "deformable"
    host.select_item(panel.inputs.selectors["t2w"], add_volume("another", phantom.case.images["t2w"]))
    wait_until_idle(panel)
    assert (panel.logic.state["register"], panel.alignment.register_button.text) == (None, "Register to T2W")


def test_the_settings_of_a_deleted_case_do_not_reach_the_next(phantom):
    panel, t2w = open_panel(), phantom.case.images["t2w"]
    panel.inputs.value_boxes["psa"].value = 8.0
    first = add_volume("t2w", t2w)
    wait_until_idle(panel)
    assert panel.logic.read_case().values == {"psa": 8.0}
    panel.logic.set_clinical_value("weight_kg", 120)
    panel.logic.set_option("register", "affine")
    slicer.mrmlScene.RemoveNode(first)
    wait_until_idle(panel)
    panel.logic.set_inputs({"t2w": add_volume("t2w", t2w)})
    assert (panel.logic.read_case().values, panel.logic.state["register"]) == ({}, None)


def test_pet_is_registered_by_its_ct_and_hidden_if_that_fails(phantom):
    panel, t2w = open_panel(), phantom.case.images["t2w"]
    add_volume("t2w", t2w)
    pet = add_volume("pet", change_reference_frame(phantom.pet)[0])
    ct = add_volume("trunk", change_reference_frame(simulate_ct(t2w, phantom.zones))[0])
    wait_until_idle(panel)
    host.select_item(panel.inputs.selectors["ct"], ct)
    run_inference(panel)
    assert "PET was moved by 6" in panel.alignment.offset_label.text
    assert np.median(sample_lesion_values("PET", panel)) > 4
    assert not are_lesions_drawn_over(pet, panel)
    assert not are_lesions_drawn_over(ct, panel)

    chest = simulate_ct(t2w, phantom.zones, length_mm=240, pelvis=False)
    host.select_item(panel.inputs.selectors["ct"], add_volume("chest", chest))
    host.click_button(panel.run.run_button)
    wait_until_idle(panel)
    assert panel.logic.status.is_error
    assert panel.logic.results.summary.provenance.alignment["lost"]["pet"] in panel.run.status_label.text
    assert get_background("PET") is None

    host.select_item(panel.inputs.selectors["pet"], None)
    assert "ct" not in panel.logic.state.inputs


def test_pet_that_was_transformed_without_its_ct_is_rejected(phantom):
    logic = open_demo().logic
    pet, ct = add_volume("pet", phantom.pet), add_volume("trunk", phantom.pet)
    translate_node(pet, 0)
    logic.set_inputs(logic.state.inputs | {"pet": pet, "ct": ct})
    with expect_error(NodeError, problem="transforms", sources=("'pet'",)):
        logic.read_case()
