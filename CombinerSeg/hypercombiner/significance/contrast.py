"""A linear classifier on the local intensity ranks of a finding and of the tissue around it."""

from collections.abc import Sequence
from typing import Literal, cast, override

import torch
from pydantic import Field
from torch import Tensor, nn

from hypercombiner.significance.ranks import compute_ranks
from hypercombiner.utils.settings import Settings

CHANNELS = ("t2w", "adc", "dwi")
# Gaussian windows, in mm: the width, and the posterior and bilateral offsets from the finding.
DIFFUSION_WINDOWS = ((2, 0, 0), (4, 0, 0), (8, 0, 0), (5, -10, 0), (5, 10, 0), (5, 0, 10))
T2W_WINDOWS = ((1.5, 0, 0), (3, 0, 0), (2.5, -4.5, 0), (2.5, 4.5, 0))
T2W_RADIUS_MM, T2W_BLUR_MM = 7.5, 1
RECENTRING_MM = 4
FEATURE_COUNT = 7 * len(DIFFUSION_WINDOWS) + 2 * len(T2W_WINDOWS)


class ContrastConfig(Settings):
    architecture: Literal["contrast"]
    radius_mm: float = Field(default=30, ge=10, le=60)
    """The radius of the ranked neighbourhood on ADC and DWI, whose weights taper towards its edge."""
    blur_mm: float = Field(default=1.6, gt=0, le=5)
    """The blur that removes differences in sampling between scans."""


class ContrastClassifier(nn.Module):
    """Maps patches (batch, `CHANNELS`, row, column) in any units to logits. It is left-right symmetric."""

    def __init__(self, config: ContrastConfig, pixel_mm: Sequence[float]) -> None:
        super().__init__()
        self.config, self.pixel_mm = config, pixel_mm
        self.linear = nn.Linear(FEATURE_COUNT, 1)

    @override
    def forward(self, patches: Tensor) -> Tensor:
        return cast(Tensor, self.linear(self.compute_features(patches))[:, 0])

    def compute_features(self, patches: Tensor) -> Tensor:
        t2w, adc, dwi = patches.unbind(1)
        return torch.cat([self._compute_diffusion_features(adc, dwi), self._compute_t2w_features(t2w)], 1)

    def _compute_diffusion_features(self, adc: Tensor, dwi: Tensor) -> Tensor:
        rows, columns = _get_offsets(adc, self.pixel_mm[1])
        taper = _build_taper(rows, columns, self.config.radius_mm)
        blur_pixels = self.config.blur_mm / self.pixel_mm[1]
        adc, dwi = (blur_images(compute_ranks(image, taper), blur_pixels) for image in (adc, dwi))
        brightness = compute_ranks(dwi, taper)
        # Fat and bone are dark on both images, so ADC is also ranked among the tissue that is bright on DWI.
        adc_rank, tissue_adc = compute_ranks(adc, taper), compute_ranks(adc, taper * brightness**2)
        suspicion = (1 - tissue_adc) * brightness
        interactions = suspicion, suspicion**3, tissue_adc * brightness
        maps = [adc_rank, tissue_adc, brightness, brightness**4, *interactions]

        # The windows move to the most suspicious nearby tissue, so a small offset changes no score.
        weights = _build_window(rows, columns, RECENTRING_MM, 0, 0) * (suspicion**3 + 0.005)
        weights = weights / weights.sum((1, 2), keepdim=True)
        rows, columns = (axis - (weights * axis).sum((1, 2), keepdim=True) for axis in (rows, columns))
        windows = [taper.sqrt() * _build_window(rows, columns, *window) for window in DIFFUSION_WINDOWS]
        return _average_in_windows(maps, windows)

    def _compute_t2w_features(self, t2w: Tensor) -> Tensor:
        rows, columns = _get_offsets(t2w, self.pixel_mm[0])
        taper = _build_taper(rows, columns, T2W_RADIUS_MM)
        blurred = blur_images(compute_ranks(t2w, taper), T2W_BLUR_MM / self.pixel_mm[0])
        brightness = compute_ranks(blurred, taper)
        windows = [taper.sqrt() * _build_window(rows, columns, *window) for window in T2W_WINDOWS]
        return _average_in_windows([brightness, (brightness - 0.5) ** 2], windows)


def get_patch_centre(size: int) -> tuple[int, int]:
    """Return the row and column of a patch's point, as in the PROSTATEx finding patches."""
    return size // 2 - 1, size // 2


def blur_images(images: Tensor, pixels: float) -> Tensor:
    """Blur square images (..., row, column) with a Gaussian whose standard deviation is `pixels`."""
    steps = torch.arange(images.shape[-1]).to(images)
    weights = _build_window(steps[:, None] - steps, steps.new_zeros(1), pixels, 0, 0)
    weights = weights / weights.sum(1, keepdim=True)
    return weights @ images @ weights.T


def _get_offsets(images: Tensor, pixel_mm: float) -> tuple[Tensor, Tensor]:
    """Return each pixel's posterior and leftward offsets from the point, in mm."""
    steps, (row, column) = torch.arange(images.shape[-1]).to(images), get_patch_centre(images.shape[-1])
    return (steps - row)[None, :, None] * pixel_mm, (steps - column)[None, None, :] * pixel_mm


def _build_taper(rows: Tensor, columns: Tensor, radius: float) -> Tensor:
    return (1 - (rows**2 + columns**2) / radius**2).clamp(min=0) ** 2


def _build_window(rows: Tensor, columns: Tensor, width: float, posterior: float, lateral: float) -> Tensor:
    squares = (rows - posterior) ** 2 + (columns.abs() - lateral) ** 2
    return (squares / (-2 * width**2)).clamp(min=-30).exp()


def _average_in_windows(maps: list[Tensor], windows: list[Tensor]) -> Tensor:
    weights = torch.stack(windows, 1).flatten(2)
    return (weights / weights.sum(2, keepdim=True) @ torch.stack(maps, 1).flatten(2).mT).flatten(1)
