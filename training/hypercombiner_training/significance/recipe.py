"""A significance recipe: the findings, and either model selection or the experiment of Lapa et al."""

from pathlib import Path
from typing import Annotated, Literal, Self, override

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hypercombiner.networks.classifiers import ClassifierConfig
from hypercombiner.networks.crf import MIN_KERNEL_WIDTH
from hypercombiner.significance.card import MAX_MEMBERS, MemberConfig, SignificanceCard
from hypercombiner.significance.contrast import ContrastConfig
from hypercombiner.utils.settings import Settings
from hypercombiner_training.data.folds import Fold, SplitConfig

type NonEmpty[T] = Annotated[tuple[T, ...], Field(min_length=1)]
OptimiserName = Literal["sgd", "adam", "rmsprop"]
Momentum = Annotated[float, Field(ge=0, lt=1)]
KernelWidth = Annotated[float, Field(ge=MIN_KERNEL_WIDTH, le=8)]


class TrainingConfig(Settings):
    """The hyperparameters of a convolutional classifier."""

    optimiser: OptimiserName = "adam"
    learning_rate: PositiveFloat = 1e-3
    momentum: Momentum = 0.9
    """This is also Adam's first beta and RMSprop's smoothing constant."""
    decay: NonNegativeFloat = 0
    """The learning rate is divided by 1 + decay * step."""
    nesterov: bool = False
    amsgrad: bool = False
    batch: PositiveInt = 6
    """A batch that is larger than the training set is the whole set."""
    epochs: PositiveInt = 350
    patience: PositiveInt = 15
    """With a validation set, training stops after this many epochs without a lower validation loss."""
    augment: bool = False


class Candidate(Settings):
    """A network with its hyperparameters. The penalties apply only to the contrast architecture."""

    network: MemberConfig
    training: TrainingConfig = TrainingConfig()
    ridge: PositiveFloat = 0.1
    steadiness: NonNegativeFloat = 4
    """The penalty on the variance of a finding's logit over simulated rescans."""

    @override
    def __str__(self) -> str:
        if isinstance(self.network, ContrastConfig):
            values = self.network.model_dump(exclude={"architecture"})
            values |= {"ridge": self.ridge, "steadiness": self.steadiness}
        else:
            values = {"width": self.network.width, "learning_rate": self.training.learning_rate}
        return f"{self.network.architecture} ({', '.join(f'{key} {values[key]:g}' for key in values)})"


class SelectionConfig(Settings):
    networks: NonEmpty[MemberConfig]
    training: NonEmpty[TrainingConfig] = (TrainingConfig(),)
    ridge: NonEmpty[PositiveFloat] = (0.1,)
    steadiness: NonEmpty[NonNegativeFloat] = (4,)
    keep: int = Field(default=1, ge=1, le=MAX_MEMBERS)
    """The number of best candidates that form the ensemble."""
    most_drift: float = Field(default=1, gt=0, le=1)
    """A candidate ranks last if its probability changes by more than this in over 5% of simulated rescans."""
    rescans: int = Field(default=8, ge=1, le=100)
    inner_folds: int = Field(default=5, ge=2)
    seeds: PositiveInt = 5

    def list_candidates(self) -> list[Candidate]:
        """Combine each network with each `training`, or a contrast network with each pair of penalties."""
        penalties = [{"ridge": r, "steadiness": s} for r in self.ridge for s in self.steadiness]
        schedules = [{"training": training} for training in self.training]
        return [
            Candidate.model_validate({"network": network, **options})
            for network in self.networks
            for options in (penalties if isinstance(network, ContrastConfig) else schedules)
        ]


class SearchSpace(Settings):
    """The values that configurations are sampled from. The defaults are the paper's Table 4."""

    optimiser: NonEmpty[OptimiserName] = ("sgd", "adam", "rmsprop")
    learning_rate: NonEmpty[PositiveFloat] = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
    momentum: NonEmpty[Momentum] = (0, 0.9, 0.99, 0.999)
    decay: NonEmpty[NonNegativeFloat] = (0, 0.1, 0.01, 0.001)
    nesterov: NonEmpty[bool] = (False, True)
    amsgrad: NonEmpty[bool] = (False, True)
    alpha: NonEmpty[KernelWidth] = (0.5, 1, 2, 3)
    beta: NonEmpty[KernelWidth] = (0.5, 1, 2, 3)
    gamma: NonEmpty[KernelWidth] = (0.5, 1, 2, 3)


class Table6Row(Settings):
    """One row of Table 6. Values that its `network.crf` or `training` sets are not searched."""

    network: ClassifierConfig
    training: TrainingConfig = TrainingConfig()
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or self.network.architecture


class Table6Config(Settings):
    rows: NonEmpty[Table6Row]
    training: TrainingConfig = TrainingConfig()
    """The hyperparameters that are fixed for all rows."""
    search: SearchSpace = SearchSpace()
    configurations: PositiveInt = 20
    tries: PositiveInt = 30
    """The number of runs per configuration. The one with the best mean validation AUROC is selected."""
    repeats: int = Field(default=30, ge=2)
    """The number of further runs of the selected configuration, which are tested."""
    test_fold: Fold = "0"


class SignificanceRecipe(Settings):
    model: SignificanceCard
    findings: Path
    """Stored patches (.npz) or the PROSTATEx table of findings (.csv), relative to the cohort's directory."""
    seed: int = Field(default=0, ge=0)
    split: SplitConfig = SplitConfig()
    selection: SelectionConfig | None = None
    experiment: Table6Config | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.selection is None) == (self.experiment is None):
            raise ValueError("give either [selection] or [experiment]")
        for network in self.selection.networks if self.selection else ():
            self.model.patches.require_compatible(network)
        if self.experiment and self.experiment.test_fold == self.split.validation_fold:
            raise ValueError("experiment.test_fold must differ from split.validation_fold")
        if self.experiment and len({row.name for row in self.experiment.rows}) < len(self.experiment.rows):
            raise ValueError("experiment.rows that share an architecture need distinct labels")
        return self
