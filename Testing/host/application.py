"""Start the host: extend slicer-core's `slicer` to match the application's, and add `qt` and `ctk`."""

import atexit
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path

import slicer
import vtk
from PySide6 import QtCore, QtGui, QtWidgets

from host import calls, ctk_widgets, dialogs, dicom, error_log, modules
from host.layout_manager import qMRMLLayoutManager
from host.node_selector import qMRMLNodeComboBox
from host.pythonqt import NEWER_THAN_QT5, unwrap_value, wrap_class, wrap_slot, wrap_value

# Like the real launcher, it runs the interpreter as its own child, and reports a crash as status 1.
LAUNCHER = """#!/bin/sh
"{python}" "$@"
status=$?
[ $status -le 128 ] || {{ echo "error: [{python}] exit abnormally" >&2; exit 1; }}
exit $status
"""
WINDOWS_LAUNCHER = "PythonSlicer.bat", '@"{python}" %*\n'
# These are Slicer's own code, but they act on the stand-in application, so their use is recorded.
RECORDED_UTILITIES = (
    "selectModule",
    "getModuleLogic",
    "getModuleWidget",
    "mainWindow",
    "createProgressDialog",
)


class qSlicerApplication(QtWidgets.QApplication):
    startupCompleted = QtCore.Signal()

    temporaryPath = QtCore.Property(str, lambda self: str(self._directory))
    majorVersion = QtCore.Property(int, lambda _: 5)
    minorVersion = QtCore.Property(int, lambda _: 12)

    def __init__(self, directory, main_window):
        super().__init__(["Slicer", "-platform", "offscreen"])
        self._directory, self._pause_count, self._mouse_buttons = directory, 0, QtCore.Qt.NoButton
        self._logic = _create_application_logic(directory)
        self._modules = modules.qSlicerModuleManager(self._logic)
        self._logic.SetColorLogic(slicer.modules.colors.logic())
        slicer.modules.colors.logic().AddDefaultColorNodes()
        self._window = modules.qSlicerMainWindow() if main_window else None
        self._layouts = qMRMLLayoutManager(self._logic) if main_window else None

    def applicationLogic(self):
        return self._logic

    def layoutManager(self):
        return self._layouts

    def moduleManager(self):
        return self._modules

    def mrmlScene(self):
        return slicer.mrmlScene

    def testingEnabled(self):
        return False

    def pauseRender(self):
        self._pause_count += 1

    def resumeRender(self):
        if not self._pause_count:
            raise RuntimeError("resumeRender without pauseRender")
        self._pause_count -= 1


def start_application(main_window=True):
    if hasattr(slicer, "app"):
        return
    directory = Path(tempfile.mkdtemp(prefix="slicer-host-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    _patch_slicer_package()
    sys.modules["qt"], sys.modules["ctk"] = _create_qt_module(), _create_ctk_module()
    dialogs.install_dialogs(sys.modules["qt"])
    error_log.install_handlers()
    vtk.vtkLogger.SetStderrVerbosity(vtk.vtkLogger.VERBOSITY_OFF)
    slicer.app = wrap_value(qSlicerApplication(directory, main_window))
    error_log.take_errors()  # slicer-core has none of the application's shared files, and logs that.
    vtk.vtkLogger.SetStderrVerbosity(vtk.vtkLogger.VERBOSITY_WARNING)

    name, text = WINDOWS_LAUNCHER if sys.platform == "win32" else ("PythonSlicer", LAUNCHER)
    (launcher := directory / name).write_text(text.format(python=sys.executable))
    launcher.chmod(0o755)
    os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"


def get_application():
    return unwrap_value(slicer.app)


def _patch_slicer_package():
    for name in [name for name in vars(slicer.util) if name in vars(slicer) and not name.startswith("_")]:
        delattr(slicer, name)  # slicer-core copies `util` into `slicer`.
    del slicer.util.LazyImport
    slicer.__path__.append(str(Path(__file__).with_name("slicer_extras")))
    slicer.modules, slicer.selfTests = types.ModuleType("slicer.modules"), {}
    slicer.qMRMLNodeComboBox = wrap_class(qMRMLNodeComboBox)
    slicer.qSlicerScriptedLoadableModule = wrap_class(modules.qSlicerScriptedLoadableModule)
    slicer.qSlicerScriptedLoadableModuleWidget = wrap_class(modules.qSlicerScriptedLoadableModuleWidget)
    for name in RECORDED_UTILITIES:
        setattr(slicer.util, name, _record_calls(name, getattr(slicer.util, name)))


def _record_calls(name, function):
    def call_and_record(*arguments, **keywords):
        calls.record_call("slicer.util", name)
        return function(*arguments, **keywords)

    return call_and_record


def _create_application_logic(directory):
    scene = slicer.mrmlScene = slicer.vtkMRMLScene()
    cache, manager = slicer.vtkCacheManager(), slicer.vtkDataIOManager()
    cache.SetRemoteCacheDirectory(str(directory / "cache"))
    manager.SetCacheManager(cache)
    scene.SetCacheManager(cache)
    scene.SetDataIOManager(manager)
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene, True)
    logic = slicer.vtkSlicerApplicationLogic()
    logic.SetTemporaryPath(str(directory))
    logic.SetMRMLScene(scene)
    logic.SetSliceLogics(vtk.vtkCollection())
    logic.SetViewLogics(vtk.vtkCollection())
    crosshair = slicer.vtkMRMLCrosshairNode()
    crosshair.SetCrosshairName("default")
    scene.AddNode(crosshair)
    scene.AddObserver(scene.NodeAboutToBeRemovedEvent, _remove_from_hierarchy)
    return logic


@vtk.calldata_type(vtk.VTK_OBJECT)
def _remove_from_hierarchy(scene, _, node):
    """Remove a deleted node from the subject hierarchy, as the application's plugin logic does."""
    if not (scene.IsClosing() or node.IsA("vtkMRMLSubjectHierarchyNode")):
        hierarchy = scene.GetFirstNodeByClass("vtkMRMLSubjectHierarchyNode")
        if hierarchy and (item := hierarchy.GetItemByDataNode(node)):
            hierarchy.RemoveItem(item, False, False)


def _create_qt_module():
    qt = types.ModuleType("qt")
    for name in NEWER_THAN_QT5:
        module = next(module for module in (QtCore, QtGui, QtWidgets) if hasattr(module, name))
        setattr(qt, name, wrap_class(getattr(module, name)))

    def start_single_shot(milliseconds, slot):
        calls.record_call("QTimer", "singleShot")
        QtCore.QTimer.singleShot(milliseconds, wrap_slot(slot, 0))

    def get_mouse_buttons():
        calls.record_call("QGuiApplication", "mouseButtons")
        return wrap_value(get_application()._mouse_buttons)

    # Only on the class: on an instance, `singleShot` is the property.
    qt.QTimer._statics = {"singleShot": start_single_shot}
    qt.QApplication._statics = {"mouseButtons": get_mouse_buttons}
    return qt


def _create_ctk_module():
    ctk = types.ModuleType("ctk")
    ctk.ctkSliderWidget = wrap_class(ctk_widgets.ctkSliderWidget)
    ctk.ctkCollapsibleButton = wrap_class(ctk_widgets.ctkCollapsibleButton)
    ctk.ctkDICOMIndexer = dicom.Indexer
    return ctk
