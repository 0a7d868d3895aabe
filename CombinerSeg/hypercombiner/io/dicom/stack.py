"""Order the slices of a series, verify that they form a complete regular grid, and read them as a volume."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.errors import add_error_context
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.io.dicom.pixels import PixelData
from hypercombiner.io.dicom.series import Series
from hypercombiner.io.errors import FileFormatError, GeometryError, IncompleteSeriesError, SliceGeometryError
from hypercombiner.io.validation import NO_ORIENTATION, check_geometry, check_size

NO_FRAME_POSITIONS = "the multi-frame or mosaic file does not state its slice positions; export it again"
_MAX_RESCALE = 1e20  # Larger factors would overflow float32.

type Slices = tuple[SliceHeader, ...]


@dataclass(frozen=True, eq=False)
class SliceStack:
    """The slices of one volume, in order along their normal, with notes for the report."""

    series: Series
    slices: Slices
    grid: Grid
    b_value: float | None
    repeats: tuple[Slices, ...] = ()
    """The other gradient directions or averages of a diffusion image."""
    notes: tuple[str, ...] = ()

    @override
    def __str__(self) -> str:
        b_value = "" if self.b_value is None else f", b = {self.b_value:g}"
        mean = f", the mean of {len(self.repeats) + 1} images" if self.repeats else ""
        return f"{self.series}{b_value}{mean}, {len(self.slices)} slices"

    def crop_slices(self, span: slice) -> Self:
        """Return a stack of the slices in `span`, so that the others need not be read."""
        box = (span, *(slice(0, size) for size in self.grid.shape[1:]))
        repeats = tuple(slices[span] for slices in self.repeats)
        return replace(self, slices=self.slices[span], grid=self.grid.crop(box), repeats=repeats)

    def read_volume(self, *, common_scale: bool = False) -> Volume:
        """Read the rescaled values. `common_scale` removes Philips' per-image gain, to compare images."""
        array = _read_slices(self.slices, common_scale)
        if self.repeats:  # The geometric mean over directions is the trace image.
            with np.errstate(divide="ignore"):
                log_sum = np.log(array.clip(0), dtype=np.float32)
                for slices in self.repeats:
                    log_sum += np.log(_read_slices(slices, common_scale).clip(0), dtype=np.float32)
            array = np.exp(log_sum / (len(self.repeats) + 1))
        return Volume(array, self.grid)


def stack_slices(series: Series, modality: str, b_value: float | None = None) -> SliceStack:
    """Return the single volume of a series. For `dwi`, it is the one at `b_value`, by default the highest."""
    if modality == "dwi" and b_value is None and series.b_values:
        b_value = series.b_values[-1]
    with add_error_context(str(series)):
        normal = _validate_normal(series)
        check_size((*series.first_header.shape[::-1], max(series.slice_count, 2)))
        groups = _group_by_position(series, normal, b_value)
        unique_groups = [_remove_duplicates(group, modality, b_value) for group in groups]
        _check_gaps(series, unique_groups, b_value)
        _check_end_slices(series)
        slices, *repeats = zip(*unique_groups, strict=True)
        grid = _compute_grid(slices, normal)
        for repeat in repeats:
            if not is_same_grid(_compute_grid(repeat, normal), grid):
                reason = f"{slices[0].label} and {repeat[0].label} are on different grids"
                raise SliceGeometryError(reason, problem="mismatch")
    has_duplicates = np.not_equal([*map(len, groups)], [*map(len, unique_groups)])
    notes = tuple(_get_notes(series, slices, series.slice_positions[has_duplicates].tolist()))
    return SliceStack(series, slices, grid, b_value, tuple(repeats), notes)


def is_same_grid(first: Grid, second: Grid) -> bool:
    return first.shape == second.shape and np.allclose(first.corners, second.corners, atol=0.1)


def format_positions(positions: Sequence[float]) -> str:
    ellipsis = ", ..." if len(positions) > 8 else ""
    return f"{', '.join(f'{mm:.1f}' for mm in positions[:8])}{ellipsis} mm along the slice direction"


def _read_slices(slices: Slices, common_scale: bool = False) -> Array:
    """Fill the array one file at a time, because a second copy of a whole-body scan would take gigabytes."""
    with np.errstate(all="ignore"):
        scales = np.array([np.divide(h.rescale, h.signal_scale if common_scale else 1) for h in slices])
    if not (is_valid := (np.abs(scales) < _MAX_RESCALE).all(axis=1)).all():
        header = slices[is_valid.argmin()]
        reason = f"{header.label} is damaged: its rescale slope or intercept exceeds {_MAX_RESCALE:g}"
        raise FileFormatError(reason, problem="corrupt", path=str(header.path))
    indices_by_file: dict[PixelData, list[int]] = defaultdict(list)
    for index, header in enumerate(slices):
        indices_by_file[header.pixels].append(index)
    is_scaled = (scales != (1, 0)).any()
    dtype = np.float32 if is_scaled else np.result_type(*{pixels.dtype for pixels in indices_by_file})
    array = np.empty((len(slices), *slices[0].shape), dtype)
    for pixels, indices in indices_by_file.items():
        frame_indices = [*{slices[index].frame_index or 0 for index in indices}]
        frames = dict(zip(frame_indices, pixels.read_frames(frame_indices), strict=True))
        for index in indices:
            header, (slope, intercept) = slices[index], scales[index]
            (top, left), (rows, columns) = header.tile_origin or (0, 0), header.shape
            stored = frames[header.frame_index or 0][top : top + rows, left : left + columns]
            array[index] = stored * slope + intercept if is_scaled else stored
    return array


def _validate_normal(series: Series) -> Array:
    """Return the slice normal, if the series consists of intact, greyscale, parallel slices."""
    if series.damaged_files:
        raise FileFormatError.from_corrupt_file(series.damaged_files[0])
    for header in series.headers:
        if header.is_colour:
            raise FileFormatError("the images are in colour", problem="pixel_type")
        if header.is_multi_frame and not header.has_geometry:
            raise SliceGeometryError(NO_FRAME_POSITIONS, problem="no_position")
        if not header.has_geometry:
            raise GeometryError(NO_ORIENTATION, problem="orientation", sources=(str(header.path),))
    if series.normal is None:
        raise SliceGeometryError("the slices are not parallel", problem="not_parallel")
    return series.normal


def _group_by_position(series: Series, normal: Array, b_value: float | None) -> list[list[SliceHeader]]:
    """Return the images at `b_value` for each of the series' slice positions."""
    headers = [header for header in series.headers if b_value is None or header.b_value == b_value]
    # Philips stores its own trace image, or a map, among the directional images.
    headers = [header for header in headers if header.gradient] or headers
    groups: list[list[SliceHeader]] = [[] for _ in series.slice_positions]
    for header in headers:
        groups[np.abs(series.slice_positions - normal @ header.position).argmin()].append(header)
    return groups


def _remove_duplicates(headers: list[SliceHeader], modality: str, b_value: float | None) -> list[SliceHeader]:
    """Return the distinct images at one position: one, unless tags distinguish diffusion images."""
    unique: dict[Hashable, SliceHeader] = {}
    for header in headers:
        first = unique.setdefault(None if b_value is None else _get_repeat_key(header), header)
        if first is not header and not _is_same_image(first, header):
            reason = f"{first.label} and {header.label} are different images at one position"
            if modality == "dwi" and first.b_value is None:
                raise SliceGeometryError(f"{reason}, and neither has a b-value", problem="unknown_b")
            raise SliceGeometryError(f"{reason} (duplicates, or several volumes)", problem="duplicate")
    return [*unique.values()]


def _get_repeat_key(header: SliceHeader) -> Hashable:
    """Identify one direction or average of a b-value. At b = 0, only the image number may differ."""
    number = None if header.b_value else (header.instance_number, header.frame_index)
    return header.gradient, header.sequence_name, header.acquisition_number, header.temporal_position, number


def _is_same_image(first: SliceHeader, second: SliceHeader) -> bool:
    """Compare positions and values, ignoring encodings and UIDs."""
    has_same_position = np.allclose(first.position, second.position, atol=0.05)
    return has_same_position and np.array_equal(_read_slices((first,)), _read_slices((second,)))


def _check_gaps(series: Series, groups: list[list[SliceHeader]], b_value: float | None) -> None:
    """Require equally many images at each position, and no gap of a whole number of slices."""
    counts = Counter(len(group) for group in groups if group)
    usual_count = max(counts, key=lambda count: (counts[count], count))
    if group := next((group for group in groups if len(group) > usual_count), None):
        reason = f"one position has {len(group)} images, but most have {usual_count}"
        raise SliceGeometryError(f"{reason}: {group[0].label} and {group[-1].label}", problem="duplicate")
    if series.slice_count < 2:
        raise IncompleteSeriesError("there is one slice; a 3D volume is required", problem="single_slice")
    missing = series.slice_positions[[len(group) < usual_count for group in groups]].tolist()
    gaps = np.diff(series.slice_positions)
    # The nominal spacing reveals a scan that has lost every other slice.
    spacing = min(np.quantile(gaps, 0.5, method="lower"), series.first_header.nominal_slice_spacing or np.inf)
    for start, gap, steps in zip(series.slice_positions, gaps, gaps / spacing, strict=False):
        if 1.5 < steps < 1000 and abs(steps - round(steps)) < 0.2:
            missing += np.linspace(start, start + gap, round(steps) + 1)[1:-1].tolist()
    if missing := sorted(missing):
        subject = "1 slice is" if len(missing) == 1 else f"{len(missing)} slices are"
        image = f" from b = {b_value:g}" if len(series.b_values) > 1 and b_value is not None else ""
        reason = f"{subject} missing{image}, at {format_positions(missing)}"
        raise IncompleteSeriesError(reason, problem="gap", positions=tuple(missing))


def _check_end_slices(series: Series) -> None:
    """Detect a lost first or last slice, which leaves no gap, from a DICOMDIR or the nominal count."""
    if missing := series.missing_instance_numbers:
        images = ", ".join(f"image {number}" for number in missing[:8]) + ", ..." * (len(missing) > 8)
        raise IncompleteSeriesError(
            f"files that the DICOMDIR lists are missing: {images}", problem="dicomdir"
        )
    header, count = series.first_header, series.slice_count
    # In 3D scans and in reformats, the tag counts something other than the stored slices.
    is_counted = "3D" not in header.technique and not header.image_type & {"MPR", "REFORMATTED"}
    if is_counted and (nominal_count := header.nominal_slice_count or 0) > count and nominal_count % count:
        ends = format_positions(_get_outer_positions(series))
        reason = f"there are {count} slices, but the tags count {nominal_count}: an end slice is missing"
        raise IncompleteSeriesError(f"{reason}, at one of {ends}", problem="slice_count")


def _get_outer_positions(series: Series) -> tuple[float, float]:
    """Return the positions one slice before the first and one slice after the last."""
    return series.slice_positions[0] - series.slice_spacing, series.slice_positions[-1] + series.slice_spacing


def _get_notes(series: Series, slices: Slices, duplicates: list[float]) -> Iterator[str]:
    if duplicates:
        yield f"{series} has duplicate slices, at {format_positions(duplicates)}; each was used once."
    numbers = [header.instance_number or 0 for header in slices]
    is_consecutive = len(series.headers) == len(slices) and set(np.diff(numbers)) in ({1}, {-1})
    # Numbers that continue from another series or volume start above half the slice count.
    if is_consecutive and series.modality == "MR" and 1 < min(numbers) <= len(slices) / 2 + 1:
        position = format_positions([_get_outer_positions(series)[numbers[0] > numbers[1]]])
        yield f"{series} starts at image number {min(numbers)}: a slice may be missing at {position}."
    if any(header.is_lossy for header in slices):
        yield f"{series} has lossy compression, so its values differ from those that the scanner produced."


def _compute_grid(slices: Slices, normal: Array) -> Grid:
    """Return the grid through the first and last slice, if every slice lies on it."""
    first = slices[0]
    ratios = np.divide([header.pixel_spacing for header in slices], np.maximum(first.pixel_spacing, 1e-9))
    for header, deviation in zip(slices, np.abs(ratios - ratios[0]).max(axis=1), strict=True):
        if header.shape != first.shape or deviation > 1e-3:
            raise SliceGeometryError(f"{first.label} and {header.label} differ in size", problem="size")
    positions = np.array([header.position for header in slices])
    spacing = (positions[-1] - positions[0]) @ normal / (len(slices) - 1)
    affine = np.eye(4)
    affine[:3] = np.column_stack([normal, first.orientation[3:], first.orientation[:3], first.position])
    affine[:3, :3] *= (spacing, *first.pixel_spacing)
    check_geometry(grid := Grid((len(slices), *first.shape), affine))
    errors = np.linalg.norm(positions - grid.to_positions([(k, 0, 0) for k in range(len(slices))]), axis=1)
    if errors.max() > 0.1 * spacing:
        offset = f"{slices[errors.argmax()].label} is {errors.max():.1f} mm off"
        raise SliceGeometryError(f"the slices are unevenly spaced or sheared: {offset}", problem="spacing")
    return grid
