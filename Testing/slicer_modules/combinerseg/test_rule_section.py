"""The rule controls, which work before the case has been run."""

import pytest

import host
from hypercombiner.errors import InputError, MissingInputError
from hypercombiner.rules import (
    DecisionTable,
    LinearMixture,
    Stacking,
    ZonalRule,
    fit_mixture,
    load_rule,
    save_rule,
)
from support.combinerseg_panel import add_volume, get_table_rows, open_panel, wait_until_idle


@pytest.fixture
def panel():
    return open_panel()


def get_weights(group):
    return {name: slider.value for name, slider in group.sliders.items() if not slider.isHidden()}


def enter_rule_number(panel, number):
    if panel.rule.per_zone_box.checked:
        host.click_button(panel.rule.per_zone_box)
    panel.rule.decision_table.number_box.value = number


def test_the_default_is_pirads_with_a_rule_per_zone(panel):
    section, editor = panel.rule, panel.rule.decision_table
    assert section.preset_box.currentText.startswith("pirads: DWI or ADC in the peripheral zone")
    assert (section.per_zone_box.checked, editor.number_box.value) == (True, 119)
    assert editor.table.verticalHeaderItem(0).text() == "T2W (ignored)"
    host.select_item(section.zone_box, 1)
    assert (editor.number_box.value, editor.table.verticalHeaderItem(0).text()) == (31, "T2W")


def test_a_slider_changes_only_the_selected_zone(panel):
    host.select_item(panel.rule.zone_box, 1)
    host.drag_slider(panel.rule.alpha.sliders["adc"], [0.5])
    assert panel.logic.rule.peripheral == DecisionTable.from_number(119)
    assert panel.logic.rule.transition.alpha == (0.25, 0.25, 0.5)
    assert panel.rule.preset_box.currentText == "Custom rule"
    host.click_button(panel.rule.per_zone_box)
    assert panel.logic.rule.peripheral.alpha == (0.25, 0.25, 0.5)


def test_alpha_sliders_stay_on_the_simplex_and_zero_is_marked_as_ignored(panel):
    host.click_button(panel.rule.per_zone_box)
    alpha = panel.rule.alpha
    for name, weight in [("t2w", 0.9), ("dwi", 1), ("dwi", 0.37), ("adc", 0)]:
        host.drag_slider(alpha.sliders[name], [weight])
        assert get_weights(alpha)[name] == pytest.approx(weight)
        assert sum(get_weights(alpha).values()) == pytest.approx(1)
    assert alpha.labels["adc"].text == "ADC (ignored)"
    assert "Ignored by this rule: ADC" in panel.rule.description_label.text


def test_the_decision_table_follows_the_sliders_and_the_threshold(panel):
    host.click_button(panel.rule.per_zone_box)
    host.drag_slider(panel.rule.alpha.sliders["t2w"], [0.4])
    assert panel.rule.decision_table.number_box.value == 23
    host.drag_slider(panel.rule.threshold_slider, [0.2])
    assert panel.rule.decision_table.number_box.value == 127
    assert "Positive: T2W, DWI or ADC" in panel.rule.description_label.text


@pytest.mark.parametrize(("number", "fitted_number"), [(119, 23), (63, 23), (31, 15)])
def test_fitting_a_mixture_reports_the_changed_decisions(panel, number, fitted_number):
    enter_rule_number(panel, number)
    host.click_button(panel.rule.fit_mixture_button)
    assert isinstance(panel.logic.rule.peripheral, LinearMixture)
    assert panel.rule.decision_table.number_box.value == fitted_number
    assert f"rule {fitted_number} " in panel.rule.message_label.text


def test_fitting_a_stacking_reproduces_a_separable_table_and_zeroes_an_ignored_input(panel):
    enter_rule_number(panel, 119)
    host.click_button(panel.rule.fit_stacking_button)
    wait_until_idle(panel)
    assert panel.rule.message_label.text == "The fitted rule reproduces every decision."
    expected = dict(zip(["t2w", "dwi", "adc", "bias"], panel.logic.rule.peripheral.beta, strict=True))
    assert get_weights(panel.rule.beta) == pytest.approx(expected)
    assert get_weights(panel.rule.beta)["t2w"] == 0
    t_values, odds_ratios = get_table_rows(panel.rule.importance.table)
    assert odds_ratios[1] == "1"
    assert float(t_values[1]) < float(t_values[2]) == float(t_values[3])


def test_a_table_without_a_valid_mixture_is_unchanged(panel):
    enter_rule_number(panel, 240)
    host.click_button(panel.rule.fit_mixture_button)
    with pytest.raises(InputError) as raised:
        _ = fit_mixture(DecisionTable.from_number(240)).rule
    assert panel.rule.message_label.text == str(raised.value)
    assert panel.logic.rule.peripheral == DecisionTable.from_number(240)


def test_pet_adds_its_preset_its_slider_and_eight_decisions(panel, phantom):
    host.click_button(panel.inputs.demo_button)
    host.select_item(panel.inputs.selectors["pet"], add_volume("uptake", phantom.pet))
    assert panel.rule.preset_box.currentText.startswith("pirads+pet")
    assert (panel.rule.decision_table.table.columnCount, panel.rule.decision_table.number_box.value) == (
        16,
        -1,
    )
    assert list(get_weights(panel.rule.alpha)) == ["t2w", "dwi", "adc", "pet"]
    enter_rule_number(panel, 119)
    assert panel.logic.rule.used_inputs == ("dwi", "adc")


def test_presets_adapt_to_a_missing_input_and_explicit_rules_are_rejected(panel):
    host.click_button(panel.inputs.demo_button)
    host.select_item(panel.inputs.selectors["dwi"], None)
    assert "DWI" in panel.logic.rule.note
    assert panel.logic.rule.note in panel.rule.description_label.text
    assert panel.rule.decision_table.table.columnCount == 4
    enter_rule_number(panel, 119)
    assert panel.rule.decision_table.table.verticalHeaderItem(1).text() == "DWI (missing)"
    host.click_button(panel.run.run_button)
    error = panel.logic.status.error
    assert (type(error), error.name, panel.run.status_label.text) == (MissingInputError, "dwi", str(error))


def test_rule_files_round_trip_and_an_invalid_file_changes_nothing(panel, tmp_path):
    mri, path = ["t2w", "dwi", "adc"], tmp_path / "in.json"
    rule = ZonalRule(Stacking(mri, [0, 100, 3.14159, -7]), LinearMixture(mri, [0.123, 0.877, 0]), 0.355)
    save_rule(rule, path)
    host.expect_dialog("getOpenFileName", str(path))
    host.click_button(panel.rule.load_button)
    assert get_weights(panel.rule.beta)["dwi"] == 100
    host.expect_dialog("getSaveFileName", str(tmp_path / "out.json"))
    host.click_button(panel.rule.save_button)
    assert load_rule(tmp_path / "out.json") == rule

    path.write_text("<b>no rule</b>")
    host.expect_dialog("getOpenFileName", str(path))
    host.click_button(panel.rule.load_button)
    assert panel.rule.message_label.text.startswith(f"{path}: ")
    assert "JSON" in panel.rule.message_label.text
    assert panel.logic.rule == rule
