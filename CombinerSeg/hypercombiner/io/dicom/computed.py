"""Stacks for an ADC or a high-b image that the scanner did not store. They are computed when read."""

from dataclasses import dataclass
from typing import override

from hypercombiner.data.volume import Volume
from hypercombiner.io.dicom.series import Series, is_calculated
from hypercombiner.io.dicom.stack import SliceStack, is_same_grid, stack_slices
from hypercombiner.io.errors import SliceGeometryError, VoxelValueError
from hypercombiner.quantitative import diffusion


@dataclass(frozen=True, eq=False, kw_only=True)
class ComputedStack(SliceStack):
    """A high-b image, or an ADC if `b_value` is None. `slices` are those of the source with the highest b."""

    sources: dict[float, SliceStack]
    """The acquired images, by b-value."""
    adc: Volume | None = None
    """The scanner's ADC, used to extrapolate when there is only one source."""

    @override
    def __str__(self) -> str:
        b_value = "" if self.b_value is None else f"b = {self.b_value:g} "
        sources = ", ".join(f"{b:g}" for b in self.sources) + (" and the ADC" if self.adc else "")
        return f"{self.series}, {b_value}computed from b = {sources}, {len(self.slices)} slices"

    @override
    def read_volume(self, *, common_scale: bool = False) -> Volume:
        images = {b: stack.read_volume(common_scale=True) for b, stack in self.sources.items()}
        if self.b_value is None:
            if not (adc := diffusion.compute_adc(images)).array.any():
                reason = f"the signal of {self.series} does not decay with b, so no ADC can be fitted"
                raise VoxelValueError(reason, problem="no_decay")
            return adc
        high_b = diffusion.compute_high_b(images, self.adc)
        return high_b if common_scale else Volume(high_b.array * self.slices[0].signal_scale, high_b.grid)


def get_acquired_b_values(series: Series) -> list[float]:
    """Return the b-values that were measured, as opposed to extrapolated by the scanner."""
    return sorted({h.b_value for h in series.headers if h.b_value is not None and not is_calculated(h)})


def can_compute_adc(series: Series) -> bool:
    return series.sequence_type != "adc" and diffusion.can_fit_decay(get_acquired_b_values(series))


def build_adc_stack(series: Series) -> ComputedStack:
    return _build_stack(series, diffusion.select_adc_b_values(get_acquired_b_values(series)), None, None)


def build_high_b_stack(dwi: SliceStack, adc: SliceStack | None) -> SliceStack:
    """Replace `dwi` with a computed image if its b-value is too low, and its series or `adc` allows it."""
    if dwi.b_value is None or dwi.series.is_calculated or not diffusion.should_compute_high_b(dwi.b_value):
        return dwi
    if can_compute_adc(dwi.series):
        return _build_stack(dwi.series, get_acquired_b_values(dwi.series), diffusion.HIGH_B_VALUE, None)
    if adc and is_same_grid(dwi.grid, adc.grid):
        volume = diffusion.standardise_adc_units(adc.read_volume())
        return _build_stack(dwi.series, [dwi.b_value], diffusion.HIGH_B_VALUE, volume) if volume else dwi
    return dwi


def _build_stack(series: Series, b_values: list[float], b: float | None, adc: Volume | None) -> ComputedStack:
    sources = {b_value: stack_slices(series, "dwi", b_value) for b_value in b_values}
    last = sources[b_values[-1]]
    if not all(is_same_grid(stack.grid, last.grid) for stack in sources.values()):
        raise SliceGeometryError(f"the b-values of {series} are on different grids", problem="mismatch")
    notes = tuple(dict.fromkeys(note for stack in sources.values() for note in stack.notes))
    return ComputedStack(series, last.slices, last.grid, b, notes=notes, sources=sources, adc=adc)
