"""The Run section, and the panel's entry points for starting background work."""

from collections.abc import Callable
from functools import partial

import qt

from CombinerSegLib import dependencies
from CombinerSegLib.background_task import BackgroundTask
from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from hypercombiner.worker.handlers import compute_feature_map


def start_task(task: BackgroundTask, action: Callable[[], object]) -> None:
    """Offer to install missing packages, and then call `action`. An InputError becomes the task's status."""
    with task.capture_errors():
        if dependencies.ensure_installed():
            action()


def set_option_and_rerun(logic: CombinerSegLogic, key: str, value: str | bool | None) -> None:
    """Set an option, and run the case again if it has been run."""
    was_run = logic.results.summary or logic.worker.is_loading
    logic.set_option(key, value)
    if was_run:
        start_task(logic.inference_task, logic.run)


class RunSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic = logic
        self.widget, form = ui.create_section("Run")
        start_run = partial(start_task, logic.inference_task, logic.run)
        self.run_button = ui.create_button("Run", start_run, "Segment the gland and detect lesions.")
        self.cancel_button = ui.create_button("Cancel", logic.cancel)
        self.progress_bar, self.status_label = qt.QProgressBar(), ui.create_label()
        self.model_edit = qt.QLineEdit()
        self.model_edit.readOnly, self.model_edit.placeholderText = True, "Bundled models"
        self.browse_button = ui.create_button("Browse…", self._browse_model, "Use your own trained model.")
        self.bundled_button = ui.create_button("Use bundled", lambda: logic.set_option("model", None))
        self.smooth_box = ui.create_check_box(
            "Smooth lesions along image edges (CRF)",
            lambda checked: set_option_and_rerun(logic, "smooth", checked or None),
            "Applies a conditional random field. The sliders respond more slowly.",
        )
        ui.add_rows(form, ui.create_row(self.run_button, self.cancel_button), self.progress_bar)
        model_row = ui.create_row(self.model_edit, self.browse_button, self.bundled_button)
        ui.add_rows(form, self.status_label, ("Model:", model_row), self.smooth_box)

    def refresh_widgets(self) -> None:
        status, state, worker = self.logic.status, self.logic.state, self.logic.worker
        self.run_button.enabled = bool(state.inputs) and not worker.is_loading
        self.cancel_button.enabled = worker.is_loading or bool(worker.get_pending(compute_feature_map))
        self.progress_bar.visible = worker.is_loading
        self.progress_bar.value = round(100 * (status.progress or 0))
        ui.show_status(self.status_label, status)
        self.model_edit.text, self.bundled_button.enabled = state["model"] or "", bool(state["model"])
        ui.set_property(self.smooth_box, "checked", bool(state["smooth"]))

    def _browse_model(self) -> None:
        if directory := qt.QFileDialog.getExistingDirectory(self.widget, "Select a model directory"):
            self.logic.set_option("model", directory)
