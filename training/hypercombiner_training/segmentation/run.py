"""One training run of a zone or lesion recipe, from a cohort to a model file and its card."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from hypercombiner.data.modalities import get_display_name
from hypercombiner.errors import InputError, InvalidValueError, LimitExceededError, MissingInputError
from hypercombiner.models.cards import MAX_MEMBER_COUNT, LesionCard
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import Model, get_storable_weights, load_model, save_model
from hypercombiner.networks.combiner import Combiner, CombinerEnsemble
from hypercombiner.utils.digest import compute_digest
from hypercombiner.utils.filesystem import write_atomically
from hypercombiner.utils.output_directory import OverwriteError
from hypercombiner.utils.text import format_list
from hypercombiner_training.data.acquisition_ranges import compute_acquisition_ranges
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.cohort import Cohort
from hypercombiner_training.data.folds import NO_FOLD
from hypercombiner_training.data.subjects import Subject, hash_patients, select_with_images
from hypercombiner_training.segmentation.lesions.plan import LesionPlan
from hypercombiner_training.segmentation.model_card import describe_validation, format_model_card
from hypercombiner_training.segmentation.plan import Plan
from hypercombiner_training.segmentation.recipe import PREPROCESSING_FIELDS, SegmentationRecipe
from hypercombiner_training.segmentation.zones.plan import ZonePlan
from hypercombiner_training.trainer.checkpoint import Checkpoint
from hypercombiner_training.trainer.distributed import get_rank
from hypercombiner_training.trainer.loop import Loop, get_local_parts
from hypercombiner_training.trainer.losses import Teachers

logger = logging.getLogger(__name__)

logger = logging.getLogger(__name__)

NO_DEFAULTS_WARNING = (
    "The starting model's default rule and score do not apply to the new weights, and none were fitted. "
    "The new model uses the pirads preset and the patch classifier, and gives no case score."
)
PRIVATE_DIRECTORY = "private"
"""The subdirectory of the output for all files that contain patients' images or names."""


class DataLeakageError(InputError):
    """A pretrained model was trained on the patients of the held-out `cases`."""

    cases: list[str]


@dataclass(frozen=True)
class RunOptions:
    cohort_path: Path
    cache: CaseCache
    device: torch.device
    worker_count: int = 0
    skip_bad: bool = False
    from_checkpoint: bool = False
    """Whether to skip training, and only calibrate, validate and save the existing checkpoints."""
    _cohorts: dict[str, Cohort] = field(default_factory=dict)

    def build_plan(self, recipe: SegmentationRecipe, *, include_test: bool = False) -> Plan[Any, Any]:
        """Load the cohort for `recipe`. Recipes that need the same data, as in an experiment, share it."""
        card, is_pretrained = recipe.model, bool(recipe.pretrained_paths)
        plan_type: type[Plan[Any, Any]] = LesionPlan if isinstance(card, LesionCard) else ZonePlan
        inputs = card.model_dump(include=PREPROCESSING_FIELDS), getattr(card.network, "modalities", None)
        key = repr((inputs, recipe.split, recipe.simulation, is_pretrained, include_test))
        if key not in self._cohorts:
            self._cohorts[key] = Cohort.from_path(
                self.cohort_path,
                recipe.split,
                partial(plan_type.load_entry, recipe, self.cache),
                thread_count=self.worker_count,
                include_test=include_test,
                exclude_prostatex=is_pretrained,
            )
        return plan_type(recipe, card, self._cohorts[key], self.cache)

    def adapt_recipe(self, recipe: SegmentationRecipe) -> SegmentationRecipe:
        """Omit each modality that some fold cannot train. A pretrained model or a fixed rule needs all."""
        card = recipe.model
        if not (recipe.adapt_modalities and isinstance(card, LesionCard)):
            return recipe
        modalities = card.network.modalities
        if recipe.pretrained_paths or recipe.rules.get_fixed_rule(modalities):
            return recipe
        plan = self.build_plan(recipe)
        if plan.cohort.errors and not self.skip_bad:  # The invalid cases may have the missing images.
            return recipe
        subsets = [subjects for fold in plan.held_out_folds if (subjects := plan.select_training(fold))]
        present = tuple(name for name in modalities if all(select_with_images(s, [name]) for s in subsets))
        if present in (modalities, ()):
            return recipe
        if get_rank() == 0:
            omitted = format_list(
                [get_display_name(name) for name in modalities if name not in present], "or"
            )
            logger.warning("The model has no branch for %s, which a fold's training cases lack.", omitted)
        network = replace(card.network, modalities=present)
        return recipe.model_copy(update={"model": card.model_copy(update={"network": network})})


@dataclass(frozen=True)
class TrainingRun:
    recipe: SegmentationRecipe
    output_directory: Path
    options: RunOptions

    @property
    def model_path(self) -> Path:
        return self.output_directory / f"{self.recipe.model.kind}.safetensors"

    @cached_property
    def plan(self) -> Plan[Any, Any]:
        return self.options.build_plan(self.recipe)

    @cached_property
    def pretrained_models(self) -> dict[Path, Model[Any, Any]]:
        """The starting model and the teachers."""
        return {path: load_model(path, self.options.device) for path in self.recipe.pretrained_paths}

    def write_outputs(self) -> Path:
        """Check the inputs, train, and return the model file, which is written last."""
        if (path := self.model_path).exists() and not self.options.from_checkpoint:
            reason = f"{path} already exists, and a trained model is never overwritten"
            raise OverwriteError(reason, option="output_directory")
        self.check_inputs()
        self.train_model()
        return path

    def check_inputs(self, *, quiet: bool = False) -> None:
        """Check the recipe and the pretrained models, and raise one CohortError for all data problems."""
        get_local_parts(self.recipe.schedule)
        for path, model in self.pretrained_models.items():
            if _describe_inputs(model.card) != _describe_inputs(self.recipe.model):
                reason = f"{path} must have the recipe's kind, spacing, modalities and sees_zones"
                raise InvalidValueError(reason, name="distillation.teachers")
        cohort, errors = self.plan.cohort, list[InputError]()
        if self.recipe.ensemble and (fold_count := len(self.plan.held_out_folds)) > MAX_MEMBER_COUNT:
            reason = f"split.folds has {fold_count} folds; the limit for an ensemble is {MAX_MEMBER_COUNT}"
            errors.append(LimitExceededError(reason, limit=MAX_MEMBER_COUNT))
        for fold in self.plan.held_out_folds or ["0"]:
            for needed in self.plan.list_unmet_requirements(fold):
                errors.append(MissingInputError(f"training without fold {fold} needs {needed}", name=needed))
            if not (held_out := cohort.select_fold(fold)):
                errors.append(MissingInputError(f"validation fold {fold} has no cases", name=f"fold {fold}"))
            errors += self.find_leakage(held_out, f"validation fold {fold}")
        cohort.require_valid(errors, skip_bad=self.options.skip_bad)
        if not quiet:
            cohort.log_summary()

    def find_leakage(self, subjects: list[Subject], set_name: str) -> Iterator[DataLeakageError]:
        for path, model in self.pretrained_models.items():
            trained = set(model.card.training_patients)
            if cases := [subject.name for subject in subjects if hash_patient_id(subject.patient) in trained]:
                yield DataLeakageError(f"{path} was trained on {', '.join(cases)} of {set_name}", cases=cases)

    def train_model(self) -> None:
        """Train each fold's network and the final one, resuming from any checkpoints, and save the model."""
        distillation, teachers = self.recipe.distillation, Teachers()
        if distillation:
            teacher_networks = [self.pretrained_models[path].network for path in distillation.teachers]
            teachers = Teachers(teacher_networks, distillation.weight)
        networks = {fold: self._train_network(fold, teachers) for fold in self.plan.held_out_folds}
        final_fold = NO_FOLD if self.recipe.split.cross_validate else self.plan.held_out_folds[0]
        if distillation and not distillation.teachers:
            teachers = Teachers(list(networks.values()), distillation.weight)
        if self.recipe.ensemble:
            final: nn.Module = CombinerEnsemble(cast(list[Combiner], list(networks.values())))
        else:
            final = networks.get(final_fold) or self._train_network(final_fold, teachers)
        if get_rank() == 0:
            self._save_model(networks, final, self.plan.select_training(final_fold))

    def _train_network(self, fold: str, teachers: Teachers) -> nn.Module:
        recipe, plan, private_directory = self.recipe, self.plan, self.output_directory / PRIVATE_DIRECTORY
        name = recipe.model.kind + (f"-fold-{fold}" if recipe.split.cross_validate and fold else "")
        private_directory.mkdir(parents=True, exist_ok=True)
        private_directory.chmod(0o700)
        torch.manual_seed(recipe.schedule.seed)
        network: nn.Module = plan.build_network().to(self.options.device)
        if recipe.start:
            start = self.pretrained_models[recipe.start].network
            start = start.get_member(int(fold or 0)) if isinstance(start, CombinerEnsemble) else start
            network.load_state_dict(start.state_dict())
        subjects, path = plan.select_training(fold), self.output_directory / f"{name}-checkpoint.safetensors"
        checkpoint = Checkpoint(path, _digest_run(recipe, subjects), compute_digest(hash_patients(subjects)))
        if self.options.from_checkpoint:
            checkpoint.load_weights(network)
        else:
            log_directory = private_directory / "curves" / name
            loop = Loop(recipe.schedule, checkpoint, log_directory, self.options.worker_count)
            loop.fit(plan.build_task(network, teachers), *plan.build_samplers(fold))
        network.load_state_dict(get_storable_weights(network))  # Validate at the precision of the model file.
        return network.eval().requires_grad_(False)

    def _save_model(self, networks: dict[str, nn.Module], final: nn.Module, training: list[Subject]) -> None:
        """Validate the folds' `networks`, and write `final`, trained on `training`, with its card."""
        recipe, cohort, card = self.recipe, self.plan.cohort, self.recipe.model
        start = self.pretrained_models[recipe.start] if recipe.start else None
        fields = self.plan.evaluate_folds(networks, final)
        if start:  # Its metrics on the same cases show whether fine-tuning helped.
            plan = replace(self.plan, recipe=recipe.model_copy(update={"calibrate": False, "defaults": None}))
            before = plan.evaluate_folds(dict.fromkeys(networks, start.network), start.network)["figures"]
            fields["figures"] |= {f"Before fine-tuning, {name}": value for name, value in before.items()}
        pretrained = [model.card for model in self.pretrained_models.values()]
        training_patients = set(hash_patients(training)).union(*(c.training_patients for c in pretrained))
        validation_patients = hash_patients(s for fold in networks for s in cohort.select_fold(fold))
        reused = any(set(validation_patients) & set(other.validation_patients) for other in pretrained)
        fields |= {
            "training_patients": tuple(sorted(training_patients)),
            "validation_patients": validation_patients,
            "figures": {name: round(value, 3) for name, value in fields["figures"].items()},
            "method": describe_validation(recipe, len(networks), reused=reused),
        }
        if isinstance(card, LesionCard):
            fields |= compute_acquisition_ranges(training, card, start.card if start else None)
            if start and start.card.defaults and not fields["defaults"]:
                logger.warning(NO_DEFAULTS_WARNING)
        if any(subject.is_simulated for subject in cohort.subjects):
            fields["training_data"] = f"Simulated data. {card.training_data}"
        card = card.model_copy(update=fields)
        cohort.write_split(self.output_directory / PRIVATE_DIRECTORY / f"{card.kind}-split.csv")
        with write_atomically(self.model_path) as temporary_path:
            save_model(card, final, temporary_path)
            self.model_path.with_suffix(".md").write_text(format_model_card(card, temporary_path), "utf-8")


def _digest_run(recipe: SegmentationRecipe, subjects: list[Subject]) -> str:
    """Digest all that determines the weights. The card's text may be corrected before a run resumes."""
    objective = recipe.model_dump(include={"keep", "rules", "loss", "distillation"})
    model = recipe.model.model_dump(include=PREPROCESSING_FIELDS | {"network", "window_mm"})
    settings = objective, [model, recipe.schedule.model_dump(exclude={"checkpoint_every"})]
    return compute_digest(settings, [s.key for s in subjects], recipe.start, recipe.simulation is not None)


def _describe_inputs(card: Any) -> list[object]:
    """Return the card's values that determine the arrays that its network receives."""
    values = dict(card) | vars(card.network)
    keys = "kind", "spacing", "window_mm", "adc_reference", "modalities", "sees_zones"
    return [values.get(key) for key in keys]
