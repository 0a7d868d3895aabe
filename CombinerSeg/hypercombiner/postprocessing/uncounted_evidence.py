"""Strong evidence from a single input that the rule did not count as a lesion."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array
from hypercombiner.postprocessing.lesions import label_lesions, measure_lesions

MIN_EVIDENCE = 0.5
MIN_VOLUME_ML = 0.1
UNCOUNTED_EVIDENCE_EXPLANATION = (
    f"Regions of at least {MIN_VOLUME_ML} mL, overlapping no lesion, where one input's evidence is at least "
    f"{MIN_EVIDENCE}. Review them on the images."
)


@dataclass(frozen=True)
class UncountedEvidence:
    """An entry of `uncounted_evidence` in `report.json`. The location and `flags` are as for a `Lesion`."""

    input: str
    side: str
    zone: str
    sector: str
    volume_ml: float
    peak_evidence: float
    centre_lps_mm: tuple[float, ...]
    flags: tuple[str, ...] = ()


def find_uncounted_evidence(
    region: Region, labels: Array, evidence: Mapping[str, Array], flags: Mapping[str, Array]
) -> list[UncountedEvidence]:
    """Return each input's strong components that overlap no lesion in `labels`, by decreasing peak."""
    entries = []
    for name, values in evidence.items():
        components = label_lesions(region, values, MIN_EVIDENCE, MIN_VOLUME_ML)
        components[np.isin(components, np.unique(components[labels > 0]))] = 0
        entries += [
            UncountedEvidence(
                name, c.side, c.zone, c.sector, c.volume_ml, c.confidence, c.centre_lps_mm, c.flags
            )
            for c in measure_lesions(region, components, values, {}, flags)
        ]
    return sorted(entries, key=lambda entry: -entry.peak_evidence)
