"""Data loading, training and validation of lesion networks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, override

from hypercombiner.alignment.case_alignment import align_case
from hypercombiner.alignment.record import apply_alignment
from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.errors import InvalidValueError
from hypercombiner.evaluation.findings import FindingMatcher
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.models.cards import LesionCard, MemberCard
from hypercombiner.models.network_models import Model
from hypercombiner.networks.combiner import Combiner
from hypercombiner.utils.cache import Arrays
from hypercombiner.utils.digest import compute_digest
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.folds import NO_FOLD
from hypercombiner_training.data.subjects import (
    Subject,
    hash_patients,
    load_cached_subject,
    select_with_images,
)
from hypercombiner_training.segmentation.early_fusion import FusionCard, FusionNet
from hypercombiner_training.segmentation.lesions.calibration import Calibration
from hypercombiner_training.segmentation.lesions.crops import CropSampler, PreprocessedCase
from hypercombiner_training.segmentation.lesions.defaults import FittedDefaults, HeldOutCase, fit_defaults
from hypercombiner_training.segmentation.lesions.finding_patches import FindingPatches
from hypercombiner_training.segmentation.lesions.patch_source import PatchSource
from hypercombiner_training.segmentation.lesions.sampler import LesionPatchSampler
from hypercombiner_training.segmentation.lesions.slabs import make_slabs
from hypercombiner_training.segmentation.lesions.task import LesionBatchSampler, LesionTask
from hypercombiner_training.segmentation.lesions.validation import ValidationCase, simulate_cases
from hypercombiner_training.segmentation.plan import Plan
from hypercombiner_training.segmentation.recipe import SegmentationRecipe
from hypercombiner_training.segmentation.simulation import LesionDistribution
from hypercombiner_training.trainer.losses import Teachers

AUGMENTATION_MARGIN_MM = 30  # Cached beyond the field of view at inference, for rotated and shifted patches.
DIFFUSION = ("dwi", "adc")

type LesionNetwork = Combiner | FusionNet


class LesionPlan(Plan[LesionCard, LesionNetwork]):
    @cached_property
    def findings(self) -> FindingPatches | None:
        directory = self.cohort.path if self.cohort.path.is_dir() else self.cohort.path.parent
        simulation = self.recipe.simulation
        return FindingPatches.from_file(directory / simulation.findings) if simulation else None

    @staticmethod
    @override
    def load_entry(recipe: SegmentationRecipe, cache: CaseCache, entry: CohortCase) -> Subject | str:
        card = recipe.model
        assert isinstance(card, LesionCard)
        if not (entry.lesions or entry.grade == 0 or recipe.simulation):
            return "no lesion mask (for a case without lesions, give an empty mask or grade 0)"
        # The simulator needs the histograms of uncropped images.
        margin_mm = None if recipe.simulation else card.margin_mm + card.context_mm + AUGMENTATION_MARGIN_MM
        modalities = [name for name in card.network.modalities if name not in MRI]
        subject = load_cached_subject(entry, cache, modalities, margin_mm, masked=True)
        if not (case := PreprocessedCase.from_subject(subject, card, cache)).modalities:
            return "none of the model's images"
        if subject.has_lesion and not (case.volumes["lesions"].array & case.volumes["region"].array).any():
            reason = "all significant lesions are outside the gland or smaller than a voxel"
            raise InvalidValueError(reason, name="lesion")
        return subject

    @override
    def select_training(self, fold: str) -> list[Subject]:
        return [subject for subject in super().select_training(fold) if subject.lesion]

    @override
    def list_unmet_requirements(self, fold: str) -> list[str]:
        subjects, config = self.select_training(fold), self.card.network
        # A separate branch of a starting model keeps its weights if no case has its modality.
        modalities = () if self.recipe.start and not config.shared else config.modalities
        cases = {get_display_name(name): select_with_images(subjects, [name]) for name in modalities}
        cases["an image that `keep` does not name"] = self._drop_frozen_images(subjects)
        if self.findings:
            cases["DWI and ADC, to fit simulated lesions to"] = select_with_images(subjects, DIFFUSION)
        else:
            cases["a lesion"] = [subject for subject in subjects if subject.has_lesion]
        return super().list_unmet_requirements(fold) or [f"a case with {k}" for k in cases if not cases[k]]

    @override
    def build_network(self) -> LesionNetwork:
        return (FusionNet if isinstance(self.card, FusionCard) else Combiner)(self.card.network)

    @override
    def build_task(self, network: LesionNetwork, teachers: Teachers) -> LesionTask:
        return LesionTask(network, self.recipe.loss, teachers)

    @override
    def build_samplers(self, fold: str) -> tuple[LesionBatchSampler, LesionBatchSampler | None]:
        schedule, rules = self.recipe.schedule, self.recipe.rules.build_sampler(self.card.network.modalities)

        def build_crop_sampler(subjects: list[Subject], augment: bool = False) -> LesionBatchSampler:
            cases = [PreprocessedCase.from_subject(subject, self.card, self.cache) for subject in subjects]
            return LesionBatchSampler(CropSampler(cases, schedule.patch, augment), rules)

        training = self._drop_frozen_images(self.select_training(fold))
        held_out = [subject for subject in self.cohort.select_fold(fold) if subject.lesion]
        held_out_sampler = build_crop_sampler(held_out) if held_out else None
        if schedule.augmentation != "scanner":
            return build_crop_sampler(training, schedule.augmentation == "nnunet"), held_out_sampler
        slabs = self._drop_frozen_images(self._make_slabs(self.select_training(fold), fold))
        sources = [self._make_source(subject) for subject in training]
        slab_sources = [PatchSource(slab, self.card) for slab in slabs]
        distribution = self._fit_distribution(fold)
        patches = LesionPatchSampler(
            sources, schedule.patch, distribution, slab_sources, schedule.synthetic_dwi
        )
        return LesionBatchSampler(patches, rules), held_out_sampler

    @override
    def evaluate_folds(self, networks: Mapping[str, LesionNetwork], final: LesionNetwork) -> dict[str, Any]:
        def encode_fold(select: Callable[[str], Iterable[Subject]], fold: str) -> Iterator[ValidationCase]:
            return (self.encode_subject(networks[fold], s) for s in select(fold) if s.lesion)

        origin = "simulated" if any(subject.is_simulated for subject in self.cohort.subjects) else "real"
        datasets, extra_datasets = {f"{origin} lesions": partial(encode_fold, self.cohort.select_fold)}, {}
        if self.findings and isinstance(final, Combiner):
            datasets["real single slices"] = partial(encode_fold, self._make_held_out_slabs)
            extra_datasets["inserted simulated lesions"] = partial(encode_fold, self._simulate_held_out)
        calibration = Calibration(self.card, networks, datasets)
        if self.recipe.calibrate:
            calibration.select_offsets()
            if self.recipe.choose_threshold:
                calibration.select_threshold()
        metrics = calibration.compute_metrics(extra_datasets)
        defaults = FittedDefaults(defaultdict(list), {})
        if config := self.recipe.defaults:
            cases = [case for fold in networks for case in self._list_held_out(fold, calibration)]
            limits = config.max_false_positives, self.card.smallest_lesion_ml
            defaults = fit_defaults(cases, self.card.network.modalities, *limits)
        for fold in networks if self.recipe.ensemble else ():
            calibration.apply_offsets(
                networks[fold], calibration.offsets.get(fold, calibration.offsets[NO_FOLD])
            )
        calibration.apply_offsets(final, calibration.offsets[NO_FOLD])
        fields = {"figures": defaults.metrics | metrics, "threshold": calibration.thresholds[NO_FOLD]}
        members = [
            MemberCard(
                held_out_patients=hash_patients(self.cohort.select_fold(fold)),
                threshold=calibration.thresholds.get(fold, self.card.threshold),
                defaults=tuple(defaults.by_fold.get(fold, ())),
            )
            for fold in (networks if self.recipe.ensemble else ())
        ]
        return fields | {"defaults": tuple(defaults.by_fold[NO_FOLD]), "members": tuple(members)}

    def _list_held_out(self, fold: str, calibration: Calibration) -> Iterator[HeldOutCase]:
        network = calibration.networks[fold]
        assert isinstance(network, Combiner)
        model = Model(self.card, network)
        digest = compute_digest([weight.cpu().numpy() for weight in network.state_dict().values()])

        def apply_offsets(excluded_fold: str) -> tuple[float, ...]:
            calibration.apply_offsets(network, offsets := calibration.offsets[excluded_fold])
            return offsets

        def load_case(subject: Subject, inputs: tuple[str, ...]) -> tuple[EncodedCase, FindingMatcher]:
            def encode_case() -> Arrays:
                case = subject.case
                if self.card.registration != "none":
                    case = apply_alignment(case, align_case(case, subject.zones, self.card.registration)[0])
                return EncodedCase.from_case(case, subject.zones, model, inputs).to_arrays()

            assert subject.findings
            arrays = self.cache.get_arrays((subject.key, digest, self.card.model_dump_json()), encode_case)
            encoded = EncodedCase.from_arrays(arrays, subject.zones, model)
            return encoded, FindingMatcher(encoded.region, subject.findings, self.card.smallest_lesion_ml)

        for subject in self.cohort.select_fold(fold):
            inputs = tuple(name for name in self.card.network.modalities if name in subject.case.images)
            if subject.findings:
                yield HeldOutCase(
                    fold, inputs, subject.has_lesion, partial(load_case, subject, inputs), apply_offsets
                )

    def encode_subject(self, network: LesionNetwork, subject: Subject) -> ValidationCase:
        if isinstance(network, Combiner):
            return ValidationCase.from_combiner(Model(self.card, network), subject)
        case = PreprocessedCase.from_subject(subject, self.card, self.cache)
        return ValidationCase.from_fusion(network, subject, case)

    def _drop_frozen_images(self, subjects: list[Subject]) -> list[Subject]:
        """Remove the images that `keep` names, and the subjects that then have no input."""
        if not (keep := self.recipe.keep):
            return subjects
        remaining = []
        for subject in subjects:
            images = {name: image for name, image in subject.case.images.items() if name not in keep}
            if images.keys() & set(self.card.network.modalities):
                case = replace(subject.case, images=images)
                remaining.append(replace(subject, case=case, key=f"{subject.key} without {keep}"))
        return remaining

    def _make_source(self, subject: Subject) -> PatchSource:
        positions = self.findings.get_benign_positions(subject.patient) if self.findings else ()
        return PatchSource(subject, self.card, self.cache, positions, self.recipe.loss.grade_targets)

    def _make_slabs(self, subjects: list[Subject], fold: str) -> list[Subject]:
        if not (self.findings and set(DIFFUSION) <= set(self.card.network.modalities)):
            return []
        return make_slabs(self.findings, subjects, select_with_images(self.select_training(fold), DIFFUSION))

    def _make_held_out_slabs(self, fold: str) -> list[Subject]:
        return self._make_slabs(self.cohort.select_fold(fold), fold)

    def _simulate_held_out(self, fold: str) -> Iterator[Subject]:
        subjects = select_with_images(self.cohort.select_fold(fold), self.card.network.modalities)
        if distribution := self._fit_distribution(fold):
            yield from simulate_cases(list(map(self._make_source, subjects)), distribution)

    def _fit_distribution(self, fold: str) -> LesionDistribution | None:
        studies = select_with_images(self.select_training(fold), DIFFUSION)
        is_training = self.cohort.folds.hold_out(fold).is_training
        return self.findings.fit_distribution(studies, is_training) if self.findings else None
