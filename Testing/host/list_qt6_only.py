"""Write `qt6_only.json` by comparing PySide6 with PyQt5 5.15: `list_qt6_only.py PYQT5_DIRECTORY`."""

import enum
import importlib
import json
import subprocess
import sys
from pathlib import Path

CLASSES = """
Qt QAbstractButton QAbstractItemView QAbstractScrollArea QAbstractSlider QAbstractSpinBox QAction QApplication
QBoxLayout QBrush QButtonGroup QByteArray QCheckBox QColor QComboBox QCoreApplication QCursor QDialog
QDoubleSpinBox QFont QFontMetrics QFormLayout QFrame QGridLayout QGroupBox QGuiApplication QHBoxLayout
QHeaderView QIcon QItemSelectionModel QLabel QLayout QLayoutItem QLineEdit QListView QListWidget
QListWidgetItem QMenu QModelIndex QObject QPalette QPixmap QPlainTextEdit QPoint QProcess QProgressBar
QProgressDialog QPushButton QRadioButton QRect QScrollArea QScrollBar QSize QSizePolicy QSlider QSpinBox
QStackedWidget QTabWidget QTableView QTableWidget QTableWidgetItem QTextBrowser QTextEdit QTimer QToolButton
QUrl QVBoxLayout QWidget
"""


def list_members(binding):
    modules = [importlib.import_module(f"{binding}.{name}") for name in ("QtCore", "QtGui", "QtWidgets")]
    members = {}
    for name in CLASSES.split():
        cls = next(getattr(module, name) for module in modules if hasattr(module, name))
        names = members[name] = [member for member in dir(cls) if not member.startswith("_")]
        for nested in [getattr(cls, member) for member in names]:
            if isinstance(nested, enum.EnumType):
                names += nested.__members__
        if meta := getattr(cls, "staticMetaObject", None):
            names += [meta.property(index).name() for index in range(meta.propertyCount())]
    return members, modules


def main(pyqt5_directory):
    old = json.loads(subprocess.check_output([sys.executable, __file__], env={"PYTHONPATH": pyqt5_directory}))
    new, modules = list_members("PySide6")
    extra = {name: set(new[name]) - set(old[name]) for name in new}
    table = {}
    for name in new:
        cls = next(getattr(module, name) for module in modules if hasattr(module, name))
        inherited = set().union(*(extra.get(base.__name__, ()) for base in cls.__mro__[1:]))
        table[name] = " ".join(sorted(extra[name] - inherited))
    Path(__file__).with_name("qt6_only.json").write_text(json.dumps(table, indent=0) + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:  # The two versions of Qt cannot share a process.
        print(json.dumps(list_members("PyQt5")[0]))
