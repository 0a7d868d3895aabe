"""Convert a DICOM study to NIfTI files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError, add_error_context
from hypercombiner.io.dicom import PD
from hypercombiner.io.dicom.computed import ComputedStack
from hypercombiner.io.dicom.dce import has_dce, read_dce
from hypercombiner.io.dicom.inputs import DicomInputs
from hypercombiner.io.dicom.pet import select_pet
from hypercombiner.io.dicom.quantitative_maps import QuantitativeMaps
from hypercombiner.io.dicom.selection import select_ct
from hypercombiner.io.dicom.stack import SliceStack
from hypercombiner.io.dicom.suv import read_suv
from hypercombiner.io.errors import SelectionError
from hypercombiner.io.images import write_image
from hypercombiner.quantitative.diffusion import standardise_adc_units
from hypercombiner.utils.output_directory import stage_results, write_report
from hypercombiner.utils.version import __version__

REPORT_KIND, FORMAT_VERSION = "conversion", 1


@dataclass(eq=False)
class ConvertedStudy:
    """The volumes of a study by name, each on its own grid, and their provenance."""

    volumes: dict[str, Volume] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    frames_of_reference: dict[str, str] = field(default_factory=dict)
    """DICOM UIDs by volume name; empty where unknown."""
    notes: list[str] = field(default_factory=list)
    errors: dict[str, InputError] = field(default_factory=dict)
    """Why optional images were skipped. These may name files, so the report omits them."""

    def add_stack(self, name: str, stack: SliceStack) -> None:
        self.volumes[name], self.sources[name] = stack.read_volume(), str(stack)
        self.frames_of_reference[name] = stack.series.first_header.frame_of_reference
        self.notes += stack.notes

    def add_maps(self, maps: QuantitativeMaps) -> None:
        self.volumes |= maps.volumes
        self.sources |= dict.fromkeys(maps.volumes, maps.source)
        self.notes += maps.notes

    @contextmanager
    def record_errors(self, name: str) -> Iterator[None]:
        """Record an InputError for the optional image `name`, instead of propagating it."""
        try:
            yield
        except InputError as error:
            self.errors[name] = error
            self.notes.append(f"{name} is in the study, but could not be converted.")

    def mark_unaligned(self, name: str, reference_name: str) -> None:
        """Rename a volume so that cohorts ignore it. NIfTI cannot store its frame of reference."""
        self.volumes[new_name := f"{name}-unaligned"] = self.volumes.pop(name)
        self.sources[new_name] = self.sources.pop(name)
        self.notes.append(
            f"The {name.upper()} and the {reference_name} have different frames of reference, and may be "
            f"misaligned. It was named {new_name}, which cohorts ignore."
        )


def convert_study(dicom: DicomInputs, clinical_values: Mapping[str, float]) -> ConvertedStudy:
    """Read every supported image of a study. `clinical_values` override the PET's tags for SUV.

    An error in T2W, DWI or ADC is raised. An error in another image skips only that image, provided that
    T2W, DWI, ADC or PET was converted.
    """
    study = ConvertedStudy()
    stacks, notes = dicom.select_mri()
    study.notes += notes if stacks else []
    with add_error_context(str(dicom.study_path)):
        for name in sorted(stacks, key=MRI.index):
            study.add_stack(name, stacks[name])
        if "adc" in stacks and not isinstance(stacks["adc"], ComputedStack):
            if adc := standardise_adc_units(study.volumes["adc"]):
                study.volumes["adc"] = adc
            else:
                study.notes.append("ADC: its values fit none of the usual units, and were written as stored.")
        _add_pet_and_ct(study, dicom, clinical_values)
        with study.record_errors("PD"):
            stacks, notes = dicom.select_proton_density()
            if stacks:
                study.add_stack(PD, stacks[PD])
                study.notes += notes
        with study.record_errors("DCE"):
            if has_dce(dicom.study):
                study.add_maps(read_dce(dicom.study))
        if study.errors and not study.volumes.keys() & {*MODALITIES}:
            raise next(iter(study.errors.values()))
        if not study.volumes:
            reason = "the study has no axial T2W, DWI, ADC, PD, DCE, PET or CT; select a series by its number"
            raise SelectionError(reason, problem="not_found", option="series")
    return study


def write_converted_study(study: ConvertedStudy, output_directory: Path) -> dict[str, Any]:
    """Write `<name>.nii.gz` for each volume, and the report. Return the report."""
    with stage_results(output_directory, REPORT_KIND) as directory:
        for name, volume in study.volumes.items():
            write_image(volume, directory / f"{name}.nii.gz")
        metadata = {"kind": REPORT_KIND, "format_version": FORMAT_VERSION, "version": __version__}
        notes = [*dict.fromkeys(study.notes)]
        return write_report(directory, metadata | {"sources": study.sources, "notes": notes})


def _add_pet_and_ct(study: ConvertedStudy, dicom: DicomInputs, clinical_values: Mapping[str, float]) -> None:
    pets, cts, frames = dicom.get_candidates("pet"), dicom.get_candidates("ct"), study.frames_of_reference
    if pets:
        with study.record_errors("PET"):
            study.add_maps(read_suv(pet := select_pet(pets), clinical_values))
            frames["pet"] = pet.series.first_header.frame_of_reference
            study.notes += pet.notes
    if cts:
        with study.record_errors("CT"):
            study.add_stack("ct", select_ct(cts, pets))
    # A cohort assumes that `pet` is aligned with `ct`, or without one, with the MRI.
    if pet_frame := frames.get("pet"):
        if frames.get("ct", "") not in ("", pet_frame):
            study.mark_unaligned("ct", "PET")
        mri_frame = next((frames[name] for name in MRI if name in frames), "")
        if mri_frame not in ("", pet_frame) and "ct" not in study.volumes:
            study.mark_unaligned("pet", "MRI")
