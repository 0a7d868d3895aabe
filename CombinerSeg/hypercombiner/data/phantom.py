"""A simulated pelvis with two conspicuous lesions, for the demo and the tests. It is deliberately easy."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hypercombiner.data.case import Case
from hypercombiner.data.modalities import MRI, PERIPHERAL, TRANSITION
from hypercombiner.data.volume import Array, Grid, Volume

type Point = tuple[float, float, float]

# Each tissue's T2W signal, high-b DWI signal, and ADC in 10^-6 mm^2/s.
FAT = (430, 1, 0)
MUSCLE = (70, 4, 450)
MARROW = (300, 1, 0)
URINE = (680, 3, 2800)
VEINS = (170, 5, 1500)
VASCULAR_FAT = (430, 5, 1400)
WALL = (110, 9, 1200)
GAS = (20, 1, 0)
CAPSULE = (120, 10, 1300)
PERIPHERAL_TISSUE = (350, 12, 1650)
TRANSITION_TISSUE = (235, 14, 1300)
TUMOUR = (135, 30, 680)

BACKGROUND_SUV, GLAND_SUV, TUMOUR_SUV, URINE_SUV = 0.5, 1.8, 14, 25
PET_BLUR_MM = 2.5  # The standard deviation, for a full width at half maximum of about 6 mm.

BLADDER: tuple[Point, Point] = ((0, -14, 39), (32, 26, 18))
LESIONS: dict[str, tuple[Point, Point]] = {  # Centre and radii, in LPS mm.
    "left peripheral": ((15, 10.5, 0), (7, 5.5, 6)),
    "right transition": ((-8, -11, 3), (7, 6, 7)),
}


@dataclass(frozen=True)
class Phantom:
    case: Case
    zones: Volume
    lesions: Volume
    pet: Volume
    """Simulated PSMA PET, in SUV. It is not part of `case`."""


def make_phantom(seed: int = 0) -> Phantom:
    """Simulate T2W at 0.5 x 0.5 x 3 mm, DWI and ADC at 2 x 2 x 3 mm, and PET at 4 mm."""
    rng = np.random.default_rng(seed)
    affine = np.array([[0, 0, 0.5, -63.75], [0, 0.5, 0, -63.75], [3, 0, 0, -30], [0, 0, 0, 1]])
    grid = Grid((21, 256, 256), affine)

    def make_texture(sigma_mm: float) -> Array:
        noise = ndimage.gaussian_filter(rng.standard_normal(grid.shape, np.float32), sigma_mm / grid.spacing)
        return np.asarray(noise / noise.std())

    z, y, x = np.ogrid[-30:30:21j, -63.75:63.75:256j, -63.75:63.75:256j]
    roughness, fine, nodules = 1 + 0.035 * make_texture(4), make_texture(0.9), make_texture(1.8)

    def draw_ellipsoid(centre: Point, radii: Point, *, mirrored: bool = False) -> Array:
        axes = zip((np.abs(x) if mirrored else x, y, z), centre, radii, strict=True)
        return np.asarray(sum(((axis - offset) / radius) ** 2 for axis, offset, radius in axes) < roughness)

    # The gland is widest posteriorly, where the rectum indents it.
    rectum = draw_ellipsoid((0, 32, 0), (19, 14, 200))
    transition = draw_ellipsoid((0, -5, 2), (17, 15, 18))
    gland = (draw_ellipsoid((0, 4, 0), (24.5, 16, 19)) | transition) & ~rectum
    lesions = np.any([draw_ellipsoid(*lesion) for lesion in LESIONS.values()], axis=0) & gland
    layers = [
        (draw_ellipsoid((0, 2, -22), (20, 20, 12)), VASCULAR_FAT),
        (draw_ellipsoid((46, 0, 0), (15, 42, 90), mirrored=True), MUSCLE),
        (draw_ellipsoid((24, 16, -22), (9, 36, 24), mirrored=True), MUSCLE),
        (draw_ellipsoid((17, -44, -10), (24, 12, 30), mirrored=True), MUSCLE),
        (draw_ellipsoid((17, -45, -10), (15, 7, 24), mirrored=True), MARROW),
        (draw_ellipsoid((0, -12, 0), (23, 16, 24)) & (nodules > 0.2), VEINS),
        (draw_ellipsoid((0, -14, 38), (36, 30, 22)), WALL),
        (draw_ellipsoid(*BLADDER), URINE),
        (draw_ellipsoid((0, 2, -27), (13, 15, 13)), WALL),
        (ndimage.binary_dilation(gland, np.ones((1, 3, 3))), CAPSULE),
        (rectum, WALL),
        (draw_ellipsoid((0, 33, 10), (12, 8, 40)), GAS),
        (gland, PERIPHERAL_TISSUE),
        (ndimage.binary_dilation(transition, np.ones((1, 3, 3))) & gland, CAPSULE),
        (transition, TRANSITION_TISSUE),
        (draw_ellipsoid((0, -21, 0), (9, 3.5, 20)), MUSCLE),
        (lesions, TUMOUR),
    ]
    signal = np.full((*grid.shape, 3), FAT, np.float32)
    for mask, tissue in layers:
        signal[mask] = tissue
    texture = np.where(lesions, 0.03 * fine, np.where(transition, 0.11, 0.08) * fine + 0.04 * nodules)

    images = {}
    diffusion_grid = grid.with_spacing((3, 2, 2))
    acquisitions = [(grid, 1, 16), (diffusion_grid, -0.4, 1), (diffusion_grid, 0.4, 40)]
    for channel, (image_grid, contrast, noise) in enumerate(acquisitions):
        clean = ndimage.gaussian_filter(signal[..., channel] * (1 + contrast * texture), (0.3, 0.9, 0.9))
        values = Volume(clean, grid).resample(image_grid).array
        noisy = np.abs(values + rng.normal(0, noise, image_grid.shape) * (values > 0.5))
        images[MRI[channel]] = Volume(noisy.round().astype(np.int16), image_grid)

    zones = np.select([transition, gland], [TRANSITION, PERIPHERAL]).astype(np.uint8)
    note = "This case is simulated. It demonstrates the software, but says nothing about its accuracy."
    case = Case(images, sources=dict.fromkeys(images, "simulated"), notes=(note,))
    uptake = np.select([lesions, gland], [TUMOUR_SUV, GLAND_SUV], BACKGROUND_SUV)
    return Phantom(case, Volume(zones, grid), Volume(lesions, grid), _simulate_pet(Volume(uptake, grid), rng))


def _simulate_pet(uptake: Volume, rng: np.random.Generator) -> Volume:
    """Simulate a PET whose field of view is wider than the MRI's and contains the whole bladder."""
    affine = np.array([[0, 0, 2, -79], [0, 2, 0, -79], [2, 0, 0, -59], [0, 0, 0, 1]], float)
    grid = Grid((70, 80, 80), affine)
    z, y, x = np.ogrid[-59:80:2, -79:80:2, -79:80:2]
    urine = sum(((axis - c) / radius) ** 2 for axis, c, radius in zip((x, y, z), *BLADDER, strict=True)) < 1
    sharp = np.where(urine, URINE_SUV, uptake.resample(grid, outside=BACKGROUND_SUV).array)
    blurred = Volume(ndimage.gaussian_filter(sharp, PET_BLUR_MM / grid.spacing), grid)
    blurred = blurred.resample(grid.with_spacing(4))
    noise = rng.normal(0, 0.1, blurred.grid.shape) * np.sqrt(blurred.array)
    return Volume(np.abs(blurred.array + noise).astype(np.float32), blurred.grid)
