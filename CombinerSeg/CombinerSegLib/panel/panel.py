"""The panel: its sections, and their connections to the logic's signals."""

from typing import Any

import qt
import slicer

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.module_base import RESEARCH_NOTICE
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.alignment import AlignmentSection
from CombinerSegLib.panel.display import DisplaySection
from CombinerSegLib.panel.inputs import InputsSection
from CombinerSegLib.panel.lesions import LesionsSection
from CombinerSegLib.panel.limits import LimitsSection
from CombinerSegLib.panel.radiomics import RadiomicsSection
from CombinerSegLib.panel.rule import RuleSection
from CombinerSegLib.panel.run import RunSection
from CombinerSegLib.panel.significance import SignificanceSection
from CombinerSegLib.scene import views
from CombinerSegLib.scene.derived_images import get_displayed_inputs
from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.volumes import to_lps


class Panel:
    """The Run and Rule controls refresh on `logic.changed`, and everything else on `logic.updated`."""

    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic = logic
        self._is_entered = self._should_centre_3d = False
        self.inputs = InputsSection(logic)
        self.run = RunSection(logic)
        self.alignment = AlignmentSection(logic)
        self.lesions = LesionsSection(logic)
        self.display = DisplaySection(logic, self._show_layout)
        self.rule = RuleSection(logic)
        self.significance = SignificanceSection(logic)
        self.radiomics = RadiomicsSection(logic)
        self.limits = LimitsSection(logic)
        self.sections: list[Any] = [self.inputs, self.run, self.alignment, self.lesions, self.display]
        self.sections += [self.rule, self.significance, self.radiomics, self.limits]
        self.widget, self.scene_error_label = qt.QWidget(), ui.create_label()
        layout = qt.QVBoxLayout(self.widget)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(ui.create_label(RESEARCH_NOTICE))
        layout.addWidget(self.scene_error_label)
        for section in self.sections:
            layout.addWidget(section.widget)

        self._crosshair = node = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLCrosshairNode")
        self._cursor_observer = NodeObserver([node.CursorPositionModifiedEvent], self._on_cursor_moved, node)
        logic.changed.connect(self.run.refresh_widgets)
        logic.changed.connect(self.rule.refresh_controls)
        logic.updated.connect(self._on_updated)
        logic.inputs_changed.connect(self._on_inputs_changed)
        logic.case_encoded.connect(self._on_case_encoded)
        logic.overlay_changed.connect(lambda: self.display.refresh_widgets(redraw=True))
        logic.scene_loaded.connect(self._on_scene_loaded)
        self._on_scene_loaded()
        logic.enable_autofill()

    def enter(self) -> None:
        self._is_entered = True
        self.logic.update_now()

    def exit(self) -> None:
        self._is_entered = False

    def close(self) -> None:
        self._cursor_observer.observe_nodes()
        self.logic.close()

    def _on_scene_loaded(self) -> None:
        ui.set_label_text(self.scene_error_label, self.logic.scene_error, is_error=True)
        for section in self.sections:
            section.widget.visible = not self.logic.scene_error
        self.display.show_cursor_values(None)

    def _on_updated(self) -> None:
        for section in self.sections:
            section.refresh_widgets()
        if self._should_centre_3d and self.logic.results.reported_result:
            self._should_centre_3d = False
            views.centre_3d_view()

    def _on_inputs_changed(self) -> None:
        self.inputs.refresh_widgets()
        self._show_layout()
        self.lesions.refresh_widgets()

    def _on_case_encoded(self) -> None:
        self._should_centre_3d = True
        self._show_layout()

    def _on_cursor_moved(self) -> None:
        ras = [0.0, 0.0, 0.0]
        self.display.show_cursor_values(to_lps(ras) if self._crosshair.GetCursorPositionRAS(ras) else None)

    def _show_layout(self) -> None:
        """Show the inputs side by side. While another module is open, its layout is not changed."""
        inputs, summary = get_displayed_inputs(self.logic.state), self.logic.results.summary
        if self._is_entered:
            views.set_layout(inputs)
        views.set_backgrounds(inputs)
        self.display.refresh_widgets(redraw=True)
        if summary:
            views.fit_to_grid(summary.region.zones.grid)
        elif inputs:
            views.fit_to_image(next(iter(inputs.values())))
