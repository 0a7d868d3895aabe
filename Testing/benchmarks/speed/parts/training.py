"""Train the paper's Combiner on the phantom, against a plain float32 PyTorch loop.

Both take the same steps from the same weights. The plain loop has its batches in memory. Ours
crops them from the cache, and also writes its curves and a checkpoint.
"""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.speed.context import TRAIN
from benchmarks.speed.measure import run_command, time_function
from benchmarks.speed.parts.networks import BASELINE_NAME
from benchmarks.speed.table import COMMAND, PYTHON, Row
from benchmarks.unet import compute_reference_logits
from hypercombiner.data.case import Case
from hypercombiner.data.phantom import make_phantom
from hypercombiner.networks.combiner import Combiner
from hypercombiner_training.data.cache import CaseCache
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.recipe import read_recipe
from hypercombiner_training.segmentation.lesions.crops import CropSampler, PreprocessedCase
from hypercombiner_training.segmentation.lesions.task import LesionBatchSampler, LesionTask
from hypercombiner_training.trainer.checkpoint import Checkpoint
from hypercombiner_training.trainer.loop import Loop
from hypercombiner_training.trainer.losses import Teachers
from support.tiny_cohort import Trainer, write_cohort

RECIPE = Path(__file__).parents[4] / "training/recipes/paper/combiner-alpha.toml"
BATCH, STEPS = 2, 3
SMALL_PATCH, LARGE_PATCH = 32, 64


def compute_baseline_loss(network, batch):
    samples, rule = batch
    evidence = {}
    for name in rule.used_inputs:
        images = torch.from_numpy(np.stack([sample.inputs[name] for sample in samples]))
        evidence[name] = compute_reference_logits(network.get_branch(name), images).sigmoid()
    valid = torch.from_numpy(np.array([list(sample.valid.values()) for sample in samples]).all(1))
    truth = torch.from_numpy(np.stack([sample.lesions for sample in samples]))[valid].float()
    predicted = rule(evidence)[valid]
    dice = (2 * (predicted * truth).sum() + 10) / (predicted.sum() + truth.sum() + 10)
    return F.binary_cross_entropy(predicted, truth) + 1 - dice


def compare_with_baseline(context, subject, side):
    schedule = {"patch": [side] * 3, "batch": BATCH, "parts": 1, "steps": STEPS, "mixed_precision": False}
    recipe = read_recipe(RECIPE, {"schedule": schedule})
    cases = [PreprocessedCase.from_subject(subject, recipe.model, CaseCache(context.make_output_directory()))]
    rules = recipe.rules.build_sampler(recipe.model.network.modalities)
    sample_batch = LesionBatchSampler(CropSampler(cases, recipe.schedule.patch), rules)
    batches = [sample_batch(BATCH, np.random.default_rng([0, step, 0])) for step in range(STEPS)]
    torch.manual_seed(0)
    initial_network = Combiner(recipe.model.network)

    def train_with_engine():
        directory = context.make_output_directory()
        loop = Loop(recipe.schedule, Checkpoint(directory / "checkpoint"), directory)
        loop.fit(LesionTask(copy.deepcopy(initial_network), recipe.loss, Teachers()), sample_batch)

    def train_baseline():
        network = copy.deepcopy(initial_network)
        optimiser = torch.optim.Adam(network.parameters())
        for step, batch in enumerate(batches):
            optimiser.param_groups[0]["lr"] = recipe.schedule.get_learning_rate(step)
            optimiser.zero_grad()
            compute_baseline_loss(network, batch).backward()
            optimiser.step()

    label, size = f"{STEPS} steps of {side}³ patches", side**3
    timing, baseline = (
        time_function(loop, once=side > SMALL_PATCH) for loop in (train_with_engine, train_baseline)
    )
    return Row("Train, float32", PYTHON, label, size, timing, {BASELINE_NAME: baseline})


def generate_rows(context):
    phantom = make_phantom()
    subject = Subject("", Case(phantom.case.images, phantom.zones), phantom.lesions)
    for side in (SMALL_PATCH, LARGE_PATCH):
        yield compare_with_baseline(context, subject, side)
    for count in (10, 100):
        cohort = write_cohort(context.make_output_directory(), count)
        arguments = Trainer(context.make_output_directory(), cohort).build_arguments()
        timing = time_function(partial(run_command, *TRAIN, *arguments), once=True, own_memory=False)
        yield Row("Train a toy: all but the steps", COMMAND, f"{count} tiny cases", count, timing)
