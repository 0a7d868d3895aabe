"""Resolve the DICOM inputs of one case: a study, and series given by path or by series number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from hypercombiner.data.modalities import MRI
from hypercombiner.errors import InvalidValueError, add_error_context
from hypercombiner.io.dicom import PD, SERIES_INPUTS, selection
from hypercombiner.io.dicom.files import is_archive
from hypercombiner.io.dicom.header import DamagedFile, is_dicom, read_first_header
from hypercombiner.io.dicom.index import check_single_study, index_series
from hypercombiner.io.dicom.pet import select_pet
from hypercombiner.io.dicom.selection import Selection, select_ct, select_mri_series, select_single_series
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import SliceStack
from hypercombiner.io.errors import SelectionError
from hypercombiner.io.images import get_image_suffix
from hypercombiner.utils.filesystem import is_dicomdir

_DICOM_MODALITIES = {"pet": "PT", "ct": "CT"}


def is_series_source(path: Path) -> bool:
    """Return whether a path must be indexed as DICOM series, rather than read as an image file."""
    if path.is_dir() or is_archive(path) or is_dicomdir(path):
        return True
    header = None if get_image_suffix(path.name) or not is_dicom(path) else read_first_header(path)
    return isinstance(header, DamagedFile) or (header is not None and header.is_multi_frame)


@dataclass(eq=False)
class DicomInputs:
    """The indexed DICOM of one case. The constructor's fields correspond to those of `CaseFiles`."""

    study_path: Path | None
    input_paths: Mapping[str, Path] = field(default_factory=dict)
    """Inputs that are given separately from the study, as a series or as an image file."""
    series_numbers: Mapping[str, int] = field(default_factory=dict)
    study_number: int | None = None

    def __post_init__(self) -> None:
        if (path := self.study_path) and is_dicom(path) and not is_series_source(path):
            reason = "the path is a single DICOM file; give the directory or a zip archive of the study"
            raise SelectionError(reason, problem="single_file", sources=(str(path),))
        self.study = index_series(path, self.study_number) if path else []
        # The candidate series of each input that the user specified by path or by number.
        self._specified = {key: self._index_input(key) for key in (*SERIES_INPUTS, PD) if self._is_dicom(key)}
        if names := sorted(self.series_numbers.keys() - self._specified.keys()):
            reason = f"a series number is given for {names[0]}, which does not come from DICOM"
            raise InvalidValueError(reason, name="series", option="series")
        paths = dict.fromkeys(filter(None, [path, *map(self.get_path, self._specified)]))
        with add_error_context(" with ".join(map(str, paths))):
            check_single_study(series.first_header for series in chain(self.study, *self._specified.values()))

    def get_path(self, name: str) -> Path | None:
        return self.input_paths.get(name, self.study_path)

    def get_candidates(self, name: str) -> list[Series]:
        """Return the series with the DICOM modality of input `name`, and with its number if one is given."""
        modality, number = _DICOM_MODALITIES.get(name, "MR"), self.series_numbers.get(name)
        candidates = [s for s in self._specified.get(name, self.study) if s.modality == modality]
        numbers = sorted({series.first_header.series_number for series in candidates})
        if number is not None and number not in numbers:
            reason = f"the input has no {modality} series {number}; its series numbers are {numbers}"
            raise SelectionError(reason, problem="not_found", option="series")
        return [series for series in candidates if number in (None, series.first_header.series_number)]

    def select_mri(self) -> Selection:
        """Select T2W, DWI and ADC: first those that the user specified, and then the rest from the study."""
        stacks: dict[str, SliceStack] = {}
        notes: list[str] = []
        for name in (name for name in MRI if name in self._specified):
            with add_error_context(str(self.get_path(name))):
                stacks[name], series_notes = select_single_series(self.get_candidates(name), name)
            notes += series_notes
        if self.study_path:
            names = [name for name in MRI if name not in {*self.input_paths, *stacks}]
            with add_error_context(self.study_path):
                rest, rest_notes = select_mri_series(self.study, names, stacks, compute_missing=True)
            stacks, notes = stacks | rest, rest_notes + notes
        else:
            notes += selection.get_pairing_notes(stacks)
        if len({stack.series.first_header.frame_of_reference for stack in stacks.values()} - {""}) > 1:
            notes.append("The series have different frames of reference: check that the images are aligned.")
        return stacks, [*dict.fromkeys(notes)]

    def select_proton_density(self) -> Selection:
        with add_error_context(str(self.get_path(PD))):
            if PD not in self._specified:
                return selection.select_proton_density([] if PD in self.input_paths else self.study)
            stack, notes = select_single_series(self.get_candidates(PD), PD)
            return {PD: stack}, notes

    def select_pet_and_ct(self) -> dict[str, SliceStack]:
        """Select PET and CT, each only if the user specified it."""
        stacks = {}
        if "pet" in self._specified:
            with add_error_context(str(self.get_path("pet"))):
                stacks["pet"] = select_pet(self.get_candidates("pet"))
        if "ct" in self._specified:
            with add_error_context(str(self.get_path("ct"))):
                stacks["ct"] = select_ct(self.get_candidates("ct"), [s.series for s in stacks.values()])
        return stacks

    def _is_dicom(self, name: str) -> bool:
        if name in self.input_paths:
            return is_series_source(self.input_paths[name])
        return name in self.series_numbers and self.study_path is not None

    def _index_input(self, name: str) -> list[Series]:
        path = self.input_paths.get(name)
        if path is None or (path == self.study_path and (name in MRI or self.study_number is None)):
            return self.study
        # With a modality, the MRI of a PET/MR does not count as a second MRI study.
        return index_series(path, modality=_DICOM_MODALITIES.get(name))
