"""The Limitations section: the disclaimer, and the limitations and licence of each model in use."""

from CombinerSegLib.logic import CombinerSegLogic
from CombinerSegLib.panel import widgets as ui
from hypercombiner.reporting.json_report import DISCLAIMER


class LimitsSection:
    def __init__(self, logic: CombinerSegLogic) -> None:
        self.results, self.label = logic.results, ui.create_label()
        self.widget, form = ui.create_section("Limitations")
        form.addRow(self.label)

    def refresh_widgets(self) -> None:
        cards = self.results.summary.provenance.models.values() if self.results.summary else ()
        # The lesion model can also be the significance model, and is then listed once.
        paragraphs = dict.fromkeys(map("{name}: {limits} Licence: {licence}.".format_map, cards))
        self.label.text = "\n\n".join([DISCLAIMER, *paragraphs])
