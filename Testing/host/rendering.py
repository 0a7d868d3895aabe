"""Render slice views and widgets to images."""

import io
import subprocess
import sys
from functools import cache

import slicer
import vtk
from PIL import Image
from PySide6 import QtCore
from vtkmodules.util.numpy_support import vtk_to_numpy

from host import error_log
from host.layout_manager import VIEW_SIZE
from host.pythonqt import unwrap_value

OPENGL_PROBE = """
import vtk
window = vtk.vtkRenderWindow()
window.SetOffScreenRendering(True)
window.AddRenderer(vtk.vtkRenderer())
window.Render()
raise SystemExit(not window.SupportsOpenGL())
"""


@cache
def has_opengl():
    """Test for OpenGL in another process, since VTK crashes without it."""
    return (
        subprocess.run([sys.executable, "-c", OPENGL_PROBE], capture_output=True, timeout=120).returncode == 0
    )


def render_slice(view_name, size=VIEW_SIZE):
    """Return the view as (row, column, RGB). It keeps `size`, (width, height), until the layout changes."""
    width, height = (size, size) if isinstance(size, int) else size
    logic = slicer.app.layoutManager().sliceWidget(view_name).sliceLogic()
    logic.ResizeSliceNode(width, height)
    renderer, window = vtk.vtkRenderer(), vtk.vtkRenderWindow()
    window.SetOffScreenRendering(True)
    window.SetMultiSamples(0)
    window.SetSize(width, height)
    window.AddRenderer(renderer)
    interactor = vtk.vtkGenericRenderWindowInteractor()  # Displayable managers crash without one.
    interactor.SetRenderWindow(window)
    if layers := logic.GetImageDataConnection():
        mapper, actor = vtk.vtkImageMapper(), vtk.vtkActor2D()
        mapper.SetColorWindow(255)
        mapper.SetColorLevel(127.5)
        mapper.SetInputConnection(layers)
        actor.SetMapper(mapper)
        renderer.AddViewProp(actor)
    managers = slicer.vtkMRMLDisplayableManagerGroup()
    managers.Initialize(_get_manager_factory(), renderer)
    managers.SetMRMLDisplayableNode(logic.GetSliceNode())
    try:
        window.Render()
        pixels = vtk.vtkUnsignedCharArray()
        window.GetPixelData(0, 0, width - 1, height - 1, 1, pixels, 0)
    finally:
        managers.SetMRMLDisplayableNode(None)
        window.Finalize()
    error_log.assert_no_errors()
    return vtk_to_numpy(pixels).reshape(height, width, 3)[::-1].copy()


@cache
def _get_manager_factory():
    factory = slicer.vtkMRMLSliceViewDisplayableManagerFactory.GetInstance()
    factory.SetMRMLApplicationLogic(slicer.app.applicationLogic())
    factory.RegisterDisplayableManager("vtkMRMLSegmentationsDisplayableManager2D")
    return factory


def grab_widget(widget):
    """Return a PIL image of the widget, drawn by Qt 6 with approximations of CTK's widgets."""
    slicer.app.processEvents()
    buffer = QtCore.QBuffer()
    unwrap_value(widget).grab().save(buffer, "PNG")
    return Image.open(io.BytesIO(buffer.data().data())).convert("RGB")
