"""Find a study's dynamic contrast-enhanced (DCE) scan, and compute its parameter maps.

The scan may be stored as one series, or as one series per time point.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import override

import numpy as np

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import InputError, LimitExceededError, add_error_context
from hypercombiner.io.dicom.attributes import Attributes
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.io.dicom.quantitative_maps import QuantitativeMaps
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.dicom.stack import SliceStack, is_same_grid, stack_slices
from hypercombiner.io.errors import SelectionError, SliceGeometryError
from hypercombiner.quantitative.dce.contrast_agents import Injection
from hypercombiner.quantitative.dce.maps import DynamicScan, compute_maps
from hypercombiner.quantitative.dce.relaxation import SpoiledGradientEcho, fit_t1
from hypercombiner.quantitative.errors import DceError

MIN_TIME_POINTS, MAX_TIME_POINTS = 6, 600
MAX_SAMPLES = 1_000_000_000  # voxels times time points
MAX_SCAN_SECONDS, MAX_PAUSE_SECONDS = 3600, 300
MAX_REPETITION_TIME_MS = 300
MEDIAN_T1_RANGE_SECONDS = (0.25, 3.5)
_SECONDS_PER_DAY = 86_400
_NON_SIGNAL_TYPES = {"SUB", "SUBTRACTION", "F", "FAT", "R", "REAL", "I", "IMAGINARY", "T1 MAP", "MPR"}


@dataclass(frozen=True, eq=False)
class _DynamicRun:
    """Volumes with one protocol, in time order."""

    frames: list[Series]

    @override
    def __str__(self) -> str:
        first, last = (self.frames[index].first_header.series_number for index in (0, -1))
        return f"series {first}" if first == last else f"series {first} to {last}"

    @property
    def first_header(self) -> SliceHeader:
        return self.frames[0].first_header

    @cached_property
    def stacks(self) -> list[SliceStack]:
        stacks = [stack_slices(frame, "dce") for frame in self.frames]
        if other := next((stack for stack in stacks if not is_same_grid(stack.grid, stacks[0].grid)), None):
            reason = f"slices are missing or have moved between time points: {stacks[0]}, but {other}"
            raise SliceGeometryError(reason, problem="mismatch")
        return stacks

    def get_times(self) -> Array:
        """Return seconds from the first frame. GE repeats one acquisition time, and uses the trigger time."""
        clocks: list[Callable[[SliceHeader], float]] = [
            lambda header: _get_elapsed(header, self.first_header),
            lambda header: (header.trigger_time or 0) / 1000,
        ]
        for clock in clocks:
            times = np.array([np.mean([clock(header) for header in frame.headers]) for frame in self.frames])
            if np.diff(times).min() > 0.2 and np.ptp(times) < MAX_SCAN_SECONDS:
                return np.asarray(times - times[0])
        raise DceError("the time points have no distinct Acquisition Time or Trigger Time", problem="timing")


def has_dce(study: list[Series]) -> bool:
    return bool(_find_dynamic_runs(study))


def read_dce(study: list[Series], target_grid: Grid | None = None) -> QuantitativeMaps:
    """Compute the DCE maps, and `t1` in ms if the study measures it. `target_grid` limits their extent."""
    if not (runs := _find_dynamic_runs(study)):
        reason = f"the study has no DCE: a T1-weighted scan with at least {MIN_TIME_POINTS} time points"
        raise SelectionError(reason, problem="not_found")
    run = max(runs, key=_rank_run)
    with add_error_context(f"DCE {run}"):
        header, grid, count = run.first_header, run.stacks[0].grid, len(run.frames)
        if count > (limit := min(MAX_TIME_POINTS, MAX_SAMPLES // int(np.prod(grid.shape)))):
            reason = f"the scan has {count} time points; the limit at this image size is {limit}"
            raise LimitExceededError(reason, limit=limit)
        times, field_strength = run.get_times(), header.field_strength or 3
        signal = np.stack([stack.read_volume(common_scale=True).array for stack in run.stacks])
        scan = DynamicScan(signal, times, grid, _get_sequence(header), field_strength, _read_injection(run))
        t1, t1_notes = _measure_t1(study, run)
        maps, notes = compute_maps(scan, t1, target_grid)
    notes += t1_notes
    if len(runs) > 1:
        notes.append(f"DCE: the study has {len(runs)} dynamic scans or reconstructions; {run} was used.")
    maps |= {"t1": Volume(1000 * t1.array, t1.grid)} if t1 else {}
    return QuantitativeMaps(maps, f"computed from {run}, {count} time points", (*notes, *run.stacks[0].notes))


def _find_dynamic_runs(study: list[Series]) -> list[_DynamicRun]:
    runs: list[list[Series]] = []
    frames_by_protocol: dict[Hashable, list[Series]] = defaultdict(list)
    for series in _find_t1_weighted(study):
        if len(frames := _split_frames(series)) >= MIN_TIME_POINTS:
            runs.append(frames)
        else:
            frames_by_protocol[_get_protocol(series.first_header), series.first_header.flip_angle] += frames
    for frames in frames_by_protocol.values():
        times = {frame: _get_elapsed(frame.first_header, frames[0].first_header) for frame in frames}
        frames.sort(key=times.__getitem__)
        starts = np.flatnonzero(np.diff(sorted(times.values())) > MAX_PAUSE_SECONDS) + 1
        runs += [frames[start:stop] for start, stop in pairwise([0, *starts, len(frames)])]
    # Bolus tracking repeats a single slice.
    return [_DynamicRun(r) for r in runs if len(r) >= MIN_TIME_POINTS and any(f.slice_count > 1 for f in r)]


def _rank_run(run: _DynamicRun) -> tuple[int, bool, bool, int]:
    """Prefer the most time points, then the water images of a Dixon scan, original images, and the latest."""
    types, series_number = run.first_header.image_type, run.first_header.series_number
    return len(run.frames), bool(types & {"W", "WATER"}), "DERIVED" not in types, series_number


def _find_t1_weighted(study: list[Series]) -> Iterator[Series]:
    """Yield the gradient-echo series, split by image type, echo time and flip angle."""
    for series in study:
        first = series.first_header
        if first.modality != "MR" or first.is_colour or series.content != "image":
            continue
        if any(series.b_values) or series.sequence_type not in (None, "pd") or first.technique & {"EP", "SE"}:
            continue
        contrasts: dict[Hashable, list[SliceHeader]] = defaultdict(list)
        for header in series.headers:
            if not header.image_type & _NON_SIGNAL_TYPES:
                contrasts[header.image_type, header.echo_time, header.flip_angle].append(header)
        yield from (replace(series, headers=tuple(headers)) for headers in contrasts.values())


def _get_protocol(header: SliceHeader) -> Hashable:
    timing = (round(time or 0, 1) for time in (header.repetition_time, header.echo_time))
    normal = np.cross(header.orientation[:3], header.orientation[3:]) if header.has_geometry else (0, 0, 1)
    return *timing, header.image_type, header.shape, int(np.abs(normal).argmax()), header.frame_of_reference


def _split_frames(series: Series) -> list[Series]:
    """Return frames, of which the n-th has the n-th image of each slice. A lost image shortens the last."""
    if series.normal is None:
        return [series]
    slices: dict[int, dict[tuple[float, ...], list[SliceHeader]]] = defaultdict(lambda: defaultdict(list))
    positions = np.array([header.position for header in series.headers]) @ series.normal
    slice_indices = np.searchsorted(series.slice_positions, positions + 0.01)
    for header, slice_index in zip(series.headers, slice_indices, strict=True):
        elapsed = _get_elapsed(header, series.first_header)
        slices[slice_index][header.temporal_position or 0, elapsed, header.trigger_time or 0].append(header)
    frames: dict[int, list[SliceHeader]] = defaultdict(list)
    for headers_by_time in slices.values():
        for index, time in enumerate(sorted(headers_by_time)):
            frames[index] += headers_by_time[time]
    return [replace(series, headers=tuple(headers)) for headers in frames.values()]


def _get_elapsed(header: SliceHeader, origin: SliceHeader) -> float:
    """Return seconds since `origin`, or 0 if unknown. The date is ignored, because it may be the study's."""
    if not (header.acquisition_time and origin.acquisition_time):
        return 0
    seconds = (header.acquisition_time - origin.acquisition_time).total_seconds()
    return (seconds + _SECONDS_PER_DAY / 2) % _SECONDS_PER_DAY - _SECONDS_PER_DAY / 2


def _get_sequence(header: SliceHeader) -> SpoiledGradientEcho | None:
    """Return None for a prepared or turbo FLASH sequence, whose TR is the time between pulse trains."""
    is_prepared = "tfl" in header.sequence_name.lower() or "IR" in header.technique
    repetition_time, flip_angle = header.repetition_time or 0, header.flip_angle or 0
    is_plain = not is_prepared and 1 <= repetition_time <= MAX_REPETITION_TIME_MS and 1 <= flip_angle <= 90
    return SpoiledGradientEcho(repetition_time / 1000, flip_angle) if is_plain else None


def _read_injection(run: _DynamicRun) -> Injection:
    first, last = Attributes.from_headers([run.first_header, run.frames[-1].first_header])
    tags = last.with_fallback(first)  # A baseline series may not name the agent.
    agent = tags.get_first_item("ContrastBolusAgentSequence")
    label = f"{tags.get_text('ContrastBolusAgent')} {agent.get_text('CodeMeaning')}"
    volume_ml = tags.with_fallback(agent).get_number("ContrastBolusVolume")
    return Injection.from_label(label, volume_ml, tags.get_number("PatientWeight"))


def _measure_t1(study: list[Series], run: _DynamicRun) -> tuple[Volume | None, list[str]]:
    """Fit T1 in seconds to the largest set of scans before `run` that differ only in their flip angle."""
    origin = run.first_header

    def get_order(frame: Series) -> tuple[float, int]:
        return _get_elapsed(frame.first_header, origin), frame.first_header.series_number

    scan_sets: dict[Hashable, dict[float, Series]] = defaultdict(dict)
    for frame in sorted(chain(*map(_split_frames, _find_t1_weighted(study))), key=get_order):
        header, is_earlier = frame.first_header, get_order(frame) < get_order(run.frames[0])
        has_same_frame = header.frame_of_reference == origin.frame_of_reference
        if is_earlier and has_same_frame and (sequence := _get_sequence(header)):
            scan_sets[_get_protocol(header)][sequence.flip_angle] = frame
    if len(matching := scan_sets[_get_protocol(origin)]) == 1 and (sequence := _get_sequence(origin)):
        matching[sequence.flip_angle] = run.frames[0]  # One other angle and the baseline make a pair.
    if len(frames := max(scan_sets.values(), key=len)) < 2:
        return None, []
    scans = _DynamicRun([frames[angle] for angle in sorted(frames)])
    try:
        signals = np.stack([stack.read_volume(common_scale=True).array for stack in scans.stacks], axis=-1)
    except InputError:  # The note omits the message, which may name files.
        return None, [f"DCE: the flip angles of {scans} have missing or differing slices, and give no T1."]
    t1 = fit_t1(signals, np.array(sorted(frames)), (scans.first_header.repetition_time or 0) / 1000)
    tissue_t1 = t1[(mean_signal := signals.mean(axis=-1)) >= mean_signal.mean()]
    low, high = MEDIAN_T1_RANGE_SECONDS
    if np.isnan(tissue_t1).mean() > 0.5 or not low < np.nanmedian(tissue_t1) < high:
        return None, [f"DCE: the flip angles of {scans} give no plausible T1; their gains may differ."]
    return Volume(t1, scans.stacks[0].grid), []
