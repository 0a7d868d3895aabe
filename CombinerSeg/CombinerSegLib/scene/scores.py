"""The points that the user has placed, and the significance scores of the current case."""

from collections.abc import Iterable
from dataclasses import astuple

import slicer

from CombinerSegLib.scene.state import Node, SceneState
from CombinerSegLib.scene.volumes import to_lps
from hypercombiner.inference.result import Result
from hypercombiner.significance.scores import Point, Score

POINTS = "points"
UNSCORED_NOTE = "Not scored yet. Click Run if no score appears."


class ScoreCache:
    """Scores by position. Those in use are saved with the scene."""

    def __init__(self, state: SceneState) -> None:
        self.missing_points: list[Point] = []
        self._state = state
        self._scores: dict[Point, Score] = {}
        self._last_call: tuple[Result, list[Score], Result] | None = None

    def add_scores(self, scores: Iterable[Score]) -> None:
        self._scores |= {score.point: score for score in scores}

    def attach_scores(self, result: Result) -> Result:
        """Return `result` with the known scores of its lesions and the points, and set `missing_points`."""
        points = [*result.scoring_points, *(point for _, point in get_defined_points(self._state))]
        scores = [self._scores.get(point, Score(point, None, UNSCORED_NOTE)) for point in points]
        self.missing_points = [point for point in points if point not in self._scores]
        # A new Result would measure its lesions again.
        if not (self._last_call and self._last_call[:2] == (result, scores)):
            self._last_call = result, scores, result.with_scores(scores)
            self._state["scores"] = [astuple(score) for score in scores if score.point in self._scores]
        return self._last_call[2]


def get_defined_points(state: SceneState) -> list[tuple[str, Point]]:
    """Return each point's label and LPS position in mm, omitting a point that still follows the mouse."""
    if not (node := state.get_node(POINTS)):
        return []
    return [
        (node.GetNthControlPointLabel(index), tuple(to_lps(ras).round(3).tolist()))
        for index, ras in enumerate(slicer.util.arrayFromMarkupsControlPoints(node, world=True))
        if node.GetNthControlPointPositionStatus(index) == node.PositionDefined
    ]


def start_point_placement(state: SceneState) -> Node:
    """Make the next click in a view place one point, and return the markups node."""
    if not (node := state.get_node(POINTS)):
        node = state.create_node(POINTS, "vtkMRMLMarkupsFiducialNode", "Scored points")
        node.CreateDefaultDisplayNodes()
        node.SetControlPointLabelFormat("P%d")
    node.SetDisplayVisibility(True)
    selection = slicer.mrmlScene.GetNodeByID("vtkMRMLSelectionNodeSingleton")
    selection.SetReferenceActivePlaceNodeClassName(node.GetClassName())
    selection.SetActivePlaceNodeID(node.GetID())
    slicer.mrmlScene.GetNodeByID("vtkMRMLInteractionNodeSingleton").SwitchToSinglePlaceMode()
    return node


def detach_points(state: SceneState) -> None:
    """Hide and stop scoring the points, which were placed on other images. They stay in the scene."""
    if node := state.get_node(POINTS):
        node.SetDisplayVisibility(False)
        state.set_node(POINTS, None)
