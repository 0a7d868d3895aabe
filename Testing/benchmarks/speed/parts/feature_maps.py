"""All 93 voxel-wise features of a gland, with a 9-voxel kernel, against PyRadiomics and flash-radiomics."""

import dataclasses
import logging
import math
import warnings
from functools import partial
from unittest import mock

import numba
import numpy as np
import SimpleITK as sitk

from benchmarks.speed.context import make_row
from benchmarks.speed.measure import Timing, extrapolate_timing, time_function
from benchmarks.speed.table import COMMAND, PYTHON
from hypercombiner.io.images import read_image
from hypercombiner.radiomics.binning import Binning
from hypercombiner.radiomics.families import FAMILIES, FEATURES
from hypercombiner.radiomics.windows import compute_window_features

RADIUS, LEVELS = 4, 32
PYRADIOMICS_SAMPLE, FLASH_SAMPLE = 200, 1000
PYRADIOMICS_BATCHES = (10, 100)  # Each family is timed with its faster batch size.


class Gland:
    def __init__(self, directory):
        image, zones = (read_image(directory / f"{name}.nii.gz") for name in ("t2w", "zones"))
        box = zones.get_bounding_box(RADIUS * image.grid.spacing)
        self.image, self.mask = image.array[box], zones.array[box] > 0
        self.binning = Binning(width=math.ceil(10 * float(np.ptp(self.image[self.mask])) / LEVELS) / 10)
        self.settings = {"radius": RADIUS, "binning": self.binning, "voxel_mm3": 1}
        self.order = np.random.default_rng(0).permutation(np.flatnonzero(self.mask))

    def sample_voxels(self, count):
        mask = np.zeros_like(self.mask)
        mask.flat[self.order[:count]] = True
        return mask

    def extract_with_engine(self):
        return compute_window_features(self.image, self.mask, self.mask, FEATURES, **self.settings)

    def extract_with_pyradiomics(self, count, family, batch):
        from support.pyradiomics_reference import compute_reference_features

        compute_reference_features(
            self.image, self.mask, self.sample_voxels(count), [family], batch=batch, **self.settings
        )

    def extract_with_flash(self, count):
        """Run its voxel-wise path on all cores, for `count` window centres and without writing HDF5."""
        from flash_radiomics import RadiomicsFeatureExtractor, voxel

        build, centres = (
            voxel._build_voxel_context,
            np.ascontiguousarray(np.argwhere(self.sample_voxels(count))),
        )

        def build_sampled(*args, **kwargs):
            return dataclasses.replace(build(*args, **kwargs), roi_coordinates=centres, window_starts=centres)

        extractor = RadiomicsFeatureExtractor(
            backend="cpu",
            num_threads=numba.config.NUMBA_NUM_THREADS,
            binWidth=self.binning.width,
            kernelRadius=RADIUS,
        )
        extractor.disableAllFeatures()
        extractor.enableFeaturesByName(**{family: list(names) for family, names in FAMILIES.items()})
        volumes = sitk.GetImageFromArray(self.image), sitk.GetImageFromArray(self.mask.astype(np.uint8))
        with mock.patch.object(voxel, "_build_voxel_context", build_sampled):
            voxel.compute_native_voxel_features(extractor, *volumes, "original", **extractor.settings)

    def time_peers(self):
        def time_family(family, batch):
            extract_family = partial(self.extract_with_pyradiomics, family=family, batch=batch)
            return extrapolate_timing(extract_family, PYRADIOMICS_SAMPLE, len(self.order)).seconds

        total = sum(min(time_family(family, batch) for batch in PYRADIOMICS_BATCHES) for family in FAMILIES)
        return {
            "PyRadiomics": Timing(None, total, extrapolated=True),
            "flash-radiomics": extrapolate_timing(self.extract_with_flash, FLASH_SAMPLE, len(self.order)),
        }


def generate_rows(context):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    context.clear_kernel_cache()
    for name in ("usual", "gland-150ml"):
        directory, is_large = context.get_input(name), name != "usual"
        files = directory / "t2w.nii.gz", directory / "zones.nii.gz"
        gland = Gland(directory)
        options = "--kernel-radius", RADIUS, "--bin-width", gland.binning.width
        command = context.time_command("radiomics", "features", *files, *options, once=is_large)
        timing, peers = time_function(gland.extract_with_engine, once=is_large), gland.time_peers()
        yield make_row("Feature maps", COMMAND, name, command, peers)
        yield make_row("Feature maps", PYTHON, name, timing, peers)
