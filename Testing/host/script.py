"""Simulate `Slicer --no-main-window --python-script SCRIPT -- ARGUMENTS` in a new process."""

import atexit
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from host import calls, error_log
from host.application import get_application, start_application

BOOTSTRAP_CODE = (
    f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); from host.script import main; main()"
)
# Python runs `sitecustomize` after the .pth files, in children too.
HIDE_PIP_COPY = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if not f.__module__.startswith("__editable___hypercombiner")]
"""


def run_script(
    script, arguments=(), *, module_paths=(), main_window=False, pip_copy=True, env=None, timeout=600
):
    """Return the CompletedProcess. A dialog, a logged error or an end without `sys.exit` fails the test.

    `pip_copy=False` hides the editable `hypercombiner`, from child processes too.
    """
    with tempfile.TemporaryDirectory() as directory:
        env = {**os.environ, **(env or {})}
        if not pip_copy:
            Path(directory, "sitecustomize.py").write_text(HIDE_PIP_COPY)
            env["PYTHONPATH"] = directory
        report = Path(directory, "report.json")
        options = json.dumps([str(report), main_window, list(map(str, module_paths))])
        command = [sys.executable, "-P", "-c", BOOTSTRAP_CODE, options, str(script), *map(str, arguments)]
        process = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
        assert report.exists(), f"Slicer crashed with status {process.returncode}:\n{process.stderr}"
        errors, recorded_calls = json.loads(report.read_text())
    calls.recorded.update(recorded_calls)
    assert not errors, "\n".join(errors)
    return process


def main():
    _, options, *sys.argv = sys.argv
    report, main_window, module_paths = json.loads(options)
    atexit.register(lambda: Path(report).write_text(json.dumps([error_log.errors, sorted(calls.recorded)])))
    start_application(main_window)
    sys.executable = shutil.which("PythonSlicer")
    for directory in module_paths:
        for path in sorted(Path(directory).glob("*.py")):
            get_application()._modules._load_module(directory, path.stem)
    get_application().startupCompleted.emit()
    try:
        Path(sys.argv[0]).read_text(encoding="ascii")  # Slicer reads it in the platform's encoding.
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        error_log.errors.append(traceback.format_exc())
    error_log.errors.append("the script ended without sys.exit, so Slicer would keep running")
