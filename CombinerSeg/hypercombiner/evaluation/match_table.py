"""The lesion match table, from which every metric is computed.

It has one row per lesion, true or predicted, per threshold. The rows are called "matches".
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hypercombiner.data.modalities import PERIPHERAL, TRANSITION, ZONES
from hypercombiner.data.volume import Array

MAX_BUFFERED_BYTES = 2**25  # Opening every rule's file for every case would take longer than writing it.
GLAND = "gland"
AREAS = {GLAND: (PERIPHERAL, TRANSITION), **{name: (zone,) for zone, name in ZONES.items()}}
"""The areas in which a metric can be computed, each with its zones."""

MATCH_DTYPE = np.dtype(
    [
        ("case", "<u4"),
        ("threshold_index", "u1"),
        ("is_true", "?"),  # A ground-truth lesion, as opposed to a predicted one.
        ("zone", "u1"),  # The zone that contains most of the lesion.
        ("is_large", "?"),  # A true lesion with a diameter of at least 15 mm.
        ("is_unmatched", "?"),  # A predicted lesion that PI-CAI counts as a false positive.
        ("size", "<i4", 2),  # The voxel count, per zone.
        ("overlap", "<i4", 2),  # The number of those voxels that are both true and predicted.
        ("predicted_size", "<i4"),  # For a true lesion, the voxel count of the predictions that overlap it.
        ("confidence", "<f4"),  # A prediction's peak. For a true lesion, that of its PI-CAI match, or 0.
    ]
)


def describe_area(area: str) -> str:
    return "whole gland" if area == GLAND else f"{area} zone"


class LesionMatchTable:
    """A cohort's matches, stored as one file per rule. Written by case, and read by rule index."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._buffers: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add_case(self, case_index: int, matches_by_rule: Sequence[Array]) -> None:
        for rule_index, matches in enumerate(matches_by_rule):
            matches["case"] = case_index
            self._buffers[rule_index] += matches.tobytes()
        if sum(map(len, self._buffers.values())) > MAX_BUFFERED_BYTES:
            self._flush_buffers()

    def __getitem__(self, rule_index: int) -> Array:
        self._flush_buffers()
        return np.fromfile(self.directory / str(rule_index), MATCH_DTYPE)

    def _flush_buffers(self) -> None:
        while self._buffers:
            rule_index, buffer = self._buffers.popitem()
            with (self.directory / str(rule_index)).open("ab") as file:
                file.write(buffer)
