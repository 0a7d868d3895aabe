"""Evidence from a probability map that the user supplies."""

from dataclasses import dataclass
from typing import override

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.checks import check_coverage
from hypercombiner.data.region import Region
from hypercombiner.inference.sources.base import Encoding, EvidenceSource


@dataclass
class ProbabilityMapSource(EvidenceSource):
    """Resamples `case.evidence[name]`, which may be on any grid."""

    name: str

    @override
    def encode_case(self, case: Case, region: Region) -> Encoding:
        image = case.get_masked_image(self.name).to_canonical()
        values = image.resample(region.zones.grid, outside=np.nan).array
        note = check_coverage(self.name, 1 - np.isnan(values[region.zones.array > 0]).mean())
        return Encoding.from_probability(values.ravel()[region.voxels], note)
