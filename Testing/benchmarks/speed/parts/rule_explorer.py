"""The RuleExplorer panel in the test host, on the open case and on a cohort."""

from itertools import cycle

import host
from benchmarks.speed.context import make_row
from benchmarks.speed.measure import time_function
from benchmarks.speed.parts.combinerseg import open_case
from benchmarks.speed.table import EXPLORER, Row
from support.combinerseg_panel import open_panel, run_inference
from support.rule_explorer_panel import get_column_cells, open_explorer, wait_until_explorer_idle


def time_case(context, name):
    run_inference(open_case(context, name))
    panels = []
    timing = time_function(lambda: panels.append(open_explorer()), once=True)
    (panel,) = panels
    rule_names = get_column_cells(panel.rules.table, "Rule")
    assert len(rule_names) > 400
    yield make_row("Open, and score every rule", EXPLORER, name, timing)
    rows = cycle(rule_names.index(f"table {number}") for number in (15, 51, 85, 23, 31, 119))

    def click_next_rule():
        host.click_cell(panel.rules.table, next(rows), 0)
        wait_until_explorer_idle(panel)

    yield make_row("Click a rule, with its uncertainty", EXPLORER, name, time_function(click_next_rule))


def time_cohort(context):
    open_panel(bundled_weights=True)
    panel = open_explorer()
    section = panel.cohort
    section.setup_section.collapsed, section.include_trained_box.checked = False, True
    section.cases_edit.text = str(context.get_manifest(1))
    section.output_edit.text = str(context.make_output_directory())

    def discover_rules():
        host.click_button(section.discover_button)
        wait_until_explorer_idle(panel)
        assert panel.logic.cohort.report, section.status_label.text

    yield Row("`discover`", EXPLORER, "1 case", 1, time_function(discover_rules, once=True))


def generate_rows(context):
    for rows in (time_case(context, "study"), time_case(context, "gland-150ml"), time_cohort(context)):
        try:
            yield from rows
        finally:
            host.reset_application()
