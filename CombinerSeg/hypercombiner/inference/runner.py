"""The loaded models and the current case, with a fallback to the CPU when the GPU runs out of memory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import DCE, RADIOMICS, get_display_name
from hypercombiner.data.volume import Volume
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.result import Provenance, Result
from hypercombiner.inference.sources.base import ProgressCallback
from hypercombiner.inference.sources.factory import is_supported
from hypercombiner.models.defaults import find_defaults
from hypercombiner.models.network_models import load_models
from hypercombiner.quality.out_of_distribution import describe_low_b_value
from hypercombiner.rules import RuleChoice, ZonalRule
from hypercombiner.significance import DEFAULT_CLASSIFIER
from hypercombiner.significance.evidence_score import NO_CASE_SCORE_NOTE, EvidenceScorer
from hypercombiner.significance.model import load_classifier
from hypercombiner.significance.scorer import SignificanceScorer
from hypercombiner.significance.scores import Point
from hypercombiner.utils.text import format_list

CPU_FALLBACK_NOTE = "The GPU ran out of memory, so the CPU was used."
OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # CUDA, cuDNN and cuBLAS share no exception type.
NETWORK_PROGRESS_FRACTION = 0.2  # Of the total work, when a radiomics model runs afterwards.


class Runner:
    """Call `read` once per case, then `under` for each rule, and `scored` to add significance scores.

    The arguments are the fields of `InferenceConfig`.
    """

    case: Case
    """The current case as it was passed to `read`, before any registration."""
    evidence: Evidence
    scorer: SignificanceScorer | EvidenceScorer
    case_score: float | None

    def __init__(
        self,
        model: str | Path | None = None,
        device: str = "auto",
        radiomics: str | Path | None = None,
        register: str | None = None,
        significance: str | Path = DEFAULT_CLASSIFIER,
        smooth: bool = False,
    ) -> None:
        self.config = InferenceConfig(model, device, radiomics, register, significance, smooth)
        self.classifier, self.radiomics = load_classifier(self.config.significance), None
        if self.config.radiomics:
            from hypercombiner.radiomics.model import load_radiomics_model

            self.radiomics = load_radiomics_model(self.config.radiomics)
        self._notes: tuple[str, ...] = ()
        self.models = self._run_with_cpu_fallback(lambda: load_models(self.config.model, self.config.device))

    @classmethod
    def from_config(cls, config: InferenceConfig) -> Self:
        return cls(**vars(config))

    def get_inputs(self, case: Case) -> tuple[str, ...]:
        """Return the inputs that a rule can use for `case` with these models."""
        model = self.models.lesions
        excluded = "dwi" if describe_low_b_value(case, model.card) else None
        offered = (*case.inputs, *(name for name in DCE if name in case.images))
        inputs = tuple(name for name in offered if name != excluded and is_supported(name, case, model))
        return (*(inputs or case.inputs), *([RADIOMICS] if self.radiomics else []))

    def get_default_rule(self, case: Case) -> ZonalRule | None:
        """Return the rule that the lesion model stores for the images of `case`, if there is one."""
        defaults = find_defaults(self.models.lesions.card.defaults, self.get_inputs(case))
        return defaults.zonal_rule if defaults else None

    def resolve_rule(self, choice: RuleChoice, case: Case) -> ZonalRule:
        """Return the rule that `choice` means for `case` with these models."""
        threshold = self.models.lesions.card.threshold
        return choice.resolve_rule(self.get_inputs(case), threshold, self.get_default_rule(case))

    def read(self, case: Case, progress: ProgressCallback = lambda *_: None) -> Evidence:
        """Compute the evidence of `case`, and make it the current case. This takes seconds."""
        split = NETWORK_PROGRESS_FRACTION if self.radiomics else 1
        network_progress = _scale_progress(progress, 0, split)

        def gather_evidence() -> tuple[Evidence, EvidenceScorer | None]:
            noted = replace(case, notes=case.notes + self._notes)
            evidence = Evidence.gather(noted, self.models, network_progress, self.config.register)
            scorer = evidence.create_scorer()
            return _add_score_notes(evidence, scorer) if scorer else evidence, scorer

        evidence, evidence_scorer = self._run_with_cpu_fallback(gather_evidence)
        if self.radiomics:
            from hypercombiner.inference.sources.radiomics import RadiomicsSource

            source = RadiomicsSource(self.radiomics, _scale_progress(progress, split, 1))
            evidence = evidence.with_source(source)
        if self.config.smooth:
            evidence = evidence.with_smoothing()
        if evidence_scorer and self.config.significance == DEFAULT_CLASSIFIER:
            self.scorer = evidence_scorer
        else:
            self.scorer = SignificanceScorer(
                self.classifier, evidence.case, evidence.region, evidence.image_errors
            )
        self.case_score = evidence_scorer.case_score if evidence_scorer else None
        self.case, self.evidence = case, evidence
        return evidence

    def under(self, rule: ZonalRule | str | None = None) -> Result:
        """Apply a rule to the current case. None is the default rule. A preset uses the model's threshold."""
        if not isinstance(rule, ZonalRule):
            rule = self.resolve_rule(RuleChoice(rule), self.case)

        def apply_rule() -> Result:
            if self.evidence.models is not self.models:  # A fallback has replaced the models.
                self.read(self.case)
            return self.evidence.under(rule)

        return self._run_with_cpu_fallback(apply_rule)

    def scored(self, result: Result, points: Sequence[Point] = ()) -> Result:
        """Add the case score, and the significance of the lesions and of `points` (LPS mm), to a result."""
        scores = self.scorer.score_points([*result.scoring_points, *points])
        provenance = self._add_scoring_model(result.provenance)
        return replace(result.with_scores(scores), provenance=provenance, case_score=self.case_score)

    def summarise_case(self) -> CaseSummary:
        """Return the summary of the current case."""
        evidence = self.evidence
        return CaseSummary(
            evidence.case.grid.to_canonical(),
            evidence.region,
            self._add_scoring_model(evidence.provenance),
            evidence.flags,
            self.get_inputs(evidence.case),
            self.models.lesions.card.threshold,
            evidence.high_grade,
            tuple(error.option for error in evidence.unusable.values() if error.option),
            self.get_default_rule(self.case),
            self.case_score,
            self.config.register or self.models.lesions.card.registration,
        )

    def compute_feature_map(self, name: str) -> Volume:
        """Map one radiomic feature of the current case on the region's grid, with NaN outside the gland."""
        from hypercombiner.radiomics.predict import compute_feature_map

        assert self.radiomics
        feature_map = compute_feature_map(self.radiomics, self.evidence.case, self.evidence.zones, name)
        return feature_map.embed(self.evidence.region.zones.grid)

    def _add_scoring_model(self, provenance: Provenance) -> Provenance:
        model = self.models.lesions if isinstance(self.scorer, EvidenceScorer) else self.classifier
        return replace(provenance, models={**provenance.models, "significance": model.summary})

    def _run_with_cpu_fallback[T](self, step: Callable[[], T]) -> T:
        try:
            return step()
        except RuntimeError as error:
            if self.config.device == "cpu" or not OUT_OF_MEMORY.search(str(error)):
                raise
        self.config, self._notes = replace(self.config, device="cpu"), (CPU_FALLBACK_NOTE,)
        self.models = load_models(self.config.model, "cpu")
        torch.cuda.empty_cache()
        return step()


def _add_score_notes(evidence: Evidence, scorer: EvidenceScorer) -> Evidence:
    """Note a missing case score, and scores that were fitted for fewer images than the case has."""
    notes = [NO_CASE_SCORE_NOTE] if scorer.case_score is None else []
    if evidence.image_errors or not find_defaults(evidence.models.lesions.card.defaults, evidence.encodings):
        names = format_list(map(get_display_name, scorer.used_inputs))
        notes.append(f"The lesion model's scores use only {names}.")
    return replace(evidence, provenance=evidence.provenance.with_notes(*notes))


def _scale_progress(progress: ProgressCallback, start: float, stop: float) -> ProgressCallback:
    """Return a callback for the part of the work from fraction `start` to fraction `stop`."""
    return lambda step, fraction: progress(step, start + (stop - start) * fraction)
