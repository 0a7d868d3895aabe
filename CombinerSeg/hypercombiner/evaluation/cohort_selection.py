"""Inclusion and exclusion of a cohort's cases, and their grouping into patients."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from hypercombiner.data.modalities import RULE_INPUTS, get_display_name
from hypercombiner.data.volume import Array
from hypercombiner.errors import InputError, MissingInputError
from hypercombiner.evaluation.jobs import CaseRecord
from hypercombiner.utils.text import format_list

TRAINED, FAILED = "trained on", "failed"
"""The statuses of excluded cases in cases.csv."""
ALIAS_USE = "to train the lesion model, under the name of another of their cases"
PICAI_STUDY_NAME = re.compile(r"^(1\d{4})_1\d{6}$")  # <patient ID>_<study ID>


class EmptyCohortError(InputError):
    """Every case of the cohort is excluded."""

    failed_count: int
    trained_count: int


@dataclass
class CohortSelection:
    names: Sequence[str]
    """All case names, in the cohort's order."""
    included: dict[str, CaseRecord] = field(default_factory=dict)
    excluded: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The status of each excluded case, and the reason."""

    def include_cases(self, records: Sequence[CaseRecord], *, include_trained: bool) -> None:
        """Include `records`. Prior use of one case counts as prior use of all of that patient's cases."""
        pairs = list(zip(assign_patient_indices(records), records, strict=True))
        uses = {patient: record.prior_use for patient, record in pairs if record.prior_use}
        known: defaultdict[int, set[str]] = defaultdict(set)
        for patient, record in pairs:
            known[patient].update(record.held_out_patients)
        by_name = {}
        for patient, record in pairs:
            # Only the member that held the patient out is unbiased, and this case did not select it.
            alias_use = ALIAS_USE if known[patient] != set(record.held_out_patients) else ""
            by_name[record.name] = replace(record, prior_use=uses.get(patient, alias_use))
        for record in (by_name[name] for name in self.names if name in by_name):
            self.included[record.name] = record
            if record.prior_use and not include_trained:
                self.exclude_case(record.name, f"this patient was used {record.prior_use}", TRAINED)
        self.require_cases()

    def exclude_case(self, name: str, reason: str, status: str = FAILED) -> None:
        self.included.pop(name, None)
        self.excluded[name] = status, reason

    def count_excluded(self) -> Counter[str]:
        return Counter(status for status, _ in self.excluded.values())

    def require_cases(self) -> None:
        if self.included:
            return
        failed, trained = (self.count_excluded()[status] for status in (FAILED, TRAINED))
        name = min(self.excluded, key=lambda name: self.excluded[name][0] == TRAINED)
        reason = (
            f"no case can be scored: {failed} failed, and {trained} trained a model or selected the rule, "
            f"which would bias the metrics upward. For example, {name}: {self.excluded[name][1]}"
        )
        option = "include_trained" if trained else None
        raise EmptyCohortError(reason, option=option, failed_count=failed, trained_count=trained)

    def count_inputs(self) -> dict[str, int]:
        """Count the included cases that have each input. The standard inputs come first."""
        counts = Counter(name for record in self.included.values() for name in record.inputs)
        return {name: counts[name] for name in [*RULE_INPUTS, *sorted(counts)] if counts[name]}

    def find_common_inputs(self) -> tuple[str, ...]:
        """Return the inputs that at least half of the cases have, or else the first input."""
        counts = self.count_inputs()
        return tuple(name for name in counts if 2 * counts[name] >= len(self.included)) or tuple(counts)[:1]

    def restrict_inputs(self, inputs: Sequence[str]) -> None:
        """Remove all other inputs from the records."""
        available = self.count_inputs()
        if missing := [name for name in inputs if name not in available]:
            absent, present = map(get_display_name, missing), map(get_display_name, available)
            reason = f"no case has {format_list(absent, 'or')}; the cohort has {format_list(present)}"
            raise MissingInputError(reason, name=missing[0], option="inputs")
        for record in self.included.values():
            remaining = [name for name in inputs if name in record.inputs]
            usable = [name for name in remaining if name in record.usable_inputs]
            self.included[record.name] = replace(record, inputs=remaining, usable_inputs=usable)

    def require_inputs(self, get_required_inputs: Callable[[CaseRecord], Sequence[str]]) -> None:
        """Exclude the cases that lack a required input, which must never be treated as "no lesion"."""
        for record in list(self.included.values()):
            try:
                reasons = [
                    f"{get_display_name(name)}: {record.input_errors.get(name, 'the input is missing')}"
                    for name in get_required_inputs(record)
                    if name not in record.usable_inputs
                ]
            except InputError as error:
                reasons = [str(error)]
            if reasons:
                self.exclude_case(record.name, "; ".join(reasons))
        self.require_cases()


def assign_patient_indices(records: Sequence[CaseRecord]) -> Array:
    """Group cases that share a patient label, identical images or, if they have no label, a DICOM ID."""
    groups = DisjointSet(record.name for record in records)
    first_cases: dict[str, str] = {}
    for record in records:
        label = "label " + PICAI_STUDY_NAME.sub(r"\1", record.patient)
        dicom_patient = record.dicom_patient if record.patient == record.name else ""
        for key in filter(None, (label, record.image_checksum, dicom_patient)):
            groups.merge(record.name, first_cases.setdefault(key, record.name))
    # Indices follow the case names, so that the order in which jobs finish cannot change the split.
    return np.unique([min(groups.subset(record.name)) for record in records], return_inverse=True)[1]
