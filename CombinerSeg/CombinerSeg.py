"""The module's entry file. 3D Slicer runs it at start-up, so slow imports are deferred until first use."""

import sys
from pathlib import Path
from typing import Any, override

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleTest

# Slicer appends this directory to sys.path, so a pip-installed engine would shadow the bundled one.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from CombinerSegLib.module_base import PanelWidget, set_module_metadata
from CombinerSegLib.scene.layouts import register_layouts


def __getattr__(name: str) -> Any:
    """Provide `from CombinerSeg import CombinerSegLogic` without importing the engine at start-up."""
    if name != "CombinerSegLogic":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from CombinerSegLib.logic import CombinerSegLogic

    return CombinerSegLogic


class CombinerSeg(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        help_text = (
            "Localises prostate lesions on T2W, DWI, ADC and PET. A network processes each image separately, "
            "and an editable rule combines their evidence."
        )
        set_module_metadata(parent, "CombinerSeg", ["Segmentations", "Sequences", "Volumes"], help_text)
        # A saved scene may select one of the layouts before the module has been opened.
        slicer.app.connect("startupCompleted()", register_layouts)


class CombinerSegWidget(PanelWidget):
    @override
    def create_panel(self) -> Any:
        from CombinerSegLib.logic import CombinerSegLogic
        from CombinerSegLib.panel.panel import Panel

        self.logic = CombinerSegLogic()  # `slicer.util.getModuleLogic` returns this attribute.
        return Panel(self.logic)


class CombinerSegTest(ScriptedLoadableModuleTest):
    def runTest(self) -> None:
        """Close the scene, and test the panel on the phantom."""
        from CombinerSegLib.self_test import run_self_test

        slicer.util.selectModule("CombinerSeg")
        run_self_test(slicer.util.getModuleWidget("CombinerSeg").panel, self.delayDisplay)
