"""Render axial slices with overlays, in radiological orientation: the patient's right is on the left."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import TRANSITION
from hypercombiner.data.volume import Array, Grid, Volume
from hypercombiner.inference.result import Result

IMAGE_SIZE = 288  # pixels
MARGIN_MM = 9
SUV_WINDOW = (0.0, 10.0)
# RGBA of the background, transition zone, gland and lesions.
OUTLINE_PALETTE = [(0, 0, 0, 0), (90, 200, 250, 170), (255, 214, 10, 150), (255, 69, 58, 255)]
HEATMAP_PALETTE = [(255, 200 - 9 * level, 0, 6 * level) for level in range(16)]


@dataclass(frozen=True)
class RenderedSlice:
    """One slice's layers, as data URIs. `images` and `heatmaps` are keyed by input name."""

    images: dict[str, str]
    heatmaps: dict[str, str]
    outlines: str
    label_positions: list[tuple[int, float, float]]
    """Each lesion's label, and its x and y as percentages of the image size."""
    position_mm: float
    """The superior (S) coordinate of the image's centre."""


class SliceRenderer:
    """A renderer that crops to the gland, and uses one intensity window per image for all slices."""

    def __init__(self, case: Case, result: Result) -> None:
        region = result.region
        self.zones, self.labels = region.zones, region.paint(result.labels)
        self.evidence = {name: region.paint(values) for name, values in result.evidence.items()}
        self.width_mm = (region.zones.grid.spacing * region.zones.grid.shape)[1:].max() + 2 * MARGIN_MM
        self.images = {name: case.images[name] for name in case.modalities}
        self.windows = {name: self._compute_window(name, image) for name, image in self.images.items()}

    def select_overview_slices(self, count: int) -> list[int]:
        """Return up to `count` slice indices, evenly spaced through the gland from apex to base."""
        span = self.zones.get_bounding_box()[0]
        return sorted({int(index) for index in np.linspace(span.start, span.stop, 2 * count + 1)[1::2]})

    def find_largest_slice(self, label: int) -> int:
        return int((self.labels.array == label).sum(axis=(1, 2)).argmax())

    def render_slice(self, index: int) -> RenderedSlice:
        grid = self._make_display_grid(index)
        zones, labels = self.zones.array[index], self.labels.array[index]
        outlines = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        for colour, mask in enumerate([zones == TRANSITION, zones > 0, labels > 0], start=1):
            inside = self._resize_slice(mask) >= 0.5
            dilated = ndimage.binary_dilation(inside, np.ones((3, 3)) if colour == 3 else None)
            outlines[dilated & ~inside] = colour

        images, heatmaps = {}, {}
        for name, image in self.images.items():
            black, white = self.windows[name]
            grey = (image.resample(grid, outside=black).array[0] - black) * (255 / (white - black))
            images[name] = _to_uri(Image.fromarray(grey.clip(0, 255).astype(np.uint8)), "jpeg", quality=90)
        for name, evidence in self.evidence.items():
            images.setdefault(name, next(iter(images.values())))  # For evidence without an image of its own.
            levels = self._resize_slice(evidence.array[index]) * (len(HEATMAP_PALETTE) - 1)
            heatmaps[name] = _encode_overlay(levels.round().astype(np.uint8), HEATMAP_PALETTE)

        positions = []
        for label, (rows, columns) in ndimage.value_indices(labels, ignore_value=0).items():
            top = self.zones.grid.to_positions([index, rows.min(), columns.mean()])
            _, y, x = 100 * grid.to_indices(top) / IMAGE_SIZE
            positions.append((int(label), float(x), float(y)))
        outlines_uri = _encode_overlay(outlines, OUTLINE_PALETTE)
        return RenderedSlice(images, heatmaps, outlines_uri, positions, float(grid.centre[2]))

    def _resize_slice(self, values: Array) -> Array:
        """Resample a slice of the region to its display grid. The axes agree, and Pillow is faster."""
        span = self.width_mm / self.zones.grid.spacing[1:]
        padded = np.pad(values.astype(np.float32), int((span - values.shape).max() / 2) + 1)
        (top, left), (bottom, right) = (padded.shape - span) / 2, (padded.shape + span) / 2
        size, box = (IMAGE_SIZE, IMAGE_SIZE), (left, top, right, bottom)
        return np.asarray(Image.fromarray(padded).resize(size, Image.Resampling.BILINEAR, box))

    def _make_display_grid(self, index: int) -> Grid:
        region = self.zones.grid
        affine = region.affine.copy()
        affine[:3, 1:3] *= self.width_mm / IMAGE_SIZE / region.spacing[1:]
        centre = region.to_positions([index, (region.shape[1] - 1) / 2, (region.shape[2] - 1) / 2])
        affine[:3, 3] = centre - affine[:3, :3] @ [0, (IMAGE_SIZE - 1) / 2, (IMAGE_SIZE - 1) / 2]
        return Grid((1, IMAGE_SIZE, IMAGE_SIZE), affine)

    def _compute_window(self, name: str, image: Volume) -> tuple[float, float]:
        if name == "pet":
            return SUV_WINDOW
        cropped = image.crop(image.grid.get_box_around(self.zones.grid.corners)).array
        values = (cropped if cropped.size else image.array).ravel()
        black, white = np.quantile(values[:: values.size // 50_000 + 1], [0.002, 0.995])
        # A healthy gland is dark on high-b DWI. Without a wider window, every gland would look hyperintense.
        return float(black), float(black + ((white - black) or 1) * (1.3 if name == "dwi" else 1))


def _encode_overlay(indices: Array, palette: list[tuple[int, int, int, int]]) -> str:
    image = Image.fromarray(indices)
    image.putpalette(np.array(palette, np.uint8).tobytes(), "RGBA")
    return _to_uri(image, "png", compress_level=3)


def _to_uri(image: Image.Image, image_format: str, **options: int) -> str:
    image.save(buffer := io.BytesIO(), image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
