"""Resources/headless.py, which runs the command line inside Slicer."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import host
from hypercombiner import __version__
from support.cli import add_tiny_models, read_csv, read_report, run_cli

ROOT = Path(__file__).parents[3]
SCRIPT = ROOT / "Resources/headless.py"


@pytest.fixture
def script_with_missing_package(tmp_path):
    """Return headless.py in a copy of the extension that requires one more package."""
    for directory in ("CombinerSeg", "Resources"):
        shutil.copytree(ROOT / directory, tmp_path / "copy" / directory)
    with (tmp_path / "copy/CombinerSeg/hypercombiner/requirements.txt").open("a") as file:
        file.write("absent>=1\n")
    return tmp_path / "copy/Resources/headless.py"


def read_results(directory):
    """Return the report with the data of each map, because equal data can compress to another checksum."""
    report = read_report(directory)
    for path in directory.glob("*.nii.gz"):
        report["files"][path.name] = gzip.decompress(path.read_bytes())
    return report


def test_a_cohort_runs_without_a_pip_copy_and_a_bad_case_gives_status_1(phantom_files, tmp_path):
    good = shutil.copytree(phantom_files, tmp_path / "cohort/good")
    (tmp_path / "cohort/bad").mkdir()
    (tmp_path / "cohort/bad/t2w.nii.gz").write_text("no image")
    arguments = ["batch", good.parent, "--alpha", "0.2,0.5,0.3", "--threshold", "0.4", "--out"]
    process = host.run_script(SCRIPT, add_tiny_models(*arguments, tmp_path / "slicer"), pip_copy=False)
    assert process.returncode == 1
    assert "100% |####################| 2/2" in process.stdout
    rows = read_csv(tmp_path / "slicer/summary.csv")
    assert {row["case"]: row["status"] for row in rows} == {"bad": "failed", "good": "ok"}
    assert run_cli(*arguments, tmp_path / "cli").status == 1
    assert read_results(tmp_path / "slicer/good") == read_results(tmp_path / "cli/good")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage:"), (["segment", "--t2w", "absent.nii.gz", "--out", "unused"], "absent.nii.gz")],
)
def test_bad_input_gives_status_2(arguments, message):
    process = host.run_script(SCRIPT, arguments)
    assert (process.returncode, message in process.stderr, "Traceback" in process.stderr) == (2, True, False)


def test_a_pip_copy_that_slicer_has_already_imported_is_not_used(tmp_path):
    (tmp_path / "site/hypercombiner").mkdir(parents=True)
    (tmp_path / "site/hypercombiner/__init__.py").write_text("__version__ = 'stale'")
    (tmp_path / "site/sitecustomize.py").write_text("import hypercombiner")
    process = host.run_script(SCRIPT, ["--", "--version"], env={"PYTHONPATH": str(tmp_path / "site")})
    assert (process.returncode, process.stdout) == (0, f"hypercombiner {__version__}\n")


def test_a_missing_package_is_reported_and_not_installed(script_with_missing_package):
    process = host.run_script(script_with_missing_package, ["rules", "119"])
    assert process.returncode == 2
    assert "lacks absent>=1. Add --install-missing" in process.stderr


def test_install_missing_installs_without_dialogs(script_with_missing_package, tmp_path):
    (tmp_path / "script.py").write_text(
        "import pathlib, runpy, host\n"
        "def mock_pip(request):\n"
        "    assert (request.text, request.options['show_progress']) == ('absent>=1', False)\n"
        f"    record = pathlib.Path({str(tmp_path)!r}, 'absent-1.dist-info')\n"
        "    record.mkdir()\n"
        "    (record / 'METADATA').write_text('Name: absent\\nVersion: 1')\n"
        "host.expect_dialog('pip_install', mock_pip)\n"
        f"runpy.run_path({str(script_with_missing_package)!r}, run_name='__main__')\n"
    )
    arguments = ["--install-missing", "rules", "119", "--json"]
    process = host.run_script(tmp_path / "script.py", arguments, env={"PYTHONPATH": str(tmp_path)})
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["number"] == 119


def test_an_unexpected_exception_exits_slicer_with_status_1(script_with_missing_package):
    (script_with_missing_package.parents[1] / "CombinerSeg/hypercombiner/requirements.txt").unlink()
    process = host.run_script(script_with_missing_package, ["demo"])
    assert (process.returncode, "FileNotFoundError" in process.stderr) == (1, True)
