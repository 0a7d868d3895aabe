"""The module's scriptable logic: input nodes and a rule go in, and result nodes come out."""

import secrets
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import qt
import slicer
import vtk
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleLogic

from CombinerSegLib import dependencies
from CombinerSegLib.background_task import BackgroundTask, Status
from CombinerSegLib.model_defaults import read_model_defaults
from CombinerSegLib.scene import dce, derived_images, inputs, maps
from CombinerSegLib.scene.autofill import Autofill
from CombinerSegLib.scene.dicom_database import add_to_database
from CombinerSegLib.scene.diffusion import compute_diffusion_inputs
from CombinerSegLib.scene.observer import NodeObserver
from CombinerSegLib.scene.pet import BODY_WEIGHT_SUV, get_suv_rank
from CombinerSegLib.scene.results import SceneResults
from CombinerSegLib.scene.scores import detach_points
from CombinerSegLib.scene.segmentations import CONTENT_EVENTS
from CombinerSegLib.scene.signatures import Signature, compute_signature, have_same_inputs
from CombinerSegLib.scene.state import INPUT_ROLES, Node, SceneState
from CombinerSegLib.scene.volumes import quote_node_name
from CombinerSegLib.signals import Signal, create_timer
from CombinerSegLib.view_guard import ViewGuard
from hypercombiner.alignment import METHODS, NO_REGISTRATION
from hypercombiner.alignment.record import apply_alignment
from hypercombiner.data import modalities
from hypercombiner.data.case import Case
from hypercombiner.data.modalities import CLINICAL_VALUES, IMAGES, MODALITIES, MRI, RADIOMICS
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError, InvalidValueError, MissingInputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.inference.result import Result
from hypercombiner.io.dicom.quantitative_maps import QuantitativeMaps
from hypercombiner.reporting.export import require_exportable
from hypercombiner.rules import RuleChoice, ZonalRule
from hypercombiner.significance.scores import Point
from hypercombiner.worker import handlers

DEFAULT_THRESHOLD = 0.5  # Used until the model's own threshold is known.
DEBOUNCE_MS = 150
EXPORT_TIMEOUT_S, WAIT_TIMEOUT_S = 60, 600
INFERENCE_OPTIONS = ("model", "radiomics", "register", "significance", "smooth")
INPUT_OPTIONS = ("pet_registered", "trust_kinds", "as_stored")
SUV_PARAMETERS = ("weight_kg", "activity_mbq", "uptake_minutes", "height_cm")
INPUT_EVENTS = vtk.vtkCommand.ModifiedEvent, slicer.vtkMRMLVolumeNode.ImageDataModifiedEvent, *CONTENT_EVENTS


class CombinerSegLogic(ScriptedLoadableModuleLogic):  # type: ignore[misc]
    """Segment the scene's volumes in a worker process, and keep the result nodes up to date.

    Every call of `CombinerSegLogic()` returns the same instance, because two would mistake each other's
    results for manual edits. Only the `wait_` methods block.

        logic = CombinerSegLogic()
        logic.set_inputs({"t2w": t2w_node, "dwi": dwi_node, "adc": adc_node})
        logic.run()
        print(logic.wait_for_result().lesions)

    Signals:
        changed: The status, the rule or an option has changed. Also emitted while a slider is dragged.
        updated: The lesion table, scores and surfaces are up to date. Debounced.
        inputs_changed: Other input nodes were selected.
        case_encoded: The networks have encoded a case that had no result yet.
        overlay_changed: The slice views' overlays must be redrawn.
        scene_released, scene_loaded: The scene has started, or finished, closing or importing.
    """

    _instance: ClassVar["CombinerSegLogic | None"] = None

    def __new__(cls) -> "CombinerSegLogic":
        return cls._instance or object.__new__(cls)

    def __init__(self) -> None:
        if self._instance:
            return
        super().__init__()
        self.changed, self.updated, self.inputs_changed = Signal(), Signal(), Signal()
        self.case_encoded, self.overlay_changed = Signal(), Signal()
        self.scene_released, self.scene_loaded = Signal(), Signal()
        self.state = SceneState(self.getParameterNode)
        self.results = SceneResults(self.state, self.request_update)
        self.inference_task = BackgroundTask(persistent=True, poll_interval_ms=1, crash_advice="Run again.")
        self.worker = self.inference_task.worker
        self.dce_task, self.export_task = BackgroundTask(), BackgroundTask()
        self._tasks = self.inference_task, self.dce_task, self.export_task
        for task in self._tasks:
            task.status_changed.connect(self.notify_changed)
            task.polled.connect(self.request_update)

        self._autofill: Autofill | None = None
        self._computable_images: dict[str, str] | None = None
        self._known_inputs: dict[str, Node] = {}
        """The inputs as last set. `state.inputs` loses a node as soon as it is deleted."""
        self._submitted_signatures: dict[str, Signature] = {}
        self._requested_points: list[Point] = []
        """The points last sent for scoring, so that a failed request is not repeated."""
        self._nodes_dirty = self._inputs_dirty = False
        self._update_timer = create_timer(DEBOUNCE_MS, self.update_now)
        self._view_guard = ViewGuard(self.state, self.overlay_changed.emit)
        self._input_observer = NodeObserver(INPUT_EVENTS, self._on_input_modified)
        scene = slicer.mrmlScene
        self._scene_observers = [
            NodeObserver([scene.StartCloseEvent, scene.StartImportEvent], self._release_scene, scene),
            NodeObserver([scene.EndCloseEvent, scene.EndImportEvent], self._load_scene, scene),
            NodeObserver([scene.EndBatchProcessEvent], self._view_guard.request_check, scene),
            NodeObserver([scene.NodeAddedEvent, scene.NodeRemovedEvent], self._on_nodes_changed, scene),
        ]
        self._load_scene()
        CombinerSegLogic._instance = self

    @property
    def status(self) -> Status:
        return self.inference_task.status

    @property
    def scene_error(self) -> str:
        """The reason why this scene is read-only, or an empty string."""
        return self.state.error

    @property
    def is_idle(self) -> bool:
        has_timer = self._update_timer.active or self._view_guard.timer.active
        return not (has_timer or any(task.is_running for task in self._tasks))

    @property
    def inference_config(self) -> InferenceConfig:
        return InferenceConfig(**{key: self.state[key] for key in INFERENCE_OPTIONS if self.state[key]})

    @property
    def computable_images(self) -> dict[str, str]:
        """The source description of each image that can be computed from the DWI, by input name."""
        if self._computable_images is None:
            self._computable_images = {}
            with suppress(InputError):  # `run` reports the error.
                images = compute_diffusion_inputs(self.state.inputs)
                self._computable_images = {name: image.source for name, image in images.items()}
        return self._computable_images

    @property
    def computed_images(self) -> dict[str, str]:
        return {} if self.state["as_stored"] else self.computable_images

    @property
    def available_inputs(self) -> tuple[str, ...]:
        """The inputs that a rule can use. T2W, DWI and ADC are assumed until an image is selected."""
        if self.results.summary:
            return self.results.summary.inputs
        names = self.state.inputs.keys() | self.computed_images
        images = tuple(name for name in MODALITIES if name in names) or MRI
        return (*images, RADIOMICS) if self.state["radiomics"] else images

    @property
    def default_rule(self) -> ZonalRule | None:
        """The lesion model's rule for the available inputs, or None if it has none."""
        if self.results.summary:
            return self.results.summary.default_rule
        return read_model_defaults(self.state["model"]).get_rule(self.available_inputs)

    @property
    def uses_default_rule(self) -> bool:
        return self.state.rule_choice.is_default and self.default_rule is not None

    @property
    def rule(self) -> ZonalRule:
        """The selected rule, or the default if the selected one can use none of the inputs."""
        choice, available, default_rule = self.state.rule_choice, self.available_inputs, self.default_rule
        threshold = self.results.summary.threshold if self.results.summary else DEFAULT_THRESHOLD
        try:
            return choice.resolve_rule(available, threshold, default_rule)
        except InputError:
            return RuleChoice(None, choice.threshold).resolve_rule(available, threshold, default_rule)

    @property
    def registration(self) -> str:
        """The method in effect, or `NO_REGISTRATION`: the `register` option, else the model's default."""
        if method := self.state["register"]:
            return str(method)
        return (self.results.summary or read_model_defaults(self.state["model"])).registration

    def read_case(self) -> Case:
        """Copy the inputs at their positions in the scene. `Result.placed` applies any registration."""
        case = inputs.read_case(
            self.state.inputs,
            pet_registered=bool(self.state["pet_registered"]),
            clinical_values=self.state["values"] or {},
            compute_missing=not self.state["as_stored"],
        )
        return replace(case, trust_kinds=bool(self.state["trust_kinds"]))

    def set_inputs(self, nodes: Mapping[str, Node | None]) -> None:
        """Select the input nodes by role (`t2w`, `dwi`, `adc`, `pet`, ...). Omitted roles are cleared."""
        for role in nodes:
            _check_choice("nodes", role, INPUT_ROLES)
        if self._autofill and self._nodes_dirty:
            self._autofill.skip_loaded_volumes()
        self._replace_inputs(nodes)

    def enable_autofill(self) -> None:
        """Select newly loaded volumes automatically from now on. Inputs that are already set are kept."""
        self._autofill = Autofill()
        if self.state.inputs and not self.scene_error:
            self._autofill.skip_loaded_volumes()
        self._on_nodes_changed()

    def set_option(self, key: str, value: Path | str | bool | None) -> None:
        """Set one of `INFERENCE_OPTIONS` or `INPUT_OPTIONS`. A new value removes the results."""
        _check_choice("key", key, INFERENCE_OPTIONS + INPUT_OPTIONS)
        if key == "register":
            _check_choice(key, value, (None, NO_REGISTRATION, *METHODS))
        value = str(value) if isinstance(value, Path) else value
        if self.state[key] != value:
            self.state[key] = value
            self._invalidate_results()
        self.notify_changed()

    def set_clinical_value(self, name: str, value: float | None) -> None:
        """Set one of `CLINICAL_VALUES`, or clear it with None. Only results that used it are removed."""
        _check_choice("name", name, CLINICAL_VALUES)
        if value is not None:
            modalities.validate_clinical_value(name, value)
        values = {**(self.state["values"] or {}), name: value}
        self.state["values"] = {key: number for key, number in values.items() if number is not None}
        radiomics = self.results.summary and self.results.summary.provenance.radiomics
        pet = self.state.get_node("pet")
        is_loading_radiomics = self.worker.is_loading and self.state["radiomics"]
        if is_loading_radiomics or (radiomics and name in radiomics["values"]):
            self._invalidate_results("A clinical value for the radiomics model has changed. Click Run.")
        elif name in SUV_PARAMETERS and pet and get_suv_rank(pet) < BODY_WEIGHT_SUV:
            self._invalidate_results("An SUV parameter has changed. Click Run.")
        self.notify_changed()

    def set_rule(self, rule: ZonalRule | str | None, threshold: float | None = None) -> None:
        """Select a rule or a preset's name. None stands for the model's default rule, or threshold.

        Raises InputError, and changes nothing, if the rule is invalid or needs an unavailable input.
        """
        choice, available = RuleChoice(rule, threshold), self.available_inputs
        choice.resolve_rule(available, DEFAULT_THRESHOLD, self.default_rule).require_inputs(available)
        self.set_rule_choice(choice)

    def set_rule_choice(self, choice: RuleChoice, *, per_zone: bool = False) -> None:
        """Store `choice` and recompute the result, reporting any error in `status`.

        The case of a reopened scene is encoded again first. `per_zone` makes the panel edit the zones'
        rules separately, even while they are equal.
        """
        self.state.rule_choice, self.state["per_zone"] = choice, per_zone
        if not self.worker.is_loading:
            with self.inference_task.capture_errors():
                self.inference_task.status = Status()
                if self.worker.summary:
                    self._request_result()
                elif self.results.rule_result and not dependencies.find_missing_requirements():
                    self.run()
        self.notify_changed()

    def set_overlay(self, name: str) -> None:
        """Select the overlay of the slice views: `evidence`, `none`, or the role of a map."""
        self.state["overlay"] = name
        self.overlay_changed.emit()

    def set_uncertainty_map(self, volume: Volume | None) -> None:
        """Write or remove the uncertainty overlay. It is also removed when the result changes."""
        maps.write_uncertainty_map(self.state, volume)
        self.overlay_changed.emit()

    def run(self) -> None:
        """Start encoding the inputs; the result follows. Raises InputError if they cannot be used."""
        self.state.check_writable()
        self._check_inputs()
        case, nodes = self.read_case(), self.state.inputs
        self.rule.require_inputs(self.available_inputs)
        inputs.show_selected_frames(nodes)
        arguments = {"case": case, "config": self.inference_config}
        self.inference_task.submit(handlers.load_case, self._on_case_encoded, "Starting", **arguments)
        signature, first_role = compute_signature(nodes), next(iter(nodes))
        self._submitted_signatures = {"inputs": signature, "image": {first_role: signature[first_role]}}
        self._requested_points = []

    def ensure_case_loaded(self) -> None:
        """Call `run` if the worker has no case, as after reopening a scene."""
        if not (self.worker.summary or self.worker.is_loading):
            self.run()

    def cancel(self) -> None:
        self.inference_task.cancel("Cancelled.")
        self.notify_changed()

    def request_feature_map(self, name: str) -> None:
        """Start computing a radiomic feature, such as `adc_original_firstorder_Mean`, as the overlay."""

        def show_feature_map(volume: Volume) -> None:
            maps.write_feature_map(self.state, name, volume)
            self.set_overlay(maps.FEATURE)

        if not self.state["radiomics"]:
            raise MissingInputError("Feature maps need a radiomics model", name=RADIOMICS, option=RADIOMICS)
        self.ensure_case_loaded()
        self.inference_task.submit(handlers.compute_feature_map, show_feature_map, name=name)
        self.notify_changed()

    def compute_dce_maps(self) -> None:
        """Start computing the DCE maps of the T2W's study in the DICOM database. They become inputs."""
        if not (t2w := self.state.get_node("t2w")):
            raise MissingInputError("DCE maps need a T2W input to identify the study", name="t2w")

        def select_maps(dce_maps: QuantitativeMaps) -> None:
            if self.state.get_node("t2w") is t2w:
                self._replace_inputs(self.state.inputs | dce.write_dce_maps(t2w, dce_maps))
                self.dce_task.status = Status(" ".join(dce_maps.notes))

        arguments = {"files": dce.list_study_files(t2w), "study_name": f"The study of {quote_node_name(t2w)}"}
        self.dce_task.submit(handlers.compute_dce_maps, select_maps, "Computing…", **arguments)

    def export(
        self,
        parent_directory: Path | str,
        dicom_formats: Collection[str] = (),
        on_finished: Callable[[Path], object] = lambda _: None,
    ) -> Path:
        """Start writing the files of `hypercombiner segment` to a new subdirectory, and return its path.

        `dicom_formats` are keys of `EXPORT_FORMATS`; those files are also added to Slicer's DICOM database.
        The export continues if the scene is closed.
        """
        if self.export_task.is_running:
            raise InputError("The previous export has not finished.")
        self._inputs_dirty = True
        self._update_results()
        while self.results.scores.missing_points and self.worker.is_busy:  # Scoring takes milliseconds.
            time.sleep(0.002)
            if self.inference_task.poll():
                self._update_results()
        result = self._require_result()
        case = self.read_case() if dicom_formats else replace(self.read_case(), headers=())
        require_exportable(case, dicom_formats)
        name = f"CombinerSeg-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        directory = Path(parent_directory, name)

        def finish_export(dicom_files: list[Path]) -> None:
            suffix = " and to the DICOM database." if add_to_database(dicom_files) else ""
            self.export_task.status = Status(f"Exported to {directory}{suffix}")
            on_finished(directory)

        arguments = {"case": case, "result": result, "output_directory": directory, "kinds": dicom_formats}
        self.export_task.submit(handlers.export_result, finish_export, "Exporting…", **arguments)
        return directory

    def wait_until_idle(self, timeout_s: float = WAIT_TIMEOUT_S) -> None:
        """Process events until all background work has finished. Raises TimeoutError after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while not self.is_idle:
            if time.monotonic() > deadline:
                raise TimeoutError(f"CombinerSeg is still busy after timeout_s={timeout_s:g}.")
            slicer.app.processEvents()
            time.sleep(0.002)

    def wait_for_result(self, timeout_s: float = WAIT_TIMEOUT_S) -> Result:
        """Return the current rule's result, with any manual edits. Raises InputError if there is none."""
        self.wait_until_idle(timeout_s)
        if self.status.error:
            raise self.status.error
        if (result := self._require_result()).rule != self.rule:
            raise MissingInputError("The result is for an earlier rule; run the case again.", name="result")
        return result

    def wait_for_export(self, timeout_s: float = WAIT_TIMEOUT_S) -> None:
        """Wait until the export has finished. Raises InputError if it failed."""
        self.wait_until_idle(timeout_s)
        if self.export_task.status.error:
            raise self.export_task.status.error

    def notify_changed(self) -> None:
        """Emit `changed`, and request an update."""
        if not (self.scene_error or slicer.mrmlScene.IsBatchProcessing()):
            self.changed.emit()
        self.request_update()

    def request_update(self) -> None:
        """Restart the debounce timer of `update_now`."""
        self._update_timer.start()

    def update_now(self) -> None:
        """Do the work that is too slow for a slider drag, and emit `updated`. Deferred during a drag."""
        self._update_timer.stop()
        if self.scene_error:
            return
        if slicer.mrmlScene.IsBatchProcessing() or qt.QApplication.mouseButtons():
            self.request_update()
            return
        # Also while another module is open: the views must not keep showing the previous patient.
        if self._nodes_dirty:
            self._nodes_dirty, nodes = False, self.state.inputs
            self._replace_inputs(self._autofill.fill_inputs(nodes) if self._autofill else nodes)
        self._update_results()
        self.updated.emit()

    def close(self) -> None:
        """Detach from the scene and end the workers. A running export gets `EXPORT_TIMEOUT_S` to finish."""
        CombinerSegLogic._instance = None
        for observer in self._scene_observers:
            observer.observe_nodes()
        self._release_scene()
        deadline = time.monotonic() + EXPORT_TIMEOUT_S
        while self.export_task.is_running and time.monotonic() < deadline:
            time.sleep(0.02)
            self.export_task.poll()
        self.export_task.cancel()
        self._update_timer.stop()

    def _replace_inputs(self, nodes: Mapping[str, Node | None]) -> None:
        previous = self.state.inputs
        self.state.inputs = {**nodes, "ct": nodes.get("ct") if nodes.get("pet") else None}
        known, current = self._known_inputs | previous, self.state.inputs
        self._known_inputs = current
        if any(current.get(name) is not known[name] for name in IMAGES if name in known):
            self.state["values"] = self.state["register"] = None  # The new image may be another patient's.
            detach_points(self.state)
        if current != previous:
            self.state["pet_registered"] = self.state["trust_kinds"] = False
            self._invalidate_results()
            inputs.show_selected_frames(current)
            self._input_observer.observe_nodes(*current.values())
            self.inputs_changed.emit()
        if current.get("t2w") is not known.get("t2w"):
            self.dce_task.cancel()
        self.notify_changed()

    def _on_case_encoded(self, summary: CaseSummary) -> None:
        self.results.begin_case(summary, self._submitted_signatures)
        had_result = self.results.rule_result is not None  # `begin_case` removes another model's result.
        derived_images.record_derivations(self.state, self.computed_images, summary.provenance.alignment)
        with self.inference_task.capture_errors():
            self._write_derived_images()
            self._request_result()
        if not had_result:
            self.case_encoded.emit()
        self.notify_changed()

    def _request_result(self) -> None:
        rule = self.rule
        rule.require_inputs(self.available_inputs)
        self.inference_task.submit(handlers.apply_rule, self._on_result, rule=rule)

    def _on_result(self, result: Result) -> None:
        is_first = self.results.rule_result is None
        self.results.show_result(result)
        if is_first:
            self.overlay_changed.emit()

    def _require_result(self) -> Result:
        if not self.results.reported_result:
            raise MissingInputError("There is no result; run the case first.", name="result")
        return self.results.reported_result

    def _update_results(self) -> None:
        if self._inputs_dirty:
            self._inputs_dirty = False
            self._check_inputs()
            with self.inference_task.capture_errors():
                self._write_derived_images()
        self.results.update_reported_result()
        points = self.results.scores.missing_points
        if points and points != self._requested_points and self.worker.summary and not self.worker.is_busy:
            self._requested_points = points
            self.inference_task.submit(handlers.score_points, self.results.scores.add_scores, points=points)

    def _write_derived_images(self) -> None:
        if self.results.summary and derived_images.find_unwritten_images(self.state):
            case = apply_alignment(self.read_case(), self.results.summary.provenance.alignment)
            derived_images.write_derived_images(self.state, case)

    def _check_inputs(self) -> None:
        """Remove the results if the voxels or positions of an input have changed since they were computed."""
        self._computable_images = None
        signatures = self._submitted_signatures if self.worker.is_loading else self.state["signatures"]
        if signatures and not have_same_inputs(signatures["inputs"], compute_signature(self.state.inputs)):
            self._invalidate_results("An input has changed, so the results were removed. Click Run.")

    def _invalidate_results(self, status_text: str = "") -> None:
        self._computable_images = None
        self.worker.unload_case()
        self.results.remove_results()
        self._reset_status(status_text)

    def _reset_status(self, text: str = "") -> None:
        self.inference_task.status = Status(text)
        if not self.export_task.is_running:
            self.export_task.status = Status()

    def _on_input_modified(self) -> None:
        self._inputs_dirty = True
        self.request_update()

    def _on_nodes_changed(self) -> None:
        self._nodes_dirty = True
        self._view_guard.request_check()
        self._on_input_modified()

    def _release_scene(self) -> None:
        self._view_guard.release_scene()
        self._input_observer.observe_nodes()
        self.inference_task.cancel()
        self.dce_task.cancel()
        self.results.release_nodes()
        self._computable_images, self._known_inputs = None, {}
        self._reset_status()
        self.scene_released.emit()

    def _load_scene(self) -> None:
        self.state.validate_parameters()
        self._release_scene()
        if not self.scene_error:
            self._known_inputs = self.state.inputs
            with self.inference_task.capture_errors():
                self.results.restore_results()
                if self.results.summary and self.state["as_read"] is None and self.computable_images:
                    # The scene predates computed images, so its export must not use them either.
                    self.state["as_stored"] = True
                self._check_inputs()
            self._input_observer.observe_nodes(*self._known_inputs.values())
            self._on_nodes_changed()
        if self._autofill:
            self.enable_autofill()
        self.scene_loaded.emit()
        self.notify_changed()


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        allowed = ", ".join(map(repr, choices))
        raise InvalidValueError(f"{name} has the value {value!r}; expected one of {allowed}.", name=name)
