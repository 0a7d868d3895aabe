"""Feature extraction settings. Model cards contain them, so this module imports neither numba nor torch."""

import itertools
from typing import Annotated, Literal, Self, get_args

import pywt
from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from hypercombiner.radiomics.binning import MAX_LEVELS, Binning
from hypercombiner.radiomics.families import FEATURES
from hypercombiner.utils.settings import Settings

MAX_RADIUS = 15

Filter = Literal["original", "wavelet", "gradient", "log", "lbp-2D", "lbp-3D"]
FILTERS: tuple[Filter, ...] = get_args(Filter)
Interpolator = Literal[
    "sitkNearestNeighbor",
    "sitkLinear",
    "sitkBSpline",
    "sitkGaussian",
    "sitkLabelGaussian",
    "sitkHammingWindowedSinc",
    "sitkCosineWindowedSinc",
    "sitkWelchWindowedSinc",
    "sitkLanczosWindowedSinc",
    "sitkBlackmanWindowedSinc",
]
type Shift = Annotated[float, Field(ge=-1e30, le=1e30)]
type BinCount = Annotated[int, Field(ge=1, le=MAX_LEVELS)]


class Extraction(Settings):
    """The features to map, and the filters, windows and binning with which to compute them.

    The keys of `bin_widths`, `bin_counts` and `shifts` are filters ("wavelet") or filtered images
    ("wavelet-LLH"). The most specific entry applies.
    """

    feature_names: tuple[str, ...] = Field(default=FEATURES, min_length=1)
    """The features to map on each filtered image, such as "glcm_Contrast"."""
    kernel_radius: int = Field(default=4, ge=1, le=MAX_RADIUS)
    """Windows are `2 * kernel_radius + 1` voxels wide."""
    masked_kernel: bool = True
    """Whether windows and binning include only the voxels in the mask."""
    planar: bool = False
    """Whether windows and wavelets are 2D."""
    slice_axis: Literal[0, 1, 2] = 0
    """The array axis that is normal to the slices of `planar` and of 2D local binary patterns."""

    bin_width: PositiveFloat | None = None
    bin_count: BinCount | None = None
    """If both `bin_width` and `bin_count` are None, each filtered image gets an automatic width."""
    bin_widths: dict[str, PositiveFloat] = Field(default_factory=dict)
    bin_counts: dict[str, BinCount] = Field(default_factory=dict)
    shift: Shift = 0
    """Added to intensities for Energy, TotalEnergy and RootMeanSquared."""
    shifts: dict[str, Shift] = Field(default_factory=dict)

    filters: tuple[Filter, ...] = Field(default=("original",), min_length=1)
    wavelet: str = "coif1"
    gradient_per_mm: bool = True
    log_sigmas: tuple[Annotated[float, Field(ge=0.01)], ...] = Field(default=(1.0, 2.0, 3.0), min_length=1)
    """In millimetres."""
    lbp2d_radius: float = Field(default=1, gt=0, le=MAX_RADIUS)
    lbp2d_samples: int = Field(default=8, ge=1, le=24)
    lbp2d_method: Literal["default", "ror", "uniform"] = "uniform"
    lbp3d_levels: int = Field(default=2, ge=1, le=8)
    lbp3d_radius: float = Field(default=1, gt=0, le=5)
    lbp3d_subdivisions: int = Field(default=1, ge=0, le=3)

    normalise: bool = False
    """Whether to scale the whole image first to mean 0 and the standard deviation `normalised_scale`."""
    normalised_scale: PositiveFloat = 1
    outlier_sigmas: PositiveFloat | None = None
    """Normalised values are clipped this many standard deviations from the mean."""
    spacing: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] | None = None
    """The (x, y, z) voxel size in mm to resample to. A 0 keeps the spacing of that axis."""
    interpolator: Interpolator = "sitkBSpline"
    crop: bool = False
    """Whether to filter only the mask's bounding box plus `padding` voxels. A `spacing` implies this."""
    padding: int = Field(default=5, ge=0, le=10_000)

    @field_validator("feature_names")
    @classmethod
    def _validate_feature_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in names if name not in FEATURES]:
            raise ValueError(f"{unknown[0]} is not one of the {len(FEATURES)} voxel-wise features")
        return names

    @field_validator("wavelet")
    @classmethod
    def _validate_wavelet(cls, name: str) -> str:
        if name not in pywt.wavelist(kind="discrete"):
            raise ValueError(f"{name!r} is not a discrete wavelet of PyWavelets")
        return name

    @model_validator(mode="after")
    def _validate_overrides(self) -> Self:
        if (self.bin_width and self.bin_count) or self.bin_widths.keys() & self.bin_counts.keys():
            raise ValueError("give either a bin width or a bin count, not both")
        known = {name for kind in FILTERS for name in (kind, *self.list_filter_outputs(kind))}
        if unknown := sorted({*self.bin_widths, *self.bin_counts, *self.shifts} - known):
            raise ValueError(f"{unknown[0]!r} is neither a filter nor a filtered image")
        return self

    def with_all_filters(self) -> Self:
        return self.model_copy(update={"filters": FILTERS})

    def list_images(self) -> list[str]:
        """Return the names of the filtered images, as in PyRadiomics."""
        return list(dict.fromkeys(name for kind in self.filters for name in self.list_filter_outputs(kind)))

    def list_filter_outputs(self, kind: Filter) -> list[str]:
        match kind:
            case "wavelet":
                bands = itertools.product("LH", repeat=2 if self.planar else 3)
                return [f"wavelet-{''.join(band)}" for band in bands]
            case "log":
                return [f"log-sigma-{sigma}-mm-3D".replace(".", "-") for sigma in self.log_sigmas]
            case "lbp-3D":
                return [*(f"lbp-3D-m{level + 1}" for level in range(self.lbp3d_levels)), "lbp-3D-k"]
            case _:
                return [kind]

    def list_features(self) -> list[str]:
        """Return the full names of the selected features, such as "original_glcm_Contrast"."""
        names = dict.fromkeys(self.feature_names)
        return [f"{image}_{name}" for image in self.list_images() for name in names]

    def get_binning(self, image: str) -> Binning:
        for key in image, _get_filter(image):
            if key in self.bin_widths or key in self.bin_counts:
                return Binning(self.bin_widths.get(key), self.bin_counts.get(key))
        return Binning(self.bin_width, self.bin_count)

    def get_shift(self, image: str) -> float:
        return self.shifts.get(image, self.shifts.get(_get_filter(image), self.shift))


def _get_filter(image: str) -> str:
    return next((kind for kind in FILTERS if image.startswith(kind)), "")
