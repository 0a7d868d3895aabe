"""The Display section: the overlays, and the values under the cursor."""

from collections.abc import Callable

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.scene import maps, views
from hypercombiner.data.modalities import MODALITIES, RADIOMICS, ZONES, get_display_name
from hypercombiner.data.volume import Array
from hypercombiner.inference.result import Result

OVERLAY_TITLES = {
    "evidence": "Evidence of each modality",
    maps.PROBABILITY: "Combined probability",
    RADIOMICS: "Radiomics: tumour probability",
    maps.GRADE: "Radiomics: grade (low in red, high in yellow)",
    maps.FEATURE: "Radiomics: feature map",
    maps.UNCERTAINTY: "RuleExplorer: uncertainty",
    "none": "None",
}
"""By the overlay's stored name."""
BASE_OVERLAYS = ("evidence", maps.PROBABILITY, "none")
DEFAULT_OPACITY = 0.4
LEGEND = "Outlines: lesions in red, peripheral zone in yellow, transition zone in blue."
CURSOR_HINT = "Hover over the gland to see each modality's evidence."


class DisplaySection:
    def __init__(self, logic: CombinerSegLogic, show_layout: Callable[[], None]) -> None:
        self.state, self.results = logic.state, logic.results
        self._overlays: list[str] = []
        self._drawn: tuple[object, object] = None, None
        self.widget, form = ui.create_section("Display")
        self.overlay_box = ui.create_combo_box(lambda index: logic.set_overlay(self._overlays[index]))
        self.opacity_slider = ui.create_slider(0, 1, 0.05, lambda value: self._set_value("opacity", value))
        self.zones_box = ui.create_check_box("Show zones", lambda on: self._set_value("zones_hidden", not on))
        tooltip = "One linked slice view per modality, and a 3D view."
        self.layout_button = ui.create_button("Show side by side", show_layout, tooltip)
        self.cursor_label = ui.create_label(CURSOR_HINT, line_count=3)
        ui.add_rows(form, ("Overlay:", self.overlay_box), ("Opacity:", self.opacity_slider))
        ui.add_rows(form, ui.create_row(self.zones_box, self.layout_button))
        ui.add_rows(form, ui.create_label(LEGEND), self.cursor_label)

    def refresh_widgets(self, *, redraw: bool = False) -> None:
        """Update the widgets from the stored settings, and the views if those changed or with `redraw`."""
        state, names = self.state, OVERLAY_TITLES
        self._overlays = [name for name in names if name in BASE_OVERLAYS or state.get_node(_get_role(name))]
        overlay = state["overlay"] if state["overlay"] in self._overlays else "evidence"
        titles = [OVERLAY_TITLES[name] for name in self._overlays]
        ui.set_combo_box_items(self.overlay_box, titles, self._overlays.index(overlay))
        opacity = DEFAULT_OPACITY if state["opacity"] is None else state["opacity"]
        ui.set_property(self.opacity_slider, "value", opacity)
        ui.set_property(self.zones_box, "checked", not state["zones_hidden"])
        self.layout_button.enabled = bool(state.inputs)
        layers = {name: state.get_node(_get_role(overlay, name)) for name in MODALITIES}, opacity
        zones = self.results.zones.node, self.zones_box.checked
        if redraw or layers != self._drawn[0]:
            views.set_overlays(*layers)
        if zones[0] and zones != self._drawn[1]:
            zones[0].SetDisplayVisibility(zones[1])
        self._drawn = layers, zones

    def show_cursor_values(self, position: Array | None) -> None:
        self.cursor_label.text = _describe_voxel(self.results.rule_result, position)

    def _set_value(self, key: str, value: object) -> None:
        self.state[key] = value
        self.refresh_widgets()


def _get_role(overlay: str, modality: str = "") -> str:
    """Return the role of the volume that `overlay` draws over `modality`."""
    roles = {"evidence": maps.get_evidence_role(modality), RADIOMICS: maps.get_evidence_role(RADIOMICS)}
    return roles.get(overlay, overlay)


def _describe_voxel(result: Result | None, position: Array | None) -> str:
    if result is None or position is None:
        return CURSOR_HINT
    if not (voxel := result.region.find_voxel(position)):
        return "Outside the search region (the gland and its margin)."
    zone, index = voxel
    rule, threshold, probability = result.rule.by_zone[zone], result.rule.threshold, result.probability[index]
    evidence = ", ".join(
        f"{get_display_name(name)} {values[index]:.2f}{'' if name in rule.used_inputs else ' (ignored)'}"
        for name, values in result.evidence.items()
    )
    if result.labels[index]:
        outcome = f"lesion at threshold {threshold:g}"
    elif probability >= threshold:
        outcome = "above the threshold, but below the minimum lesion size"
    else:
        outcome = f"below the threshold of {threshold:g}"
    rule_text = f"{ZONES[zone].title()} zone rule ({rule.words(threshold)})"
    return f"{evidence}\n{rule_text}: {probability:.2f}, {outcome}."
