"""The paper's U-Net with random weights, against plain PyTorch. It needs only numpy and torch."""

from functools import partial

import torch

from benchmarks.speed.measure import time_function
from benchmarks.speed.table import PYTHON, Row
from benchmarks.unet import compute_reference_logits, make_blob_images
from hypercombiner.networks.combiner import Combiner, CombinerConfig
from hypercombiner.networks.device import has_bfloat16

BASELINE_NAME = "Plain float32 PyTorch"


def compute_engine_logits(dtype, branch, images):
    with torch.autocast(images.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        return branch.compute_logits(branch.compute_features(images), None).float()


@torch.inference_mode()
def run_inference(compute_logits, branch, images):
    """Return the logits on the CPU. The copy also waits for a GPU to finish."""
    return [compute_logits(branch, image[None]).cpu() for image in images]


def compute_gradients(compute_logits, branch, images):
    branch.zero_grad()
    compute_logits(branch, images).square().mean().backward()
    return next(branch.parameters()).grad.cpu()


def compare_with_baseline(device, feature, run_model, sides):
    torch.manual_seed(0)
    branch = Combiner(CombinerConfig()).get_branch("t2w").to(device)
    dtypes = ["float32"] + ["bfloat16"] * has_bfloat16(device)
    for side in sides:
        images = make_blob_images(3, side).to(device)
        timings = {
            dtype: time_function(partial(run_model, partial(compute_engine_logits, dtype), branch, images))
            for dtype in dtypes
        }
        peers = {BASELINE_NAME: time_function(partial(run_model, compute_reference_logits, branch, images))}
        for dtype, timing in timings.items():
            yield Row(f"{feature}, {dtype}", PYTHON, f"three {side}³ images", side**3, timing, peers)


def generate_rows(_):
    return compare_with_baseline(torch.device("cpu"), "The paper's U-Net", run_inference, (48, 96))
