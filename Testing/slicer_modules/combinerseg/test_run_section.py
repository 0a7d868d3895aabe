"""Running and cancelling, other models, resource use during drags, and the self-test."""

import gc
import shutil

import numpy as np
import psutil
import pytest
import slicer
import torch

import host
from CombinerSegLib.panel.widgets import OPTION_CONTROLS
from hypercombiner.data.phantom import make_phantom
from hypercombiner.data.volume import Volume
from hypercombiner.models.network_models import save_model
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.unet import UNetConfig
from hypercombiner.quantitative.pet import SUV_CURVE_NOTE
from support.combinerseg_panel import (
    MODULE_DIRECTORY,
    add_volume,
    find_interpreter,
    get_background,
    get_result_nodes,
    get_table_rows,
    open_demo,
    run_demo,
    run_inference,
    wait_until_idle,
)
from support.tiny_models import TINY_MODELS

SELF_TEST_SCRIPT = """
import sys
import slicer
import CombinerSeg

assert "hypercombiner.worker" not in sys.modules
slicer.util.selectModule("CombinerSeg")
CombinerSeg.CombinerSegTest().runTest()
assert "torch" not in sys.modules
print("passed")
sys.exit(0)
"""


def test_a_run_shows_progress_and_can_be_cancelled(models):
    panel = open_demo()
    host.click_button(panel.run.run_button)
    assert not panel.run.run_button.enabled
    host.wait_until(lambda: panel.run.progress_bar.value > 0)
    child = panel.logic.worker.process.child
    host.click_button(panel.run.cancel_button)
    wait_until_idle(panel)
    assert (panel.run.status_label.text, get_result_nodes()) == ("Cancelled.", [])
    assert child.poll() is not None
    run_inference(panel)
    assert panel.lesions.table.rowCount == 2
    card = models.lesions.card
    assert f"{card.name}: {card.limits} Licence: {card.licence}." in panel.limits.label.text


def test_an_image_of_another_sequence_type_needs_confirmation():
    panel = open_demo()
    box, dwi = panel.inputs.sequence_box, panel.logic.state.get_node("dwi")
    assert not box.visible
    adc = add_volume("other", make_phantom(1).case.images["adc"])
    wait_until_idle(panel)
    host.select_item(panel.inputs.selectors["dwi"], adc)
    host.click_button(panel.run.run_button)
    wait_until_idle(panel)
    assert panel.logic.status.error.option == "trust_kinds"
    assert panel.run.status_label.text.endswith(f'See Inputs > "{box.text}".')
    host.click_button(box)
    run_inference(panel)
    assert any(note.startswith("DWI") for note in panel.logic.results.reported_result.provenance.notes)
    host.select_item(panel.inputs.selectors["dwi"], dwi)
    assert (box.checked, box.visible) == (False, False)


def test_errors_name_controls_that_exist():
    wait_until_idle(panel := open_demo())
    assert OPTION_CONTROLS["pet_registered"].endswith(f'"{panel.inputs.registered_box.text}"')
    assert OPTION_CONTROLS["register"] == panel.alignment.widget.text  # The button's text varies.
    titles = {section.widget.text for section in panel.sections} | {"Cohort"}  # That one is in RuleExplorer.
    assert {control.partition(" > ")[0] for control in OPTION_CONTROLS.values()} <= titles


def test_with_full_conditioning_drags_do_not_block_and_the_last_rule_is_applied(models, tmp_path):
    torch.manual_seed(0)
    config = CombinerConfig(conditioning="full", unet=UNetConfig((8, 8), (8, 8, 8)))
    card = models.lesions.card.model_copy(update={"network": config, "name": "Untrained", "threshold": 0.02})
    save_model(card, Combiner(config), tmp_path / "lesions.safetensors")
    shutil.copy(TINY_MODELS / "anatomy.safetensors", tmp_path)
    panel = open_demo()
    results = panel.logic.results
    host.expect_dialog("getExistingDirectory", str(tmp_path))
    host.click_button(panel.run.browse_button)
    run_inference(panel)
    assert "Untrained" in panel.limits.label.text
    assert panel.rule.threshold_slider.value == 0.02

    applied_rules, weights = set(), np.linspace(0.01, 1, 100)
    host.drag_slider(
        panel.rule.alpha.sliders["adc"], weights, lambda: applied_rules.add(results.rule_result.rule)
    )
    wait_until_idle(panel)
    assert len(applied_rules) < len(weights) / 2
    assert results.rule_result.rule.peripheral.alpha == (0, 0, 1)

    host.click_button(panel.run.bundled_button)
    wait_until_idle(panel)
    assert get_result_nodes() == []


def test_a_thousand_slider_steps_leak_neither_nodes_nor_memory():
    panel = run_demo()
    worker, rng = panel.logic.worker, np.random.default_rng(0)

    def drag_and_measure(step_count):
        """Return the node count, and the resident memory in MB of this process and of the worker."""
        for _ in range(step_count // 100):
            slider = panel.rule.alpha.sliders[rng.choice(["t2w", "dwi", "adc"])]
            host.drag_slider(
                slider, rng.permutation(100) / 100, lambda: host.wait_until(lambda: not worker.is_busy)
            )
            wait_until_idle(panel)
        gc.collect()
        processes = psutil.Process(), find_interpreter(worker.process)
        return np.array(
            [slicer.mrmlScene.GetNumberOfNodes(), *(item.memory_info().rss / 1e6 for item in processes)]
        )

    baseline = drag_and_measure(200)
    added_nodes, parent_growth_mb, child_growth_mb = drag_and_measure(1000) - baseline
    assert added_nodes == 0
    assert parent_growth_mb < 25  # Leaking one mask per step would add 200 MB.
    assert child_growth_mb < 25


def test_pet_is_used_by_the_rule_and_must_be_in_suv(phantom):
    panel = run_demo()
    host.select_item(panel.inputs.selectors["pet"], pet := add_volume("uptake", phantom.pet))
    run_inference(panel)
    assert panel.logic.results.rule_result.rule.name == "pirads+pet"
    assert SUV_CURVE_NOTE in panel.lesions.notes_label.text
    assert all(float(row[-2]) > 0.5 for row in get_table_rows(panel.lesions.table))
    assert "CombinerSegPET" in slicer.app.layoutManager().sliceViewNames()
    assert get_background("PET") is pet

    activity = Volume(phantom.pet.array * 4000, phantom.pet.grid)
    host.select_item(panel.inputs.selectors["pet"], add_volume("activity", activity))
    host.click_button(panel.run.run_button)
    wait_until_idle(panel)
    assert "SUV" in panel.run.status_label.text
    assert "'activity'" in panel.run.status_label.text
    assert not panel.lesions.export_button.enabled


@pytest.mark.bundled_weights
def test_the_self_test_passes_in_a_plain_clone_without_importing_torch(tmp_path):
    (script := tmp_path / "script.py").write_text(SELF_TEST_SCRIPT)
    process = host.run_script(script, [], module_paths=[MODULE_DIRECTORY], main_window=True, pip_copy=False)
    assert (process.returncode, process.stdout.split()[-1]) == (0, "passed"), process.stderr
