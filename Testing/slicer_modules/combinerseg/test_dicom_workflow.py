"""Real studies from the DICOM database, through the panel, and back into the database."""

import shutil
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import slicer

import host
from CombinerSegLib.scene.frames import find_sequence_browser
from CombinerSegLib.scene.volumes import read_volume
from host.dicom import import_directory, load_study, reset_database
from hypercombiner.data.modalities import DCE
from hypercombiner.io.cases import CaseFiles, load_case
from support.cli import read_report
from support.combinerseg_panel import (
    export_result,
    get_background,
    get_lesion_rows_by_label,
    get_segment_positions,
    open_panel,
    paint_segment,
    run_inference,
    select_zones,
    wait_until_idle,
)


def copy_series(study_directory, directory, *series_numbers):
    directory.mkdir(exist_ok=True)
    for number in series_numbers:
        for file in (study_directory / f"series-{number}").iterdir():
            shutil.copyfile(file, directory / f"{number}-{file.name}")
    return directory


def test_the_choice_between_repeated_series_is_explained_and_can_be_overridden(study):
    panel, nodes = open_panel(), load_study(study("0001"))
    wait_until_idle(panel)
    (note,) = (note for note in load_case(CaseFiles(study("0001"))).notes if note.startswith("T2W"))
    assert note in panel.inputs.series_label.text
    assert not panel.inputs.compute_box.visible
    host.select_item(
        panel.inputs.selectors["t2w"], next(node for node in nodes if node.GetName()[:2] == "6:")
    )
    wait_until_idle(panel)
    assert panel.inputs.series_label.text == "T2W was selected manually; the suggestion is series 10."
    assert panel.logic.read_case().sources["t2w"].startswith("series 6,")


def test_computed_diffusion_images_match_the_command_line_and_are_displayed(study, real_data, tmp_path):
    expected = load_case(CaseFiles(directory := copy_series(study("0000"), tmp_path / "dicom", 4, 6)))
    panel = open_panel()
    logic = panel.logic
    load_study(directory)
    wait_until_idle(panel)
    case = logic.read_case()
    assert (case.sources, case.acquisitions) == (expected.sources, expected.acquisitions)
    assert not [note for note in case.notes if "b = 800" in note]
    select_zones(panel, real_data / "studies/labels/ProstateX-0000_zones.nii.gz")
    run_inference(panel)
    assert "ADC: series 6, computed from b = 50, 400, 800" in panel.inputs.series_label.text
    assert list(logic.results.rule_result.evidence) == ["t2w", "dwi", "adc"]
    for name in ("dwi", "adc"):
        displayed = read_volume(get_background(name.upper())).to_canonical()
        assert np.allclose(displayed.array, expected.images[name].to_canonical().array, rtol=1e-4)
        assert np.allclose(
            displayed.grid.corners, expected.images[name].grid.to_canonical().corners, atol=0.01
        )

    host.save_scene(tmp_path / "scene.mrb")
    host.close_scene()
    reset_database()
    host.open_scene(tmp_path / "scene.mrb")
    wait_until_idle(panel)
    assert logic.results.reported_result
    assert logic.read_case().sources.items() >= expected.sources.items()

    dwi = logic.state.get_node("dwi")
    first_frame = find_sequence_browser(dwi).GetSequenceNode(dwi).GetNthDataNode(0)
    slicer.util.arrayFromVolume(first_frame)[9, 60, 40] += 1
    dwi.Modified()
    wait_until_idle(panel)
    assert "An input has changed" in panel.run.status_label.text

    host.click_button(panel.inputs.compute_box)
    wait_until_idle(panel)
    assert logic.available_inputs == ("t2w", "dwi")
    assert "b = 800," in logic.read_case().sources["dwi"]

    run_inference(panel)
    for key in ("as_read", "as_stored"):  # Scenes that predate computed images have neither key.
        logic.state.get_parameter_node().UnsetParameter(key)
    host.save_scene(tmp_path / "scene.mrb")
    host.open_scene(tmp_path / "scene.mrb")
    report = read_report(export_result(panel, tmp_path))
    assert report["inputs"].keys() - {"zones"} == {"t2w", "dwi"}
    assert "b = 800," in report["inputs"]["dwi"]["source"]


def test_the_edited_result_is_added_to_the_database_and_references_its_images(study, real_data, tmp_path):
    panel = open_panel()
    load_study(study("0005"))
    select_zones(panel, real_data / "studies/labels/ProstateX-0005_zones.nii.gz")
    run_inference(panel)
    results, t2w = panel.logic.results, panel.logic.state.get_node("t2w")
    panel.inputs.value_boxes["psa"].value = 8.0
    paint_segment(results.lesions.node, results.summary.region.zones.grid.centre)
    wait_until_idle(panel)
    host.expect_dialog("getExistingDirectory", str(tmp_path))
    host.expect_dialog("openUrl", True)
    host.click_button(panel.lesions.export_dicom_button)
    assert not panel.lesions.export_button.enabled
    wait_until_idle(panel)
    assert panel.lesions.export_label.text.endswith("and to the DICOM database.")

    (directory,) = tmp_path.glob("CombinerSeg-*")
    report = read_report(directory)
    assert f"PSA density: {report['psa_density_ng_ml2']:.3f}" in panel.lesions.summary_label.text
    sectors = [f"{row[1]} {row[5]}" for row in get_lesion_rows_by_label(panel).values()]
    assert sectors == [lesion["sector"] for lesion in report["lesions"]]
    uids = [pydicom.dcmread(path).SOPInstanceUID for path in directory.glob("*.dcm")]
    database_paths = [slicer.dicomDatabase.fileForInstance(uid) for uid in uids]
    assert all(path and Path(path).parent != directory for path in database_paths)
    datasets = [pydicom.dcmread(path) for path in database_paths]
    assert {dataset.Modality for dataset in datasets} == {"SEG", "RTSTRUCT", "OT", "SR"}
    (dataset,) = (item for item in datasets if item.Modality == "SEG" and "esion" in item.SeriesDescription)
    segmentation = highdicom.seg.Segmentation.from_dataset(dataset)
    referenced_uids = {instance for *_, instance in segmentation.get_source_image_uids()}
    assert referenced_uids <= set(t2w.GetAttribute("DICOM.instanceUIDs").split())
    volume, positions = (
        segmentation.get_volume(combine_segments=True),
        get_segment_positions(results.edited.node),
    )
    assert volume.array[*volume.map_reference_to_indices(positions, round_output=True).T].all()
    assert np.count_nonzero(volume.array) == len(positions)


def test_dce_maps_become_inputs_and_a_missing_dce_series_is_reported(study, unpack, tmp_path):
    panel = open_panel()
    load_study(copy_series(study("0000"), tmp_path, 4))
    wait_until_idle(panel)
    panel.inputs.dce_group.collapsed = False
    panel.inputs.value_boxes["psa"].value = 8.0
    host.click_button(panel.inputs.dce_button)
    wait_until_idle(panel)
    assert "no DCE" in panel.inputs.dce_label.text
    assert panel.logic.dce_task.status.error.sources[0].startswith("The study of '4:")

    import_directory(unpack("studies/ProstateX-0000-dce"))
    host.click_button(panel.inputs.dce_button)
    wait_until_idle(panel)
    case = panel.logic.read_case()
    assert set(DCE) <= case.images.keys()
    assert case.values == {"psa": 8.0}
    assert panel.inputs.dce_label.text
    assert panel.inputs.dce_label.text in " ".join(case.notes)
