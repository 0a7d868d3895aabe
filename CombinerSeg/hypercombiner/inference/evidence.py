"""Computation of a case's evidence, and of its result under any rule."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from hypercombiner.alignment.case_alignment import align_case
from hypercombiner.alignment.record import apply_alignment
from hypercombiner.data.case import Case
from hypercombiner.data.checks import UnusableImageError
from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.data.region import Region
from hypercombiner.data.volume import Array, Volume
from hypercombiner.errors import InputError, InvalidValueError, add_error_context
from hypercombiner.inference.anatomy import get_case_zones
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.inference.result import Provenance, Result
from hypercombiner.inference.sources.base import Encoding, EvidenceSource, ProgressCallback
from hypercombiner.inference.sources.factory import create_sources, list_inputs
from hypercombiner.models.cards import LesionCard
from hypercombiner.models.defaults import find_score_defaults
from hypercombiner.models.network_models import Models
from hypercombiner.postprocessing.lesions import label_lesions
from hypercombiner.postprocessing.smoothing import SMOOTHING_NOTE, Smoother
from hypercombiner.quality.out_of_distribution import check_distribution, describe_low_b_value
from hypercombiner.quality.sequence_check import SequenceCheck
from hypercombiner.rules import ZonalRule
from hypercombiner.significance.evidence_score import EvidenceScorer


@dataclass(frozen=True, eq=False)
class Evidence(EncodedCase):
    """An encoded case, with all that is needed to compute a `Result` under any rule."""

    case: Case
    """The case after any registration."""
    models: Models
    unusable: Mapping[str, InputError]
    """The inputs that could not be encoded. Only the rules that use them are rejected, because an input
    that a rule ignores must not change its result."""
    provenance: Provenance
    smoother: Smoother | None = None

    @classmethod
    def gather(
        cls,
        case: Case,
        models: Models,
        progress: ProgressCallback = lambda *_: None,
        register: str | None = None,
        *,
        sources: Iterable[EvidenceSource] | None = None,
    ) -> Self:
        """Segment the zones, align the images and encode each input separately. This takes seconds.

        `register` is the registration method, by default the lesion model's. `sources` replaces the sources
        of the case's own inputs.
        """
        progress("Segmenting the prostate", 0)
        zones, zones_note = get_case_zones(case, models.anatomy)
        model, summaries = models.lesions, {"lesions": models.lesions.summary}
        region, notes = Region.from_zones(zones, model.card.margin_mm), [*case.notes, zones_note]
        sequence_check = SequenceCheck(region.zones)
        if case.zones is None:
            summaries["anatomy"] = models.anatomy.summary
            with add_error_context(case.describe_input("t2w")):
                sequence_check.require_gland(t2w := case.get_masked_image("t2w"))
                notes.append(sequence_check.require_sequence_type("t2w", t2w, trusted=case.trust_kinds))

        progress("Aligning the images", 0.4)
        method = register or model.card.registration
        alignment, alignment_notes = align_case(case, region.zones, method, is_default=not register)
        case = apply_alignment(case, alignment)
        notes += alignment_notes

        if sources is None:
            sources = create_sources(list_inputs(case, model), model, zones, region, case.evidence).values()
        by_name, encodings, unusable = {source.name: source for source in sources}, {}, {}
        for index, (name, source) in enumerate(by_name.items()):
            progress(f"Analysing {get_display_name(name)}", (1 + index / len(by_name)) / 2)
            try:
                if alignment and (reason := alignment["lost"].get(name)):
                    option = None if name == "pet" else "register"
                    raise UnusableImageError(f"the image {reason}", problem="misaligned", option=option)
                encodings[name] = _encode_with_checks(source, case, region, model.card, sequence_check)
                notes += encodings[name].notes
            except InputError as error:
                unusable[name] = replace(error)  # The copy has no traceback, which would keep arrays alive.
                notes.append(f"{get_display_name(name)} was not used: {error}.")
        notes += check_distribution(case, model.card, region, encodings)
        provenance = Provenance(summaries, model.device.type, tuple(filter(None, notes)), alignment=alignment)
        return cls(region, by_name, encodings, case, models, unusable, provenance)

    @property
    def zones(self) -> Volume:
        """The zones on the case's whole canonical grid."""
        return self.region.zones.embed(self.case.grid.to_canonical())

    @property
    def image_errors(self) -> dict[str, InputError]:
        """The entries of `unusable` that the image causes, and not a missing branch of the model."""
        branches = self.models.lesions.card.network.modalities
        return {name: error for name, error in self.unusable.items() if name in branches}

    @property
    def flags(self) -> dict[str, Array]:
        return {text: mask for encoding in self.encodings.values() for text, mask in encoding.flags.items()}

    @property
    def high_grade(self) -> Array | None:
        return next((e.high_grade for e in self.encodings.values() if e.high_grade is not None), None)

    def create_scorer(self) -> EvidenceScorer | None:
        """Return the lesion model's own scorer, or None if it has no defaults for the usable images."""
        if not (defaults := find_score_defaults(self.models.lesions.card.defaults, self.encodings)):
            return None
        maps = {name: self.predict_own_evidence(name) for name in defaults.score.used_inputs}
        return EvidenceScorer(defaults.score, self.region, maps)

    def with_source(self, source: EvidenceSource) -> Self:
        """Return a copy with one more input. Unlike `gather`, raise InputError if it cannot be encoded."""
        if (name := source.name) in self.case.evidence:
            reason = f"the evidence map {name!r} has the name of a model's output; rename the map"
            raise InvalidValueError(reason, name=name, option="evidence")
        self._require_usable(self.image_errors.keys() & source.required_images)
        encoding, provenance = source.encode_case(self.case, self.region), self.provenance
        provenance = replace(
            provenance.with_notes(*encoding.notes),
            models={**provenance.models, **({name: source.metadata.summary} if source.metadata else {})},
            radiomics=encoding.details or provenance.radiomics,
        )
        sources, encodings = {**self.sources, name: source}, {**self.encodings, name: encoding}
        return replace(self, sources=sources, encodings=encodings, provenance=provenance)

    def with_smoothing(self) -> Self:
        """Return a copy whose results are smoothed by a CRF."""
        provenance = self.provenance.with_notes(SMOOTHING_NOTE)
        return replace(self, provenance=provenance, smoother=Smoother(self.case, self.region))

    def under(self, rule: ZonalRule) -> Result:
        """Apply `rule` and label the lesions. This takes milliseconds, unless `needs_forward_pass`."""
        rule.require_inputs([*self.encodings, *self.unusable])
        self._require_usable(rule.used_inputs if self.encodings else self.unusable)
        maps, probability = self.fuse_evidence(rule)
        if self.smoother:
            probability = self.smoother(probability, rule)
        min_volume_ml = self.models.lesions.card.smallest_lesion_ml
        labels = label_lesions(self.region, probability, rule.threshold, min_volume_ml)
        return Result(
            self.region, rule, maps, probability, labels, self.provenance, self.flags, self.high_grade
        )

    def _require_usable(self, names: Collection[str]) -> None:
        for name, error in self.unusable.items():
            if name in names:
                raise replace(error, sources=(self.case.describe_input(name), *error.sources))


def _encode_with_checks(
    source: EvidenceSource, case: Case, region: Region, card: LesionCard, sequence_check: SequenceCheck
) -> Encoding:
    """Encode one input, and check the b-value and the sequence type of its MR images."""
    if "dwi" in source.required_images and (reason := describe_low_b_value(case, card)):
        raise UnusableImageError(reason, problem="low_b_value")
    encoding = source.encode_case(case, region)
    notes = [
        sequence_check.require_sequence_type(name, case.get_masked_image(name), trusted=case.trust_kinds)
        for name in source.required_images
        if name in MRI and (name != "t2w" or case.zones is not None)  # A segmented T2W is already checked.
    ]
    return replace(encoding, notes=(*encoding.notes, *notes))
