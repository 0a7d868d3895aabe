"""The interface through which every input of a rule is computed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from hypercombiner.data.case import Case
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array
from hypercombiner.models.metadata import ModelMetadata
from hypercombiner.rules import Rule

type ProgressCallback = Callable[[str, float], None]
"""Receives the description of each step as it starts, and the completed fraction of the work."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """The part of a source's computation that does not depend on the rule."""

    features: Any
    """An array or tensor that only the source interprets."""
    missing_indices: Array
    """The region voxels for which the source has no data."""
    notes: tuple[str | None, ...] = ()
    flags: Mapping[str, Array] = field(default_factory=dict)
    """Warnings to attach to lesions, each with the mask of the region voxels that it applies to."""
    high_grade: Array | None = None
    """The probability that a tumour at each region voxel is of high grade, if the source predicts it."""
    details: Mapping[str, Any] | None = None
    """The images, clinical values and features that the source used, for the report."""

    @classmethod
    def from_probability(cls, probability: Array, *notes: str | None) -> Self:
        """Create an encoding from one probability per region voxel, where NaN means no data."""
        features = np.nan_to_num(probability).clip(0, 1).astype(np.float32)
        return cls(features, np.flatnonzero(np.isnan(probability)), notes)


class EvidenceSource(Protocol):
    """A provider of one rule input. The defaults suit a source whose evidence is the same for all rules."""

    name: str
    """The rule input that this source provides."""
    required_images: tuple[str, ...] = ()
    metadata: ModelMetadata[Any] | None = None
    """The card and checksum of the trained model, if there is one."""
    needs_forward_pass: bool = False
    """Whether each new rule runs a whole network, and so takes seconds instead of milliseconds."""

    def encode_case(self, case: Case, region: Region) -> Encoding:
        """Do the slow work, once per case. Raise InputError if an image is unusable."""

    def predict_evidence(self, encoding: Encoding, rules: Sequence[Rule], span: slice = slice(None)) -> Array:
        """Return lesion probabilities for `span` of the region, as a new (rule, voxel) float32 array."""
        return np.tile(encoding.features[span], (len(rules), 1))
