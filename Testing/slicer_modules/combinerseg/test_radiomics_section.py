"""Radiomics in the panel, compared with the command line."""

import numpy as np
import pytest
import slicer

import host
from CombinerSegLib.scene.volumes import read_volume
from host.dicom import load_study
from hypercombiner.io.images import read_image
from hypercombiner.radiomics.model import RadiomicsModel, load_radiomics_model, save_radiomics_model
from support.cli import read_report, run_successfully
from support.combinerseg_panel import (
    add_volume,
    drag_slider,
    export_result,
    get_lesion_rows_by_label,
    get_overlay,
    get_slice_node,
    get_table_rows,
    matches_mask_file,
    open_demo,
    open_panel,
    run_demo,
    run_inference,
    save_and_reopen,
    wait_until_idle,
)
from support.tiny_models import TINY_RADIOMICS


def find_changed_pixels(rendered, baseline):
    """Return the LPS positions and the mask of the T2W view's pixels that an overlay changed."""
    rows, columns = np.nonzero(mask := (rendered != baseline).any(axis=-1))
    pixels = np.c_[columns, len(rendered) - 1 - rows, 0 * rows, 0 * rows + 1]
    xy_to_ras = slicer.util.arrayFromVTKMatrix(get_slice_node("T2W").GetXYToRAS())
    return (pixels @ xy_to_ras.T)[:, :3] * (-1, -1, 1), mask


def sample_volume(volume, positions):
    return volume.array[*np.rint(volume.grid.to_indices(positions)).astype(int).T]


def browse_model(panel, path):
    host.expect_dialog("getOpenFileName", str(path))
    host.click_button(panel.radiomics.browse_button)
    wait_until_idle(panel)
    assert panel.run.status_label.text == ""


@pytest.mark.bundled_weights
@pytest.mark.usefixtures("opengl")
def test_the_bundled_map_of_a_real_study_is_drawn_and_matches_the_command_line(study, tmp_path):
    panel = open_panel(bundled_weights=True)
    load_study(study("0005"))
    run_inference(panel)
    host.select_item(panel.radiomics.model_box, "Bundled: t2w")
    wait_until_idle(panel)
    run_successfully("radiomics", "predict", study("0005"), "--out", tmp_path, bundled_weights=True)
    expected = read_image(tmp_path / "probability.nii.gz")
    np.testing.assert_allclose(
        read_volume(get_overlay()).embed(expected.grid).array, expected.array, atol=1e-4
    )

    panel.logic.set_rule("any", threshold=0.5)  # The same rule in both zones, whatever the model's default.
    drag_slider(panel, panel.rule.alpha.sliders["radiomics"], 0.6, 1)
    assert matches_mask_file(panel.logic.results.lesions.node, tmp_path / "lesions.nii.gz")

    peak = expected.grid.to_positions(np.unravel_index(expected.array.argmax(), expected.array.shape))
    get_slice_node("T2W").JumpSliceByOffsetting(*(peak * (-1, -1, 1)))
    rendered = host.render_slice("CombinerSegT2W")
    host.select_item(panel.display.overlay_box, "None")
    values = sample_volume(expected, find_changed_pixels(rendered, host.render_slice("CombinerSegT2W"))[0])
    assert len(values) > 200
    assert np.mean(values > 0.05) > 0.95


def test_any_feature_can_be_displayed_and_the_results_survive_saving(phantom, tmp_path):
    panel = run_demo()
    section = panel.radiomics
    browse_model(panel, TINY_RADIOMICS)
    assert load_radiomics_model(TINY_RADIOMICS).card.name in panel.limits.label.text
    host.click_cell(section.table, 1, 1)
    wait_until_idle(panel)
    assert get_overlay().GetName() == get_table_rows(section.table)[1][1]

    rows = get_table_rows(panel.lesions.table)
    save_and_reopen(panel, tmp_path)
    assert get_table_rows(panel.lesions.table) == rows
    assert not panel.logic.worker.process

    host.select_item(section.image_box, "ADC")
    host.select_item(section.feature_box, "firstorder_Mean")
    host.click_button(section.show_button)
    wait_until_idle(panel)
    assert section.feature_label.text.startswith("adc_original_firstorder_Mean: from")
    mean, gland = read_volume(get_overlay()), panel.logic.results.summary.region.zones.array > 0
    tumour = phantom.lesions.embed(mean.grid).array
    assert np.median(mean.array[gland & tumour]) < 0.75 * np.median(mean.array[gland & ~tumour])
    assert np.array_equal(mean.array >= get_overlay().GetDisplayNode().GetLowerThreshold(), gland)

    host.select_item(section.model_box, "Off")
    wait_until_idle(panel)
    assert get_overlay().GetName() == "T2W evidence"
    assert not slicer.util.getNodes("*adiomics*") | slicer.util.getNodes("adc_*")


@pytest.mark.usefixtures("opengl")
def test_grades_are_drawn_only_on_tumour_and_are_exported(tmp_path):
    model = load_radiomics_model(TINY_RADIOMICS)
    card, classifier = model.card.model_copy(update={"operating_point": 0.3}), model.tumour_classifier
    save_radiomics_model(
        RadiomicsModel(card, classifier, classifier), path := tmp_path / "graded.safetensors"
    )
    browse_model(panel := run_demo(), path)
    host.click_cell(panel.lesions.table, 0, 0)
    host.select_item(panel.display.overlay_box, "None")
    baseline = host.render_slice("CombinerSegT2W").astype(int)
    host.select_item(panel.display.overlay_box, "Radiomics: grade (low in red, high in yellow)")
    rendered, grades = host.render_slice("CombinerSegT2W"), read_volume(get_overlay())
    positions, mask = find_changed_pixels(rendered, baseline)
    values, is_greener = sample_volume(grades, positions), (rendered - baseline)[mask][:, 1] > 0
    assert np.mean(values > 0) > 0.95
    assert is_greener[values == 2].mean() > 0.8 > 0.2 > is_greener[values == 1].mean()

    directory = export_result(panel, tmp_path)
    assert np.array_equal(
        read_image(directory / "radiomics_grade.nii.gz").embed(grades.grid).array, grades.array
    )
    expected = read_report(directory)["lesions"][0]["radiomics"]["high_grade"]
    assert float(get_lesion_rows_by_label(panel)[1][-2]) == pytest.approx(expected, abs=0.006)


def test_another_cases_dce_map_gives_a_warning_and_an_unused_value_does_not_stop_a_run(phantom):
    panel = open_demo()
    host.select_item(panel.inputs.selectors["ttp"], add_volume("case 2 ttp", phantom.case.images["adc"]))
    assert "belong to one patient" in panel.inputs.patient_label.text
    host.click_button(panel.run.run_button)
    panel.inputs.value_boxes["age"].value = 60
    wait_until_idle(panel)
    assert panel.lesions.table.rowCount == 2


def test_clinical_values_are_cleared_for_another_case(phantom):
    panel = open_demo()
    panel.inputs.value_boxes["psa"].value = 7.5
    host.select_item(panel.inputs.selectors["pet"], add_volume("uptake", phantom.pet))
    assert panel.logic.state["values"] == {"psa": 7.5}
    host.select_item(panel.inputs.selectors["t2w"], add_volume("other", phantom.case.images["t2w"]))
    assert (panel.logic.state["values"], panel.inputs.value_boxes["psa"].text) == (None, "unknown")
