"""The tables of a radiomics recipe. Where Chan et al. give a value, it is the default."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hypercombiner.data.modalities import IMAGES, get_display_name
from hypercombiner.radiomics.card import SCALAR_FEATURES, RadiomicsCard, prefix_features
from hypercombiner.radiomics.classifiers import MAX_SUPPORT_VECTORS, MAX_TREES
from hypercombiner.radiomics.context import CONTEXT_FEATURES, POSITION_FEATURES
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.utils.settings import Settings
from hypercombiner_training.data.folds import SplitConfig

type ClassifierKind = Literal["forest", "svc"]
type Fraction = Annotated[float, Field(gt=0, le=1)]
type LeafFraction = Annotated[float, Field(gt=0, lt=0.5)]


class InputSet(Settings):
    """One `[[inputs]]` table: a set of features, and the classifiers to compare on it."""

    name: str = Field(pattern=r"^[^:|]+$")
    texture: tuple[str, ...] = ()
    """Images whose radiomic features are candidates for selection, as in Chan et al."""
    values: tuple[str, ...] = ()
    """Clinical and PET values that are also candidates."""
    context: tuple[str, ...] = ()
    """Images whose context features are always used."""
    place: bool = False
    """Whether the zone and position features are always used."""
    classifiers: tuple[ClassifierKind, ...] = Field(default=("forest", "svc"), min_length=1)
    shuffled: bool = False
    """Whether this is a negative control, trained on shuffled labels and scored against the true ones."""

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        for names, known in ((self.images, IMAGES), (self.values, SCALAR_FEATURES)):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{unknown[0]} is not one of {', '.join(known)}")
        if not (self.images or self.values or self.place):
            raise ValueError("set at least one of texture, context, values and place")
        return self

    @property
    def images(self) -> tuple[str, ...]:
        return (*self.texture, *self.context)

    @property
    def fixed_features(self) -> tuple[str, ...]:
        """The features that bypass selection, because they are informative mainly in combination."""
        context = prefix_features(self.context, CONTEXT_FEATURES)
        return tuple(dict.fromkeys((*context, *(POSITION_FEATURES if self.place else ()))))

    def list_candidate_features(self, extraction: Extraction) -> tuple[str, ...]:
        """Return the features among which feature selection chooses."""
        texture = prefix_features(self.texture, extraction.list_features())
        return tuple(dict.fromkeys((*texture, *self.values)))

    def restrict_to(self, available: Collection[str]) -> Self | None:
        """Drop unavailable inputs and rename the set after the rest. Return None if it loses all images."""
        remaining = {
            key: tuple(name for name in getattr(self, key) if name in available)
            for key in ("texture", "context", "values")
        }
        subset = self.model_copy(update=remaining)
        if not (subset.images if self.images else subset.values or subset.place):
            return None
        if subset == self:
            return self
        labels = {key: ", ".join(map(get_display_name, names)) for key, names in remaining.items()}
        parts = [f"{label} {key}" for key, label in labels.items() if label]
        name = " + ".join([*parts, *["place"] * self.place, *["shuffled labels"] * self.shuffled])
        return subset.model_copy(update={"name": name})


class SamplingConfig(Settings):
    margin_mm: NonNegativeFloat = 3.3
    """The minimum distance of a benign voxel from any tumour."""
    smallest_focus_mm: NonNegativeFloat = 5
    """A focus is excluded if its largest axial section is smaller than a disc of this diameter."""
    flips: bool = True
    """Whether a case with tumour is also sampled flipped along each axis."""
    tumour_voxels: int = Field(default=100, ge=10)
    """The sample size per case and flip."""
    benign_voxels: int = Field(default=400, ge=10)
    """The sample size per case, over all its flips."""


class ReductionConfig(Settings):
    most_correlation: Fraction = 0.9
    """The maximum absolute correlation between two selected features."""
    anova_share: Fraction = 0.1
    """The fraction of the uncorrelated features that the ANOVA ranking retains."""
    features: int = Field(default=50, ge=1, le=500)
    """The number of features that the Gini ranking retains."""


class TuningConfig(Settings):
    folds: int = Field(default=5, ge=2)
    voxels: int = Field(default=9000, ge=200, le=MAX_SUPPORT_VECTORS)
    """The maximum sample size for the last round of the search, and for a support vector classifier."""
    trees: int = Field(default=200, ge=1, le=MAX_TREES)
    search_trees: PositiveInt = 50
    """The size of the forests that only compare hyperparameters or rank features."""
    leaf_shares: tuple[LeafFraction, ...] = Field(default=(0.002, 0.005, 0.012, 0.03), min_length=1)
    """The grid for `min_samples_leaf`, as fractions of the training voxels."""
    feature_shares: tuple[Fraction, ...] = Field(default=(0.1, 0.2, 0.4), min_length=1)
    """The grid for `max_features`, as fractions of the features."""
    costs: tuple[PositiveFloat, ...] = Field(default=(0.03, 0.3, 3, 30), min_length=1)
    """The grid for the support vector classifier's `C`."""
    gammas: tuple[PositiveFloat, ...] = Field(default=(0.1, 0.3, 1), min_length=1)
    """The grid for its `gamma`. Each value is divided by the number of features."""


class RadiomicsRecipe(Settings):
    model: RadiomicsCard
    inputs: tuple[InputSet, ...] = Field(min_length=1)
    """The input sets to compare. The first that is available in the cohort gives the saved model."""
    grade: bool = True
    """Whether to add a grade classifier, if the cohort has enough graded patients."""
    seed: int = Field(0, ge=0)
    sampling: SamplingConfig = SamplingConfig()
    reduction: ReductionConfig = ReductionConfig()
    tuning: TuningConfig = TuningConfig()
    split: SplitConfig = SplitConfig()

    @model_validator(mode="after")
    def _validate_tables(self) -> Self:
        if keys := self.split.model_fields_set & {"validation_fold", "cross_validate"}:
            raise ValueError(f"split.{min(keys)} does not apply: every fold is held out in turn")
        if len({inputs.name for inputs in self.inputs}) < len(self.inputs):
            raise ValueError("each [[inputs]] table needs a unique name")
        return self
