"""A strict stand-in for the parts of 3D Slicer that slicer-core lacks: the application, `qt` and `ctk`.

The scene, its nodes, the logics and slice rendering are real. Whatever PythonQt or CTK would reject or
silently convert raises an exception, and any error that Slicer would only log fails the test. See README.md.
"""

from host import calls, dialogs, error_log
from host.application import start_application
from host.dialogs import expect_dialog
from host.rendering import grab_widget, has_opengl, render_slice
from host.script import run_script
from host.user import (
    click_at,
    click_button,
    click_cell,
    click_header,
    close_scene,
    drag_slider,
    load_module,
    move_cursor,
    open_scene,
    press_key,
    reset_application,
    run_event_loop,
    save_scene,
    select_item,
    wait_until,
)

__all__ = [
    "calls",
    "click_at",
    "click_button",
    "click_cell",
    "click_header",
    "close_scene",
    "dialogs",
    "drag_slider",
    "error_log",
    "expect_dialog",
    "grab_widget",
    "has_opengl",
    "load_module",
    "move_cursor",
    "open_scene",
    "press_key",
    "render_slice",
    "reset_application",
    "run_event_loop",
    "run_script",
    "save_scene",
    "select_item",
    "start_application",
    "wait_until",
]
