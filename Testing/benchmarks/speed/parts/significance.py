"""Score points with each bundled classifier, and compare the CRF with a dense implementation."""

from functools import partial

import numpy as np
import torch

from benchmarks.speed.measure import time_function
from benchmarks.speed.table import PYTHON, Row
from hypercombiner.data.region import Region
from hypercombiner.io.images import read_image
from hypercombiner.networks.crf import CRF, CRFConfig
from hypercombiner.significance.model import load_classifier
from hypercombiner.significance.scorer import SignificanceScorer
from support import misalignment
from support.dense_crf import run_dense_mean_field


def score_points(model, case, region, points):
    assert None not in [
        score.value for score in SignificanceScorer(model, case, region, {}).score_points(points)
    ]


def generate_rows(context):
    case, zones = (
        context.load_case("usual"),
        read_image(context.get_input("usual") / "zones.nii.gz").to_canonical(),
    )
    region, rng = Region.from_zones(zones, 4), np.random.default_rng(0)
    for name in ("bundled", "crf-xmasnet"):
        for count in (3, 30):
            points = rng.choice(misalignment.sample_gland_positions(zones), count, replace=False)
            timing = time_function(partial(score_points, load_classifier(name), case, region, points))
            yield Row(f"Significance, `{name}`", PYTHON, f"{count} points", count, timing)
    torch.manual_seed(0)
    layer = CRF(CRFConfig(alpha=2, beta=1, gamma=2)).requires_grad_(False)
    for side in (32, 64):
        unary, guide = 2 * torch.randn(1, side, side), torch.randn(1, 3, side, side)
        timing = time_function(partial(layer, unary, guide))
        dense = time_function(partial(run_dense_mean_field, unary[0], guide[0], layer.config, layer.weights))
        yield Row("CRF layer", PYTHON, f"{side}² pixels", side**2, timing, {"Dense mean field": dense})
