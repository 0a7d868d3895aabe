"""The recipe of a zone or lesion network: the card of the model to create, and how to train it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from hypercombiner.errors import InvalidValueError
from hypercombiner.models.cards import AnatomyCard, LesionCard
from hypercombiner.utils.settings import Settings
from hypercombiner_training.data.folds import SplitConfig
from hypercombiner_training.segmentation.early_fusion import FusionCard
from hypercombiner_training.segmentation.rule_sampling import RuleConfig
from hypercombiner_training.trainer.schedule import Schedule

PREPROCESSING_FIELDS = {"spacing", "margin_mm", "context_mm", "adc_reference"}
"""The fields of a lesion card that determine how a case is preprocessed."""

Fraction = Annotated[float, Field(ge=0, le=1)]
PatchLength = Annotated[int, Field(ge=1, le=512)]


class PatchSchedule(Schedule):
    patch: tuple[PatchLength, PatchLength, PatchLength]
    augmentation: Literal["scanner", "nnunet", "none"] = "scanner"
    synthetic_dwi: bool = False
    """Whether a case that has ADC but no DWI gets a high-b image synthesised from its ADC and T2W."""


class SimulationConfig(Settings):
    findings: Path
    """The finding patches that simulated lesions are fitted to, relative to the cohort's directory."""


class LossConfig(Settings):
    """The weights of the paper's Equation 3 on each modality's own map and on the combined map."""

    own: NonNegativeFloat = 1
    combined: NonNegativeFloat = 0.5
    entropy: NonNegativeFloat = 6
    """The cross-entropy weight, relative to Dice. Dice alone gives binary maps that no rule can weigh."""
    grade_targets: tuple[Fraction, Fraction] = (0, 0)
    """The targets within benign and grade group 1 findings. That of a significant finding is 1."""


class DistillationConfig(Settings):
    teachers: tuple[Path, ...] = ()
    """Model files. Without any, the networks of the cross-validation teach the final network."""
    weight: float = Field(0.5, gt=0, le=1)
    """The fraction of each target that is the teachers' mean prediction. The rest is the mask."""


class DefaultsConfig(Settings):
    max_false_positives: PositiveFloat = 0.6
    """The most false positives per case that the default rule may give on the held-out cases."""


class SegmentationRecipe(Settings):
    model: Annotated[AnatomyCard | LesionCard | FusionCard, Field(discriminator="kind")]
    schedule: PatchSchedule
    start: Path | None = None
    """The model to fine-tune."""
    keep: tuple[str, ...] = ()
    """The modalities whose branches are frozen. Their images are not used for training."""
    calibrate: bool = True
    """Whether to select each modality's logit offset on the held-out cases."""
    choose_threshold: bool = True
    """Whether to select the default threshold too. `read_recipe` turns it off if a threshold is given."""
    adapt_modalities: bool = False
    """Whether to omit the modalities that the cohort lacks. `read_recipe` turns it on if none is named."""
    split: SplitConfig = SplitConfig()
    rules: RuleConfig = RuleConfig()
    loss: LossConfig = LossConfig()
    simulation: SimulationConfig | None = None
    distillation: DistillationConfig | None = None
    defaults: DefaultsConfig | None = None
    """With this table, a default rule and a significance score are fitted on the held-out cases."""
    ensemble: bool = False
    """Whether to save the networks of the cross-validation, instead of training one more on all folds."""

    @property
    def pretrained_paths(self) -> tuple[Path, ...]:
        """The starting model and the teachers."""
        teachers = self.distillation.teachers if self.distillation else ()
        return (self.start, *teachers) if self.start else teachers

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if isinstance(self.model, AnatomyCard):
            keys = self.model_fields_set & {"rules", "loss", "simulation"}
            if keys or self.schedule.augmentation != "scanner":
                key = min(keys, default="schedule.augmentation")
                raise InvalidValueError(f"{key} is only for lesion models", name=key)
        else:
            self.rules.build_sampler(self.model.network.modalities)
        scanner_options = {
            "simulation": self.simulation,
            "schedule.synthetic_dwi": self.schedule.synthetic_dwi,
            "loss.grade_targets": any(self.loss.grade_targets),
        }
        for key, is_set in scanner_options.items():
            if is_set and self.schedule.augmentation != "scanner":
                raise InvalidValueError(f'{key} needs schedule.augmentation = "scanner"', name=key)
        if (self.defaults or self.ensemble) and not (
            self.model.kind == "lesions" and self.split.cross_validate
        ):
            key = "defaults" if self.defaults else "ensemble"
            raise InvalidValueError(f"{key} needs a lesion model and split.cross_validate", name=key)
        if self.keep:
            config = self.model.network if self.model.kind == "lesions" else None
            if not (self.start and config and not config.shared and set(self.keep) < set(config.modalities)):
                reason = "keep must name some, but not all, of a starting model's separate branches"
                raise InvalidValueError(reason, name="keep")
        if not (self.loss.own or self.loss.combined):
            raise InvalidValueError("loss.own and loss.combined cannot both be 0", name="loss")
        trains_final_network = self.split.cross_validate and not self.ensemble
        if self.distillation and not (self.distillation.teachers or trains_final_network):
            reason = "distillation needs teachers, or split.cross_validate with ensemble = false"
            raise InvalidValueError(reason, name="distillation")
        if self.split.test_fold == self.split.validation_fold and not self.split.cross_validate:
            reason = f"split.test_fold and split.validation_fold must differ; both are {self.split.test_fold}"
            raise InvalidValueError(reason, name="split.test_fold")
        return self
