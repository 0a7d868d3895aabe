"""Correct a displacement of 10 mm and 5 degrees between the ADC map and the T2W."""

from functools import partial

import numpy as np

from benchmarks.alignment import register_with_simpleitk
from benchmarks.speed.context import make_row
from benchmarks.speed.measure import time_function
from benchmarks.speed.table import PYTHON
from hypercombiner.alignment.registration import register
from hypercombiner.io.images import read_image
from support import misalignment


def generate_rows(context):
    for name in ("usual", "t2w-1024", "gland-150ml"):
        images, zones = (
            context.load_case(name).images,
            read_image(context.get_input(name) / "zones.nii.gz").to_canonical(),
        )
        to_source = misalignment.make_rigid_displacement(
            np.random.default_rng(0), misalignment.sample_gland_positions(zones).mean(axis=0)
        )
        arguments = images["t2w"], misalignment.displace_volume(images["adc"], to_source), zones
        timing = time_function(partial(register, *arguments, "rigid"))
        yield make_row(
            "Register, rigid",
            PYTHON,
            name,
            timing,
            {"SimpleITK": time_function(partial(register_with_simpleitk, *arguments))},
        )
        yield make_row(
            "Register, deformable", PYTHON, name, time_function(partial(register, *arguments, "deformable"))
        )
