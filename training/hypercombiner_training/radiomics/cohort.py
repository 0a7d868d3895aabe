"""The cases on which a radiomics recipe trains, and the inputs that all of them have."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tqdm import tqdm

from hypercombiner.data.volume import Volume
from hypercombiner.errors import InvalidValueError, MissingInputError, add_error_context
from hypercombiner.io.cohort import read_cohort
from hypercombiner.radiomics.card import PET_FEATURES, get_source_images
from hypercombiner.radiomics.prepared_case import PreparedCase
from hypercombiner_training.data.folds import TEST_FOLD, Folds
from hypercombiner_training.data.subjects import Subject, ensure_zones, load_subject
from hypercombiner_training.radiomics.labels import label_voxels
from hypercombiner_training.radiomics.settings import InputSet, RadiomicsRecipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RadiomicsCohort:
    recipe: RadiomicsRecipe
    subjects: list[Subject]
    patient_folds: dict[str, str]
    input_sets: list[InputSet]
    """The recipe's input sets, restricted to the inputs that every case has. Shuffled controls come last."""

    @classmethod
    def from_path(cls, recipe: RadiomicsRecipe, path: Path) -> Self:
        """Load every case that has a lesion mask, even an empty one. Test patients' files are not opened."""
        get_fold = Folds(recipe.split).get_fold
        cases = [case for case in read_cohort(path) if case.lesions and get_fold(case.patient) != TEST_FOLD]
        patient_folds = {case.patient: get_fold(case.patient) for case in cases}
        if len(set(patient_folds.values())) < 2:
            reason = "radiomics training needs cases with a lesion mask in at least two folds"
            raise MissingInputError(reason, name="lesion", sources=(str(path),))
        requested = dict.fromkeys(name for item in recipe.inputs for name in (*item.images, *item.values))
        images = get_source_images(requested)
        subjects = [load_subject(case, images) for case in tqdm(cases, "Reading", disable=None)]
        subjects = [ensure_zones(subject) for subject in subjects]
        for subject in subjects:
            with add_error_context(subject.name):
                _validate_ground_truth(subject)

        available = set.intersection(*({*subject.case.images, *subject.case.values} for subject in subjects))
        available.update(PET_FEATURES if "pet" in available else ())
        input_sets = {part.name: part for item in recipe.inputs if (part := item.restrict_to(available))}
        omitted = ", ".join(name for name in requested if name not in available)
        if all(item.shuffled for item in input_sets.values()):
            cause = f"some cases lack {omitted}" if omitted else "every input set has shuffled labels"
            raise InvalidValueError(f"no model can be saved: {cause}", name="inputs", sources=(str(path),))
        if omitted:
            logger.warning("These inputs are omitted, because some cases lack them: %s.", omitted)
        return cls(recipe, subjects, patient_folds, sorted(input_sets.values(), key=lambda i: i.shuffled))

    @property
    def features(self) -> list[str]:
        """The union of the candidate and the fixed features of all input sets."""
        features: list[str] = []
        for inputs in self.input_sets:
            features += inputs.list_candidate_features(self.recipe.model.extraction) + inputs.fixed_features
        return list(dict.fromkeys(features))

    def prepare_subject(self, subject: Subject) -> tuple[PreparedCase, Volume]:
        """Return the model's inputs, and the voxel labels on the grid of their `gland.zones`."""
        assert subject.lesion is not None
        with add_error_context(subject.name):
            case = PreparedCase.from_case(self.recipe.model, subject.case, subject.zones, self.features)
        labels = label_voxels(subject.zones, subject.lesion, self.recipe.sampling)
        return case, labels.embed(case.gland.zones.grid)


def _validate_ground_truth(subject: Subject) -> None:
    if subject.lesion is None or not subject.lesion.array.any():
        return
    if subject.grade == 0:
        raise InvalidValueError("the lesion mask is not empty, but the grade is 0 (benign)", name="grade")
    if not subject.zones.array[subject.lesion.array].any():
        raise InvalidValueError("all lesions lie outside the gland; check both masks", name="lesion")
