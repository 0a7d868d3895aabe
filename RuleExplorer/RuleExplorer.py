"""The module's entry file. 3D Slicer runs it at start-up, so slow imports are deferred until first use."""

import sys
from pathlib import Path
from typing import Any, override

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule

# In a clone each module has its own directory, and Slicer may run this file before CombinerSeg's.
sys.path.append(str(Path(__file__).resolve().parents[1] / "CombinerSeg"))

from CombinerSegLib.module_base import PanelWidget, set_module_metadata


class RuleExplorer(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        help_text = (
            "Compares all combination rules, on the case that is open in CombinerSeg or on a cohort with "
            "ground-truth lesions. Click a rule to apply it."
        )
        set_module_metadata(parent, "RuleExplorer", ["CombinerSeg"], help_text)


class RuleExplorerWidget(PanelWidget):
    @override
    def create_panel(self) -> Any:
        from RuleExplorerLib.logic import RuleExplorerLogic
        from RuleExplorerLib.panel.panel import Panel

        self.logic = RuleExplorerLogic(slicer.util.getModuleLogic("CombinerSeg"))
        return Panel(self.logic)
