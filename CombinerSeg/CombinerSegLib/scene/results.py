"""Storage of a result as ordinary scene nodes."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from CombinerSegLib.scene import maps
from CombinerSegLib.scene.derived_images import remove_derived_images
from CombinerSegLib.scene.edits import EditedLesions
from CombinerSegLib.scene.lesion_table import TABLE, write_lesion_table
from CombinerSegLib.scene.scores import ScoreCache
from CombinerSegLib.scene.segmentations import ResultSegmentation, SegmentStyle
from CombinerSegLib.scene.signatures import Signature
from CombinerSegLib.scene.state import Node, SceneState, list_result_segmentations
from hypercombiner.errors import InputError
from hypercombiner.inference.case_summary import CaseSummary, pack_array, unpack_array
from hypercombiner.inference.result import Result
from hypercombiner.rules import deserialize_rule, serialize_rule
from hypercombiner.significance.scores import Score

LESION_SEGMENTS = [SegmentStyle("Lesions", (1.0, 0.27, 0.23))]
ZONE_SEGMENTS = [
    SegmentStyle("Peripheral zone", (1.0, 0.84, 0.04), opacity_3d=0.2),
    SegmentStyle("Transition zone", (0.35, 0.78, 0.98), opacity_3d=0.2),
]


class SceneResults:
    """The result nodes of the current case.

    `show_result` is fast enough for a slider drag, and `update_reported_result` does the slower work.
    `on_modified` is called when a segmentation may have been edited.
    """

    summary: CaseSummary | None = None
    rule_result: Result | None = None
    """The result of the rule, without manual edits."""
    reported_result: Result | None = None
    """The result for the table and the export: scored, and with the edited lesions if those are in use."""
    edited_zones: Node | None = None

    def __init__(self, state: SceneState, on_modified: Callable[[], None]) -> None:
        self.state, self.scores, self.edited = state, ScoreCache(state), EditedLesions(on_modified)
        self.lesions = ResultSegmentation(state, "lesions", LESION_SEGMENTS, on_modified, self._adopt_lesions)
        self.zones = ResultSegmentation(state, "zones", ZONE_SEGMENTS, on_modified, self._adopt_zones)
        self._surfaces_dirty = False

    def begin_case(self, summary: CaseSummary, signatures: dict[str, Signature]) -> None:
        """Store a case. `signatures` has the keys `inputs` (all inputs) and `image` (the first only)."""
        fields = summary.to_json()
        # A restored summary is serialised again, because an earlier release stored fewer keys.
        previous_fields = self.summary.to_json() if self.summary else self.state["survey"]
        # A case that is encoded again keeps its nodes, and so their names and colours.
        if json.dumps(fields) != json.dumps(previous_fields):
            self.remove_results()
        self.summary = summary
        self.state["survey"], self.state["signatures"] = fields, signatures
        self.edited.set_image(signatures["image"])

    def show_result(self, result: Result) -> None:
        assert self.summary
        if not self.zones.node:
            self.zones.write_labels(self.summary.region.zones, self.summary.grid)
            self._hide_other_segmentations()
        self._write_lesions(result, self.summary)
        maps.write_maps(self.state, result)
        self.rule_result = result
        self.state["result"] = {
            "rule": serialize_rule(result.rule),
            "maps": list(result.evidence),
            "labels": pack_array(result.labels, np.uint16),
        }

    def update_reported_result(self) -> None:
        """Detect manual edits, and update the scores, the table and the 3D surfaces."""
        self.lesions.check_for_edits()
        self.zones.check_for_edits()
        result = self.reported_result = self.rule_result
        if not (self.summary and result):
            return
        if labels := self.edited.read_labels(self.summary.grid):
            result = result.with_outlines(labels)
        elif not self.lesions.node:
            self._write_lesions(result, self.summary)
        self.reported_result = self.scores.attach_scores(result)
        write_lesion_table(self.state, self.reported_result)
        for node in self._list_current_nodes() if self._surfaces_dirty else ():
            node.CreateClosedSurfaceRepresentation()
        self._surfaces_dirty = False

    def remove_results(self) -> None:
        """Remove every result node that the user has not edited."""
        self.lesions.remove_node()
        self.zones.remove_node()
        maps.remove_maps(self.state)
        remove_derived_images(self.state)
        self.state.remove_node(TABLE)
        self.state["survey"] = self.state["result"] = self.state["signatures"] = self.state["scores"] = None
        self.release_nodes()
        self.edited.set_image(None)
        self._hide_other_segmentations()

    def restore_results(self) -> None:
        """Load the result stored in the scene. A corrupt result is skipped, and its nodes are kept."""
        with suppress(InputError, KeyError, TypeError, ValueError, zlib.error):
            state = self.state
            summary, stored = CaseSummary.from_json(state["survey"]), state["result"]
            region = summary.region
            labels = unpack_array(stored["labels"], np.uint16, region.voxels.shape)
            self.zones.adopt_node((region.zones, summary.grid))
            self.lesions.adopt_node((region.paint(labels > 0), summary.grid))
            self.edited.set_image(state["signatures"]["image"])
            roles = {name: maps.get_evidence_role(name) for name in stored["maps"]}
            evidence = {name: maps.read_map(state, role, region) for name, role in roles.items()}
            rule = deserialize_rule(stored["rule"])
            probability = maps.read_map(state, maps.PROBABILITY, region)
            self.rule_result = summary.build_result(rule, evidence, probability, labels)
            self.summary, self._surfaces_dirty = summary, True
            self.scores.add_scores(map(Score.from_json, state["scores"] or []))
        self._hide_other_segmentations()

    def release_nodes(self) -> None:
        """Stop tracking the scene's nodes, without modifying them."""
        self.summary = self.rule_result = self.reported_result = self.edited_zones = None
        self.scores = ScoreCache(self.state)
        self.lesions.adopt_node(None)
        self.zones.adopt_node(None)
        self.edited.release_node()

    def _write_lesions(self, result: Result, summary: CaseSummary) -> None:
        self.lesions.write_labels(result.region.paint(result.labels > 0), summary.grid)
        self._surfaces_dirty = True

    def _list_current_nodes(self) -> list[Node]:
        return [node for node in (self.lesions.node, self.zones.node, self.edited.node) if node]

    def _adopt_zones(self, node: Node) -> None:
        self.edited_zones = node

    def _adopt_lesions(self, node: Node) -> None:
        self.edited.add_copy(node, (self.state["signatures"] or {}).get("image"))

    def _hide_other_segmentations(self) -> None:
        """Hide the results of other cases and earlier runs, which would be drawn over this case's images."""
        for node in list_result_segmentations():
            if node not in self._list_current_nodes():
                node.SetDisplayVisibility(False)
