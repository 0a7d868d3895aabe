"""An editable decision table, with its rule number."""

from collections.abc import Callable, Collection

import qt

from CombinerSegLib.panel import widgets as ui
from CombinerSegLib.panel.weight_sliders import format_input_label
from hypercombiner.data.modalities import MRI
from hypercombiner.rules import DecisionTable, Rule, enumerate_conditions
from hypercombiner.rules.editing import with_decision

NO_NUMBER = -1


class DecisionTableEditor:
    """One column per combination of negative and positive inputs, checked if it counts as a lesion."""

    def __init__(self, on_edited: Callable[[DecisionTable], None]) -> None:
        self.decisions, self._on_edited = DecisionTable.from_number(0), on_edited
        self._headings: list[str] = []
        self.table = ui.create_table()
        self.table.selectionMode = qt.QAbstractItemView.NoSelection
        self.table.horizontalHeader().visible = False
        self.table.horizontalHeader().setSectionResizeMode(qt.QHeaderView.Stretch)
        self.table.itemChanged.connect(self._toggle_decision)
        self.number_box = qt.QSpinBox()
        self.number_box.minimum, self.number_box.maximum = NO_NUMBER, 2**2 ** len(MRI) - 1
        self.number_box.specialValueText, self.number_box.keyboardTracking = "none", False
        self.number_box.toolTip = "Each number encodes one decision table over T2W, DWI and ADC."
        self.number_box.connect("valueChanged(int)", self._select_number)
        self.button_row = ui.create_row(ui.create_label("Rule number:"), self.number_box)
        self.widget = qt.QGroupBox()
        hint = ui.create_label("+ marks a positive input. Check the combinations that count as a lesion.")
        ui.add_rows(qt.QFormLayout(self.widget), hint, self.table, self.button_row)

    def show_rule(self, rule: Rule, threshold: float, available: Collection[str], scope: str) -> None:
        """Show the decisions that `rule` makes at `threshold`."""
        table = rule.acts_as(threshold)
        activity = "active" if isinstance(rule, DecisionTable) else "edit to activate"
        self.widget.title = f"Decision table, {scope}: {activity}"
        used = rule.used_inputs
        headings = [format_input_label(name, available, used=name in used) for name in table.modalities]
        with ui.block_signals(self.table, self.number_box):
            if len(headings) != len(self._headings):
                self._create_cells(len(headings))
            if headings != self._headings:
                self.table.setVerticalHeaderLabels([*headings, "Lesion"])
            for column, is_lesion in enumerate(table.decisions):
                item = self.table.item(len(headings), column)
                item.setCheckState(qt.Qt.Checked if is_lesion else qt.Qt.Unchecked)
            has_number = set(table.used_inputs) <= set(MRI)
            self.number_box.value = DecisionTable(MRI, table.corners(MRI)).number if has_number else NO_NUMBER
        self.decisions, self._headings = table, headings

    def _create_cells(self, input_count: int) -> None:
        self.table.rowCount, self.table.columnCount = input_count + 1, 2**input_count
        for column, states in enumerate(enumerate_conditions(input_count).tolist()):
            for row, text in enumerate([*("+" if state else "\N{MINUS SIGN}" for state in states), ""]):
                item = qt.QTableWidgetItem(text)
                item.setTextAlignment(qt.Qt.AlignCenter)
                item.setFlags(qt.Qt.ItemIsEnabled | (0 if text else qt.Qt.ItemIsUserCheckable))
                self.table.setItem(row, column, item)
        self.table.setFixedHeight(self.table.verticalHeader().length() + 4)

    def _toggle_decision(self, item: ui.Widget) -> None:
        self._on_edited(with_decision(self.decisions, item.column(), item.checkState() == qt.Qt.Checked))

    def _select_number(self, number: int) -> None:
        self._on_edited(self.decisions if number == NO_NUMBER else DecisionTable.from_number(number))
