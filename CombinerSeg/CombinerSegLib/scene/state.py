"""The module's persistent state. It is stored in the parameter node, so it is saved with the scene.

Parameter keys and node roles are a stored format. The keys are:

    model, radiomics, register, significance, smooth    fields of InferenceConfig
    pet_registered, trust_kinds                         the user's confirmations
    as_stored                                           whether to compute no diffusion images
    values                                              clinical values
    rule, threshold, per_zone                           the selected rule
    overlay, opacity, zones_hidden                      display settings
    survey, result, scores                              the CaseSummary, the Result and its scores
    signatures                                          of the inputs that the result was computed from
    as_read                                             how each derived image differs from its input
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import slicer

from hypercombiner.data.modalities import IMAGES, MODALITIES
from hypercombiner.errors import InputError
from hypercombiner.rules import RuleChoice, ZonalRule, deserialize_rule, serialize_rule

FORMAT_VERSION = 1
INPUT_ROLES = (*IMAGES, "zones", "ct")
RESULT_ATTRIBUTE = "CombinerSeg.Result"
"""The node attribute that marks an output of this module."""

type Node = Any
type Nodes = Mapping[str, Node]
"""Input nodes by role. Absent inputs are omitted."""


class ReadOnlySceneError(InputError):
    """The scene has a newer format or an invalid rule, and must not be modified."""


class SceneState:
    """JSON values by key, and node references by role. References survive renaming and new node IDs."""

    def __init__(self, get_parameter_node: Callable[[], Node]) -> None:
        self.get_parameter_node = get_parameter_node
        self.error = ""
        """The reason why the scene is read-only, as found by `validate_parameters`."""

    def __getitem__(self, key: str) -> Any:
        return json.loads(self.get_parameter_node().GetParameter(key) or "null")

    def __setitem__(self, key: str, value: Any) -> None:
        self.check_writable()
        node = self.get_parameter_node()
        node.SetParameter("format_version", node.GetParameter("format_version") or str(FORMAT_VERSION))
        node.SetParameter(key, json.dumps(value))

    def validate_parameters(self) -> None:
        self.error = ""
        try:
            if self["format_version"] in (None, FORMAT_VERSION):
                self.rule_choice.resolve_rule(MODALITIES, 0.5)
            else:
                self.error = "This scene was saved by a newer HyperCombiner. Update it, or close the scene."
        except (InputError, TypeError, ValueError) as error:
            self.error = f"The rule stored in this scene is invalid ({error}). Close the scene."

    def check_writable(self) -> None:
        if self.error:
            raise ReadOnlySceneError(self.error)

    def get_node(self, role: str) -> Node | None:
        return self.get_parameter_node().GetNodeReference(role)

    def set_node(self, role: str, node: Node | None) -> None:
        self.check_writable()
        self.get_parameter_node().SetNodeReferenceID(role, node.GetID() if node else None)

    def create_node(self, role: str, class_name: str, name: str) -> Node:
        """Create a result node under the first input's study in the subject hierarchy."""
        node = slicer.mrmlScene.AddNewNodeByClass(class_name, slicer.mrmlScene.GenerateUniqueName(name))
        node.SetAttribute(RESULT_ATTRIBUTE, role)
        self.set_node(role, node)
        hierarchy = slicer.vtkMRMLSubjectHierarchyNode.GetSubjectHierarchyNode(slicer.mrmlScene)
        if item := hierarchy.GetItemByDataNode(next(iter(self.inputs.values()))):
            hierarchy.CreateItem(hierarchy.GetItemParent(item), node)
        return node

    def remove_node(self, role: str) -> None:
        """Delete a result node, unless it has become an input."""
        if node := self.get_node(role):
            self.set_node(role, None)
            if node not in self.inputs.values():
                slicer.mrmlScene.RemoveNode(node)

    @property
    def inputs(self) -> dict[str, Node]:
        return {role: node for role in INPUT_ROLES if (node := self.get_node(role))}

    @inputs.setter
    def inputs(self, nodes: Nodes) -> None:
        for role in INPUT_ROLES:
            self.set_node(role, nodes.get(role))

    @property
    def rule_choice(self) -> RuleChoice:
        rule = self["rule"]
        return RuleChoice(deserialize_rule(rule) if isinstance(rule, dict) else rule, self["threshold"])

    @rule_choice.setter
    def rule_choice(self, choice: RuleChoice) -> None:
        self["rule"] = serialize_rule(choice.rule) if isinstance(choice.rule, ZonalRule) else choice.rule
        self["threshold"] = choice.threshold


def list_result_segmentations() -> list[Node]:
    nodes = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    return [node for node in nodes if node.GetAttribute(RESULT_ATTRIBUTE)]
