"""The peer that several parts compare with. Each other peer is defined in its own part."""

from importlib import import_module

from benchmarks.speed.measure import Timing, measure_seconds


def time_taps(t2w_path, output_directory):
    """Time the work of `taps segment --exact --device cpu`, with and without its imports."""
    import_seconds = measure_seconds(lambda: import_module("taps.inference"))
    arguments = t2w_path, output_directory / "gland.nii.gz", None, "cpu", True
    run_seconds = measure_seconds(lambda: import_module("taps.inference").segment(*arguments))
    return Timing(import_seconds + run_seconds, None), Timing(run_seconds, None)
