"""The importance of each input to a rule, as t statistics and odds ratios."""

import math

from CombinerSegLib.panel import widgets as ui
from hypercombiner.data.modalities import get_display_name
from hypercombiner.rules import DecisionTable, Rule, Stacking, fit_mixture, fit_stacking

MAX_EXPONENT = 700  # `math.exp` overflows above 709.
EXPLANATION = (
    "The t statistics are from a mixture fitted to the decision table. The odds ratios are from the active "
    "stacking rule, or else from one fitted to the table. Both describe the rule, not a patient."
)


class ImportanceSection:
    def __init__(self) -> None:
        self.widget, form = ui.create_section("Advanced: t statistics and odds ratios", collapsed=True)
        self.table = ui.create_table()
        self.table.verticalHeader().visible = False
        self.table.setFixedHeight(80)
        ui.add_rows(form, self.table, ui.create_label(EXPLANATION))

    def show_rule(self, rule: Rule, decisions: DecisionTable) -> None:
        betas = (rule if isinstance(rule, Stacking) else fit_stacking(decisions)).beta[:-1]
        t_values = [f"{value:.2f}" for value in fit_mixture(decisions).t_values or ()] or ["n/a"] * len(betas)
        odds_ratios = [f"{math.exp(beta) if beta < MAX_EXPONENT else math.inf:.3g}" for beta in betas]
        header = ["", *map(get_display_name, decisions.modalities)]
        ui.fill_table(self.table, header, [["t statistic", *t_values], ["Odds ratio", *odds_ratios]])
