"""Widget factories and helpers shared by the panels of both modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ctk
import qt

from CombinerSegLib.background_task import Status
from hypercombiner.data.modalities import CLINICAL_VALUES
from hypercombiner.errors import InputError

type Widget = Any

LINE_HEIGHT = 18
ERROR_STYLE = "color: #d9381e; font-weight: bold"
OPTION_CONTROLS = {
    "trust_kinds": 'Inputs > "I confirm the sequence type of each image"',
    "pet_registered": 'Inputs > "I confirm that the PET is registered to the MRI"',
    "t2w": "Inputs > T2W",
    "zones": "Inputs > Zones",
    "pet": "Inputs > PET",
    "ct": "Inputs > CT",
    **{name: f'Inputs > "{title}"' for name, (title, _) in CLINICAL_VALUES.items()},
    "model": "Run > Model",
    "register": "Alignment",
    "significance": "Clinical significance > Classifier",
    "radiomics": "Radiomics > Model",
    "include_trained": 'Cohort > "Include training patients"',
}
"""The control that sets each `InputError.option`."""


def format_error(error: InputError, message: str = "") -> str:
    """Return `message`, by default the error's own, followed by the control that can resolve the error."""
    message, control = message or str(error), OPTION_CONTROLS.get(error.option or "")
    return f"{message.removesuffix('.')}. See {control}." if control else message


def show_status(label: Widget, status: Status) -> None:
    text = format_error(status.error, status.text) if status.error else status.text
    set_label_text(label, text, is_error=status.is_error)


@contextmanager
def show_errors(label: Widget) -> Iterator[None]:
    """Clear `label`, and show an InputError in it instead of raising the error."""
    set_label_text(label, "")
    try:
        yield
    except InputError as error:
        show_status(label, Status.from_error(error))


@contextmanager
def block_signals(*widgets: Widget) -> Iterator[None]:
    were_blocked = [widget.blockSignals(True) for widget in widgets]
    try:
        yield
    finally:
        for widget, was_blocked in zip(widgets, were_blocked, strict=True):
            widget.blockSignals(was_blocked)


def set_property(widget: Widget, name: str, value: object) -> None:
    """Set a property without emitting signals. An equal value is skipped, which preserves typed text."""
    if getattr(widget, name) != value:
        with block_signals(widget):
            setattr(widget, name, value)


def create_section(title: str, *, collapsed: bool = False) -> tuple[Widget, Widget]:
    """Return a collapsible box and its form layout."""
    box = ctk.ctkCollapsibleButton()
    box.text = title
    form = qt.QFormLayout(box)
    box.collapsed = collapsed
    return box, form


def add_rows(form: Widget, *rows: Widget | tuple[str, Widget]) -> None:
    """Add widgets, layouts or (label, field) pairs to a form layout."""
    for row in rows:
        form.addRow(*row if isinstance(row, tuple) else [row])


def create_row(*widgets: Widget) -> Widget:
    layout = qt.QHBoxLayout()
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def create_label(text: str = "", *, line_count: int = 0) -> Widget:
    """Return a plain-text label, because patient, node and file names must not be parsed as HTML.

    It reserves the height of `line_count` lines, so that the controls below do not move during a drag.
    """
    label = qt.QLabel(text)
    label.textFormat, label.wordWrap = qt.Qt.PlainText, True
    if line_count:
        label.minimumHeight, label.alignment = line_count * LINE_HEIGHT, qt.Qt.AlignTop
    return label


def set_label_text(label: Widget, text: str, *, is_error: bool = False) -> None:
    """Set a label's text and style, and hide it while it is empty."""
    label.text, label.visible = text, bool(text)
    set_property(label, "styleSheet", ERROR_STYLE if is_error else "")


def create_button(text: str, on_clicked: Callable[[], object], tooltip: str = "") -> Widget:
    button = qt.QPushButton(text)
    button.toolTip = tooltip
    button.clicked.connect(lambda: on_clicked())
    return button


def create_check_box(text: str, on_toggled: Callable[[bool], object], tooltip: str = "") -> Widget:
    box = qt.QCheckBox(text)
    box.toolTip = tooltip
    box.toggled.connect(lambda checked: on_toggled(checked))
    return box


def create_slider(minimum: float, maximum: float, step: float, on_moved: Callable[[float], object]) -> Widget:
    slider = ctk.ctkSliderWidget()
    slider.decimals, slider.minimum, slider.maximum = 2, minimum, maximum
    slider.singleStep, slider.pageStep = step, 10 * step
    # Without rounding, the steps add up to 1e-17 instead of 0.
    slider.valueChanged.connect(lambda value: on_moved(round(value, 6)))
    return slider


def create_combo_box(on_selected: Callable[[int], object] = lambda _: None) -> Widget:
    """Return a combo box whose width does not depend on its items."""
    box = qt.QComboBox()
    box.sizeAdjustPolicy = qt.QComboBox.AdjustToMinimumContentsLengthWithIcon
    box.connect("currentIndexChanged(int)", lambda index: on_selected(index))
    return box


def set_combo_box_items(box: Widget, items: Sequence[str], index: int | None = None) -> None:
    """Set the items, if they differ, and the current index, without emitting signals."""
    with block_signals(box):
        if [box.itemText(row) for row in range(box.count)] != list(items):
            box.clear()
            box.addItems(list(items))
        if index is not None:
            box.currentIndex = index


def create_table(on_row_clicked: Callable[[int], None] | None = None, *, height: int = 150) -> Widget:
    """Return a read-only table. With `on_row_clicked`, it is a list of selectable rows of `height` pixels."""
    table = qt.QTableWidget()
    table.editTriggers = qt.QAbstractItemView.NoEditTriggers
    table.verticalHeader().defaultSectionSize, table.horizontalHeader().minimumSectionSize = 22, 18
    if on_row_clicked:
        table.selectionBehavior = qt.QAbstractItemView.SelectRows
        table.selectionMode = qt.QAbstractItemView.SingleSelection
        table.verticalHeader().visible = False
        table.setFixedHeight(height)
        table.cellClicked.connect(lambda row, _: on_row_clicked(row))
    return table


def get_selected_row(table: Widget) -> int | None:
    """Return the selected row, which arrow keys and drags also change without a click."""
    return next((int(item.row()) for item in table.selectedItems()), None)


def fill_table(table: Widget, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table.rowCount, table.columnCount = len(rows), len(header)
    table.setHorizontalHeaderLabels(list(header))
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            table.setItem(row, column, qt.QTableWidgetItem(cell))
    table.resizeColumnsToContents()
