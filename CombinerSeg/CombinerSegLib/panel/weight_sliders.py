"""Sliders for the weights of a linear mixture (alpha) or a stacking rule (beta)."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import qt

from CombinerSegLib.panel import widgets as ui
from hypercombiner.data.modalities import RULE_INPUTS, get_display_name

BIAS = "bias"
LABEL_WIDTH = 135  # Fixed, so that a slider does not move under the mouse when its label changes.


class WeightSliders:
    """One slider for each of `names`. Only those of the current rule are visible."""

    def __init__(
        self,
        title: str,
        names: Sequence[str],
        limits: tuple[float, float],
        step: float,
        on_moved: Callable[[str, float], None],
    ) -> None:
        self._title, self.widget = title, qt.QGroupBox(title)
        self.labels = {name: ui.create_label() for name in names}
        self.sliders = {name: ui.create_slider(*limits, step, partial(on_moved, name)) for name in names}
        grid = qt.QGridLayout(self.widget)
        for row, name in enumerate(names):
            self.labels[name].wordWrap, self.labels[name].minimumWidth = False, LABEL_WIDTH
            grid.addWidget(self.labels[name], row, 0)
            grid.addWidget(self.sliders[name], row, 1)

    def show_weights(
        self, weights: dict[str, float], available: Collection[str], scope: str, *, active: bool
    ) -> None:
        self.widget.title = f"{self._title}, {scope}: {'active' if active else 'drag to activate'}"
        for name, slider in self.sliders.items():
            self.labels[name].visible = slider.visible = name in weights
            if (weight := weights.get(name)) is None:
                continue
            is_used = bool(weight) or not active or name == BIAS
            self.labels[name].text = format_input_label(name, available, used=is_used)
            if not slider.minimum <= weight <= slider.maximum:
                with ui.block_signals(slider):
                    slider.minimum, slider.maximum = -abs(weight), abs(weight)
            ui.set_property(slider, "value", weight)


def format_input_label(name: str, available: Collection[str], *, used: bool) -> str:
    """Return an input's display name, marked if the input is missing or the rule ignores it."""
    if name in RULE_INPUTS and name not in available:
        return f"{get_display_name(name)} (missing)"
    return get_display_name(name) if used else f"{get_display_name(name)} (ignored)"
