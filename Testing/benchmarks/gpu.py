"""Test the networks on a GPU, and time them against plain PyTorch: `python Testing/benchmarks/gpu.py`.

It needs numpy, torch, pytest and psutil, but no installation, scans or network. If the engine's other
dependencies are installed, the product's CUDA tests run afterwards.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT / "Testing"), str(ROOT / "CombinerSeg")]
from benchmarks.speed.parts.networks import compare_with_baseline, compute_gradients, run_inference  # noqa: E402
from benchmarks.speed.table import format_table  # noqa: E402

PRODUCT_TESTS = (
    *(f"Testing/engine/{name}" for name in ("inference", "models", "networks")),
    "-k",
    "cuda or gpu",
)
PRODUCT_DEPENDENCIES = ("SimpleITK", "pydantic", "pydicom", "nibabel", "hypothesis")


def run_tests(device, *arguments):
    overrides = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | overrides).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a dry run")
    device = torch.device(parser.parse_args().device)
    if (on_gpu := device.type == "cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    if not run_tests(device, "--noconftest", "Testing/benchmarks/test_devices.py"):
        return 1
    sides = (96, 208) if on_gpu else (16, 32)
    rows = [
        *compare_with_baseline(device, "The paper's U-Net", run_inference, sides),
        *compare_with_baseline(device, "Its gradients", compute_gradients, sides[:1]),
    ]
    print(f"\nOn {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, with torch {torch.__version__}.\n")
    sys.stdout.reconfigure(encoding="utf-8")
    print(format_table(rows), flush=True)
    if missing := [name for name in PRODUCT_DEPENDENCIES if not find_spec(name)]:
        print(f"The product's tests were skipped. Missing packages: {', '.join(missing)}.")
        return 0
    return 0 if run_tests(device, *PRODUCT_TESTS) else 1


if __name__ == "__main__":
    sys.exit(main())
