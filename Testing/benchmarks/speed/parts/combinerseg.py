"""The CombinerSeg panel in the test host, from a click or drag to the updated scene. Nothing is rendered."""

import numpy as np
import slicer
from PySide6 import QtCore

import host
from benchmarks.speed.context import make_row
from benchmarks.speed.measure import MemoryMonitor, Timing, read_clock, time_function
from benchmarks.speed.table import PANEL
from host.dicom import load_study
from support.combinerseg_panel import add_volume, export_result, open_panel, run_inference, wait_until_idle

MOVE_COUNT = 40


def open_case(context, name):
    panel = open_panel(bundled_weights=True)
    if name.startswith("study"):
        load_study(context.get_input(name))
    else:
        for modality, image in context.load_case(name).images.items():
            add_volume(modality, image)
    wait_until_idle(panel)
    return panel


def measure_latencies(panel, slider, values):
    """Return, for each move, the seconds until the segmentation and the overlays have been updated."""
    node, loop, updates, latencies = panel.logic.results.lesions.node, QtCore.QEventLoop(), [], []

    def on_updated(*_):
        updates.append(True)
        loop.quit()

    def generate_moves():
        for value in values:
            updates.clear()
            start = read_clock()
            yield value
            if not updates:
                loop.exec()
            latencies.append(read_clock() - start)

    tag = node.AddObserver(slicer.vtkSegmentation.SourceRepresentationModified, on_updated)
    host.drag_slider(slider, generate_moves())
    node.RemoveObserver(tag)
    wait_until_idle(panel)
    return latencies


def time_sliders(panel):
    """Drag the threshold, a mixture weight and the stacking bias."""
    rule, sweep = panel.rule, np.random.default_rng(0).permutation(MOVE_COUNT) / MOVE_COUNT
    with MemoryMonitor() as memory:
        latencies = measure_latencies(panel, rule.threshold_slider, 0.1 + 0.8 * sweep)
        rule.threshold_slider.value = 0.5
        wait_until_idle(panel)
        latencies += measure_latencies(panel, rule.alpha.sliders["t2w"], sweep)
        latencies += measure_latencies(panel, rule.beta.sliders["bias"], -2 - 20 * sweep)
    return Timing(latencies[0], float(np.percentile(latencies[1:], 95)), memory.peak)


def time_case(context, name):
    panel = open_case(context, name)

    def add_radiomics():
        host.select_item(panel.radiomics.model_box, "Bundled: t2w")
        wait_until_idle(panel)
        assert panel.logic.results.summary.provenance.radiomics

    timing = time_function(lambda: run_inference(panel))
    yield make_row("Segment", PANEL, name, timing, {"TAPS": context.time_taps(exclude_imports=True)})
    timing = time_function(lambda: export_result(panel, context.make_output_directory()))
    yield make_row("Write maps and reports", PANEL, name, timing)
    yield make_row("Move a slider (95th percentile)", PANEL, name, time_sliders(panel))
    yield make_row("Radiomics prediction", PANEL, name, time_function(add_radiomics, once=True))


def generate_rows(context):
    for name in ("study", "study-1024", "gland-150ml"):
        try:
            yield from time_case(context, name)
        finally:
            host.reset_application()
