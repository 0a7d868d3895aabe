"""Discretisation of intensities into grey levels."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from hypercombiner.data.volume import Array
from hypercombiner.errors import InvalidValueError
from hypercombiner.radiomics.errors import ImageError, MaskError, TooManyLevelsError

MAX_LEVELS = 512  # Occupied levels, which determine the size of the texture matrices.
MAX_LEVEL_RANGE = 1_000_000  # Includes empty levels. They cost nothing, so an outlier may lie far away.
AUTOMATIC_LEVEL_COUNT = 64
_MIN_WIDTH, _MAX_VALUE = 1e-30, 1e37  # Within the range of float32.


@dataclass(frozen=True)
class Binning:
    """PyRadiomics' binWidth or binCount. If both are None, a round width is chosen from the values."""

    width: float | None = None
    count: int | None = None

    def __post_init__(self) -> None:
        if self.width is not None and self.count is not None:
            raise InvalidValueError("give either a bin width or a bin count, not both", name="count")
        if self.width is not None and not _MIN_WIDTH <= self.width <= _MAX_VALUE:
            reason = f"the bin width must be from {_MIN_WIDTH:g} to {_MAX_VALUE:g}, not {self.width:g}"
            raise InvalidValueError(reason, name="width")
        if self.count is not None and self.count not in range(1, MAX_LEVELS + 1):
            reason = f"the bin count must be an integer from 1 to {MAX_LEVELS}, not {self.count}"
            raise InvalidValueError(reason, name="count")

    def resolve_width(self, values: Array) -> "Binning":
        """Return an explicit binning that gives `values` the same levels as this one."""
        if self.width is not None or self.count is not None:
            return self
        values = _validate_values(values)
        # Spread all but the lowest and highest 0.1% of the values over AUTOMATIC_LEVEL_COUNT levels.
        low, high = np.quantile(values, 0.001, method="higher"), np.quantile(values, 0.999, method="lower")
        spread = float(high - low if low < high else np.ptp(values))
        min_width = 1 if (values == np.rint(values)).all() or not spread else _MIN_WIDTH
        return Binning(width=_find_round_width(values, max(spread / AUTOMATIC_LEVEL_COUNT, min_width)))

    def compute_levels(self, values: Array) -> Array:
        """Return the 1-based grey level of each value. Empty levels keep their numbers."""
        values = _validate_values(values)
        if self.count is not None:
            return _bin_by_count(values, int(self.count))
        if self.width is None:
            return self.resolve_width(values).compute_levels(values)
        if (levels := _bin_by_width(values, self.width)) is None:
            width = _find_round_width(values, self.width)
            reason = (
                f"a bin width of {self.width:g} gives more than {MAX_LEVELS} grey levels between "
                f"{values.min():g} and {values.max():g}; use a width of {width:g} or more"
            )
            raise TooManyLevelsError(reason, limit=MAX_LEVELS, suggested_width=width)
        return levels


def _validate_values(values: Array) -> Array:
    """Return `values` as floats. float32 is preserved, since PyRadiomics computes its edges in that type."""
    if not values.size:
        raise MaskError("the mask is empty", problem="empty")
    if not np.isfinite(values).all():
        raise ImageError("the image has NaN or infinite voxels in the mapped region", problem="undefined")
    values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
    if float(np.abs(values).max()) > _MAX_VALUE:
        raise ImageError(f"the mapped region has magnitudes above {_MAX_VALUE:g}", problem="overflow")
    return values


def _bin_by_count(values: Array, count: int) -> Array:
    low, high = values.min(), values.max()
    edges = np.linspace(low, high, count + 1) if low < high else np.linspace(low - 0.5, high + 0.5, count + 1)
    return np.searchsorted(edges[1:-1], values, side="right") + 1


def _bin_by_width(values: Array, width: float) -> Array | None:
    """Return the levels for edges at multiples of `width`, or None if there would be too many levels."""
    low, high, width = values.min(), values.max(), float(width)
    if float(high) - float(low) > MAX_LEVEL_RANGE * width:
        return None
    if width < 1000 * np.spacing(abs(low)):  # float32 would distort steps this small.
        low, high = float(low), float(high)
    edges = np.arange(low - low % width, high + 2 * width, width)
    levels = np.searchsorted(edges[1:], values, side="right") + 1
    return levels if np.count_nonzero(np.bincount(levels.ravel())) <= MAX_LEVELS else None


def _find_round_width(values: Array, min_width: float) -> float:
    """Return the smallest usable width of at least `min_width` that is 1, 2, 3 or 5 times a power of ten."""
    exponents = itertools.count(math.floor(math.log10(min_width)))
    widths = (float(f"{digit}e{exponent}") for exponent in exponents for digit in (1, 2, 3, 5))
    return next(width for width in widths if width >= min_width and _bin_by_width(values, width) is not None)
