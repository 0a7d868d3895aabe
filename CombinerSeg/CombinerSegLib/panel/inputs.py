"""The Inputs section: node selectors, clinical values and confirmations."""

from functools import partial
from typing import Any

import qt
import slicer

from CombinerSegLib.logic import SUV_PARAMETERS, CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.run import start_task
from CombinerSegLib.scene.inputs import get_input_title, load_demo
from CombinerSegLib.scene.pet import needs_pet_confirmation
from CombinerSegLib.scene.state import INPUT_ROLES, Node, Nodes
from CombinerSegLib.scene.studies import describe_patient, explain_series_selection
from hypercombiner.data.modalities import CLINICAL_VALUES, DCE, get_display_name

IMAGE_NODE_TYPES = ["vtkMRMLScalarVolumeNode", "vtkMRMLMultiVolumeNode"]
ZONE_NODE_TYPES = ["vtkMRMLSegmentationNode", "vtkMRMLLabelMapVolumeNode", "vtkMRMLScalarVolumeNode"]
TOOLTIPS = {
    "t2w": "Axial T2-weighted image.",
    "dwi": "High-b diffusion-weighted image. For a multi-b sequence, the highest b-value is used.",
    "adc": "ADC map, in any of the common units.",
    "pet": "PSMA PET. A DICOM series in other units is converted to body-weight SUV.",
    "ct": "CT of this PET/CT. If it is selected, Run registers the PET to T2W.",
    "zones": "Your own peripheral and transition zones. Required only without T2W.",
    "ttp": "Time to peak.",
    "ktrans": "Volume transfer constant of the Tofts model.",
    "iaugc60": "Initial area under the gadolinium curve, over 60 seconds.",
    "ve": "Extravascular extracellular volume fraction.",
    "ire": "Initial rate of enhancement.",
    "me": "Maximum enhancement.",
}


class InputsSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic = logic
        self._series_cache: tuple[object, list[str]] = None, []
        self.widget, form = ui.create_section("Inputs")
        self.patient_label, self.series_label, self.dce_label = (ui.create_label() for _ in range(3))
        self.demo_button = ui.create_button("Load simulated demo case", lambda: logic.set_inputs(load_demo()))
        self.selectors = {role: self._create_selector(role) for role in INPUT_ROLES}
        self.value_boxes = {name: self._create_value_box(name) for name in CLINICAL_VALUES}
        self.dce_button = ui.create_button("", self._toggle_dce, "Uses the study's DCE in the database.")
        self.registered_box = ui.create_check_box(
            "I confirm that the PET is registered to the MRI", partial(logic.set_option, "pet_registered")
        )
        self.sequence_box = ui.create_check_box(
            "I confirm the sequence type of each image", partial(logic.set_option, "trust_kinds")
        )
        self.compute_box = ui.create_check_box(
            "Compute missing ADC and high-b images", lambda value: logic.set_option("as_stored", not value)
        )
        self.pet_group = qt.QGroupBox("PET/CT and SUV parameters")
        pet_form = qt.QFormLayout(self.pet_group)
        self.dce_group, dce_form = ui.create_section("DCE and age (for radiomics models)", collapsed=True)

        ui.add_rows(form, self.patient_label, self.demo_button)
        forms: dict[str, Any] = dict.fromkeys((*self.selectors, *CLINICAL_VALUES), form)
        forms |= dict.fromkeys((*DCE, "age"), dce_form) | dict.fromkeys(("ct", *SUV_PARAMETERS), pet_form)
        for role, selector in self.selectors.items():
            suffix = " (optional)" if role in ("pet", "zones", "ct") else ""
            forms[role].addRow(f"{get_input_title(role)}{suffix}:", selector)
        for name, (title, _) in CLINICAL_VALUES.items():
            forms[name].addRow(f"{title}:", self.value_boxes[name])
        ui.add_rows(dce_form, self.dce_button, self.dce_label)
        pet_form.addRow(self.registered_box)
        ui.add_rows(form, self.series_label, self.sequence_box, self.compute_box)
        ui.add_rows(form, self.pet_group, self.dce_group)

    def refresh_widgets(self) -> None:
        logic, state, inputs = self.logic, self.logic.state, self.logic.state.inputs
        with ui.block_signals(*self.selectors.values()):
            for role, selector in self.selectors.items():
                selector.setCurrentNodeID(inputs[role].GetID() if role in inputs else "")
        for name, box in self.value_boxes.items():
            ui.set_property(box, "value", (state["values"] or {}).get(name, 0))
        ui.set_property(self.registered_box, "checked", bool(state["pet_registered"]))
        ui.set_property(self.sequence_box, "checked", bool(state["trust_kinds"]))
        ui.set_property(self.compute_box, "checked", not state["as_stored"])
        error, summary = logic.status.error, logic.results.summary
        options = (error and error.option, *(summary.suggested_options if summary else ()))
        self.sequence_box.visible = self.sequence_box.checked or "trust_kinds" in options
        self.registered_box.visible = needs_pet_confirmation(inputs)
        self.pet_group.visible, self.compute_box.visible = "pet" in inputs, bool(logic.computable_images)
        self.demo_button.visible, self.dce_button.enabled = not inputs, "t2w" in inputs
        self.dce_button.text = "Cancel" if logic.dce_task.is_running else "Compute DCE maps"
        ui.show_status(self.dce_label, logic.dce_task.status)
        ui.set_label_text(self.series_label, self._describe_series(inputs))
        with ui.show_errors(self.patient_label):
            text = describe_patient(inputs) if inputs else "Load a study from the DICOM browser, or:"
            ui.set_label_text(self.patient_label, text)

    def _describe_series(self, inputs: Nodes) -> str:
        # Cached, because series selection reads every header, and each slider release calls this.
        key = inputs, slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
        if key != self._series_cache[0]:
            self._series_cache = key, explain_series_selection(inputs)
        sources = {get_display_name(name): source for name, source in self.logic.computed_images.items()}
        notes = [note for note in self._series_cache[1] if not any(name in note for name in sources)]
        return "\n".join([*notes, *(f"{name}: {source}." for name, source in sources.items())])

    def _toggle_dce(self) -> None:
        if self.logic.dce_task.is_running:
            self.logic.dce_task.cancel("Cancelled.")
        else:
            start_task(self.logic.dce_task, self.logic.compute_dce_maps)
        self.refresh_widgets()

    def _create_selector(self, role: str) -> ui.Widget:
        selector = slicer.qMRMLNodeComboBox()
        selector.nodeTypes = ZONE_NODE_TYPES if role == "zones" else IMAGE_NODE_TYPES
        selector.showChildNodeTypes, selector.toolTip = False, TOOLTIPS[role]
        selector.noneEnabled, selector.addEnabled, selector.removeEnabled = True, False, False
        selector.setMRMLScene(slicer.mrmlScene)
        # Not `currentNodeChanged`: when its node is deleted, a selector selects a neighbour by itself.
        selector.nodeActivated.connect(lambda node: self._select_node(role, node))
        return selector

    def _select_node(self, role: str, node: Node | None) -> None:
        if not slicer.mrmlScene.IsBatchProcessing():
            self.logic.set_inputs(self.logic.state.inputs | {role: node})

    def _create_value_box(self, name: str) -> ui.Widget:
        """Return a spin box in which 0 means that the value is not set."""
        box = qt.QDoubleSpinBox()
        box.minimum, box.maximum, box.keyboardTracking = 0, CLINICAL_VALUES[name][1], False
        box.specialValueText = "from DICOM" if name in SUV_PARAMETERS else "unknown"
        box.connect("valueChanged(double)", lambda value: self.logic.set_clinical_value(name, value or None))
        return box
