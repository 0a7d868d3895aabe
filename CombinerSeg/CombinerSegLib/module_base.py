"""Code shared by the entry files of CombinerSeg and RuleExplorer."""

from typing import Any

from slicer.ScriptedLoadableModule import ScriptedLoadableModuleWidget

RESEARCH_NOTICE = "Research software. Not for clinical use."


def set_module_metadata(module: Any, title: str, dependencies: list[str], help_text: str) -> None:
    module.title, module.dependencies = title, dependencies
    module.categories = ["Segmentation"]
    module.contributors = ["The HyperCombiner developers"]
    module.helpText = f"{help_text} {RESEARCH_NOTICE}"
    module.acknowledgementText = (
        "The bundled models were trained on PROSTATEx, with masks by Cuocolo et al. and from PI-CAI. "
        "The zone and radiomics models are for non-commercial use only."
    )


class PanelWidget(ScriptedLoadableModuleWidget):
    """Forward Slicer's widget hooks to the object that `create_panel` returns."""

    def create_panel(self) -> Any:
        raise NotImplementedError

    def setup(self) -> None:
        super().setup()
        self.panel = self.create_panel()
        self.layout.addWidget(self.panel.widget)
        self.layout.addStretch(1)

    def enter(self) -> None:
        self.panel.enter()

    def exit(self) -> None:
        self.panel.exit()

    def cleanup(self) -> None:
        self.panel.close()
