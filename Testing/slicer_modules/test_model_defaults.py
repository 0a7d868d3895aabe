"""Both modules with a lesion model that has its own default rule, scores and registration."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import host
from CombinerSegLib import model_defaults
from CombinerSegLib.model_defaults import ModelDefaults, read_model_defaults
from CombinerSegLib.scene.lesion_table import TABLE
from hypercombiner.data.modalities import MRI
from hypercombiner.rules import DecisionTable, RuleChoice, ZonalRule
from hypercombiner.significance.scores import EVIDENCE_SCORE_EXPLANATION, SIGNIFICANCE_EXPLANATION
from support.cli import read_report
from support.combinerseg_panel import (
    add_volume,
    drag_slider,
    export_result,
    get_background,
    get_slice_node,
    get_table_rows,
    open_demo,
    open_panel,
    run_inference,
    save_and_reopen,
    select_calibrated_model,
    wait_until_idle,
)
from support.misalignment import displace_volume
from support.rule_explorer_panel import get_column_titles, open_explorer, wait_until_explorer_idle
from support.tiny_models import DEFAULT_RULE_THRESHOLD, TINY_MODELS, TINY_SIGNIFICANCE, write_calibrated_model

OFFSET_MM = np.array([5, -4, 0])


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_calibrated_model(tmp_path_factory.mktemp("calibrated"))


@pytest.fixture(scope="module")
def registering_model_directory(tmp_path_factory):
    return write_calibrated_model(tmp_path_factory.mktemp("registering"), registration="rigid")


@pytest.fixture
def panel(model_directory):
    select_calibrated_model(panel := open_demo(), model_directory)
    return panel


def open_misaligned_case(phantom, model_directory):
    panel = open_panel()
    add_volume("t2w", phantom.case.images["t2w"])
    add_volume("adc", displace_volume(phantom.case.images["adc"], lambda positions: positions + OFFSET_MM))
    select_calibrated_model(panel, model_directory)
    return panel


def test_defaults_are_read_from_the_lesion_model_that_the_engine_would_load(
    registering_model_directory, tmp_path, monkeypatch
):
    path = registering_model_directory / "lesions.safetensors"
    defaults = read_model_defaults(str(registering_model_directory))
    assert (defaults.registration, defaults.get_rule([*MRI, "pet"])) == ("rigid", None)
    assert defaults.get_rule([*MRI, "radiomics"]).used_inputs == ("t2w", "adc")
    monkeypatch.setattr(model_defaults, "BUNDLED_PATH", path)
    anatomy_path = shutil.copy(TINY_MODELS / "anatomy.safetensors", tmp_path)
    for model in (None, str(path), str(tmp_path), str(anatomy_path)):
        assert read_model_defaults(model) == defaults
    (tmp_path / "lesions.safetensors").write_text("not a model file")
    for model in (TINY_MODELS, tmp_path, tmp_path / "absent"):
        assert read_model_defaults(str(model)) == ModelDefaults()


def test_the_default_rule_is_shown_before_a_run_and_presets_restore_their_threshold(panel, phantom):
    section, logic = panel.rule, panel.logic
    assert (section.preset_box.currentText, section.per_zone_box.checked) == ("Default", False)
    assert section.threshold_slider.value == DEFAULT_RULE_THRESHOLD
    assert [section.alpha.sliders[name].value for name in MRI] == pytest.approx([0.4, 0, 0.6])
    default_rule = logic.rule

    drag_slider(panel, section.threshold_slider, 0.7)
    assert (section.preset_box.currentText, logic.rule) == ("Default", replace(default_rule, threshold=0.7))
    host.select_item(section.preset_box, "Default")
    assert logic.rule == default_rule
    drag_slider(panel, section.alpha.sliders["adc"], 0.8)
    assert (section.preset_box.currentText, logic.rule.threshold) == ("Custom rule", DEFAULT_RULE_THRESHOLD)
    host.select_item(section.preset_box, 1)
    assert logic.state.rule_choice == RuleChoice("pirads")

    host.select_item(section.preset_box, "Default")
    host.select_item(panel.inputs.selectors["pet"], add_volume("uptake", phantom.pet))
    assert section.preset_box.currentText.startswith("pirads+pet")
    assert section.preset_box.findText("Default") == -1


def test_the_default_rule_and_the_scores_reach_the_panel_the_export_and_the_scene(panel, tmp_path):
    section, expected_rule = panel.lesions, panel.logic.rule
    run_inference(panel)
    assert panel.logic.wait_for_result().rule == expected_rule
    case_score = read_report(export_result(panel, tmp_path))["case_score"]
    case_score_text = section.case_score_label.text
    assert float(case_score_text.split()[2]) == pytest.approx(case_score, abs=0.006)
    assert panel.significance.explanation_label.text == EVIDENCE_SCORE_EXPLANATION
    assert panel.limits.label.text.count("Licence:") == 2
    column = get_column_titles(section.table).index("Significance")
    assert EVIDENCE_SCORE_EXPLANATION in section.table.horizontalHeaderItem(column).toolTip()

    save_and_reopen(panel, tmp_path)
    assert (panel.rule.preset_box.currentText, panel.logic.rule) == ("Default", expected_rule)
    assert (section.case_score_label.text, section.stale_label.text) == (case_score_text, "")

    panel.logic.set_rule(ZonalRule.for_both_zones(DecisionTable.from_number(0)))
    regions = panel.logic.wait_for_result().uncounted_evidence
    assert (section.table.rowCount, section.case_score_label.text) == (0, case_score_text)
    assert regions[0].sector in section.uncounted_label.text.splitlines()[1]
    host.close_scene()
    wait_until_idle(panel)
    assert (section.case_score_label.visible, section.uncounted_label.visible) == (False, False)


def test_the_table_is_sorted_by_significance_and_a_click_jumps_to_the_lesion_of_its_row():
    run_inference(panel := open_demo())
    section, results = panel.lesions, panel.logic.results
    assert not section.case_score_label.visible
    assert panel.significance.explanation_label.text == SIGNIFICANCE_EXPLANATION
    assert "Confidence" not in get_column_titles(section.table)
    labels, scores = results.reported_result.labels.copy(), results.reported_result.scores
    assert abs(scores[0].point[2] - scores[1].point[2]) > 2
    for values, expected_labels in [((0.9, 0.2), [1, 2]), ((0.2, 0.9), [2, 1]), ((None, 0.0), [2, 1])]:
        results.scores.add_scores(replace(s, value=v) for s, v in zip(scores, values, strict=True))
        panel.logic.update_now()
        assert [int(row[0]) for row in get_table_rows(section.table)] == expected_labels
        for row, label in enumerate(expected_labels):
            assert panel.logic.state.get_node(TABLE).GetCellText(row, 0) == str(label)
            host.click_cell(section.table, row, 0)
            assert get_slice_node("T2W").GetSliceOffset() == pytest.approx(scores[label - 1].point[2])
    assert np.array_equal(results.reported_result.labels, labels)


def test_default_registration_can_be_disabled_and_returns_for_a_new_case(
    phantom, registering_model_directory
):
    panel = open_misaligned_case(phantom, registering_model_directory)
    section, logic = panel.alignment, panel.logic
    assert "rigid" in section.default_label.text
    assert section.register_button.text == "Undo registration"
    run_inference(panel)
    assert "rigid" in section.offset_label.text
    assert get_background("ADC").GetName().startswith("ADC (registered)")

    host.click_button(section.register_button)
    wait_until_idle(panel)
    assert (logic.state["register"], logic.results.summary.registration) == ("none", "none")
    assert (section.register_button.text, section.default_label.visible) == ("Register to T2W", False)
    assert get_background("ADC") is logic.state.get_node("adc")
    host.click_button(section.register_button)
    assert logic.inference_config.register == "rigid"
    host.click_button(section.register_button)

    host.select_item(panel.inputs.selectors["t2w"], add_volume("another", phantom.case.images["t2w"]))
    wait_until_idle(panel)
    assert (logic.state["register"], logic.registration) == (None, "rigid")
    assert (section.register_button.text, section.default_label.visible) == ("Undo registration", True)


def test_the_views_show_registered_images_after_a_reopened_scene_runs_with_an_updated_model(
    phantom, registering_model_directory, tmp_path
):
    panel = open_misaligned_case(phantom, directory := shutil.copytree(TINY_MODELS, tmp_path / "model"))
    panel.logic.set_option("significance", TINY_SIGNIFICANCE)
    run_inference(panel)
    save_and_reopen(panel, tmp_path)
    shutil.copytree(registering_model_directory, directory, dirs_exist_ok=True)
    assert (panel.logic.registration, panel.logic.rule.name) == ("none", "pirads")
    run_inference(panel)
    assert panel.rule.preset_box.currentText == "Default"
    assert get_background("ADC").GetName().startswith("ADC (registered)")
    assert "rigid" in panel.alignment.default_label.text


def test_rule_explorer_uses_the_same_registration_and_restores_the_default_rule(
    phantom, registering_model_directory
):
    combiner = open_misaligned_case(phantom, registering_model_directory)
    run_inference(combiner)
    logic, explorer = combiner.logic, open_explorer()
    default_rule, worker = logic.rule, explorer.logic.scheduler.task.worker
    assert worker.summary.provenance.alignment == logic.results.summary.provenance.alignment
    assert worker.summary.registration == "rigid"

    explorer.rules.apply_rule(explorer.logic.report.rules[0].rule)
    wait_until_explorer_idle(explorer)
    assert combiner.rule.preset_box.currentText != "Default"
    host.click_button(explorer.rules.restore_button)
    assert (logic.state.rule_choice, logic.rule) == (RuleChoice(), default_rule)
    explorer.rules.apply_rule(replace(default_rule, threshold=0.6))
    assert logic.state.rule_choice == RuleChoice(None, 0.6), "the default must adapt to the next case"

    logic.set_option("register", "none")
    logic.run()
    wait_until_explorer_idle(explorer)
    assert (worker.summary.registration, worker.summary.provenance.alignment["moved"]) == ("none", {})
