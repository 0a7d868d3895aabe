"""An evidence source with given values, for tests that need no network."""

import numpy as np

from hypercombiner.data.volume import Volume
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.inference.sources.base import Encoding, EvidenceSource


class FakeEvidenceSource(EvidenceSource):
    """Provides `probability`: a Volume on any grid, or one value per region voxel. NaN means no data."""

    def __init__(self, name, probability):
        self.name, self.probability = name, probability

    def encode_case(self, case, region):
        values = self.probability
        if isinstance(values, Volume):
            values = region.extract_values(values.resample_labels(region.zones.grid))
        return Encoding.from_probability(np.asarray(values, float))


def create_encoded_case(region, probabilities):
    """Return an EncodedCase with a fake source for each name and probability in `probabilities`."""
    sources = {name: FakeEvidenceSource(name, probability) for name, probability in probabilities.items()}
    return EncodedCase(region, sources, {name: sources[name].encode_case(None, region) for name in sources})
