"""The section that lists the current rule's lesions with their detection rates, and controls the overlay."""

from CombinerSegLib.panel import widgets
from CombinerSegLib.scene import views
from CombinerSegLib.scene.derived_images import get_displayed_inputs
from CombinerSegLib.scene.maps import UNCERTAINTY
from hypercombiner.data.volume import Volume
from hypercombiner.inference.result import Result
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.panel.annotations import jump_to_mask

COLUMN_TITLES = ("Lesion", "Side", "Zone", "Volume (mL)", "Detection rate")
EXPLANATION = (
    "The detection rate is over 100 seeded perturbations of the rule's weights and threshold. The overlay is "
    "brightest where they disagree most. It shows sensitivity to the rule, not the probability of cancer."
)


class UncertaintySection:
    def __init__(self, logic: RuleExplorerLogic) -> None:
        self.logic = logic
        self._listed_result: Result | None = None
        self.widget, form = widgets.create_section("Lesions and uncertainty")
        self.overlay_box = widgets.create_check_box("Show the uncertainty overlay", self._toggle_overlay)
        self.spread_slider = widgets.create_slider(0.05, 1, 0.05, self._set_spread)
        self.spread_slider.toolTip = "Relative perturbation of the rule weights."
        widgets.set_property(self.spread_slider, "value", logic.spread)
        self.table = widgets.create_table(lambda _: self._show_lesion(), height=120)
        self.hint_label = widgets.create_label()
        self.table.itemSelectionChanged.connect(self._show_lesion)
        widgets.add_rows(form, self.hint_label, self.table, self.overlay_box)
        widgets.add_rows(form, ("Perturbation:", self.spread_slider), widgets.create_label(EXPLANATION))

    def get_selected_lesion(self) -> Volume | None:
        """Return the mask of the highlighted lesion."""
        if not (result := self._listed_result) or (index := widgets.get_selected_row(self.table)) is None:
            return None
        mask = result.region.paint(result.labels == result.lesions[index].label)
        return mask.crop(mask.get_bounding_box())

    def refresh_widgets(self) -> None:
        if (result := self.logic.result) is not self._listed_result:
            self._listed_result = result
            with widgets.block_signals(self.table):
                self.table.clearSelection()
        self.widget.visible = result is not None
        widgets.set_property(self.overlay_box, "checked", self.logic.state["overlay"] == UNCERTAINTY)
        rates = {label: f"{rate:.0%}" for label, rate in enumerate(self.logic.detection_rates, start=1)}
        rows = []
        for lesion in result.lesions if result else ():
            volume = f"{lesion.volume_ml:.2f}"
            rows.append([str(lesion.label), lesion.side, lesion.zone, volume, rates.get(lesion.label, "…")])
        widgets.fill_table(self.table, COLUMN_TITLES, rows)
        self.hint_label.text = "Select a lesion to view or annotate it." if rows else "No lesion detected."

    def _toggle_overlay(self, is_shown: bool) -> None:
        if is_shown:
            views.set_layout(get_displayed_inputs(self.logic.state))
        self.logic.combiner.set_overlay(UNCERTAINTY if is_shown else "evidence")
        self.logic.notify_changed()

    def _set_spread(self, spread: float) -> None:
        self.logic.spread = spread
        self.logic.notify_changed()

    def _show_lesion(self) -> None:
        if lesion := self.get_selected_lesion():
            jump_to_mask(lesion)
        self.logic.notify_changed()
