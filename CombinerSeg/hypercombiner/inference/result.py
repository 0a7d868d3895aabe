"""The result of one rule on one case. It holds only arrays and text, so using it needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from hypercombiner.alignment.record import AlignmentRecord, apply_alignment
from hypercombiner.data.case import Case
from hypercombiner.data.modalities import RADIOMICS
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.postprocessing.lesions import Lesion, label_outlines, measure_lesions
from hypercombiner.postprocessing.uncounted_evidence import UncountedEvidence, find_uncounted_evidence
from hypercombiner.rules import ZonalRule
from hypercombiner.significance.scores import Point, Score, find_scoring_points

OUTSIDE_REGION_NOTE = "Some outlines extend beyond the searched region, where all evidence is 0."


@dataclass(frozen=True)
class Provenance:
    """How a case's evidence was computed. Scenes store these fields by name."""

    models: Mapping[str, Mapping[str, str]]
    """The name, sha256, licence, training_data and limits of each model, by model kind."""
    device: str
    notes: tuple[str, ...]
    radiomics: Mapping[str, Any] | None = None
    """A radiomics model's `images`, clinical `values`, and `features` with their importances.
    `filtered_images` lists the images on which a feature map can be computed."""
    alignment: AlignmentRecord | None = None

    def with_notes(self, *notes: str | None) -> Self:
        return replace(self, notes=(*self.notes, *filter(None, notes)))


@dataclass(frozen=True, eq=False)
class Result:
    """Maps and lesions. Each array has one value per voxel of `region`; `region.paint` makes it an image."""

    region: Region
    rule: ZonalRule
    evidence: Mapping[str, Array]
    probability: Array
    """The rule applied to `evidence`, then smoothed on request. Under a rule that is not monotone, it is 0
    where one of the rule's inputs has no data."""
    labels: Array
    """0 outside lesions, 1 for the most confident lesion, 2 for the next, and so on."""
    provenance: Provenance
    flags: Mapping[str, Array] = field(default_factory=dict)
    """Warnings, each with the mask of the voxels that it applies to. They do not depend on the rule."""
    high_grade: Array | None = None
    """A radiomics model's probability that a tumour at each voxel is of high grade."""
    edited: bool = False
    """Whether the user drew `labels`."""
    scores: tuple[Score, ...] = ()
    """The significance of each lesion. Empty until `Runner.scored` is called."""
    points: tuple[Score, ...] = ()
    """The significance of the points that the user chose."""
    case_score: float | None = None
    """The probability that the case has significant cancer, if the lesion model gives one. It does not
    depend on the rule or on `labels`, and is None until `Runner.scored` is called."""

    @property
    def used_inputs(self) -> tuple[str, ...]:
        """The inputs that can change the lesions: the rule's, and those used by radiomics or registration."""
        radiomics = self.provenance.radiomics if RADIOMICS in self.rule.used_inputs else None
        names = (*self.rule.used_inputs, *(radiomics["images"] if radiomics else ()))
        moved = self.provenance.alignment["moved"] if self.provenance.alignment else {}
        return (*names, *(guide for name in names if name in moved for guide in moved[name]["by"]))

    @property
    def grades(self) -> Array | None:
        """1 for low grade and 2 for high grade where radiomics predicts tumour, and 0 elsewhere."""
        if self.high_grade is None:
            return None
        return np.asarray((self.evidence[RADIOMICS] >= 0.5) * (1 + (self.high_grade >= 0.5)), np.uint8)

    @cached_property
    def lesions(self) -> list[Lesion]:
        """The measured lesions, in label order."""
        lesions = measure_lesions(self.region, self.labels, self.probability, self.evidence, self.flags)
        return [
            replace(lesion, significance=s.value, significance_note=s.note, significance_lps_mm=s.point)
            for lesion, s in zip(lesions, self.scores, strict=False)
        ] or lesions

    @cached_property
    def uncounted_evidence(self) -> list[UncountedEvidence]:
        """The regions of strong evidence from one input that overlap no lesion, strongest first."""
        return find_uncounted_evidence(self.region, self.labels, self.evidence, self.flags)

    @cached_property
    def scoring_points(self) -> list[Point]:
        """The position at which each lesion's significance is scored."""
        return find_scoring_points(self.region, self.labels, self.probability)

    def placed(self, case: Case) -> Case:
        """Return `case` with the registration that was applied when this result was computed."""
        return apply_alignment(case, self.provenance.alignment)

    def with_scores(self, scores: Sequence[Score]) -> Self:
        """Return a copy with `scores`: first those of `scoring_points`, then those of the user's points."""
        lesion_count = len(self.scoring_points)
        return replace(self, scores=tuple(scores[:lesion_count]), points=tuple(scores[lesion_count:]))

    def compute_mean_high_grade(self, label: int) -> float | None:
        """Average `high_grade` over a lesion's radiomics-positive voxels, the only ones that are graded."""
        if self.high_grade is None:
            return None
        values = self.high_grade[(self.labels == label) & (self.evidence[RADIOMICS] >= 0.5)]
        return float(values.mean()) if values.size else None

    def with_outlines(self, outlines: Volume) -> "Result":
        """Return the same maps with lesions that the user drew, on a grid that contains the region's voxels.

        Each connected component of each label is a lesion, however small.
        """
        searched = self.region.paint(np.ones(len(self.labels), bool)).embed(outlines.grid).array
        outside = (outlines.array > 0) & ~searched
        region = Region.from_mask(self.region.zones.embed(outlines.grid), searched | outside)

        def transfer_values(values: Array) -> Array:
            return region.extract_values(self.region.paint(values))

        probability = transfer_values(self.probability)
        return Result(
            region,
            self.rule,
            {name: transfer_values(values) for name, values in self.evidence.items()},
            probability,
            label_outlines(region, region.extract_values(outlines), probability),
            self.provenance.with_notes(OUTSIDE_REGION_NOTE if outside.any() else None),
            {text: transfer_values(mask) for text, mask in self.flags.items()},
            None if self.high_grade is None else transfer_values(self.high_grade),
            edited=True,
            case_score=self.case_score,
        )
