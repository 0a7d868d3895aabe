"""The Radiomics section: the model, its feature importances, and the map of any feature."""

import qt

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.run import set_option_and_rerun, start_task
from CombinerSegLib.scene.maps import FEATURE
from hypercombiner.data.modalities import IMAGES, RADIOMICS, get_display_name
from hypercombiner.radiomics import BUNDLED_RADIOMICS_MODELS
from hypercombiner.radiomics.families import FEATURES
from hypercombiner.worker import handlers

EXPLANATION = "A separate texture-based model. It affects the lesions only under a rule that uses it."
MODEL_FILE_FILTER = "Radiomics models (*.safetensors)"


class RadiomicsSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic = logic
        self._models: list[str | None] = []
        self._images: list[str] = []
        self._features: list[str] = []
        self.widget, form = ui.create_section("Radiomics")
        self.model_box = ui.create_combo_box(lambda index: self._set_model(self._models[index]))
        self.browse_button = ui.create_button("Browse…", self._browse_model, "Use your own trained model.")
        self.table = ui.create_table(lambda row: self._show_feature(self._features[row]))
        self.image_box, self.filter_box, self.feature_box = (ui.create_combo_box() for _ in range(3))
        ui.set_combo_box_items(self.feature_box, FEATURES, 0)
        self.show_button = ui.create_button("Show", self._show_selected_feature, "Overlay this feature.")
        self.feature_label = ui.create_label()
        self.feature_group = qt.QGroupBox("Feature importance (click a row to show its map)")
        ui.add_rows(
            qt.QFormLayout(self.feature_group),
            self.table,
            ui.create_label("Or select any feature by image, filter and name:"),
            ui.create_row(self.image_box, self.filter_box),
            ui.create_row(self.feature_box, self.show_button),
            self.feature_label,
        )
        model_row = ui.create_row(self.model_box, self.browse_button)
        ui.add_rows(form, ui.create_label(EXPLANATION), ("Model:", model_row), self.feature_group)

    def refresh_widgets(self) -> None:
        state, summary = self.logic.state, self.logic.results.summary
        titles = {None: "Off"} | {name: f"Bundled: {name}" for name in BUNDLED_RADIOMICS_MODELS}
        self._models = list(dict.fromkeys([*titles, state["radiomics"]]))
        items = [titles.get(model, str(model)) for model in self._models]
        ui.set_combo_box_items(self.model_box, items, self._models.index(state["radiomics"]))
        radiomics = summary and summary.provenance.radiomics
        self.feature_group.visible = bool(radiomics)
        if not radiomics:
            return
        if list(radiomics["features"]) != self._features:
            self._features = list(radiomics["features"])
            rows = [[f"{importance:.1%}", name] for name, importance in radiomics["features"].items()]
            ui.fill_table(self.table, ["Importance", "Feature"], rows)
        self._images = [name for name in IMAGES if name in state.inputs]
        ui.set_combo_box_items(self.image_box, [get_display_name(name) for name in self._images])
        ui.set_combo_box_items(self.filter_box, radiomics["filtered_images"])
        ui.set_label_text(self.feature_label, self._describe_feature_map())

    def _describe_feature_map(self) -> str:
        if request := self.logic.worker.get_pending(handlers.compute_feature_map):
            return f"Computing {request.arguments['name']}…"
        if not (node := self.logic.state.get_node(FEATURE)):
            return ""
        low, high = node.GetDisplayNode().GetWindowLevelMin(), node.GetDisplayNode().GetWindowLevelMax()
        return f"{node.GetName()}: from {low:.3g} (red) to {high:.3g} (yellow)."

    def _browse_model(self) -> None:
        if path := qt.QFileDialog.getOpenFileName(self.widget, "Select a model", "", MODEL_FILE_FILTER):
            self._set_model(path)

    def _set_model(self, model: str | None) -> None:
        set_option_and_rerun(self.logic, "radiomics", model)
        if model:
            self.logic.set_overlay(RADIOMICS)

    def _show_selected_feature(self) -> None:
        image = self._images[self.image_box.currentIndex]
        self._show_feature(f"{image}_{self.filter_box.currentText}_{self.feature_box.currentText}")

    def _show_feature(self, name: str) -> None:
        start_task(self.logic.inference_task, lambda: self.logic.request_feature_map(name))
        self.refresh_widgets()
