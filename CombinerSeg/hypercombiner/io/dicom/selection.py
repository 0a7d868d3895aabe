"""Select the T2W, DWI, ADC, proton-density and CT series of a study."""

from collections.abc import Collection, Mapping
from operator import attrgetter

import numpy as np

from hypercombiner.data.modalities import get_display_name
from hypercombiner.io.dicom import diffusion_runs
from hypercombiner.io.dicom.computed import build_adc_stack, build_high_b_stack, can_compute_adc
from hypercombiner.io.dicom.diffusion_runs import Run, filter_best, has_same_slices
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import NO_FRAME_POSITIONS, SliceStack, format_positions, stack_slices
from hypercombiner.io.errors import IncompleteSeriesError, SelectionError, SliceGeometryError

type Selection = tuple[dict[str, SliceStack], list[str]]
"""Stacks by modality, and notes for the report."""

_MIN_DIAGNOSTIC_B_VALUE = 800
_FAT_SUPPRESSION = frozenset({"FS", "SFS", "IR"})


def select_mri_series(
    study: list[Series],
    modalities: Collection[str],
    preselected: Mapping[str, SliceStack] = {},
    *,
    compute_missing: bool = False,
) -> Selection:
    """Select a stack for each of `modalities` that the study has, to match the `preselected` stacks.

    With `compute_missing`, an ADC or a high-b image that the scanner did not store is computed.
    """
    study = diffusion_runs.merge_split_series(study) if compute_missing else study
    candidates = {name: [s for s in study if s.sequence_type == name] for name in modalities}
    t2ws = filter_best(candidates.get("t2w", []), _rank_t2w)
    stacks, notes = _select_last_complete([{"t2w": series} for series in t2ws])
    candidates |= {name: [stack.series] for name, stack in preselected.items()}
    dwis, adcs = candidates.get("dwi", []), candidates.get("adc", [])
    if compute_missing and "adc" in modalities:
        scanner_adcs = [adc for adc in adcs if adc.sequence_type == "adc"]
        all_dwis = dwis + [series for series in study if series.sequence_type == "dwi"]
        sources = filter(can_compute_adc, dict.fromkeys(all_dwis))
        adcs += [dwi for dwi in sources if not any(has_same_slices(dwi, adc) for adc in scanner_adcs)]
    t2w = stacks.get("t2w") or preselected.get("t2w")
    runs = diffusion_runs.select_best_runs(dwis, adcs, t2w.grid if t2w else None)
    runs = [{name: series for name, series in run.items() if name in modalities} for run in runs]
    diffusion_stacks, diffusion_notes = _select_last_complete(runs)
    stacks, notes = stacks | diffusion_stacks, notes + diffusion_notes
    if compute_missing and "dwi" in stacks:
        stacks["dwi"] = build_high_b_stack(stacks["dwi"], stacks.get("adc") or preselected.get("adc"))
    for name in modalities:
        if name not in stacks:
            _check_frame_positions(study)
            notes.append(f"No axial {get_display_name(name)} series was found in the study.")
    notes += get_pairing_notes({**preselected, **stacks}) + get_b_value_notes(stacks.get("dwi"))
    return stacks, [*dict.fromkeys([*notes, *(note for stack in stacks.values() for note in stack.notes)])]


def select_single_series(candidates: list[Series], modality: str) -> tuple[SliceStack, list[str]]:
    """Return the stack and notes for an MRI series that the user has given as `modality`."""
    mri = [series for series in candidates if series.modality == "MR"]
    if len(names := {series.first_header.series_uid: f"\n  {series}" for series in mri}) != 1:
        reason = f"the input has {len(names)} MRI series; give the directory of one{''.join(names.values())}"
        raise SelectionError(reason, problem="ambiguous" if names else "not_found")
    series = max(mri, key=lambda part: (part.sequence_type == modality, part.content == "image"))
    stack, name, notes = _build_stack(series, modality), get_display_name(modality), []
    if series.sequence_type != modality and not (modality == "adc" and can_compute_adc(series)):
        notes = [f"{name}: {series} was used as given, but does not look like an axial {name}."]
    elif modality == "dwi":
        notes = get_b_value_notes(stack)
    return stack, [*notes, *stack.notes]


def select_ct(candidates: list[Series], pets: list[Series]) -> SliceStack:
    """Select an axial CT. Prefer a PET's frame of reference, then original images, then the longest scan."""
    pet_frames = {pet.first_header.frame_of_reference for pet in pets}

    def rank_ct(series: Series) -> tuple[object, ...]:
        header, length = series.first_header, round(np.ptp(series.slice_positions), -1)
        return header.frame_of_reference in pet_frames, "ORIGINAL" in header.image_type, length, series.order

    cts = [s for s in candidates if s.modality == "CT" and s.plane == "axial" and s.slice_count > 1]
    if not cts:
        raise SelectionError("the input has no axial CT series", problem="not_found")
    return stack_slices(max(cts, key=rank_ct), "ct")


def select_proton_density(study: list[Series]) -> Selection:
    return _select_last_complete([{"pd": series} for series in study if series.sequence_type == "pd"])


def get_pairing_notes(stacks: Mapping[str, SliceStack]) -> list[str]:
    """Return a note if the DWI and the ADC come from different runs, or differ in their slices."""
    if not {"dwi", "adc"} <= stacks.keys():
        return []
    dwi, adc = stacks["dwi"].series, stacks["adc"].series
    if not diffusion_runs.is_same_run(dwi, adc):
        return ["DWI and ADC come from different diffusion runs."]
    differs = np.abs(dwi.slice_positions[:, None] - adc.slice_positions) >= 0.1
    if unmatched := sorted([*dwi.slice_positions[differs.all(1)], *adc.slice_positions[differs.all(0)]]):
        counts = f"DWI has {dwi.slice_count} slices and ADC {adc.slice_count}"
        return [f"{counts}: an end slice may be missing, at {format_positions(unmatched)}."]
    return []


def get_b_value_notes(dwi: SliceStack | None) -> list[str]:
    """Return a note if the b-value is unknown or low, or if images without one were skipped."""
    if dwi is None:
        return []
    if dwi.b_value is None:
        return [f"DWI: {dwi.series} does not state its b-value; check that it is a high-b image."]
    if dwi.b_value < _MIN_DIAGNOSTIC_B_VALUE:
        return [f"DWI: b = {dwi.b_value:g} is low; lesion contrast is poor below {_MIN_DIAGNOSTIC_B_VALUE}."]
    if any(header.b_value is None for header in dwi.series.headers):
        return [f"DWI: the images of {dwi.series} that state no b-value were not used."]
    return []


def _build_stack(series: Series, modality: str) -> SliceStack:
    is_computed = modality == "adc" and can_compute_adc(series)
    return build_adc_stack(series) if is_computed else stack_slices(series, modality)


def _rank_t2w(series: Series) -> tuple[bool, ...]:
    """Prefer a prostate protocol: no fat suppression, a small field of view, fine pixels, original images."""
    header = series.first_header
    pixel_mm = max(header.pixel_spacing, default=0)
    has_small_field, is_original = pixel_mm * max(header.shape) <= 280, "DERIVED" not in header.image_type
    return not header.technique & _FAT_SUPPRESSION, has_small_field, pixel_mm <= 0.9, is_original


def _select_last_complete(runs: list[Run]) -> Selection:
    """Select the last run that has all its slices. A scan is repeated because the earlier one was poor."""
    if not (runs := [run for run in runs if run]):
        return {}, []
    errors: list[IncompleteSeriesError] = []
    first_series = [next(iter(run.values())) for run in runs]
    for first, run in sorted(zip(first_series, runs, strict=True), key=lambda p: p[0].order, reverse=True):
        try:
            stacks = {name: _build_stack(series, name) for name, series in run.items()}
            for name, series in run.items():
                _check_not_aborted(series, [other[name] for other in runs])
        except IncompleteSeriesError as error:
            errors.append(error)
            continue
        names = " and ".join(name.upper() for name in run)
        numbers = ", ".join(str(series.first_header.series_number) for series in first_series)
        note = f"{names}: of {len(runs)} runs (series {numbers}), the last complete one was used: {first}."
        return stacks, [note, *(f"Skipped {error}." for error in errors)] if len(runs) > 1 else []
    raise errors[0]


def _check_not_aborted(series: Series, repeats: list[Series]) -> None:
    """Detect an aborted scan: no gap, but fewer slices than an earlier repeat, or far less coverage."""
    get_protocol = attrgetter("description", "repetition_time", "shape", "pixel_spacing")
    for other in repeats:
        has_same_protocol = get_protocol(other.first_header) == get_protocol(series.first_header)
        if other.slice_count > series.slice_count and (
            (has_same_protocol and other.order < series.order)
            or np.ptp(other.slice_positions) > 2 * np.ptp(series.slice_positions)
        ):
            reason = f"the scan has only {series.slice_count} slices, but a repeat has {other.slice_count}"
            raise IncompleteSeriesError(reason, problem="aborted", sources=(str(series),))


def _check_frame_positions(study: list[Series]) -> None:
    """Before a modality is reported as absent, ensure that it is not in an unreadable multi-frame file."""
    for series in study:
        first = series.first_header
        if series.modality == "MR" and first.is_multi_frame and not (first.has_geometry or first.is_colour):
            raise SliceGeometryError(NO_FRAME_POSITIONS, problem="no_position", sources=(str(series),))
