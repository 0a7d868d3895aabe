"""Time every feature and its peer, and print one table. RESULTS.md explains the columns."""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
RESULTS_PAGE = Path(__file__).with_name("RESULTS.md")
sys.path[:1] = [str(ROOT / name) for name in ("Testing", "CombinerSeg", "RuleExplorer", "training")]

from benchmarks.speed.parts import PARTS  # noqa: E402


def main():
    parser = argparse.ArgumentParser("python Testing/benchmarks/speed", description=__doc__)
    add = parser.add_argument
    add("cohort", type=Path, help="the public scans, as `make runs/cohort` unpacks them")
    parts_help = f"names or patterns of {', '.join(PARTS)} (default: all that have not finished on this code)"
    add("parts", nargs="*", metavar="PART", help=parts_help)
    add("--work", type=Path, default=Path("runs/benchmark"), metavar="DIR", help="holds inputs and results")
    write_help = "also write the table between the markers of PAGE (default: RESULTS.md)"
    add("--write", type=Path, nargs="?", const=RESULTS_PAGE, metavar="PAGE", help=write_help)
    add("--cpu-time", action="store_true", help="measure processor time, for a busy machine")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.parts if not any(fnmatch(part, pattern) for part in PARTS)]:
        parser.error(f"no part matches {unknown[0]!r}")

    from benchmarks.speed.runner import BenchmarkRunner
    from benchmarks.speed.table import replace_table

    runner = BenchmarkRunner(args.cohort, args.work, cpu_time=args.cpu_time)
    requested = [part for part in PARTS if any(fnmatch(part, pattern) for pattern in args.parts)]
    selected = requested or [part for part in PARTS if not runner.is_done(part)]
    for part in selected:
        runner.run_part(part)
    sys.stdout.reconfigure(encoding="utf-8")
    print(runner.format_results(requested or PARTS))
    if args.write:
        page = replace_table(args.write.read_text(encoding="utf-8"), runner.format_results(PARTS))
        args.write.write_text(page, encoding="utf-8")
    return 0 if all(map(runner.is_done, selected)) else 1


if __name__ == "__main__":
    sys.exit(main())
