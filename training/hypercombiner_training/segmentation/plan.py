"""The interface between a training run and the kind of network that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from hypercombiner.io.cohort_case import CohortCase
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.cohort import Cohort
from hypercombiner_training.data.folds import TEST_FOLD
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.segmentation.recipe import SegmentationRecipe
from hypercombiner_training.trainer.loop import Sampler, Task
from hypercombiner_training.trainer.losses import Teachers


@dataclass(frozen=True)
class Plan[CardT, NetworkT: nn.Module](ABC):
    """How one kind of network loads cases, trains and is validated. Each `fold` is the one held out."""

    recipe: SegmentationRecipe
    card: CardT
    cohort: Cohort
    cache: CaseCache

    @property
    def held_out_folds(self) -> list[str]:
        if not self.recipe.split.cross_validate:
            return [self.recipe.split.validation_fold]
        folds = {self.cohort.folds.get_fold(subject.patient) for subject in self.cohort.subjects}
        return sorted(folds - {TEST_FOLD}, key=int)

    def select_training(self, fold: str) -> list[Subject]:
        get_fold = self.cohort.folds.get_fold
        return [s for s in self.cohort.subjects if get_fold(s.patient) not in (fold, TEST_FOLD)]

    def list_unmet_requirements(self, fold: str) -> list[str]:
        """Describe each kind of case that the training set needs and does not have."""
        return [] if self.select_training(fold) else ["a case"]

    @staticmethod
    @abstractmethod
    def load_entry(recipe: SegmentationRecipe, cache: CaseCache, entry: CohortCase) -> Subject | str:
        """Return the subject, or the reason why the recipe cannot use it."""

    @abstractmethod
    def build_network(self) -> NetworkT: ...

    @abstractmethod
    def build_task(self, network: NetworkT, teachers: Teachers) -> Task[Any]: ...

    @abstractmethod
    def build_samplers(self, fold: str) -> tuple[Sampler[Any], Sampler[Any] | None]:
        """Return the batch samplers of the training set and, unless it is empty, of the held-out fold."""

    @abstractmethod
    def evaluate_folds(self, networks: Mapping[str, NetworkT], final: NetworkT) -> dict[str, Any]:
        """Validate each fold's network, calibrate `final` in place, and return the resulting card fields."""
