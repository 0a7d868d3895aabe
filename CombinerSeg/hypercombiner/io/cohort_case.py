"""The files of one cohort case, with its ground truth."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hypercombiner.io.cases import CaseFiles


@dataclass(frozen=True)
class LesionFiles:
    """The outlines of one finding, or of several that share a grade."""

    masks: Mapping[str, Path]
    """A mask for each image on which the finding was outlined: "t2w", "adc" or both."""
    grade: int | None = None
    """The ISUP grade group, with 0 for benign. An ungraded finding counts as significant."""
    is_single_finding: bool = False
    """Whether each mask is known to outline one lesion, so that its stray specks can be removed."""


@dataclass(frozen=True)
class CohortCase:
    """A case and its ground truth: lesion masks, and the patient's ISUP grade group (0 for benign)."""

    name: str
    files: CaseFiles
    lesions: tuple[LesionFiles, ...] = ()
    patient: str = ""
    """Defaults to `name`."""
    grade: int | None = None
    """Defaults to the highest grade of `lesions`, if all of them have one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "patient", self.patient or self.name)
        grades = [lesion.grade for lesion in self.lesions if lesion.grade is not None]
        if self.grade is None and len(grades) == len(self.lesions):
            object.__setattr__(self, "grade", max(grades, default=None))
