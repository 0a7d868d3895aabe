"""The Alignment section: the offset between diffusion and T2W, and its correction by registration."""

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.run import start_task
from hypercombiner.alignment import METHODS, NO_REGISTRATION


class AlignmentSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic = logic
        self.widget, form = ui.create_section("Alignment")
        self.default_label, self.offset_label = ui.create_label(), ui.create_label()
        self.default_label.wordWrap = False  # Otherwise it takes height from `offset_label`.
        self.method_box = ui.create_combo_box(self._select_method)
        self.method_box.toolTip = "Rigid corrects motion. Affine and deformable also correct distortion."
        ui.set_combo_box_items(self.method_box, [name.capitalize() for name in METHODS], 0)
        tooltip = "Register copies of DWI and ADC, unless that worsens their alignment, and run again."
        self.register_button = ui.create_button("", self._toggle_registration, tooltip)
        ui.add_rows(form, self.default_label, self.offset_label)
        ui.add_rows(form, ui.create_row(self.register_button, self.method_box))

    def refresh_widgets(self) -> None:
        inputs, method = self.logic.state.inputs, self.logic.registration
        summary, is_enabled = self.logic.results.summary, method != NO_REGISTRATION
        can_register = "t2w" in inputs and ("dwi" in inputs or "adc" in inputs)
        self.register_button.enabled = self.method_box.enabled = can_register
        self.register_button.text = "Undo registration" if is_enabled else "Register to T2W"
        is_default = can_register and is_enabled and not self.logic.state["register"]
        default_text = f"This model applies {method} registration by default."
        ui.set_label_text(self.default_label, default_text if is_default else "")
        if is_enabled:
            ui.set_property(self.method_box, "currentIndex", METHODS.index(method))
        action = "measures and corrects" if is_enabled else "measures"
        text, is_error = f"Run {action} the offset of DWI and ADC from T2W." if can_register else "", False
        if alignment := summary and summary.provenance.alignment:
            text, is_error = "\n".join(alignment["words"]), alignment["matters"] or bool(alignment["lost"])
        ui.set_label_text(self.offset_label, text, is_error=is_error)

    def _toggle_registration(self) -> None:
        method = METHODS[self.method_box.currentIndex]
        self._run_registration(method if self.logic.registration == NO_REGISTRATION else NO_REGISTRATION)

    def _select_method(self, index: int) -> None:
        if self.logic.registration != NO_REGISTRATION:
            self._run_registration(METHODS[index])

    def _run_registration(self, method: str) -> None:
        self.logic.set_option("register", method)
        start_task(self.logic.inference_task, self.logic.run)
        self.refresh_widgets()
