"""A two-label conditional random field as a layer (CRF-RNN), for batches of 2D images."""

import math
from typing import Any, cast, override

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from hypercombiner.utils.settings import Settings

TRUNCATION = 4  # In widths of the appearance kernel, of whose weight this discards 0.03%.
MIN_KERNEL_WIDTH = 1e-6  # Dividing by much less overflows float32.
MIN_EXPONENT = -30  # Smaller kernel values become denormal numbers, which a CPU multiplies slowly.


class CRFConfig(Settings):
    alpha: float = Field(default=1, ge=MIN_KERNEL_WIDTH, le=8)
    """The appearance kernel's width in pixels."""
    beta: float = Field(default=1, ge=MIN_KERNEL_WIDTH)
    """The appearance kernel's width in the guide's intensity units."""
    gamma: float = Field(default=0.5, ge=MIN_KERNEL_WIDTH)
    """The smoothness kernel's width in pixels."""
    steps: int = Field(default=5, ge=1, le=50)


class CRF(nn.Module):
    """Refines logits (batch, row, column) to follow the edges of a guide (batch, channel, row, column)."""

    def __init__(self, config: CRFConfig) -> None:
        super().__init__()
        self.config = config
        self.weights = nn.Parameter(torch.ones(2))

    @override
    def forward(self, logits: Tensor, guide: Tensor) -> Tensor:
        return CRFKernels(guide, self.config).run_mean_field(logits, *self.weights)


class CRFKernels:
    """The appearance and smoothness kernels of one batch of guides, precomputed for repeated inference."""

    def __init__(self, guide: Tensor, config: CRFConfig) -> None:
        self.steps = config.steps
        self.bands = _build_bands(guide, config.alpha, config.beta)
        self.rows, self.columns = (_build_gaussian(size, config.gamma, guide) for size in guide.shape[2:])
        ones = torch.ones_like(guide[:, 0])
        self.appearance_total = self._filter_by_appearance(ones)
        self.smoothness_total = self.rows @ ones[0] @ self.columns

    def run_mean_field(self, unary: Tensor, appearance: Tensor | float, smoothness: Tensor | float) -> Tensor:
        """Refine `unary` logits, given the two kernels' weights. Kernels sum to 1 and omit self-messages.

        Under Potts compatibility with two labels, a neighbour adds its q(1) - q(0) to a pixel's logit.
        """
        appearance, smoothness = appearance / self.appearance_total, smoothness / self.smoothness_total
        logits = unary
        for _ in range(self.steps):
            messages = torch.tanh(logits / 2)
            similar, nearby = self._filter_by_appearance(messages), self.rows @ messages @ self.columns
            logits = unary + appearance * (similar - messages) + smoothness * (nearby - messages)
        return logits

    def _filter_by_appearance(self, values: Tensor) -> Tensor:
        return cast(Tensor, _AppearanceFilter.apply(values, *self.bands))


def _build_gaussian(size: int, width: float, like: Tensor) -> Tensor:
    offsets = torch.arange(size).to(like) / width
    return (-((offsets[:, None] - offsets) ** 2) / 2).clamp(min=MIN_EXPONENT).exp()


def _build_bands(guide: Tensor, alpha: float, beta: float) -> list[Tensor]:
    """Return the kernel over a disc, as one (batch, row, column offset, column) band per row offset."""
    radius = math.ceil(TRUNCATION * alpha)
    offsets = range(-radius, radius + 1)
    widths = [2 * math.isqrt(radius**2 - offset**2) + 1 for offset in offsets]
    guide = guide.transpose(0, 1) / beta
    distances = (torch.tensor(offsets).to(guide) / alpha) ** 2 / -2
    bands = []
    for distance, width, neighbours in zip(distances, widths, _get_neighbours(guide, widths), strict=True):
        exponent = distance + distances[radius - width // 2 :][:width, None]
        for difference in neighbours.contiguous() - guide[..., None, :]:
            exponent = torch.addcmul(exponent, difference, difference, value=-0.5)
        bands.append(exponent.clamp(min=MIN_EXPONENT).exp_())
    return bands


def _get_neighbours(image: Tensor, widths: list[int]) -> list[Tensor]:
    """Return views of the pixels that each band weights, with 0 outside the image."""
    radius, (rows, columns) = len(widths) // 2, image.shape[-2:]
    shifted = F.pad(image, [radius] * 4).unfold(-1, columns, 1)
    return [
        shifted[..., row : row + rows, radius - width // 2 : radius + width // 2 + 1, :]
        for row, width in enumerate(widths)
    ]


def _apply_bands(values: Tensor, bands: tuple[Tensor, ...]) -> Tensor:
    widths = [band.shape[2] for band in bands]
    products = values.new_zeros(*values.shape[:2], max(widths), values.shape[2])
    for band, neighbours, width in zip(bands, _get_neighbours(values, widths), widths, strict=True):
        products[:, :, :width].addcmul_(band, neighbours)
    return products.sum(2)


class _AppearanceFilter(torch.autograd.Function):
    """The appearance filter. Its symmetric kernel is its own gradient, so no products are stored."""

    @staticmethod
    @override
    def forward(ctx: Any, values: Tensor, *bands: Tensor) -> Tensor:
        ctx.save_for_backward(values, *bands)
        return _apply_bands(values, bands)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, *bands = ctx.saved_tensors
        values_gradient = _apply_bands(gradient, tuple(bands))
        if not any(ctx.needs_input_grad[1:]):
            return values_gradient, *[None] * len(bands)
        neighbours = _get_neighbours(values, [band.shape[2] for band in bands])
        return values_gradient, *(gradient[:, :, None] * view for view in neighbours)
