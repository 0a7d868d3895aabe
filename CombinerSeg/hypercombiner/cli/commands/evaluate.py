"""`hypercombiner evaluate` and `discover`."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from hypercombiner.batch.jobs import Outcome
from hypercombiner.cli.arguments import parse_cohort_config, parse_inference_config
from hypercombiner.cli.output import show_progress
from hypercombiner.cli.rule_arguments import parse_rule
from hypercombiner.evaluation.config import EvaluationConfig, RankingConfig


def run_evaluate(args: Namespace) -> int:
    """Write the evaluation report. A failed case is listed and the others continue, with exit status 1."""
    config = EvaluationConfig(
        cohort=parse_cohort_config(args),
        output_directory=args.out,
        inference=parse_inference_config(args),
        rule=parse_rule(args) if args.command == "evaluate" else None,
        rule_file=Path(args.rule) if args.rule else None,
        ranking=RankingConfig(args.metric, args.zone, args.seed),
        inputs=tuple(args.inputs.split(",")) if args.inputs else (),
        include_trained=args.include_trained,
        write_uncertainty_maps=args.uncertainty,
        cache_directory=args.cache,
    )
    from hypercombiner.evaluation.evaluator import run_evaluation  # Imports torch, so validation comes first.

    report = run_evaluation(config, _show_stage)
    print(report.verdict, *report.notes, sep="\n")
    text = "{scored_cases} of {cases} cases scored, {failed} failed, {trained_on} training cases excluded"
    print(f"{text.format_map(report.counts)}. Report: {args.out / 'report.html'}")
    return 1 if report.counts["failed"] else 0


def _show_stage[T](stage: str, outcomes: Iterable[Outcome[T]], total: int) -> Iterable[Outcome[T]]:
    print(stage, flush=True)
    return show_progress(outcomes, total)
