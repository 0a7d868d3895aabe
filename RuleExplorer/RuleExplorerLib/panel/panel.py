"""The panel, which redraws its sections whenever the logic emits `changed`."""

import qt

from CombinerSegLib.panel import widgets
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.panel.annotations import AnnotationsSection
from RuleExplorerLib.panel.charts import ChartsSection
from RuleExplorerLib.panel.cohort import CohortSection
from RuleExplorerLib.panel.descriptions import describe_limits
from RuleExplorerLib.panel.importance import ImportanceSection
from RuleExplorerLib.panel.rules import RulesSection
from RuleExplorerLib.panel.summary import SummarySection
from RuleExplorerLib.panel.uncertainty import UncertaintySection


class Panel:
    def __init__(self, logic: RuleExplorerLogic) -> None:
        self.logic, self.cohort, self.summary = logic, CohortSection(logic), SummarySection(logic)
        self.uncertainty, self.rules = UncertaintySection(logic), RulesSection(logic)
        self.annotations = AnnotationsSection(logic, self.uncertainty.get_selected_lesion)
        self.charts, self.importance = ChartsSection(logic, self.rules), ImportanceSection(logic)
        case_sections = self.summary, self.uncertainty, self.annotations
        self.sections = self.cohort, *case_sections, self.rules, self.charts, self.importance
        self.widget, self.limits_label = qt.QWidget(), widgets.create_label()
        limits_section, form = widgets.create_section("Limitations")
        form.addRow(self.limits_label)
        layout = qt.QVBoxLayout(self.widget)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (*(section.widget for section in self.sections), limits_section):
            layout.addWidget(widget)
        logic.changed.connect(self._refresh_sections)

    def enter(self) -> None:
        self.logic.is_active = True
        self.logic.combiner.update_now()
        self._refresh_sections()

    def exit(self) -> None:
        self.logic.is_active = False

    def close(self) -> None:
        self.logic.close()

    def _refresh_sections(self) -> None:
        scene_error = self.logic.combiner.scene_error
        self.widget.enabled = not scene_error
        if scene_error:
            widgets.set_label_text(self.summary.summary_label, scene_error)
        elif self.logic.is_active:
            for section in self.sections:
                section.refresh_widgets()
            self.limits_label.text = describe_limits(self.logic)
