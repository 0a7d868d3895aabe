"""Mocks of calls that wait for the user or leave the application. A test announces each in advance."""

import inspect
from collections import deque
from dataclasses import dataclass

import slicer
from PySide6 import QtCore, QtWidgets

from host import calls, error_log
from host.pythonqt import wrap_class

MESSAGE_FUNCTIONS = (
    "errorDisplay",
    "infoDisplay",
    "warningDisplay",
    "confirmOkCancelDisplay",
    "confirmYesNoDisplay",
)


@dataclass
class Dialog:
    kind: str
    text: str
    options: dict


shown = []
expected = deque()


def expect_dialog(kind, answer=None):
    """Announce the next dialog by its function's name. A callable `answer` receives the `Dialog`."""
    expected.append((kind, answer))


def show_dialog(kind, text, **options):
    shown.append(Dialog(kind, text, options))
    if not expected or expected[0][0] != kind:
        error_log.errors.append(f"unexpected {kind}: {text}")
        raise AssertionError(error_log.errors[-1])
    answer = expected.popleft()[1]
    return answer(shown[-1]) if callable(answer) else answer


def reset_dialogs():
    error_log.errors += [f"{kind} was expected, and never shown" for kind, _ in expected]
    expected.clear()
    shown.clear()


def install_dialogs(qt):
    for name in (*MESSAGE_FUNCTIONS, "confirmRetryCloseDisplay", "messageBox"):
        setattr(slicer.util, name, _mock_message_box(name, getattr(slicer.util, name)))
    qt.QFileDialog, qt.QDesktopServices = wrap_class(QFileDialog), wrap_class(QDesktopServices)


def _mock_message_box(name, original):
    def display_message(*arguments, **keywords):
        calls.record_call("slicer.util", name)
        options = inspect.signature(original).bind(*arguments, **keywords).arguments
        if not isinstance(text := options.pop("text"), str):
            raise TypeError(f"{name} needs text, not {text!r}")
        return show_dialog(name, text, **options.pop("kwargs", {}), **options)

    return display_message


def _mock_file_dialog(kind):
    """Return a mock that gives one string, empty on Cancel, as PythonQt does. PySide gives a pair."""

    def choose_path(
        parent: QtWidgets.QWidget | None = None, caption: str = "", directory: str = "", filter: str = ""
    ):
        return str(show_dialog(kind, caption, directory=directory, filter=filter) or "")

    return staticmethod(choose_path)


class QFileDialog:
    getOpenFileName = _mock_file_dialog("getOpenFileName")
    getSaveFileName = _mock_file_dialog("getSaveFileName")

    @staticmethod
    def getExistingDirectory(parent: QtWidgets.QWidget | None = None, caption: str = "", directory: str = ""):
        return str(show_dialog("getExistingDirectory", caption, directory=directory) or "")


class QDesktopServices:
    @staticmethod
    def openUrl(url: QtCore.QUrl):
        return show_dialog("openUrl", url.toString()) is not False
