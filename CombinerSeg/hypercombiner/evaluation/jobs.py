"""The per-case work of each stage of a cohort run. Jobs are picklable, so they can run on a cluster."""

import copy
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from hypercombiner.batch.config import CaseLoader
from hypercombiner.data.case import Case
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InputError, MissingInputError
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.charts import plot_uncertainty_overlay
from hypercombiner.evaluation.findings import Findings
from hypercombiner.evaluation.ground_truth import GroundTruth, LesionMaskError
from hypercombiner.evaluation.match_table import MATCH_DTYPE
from hypercombiner.evaluation.overlap import MIN_OVERLAP
from hypercombiner.evaluation.plan import EvaluationPlan
from hypercombiner.evaluation.uncertainty import estimate_uncertainty
from hypercombiner.inference.case_summary import grid_from_json, grid_to_json, pack_array, unpack_array
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.inference.runner import Runner
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.models.cards import LesionCard
from hypercombiner.models.defaults import find_defaults
from hypercombiner.models.metadata import BaseCard, hash_patient_id
from hypercombiner.models.network_models import LesionModel, select_held_out_member
from hypercombiner.postprocessing.lesions import label_lesions
from hypercombiner.rules import RuleChoice, ZonalRule
from hypercombiner.utils.cache import ArrayCache, Arrays, decode_json, encode_json
from hypercombiner.utils.digest import compute_digest

MIN_SIGNIFICANT_GRADE = 2  # PI-CAI gives cases of lower grade an empty mask.
CACHE_OPTION = "cache_directory"
HELD_OUT_NOTE = "The case was scored by the ensemble member that held out this training patient."


@dataclass(frozen=True)
class CaseRecord(CohortCase):
    """A case and the results of encoding it. They are empty if `prior_use` prevented the encoding."""

    prior_use: str = ""
    """How the patient was used before, which would bias the metrics, such as "to select the rule"."""
    cache_key: str = ""
    inputs: Sequence[str] = ()
    usable_inputs: Sequence[str] = ()
    input_errors: Mapping[str, str] = field(default_factory=dict)
    dicom_patient: str = ""
    """The hash of the DICOM patient ID."""
    image_checksum: str = ""
    has_lesion: bool = False
    outside_fraction: float = 0
    """The fraction of the true lesion volume that is outside the search region."""
    notes: Sequence[str] = ()
    models: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    held_out_patients: Sequence[str] = ()
    """If an ensemble member scores the case, the training patient hashes that select that member."""
    model_card: LesionCard | None = None
    """The card of the whole lesion model, without its members and patients."""
    member_card: LesionCard | None = None
    """Likewise, the card of the network that scores the case: a held-out member, or else the whole model."""

    def resolve_rule(self, choice: RuleChoice) -> ZonalRule:
        """Return the rule that `segment` would apply with the network that scores the case."""
        assert self.member_card
        default_rule = find_default_rule(self.member_card, self.inputs)
        return choice.resolve_rule(self.inputs, self.member_card.threshold, default_rule)

    def resolve_candidates(self, plan: EvaluationPlan) -> list[ZonalRule | None]:
        assert self.member_card
        return plan.resolve_rules(self.usable_inputs, self.resolve_rule, self.member_card.threshold)


def find_default_rule(card: LesionCard, inputs: Collection[str]) -> ZonalRule | None:
    return defaults.zonal_rule if (defaults := find_defaults(card.defaults, inputs)) else None


def _select_model(model: LesionModel, patient_hashes: Collection[str]) -> LesionModel:
    return select_held_out_member(model, patient_hashes) or model


def _strip_card(card: LesionCard) -> LesionCard:
    """Remove the lists of patients, which a cluster would otherwise transfer with every record."""
    return card.model_copy(update={"members": (), "training_patients": (), "validation_patients": ()})


class EvidenceCache(ArrayCache):
    """A cache whose own errors have `option=CACHE_OPTION`, which distinguishes them from a case's errors."""

    @override
    def save_entry(self, key: str, arrays: Arrays) -> None:
        try:
            super().save_entry(key, arrays)
        except InputError as error:
            raise replace(error, option=CACHE_OPTION, sources=(str(self.directory),)) from error

    def load_case(self, runner: Runner, record: CaseRecord) -> tuple[EvaluationCase, Arrays]:
        """Restore a case that `EncodingJob` stored. Also return its cache entry."""
        if (arrays := self.load_entry(record.cache_key)) is None:
            reason = "a cache entry was removed or corrupted during the run"
            raise InputError(reason, option=CACHE_OPTION, sources=(str(self.directory),))
        model = _select_model(runner.models.lesions, record.held_out_patients)
        grid = grid_from_json(decode_json(arrays["grid"])).to_canonical()
        masks = decode_json(arrays["masks"])
        zones, lesions = (Volume(unpack_array(mask, np.uint8, grid.shape), grid) for mask in masks)
        encoded = EncodedCase.from_arrays(arrays, zones, model)
        truth = GroundTruth.from_mask(encoded.region, lesions, model.card.smallest_lesion_ml)
        return EvaluationCase(encoded, truth), arrays


@dataclass(frozen=True)
class EncodingJob:
    """Checks a case, and caches its encoded inputs and ground truth."""

    cache: EvidenceCache
    loader: CaseLoader
    inference_digest: str
    include_trained: bool
    selection_checksums: Collection[str]
    """The image checksums of the cases on which the given rule was selected."""

    def __call__(self, runner: Runner, entry: CohortCase) -> CaseRecord:
        # A name's prefixes can be patient IDs too, as in "10417_1000424" and "ProstateX-0001 copy".
        names = {entry.patient, entry.name}
        prefixes = {name[: match.start()] for name in names for match in re.finditer("[-_ ]|$", name)}
        name_hashes, model = set(map(hash_patient_id, prefixes)), runner.models.lesions
        prior_use = _find_training_use(runner, entry, name_hashes)
        if prior_use and not self.include_trained:
            return CaseRecord(**vars(entry), prior_use=prior_use)
        if not entry.lesions and entry.grade != 0:
            reason = "the case has no lesion mask; if it has no lesion, give an empty mask or grade 0"
            raise MissingInputError(reason, name="lesion")
        known = sorted(name_hashes & set(model.card.training_patients)) if model.card.members else []
        key = compute_digest(entry.files, entry.lesions, self.loader, self.inference_digest, known)[:32]
        arrays = self.cache.get_or_compute(key, lambda: self._encode_case(copy.copy(runner), entry, known))
        record = CaseRecord(**vars(entry), cache_key=key, **decode_json(arrays["record"]))
        member = _select_model(model, record.held_out_patients)
        record = replace(record, model_card=_strip_card(model.card), member_card=_strip_card(member.card))
        if (entry.grade or 0) >= MIN_SIGNIFICANT_GRADE and not record.has_lesion:
            reason = f"the case has grade {entry.grade} but an empty lesion mask, which would mean no lesion"
            raise LesionMaskError(reason, problem="empty")
        selection_use = "to select the rule" if record.image_checksum in self.selection_checksums else ""
        prior_use = _find_training_use(runner, entry, name_hashes | {record.dicom_patient})
        return replace(record, prior_use=prior_use or selection_use)

    def _encode_case(self, runner: Runner, entry: CohortCase, name_hashes: Collection[str]) -> Arrays:
        case = self.loader.load_case(entry.files)
        grid = case.grid.to_canonical()
        mask = Findings.from_files(entry.lesions, grid).get_significant_mask(case.modalities[0])
        model = runner.models.lesions
        known = sorted({*name_hashes, case.patient} & set(model.card.training_patients))
        held_out_patients = known if select_held_out_member(model, known) else []
        evidence = _read_with_member(runner, case, held_out_patients)
        notes, size = list(evidence.provenance.notes), int(np.count_nonzero(mask.array))
        notes += [HELD_OUT_NOTE] if held_out_patients else []
        if outside := (size - np.count_nonzero(evidence.region.extract_values(mask))) / max(size, 1):
            notes.append(f"{outside:.1%} of the lesion volume is outside the search region, and is missed.")
        checksum = hashlib.sha256()  # report.json stores it, so its definition is part of the file format.
        for image in case.images.values():
            checksum.update(image.to_canonical().array.astype(np.float32).tobytes())
        record = {
            "inputs": runner.get_inputs(case),
            "usable_inputs": list(evidence.encodings),
            "input_errors": {name: str(error) for name, error in evidence.unusable.items()},
            "dicom_patient": case.patient,
            "image_checksum": checksum.hexdigest(),
            "has_lesion": bool(size),
            "outside_fraction": outside,
            "notes": notes,
            "models": {kind: dict(summary) for kind, summary in evidence.provenance.models.items()},
            "held_out_patients": held_out_patients,
        }
        return evidence.to_arrays() | {
            "record": encode_json(record),
            "grid": encode_json(grid_to_json(case.grid)),
            "masks": encode_json([pack_array(volume.array, np.uint8) for volume in (evidence.zones, mask)]),
            "image": evidence.case.images[case.modalities[0]].resample(evidence.region.zones.grid).array,
        }


def _read_with_member(runner: Runner, case: Case, held_out_patients: Collection[str]) -> Evidence:
    """Read `case` with the member that held out these patients, or without any, with the whole model."""
    runner.models = replace(runner.models, lesions=_select_model(runner.models.lesions, held_out_patients))
    evidence = runner.read(case)
    if held_out_patients and runner.models.lesions.card.members:  # The CPU fallback reloaded the ensemble.
        return _read_with_member(runner, case, held_out_patients)
    return evidence


def _find_training_use(runner: Runner, entry: CohortCase, patient_hashes: set[str]) -> str:
    """Include validation patients, because they set thresholds and selected between models."""
    cards: list[BaseCard] = [_select_model(runner.models.lesions, patient_hashes).card]
    cards += [] if entry.files.zones else [runner.models.anatomy.card]
    cards += [runner.radiomics.card] if runner.radiomics else []
    known = (card for card in cards if patient_hashes & {*card.training_patients, *card.validation_patients})
    return next((f'to train or validate the model "{card.name}"' for card in known), "")


@dataclass(frozen=True)
class SweepJob:
    """Returns each candidate's matches. An evaluation has fixed thresholds, so it also gets HD95."""

    cache: EvidenceCache
    plan: EvaluationPlan

    def __call__(self, runner: Runner, record: CohortCase) -> tuple[list[Array], Array | None]:
        assert isinstance(record, CaseRecord)

        def sweep_rules() -> Arrays:
            (case, _), arrays = self.cache.load_case(runner, record), {}
            rules = record.resolve_candidates(self.plan)
            if self.plan.given:
                matches, arrays["distances"] = case.match_and_measure(rules, self.plan.thresholds)
            else:
                matches = case.match_rules(rules, self.plan.thresholds)
            ends = np.cumsum(list(map(len, matches)))
            return arrays | {"matches": np.concatenate(matches).view(np.uint8), "ends": ends}

        arrays = self.cache.get_or_compute(record.cache_key, sweep_rules, self.plan, record.inputs)
        return np.split(arrays["matches"].view(MATCH_DTYPE), arrays["ends"][:-1]), arrays.get("distances")


@dataclass(frozen=True)
class DistanceJob:
    """Returns HD95 in mm, (candidate, area), at each candidate's selected threshold."""

    cache: EvidenceCache
    plan: EvaluationPlan
    thresholds: Sequence[float]

    def __call__(self, runner: Runner, record: CohortCase) -> Array:
        assert isinstance(record, CaseRecord)

        def measure_distances() -> Arrays:
            pairs = zip(record.resolve_candidates(self.plan), self.thresholds, strict=True)
            rules = [rule and replace(rule, threshold=threshold) for rule, threshold in pairs]
            return {"distances": self.cache.load_case(runner, record)[0].measure_distances(rules)}

        variant = self.plan, record.inputs, self.thresholds
        return self.cache.get_or_compute(record.cache_key, measure_distances, *variant)["distances"]


@dataclass(frozen=True)
class CaseUncertainty:
    png: bytes
    lesions: list[tuple[float, bool, float]]
    """For each predicted lesion: its volume in mL, whether it is a true positive, and its detection rate."""
    frequency: Volume
    """`Uncertainty.voxel_frequency`, on the search region's grid."""
    grid: Grid
    """The case's own grid."""


@dataclass(frozen=True)
class UncertaintyJob:
    """Estimates and plots the uncertainty of one rule."""

    cache: EvidenceCache
    choice: RuleChoice
    seed: int

    def __call__(self, runner: Runner, record: CohortCase) -> CaseUncertainty:
        assert isinstance(record, CaseRecord)
        (case, arrays), card = self.cache.load_case(runner, record), runner.models.lesions.card
        rule, region = record.resolve_rule(self.choice), case.encoded.region
        (probability,), grid = case.encoded.predict_probabilities([rule]), region.zones.grid
        labels = label_lesions(region, probability, rule.threshold, card.smallest_lesion_ml)
        estimate = estimate_uncertainty(case, rule, labels, self.seed)
        truth = Volume(case.ground_truth.labels > 0, case.ground_truth.grid).embed(grid)
        sizes, overlaps = np.bincount(labels)[1:], np.bincount(labels, region.extract_values(truth))[1:]
        volumes_ml, hits = (sizes * grid.voxel_ml).tolist(), (overlaps > MIN_OVERLAP * sizes).tolist()
        variance, predicted = region.paint(estimate.scaled_variance).array, region.paint(labels > 0).array
        chart = plot_uncertainty_overlay(Volume(arrays["image"], grid), variance, predicted, truth.array)
        lesions = list(zip(volumes_ml, hits, estimate.detection_rates, strict=True))
        case_grid = grid_from_json(decode_json(arrays["grid"]))
        return CaseUncertainty(chart.png, lesions, region.paint(estimate.voxel_frequency), case_grid)
