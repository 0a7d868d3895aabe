"""Measure whether discovery recovers planted rules, and its false-positive rate: `discovery.py`."""

import sys
import tempfile
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from hypercombiner.cli import main
from hypercombiner.data.modalities import MRI
from hypercombiner.evaluation.plan import Candidate, EvaluationPlan
from hypercombiner.evaluation.report import load_evaluation_report
from hypercombiner.rules import DecisionTable, ZonalRule, preset
from support.planted_rules import analyze_cohort, build_match_table, simulate_case, write_planted_cohort


def run_end_to_end(directory):
    """Run the command on the images of 40 simulated patients."""
    cohort = write_planted_cohort(directory / "cohort", lambda t2w, dwi, adc: t2w and dwi, 40)
    assert main(["discover", str(cohort), "--out", str(directory / "out")]) == 0
    print("Planted: T2W and DWI.", load_evaluation_report(directory / "out").verdict)


def measure_validity():
    """Run discovery on simulated evidence for 24 patients, with 10% of the foci mislabelled."""

    def discover_rule(plan, true_rule, seed):
        rng = np.random.default_rng(seed)
        return analyze_cohort(
            plan, build_match_table(plan, [simulate_case(true_rule, rng) for _ in range(24)]), 24
        ).build_report()

    plan, pirads = EvaluationPlan.for_discovery(MRI, 0.5), preset("pirads", MRI)
    for number in (3, 17, 23, 47, 105):
        report = discover_rule(plan, ZonalRule.for_both_zones(DecisionTable.from_number(number)), number)
        rule = report.headline.score.rule
        table_number = rule.peripheral.table_number(rule.threshold).number
        print(f"Planted {number}: found {table_number}; beats `pirads`: {report.comparison.better}")
    claim_count = sum(discover_rule(plan, pirads, seed).comparison.better for seed in range(5))
    print(f"`pirads` planted: {claim_count} of 5 cohorts claim a better rule")

    # If the true rule is the majority, `pirads` with permuted inputs is exactly as good: any win is chance.
    equivalents = [
        Candidate(
            f"permutation {index}",
            ZonalRule(DecisionTable.from_number(119, first), DecisionTable.from_number(31, second)),
        )
        for index, (first, second) in enumerate(
            (first, second)
            for first in list(permutations(MRI))[::2]
            for second in list(permutations(MRI))[::2]
        )
    ]
    tied = replace(plan, listed=(*equivalents[1:], *(plan.listed[number] for number in (15, 51, 85))))
    reports = [discover_rule(tied, preset("majority", MRI), seed) for seed in range(100)]
    lead_count = sum(
        report.headline.score.choosing["gland"]["dice"] > report.pirads.score.choosing["gland"]["dice"]
        for report in reports
    )
    claim_count = sum(report.comparison.better for report in reports)
    print(f"Equal rules: one leads on the selection set in {lead_count} of 100; {claim_count} claim a win")


if __name__ == "__main__":
    measure_validity()
    with tempfile.TemporaryDirectory() as directory:
        run_end_to_end(Path(directory))
