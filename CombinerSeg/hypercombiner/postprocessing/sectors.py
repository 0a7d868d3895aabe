"""Assignment of voxels to the sectors of the PI-RADS v2.1 map.

Only the two zones are segmented, so every other boundary is a fixed fraction of the gland's size.
"""

import itertools
from typing import NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike

from hypercombiner.data.modalities import PERIPHERAL, ZONES
from hypercombiner.data.volume import Array, Volume

SIDES = ("right", "left")
LEVELS = ("apex", "mid", "base")
PARTS = ("PZa", "PZpm", "PZpl", "AS", "TZa", "CZ", "TZp")
MEDIAL = 0.5  # A fraction of the gland's half-width in a slice.
STROMA, ANTERIOR, CENTRAL = 0.25, 0.5, 0.75  # Fractions of its depth, from the anterior edge.


class Sector(NamedTuple):
    side: str
    level: str
    part: str

    @override
    def __str__(self) -> str:
        return " ".join(self)

    @property
    def zone(self) -> str:
        """The segmented zone that contains it. The transition mask includes the stroma and central zone."""
        peripheral, transition = ZONES.values()
        return peripheral if self.part.startswith("PZ") else transition


_SECTORS = [Sector(*names) for names in itertools.product(SIDES, LEVELS, PARTS)]


class SectorMap:
    """A gland's sectors. Levels follow the scan's axial slices; other directions are the patient's."""

    def __init__(self, zones: Volume) -> None:
        zones = zones.to_canonical()
        self.grid = zones.grid
        indices = np.argwhere(zones.array)
        slices, (x, y, _) = indices[:, 0], self.grid.to_positions(indices).T
        # The midline is a line fitted through the slices, because a gland may be tilted.
        self.centroid = slices.mean(), x.mean()
        self.midline_slope = np.mean((slices - slices.mean()) * x) / max(slices.var(), 1e-9)
        self.slices, starts = np.unique(slices, return_index=True)
        half_pixel = self.grid.spacing[1:].mean() / 2
        self.anterior = np.minimum.reduceat(y, starts) - half_pixel
        self.posterior = np.maximum.reduceat(y, starts) + half_pixel
        self.half_width = (np.maximum.reduceat(x, starts) - np.minimum.reduceat(x, starts)) / 2 + half_pixel

    def compute_fractions(self, positions: Array, zones: ArrayLike) -> dict[Sector, float]:
        """Return the fraction of voxels in each sector, largest first, from their positions and zones."""
        slices, (x, y, _) = np.rint(self.grid.to_indices(positions)[:, 0]), positions.T
        anterior, posterior, half_width = (
            np.interp(slices, self.slices, values)
            for values in (self.anterior, self.posterior, self.half_width)
        )
        leftward = x - (self.centroid[1] + self.midline_slope * (slices - self.centroid[0]))
        height = (slices - self.slices[0] + 0.5) / (np.ptp(self.slices) + 1)
        level = np.clip(len(LEVELS) * height, 0, len(LEVELS) - 1).astype(int)
        depth, medial = (y - anterior) / (posterior - anterior), np.abs(leftward) < MEDIAL * half_width
        peripheral = np.equal(zones, PERIPHERAL)
        conditions = {  # The first true condition applies.
            "PZa": peripheral & (depth < ANTERIOR),
            "PZpm": peripheral & medial,
            "PZpl": peripheral,
            "AS": medial & (depth < STROMA),
            "TZa": depth < ANTERIOR,
            "CZ": medial & (depth > CENTRAL) & (level == LEVELS.index("base")),
        }
        part = np.select(list(conditions.values()), list(map(PARTS.index, conditions)), PARTS.index("TZp"))
        counts = np.bincount(((leftward > 0) * len(LEVELS) + level) * len(PARTS) + part)
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return {_SECTORS[index]: float(counts[index] / len(positions)) for index in order}
