"""RuleExplorer on simulated cohorts and their results."""

import json
import subprocess
import sys

import numpy as np
import pytest
import qt
import slicer

import host
from hypercombiner.data.modalities import MRI
from hypercombiner.errors import MissingInputError
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.plan import EvaluationPlan
from hypercombiner.evaluation.report import ReportFileError, load_evaluation_report
from hypercombiner.rules import DecisionTable, ZonalRule, load_rule, preset
from hypercombiner.utils.output_directory import write_report
from support import combinerseg_panel
from support.combinerseg_panel import (
    add_volume,
    get_table_rows,
    open_panel,
    run_inference,
    select_tiny_models,
)
from support.geometry import make_axial_volume
from support.planted_rules import analyze_cohort, build_match_table, simulate_case, write_planted_cohort
from support.rule_explorer_panel import (
    MODULE_DIRECTORY,
    add_case,
    click_rule,
    get_column_cells,
    get_rule_cells,
    open_explorer,
    open_results,
    sort_by_column,
    wait_until_explorer_idle,
)

MARKUP = "<b>a & b</b>"
PRESET_NAME = "pirads preset"


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    """Return a discovery on simulated evidence, in which a lesion is where DWI and ADC agree."""
    true_rule, rng = ZonalRule.for_both_zones(DecisionTable(MRI, [0, 0, 0, 1] * 2)), np.random.default_rng(0)
    plan, cases = EvaluationPlan.for_discovery(MRI, 0.5), [simulate_case(true_rule, rng) for _ in range(2)]
    report = analyze_cohort(plan, build_match_table(plan, cases), len(cases)).build_report(
        counts={"cases": 3}, notes=[MARKUP], problems={MARKUP: "has no lesion mask"}
    )
    write_report(directory := tmp_path_factory.mktemp("results"), report.model_dump())
    return directory


@pytest.fixture
def report(results_directory):
    return load_evaluation_report(results_directory)


@pytest.fixture
def panel(results_directory):
    open_panel()
    open_results(panel := open_explorer(), results_directory)
    return panel


def find_pixels(widget, colour, tolerance):
    """Return the (x, y) of each pixel with this RGB colour."""
    pixels = np.asarray(host.grab_widget(widget)).astype(int)
    return np.argwhere(np.abs(pixels - colour).sum(axis=2) < tolerance)[:, ::-1]


def test_columns_sort_numerically_with_undefined_values_last_and_clicks_follow_the_order(panel, report):
    table, combiner = panel.rules.table, panel.logic.combiner
    assert get_column_cells(table, "Rule") == [PRESET_NAME, *(score.label for score in report.rules)]
    assert panel.summary.summary_label.text.startswith(report.verdict)
    assert all(limit in panel.limits_label.text for limit in report.limits)

    sort_by_column(panel, "Rank")
    assert get_column_cells(table, "Rank")[:-1] == [str(rank) for rank in range(426, 0, -1)]
    sort_by_column(panel, "Rule")
    table_names = [name for name in get_column_cells(table, "Rule") if "table" in name]
    assert table_names == [f"table {number}" for number in range(256)]

    host.select_item(panel.rules.ranking.metric_box, "Precision")
    host.select_item(panel.rules.ranking.area_box, "Transition zone")
    scores = {score.display_name: score for score in (*report.rules, report.pirads.score)}
    for descending in (True, False):
        names = get_column_cells(table, "Rule")
        values = [scores[name].reported["transition"]["precision"] for name in names]
        defined = [value for value in values if value is not None]
        assert values == [*sorted(defined, reverse=descending), *[None] * (len(values) - len(defined))]
        assert get_column_cells(table, "Precision")[-1] == "undefined"
        click_rule(panel, name := next(name for name in names if name != PRESET_NAME))
        assert combiner.rule == scores[name].rule
        sort_by_column(panel, "Precision")
    reason = METRICS["precision"].explain_undefined("transition")
    assert f"Precision is undefined where {reason}." in panel.rules.undefined_label.text

    click_rule(panel, PRESET_NAME)
    preset_box = slicer.util.getModuleWidget("CombinerSeg").panel.rule.preset_box
    assert preset_box.currentText.startswith("pirads"), "a preset must adapt to the next case"
    assert combiner.rule == preset("pirads", MRI, report.pirads.score.rule.threshold)


def test_an_arrow_key_applies_the_highlighted_rule(panel, report):
    click_rule(panel, report.rules[0].label)
    for score in report.rules[1:3]:
        host.press_key(panel.rules.table, "Down")
        assert panel.logic.combiner.rule == score.rule
    host.click_button(panel.rules.restore_button)
    assert panel.logic.combiner.rule.name == "pirads"


def test_a_click_on_a_chart_applies_the_rule_that_is_drawn_there(panel, report):
    charts, button, combiner = panel.charts, panel.charts.chart_button, panel.logic.combiner
    host.click_at(button, *find_pixels(button, (0xC2, 0x41, 0x0C), 20).mean(axis=0))  # The star.
    assert combiner.rule == next(score.rule for score in report.rules if score.family == "mixture")
    host.click_at(button, 2, 2)
    assert combiner.rule.name.startswith("alpha")

    host.select_item(charts.kind_box, "Modality ablation")
    host.click_at(button, *find_pixels(button, (0x93, 0xB4, 0xF5), 5)[0] + 3)  # The first bar.
    assert combiner.rule.used_inputs == ("t2w",)

    host.select_item(charts.kind_box, "Precision-recall")
    x, y, score = charts.chart.markers[0]
    host.click_at(button, x, y)
    assert combiner.rule == score.rule == report.headline.score.rule
    rows = {title: values for title, *values in get_table_rows(panel.importance.table)}
    assert rows["Odds ratio"] == [f"{ratio:.3g}" for ratio in report.importance[0].odds_ratios.values()]
    assert rows["Input alone"] == [f"{report.get_contribution(name)[0].value:.2f}" for name in MRI]


def test_rules_are_saved_and_opened_and_none_is_applied_without_its_inputs(panel, tmp_path):
    combiner, path = panel.logic.combiner, tmp_path / "rule.json"
    click_rule(panel, "stacking 17")
    host.expect_dialog("getSaveFileName", path)
    host.click_button(panel.rules.save_button)
    assert load_rule(path) == combiner.rule
    host.click_button(panel.rules.restore_button)
    assert combiner.rule.name == "pirads"
    host.expect_dialog("getOpenFileName", path)
    host.click_button(panel.rules.open_button)
    assert combiner.rule == load_rule(path)

    host.click_button(panel.rules.restore_button)
    add_volume("t2w", make_axial_volume(np.ones((4, 8, 8), np.float32), (3, 1, 1)))
    wait_until_explorer_idle(panel)
    click_rule(panel, "table 17")
    host.expect_dialog("getSaveFileName", path)
    message = panel.rules.message_label.text
    host.click_button(panel.rules.save_button)
    assert load_rule(path).name == "table 17"
    with pytest.raises(MissingInputError) as raised:
        panel.logic.apply_rule(load_rule(path))
    assert (raised.value.name, combiner.rule.used_inputs) == ("dwi", ("t2w",))
    assert message.startswith(f"Not applied: {raised.value}".removesuffix("."))


def test_invalid_results_are_rejected_and_markup_stays_plain_text(panel, results_directory, tmp_path):
    assert MARKUP in panel.summary.summary_label.text
    assert panel.summary.summary_label.textFormat == panel.cohort.message_label.textFormat == qt.Qt.PlainText
    assert get_table_rows(panel.cohort.excluded_table) == [[MARKUP, "has no lesion mask"]]
    corrupt = json.loads((results_directory / "report.json").read_text()) | {"rules": [{}]}
    for content, problem in (({"lesions": []}, "kind"), (corrupt, "content")):
        (tmp_path / "report.json").write_text(json.dumps(content))
        with pytest.raises(ReportFileError) as raised:
            panel.logic.cohort.open_report(tmp_path)
        open_results(panel, tmp_path)
        assert (raised.value.problem, panel.cohort.message_label.text) == (problem, str(raised.value))
    assert (panel.logic.cohort.report_directory, panel.rules.table.rowCount) == (results_directory, 427)
    host.click_button(panel.cohort.report_button)
    assert "report.html" in panel.cohort.message_label.text, "these results have no page to open"
    host.click_button(panel.cohort.close_button)
    assert (panel.rules.table.rowCount, panel.charts.chart_button.visible) == (0, False)


def test_a_cohort_runs_in_the_background_resumes_and_supplies_its_thresholds(tmp_path, models):
    cohort = write_planted_cohort(tmp_path / "-cases", lambda t2w, dwi, adc: adc, 4)
    case_directory = (cohort / "case-003").rename(tmp_path / "open")
    for image in cohort.glob("*/dwi.nii.gz"):  # Two inputs keep the rule count small.
        image.unlink()
    (cohort / "case-000/lesion.nii.gz").unlink()
    combiner, output_directory = open_panel(), tmp_path / "out"
    panel = open_explorer()
    section = panel.cohort
    section.setup_section.collapsed = False
    for button, directory in ((section.cases_button, cohort), (section.output_button, output_directory)):
        host.expect_dialog("getExistingDirectory", directory)
        host.click_button(button)

    def get_cache_times():
        return {path: path.stat().st_mtime_ns for path in output_directory.glob("cache/[!.]*.safetensors")}

    host.select_item(section.ranking.metric_box, "PI-CAI AP")
    host.click_button(section.discover_button)
    host.wait_until(lambda: get_cache_times() and section.excluded_table.rowCount, timeout=600)
    assert get_table_rows(section.excluded_table)[0][0] == "case-000"
    assert section.status_label.text.startswith("Step 1 of 4")
    host.click_button(section.cancel_button)
    assert "resume" in section.status_label.text
    assert not (output_directory / "report.json").exists()
    cache_times = get_cache_times()

    host.click_button(section.discover_button)
    host.close_scene()
    wait_until_explorer_idle(panel)
    report = load_evaluation_report(output_directory)
    assert cache_times.items() <= get_cache_times().items()
    assert (report.metric, panel.rules.ranking.metric_box.currentText) == ("ap", "PI-CAI AP")
    assert "Cases scored: 2 of 3." in panel.summary.summary_label.text
    ((name, reason),) = get_table_rows(section.excluded_table)
    assert (name, "lesion mask" in reason) == ("case-000", True)
    host.expect_dialog("openUrl")
    host.click_button(section.report_button)

    # The open case has a third image, with which every label would denote another rule.
    slicer.util.selectModule("CombinerSeg")
    select_tiny_models(combiner.logic)
    add_case(combiner, case_directory)
    run_inference(combiner)
    slicer.util.selectModule("RuleExplorer")
    host.select_item(panel.summary.source_box, 0)
    wait_until_explorer_idle(panel)
    assert panel.summary.settings_label.text == "On this case, each rule uses its threshold from the cohort."
    cohort_rules = {score.rule for score in (*report.rules, report.pirads.score)}
    assert cohort_rules <= {row.score.rule for row in panel.rules.rows}
    score = next(score for score in report.rules if score.rule.threshold != models.lesions.card.threshold)
    click_rule(panel, score.label)
    assert combiner.logic.results.rule_result.rule == score.rule
    assert combiner.rule.threshold_slider.value == score.rule.threshold
    assert int(get_rule_cells(panel, score.label)["Lesions"]) == combiner.lesions.table.rowCount

    host.expect_dialog("getExistingDirectory", cohort / "results")
    host.click_button(section.output_button)
    host.click_button(section.evaluate_button)
    wait_until_explorer_idle(panel)
    error = panel.logic.cohort.task.status.error
    assert (error.option, section.status_label.text) == ("output_directory", str(error))


def test_the_panel_opens_before_anything_is_installed_and_never_imports_torch(results_directory):
    script = f"""
import sys
sys.path[:0] = [{str(MODULE_DIRECTORY.parent / "Testing")!r}]
import host
host.start_application()
host.load_module({str(combinerseg_panel.MODULE_DIRECTORY)!r}, "CombinerSeg")
panel = host.load_module({str(MODULE_DIRECTORY)!r}, "RuleExplorer")[1].panel
assert not {{"matplotlib", "pydantic", "jinja2", "filelock", "nibabel"}} & sys.modules.keys()
host.expect_dialog("getExistingDirectory", {str(results_directory)!r})
host.click_button(panel.cohort.open_button)
assert panel.charts.chart and panel.importance.table.rowCount
panel.cohort.setup_section.collapsed = False
panel.cohort.cases_edit.text = panel.cohort.output_edit.text = {str(results_directory)!r}
host.click_button(panel.cohort.discover_button)
host.wait_until(lambda: panel.logic.is_idle, 600)
assert panel.logic.cohort.task.status.is_error
assert not {{"torch", "numba"}} & sys.modules.keys()
host.reset_application()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
