"""Pair the DWI and ADC series of a study, and rank the pairs by their suitability for the prostate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hypercombiner.data.volume import Grid
from hypercombiner.io.dicom.computed import get_acquired_b_values
from hypercombiner.io.dicom.series import Series
from hypercombiner.quantitative.diffusion import HIGH_B_VALUE, has_low_b_range

type Run = dict[str, Series]
"""Series by modality that must be used together."""

_MAX_RUN_GAP_SECONDS = 5
_MAX_SLICE_SPACING_MM = 4.5  # Thicker slices belong to a pelvic or whole-body scan.


def filter_best(candidates: list[Series], rank: Callable[[Series], Any]) -> list[Series]:
    """Return all candidates that tie for the highest rank."""
    best_rank = max(map(rank, candidates), default=None)
    return [series for series in candidates if rank(series) == best_rank]


def select_best_runs(dwis: list[Series], adcs: list[Series], t2w_grid: Grid | None) -> list[Run]:
    """Return the highest-b images that have an ADC on their slices, each with the ADC acquired nearest to it.

    `adcs` may include diffusion series to compute an ADC from. The scanner's own maps are preferred.
    """

    def rank_slices(series: Series) -> tuple[bool, bool]:
        return _covers_t2w(series, t2w_grid), series.slice_spacing <= _MAX_SLICE_SPACING_MM

    if not dwis:
        return [{"adc": adc} for adc in filter_best(adcs, lambda adc: (*rank_slices(adc), _rank_adc(adc)))]

    def find_adc(dwi: Series) -> Series:
        def rank_match(adc: Series) -> tuple[float, ...]:
            # A map is numbered just after its source, which breaks ties.
            number_gap = abs(adc.first_header.series_number - dwi.first_header.series_number - 0.25)
            location = has_same_slices(dwi, adc), _covers_t2w(adc, t2w_grid)
            return *location, _rank_adc(adc), -_get_gap_seconds(dwi, adc), -number_gap

        return max(adcs, key=rank_match)

    def rank_dwi(dwi: Series) -> tuple[float, ...]:
        b_value = dwi.b_values[-1] if dwi.b_values else HIGH_B_VALUE * dwi.is_calculated
        matches = [adc for adc in adcs if has_same_slices(dwi, adc)]
        has_adc = any(adc.sequence_type == "adc" for adc in matches), bool(matches)
        shares_run = bool(matches) and is_same_run(dwi, find_adc(dwi))
        pixel_mm = round(max(dwi.first_header.pixel_spacing, default=0), 1)
        return *rank_slices(dwi), *has_adc, b_value, shares_run, dwi.is_calculated, -pixel_mm

    return [{"dwi": dwi} | ({"adc": find_adc(dwi)} if adcs else {}) for dwi in filter_best(dwis, rank_dwi)]


def merge_split_series(study: list[Series]) -> list[Series]:
    """Return the study with each run that was stored as one series per b-value merged into one series."""
    runs: list[list[Series]] = []
    for part in filter(_is_single_b_image, study):
        if run := next((run for run in runs if all(_can_merge(part, other) for other in run)), None):
            run.append(part)
        else:
            runs.append([part])
    runs = [sorted(run, key=lambda part: -part.b_values[0]) for run in runs if len(run) > 1]
    merged = [
        Series(
            tuple(header for part in run for header in part.headers),
            tuple(path for part in run for path in part.damaged_files),
            tuple(number for part in run for number in part.missing_instance_numbers),
        )
        for run in runs
    ]
    return [series for series in study if not any(series in run for run in runs)] + merged


def has_same_slices(dwi: Series, adc: Series) -> bool:
    """Return whether two series share their orientation, their field of view and most slice positions."""
    if dwi.normal is None or adc.normal is None:
        return True  # Invalid geometry must be reported later, not skipped here.
    if not np.allclose(dwi.normal, adc.normal, atol=1e-2):
        return False
    dwi_size, adc_size = (np.multiply(s.first_header.shape, s.first_header.pixel_spacing) for s in (dwi, adc))
    shared_count = np.count_nonzero(np.abs(dwi.slice_positions[:, None] - adc.slice_positions) < 0.1)
    min_count = min(dwi.slice_count, adc.slice_count) / 2  # The stations of a whole-body scan share a few.
    return np.allclose(dwi_size, adc_size, atol=1) and bool(shared_count > min_count)


def is_same_run(dwi: Series, adc: Series) -> bool:
    """Compare slices and acquisition times, both of which a derived image inherits from its source."""
    return has_same_slices(dwi, adc) and _get_gap_seconds(dwi, adc) <= _MAX_RUN_GAP_SECONDS


def _rank_adc(adc: Series) -> int:
    """Prefer the scanner's map, then a fit to low b-values, then a fit to high ones."""
    return 2 if adc.sequence_type == "adc" else int(has_low_b_range(get_acquired_b_values(adc)))


def _is_single_b_image(series: Series) -> bool:
    if len(series.b_values) != 1 or not series.acquisition_period or series.is_calculated:
        return False
    is_diffusion = series.sequence_type == "dwi" or series.b_values == [0]
    return is_diffusion and series.content == "image"


def _can_merge(part: Series, other: Series) -> bool:
    """Require one acquisition, because two separate scans may differ in gain."""
    protocols = {(h.echo_time, h.repetition_time, h.shape) for h in (part.first_header, other.first_header)}
    return len(protocols) == 1 and part.b_values != other.b_values and is_same_run(part, other)


def _get_gap_seconds(dwi: Series, adc: Series) -> float:
    """Return the time between two acquisition periods, or 0 if they overlap or either is unknown."""
    if not (dwi.acquisition_period and adc.acquisition_period):
        return 0
    starts, ends = zip(dwi.acquisition_period, adc.acquisition_period, strict=True)
    return max((max(starts) - min(ends)).total_seconds(), 0)


def _covers_t2w(series: Series, t2w_grid: Grid | None) -> bool:
    """Return whether any slice lies within the middle half of the T2W's slices."""
    if t2w_grid is None or series.normal is None:
        return True
    max_distance = max(t2w_grid.shape[0] * t2w_grid.spacing[0] / 4, series.slice_spacing)
    return bool(np.abs(series.slice_positions - t2w_grid.centre @ series.normal).min() <= max_distance)
