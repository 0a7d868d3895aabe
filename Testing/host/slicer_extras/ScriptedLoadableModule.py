"""`slicer.ScriptedLoadableModule`: the four base classes of a scripted module."""

import sys
import unittest
from pathlib import Path

import slicer

from host import calls

__all__ = [
    "ScriptedLoadableModule",
    "ScriptedLoadableModuleLogic",
    "ScriptedLoadableModuleTest",
    "ScriptedLoadableModuleWidget",
]


class ScriptedLoadableModule:
    def __init__(self, parent):
        calls.record_call("ScriptedLoadableModule", "__init__")
        self.parent, self.moduleName = parent, type(self).__name__
        slicer.selfTests[self.moduleName] = self.runTest

    def runTest(self, msec=100, **options):
        getattr(sys.modules[self.__module__], f"{self.moduleName}Test")().runTest(**options)


class ScriptedLoadableModuleWidget:
    def __init__(self, parent):
        self.parent, self.layout = parent, parent.layout()
        self.moduleName = type(self).__name__.removesuffix("Widget")

    def resourcePath(self, filename):
        calls.record_call("ScriptedLoadableModuleWidget", "resourcePath")
        return str(Path(slicer.util.modulePath(self.moduleName)).parent / "Resources" / filename)

    def setup(self):
        calls.record_call("ScriptedLoadableModuleWidget", "setup")

    def cleanup(self):
        pass


class ScriptedLoadableModuleLogic:
    def __init__(self, parent=None):
        calls.record_call("ScriptedLoadableModuleLogic", "__init__")
        self.moduleName = type(self).__name__.removesuffix("Logic")

    def getParameterNode(self):
        calls.record_call("ScriptedLoadableModuleLogic", "getParameterNode")
        node = slicer.mrmlScene.GetSingletonNode(self.moduleName, "vtkMRMLScriptedModuleNode")
        if not node:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(self.moduleName)
            node.SetName(slicer.mrmlScene.GenerateUniqueName(self.moduleName))
            node.SetAttribute("ModuleName", self.moduleName)
            node = slicer.mrmlScene.AddNode(node)
        if node.GetAttribute("ModuleName") != self.moduleName:  # Closing the scene removes it.
            node.SetAttribute("ModuleName", self.moduleName)
        return node


class ScriptedLoadableModuleTest(unittest.TestCase):
    def delayDisplay(self, message, requestedDelay=None, msec=None):
        calls.record_call("ScriptedLoadableModuleTest", "delayDisplay")
        slicer.app.processEvents()
