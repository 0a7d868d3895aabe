"""Scene closure, worker crashes and full disks during each kind of background work."""

import sys
import tempfile

import numpy as np
import psutil
import pytest
import slicer

import host
from CombinerSegLib.scene.inputs import load_demo
from host.dicom import load_study
from hypercombiner.data.modalities import DCE
from hypercombiner.errors import FileAccessError
from hypercombiner.worker import handlers
from hypercombiner.worker.client import WorkerCrashedError
from support.cli import read_report
from support.combinerseg_panel import (
    add_volume,
    drag_slider,
    find_interpreter,
    get_result_nodes,
    get_segment_positions,
    open_demo,
    open_panel,
    run_inference,
    wait_until_idle,
)
from support.rule_explorer_panel import open_explorer, wait_until_explorer_idle, write_planted_case
from support.simulated_dce import simulate_concentration, simulate_signal, write_dce_series
from support.tiny_models import TINY_RADIOMICS


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    return write_planted_case(tmp_path_factory.mktemp("planted")).parent


@pytest.fixture
def panel():
    wait_until_idle(panel := open_demo())
    return panel


@pytest.fixture
def dce_panel(tmp_path):
    """Return a panel whose T2W input belongs to a study with DCE."""
    times = np.arange(0, 140, 7.0)
    signal = simulate_signal(simulate_concentration(times, 0.3, 0.4))
    write_dce_series(tmp_path, np.multiply.outer(signal, np.ones((3, 4, 4))), times)
    panel, (node, *_) = open_panel(), load_study(tmp_path)
    wait_until_idle(panel)
    host.select_item(panel.inputs.selectors["t2w"], node)
    panel.inputs.dce_group.collapsed = False
    return panel


def assert_process_ends(process, action):
    """Assert that `action` ends the launcher and its interpreter, and removes their directory."""
    interpreter = find_interpreter(process)
    action()
    host.wait_until(lambda: not interpreter.is_running() or interpreter.status() == psutil.STATUS_ZOMBIE)
    assert (process.is_alive, process.directory.exists()) == (False, False)


def assert_scene_closes(panel, process):
    assert_process_ends(process, host.close_scene)
    wait_until_idle(panel)
    assert (get_result_nodes(), panel.run.status_label.text, panel.run.progress_bar.visible) == (
        [],
        "",
        False,
    )


def assert_error_shown(label, task, error_type):
    assert isinstance(task.status.error, error_type)
    assert label.text.startswith(str(task.status.error))


def set_cohort_directories(section, cohort_directory, output_directory):
    section.setup_section.collapsed = False
    section.cases_edit.text, section.output_edit.text = str(cohort_directory), str(output_directory)


def limit_file_size(process, size):
    process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))


@pytest.mark.parametrize("register", [False, True])
def test_closing_the_scene_stops_a_run(panel, register):
    host.click_button(panel.alignment.register_button if register else panel.run.run_button)
    host.wait_until(lambda: panel.run.progress_bar.value > 0)
    assert_scene_closes(panel, panel.logic.worker.process)
    assert not panel.run.run_button.enabled


def test_closing_the_scene_drops_pending_rule_score_and_feature_requests(panel):
    panel.logic.set_option("radiomics", TINY_RADIOMICS)
    run_inference(panel)
    worker = panel.logic.worker
    host.click_button(panel.significance.add_button)
    panel.logic.state.get_node("points").AddControlPoint(1, 2, 3)
    panel.logic.update_now()
    host.click_button(panel.radiomics.show_button)
    panel.rule.threshold_slider.value = 0.3
    assert all(
        map(worker.get_pending, [handlers.score_points, handlers.compute_feature_map, handlers.apply_rule])
    )
    assert_scene_closes(panel, worker.process)


def test_a_crash_is_reported_and_the_next_run_succeeds(panel):
    run_inference(panel)
    voxel_count = len(get_segment_positions(panel.logic.results.lesions.node))
    find_interpreter(panel.logic.worker.process).kill()
    drag_slider(panel, panel.rule.threshold_slider, 0.9)
    assert_error_shown(panel.run.status_label, panel.logic.inference_task, WorkerCrashedError)
    assert panel.lesions.stale_label.text == "These results were not computed with the current rule."
    run_inference(panel)
    assert panel.lesions.stale_label.text == ""
    assert 0 < len(get_segment_positions(panel.logic.results.lesions.node)) < voxel_count


def test_an_export_reports_failures_and_survives_closing_the_scene_and_slicer(panel, tmp_path):
    run_inference(panel)
    section, task, lesion_count = panel.lesions, panel.logic.export_task, panel.lesions.table.rowCount
    host.save_scene(scene_path := tmp_path / "scene.mrb")
    (parent := tmp_path / "results é").mkdir()

    host.expect_dialog("getExistingDirectory", parent)
    host.click_button(section.export_button)
    find_interpreter(task.worker.process).kill()
    wait_until_idle(panel)
    assert_error_shown(section.export_label, task, WorkerCrashedError)
    assert section.export_button.enabled
    assert not any(parent.iterdir())

    panel.logic.export(scene_path)
    wait_until_idle(panel)
    assert_error_shown(section.export_label, task, FileAccessError)

    host.expect_dialog("getExistingDirectory", parent)
    host.expect_dialog("openUrl", True)
    host.click_button(section.export_button)
    host.close_scene()
    wait_until_idle(panel)
    host.open_scene(scene_path)
    wait_until_idle(panel)
    assert section.export_label.text == ""
    panel.logic.export(parent)
    host.reset_application()
    assert [len(read_report(directory)["lesions"]) for directory in parent.iterdir()] == [lesion_count] * 2


@pytest.mark.parametrize("interruption", ["close", "cancel", "replace T2W"])
def test_interrupted_dce_maps_are_not_added_to_the_scene(dce_panel, interruption, phantom):
    logic, button = dce_panel.logic, dce_panel.inputs.dce_button
    host.click_button(button)
    actions = {
        "close": host.close_scene,
        "cancel": lambda: host.click_button(button),
        "replace T2W": lambda: logic.set_inputs({"t2w": add_volume("other", phantom.case.images["t2w"])}),
    }
    assert_process_ends(logic.dce_task.worker.process, actions[interruption])
    wait_until_idle(dce_panel)
    assert not slicer.util.getNodes("Ktrans*")
    assert button.text == "Compute DCE maps"


def test_dce_maps_can_be_computed_after_a_crash(dce_panel):
    host.click_button(dce_panel.inputs.dce_button)
    find_interpreter(dce_panel.logic.dce_task.worker.process).kill()
    wait_until_idle(dce_panel)
    assert_error_shown(dce_panel.inputs.dce_label, dce_panel.logic.dce_task, WorkerCrashedError)
    host.click_button(dce_panel.inputs.dce_button)
    wait_until_idle(dce_panel)
    assert set(DCE) <= dce_panel.logic.state.inputs.keys()


@pytest.mark.skipif(sys.platform != "linux", reason="simulates a full disk with Linux's file size limit")
def test_a_full_temporary_directory_is_reported_and_the_next_run_succeeds(panel, tmp_path, monkeypatch):
    def assert_disk_full():
        assert_error_shown(panel.run.status_label, panel.logic.inference_task, FileAccessError)
        assert panel.logic.status.error.sources == (str(tmp_path),)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    try:
        limit_file_size(psutil.Process(), 200_000)
        host.click_button(panel.run.run_button)
    finally:
        limit_file_size(psutil.Process(), psutil.RLIM_INFINITY)
    assert_disk_full()
    assert panel.logic.worker.process is None
    assert not any(tmp_path.glob(".hypercombiner-*"))

    host.click_button(panel.run.run_button)  # Now the case can be written, but not the maps.
    process = panel.logic.worker.process
    limit_file_size(find_interpreter(process), 200_000)
    wait_until_idle(panel)
    assert_disk_full()
    assert get_result_nodes() == []

    limit_file_size(find_interpreter(process), psutil.RLIM_INFINITY)
    run_inference(panel)
    assert panel.logic.worker.process is process
    assert panel.lesions.table.rowCount


def test_every_task_reports_an_unusable_temporary_directory(
    dce_panel, cohort_directory, tmp_path, monkeypatch
):
    section = open_explorer().cohort
    set_cohort_directories(section, cohort_directory, tmp_path)
    (file := tmp_path / "a file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(file))
    host.click_button(section.discover_button)
    slicer.util.selectModule("CombinerSeg")
    host.click_button(dce_panel.inputs.dce_button)
    assert_error_shown(dce_panel.inputs.dce_label, dce_panel.logic.dce_task, FileAccessError)
    messages = [section.message_label.text, dce_panel.inputs.dce_label.text]
    dce_panel.logic.set_inputs(load_demo())
    host.click_button(dce_panel.run.run_button)
    assert all(text.startswith(f"{file}: ") for text in (*messages, dce_panel.run.status_label.text))


def test_rule_explorer_survives_a_closed_scene_and_a_crashed_cohort_run(panel, cohort_directory, tmp_path):
    run_inference(panel)
    explorer = host.load_module(host.calls.ROOT / "RuleExplorer", "RuleExplorer")[1].panel
    assert explorer.logic.scheduler.task.worker.is_loading
    assert_scene_closes(panel, explorer.logic.scheduler.task.worker.process)

    section = explorer.cohort
    set_cohort_directories(section, cohort_directory, tmp_path)
    host.click_button(section.evaluate_button)
    find_interpreter(explorer.logic.cohort.task.worker.process).kill()
    wait_until_explorer_idle(explorer)
    assert_error_shown(section.status_label, explorer.logic.cohort.task, WorkerCrashedError)
    assert "resume" in section.status_label.text
    assert section.evaluate_button.enabled
