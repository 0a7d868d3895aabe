"""The package works away from the checkout. Its dependencies come from the running environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hypercombiner.models.network_models import load_models
from support.tiny_cohort import Trainer, write_cohort

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
# Otherwise the editable installation would supply whatever this one lacks.
HIDE_CHECKOUT = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in f.__module__]"


def run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git, and a clone")
@pytest.mark.bundled_weights
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_segment_and_training_run_once_installed(tmp_path, source):
    clone, site = tmp_path / "clone", tmp_path / "site"
    run_command("git", "clone", "--quiet", ROOT, clone)
    if source == "wheel":
        run_command(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, clone)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{clone.as_uri()}"
    run_command(*PIP, "install", *OFFLINE, "--target", site, package)

    (site / "sitecustomize.py").write_text(HIDE_CHECKOUT)
    outside_checkout = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    package_file = run_command(
        sys.executable, "-c", "import hypercombiner; print(hypercombiner.__file__)", **outside_checkout
    )
    assert Path(package_file.strip()).is_relative_to(site)
    command = shutil.which("hypercombiner", path=site / "bin")
    run_command(command, "demo", **outside_checkout)
    inputs = [f"--{name}=demo/simulated/{name}.nii.gz" for name in ("t2w", "dwi", "adc")]
    run_command(command, "segment", *inputs, "--out", "again", **outside_checkout)
    demo, again = (json.loads((tmp_path / name / "report.json").read_bytes()) for name in ("demo", "again"))
    assert demo["lesions"]
    assert again["lesions"] == demo["lesions"]
    assert "simulated" in demo["notes"][0]

    trainer = Trainer(tmp_path, write_cohort(tmp_path / "cohort", 3))
    run_command(
        shutil.which("hypercombiner-train", path=site / "bin"), *trainer.build_arguments(), **outside_checkout
    )
    assert load_models(tmp_path / "out").lesions.card.name == "Tiny"
