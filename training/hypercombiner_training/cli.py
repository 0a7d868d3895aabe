"""The `hypercombiner-train` command. It imports torch only after parsing, so that help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hypercombiner.cli import run_command
from hypercombiner.cli.parser import add_device_argument
from hypercombiner.errors import InvalidValueError, MissingInputError

if TYPE_CHECKING:
    from hypercombiner_training.experiments.table3.run import Table3Run
    from hypercombiner_training.segmentation.run import TrainingRun

MAX_DEFAULT_WORKERS = 8
REQUIRED_PACKAGES = ("monai", "matplotlib", "sklearn", "tensorboard", "tqdm")
SEGMENTATION_OPTIONS = ("fine_tune", "check", "skip_bad", "from_checkpoint")


def main(arguments: Sequence[str] | None = None) -> int:
    description = "Train the model of a recipe, or the models of an experiment. Run it again to resume."
    parser = argparse.ArgumentParser(prog="hypercombiner-train", description=description)
    add = parser.add_argument
    add("recipe", type=Path, metavar="RECIPE.toml")
    add("--data", type=Path, metavar="COHORT", required=True, help="a manifest, a directory or PI-CAI")
    add("--out", type=Path, metavar="DIR", required=True, help="the directory for the model and its card")
    add("--fine-tune", nargs="?", const="bundled", metavar="MODEL", help="starting model (default: bundled)")
    add("--set", action="append", metavar="KEY=VALUE", help="override a recipe key, e.g. schedule.steps=500")
    add("--check", action="store_true", help="only list the cohort's problems and fill the cache")
    add("--skip-bad", action="store_true", help="exclude the cases that have problems")
    add("--from-checkpoint", action="store_true", help="only calibrate, validate and save the checkpoints")
    add("--cache", type=Path, metavar="DIR", help="cache of preprocessed cases (default: under --out)")
    workers_help = f"batch loader processes (default: up to {MAX_DEFAULT_WORKERS} for a GPU on Linux, else 0)"
    add("--workers", type=int, choices=range(65), metavar="N", help=workers_help)
    add_device_argument(parser)
    args = parser.parse_args(arguments)
    return run_command(parser.prog, lambda: _run_training(args))


def _run_training(args: argparse.Namespace) -> int:
    if missing := [name for name in REQUIRED_PACKAGES if not find_spec(name)]:
        reason = f'training needs {missing[0]}; in the project\'s directory, run pip install ".[training]"'
        raise MissingInputError(reason, name=missing[0])
    from hypercombiner.networks.device import choose_device
    from hypercombiner_training.trainer import distributed

    with distributed.join_process_group(choose_device(args.device)) as args.device:
        path = _run_recipe(args)
        if distributed.get_rank() == 0:
            print(path.with_suffix(".md").read_text(encoding="utf-8") if path else "Ready to train.")
    return 0


def _run_recipe(args: argparse.Namespace) -> Path | None:
    """Return the main output, beside which is a Markdown summary of the same name, or None for --check."""
    from hypercombiner_training.data.cache import CaseCache
    from hypercombiner_training.radiomics.settings import RadiomicsRecipe
    from hypercombiner_training.recipe import parse_changes, read_recipe, read_tables
    from hypercombiner_training.segmentation.recipe import SegmentationRecipe
    from hypercombiner_training.segmentation.run import PRIVATE_DIRECTORY, RunOptions, TrainingRun
    from hypercombiner_training.trainer.distributed import get_world_size

    changes = parse_changes(args.set or ()) | ({"start": args.fine_tune} if args.fine_tune else {})
    cache = CaseCache(args.cache or args.out / PRIVATE_DIRECTORY / "cache")
    worker_count = _count_workers(args)
    options = RunOptions(args.data, cache, args.device, worker_count, args.skip_bad, args.from_checkpoint)
    if "rows" in read_tables(args.recipe):
        from hypercombiner_training.experiments.table3.config import Table3Config
        from hypercombiner_training.experiments.table3.run import Table3Run

        config = Table3Config.from_file(args.recipe, changes)
        return _check_or_run(Table3Run(config, args.out, options), args.check)
    if isinstance(recipe := read_recipe(args.recipe, changes), SegmentationRecipe):
        return _check_or_run(TrainingRun(options.adapt_recipe(recipe), args.out, options), args.check)

    flags = [f"--{name.replace('_', '-')}" for name in SEGMENTATION_OPTIONS if getattr(args, name)]
    if flags := flags + ["torchrun"] * (get_world_size() > 1):
        raise InvalidValueError(f"{flags[0]} is only for anatomy and lesion networks", name=flags[0])
    if isinstance(recipe, RadiomicsRecipe):
        from hypercombiner_training.radiomics.pipeline import train_radiomics

        return train_radiomics(recipe, args.data, args.out, args.cache or args.out / "features")
    from hypercombiner_training.experiments.table6.run import run_table6
    from hypercombiner_training.significance.run import train_significance

    return (run_table6 if recipe.experiment else train_significance)(recipe, args.data, args.out, args.device)


def _check_or_run(run: "TrainingRun | Table3Run", only_check: bool) -> Path | None:
    if not only_check:
        return run.write_outputs()
    run.check_inputs()
    return None


def _count_workers(args: argparse.Namespace) -> int:
    """On a CPU, workers compete with the network for cores. They are tested only on Linux."""
    if args.workers is not None or args.device.type != "cuda" or sys.platform != "linux":
        return args.workers or 0
    core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count - 1, 0), MAX_DEFAULT_WORKERS)
