"""Small simulated cases, and a recipe that trains on them in a second or two."""

from unittest import mock

import numpy as np

from hypercombiner import cli
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.images import write_image
from hypercombiner_training.cli import main

GRID = Grid((12, 28, 28), np.array([[0, 0, 2, -27], [0, 2, 0, -27], [3, 0, 0, -16.5], [0, 0, 0, 1]]))
# The gland's intensity, the lesion's intensity and the standard deviation of the noise.
INTENSITIES = {
    "t2w": (300, 150, 20),
    "dwi": (12, 30, 1),
    "adc": (1400, 700, 60),
    "pet": (1.5, 9, 0.3),
    "ktrans": (0.15, 0.5, 0.03),
}
UNET = "{ encoder = [4, 4], decoder = [4, 4, 4], planar_levels = 1, batch_norm = true }"
RECIPE = f"""
[model]
kind = "lesions"
name = "Tiny"
licence = "MIT"
training_data = "Spheres."
limits = "None."
spacing = [3, 2, 2]
network = {{ conditioning = "head", unet = {UNET} }}

[schedule]
steps = 2
batch = 2
patch = [6, 16, 16]
learning_rate = 0.03
augmentation = "none"
"""


def make_case(seed, names=("t2w", "dwi", "adc")):
    """Return the images, `zones` and `lesion` of a spherical gland with one spherical lesion."""
    rng = np.random.default_rng(seed)
    positions = GRID.to_positions(np.moveaxis(np.indices(GRID.shape), 0, -1))

    def make_sphere(centre, radius_mm):
        return np.linalg.norm(positions - centre, axis=-1) < radius_mm

    zones = np.select([make_sphere((0, -4, 0), 11), make_sphere((0, 0, 0), 16)], [2, 1]).astype(np.uint8)
    lesion = make_sphere(rng.uniform(-7, 7, 3), 6.5)
    arrays = {"zones": zones, "lesion": lesion.astype(np.uint8)}
    for name in names:
        gland, tumour, noise = INTENSITIES[name]
        arrays[name] = np.abs(rng.normal(np.where(lesion, tumour, gland), noise)).astype(np.float32)
    return {name: Volume(array, GRID) for name, array in arrays.items()}


def write_case(directory, volumes):
    directory.mkdir(parents=True, exist_ok=True)
    for name, volume in volumes.items():
        write_image(volume, directory / f"{name}.nii")


def write_cohort(directory, case_count, names=("t2w", "dwi", "adc")):
    for seed in range(case_count):
        write_case(directory / f"p{seed}", make_case(seed, names))
    return directory


class Trainer:
    """Runs `hypercombiner-train` on `recipe`. Each positional argument is a flag or a `--set` value."""

    def __init__(self, directory, cohort, recipe=None):
        self.directory, self.cohort, self.recipe = directory, cohort, recipe or directory / "recipe.toml"
        if recipe is None:
            self.recipe.write_text(RECIPE)

    def __call__(self, *changes, out="out"):
        """Return the exit status."""
        return main(self.build_arguments(*changes, out=out))

    def build_arguments(self, *changes, out="out"):
        options = [change if change.startswith("--") else f"--set={change}" for change in changes]
        paths = [self.recipe, "--data", self.cohort, "--out", self.directory / out]
        return [*map(str, paths), "--device=cpu", *options]

    def run_rejected(self, *changes, out="out"):
        """Assert exit status 2, and return the error that the command printed."""
        with mock.patch.object(cli, "format_error", wraps=cli.format_error) as format_error:
            assert self(*changes, out=out) == 2
        return format_error.call_args.args[0]

    def write_folds(self, text):
        """Write a fold table, and return the `--set` value that selects it."""
        (path := self.directory / "folds.csv").write_text(text, encoding="utf-8")
        return f"split.folds='{path}'"
