"""CombinerSegLogic as a script uses it, without a panel."""

import json
import re
import textwrap

import numpy as np
import pytest
import slicer

import host
from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.scene.inputs import load_demo
from CombinerSegLib.scene.state import ReadOnlySceneError
from hypercombiner.errors import FileAccessError, InputError, InvalidValueError, MissingInputError
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.images import read_image
from hypercombiner.rules import DecisionTable, ZonalRule
from support.combinerseg_panel import (
    MODULE_DIRECTORY,
    add_volume,
    get_result_nodes,
    get_segment_positions,
    open_panel,
    paint_segment,
    select_tiny_models,
)
from support.errors import expect_error
from support.tiny_models import TINY_MODELS, TINY_SIGNIFICANCE

MANUAL = (MODULE_DIRECTORY.parent / "docs/slicer.md").read_text(encoding="utf-8")
(MANUAL_SCRIPT,) = re.findall(r"```python\n(.*?)```", MANUAL, re.S)


@pytest.fixture
def logic():
    logic = CombinerSegLogic()
    select_tiny_models(logic)
    logic.set_inputs(load_demo())
    yield logic
    if not hasattr(slicer.modules, "combinerseg"):  # Otherwise the panel closes it.
        logic.close()


def test_the_manual_script_runs_without_a_main_window_or_widgets(phantom_files, tmp_path):
    setup = f"""
        import os, sys, slicer, CombinerSeg
        os.chdir({str(tmp_path)!r})
        for name in ("t2w", "dwi", "adc"):
            path = os.path.join({str(phantom_files)!r}, name + ".nii.gz")
            slicer.modules.volumes.logic().AddArchetypeVolume(path, name, 0)
        CombinerSeg.CombinerSegLogic().set_option("model", {str(TINY_MODELS)!r})
        CombinerSeg.CombinerSegLogic().set_option("significance", {str(TINY_SIGNIFICANCE)!r})
    """
    checks = "assert not {'torch', 'CombinerSegLib.panel'} & sys.modules.keys()\nsys.exit(0)\n"
    (script := tmp_path / "script.py").write_text(textwrap.dedent(setup) + MANUAL_SCRIPT + checks)
    process = host.run_script(script, [], module_paths=[MODULE_DIRECTORY], pip_copy=False)
    assert process.returncode == 0, process.stderr
    (directory,) = (tmp_path / "results").iterdir()
    lesions = json.loads((directory / "report.json").read_text())["lesions"]
    assert len(lesions) == 2
    assert process.stdout.splitlines() == [
        f"{lesion['side']} {lesion['zone']} {lesion['volume_ml']:.2f} mL" for lesion in lesions
    ]


def test_the_result_follows_the_rule_and_includes_manual_edits(logic, tmp_path):
    logic.run()
    default = logic.wait_for_result()
    assert (default.rule.name, len(default.lesions)) == ("pirads", 2)
    assert all(lesion.significance is not None for lesion in default.lesions)
    assert len(get_segment_positions(logic.results.lesions.node)) == np.count_nonzero(default.labels)

    logic.set_rule(None, threshold=0.95)
    assert 0 < np.count_nonzero(logic.wait_for_result().labels) < np.count_nonzero(default.labels)

    paint_segment(logic.results.lesions.node, (-15, 12, -9))
    edited = logic.wait_for_result()
    assert (edited.edited, len(edited.lesions)) == (True, 3)
    directory = logic.export(tmp_path)
    logic.wait_for_export()
    assert read_image(directory / "lesions.nii.gz").array.max() == 3


def test_signals_report_progress_and_completion(logic):
    events, fractions = [], []
    for name in ("case_encoded", "overlay_changed", "updated", "scene_released", "scene_loaded"):
        getattr(logic, name).connect(lambda name=name: events.append(name))
    logic.changed.connect(lambda: fractions.append(logic.status.progress))
    logic.run()
    logic.wait_until_idle()
    progress = [fraction for fraction in fractions if fraction is not None]
    assert progress == sorted(progress)
    assert progress[0] == 0 < progress[-1]
    assert "overlay_changed" in events[events.index("case_encoded") :]
    assert events[-1] == "updated"
    events.clear()
    host.close_scene()
    assert (events[0], events[-1], logic.results.summary) == ("scene_released", "scene_loaded", None)


def test_the_panel_shares_the_instance_and_keeps_its_inputs(logic, phantom):
    inputs = logic.state.inputs
    logic.run()
    result = logic.wait_for_result()
    panel = open_panel()
    assert CombinerSegLogic() is panel.logic is slicer.util.getModuleLogic("CombinerSeg") is logic
    assert logic.wait_for_result() is result
    assert panel.lesions.table.rowCount == 2
    add_volume("pet", phantom.pet)
    logic.set_inputs(inputs)
    assert logic.wait_for_result() is result


def test_without_a_panel_loaded_volumes_do_not_replace_the_inputs(logic, load_series):
    inputs = logic.state.inputs
    load_series("t2w")
    logic.wait_until_idle()
    assert logic.state.inputs == inputs


def test_a_changed_input_removes_the_result(logic):
    logic.run()
    logic.wait_for_result()
    slicer.util.arrayFromVolume(adc := logic.state.get_node("adc"))[10, 30, 30] += 1
    slicer.util.arrayFromVolumeModified(adc)
    with expect_error(MissingInputError, name="result"):
        logic.wait_for_result()
    assert get_result_nodes() == []


def test_options_form_the_inference_config(logic):
    logic.set_option("register", "affine")
    logic.set_option("smooth", True)
    expected = InferenceConfig(TINY_MODELS, register="affine", significance=TINY_SIGNIFICANCE, smooth=True)
    assert logic.inference_config == expected


def test_invalid_arguments_raise_and_change_nothing(logic):
    inputs, rule = logic.state.inputs, logic.rule
    with expect_error(InvalidValueError, name="nodes"):
        logic.set_inputs({"T2": inputs["t2w"]})
    with expect_error(InvalidValueError, name="key"):
        logic.set_option("survey", None)
    with expect_error(InvalidValueError, name="register"):
        logic.set_option("register", "elastic")
    with expect_error(InvalidValueError, name="name"):
        logic.set_clinical_value("weight", 80)
    with expect_error(InvalidValueError, name="psa"):
        logic.set_clinical_value("psa", -1)
    with expect_error(InvalidValueError, name="threshold"):
        logic.set_rule("majority", threshold=1.5)
    with pytest.raises(InputError):
        logic.set_rule("majorty")
    with expect_error(MissingInputError, name="pet"):
        logic.set_rule(ZonalRule.for_both_zones(DecisionTable(("pet",), (0, 1))))
    with expect_error(MissingInputError, name="radiomics"):
        logic.request_feature_map("adc_original_firstorder_Mean")
    with expect_error(MissingInputError, name="result"):
        logic.export("unused")
    assert (logic.state.inputs, logic.rule, logic.state["values"]) == (inputs, rule, None)


def test_background_failures_and_timeouts_are_raised_by_the_wait_methods(logic, tmp_path):
    logic.set_option("model", tmp_path / "absent")
    logic.run()
    with pytest.raises(TimeoutError):
        logic.wait_for_result(timeout_s=0)
    with expect_error(InputError, sources=(str(tmp_path / "absent"),)):
        logic.wait_for_result()

    select_tiny_models(logic)
    logic.run()
    logic.wait_for_result()
    (file := tmp_path / "file").touch()
    logic.export(file)
    with pytest.raises(InputError):
        logic.export(tmp_path)
    with pytest.raises(FileAccessError):
        logic.wait_for_export()
    assert list(tmp_path.iterdir()) == [file]


def test_a_script_cannot_modify_a_newer_scene(logic, tmp_path):
    logic.state.get_parameter_node().SetParameter("format_version", "2")
    host.save_scene(tmp_path / "scene.mrb")
    host.open_scene(tmp_path / "scene.mrb")
    for action in (logic.run, lambda: logic.set_inputs({}), lambda: logic.set_rule("majority")):
        with pytest.raises(ReadOnlySceneError):
            action()
    assert (len(logic.state.inputs), logic.state["rule"]) == (3, None)
