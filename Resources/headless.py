"""Run the hypercombiner command inside 3D Slicer, without windows or dialogs:

Slicer --no-splash --no-main-window --python-script headless.py -- [--install-missing] COMMAND [OPTIONS]

Slicer reads this file in the platform's default encoding, so it must contain only ASCII.
"""

import sys
import traceback
from pathlib import Path

PACKAGES = ("CombinerSegLib", "hypercombiner")
INSTALL_FLAG = "--install-missing"


def use_bundled_engine() -> None:
    """Unload any pip-installed engine, which Slicer finds first because it appends module directories."""
    root = Path(__file__).resolve().parents[1]
    is_installed = (root / "hypercombiner").is_dir() and (root / "CombinerSeg.py").is_file()
    sys.path.insert(0, str(root if is_installed else root / "CombinerSeg"))
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


def run_command(arguments: list[str]) -> int:
    use_bundled_engine()
    from CombinerSegLib import dependencies

    try:
        if missing := dependencies.describe_missing_requirements():
            dependencies.check_installable()
            if INSTALL_FLAG not in arguments:
                advice = f"Add {INSTALL_FLAG}, or click Run once in the CombinerSeg module."
                raise dependencies.InstallationError(f"Slicer's Python lacks {missing}. {advice}")
            dependencies.install_missing(interactive=False)
    except dependencies.InstallationError as error:
        print(f"hypercombiner: error: {error}", file=sys.stderr)
        return 2
    from hypercombiner.cli import main

    return main([argument for argument in arguments if argument not in ("--", INSTALL_FLAG)])


if __name__ == "__main__":
    try:
        status = run_command(sys.argv[1:])
    except Exception:  # Slicer would log it and keep running.
        traceback.print_exc()
        status = 1
    sys.exit(status)
