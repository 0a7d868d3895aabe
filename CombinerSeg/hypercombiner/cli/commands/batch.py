"""`hypercombiner batch`."""

from argparse import Namespace
from contextlib import ExitStack

from hypercombiner.batch import resume
from hypercombiner.batch.config import compute_config_digest
from hypercombiner.batch.jobs import CaseFailure
from hypercombiner.batch.pool import open_pool
from hypercombiner.batch.segmentation import SegmentationJob
from hypercombiner.cli.arguments import parse_cohort_config, parse_inference_config
from hypercombiner.cli.commands.segment import parse_segmenter
from hypercombiner.cli.output import show_progress
from hypercombiner.reporting.batch_summary import BatchSummary
from hypercombiner.utils.digest import compute_digest
from hypercombiner.utils.output_directory import Report
from hypercombiner.utils.text import format_count


def run_batch(args: Namespace) -> int:
    """Segment the unfinished cases. A failed case is recorded and the others continue, with exit status 1."""
    config, cohort = parse_inference_config(args), parse_cohort_config(args)
    segmenter, cases = parse_segmenter(args, config), cohort.read_cases(args.out, with_lesions=False)
    job = SegmentationJob(segmenter, args.out, compute_digest(segmenter, compute_config_digest(config)))
    with resume.lock_batch_directory(args.out), ExitStack() as stack:
        finished = {} if args.redo else resume.find_finished_cases(cases, args.out, job.settings)
        pending = resume.sort_interrupted_last([c for c in cases if c.name not in finished], args.out)
        pool = stack.enter_context(open_pool(config, cohort.scheduler)) if pending else None
        summary, failed_count = BatchSummary(args.out / "summary.csv", finished), 0
        outcomes = show_progress(pool.map_cases(job, pending), len(pending), _describe_report) if pool else ()
        for outcome in outcomes:
            if isinstance(outcome, CaseFailure):
                summary.add_failure(outcome.case, outcome.message)
                failed_count += 1
            else:
                summary.add_result(outcome.case, outcome.value)
        summary.sort_rows(cases)
    skipped = f" ({len(finished)} skipped as finished)" if finished else ""
    print(f"{len(cases) - failed_count} done{skipped}, {failed_count} failed. Summary: {summary.path}")
    return 1 if failed_count else 0


def _describe_report(report: Report) -> str:
    text, score = format_count(len(report["lesions"]), "lesion"), report["case_score"]
    return text if score is None else f"{text}, case score {score:.2f}"
