"""Zones supplied as a segmentation, recognised by segment name."""

import re

import numpy as np

from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.state import Node
from CombinerSegLib.scene.volumes import quote_node_name, read_segments
from hypercombiner.data.modalities import PERIPHERAL, TRANSITION
from hypercombiner.data.volume import Grid, Volume

_ZONES = {"pz": PERIPHERAL, "peripheral": PERIPHERAL}
_ZONES |= {"tz": TRANSITION, "transition": TRANSITION, "transitional": TRANSITION}
_IGNORED_TOKENS = {"zone", "of", "the", "prostate", "left", "right"}


def read_zones(node: Node, grid: Grid) -> Volume:
    names = get_segment_names(node)
    if unknown := [f"'{name}'" for name in names if not parse_zone_name(name)]:
        reason = (
            f"the zone of {', '.join(unknown)} is unknown; every segment must be named "
            "'Peripheral zone' (or 'PZ') or 'Transition zone' (or 'TZ')"
        )
        raise NodeError(reason, problem="segment_names", sources=(quote_node_name(node),))
    zones = np.array([0, *map(parse_zone_name, names)], np.uint8)
    return Volume(zones[read_segments(node, grid).array], grid)


def get_segment_names(node: Node) -> list[str]:
    segments = node.GetSegmentation()
    return [segments.GetNthSegment(index).GetName() or "" for index in range(segments.GetNumberOfSegments())]


def parse_zone_name(name: str) -> int:
    """Return the zone's label, or 0 if `name` has anything but one zone's name, as `PZ lesion` does."""
    zones = {_ZONES.get(token, 0) for token in set(re.findall(r"[^\W\d_]+", name.lower())) - _IGNORED_TOKENS}
    return zones.pop() if len(zones) == 1 else 0
