"""Installation of the Python packages that Slicer lacks, without changing Slicer's own."""

import importlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import slicer
from packaging.requirements import Requirement

REQUIREMENTS_PATH = Path(__file__).parents[1] / "hypercombiner/requirements.txt"
WHEEL_DIRECTORY = Path(__file__).parents[2] / "wheels"
"""If this directory exists, packages are installed only from it, without network access."""
MINIMUM_SLICER_VERSION = (5, 12)
SLICER_PACKAGES = ("highdicom", "numpy", "packaging", "pillow", "pip", "pydicom", "scipy", "simpleitk", "vtk")
TITLE = "CombinerSeg"


class InstallationError(Exception):
    """The installation is impossible or has failed. The message is shown to the user."""


def find_missing_requirements() -> list[Requirement]:
    """Return the requirements that are absent or too old, without importing any of them."""
    lines = REQUIREMENTS_PATH.read_text(encoding="utf-8").splitlines()
    return [
        requirement
        for requirement in (Requirement(line) for line in lines if line and not line.startswith("#"))
        if not (version := _get_installed_version(requirement.name))
        or not requirement.specifier.contains(version, prereleases=True)
    ]


def describe_missing_requirements() -> str:
    return ", ".join(map(str, find_missing_requirements()))


def ensure_installed() -> bool:
    """Offer to install any missing requirements, and return whether all are now installed."""
    if not (missing := describe_missing_requirements()):
        return True
    try:
        check_installable()
        is_offline = WHEEL_DIRECTORY.is_dir()
        action = f"Install them from {WHEEL_DIRECTORY}" if is_offline else "Download and install them"
        question = (
            f"CombinerSeg needs these Python packages: {missing}.\n\n{action}? PyTorch can take several "
            "gigabytes and several minutes. Slicer's own packages will not be changed."
        )
        if not slicer.util.confirmOkCancelDisplay(question, TITLE):
            slicer.util.infoDisplay("Nothing was installed, so CombinerSeg cannot run.", TITLE)
            return False
        install_missing(interactive=True)
    except InstallationError as error:
        slicer.util.errorDisplay(str(error), TITLE)
        return False
    return True


def install_missing(*, interactive: bool) -> None:
    """Install the missing requirements without asking. Progress dialogs are shown only if `interactive`."""
    check_installable()
    from slicer.packaging import pip_install

    try:
        with _configure_pip() as constraints:
            if interactive and not WHEEL_DIRECTORY.is_dir():
                _install_torch_for_gpu()
            if requirements := list(map(str, find_missing_requirements())):
                pip_install(requirements, constraints=constraints, show_progress=interactive, requester=TITLE)
    except (subprocess.CalledProcessError, OSError, ImportError) as error:
        source = WHEEL_DIRECTORY if WHEEL_DIRECTORY.is_dir() else "the network connection"
        advice = f"Check {source} and the free disk space, and try again. Slicer's log has pip's output."
        raise InstallationError(f"The installation failed: {error}\n\n{advice}") from error
    finally:
        importlib.invalidate_caches()
    if missing := describe_missing_requirements():
        raise InstallationError(f"These packages are still missing after the installation: {missing}.")


def check_installable() -> None:
    """Raise InstallationError if the installation cannot succeed, so that it is not offered."""
    if (slicer.app.majorVersion, slicer.app.minorVersion) < MINIMUM_SLICER_VERSION:
        raise InstallationError("CombinerSeg needs 3D Slicer {}.{} or newer.".format(*MINIMUM_SLICER_VERSION))
    for requirement in find_missing_requirements():
        name = requirement.name.lower()
        if name in SLICER_PACKAGES and (version := _get_installed_version(name)):
            raise InstallationError(
                f"CombinerSeg needs {requirement}, and will not replace Slicer's own {version}. "
                "Use a fresh installation of the latest 3D Slicer."
            )
        if name == "torch" and (platform.system(), platform.machine()) == ("Darwin", "x86_64"):
            raise InstallationError(
                f"CombinerSeg needs {requirement}, which is not available for Slicer's Intel build on macOS. "
                "The hypercombiner command runs on Apple silicon, outside Slicer."
            )


def _get_installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def _configure_pip() -> Iterator[Path]:
    """Yield a constraints file that pins Slicer's packages.

    It is also set in the environment, which the PyTorch extension's pip inherits.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "constraints.txt")
        pins = [f"{name}=={pin}\n" for name in SLICER_PACKAGES if (pin := _get_installed_version(name))]
        path.write_text("".join(pins), encoding="utf-8")
        # Paths are passed as URIs, because pip splits these variables at spaces.
        variables = {"PIP_CONSTRAINT": f"{os.environ.get('PIP_CONSTRAINT', '')} {path.as_uri()}".strip()}
        if WHEEL_DIRECTORY.is_dir():
            variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": WHEEL_DIRECTORY.resolve().as_uri()}
        previous = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield path
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(previous)


def _install_torch_for_gpu() -> None:
    """Install torch with the PyTorch extension, which matches the GPU driver. Without it, pip installs it."""
    if not (torch := next((item for item in find_missing_requirements() if item.name == "torch"), None)):
        return
    try:
        from PyTorchUtils import PyTorchUtilsLogic
    except ImportError:
        return
    dialog = slicer.util.createProgressDialog(maximum=0, labelText="Installing PyTorch…", windowTitle=TITLE)
    dialog.setCancelButton(None)
    dialog.modal = True
    dialog.show()
    try:
        slicer.app.processEvents()
        PyTorchUtilsLogic().installTorch(askConfirmation=False, torchVersionRequirement=str(torch.specifier))
    finally:
        dialog.close()
