"""`slicer.modules`: the built-in modules' real logics, and scripted modules as Slicer loads them."""

import importlib.util
import sys
from pathlib import Path

import slicer
from PySide6 import QtCore, QtWidgets

from host.pythonqt import define_property, wrap_value

LOGICS = {
    "Colors": "vtkSlicerColorLogic",
    "Terminologies": "vtkSlicerTerminologiesModuleLogic",
    "SubjectHierarchy": "vtkSlicerSubjectHierarchyModuleLogic",
    "Volumes": "vtkSlicerVolumesLogic",
    "Transforms": "vtkSlicerTransformLogic",
    "Models": "vtkSlicerModelsLogic",
    "Segmentations": "vtkSlicerSegmentationsModuleLogic",
    "Sequences": "vtkSlicerSequencesLogic",
    "Markups": "vtkSlicerMarkupsLogic",
    "Tables": "vtkSlicerTablesLogic",
    "Plots": "vtkSlicerPlotsLogic",
}
WITHOUT_LOGIC = ("Data", "DICOM", "SegmentEditor", "Welcome")


class qSlicerAbstractCoreModule(QtCore.QObject):
    name = QtCore.Property(str, lambda self: self._name)

    def __init__(self, name, logic=None):
        super().__init__()
        self._name, self._logic = name, logic

    def logic(self):
        return self._logic


class qSlicerScriptedLoadableModule(qSlicerAbstractCoreModule):
    path = QtCore.Property(str, lambda self: str(self._path))
    title = define_property(str, "")
    categories = define_property("QStringList", [])
    dependencies = define_property("QStringList", [])
    contributors = define_property("QStringList", [])
    helpText = define_property(str, "")
    acknowledgementText = define_property(str, "")
    hidden = define_property(bool, False)

    def __init__(self, path):
        super().__init__(path.stem)
        self._path, self._widget = path, None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(self.name, path)
        self._source = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._source)
        self._instance = getattr(self._source, self.name)(wrap_value(self))

    def widgetRepresentation(self):
        if not self._widget:
            self._widget = qSlicerScriptedLoadableModuleWidget(getattr(self._source, f"{self.name}Widget"))
            self._widget.self().setup()
        return self._widget


class qSlicerScriptedLoadableModuleWidget(QtWidgets.QWidget):
    def __init__(self, scripted_class):
        super().__init__()
        QtWidgets.QVBoxLayout(self)
        self._scripted = scripted_class(wrap_value(self))

    def self(self):
        return self._scripted


class qSlicerModuleManager(QtCore.QObject):
    def __init__(self, application_logic):
        super().__init__()
        self._modules = {}
        for name, class_name in LOGICS.items():
            logic = getattr(slicer, class_name)()
            logic.SetMRMLApplicationLogic(application_logic)
            application_logic.SetModuleLogic(name, logic)
            logic.SetMRMLScene(slicer.mrmlScene)
            self._add_module(qSlicerAbstractCoreModule(name, logic))
        for name in WITHOUT_LOGIC:
            self._add_module(qSlicerAbstractCoreModule(name))

    def module(self, name: str):
        return self._modules.get(name)

    def _add_module(self, module):
        self._modules[module.name] = module
        setattr(slicer.modules, module.name.lower(), wrap_value(module))

    def _load_module(self, directory, name):
        module = qSlicerScriptedLoadableModule(Path(directory).resolve() / f"{name}.py")
        if unknown := set(module.dependencies) - self._modules.keys():
            raise LookupError(f"{name} depends on unknown modules: {sorted(unknown)}")
        self._add_module(module)
        return module

    def _unload_scripted(self):
        for name, module in list(self._modules.items()):
            if isinstance(module, qSlicerScriptedLoadableModule):
                del self._modules[name]
                delattr(slicer.modules, name.lower())
                if module._widget:
                    module._widget.self().cleanup()
                    module._widget.deleteLater()


class qSlicerModuleSelectorToolBar(QtCore.QObject):
    selectedModule = QtCore.Property(str, lambda self: self._name)

    def __init__(self, panel):
        super().__init__()
        self._panel, self._name, self._widget = panel, "Welcome", None

    def selectModule(self, name: str):
        module = slicer.util.getModule(name)._qt
        if name == self._name:
            return
        if self._widget:
            self._call_hook("exit")
            self._widget.hide()
        self._name, self._widget = name, None
        if isinstance(module, qSlicerScriptedLoadableModule):
            self._widget = module.widgetRepresentation()
            self._panel.addWidget(self._widget)
            self._widget.show()
            self._call_hook("enter")

    def _call_hook(self, name):
        getattr(self._widget.self(), name, lambda: None)()


class qSlicerMainWindow(QtWidgets.QScrollArea):
    def __init__(self):
        super().__init__()
        self.setObjectName("qSlicerMainWindow")
        self.setWidget(QtWidgets.QWidget())
        self.setWidgetResizable(True)
        self._selector = qSlicerModuleSelectorToolBar(QtWidgets.QVBoxLayout(self.widget()))
        self.resize(560, 900)
        self.show()

    def moduleSelector(self):
        return self._selector
