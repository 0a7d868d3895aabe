"""The Clinical significance section: the classifier, and the score at any point."""

import qt
import slicer

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.run import set_option_and_rerun, start_task
from CombinerSegLib.scene import views
from CombinerSegLib.scene.lesion_table import format_score
from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.scores import POINTS, get_defined_points, start_point_placement
from hypercombiner.significance import BUNDLED_CLASSIFIERS, DEFAULT_CLASSIFIER
from hypercombiner.significance.scores import Score, get_significance_explanation

MODEL_FILE_FILTER = "Classifiers (*.safetensors)"
POINT_EVENTS = (
    slicer.vtkMRMLMarkupsNode.PointModifiedEvent,
    slicer.vtkMRMLMarkupsNode.PointPositionDefinedEvent,
    slicer.vtkMRMLMarkupsNode.PointRemovedEvent,
    slicer.vtkMRMLTransformableNode.TransformModifiedEvent,
)


class SignificanceSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic = logic
        self._models: list[str] = []
        self._scores: tuple[Score, ...] = ()
        self._observer = NodeObserver(POINT_EVENTS, logic.request_update)
        logic.scene_released.connect(self._observer.observe_nodes)
        self.widget, form = ui.create_section("Clinical significance")
        self.model_box = ui.create_combo_box(lambda index: self._set_model(self._models[index]))
        self.model_box.toolTip = "This classifier also scores the lesions."
        self.browse_button = ui.create_button("Browse…", self._browse_model, "Use your own classifier.")
        self.add_button = ui.create_button("Score a point", self._add_point, "Then click in a slice view.")
        self.clear_button = ui.create_button("Remove points", lambda: logic.state.remove_node(POINTS))
        self.table = ui.create_table(lambda row: views.jump_to_position(self._scores[row].point), height=100)
        ui.add_rows(form, ui.create_row(self.add_button, self.clear_button), self.table)
        model_row = ui.create_row(self.model_box, self.browse_button)
        self.explanation_label = ui.create_label()
        ui.add_rows(form, self.explanation_label, ("Classifier:", model_row))

    def refresh_widgets(self) -> None:
        state, result = self.logic.state, self.logic.results.reported_result
        model = state["significance"] or DEFAULT_CLASSIFIER
        self._models = list(dict.fromkeys([*BUNDLED_CLASSIFIERS, model]))
        ui.set_combo_box_items(self.model_box, self._models, self._models.index(model))
        explanation = get_significance_explanation(result.provenance.models) if result else ""
        ui.set_label_text(self.explanation_label, explanation)
        self._observer.observe_nodes(state.get_node(POINTS))
        self._scores, names = result.points if result else (), [name for name, _ in get_defined_points(state)]
        self.add_button.enabled, self.clear_button.enabled = result is not None, bool(names)
        self.table.visible = bool(self._scores)
        pairs = zip(names, self._scores, strict=False)
        rows = [[name, format_score(score.value), score.note or ""] for name, score in pairs]
        ui.fill_table(self.table, ["Point", "Significance", "Warnings"], rows)

    def _add_point(self) -> None:
        start_task(self.logic.inference_task, self.logic.ensure_case_loaded)
        self._observer.observe_nodes(start_point_placement(self.logic.state))

    def _browse_model(self) -> None:
        if path := qt.QFileDialog.getOpenFileName(self.widget, "Select a classifier", "", MODEL_FILE_FILTER):
            self._set_model(path)

    def _set_model(self, model: str) -> None:
        set_option_and_rerun(self.logic, "significance", None if model == DEFAULT_CLASSIFIER else model)
