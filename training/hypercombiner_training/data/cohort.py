"""A cohort whose cases are all loaded and checked before training starts."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tqdm import tqdm

from hypercombiner.errors import InputError
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.utils.filesystem import write_atomically
from hypercombiner.utils.tables import write_csv
from hypercombiner.utils.text import format_count
from hypercombiner_training.data.datasets import picai
from hypercombiner_training.data.folds import TEST_FOLD, Folds, SplitConfig
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.trainer.distributed import get_rank, get_world_size

logger = logging.getLogger(__name__)


class CohortError(InputError):
    """All problems of a cohort. The message lists one per line."""

    case_errors: dict[str, InputError]
    cohort_errors: list[InputError]


class DuplicateCaseError(InputError):
    """A case belongs to the same person as the case `original`, but has another patient name."""

    original: str


@dataclass(frozen=True)
class Cohort:
    path: Path
    folds: Folds
    subjects: list[Subject]
    excluded: dict[str, str]
    """The reason why the recipe cannot use a valid case, by case name."""
    errors: dict[str, InputError]
    patients: dict[str, str]
    """The patient of every case, including excluded and invalid ones."""

    @classmethod
    def from_path(
        cls,
        path: Path,
        split: SplitConfig,
        load_entry: Callable[[CohortCase], Subject | str],
        *,
        thread_count: int = 0,
        include_test: bool = False,
        exclude_prostatex: bool = False,
    ) -> Self:
        """Load each case with `load_entry`, which returns a subject or the reason to exclude it.

        Test patients' files are opened only with `include_test`. `exclude_prostatex` excludes the PI-CAI
        patients that are also in PROSTATEx, since a pretrained model may list them under another name.
        """
        is_picai = picai.is_picai(path)
        entries = picai.read_picai(path) if is_picai else read_cohort(path)
        folds = Folds(split.model_copy(update={"folds": split.folds or picai.FOLDS}) if is_picai else split)
        _ = folds.table  # An invalid fold table must raise here, and not once for each case.
        aliased = picai.read_prostatex_patients(path) if is_picai and exclude_prostatex else set()

        def check_entry(entry: CohortCase) -> Subject | str | InputError:
            try:
                if folds.get_fold(entry.patient) == TEST_FOLD and not include_test:
                    return "in the test fold"
                if entry.patient in aliased:
                    return "also in PROSTATEx, on which the starting model or a teacher may be trained"
                return load_entry(entry)
            except InputError as error:
                return error

        # Each process starts at a different case, so that together they fill the cache sooner.
        start = len(entries) * get_rank() // get_world_size()
        order = entries[start:] + entries[:start]
        with ThreadPoolExecutor(max(thread_count, 1)) as pool:
            checked = tqdm(pool.map(check_entry, order), "Checking", len(order), leave=False, disable=None)
            outcomes = sorted(zip((entry.name for entry in order), checked, strict=True))

        errors = {name: outcome for name, outcome in outcomes if isinstance(outcome, InputError)}
        errors |= _find_duplicates([outcome for _, outcome in outcomes if isinstance(outcome, Subject)])
        subjects = [item for name, item in outcomes if isinstance(item, Subject) and name not in errors]
        excluded = {name: outcome for name, outcome in outcomes if isinstance(outcome, str)}
        positive = {subject.patient for subject in subjects if subject.has_lesion}
        folds = folds.stratify_patients({s.patient: s.patient in positive for s in subjects})
        return cls(path, folds, subjects, excluded, errors, {entry.name: entry.patient for entry in entries})

    def select_fold(self, fold: str) -> list[Subject]:
        return [subject for subject in self.subjects if self.folds.get_fold(subject.patient) == fold]

    def require_valid(self, cohort_errors: list[InputError], *, skip_bad: bool) -> None:
        """Raise a CohortError if there are `cohort_errors`, or invalid cases that may not be skipped."""
        if cohort_errors or (self.errors and not skip_bad):
            lines = [*(f"{name}: {error}" for name, error in self.errors.items()), *map(str, cohort_errors)]
            reason = "\n  ".join([f"{self.path} has {format_count(len(lines), 'problem')}:", *lines])
            raise CohortError(reason, case_errors=self.errors, cohort_errors=cohort_errors)

    def log_summary(self) -> None:
        if get_rank() == 0:
            logger.info("Using %s.", describe_subjects(self.subjects))
            for reason, count in Counter(self.excluded.values()).items():
                logger.warning("Excluded %s: %s.", format_count(count, "case"), reason)
            for name, error in self.errors.items():
                logger.warning("Skipped %s: %s", name, error)

    def write_split(self, path: Path) -> None:
        """Write each case's fold and the reason for any exclusion. The file is a valid fold table."""
        rows, table, reasons = [], self.folds.table, self.excluded | self.errors
        for name, patient in self.patients.items():
            fold = self.folds.get_fold(patient) if table is None else table.get(patient, "")
            reason = str(reasons.get(name, ""))
            rows.append({"case": name, "patient": patient, "fold": fold, "left out": reason})
        with write_atomically(path) as temporary_path:
            write_csv(temporary_path, rows)


def describe_subjects(subjects: list[Subject]) -> str:
    patient_count = len({subject.patient for subject in subjects})
    return f"{format_count(len(subjects), 'case')} of {format_count(patient_count, 'patient')}"


def _find_duplicates(subjects: list[Subject]) -> dict[str, InputError]:
    """Find cases of one person under two patient names, who could be in both training and validation."""
    owners: dict[bytes | str, Subject] = {}
    errors: dict[str, InputError] = {}
    for subject in subjects:
        image = subject.case.images[subject.case.modalities[0]].array
        identifiers: dict[str, bytes | str] = {"image": hashlib.sha256(image.data).digest()}
        if subject.case.patient and subject.patient == subject.name:
            identifiers["DICOM patient ID"] = subject.case.patient
        for kind, identifier in identifiers.items():
            if (owner := owners.setdefault(identifier, subject)).patient != subject.patient:
                reason = f"it has the same {kind} as {owner.name}; name each one's patient in a manifest"
                errors[subject.name] = DuplicateCaseError(reason, original=owner.name)
    return errors
