"""Collect what Slicer would log and ignore: exceptions in callbacks, VTK errors and Qt warnings."""

import sys
import traceback

import vtk
from PySide6 import QtCore

errors = []


def install_handlers():
    # VTK and PySide both hand a callback's exception to this hook.
    sys.excepthook = lambda _, error, __: record_exception(error)

    @vtk.calldata_type(vtk.VTK_STRING)
    def on_error(_, __, text):
        errors.append(text)

    window = vtk.vtkStringOutputWindow()
    window.AddObserver(vtk.vtkCommand.ErrorEvent, on_error)
    vtk.vtkOutputWindow.SetInstance(window)
    QtCore.qInstallMessageHandler(_on_qt_message)


def record_exception(error):
    errors.append("".join(traceback.format_exception(error)))
    print(errors[-1], file=sys.stderr)


def take_errors():
    """Return and clear the errors, so that they no longer fail the test."""
    taken, errors[:] = list(errors), []
    return taken


def assert_no_errors():
    __tracebackhide__ = True
    if taken := take_errors():
        raise AssertionError("Slicer would have logged:\n" + "\n".join(taken))


def _on_qt_message(kind, _, text):
    is_platform_notice = text.startswith(("This plugin does not", "Detected locale", "QFont"))
    if kind not in (QtCore.QtMsgType.QtDebugMsg, QtCore.QtMsgType.QtInfoMsg) and not is_platform_notice:
        errors.append(f"Qt: {text}")
