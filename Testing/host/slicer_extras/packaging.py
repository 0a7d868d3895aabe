"""`slicer.packaging`. An installation counts as a dialog, and pip is never run."""

from host import calls
from host.dialogs import show_dialog


def pip_install(requirements, constraints=None, *, show_progress=True, requester=None):
    calls.record_call("slicer.packaging", "pip_install")
    text = requirements if isinstance(requirements, str) else " ".join(requirements)
    show_dialog(
        "pip_install", text, constraints=constraints, show_progress=show_progress, requester=requester
    )
