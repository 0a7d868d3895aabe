"""Overlay images for TensorBoard."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from hypercombiner.data.volume import Array

RED, GREEN = (1, 0, 0), (0, 1, 0)
ZOOM = 3


def render_overlays(panels: Iterable[tuple[Array, Array]], mask: Array) -> Array:
    """Render (standardised image, probability) pairs side by side, on the slice with most of `mask`.

    The probability is red and the outline of the ground-truth `mask` is green. Returns (row, column, RGB).
    """
    index = int(mask.sum(axis=(1, 2)).argmax()) if mask.any() else len(mask) // 2

    def zoom_slice(volume: Array) -> Array:
        return np.repeat(np.repeat(volume[index], ZOOM, 0), ZOOM, 1)

    outline = zoom_slice(mask) & ~ndimage.binary_erosion(zoom_slice(mask))
    overlays = []
    for image, probability in panels:
        grey = np.clip(zoom_slice(image) / 6 + 0.5, 0, 1)[..., None]
        opacity = zoom_slice(probability)[..., None] / 2
        overlays.append(np.where(outline[..., None], GREEN, grey * (1 - opacity) + opacity * RED))
    return np.concatenate(overlays, axis=1)
