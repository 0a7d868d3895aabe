"""Simulated user actions. Each rejects a widget that is disabled or hidden."""

import time

import slicer
from PySide6 import QtCore, QtGui, QtTest

from host import dialogs, error_log
from host.application import get_application
from host.pythonqt import unwrap_value


def load_module(directory, name):
    module = get_application()._modules._load_module(directory, name)
    get_application().startupCompleted.emit()
    if not get_application()._window:
        return module._instance, None
    slicer.util.selectModule(name)
    error_log.assert_no_errors()
    return module._instance, module.widgetRepresentation().self()


def wait_until(predicate, timeout=60):
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while error_log.assert_no_errors() or not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {timeout} s")
        run_event_loop(0.002)


def run_event_loop(seconds):
    loop = QtCore.QEventLoop()
    QtCore.QTimer.singleShot(round(1000 * seconds), loop.quit)
    loop.exec()


def click_button(button):
    _require_interactive(button).click()
    error_log.assert_no_errors()


def drag_slider(slider, values, after_each=None):
    slider = _require_interactive(slider)
    get_application()._mouse_buttons = QtCore.Qt.LeftButton
    slider._press_handle()
    try:
        for value in values:
            slider._move_handle(round(float(value) / slider.singleStep) * slider.singleStep)
            get_application().processEvents()
            error_log.assert_no_errors()
            if after_each:
                after_each()
    finally:
        get_application()._mouse_buttons = QtCore.Qt.NoButton
        slider._release_handle()
    error_log.assert_no_errors()


def select_item(selector, item):
    selector = _require_interactive(selector)
    if is_node_selector := hasattr(selector, "nodeActivated"):
        box, index = selector._box, selector._box.findData(item.GetID() if item else "")
    else:
        box, index = selector, selector.findText(item) if isinstance(item, str) else item
    if not 0 <= index < box.count():
        raise LookupError(f"{item!r} is not among the items")
    box.setCurrentIndex(index)
    if is_node_selector:
        selector.nodeActivated.emit(item)
    else:
        box.activated.emit(index)
    error_log.assert_no_errors()


def click_cell(table, row, column):
    table = _require_interactive(table)
    table.scrollTo(index := table.model().index(row, column))
    cell = table.visualRect(index)
    has_check_box = index.data(QtCore.Qt.CheckStateRole) is not None
    point = QtCore.QPoint(cell.left() + 9, cell.center().y()) if has_check_box else cell.center()
    QtTest.QTest.mouseClick(table.viewport(), QtCore.Qt.LeftButton, pos=point)
    error_log.assert_no_errors()


def press_key(widget, name):
    QtTest.QTest.keyClick(_require_interactive(widget), getattr(QtCore.Qt, f"Key_{name}"))
    error_log.assert_no_errors()


def click_at(widget, x, y):
    """Move the cursor to (x, y), in pixels from the widget's top left, and click."""
    widget, point = _require_interactive(widget), QtCore.QPoint(round(x), round(y))
    QtGui.QCursor.setPos(widget.mapToGlobal(point))
    QtTest.QTest.mouseClick(widget, QtCore.Qt.LeftButton, pos=point)
    error_log.assert_no_errors()


def click_header(table, column):
    header = _require_interactive(table).horizontalHeader()
    header.parent().horizontalScrollBar().setValue(column)
    point = QtCore.QPoint(header.sectionViewportPosition(column) + 12, header.height() // 2)
    QtTest.QTest.mouseClick(header.viewport(), QtCore.Qt.LeftButton, pos=point)
    error_log.assert_no_errors()


def move_cursor(ras):
    crosshair = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLCrosshairNode")
    if ras is None:
        crosshair.SetCursorPositionInvalid()
    else:
        crosshair.SetCursorPositionRAS([float(x) for x in ras])
    error_log.assert_no_errors()


def save_scene(path):
    assert slicer.mrmlScene.WriteToMRB(str(path)), f"could not save {path}"
    error_log.assert_no_errors()


def close_scene():
    slicer.mrmlScene.Clear(False)
    error_log.assert_no_errors()


def open_scene(path, clear=True):
    assert slicer.mrmlScene.ReadFromMRB(str(path), clear), f"could not open {path}"
    # Slicer logs this for every saved oblique view, and then restores it from its matrix.
    error_log.errors[:] = [
        error for error in error_log.errors if "orientation preset name: Reformat" not in error
    ]
    error_log.assert_no_errors()


def reset_application():
    """Unload the scripted modules, close the scene, and fail on any error that was logged."""
    __tracebackhide__ = True
    app = get_application()
    try:
        if app._window:
            slicer.util.selectModule("Welcome")
    finally:
        app._modules._unload_scripted()
        slicer.app.startupCompleted.disconnect()
        app.sendPostedEvents(None, QtCore.QEvent.DeferredDelete)
        slicer.mrmlScene.Clear(False)
        for node in slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode"):
            slicer.mrmlScene.RemoveNode(node)
        if app._window:
            app._layouts.setLayout(slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView)
        if app._pause_count:
            app._pause_count = 0
            error_log.errors.append("rendering was left paused")
        dialogs.reset_dialogs()
    error_log.assert_no_errors()


def _require_interactive(widget):
    widget = unwrap_value(widget)
    is_visible = widget.isWindow() or widget.isVisibleTo(widget.window())
    assert widget.isEnabled(), "the widget is disabled"
    assert is_visible, "the widget is hidden"
    return widget
