"""Every command, on inputs so small that a run takes a fraction of a second."""

import copy
import functools

import pytest

from hypercombiner.inference.runner import Runner
from support.cli import run_cli, run_rejected, run_successfully
from support.simulated_dicom import make_adc_series, make_dwi_series, make_t2w_series, save_series
from support.tiny_cohort import write_cohort

_create_cached_runner = functools.cache(Runner.from_config)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Return a directory with a two-case cohort and a DICOM study. Its name has special characters."""
    directory = tmp_path_factory.mktemp("inputs") / "Müller & Søn's 前立腺 [50%] {x}"
    write_cohort(directory / "cohort", 2)
    (directory / "one.csv").write_text("case,dwi,zones\np0,cohort/p0/dwi.nii,cohort/p0/zones.nii\n")
    save_series(directory / "study", make_t2w_series("ge"), make_dwi_series("ge"), make_adc_series("ge"))
    return directory


@pytest.fixture
def build_command(inputs, monkeypatch):
    """Return a function from a command (a name below, or its arguments) to the complete argument list.

    Each model is then loaded only once per session.
    """
    monkeypatch.setattr(Runner, "from_config", lambda config: copy.copy(_create_cached_runner(config)))
    case = inputs / "cohort/p0"
    images = [f"--{name}={case / name}.nii" for name in ("t2w", "dwi", "adc", "zones")]
    one_feature = ["--kernel-radius=1", "--features=firstorder_Mean"]
    commands = {
        "demo": ["demo"],
        "segment": ["segment", *images],
        "convert": ["convert", inputs / "study"],
        "batch": ["batch", inputs / "one.csv", "--redo"],
        "evaluate": ["evaluate", inputs / "cohort", "--inputs=dwi"],
        "discover": ["discover", inputs / "cohort", "--inputs=dwi,adc"],
        "features": ["radiomics", "features", case / "t2w.nii", case / "lesion.nii", *one_feature],
        "predict": ["radiomics", "predict", *images],
    }

    def build_arguments(command, output_directory, *options):
        return [
            *(commands[command] if isinstance(command, str) else command),
            *options,
            "--out",
            output_directory,
        ]

    return build_arguments


@pytest.fixture
def run_command(build_command):
    return lambda *arguments: run_cli(*build_command(*arguments))


@pytest.fixture
def expect_success(build_command):
    def assert_silent_success(*arguments):
        assert run_successfully(*build_command(*arguments)).stderr == ""

    return assert_silent_success


@pytest.fixture
def expect_rejection(build_command):
    """Return a function that asserts exit status 2 with a one-line message, and returns the error."""

    def assert_rejected(*arguments):
        error = run_rejected(*build_command(*arguments))
        assert "\n" not in str(error)
        return error

    return assert_rejected
