"""The assignment of patients to training, validation and test folds."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from hypercombiner.errors import InvalidValueError, MissingInputError, add_error_context
from hypercombiner.io.manifest import read_table
from hypercombiner.utils.settings import Settings

TEST_FOLD = "test"
NO_FOLD = ""
"""The validation fold of a network that trains on all folds."""
FOLD_COUNT = 5
MIN_PATIENTS_FOR_HASHING = 50


def _normalise_fold(text: str) -> str:
    """Return "1" for "01" and for the "1.0" that spreadsheets write. Other text is only lowercased."""
    return match[1] if (match := re.fullmatch(r"0*([0-9]+)([.,]0*)?", text)) else text.lower()


Fold = Annotated[str, Field(pattern=r"^[0-9]+$", coerce_numbers_to_str=True), AfterValidator(_normalise_fold)]


class SplitConfig(Settings):
    folds: Path | None = None
    """A CSV table with the columns `patient` and `fold`. Without one, five folds are generated."""
    validation_fold: Fold = "0"
    test_fold: Fold | None = None
    """A numbered fold that is treated as the fold `test`."""
    cross_validate: bool = False
    """Whether to hold out each fold in turn, and then train on all folds."""


@dataclass(frozen=True)
class Folds:
    """The fold of each patient. Test patients are used for neither training nor validation."""

    split: SplitConfig
    stratified: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def table(self) -> dict[str, str] | None:
        if self.split.folds is None:
            return None
        folds: dict[str, str] = {}
        with add_error_context(self.split.folds):
            columns, records, _ = read_table(self.split.folds, "patient", example_header="patient,fold")
            if columns.count("fold") != 1:
                raise MissingInputError("the table needs exactly one column named 'fold'", name="fold")
            for line, cells in records:
                row = dict(zip(columns, cells, strict=False))
                patient, fold = row.get("patient") or "(blank)", _normalise_fold(row.get("fold", ""))
                if folds.setdefault(patient, fold) != fold:
                    reason = f"line {line}: patient {patient} is in two folds, {folds[patient]} and {fold}"
                    raise InvalidValueError(reason, name="patient")
        return folds

    def get_fold(self, patient: str) -> str:
        generated = self.stratified.get(patient, str(zlib.crc32(patient.encode()) % FOLD_COUNT))
        fold = generated if self.table is None else self.table.get(patient, "")
        if not (fold.isdecimal() or fold == TEST_FOLD):
            reason = f"the fold of patient {patient} is {fold or 'missing'}; give a number or `test`"
            raise InvalidValueError(reason, name="fold", sources=(str(self.split.folds),))
        return TEST_FOLD if fold == self.split.test_fold else fold

    def is_validation(self, patient: str) -> bool:
        return self.get_fold(patient) == self.split.validation_fold

    def is_training(self, patient: str) -> bool:
        return self.get_fold(patient) not in (self.split.validation_fold, TEST_FOLD)

    def hold_out(self, fold: str) -> Self:
        """Return a copy whose validation fold is `fold`, which may be `NO_FOLD`."""
        return replace(self, split=self.split.model_copy(update={"validation_fold": fold}))

    def stratify_patients(self, has_lesion: Mapping[str, bool]) -> Self:
        """Assign a small cohort round-robin, positive patients first, since a hash may leave a fold empty."""
        if self.split.folds or self.split.test_fold or len(has_lesion) >= MIN_PATIENTS_FOR_HASHING:
            return self
        order = sorted(has_lesion, key=lambda name: (not has_lesion[name], zlib.crc32(name.encode()), name))
        return replace(self, stratified={name: str(index % FOLD_COUNT) for index, name in enumerate(order)})
