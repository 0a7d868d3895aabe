"""From a new rule to labelled lesions. In the paper, each new rule needs a forward pass."""

from itertools import cycle

import numpy as np
import torch

from benchmarks.speed.context import make_row
from benchmarks.speed.measure import Timing, measure_seconds, time_function
from benchmarks.speed.table import PYTHON
from hypercombiner.data.modalities import MRI
from hypercombiner.inference.evidence import Evidence
from hypercombiner.models.network_models import load_models
from hypercombiner.rules import DecisionTable, LinearMixture, ZonalRule, separable_rules

BASELINE_NAME = "One forward pass"
RULE_COUNT = 100


@torch.inference_mode()
def run_forward_pass(evidence):
    for name in MRI:
        evidence.sources[name].encode_case(evidence.case, evidence.region)


def generate_random_rules(rng):
    """Return an endless iterator of rules of all three families, with a different one in each zone."""
    monotone = [rule for rule in separable_rules(MRI) if rule.is_monotone and not rule.is_constant]
    rules = [LinearMixture(MRI, alpha) for alpha in rng.dirichlet(np.ones(3), len(monotone))]
    rules += monotone + [DecisionTable.from_number(rule.acts_as(0.5).number) for rule in monotone]
    return cycle([ZonalRule(rules[a], rules[b]) for a, b in rng.integers(len(rules), size=(1000, 2))])


def time_case(context, name, models, rules):
    evidence = Evidence.gather(context.load_case(name), models)

    def apply_next_rule(evidence=evidence):
        return evidence.under(next(rules)).labels

    first, warm_times = (
        time_function(apply_next_rule, once=True),
        [measure_seconds(apply_next_rule) for _ in range(RULE_COUNT)],
    )
    timing = Timing(first.cold, float(np.percentile(warm_times, 95)), first.peak)
    yield make_row(
        "New rule (95th percentile)",
        PYTHON,
        name,
        timing,
        {BASELINE_NAME: time_function(lambda: run_forward_pass(evidence))},
    )
    smoothed = evidence.with_smoothing()
    yield make_row("New rule, smoothed", PYTHON, name, time_function(lambda: apply_next_rule(smoothed)))


def generate_rows(context):
    models, rules = load_models(device="cpu"), generate_random_rules(np.random.default_rng(0))
    for name in ("usual", "t2w-1024", "gland-150ml"):
        yield from time_case(context, name, models, rules)
