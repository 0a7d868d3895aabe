"""Installation of the packages that Slicer lacks. pip is mocked."""

import os
import re
import subprocess
import sys
import types
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
import qt
import slicer

import host
from CombinerSegLib import dependencies
from support.combinerseg_panel import MODULE_DIRECTORY

BUNDLED = {
    "highdicom": "0.27.0",
    "numpy": "2.4.6",
    "pillow": "12.0.0",
    "pydicom": "3.0.2",
    "scipy": "1.17.1",
    "simpleitk": "2.5.5",
}
REQUIRED = re.findall(r"^[\w-]+", dependencies.REQUIREMENTS_PATH.read_text().lower(), re.MULTILINE)
ADDED = {name: "999" for name in REQUIRED if name not in BUNDLED} | {"torch": "999.0+cu128"}
MODULE_NAMES = {"pywavelets": "pywt", "pyyaml": "yaml", "scikit-image": "skimage"}
PINS = {f"{name}=={version}" for name, version in BUNDLED.items()}


@pytest.fixture
def installed(monkeypatch):
    """Return the mocked package versions, initially those of a fresh Slicer."""
    versions = dict(BUNDLED)
    monkeypatch.setattr(dependencies, "_get_installed_version", lambda name: versions.get(name.lower()))
    monkeypatch.setattr(dependencies.platform, "system", lambda: "Linux")
    return versions


@pytest.fixture(autouse=True)
def _no_wheels(monkeypatch, tmp_path):
    monkeypatch.setattr(dependencies, "WHEEL_DIRECTORY", tmp_path / "absent")


def test_no_dialog_is_shown_when_all_requirements_are_met():
    assert dependencies.find_missing_requirements() == []
    assert dependencies.ensure_installed()
    assert host.dialogs.shown == []


def test_one_confirmation_installs_the_missing_packages_and_pins_slicers_own(installed):
    def mock_pip(request):
        assert set(request.options["constraints"].read_text().split()) == PINS
        installed.update(ADDED)

    installed |= ADDED | {"pydantic": "1.10", "safetensors": None, "torch": None}
    environment = os.environ.get("PIP_CONSTRAINT")
    host.expect_dialog("confirmOkCancelDisplay", True)
    host.expect_dialog("pip_install", mock_pip)
    assert dependencies.ensure_installed()
    assert dependencies.ensure_installed()
    question, request = host.dialogs.shown
    assert [item.partition(">")[0] for item in request.text.split()] == ["pydantic", "safetensors", "torch"]
    assert all(requirement in question.text for requirement in request.text.split())
    assert request.options["show_progress"]
    assert os.environ.get("PIP_CONSTRAINT") == environment


def test_torch_comes_from_the_pytorch_extension_under_the_same_pins(installed, monkeypatch):
    class PyTorchUtilsLogic:
        def installTorch(self, askConfirmation, torchVersionRequirement):  # noqa: N802, N803
            pins = Path(unquote(urlparse(os.environ["PIP_CONSTRAINT"].split()[-1]).path))
            assert set(pins.read_text().split()) == PINS
            assert (askConfirmation, torchVersionRequirement[:2]) == (False, ">=")
            assert any(
                isinstance(widget, qt.QProgressDialog) and widget.visible
                for widget in slicer.app.topLevelWidgets()
            )
            installed["torch"] = ADDED["torch"]

    monkeypatch.setitem(
        sys.modules, "PyTorchUtils", types.SimpleNamespace(PyTorchUtilsLogic=PyTorchUtilsLogic)
    )
    host.expect_dialog("confirmOkCancelDisplay", True)
    host.expect_dialog("pip_install", lambda _: installed.update(ADDED))
    assert dependencies.ensure_installed()
    assert "torch" not in host.dialogs.shown[-1].text


def test_a_wheel_directory_is_used_instead_of_the_network(installed, monkeypatch, tmp_path):
    """Run the real pip with --dry-run, to check that it finds a package in the directory."""

    def mock_pip(request):
        assert (request.text[:7], os.environ["PIP_NO_INDEX"]) == ("torch>=", "1")
        subprocess.run([sys.executable, "-m", "pip", "install", "--dry-run", "offered"], check=True)
        installed.update(ADDED)

    (wheels := tmp_path / "my wheels").mkdir()
    with zipfile.ZipFile(wheels / "offered-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("offered-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: offered\nVersion: 1\n")
        wheel.writestr("offered-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.setattr(dependencies, "WHEEL_DIRECTORY", wheels)
    monkeypatch.setitem(sys.modules, "PyTorchUtils", types.SimpleNamespace(PyTorchUtilsLogic=pytest.fail))
    installed |= {name: version for name, version in ADDED.items() if name != "torch"}
    environment = dict(os.environ)
    host.expect_dialog("confirmOkCancelDisplay", True)
    host.expect_dialog("pip_install", mock_pip)
    assert dependencies.ensure_installed()
    assert f"Install them from {wheels}?" in host.dialogs.shown[0].text
    assert os.environ == environment


def test_declining_installs_nothing(installed):
    host.expect_dialog("confirmOkCancelDisplay", False)
    host.expect_dialog("infoDisplay")
    assert not dependencies.ensure_installed()
    assert "Nothing was installed" in host.dialogs.shown[-1].text


def fail_pip(_):
    raise subprocess.CalledProcessError(1, "pip install")


@pytest.mark.parametrize(
    ("mock_pip", "message"), [(fail_pip, "installation failed"), (None, "still missing")]
)
def test_a_failed_installation_is_explained(installed, mock_pip, message):
    host.expect_dialog("confirmOkCancelDisplay", True)
    host.expect_dialog("pip_install", mock_pip)
    host.expect_dialog("errorDisplay")
    assert not dependencies.ensure_installed()
    assert message in host.dialogs.shown[-1].text


@pytest.mark.parametrize("message", ["5.12 or newer", "Slicer's own 2.4.4", "macOS"])
def test_an_impossible_installation_is_never_offered(installed, monkeypatch, message):
    if message == "macOS":
        monkeypatch.setattr(dependencies.platform, "system", lambda: "Darwin")
        monkeypatch.setattr(dependencies.platform, "machine", lambda: "x86_64")
    elif "own" in message:
        installed["pydicom"] = "2.4.4"
    else:
        monkeypatch.setattr(slicer, "app", types.SimpleNamespace(majorVersion=5, minorVersion=10))
    host.expect_dialog("errorDisplay")
    assert not dependencies.ensure_installed()
    monkeypatch.undo()
    assert message in host.dialogs.shown[-1].text


def test_the_module_opens_with_only_slicers_own_packages(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, host\n"
        f"sys.modules.update(dict.fromkeys({[MODULE_NAMES.get(name, name) for name in ADDED]}))\n"
        "_, widget = host.load_module(sys.argv[1], 'CombinerSeg')\n"
        "host.click_button(widget.panel.inputs.demo_button)\n"
        "host.wait_until(lambda: widget.logic.is_idle)\n"
        "print(widget.panel.run.run_button.enabled)\n"
        "host.reset_application()\n"
        "sys.exit(0)\n"
    )
    process = host.run_script(script, [MODULE_DIRECTORY], main_window=True, pip_copy=False)
    assert (process.returncode, process.stdout) == (0, "True\n"), process.stderr
