"""The self-test that runs inside 3D Slicer. It drives the panel on the phantom."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import slicer

from CombinerSegLib.panel.panel import Panel
from CombinerSegLib.scene.volumes import read_segments
from hypercombiner.data.phantom import make_phantom
from hypercombiner.data.volume import Array


def run_self_test(panel: Panel, report_progress: Callable[[str], None]) -> None:
    logic, results, truth = panel.logic, panel.logic.results, make_phantom().lesions

    def finish_step(step: str) -> None:
        logic.wait_for_result()
        report_progress(f"{step}: done")

    def read_mask(node: object) -> Array:
        return read_segments(node, truth.grid).array > 0

    slicer.mrmlScene.Clear(0)
    panel.inputs.demo_button.click()
    panel.run.run_button.click()
    finish_step("Run")
    predicted = read_mask(results.lesions.node)
    assert (predicted & truth.array).sum() > truth.array.sum() / 2, "The lesions are missed or misplaced."

    default_threshold = logic.rule.threshold
    panel.rule.threshold_slider.value = (default_threshold + 1) / 2
    finish_step("Change the threshold")
    assert read_mask(results.lesions.node).sum() < predicted.sum(), "The mask did not follow the threshold."

    edited_node = results.lesions.node
    assert edited_node
    edited_node.GetSegmentation().AddEmptySegment("", "Manual segment")
    edited = read_mask(edited_node)
    panel.rule.threshold_slider.value = default_threshold
    finish_step("Edit")
    assert np.array_equal(read_mask(edited_node), edited), "An edited segmentation was overwritten."

    with tempfile.TemporaryDirectory() as directory:
        output_directory = logic.export(directory)
        logic.wait_for_export()
        assert (output_directory / "report.html").exists(), "The export wrote no report."
        path = str(Path(directory, "scene.mrb"))
        assert slicer.mrmlScene.WriteToMRB(path)
        slicer.mrmlScene.Clear(0)
        assert slicer.mrmlScene.ReadFromMRB(path, True)
    finish_step("Export, save and reopen")
    assert np.array_equal(read_mask(results.lesions.node), predicted), "The rule's lesions were not restored."
    assert np.array_equal(read_mask(results.edited.node), edited), "The edited lesions were not restored."
