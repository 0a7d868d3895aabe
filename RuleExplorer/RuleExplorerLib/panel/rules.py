"""The Rules section: the table of rules, and the rule that CombinerSeg currently uses."""

import html
from pathlib import Path

import qt

from CombinerSegLib.panel import widgets
from CombinerSegLib.panel.rule import RULE_FILE_FILTER
from hypercombiner.errors import add_error_context
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.rules import ZonalRule, load_rule, save_rule
from RuleExplorerLib.exploration import get_rule_key
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.panel import rule_table
from RuleExplorerLib.panel.descriptions import describe_agreement
from RuleExplorerLib.panel.ranking import RankingSelector

TABLE_HEIGHT, DESCRIPTION_WIDTH = 270, 210


class RulesSection:
    """The table widget never sorts itself: `rows` is always in the displayed order."""

    def __init__(self, logic: RuleExplorerLogic) -> None:
        self.logic = logic
        self.rows: list[rule_table.Row] = []
        self._columns: list[rule_table.Column] = []
        self._sort_order: tuple[str, bool] | None = None
        """The title of the column that the user sorted by, and whether the order is descending."""
        self._rejected_rule: ZonalRule | None = None
        """A selected rule that needs an input which the case lacks. It can still be saved."""
        self._shown_rule: object = None
        self._shown_cohort: object = None
        self._table_key: object = None

        self.widget, form = widgets.create_section("Rules (click one to apply it)")
        self.ranking = RankingSelector(self._sort_by_metric)
        text = "Show only rules that agree with all annotations"
        self.agreeing_box = widgets.create_check_box(text, lambda _: logic.notify_changed())
        self.table = widgets.create_table(lambda _: self._apply_highlighted_rule(), height=TABLE_HEIGHT)
        self.table.itemSelectionChanged.connect(self._apply_highlighted_rule)
        self.table.wordWrap = False
        self.table.horizontalHeader().sectionClicked.connect(self._sort_by_column)
        self.undefined_label, self.message_label = widgets.create_label(), widgets.create_label()
        self.current_rule_label = widgets.create_label(line_count=3)
        tooltip = "Restore the rule that CombinerSeg had before you applied one here."
        self.restore_button = widgets.create_button("Restore original rule", self._restore_rule, tooltip)
        self.open_button = widgets.create_button("Open rule…", self._open_rule)
        self.save_button = widgets.create_button("Save rule…", self._save_rule)
        buttons = widgets.create_row(self.restore_button, self.open_button, self.save_button)
        widgets.add_rows(form, ("Metric:", self.ranking.layout), self.agreeing_box, self.table)
        widgets.add_rows(form, self.undefined_label, self.current_rule_label, buttons, self.message_label)

    def refresh_widgets(self) -> None:
        logic, rule = self.logic, self.logic.combiner.rule
        if (cohort := logic.cohort.report) is not self._shown_cohort:
            self._shown_cohort, self._sort_order = cohort, None
            if cohort:
                self.ranking.set_ranking(cohort.metric, cohort.area)
        if rule != self._shown_rule:
            self._shown_rule, self._rejected_rule = rule, None
            widgets.set_label_text(self.message_label, "")
        self.ranking.metric_box.enabled = self.ranking.area_box.enabled = logic.has_ground_truth
        self.agreeing_box.enabled = is_annotated = bool(logic.exploration and logic.exploration.is_annotated)
        self.restore_button.enabled = logic.original_choice is not None
        with widgets.block_signals(self.table):
            self._fill_table(only_agreeing=is_annotated and self.agreeing_box.checked)
            self._highlight_rule(self._rejected_rule or rule)
        self.current_rule_label.text = self._describe_current_rule(rule)

    def apply_rule(self, rule: ZonalRule) -> None:
        self._rejected_rule = rule
        with widgets.show_errors(self.message_label), add_error_context("Not applied"):
            self.logic.apply_rule(rule)
            self._rejected_rule = None
        self.logic.notify_changed()

    def _get_highlighted_rule(self) -> ZonalRule | None:
        index = widgets.get_selected_row(self.table)
        return None if index is None else self.rows[index].score.rule

    def _apply_highlighted_rule(self) -> None:
        """Keep the highlight and the current rule equal, whether a click, key or drag moved the highlight."""
        rule = self._get_highlighted_rule()
        if rule and rule != (self._rejected_rule or self.logic.combiner.rule):
            self.apply_rule(rule)
        else:
            self.refresh_widgets()

    def _fill_table(self, *, only_agreeing: bool) -> None:
        logic, metric, area = self.logic, self.ranking.metric, self.ranking.area
        key = logic.report, logic.exploration, metric, area, self._sort_order, only_agreeing
        if key == self._table_key:
            return
        self._table_key = key
        columns = self._columns = rule_table.create_columns(logic, metric, area)
        sort_column, descending = self._get_sort_column()
        rows = rule_table.create_rows(logic, only_agreeing=only_agreeing)
        self.rows, arrow = sort_column.sort_rows(rows, descending=descending), " ▼" if descending else " ▲"
        titles = [column.title + (arrow if column is sort_column else "") for column in columns]
        cells = [[column.format_cell(row) for column in columns] for row in self.rows]
        widgets.fill_table(self.table, titles, cells)
        description_index = columns.index(rule_table.DESCRIPTION)
        self.table.setColumnWidth(description_index, DESCRIPTION_WIDTH)
        for index, row in enumerate(self.rows):  # A tooltip is HTML.
            self.table.item(index, description_index).setToolTip(f"<p>{html.escape(row.score.words)}</p>")
        reasons = [
            f"{column.title} is undefined where {column.undefined_reason}."
            for column in columns
            if any(column.get_value(row) is None for row in rows)
        ]
        widgets.set_label_text(self.undefined_label, " ".join(reasons))

    def _get_sort_column(self) -> tuple[rule_table.Column, bool]:
        for column in self._columns:
            if self._sort_order and column.title == self._sort_order[0]:
                return column, self._sort_order[1]
        if rule_table.AGREEMENT in self._columns and not self.logic.shows_cohort:
            return rule_table.AGREEMENT, True
        return rule_table.RANK, False

    def _highlight_rule(self, rule: ZonalRule) -> None:
        """Select the rule's row without scrolling, which would move the table under the mouse."""
        if self._get_highlighted_rule() == rule:  # An earlier row may have the same key.
            return
        self.table.clearSelection()
        keys = [get_rule_key(row.score.rule) for row in self.rows]
        if get_rule_key(rule) in keys:
            self.table.autoScroll = False
            self.table.selectRow(keys.index(get_rule_key(rule)))
            self.table.autoScroll = True

    def _describe_current_rule(self, rule: ZonalRule) -> str:
        combiner, exploration = self.logic.combiner, self.logic.exploration
        sentences = [f"Current rule (threshold {rule.threshold:g}): {rule.words()}."]
        if exploration and (metrics := exploration.metrics.get(get_rule_key(rule))):
            sentences.append(describe_agreement(metrics))
        if combiner.status.is_error:
            sentences.append(combiner.status.text)
        if combiner.results.edited.node:
            sentences.append("CombinerSeg still reports your manually edited lesions.")
        return " ".join(filter(None, sentences))

    def _sort_by_metric(self) -> None:
        metric = METRICS[self.ranking.metric]
        self._sort_order = metric.title, metric.sign > 0
        self.logic.notify_changed()

    def _sort_by_column(self, index: int) -> None:
        column, (sort_column, descending) = self._columns[index], self._get_sort_column()
        self._sort_order = column.title, not descending if column is sort_column else column.higher_is_better
        self.refresh_widgets()

    def _restore_rule(self) -> None:
        self.logic.restore_rule()
        self.logic.notify_changed()

    def _open_rule(self) -> None:
        if path := qt.QFileDialog.getOpenFileName(self.widget, "Open rule", "", RULE_FILE_FILTER):
            with widgets.show_errors(self.message_label):
                self.apply_rule(load_rule(path))

    def _save_rule(self) -> None:
        if path := qt.QFileDialog.getSaveFileName(self.widget, "Save rule", "rule.json", RULE_FILE_FILTER):
            with widgets.show_errors(self.message_label):
                save_rule(self._rejected_rule or self.logic.combiner.rule, Path(path))
                widgets.set_label_text(self.message_label, f"Saved to {path}")
