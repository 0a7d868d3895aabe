"""The Rule section. The most recently used control determines the rule."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import qt

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.decision_table import DecisionTableEditor
from CombinerSegLib.panel.importance import ImportanceSection
from CombinerSegLib.panel.weight_sliders import BIAS, WeightSliders
from hypercombiner import rules
from hypercombiner.data.modalities import MRI, RADIOMICS, RULE_INPUTS, ZONES, get_display_name
from hypercombiner.rules import (
    DEFAULT_RULE_NAME,
    PRESETS,
    DecisionTable,
    LinearMixture,
    Rule,
    RuleChoice,
    Stacking,
    ZonalRule,
)
from hypercombiner.rules.editing import with_alpha, with_beta, with_inputs
from hypercombiner.utils.text import format_list

RULE_FILE_FILTER = "Rule files (*.json)"
BETA_LIMITS = (-60, 60)
MAJORITY_BETA = 8


class RuleSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.logic, self.state = logic, logic.state
        self._presets: list[str] = []
        self._slider_rules: dict[tuple[str, type[Rule]], Any] = {}
        """The last rule of each zone and family, which the inactive sliders keep showing."""
        logic.scene_released.connect(self._slider_rules.clear)
        self.widget, form = ui.create_section("Rule")

        self.preset_box = ui.create_combo_box()
        # Unlike `currentIndexChanged`, this is also emitted for the current item, to restore its threshold.
        self.preset_box.connect("activated(int)", lambda index: self._select_preset(index))
        self.per_zone_box = ui.create_check_box("Separate rule per zone", self._set_per_zone)
        self.zone_box = ui.create_combo_box(self._select_zone)
        ui.set_combo_box_items(self.zone_box, [f"Edit {name} zone" for name in ZONES.values()], 0)
        self.threshold_slider = ui.create_slider(0.01, 0.99, 0.01, self._set_threshold)
        self.threshold_slider.toolTip = "The minimum probability of a lesion voxel. Lower is more sensitive."
        self.alpha = WeightSliders("Mixture (alpha)", RULE_INPUTS, (0, 1), 0.01, self._set_alpha)
        self.alpha.widget.toolTip = "A weighted average of the inputs' evidence. The weights sum to 1."
        self.beta = WeightSliders("Stacking (beta)", (*RULE_INPUTS, BIAS), BETA_LIMITS, 0.1, self._set_beta)
        self.beta.widget.toolTip = "The log-odds are the bias plus the weighted sum of the inputs' evidence."
        self.decision_table = DecisionTableEditor(self._set_zone_rule)
        self.fit_mixture_button = self._add_fit_button("mixture", rules.fit_mixture)
        self.fit_stacking_button = self._add_fit_button("stacking", rules.fit_stacking)
        self.message_label, self.description_label = ui.create_label(), ui.create_label()
        self.message_label.visible = False
        self.load_button = ui.create_button("Load rule…", self._load_rule)
        self.save_button = ui.create_button("Save rule…", self._save_rule)
        self.importance = ImportanceSection()

        ui.add_rows(form, ("Preset:", self.preset_box), ui.create_row(self.per_zone_box, self.zone_box))
        ui.add_rows(form, ("Threshold:", self.threshold_slider), self.alpha.widget, self.beta.widget)
        # Labels of varying height come after the sliders, which would otherwise move during a drag.
        ui.add_rows(form, self.decision_table.widget, self.message_label, self.description_label)
        ui.add_rows(form, ui.create_row(self.load_button, self.save_button), self.importance.widget)

    def refresh_widgets(self) -> None:
        self.refresh_controls()
        self.importance.show_rule(self._get_zone_rule(self.logic.rule), self.decision_table.decisions)

    def refresh_controls(self) -> None:
        """Update everything except the statistics, which are too slow for a slider drag."""
        zonal, available = self.logic.rule, self.logic.available_inputs
        rule, is_per_zone = self._get_zone_rule(zonal), self._is_per_zone(zonal)
        self._refresh_presets(zonal, available)
        ui.set_property(self.per_zone_box, "checked", is_per_zone)
        ui.set_property(self.threshold_slider, "value", zonal.threshold)
        self.zone_box.enabled = is_per_zone
        scope = f"{self._zone_name} zone only" if is_per_zone else "whole gland"
        mixture, stacking = self._get_mixture(rule), self._get_stacking(rule)
        alphas = dict(zip(rule.modalities, mixture.alpha, strict=True))
        betas = dict(zip((*rule.modalities, BIAS), stacking.beta, strict=True))
        self.alpha.show_weights(alphas, available, scope, active=rule == mixture)
        self.beta.show_weights(betas, available, scope, active=rule == stacking)
        self.decision_table.show_rule(rule, zonal.threshold, available, scope)
        ui.set_label_text(self.description_label, _describe_rule(zonal, available))

    def _refresh_presets(self, zonal: ZonalRule, available: tuple[str, ...]) -> None:
        titles = {DEFAULT_RULE_NAME: "Default"} if self.logic.default_rule else {}
        titles |= {
            name: f"{name}: {PRESETS[name]}" for name in PRESETS if _is_preset_available(name, available)
        }
        self._presets, name = list(titles), DEFAULT_RULE_NAME if self.logic.uses_default_rule else zonal.name
        is_preset = not isinstance(self.state.rule_choice.rule, ZonalRule) and name in titles
        index = self._presets.index(name) if is_preset else len(titles)
        ui.set_combo_box_items(self.preset_box, [*titles.values(), "Custom rule"], index)

    @property
    def _zone_name(self) -> str:
        return list(ZONES.values())[int(self.zone_box.currentIndex)]

    def _is_per_zone(self, zonal: ZonalRule) -> bool:
        return bool(self.state["per_zone"]) or zonal.peripheral != zonal.transition

    def _get_zone_rule(self, zonal: ZonalRule) -> Rule:
        """Return the selected zone's rule, over the available inputs and any missing ones that it needs."""
        rule: Rule = getattr(zonal, self._zone_name)
        names = {*self.logic.available_inputs, *rule.used_inputs}
        return with_inputs(rule, [name for name in RULE_INPUTS if name in names])

    def _get_mixture(self, rule: Rule) -> LinearMixture:
        count = len(rule.modalities)
        return self._get_slider_rule(rule, LinearMixture(rule.modalities, [1 / count] * count))

    def _get_stacking(self, rule: Rule) -> Stacking:
        count = len(rule.modalities)
        majority = [MAJORITY_BETA] * count + [-MAJORITY_BETA * (count // 2 + 0.5)]
        return self._get_slider_rule(rule, Stacking(rule.modalities, majority))

    def _get_slider_rule[R: Rule](self, rule: Rule, default: R) -> R:
        """Return `rule` if it has the family of `default`, else the last rule that had, else `default`."""
        key = self._zone_name, type(default)
        if type(rule) is type(default):
            if not self.logic.uses_default_rule:  # Its weights would outlive the model that they belong to.
                self._slider_rules[key] = rule
            return rule
        last: R = self._slider_rules.get(key, default)
        return last if last.modalities == rule.modalities else default

    def _set_alpha(self, name: str, weight: float) -> None:
        mixture = self._get_mixture(self._get_zone_rule(self.logic.rule))
        self._set_zone_rule(with_alpha(mixture, mixture.modalities.index(name), weight))

    def _set_beta(self, name: str, weight: float) -> None:
        stacking = self._get_stacking(self._get_zone_rule(self.logic.rule))
        self._set_zone_rule(with_beta(stacking, (*stacking.modalities, BIAS).index(name), weight))

    def _set_zone_rule(self, rule: Rule) -> None:
        zonal = self.logic.rule
        per_zone = self._is_per_zone(zonal)
        peripheral, transition = (
            getattr(zonal, name) if per_zone and name != self._zone_name else rule for name in ZONES.values()
        )
        self._apply_custom_rule(ZonalRule(peripheral, transition), per_zone=per_zone)

    def _set_threshold(self, threshold: float) -> None:
        self._apply_choice(self.state.rule_choice.rule, threshold, per_zone=bool(self.state["per_zone"]))

    def _select_preset(self, index: int) -> None:
        if index < len(self._presets):
            name = self._presets[index]
            self._apply_choice(None if name == DEFAULT_RULE_NAME else name, threshold=None)
        elif not isinstance(self.state.rule_choice.rule, ZonalRule):
            self._set_zone_rule(self._get_zone_rule(self.logic.rule))

    def _select_zone(self, _: int) -> None:
        ui.set_label_text(self.message_label, "")
        self.refresh_widgets()

    def _set_per_zone(self, per_zone: bool) -> None:
        """Separate or join the zones. Joining gives both the selected zone's rule."""
        zonal, self.state["per_zone"] = self.logic.rule, per_zone
        if per_zone or not self._is_per_zone(zonal):
            self.refresh_widgets()
        else:
            self._apply_custom_rule(ZonalRule.for_both_zones(self._get_zone_rule(zonal)))

    def _add_fit_button(self, family: str, fit_rule: Callable[[DecisionTable], rules.Fit]) -> ui.Widget:
        def apply_fit() -> None:
            with ui.show_errors(self.message_label):
                fit = fit_rule(self.decision_table.decisions)
                self._set_zone_rule(fit.rule)
                text = fit.change(self.logic.rule.threshold) or "The fitted rule reproduces every decision."
                ui.set_label_text(self.message_label, text)

        button = ui.create_button(f"Fit {family}", apply_fit, f"Use the {family} rule closest to this table.")
        self.decision_table.button_row.addWidget(button)
        return button

    def _load_rule(self) -> None:
        if path := qt.QFileDialog.getOpenFileName(self.widget, "Load rule", "", RULE_FILE_FILTER):
            with ui.show_errors(self.message_label):
                rule = rules.load_rule(path)
                self.logic.set_rule(rule, rule.threshold)

    def _save_rule(self) -> None:
        if path := qt.QFileDialog.getSaveFileName(self.widget, "Save rule", "rule.json", RULE_FILE_FILTER):
            with ui.show_errors(self.message_label):
                rules.save_rule(self.logic.rule, Path(path))
                ui.set_label_text(self.message_label, f"Saved to {path}")

    def _apply_custom_rule(self, rule: ZonalRule, *, per_zone: bool = False) -> None:
        """Apply `rule` at the displayed threshold. The default rule's can differ from the model's."""
        threshold = self.logic.rule.threshold if self.logic.uses_default_rule else self.state["threshold"]
        self._apply_choice(rule, threshold, per_zone)

    def _apply_choice(
        self, rule: ZonalRule | str | None, threshold: float | None, per_zone: bool = False
    ) -> None:
        ui.set_label_text(self.message_label, "")
        self.logic.set_rule_choice(RuleChoice(rule, threshold), per_zone=per_zone)


def _is_preset_available(preset: str, available: tuple[str, ...]) -> bool:
    if preset == "pirads":
        return any(name in available for name in MRI)
    return preset != "pirads+pet" or "pet" in available


def _describe_rule(rule: ZonalRule, available: tuple[str, ...]) -> str:
    lines = [f"Positive: {rule.words()}.", rule.note]
    if ignored := [get_display_name(name) for name in available if name not in rule.used_inputs]:
        suffix = " The radiomics model still uses its own images." if RADIOMICS in rule.used_inputs else ""
        lines.append(f"Ignored by this rule: {format_list(ignored)}.{suffix}")
    return "\n".join(filter(None, lines))
