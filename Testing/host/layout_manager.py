"""A stand-in for the layout manager, over the real layout logic and real slice logics."""

import slicer
import vtk
from PySide6 import QtCore

VIEW_SIZE = (400, 400)


class qMRMLSliceWidget(QtCore.QObject):
    def __init__(self, logic):
        super().__init__()
        self._logic = logic

    def sliceLogic(self):
        return self._logic

    def mrmlSliceNode(self):
        return self._logic.GetSliceNode()

    def mrmlSliceCompositeNode(self):
        return self._logic.GetSliceCompositeNode()


class qMRMLThreeDView(QtCore.QObject):
    """A view that renders nothing."""

    def resetFocalPoint(self):
        pass


class qMRMLThreeDWidget(QtCore.QObject):
    def threeDView(self):
        return qMRMLThreeDView(self)


class qMRMLLayoutManager(QtCore.QObject):
    layoutChanged = QtCore.Signal(int)

    def __init__(self, application_logic):
        super().__init__()
        self._application_logic, self._slices, self._shown = application_logic, {}, None
        self._logic = slicer.vtkMRMLLayoutLogic()
        self._logic.SetMRMLScene(slicer.mrmlScene)
        self._node = self._logic.GetLayoutNode()
        self._node.AddObserver(vtk.vtkCommand.ModifiedEvent, self._update_views, -1.0)
        slicer.mrmlScene.AddObserver(slicer.mrmlScene.EndBatchProcessEvent, self._update_views, -1.0)
        self.setLayout(self._node.SlicerLayoutFourUpView)

    def setLayout(self, layout: int):
        if not self._node.IsLayoutDescription(layout):
            raise ValueError(f"layout {layout} has no description, so Slicer would show nothing")
        self._node.SetViewArrangement(layout)
        self._update_views()

    layout = QtCore.Property(int, lambda self: self._node.GetViewArrangement(), setLayout)
    threeDViewCount = QtCore.Property(
        int, lambda _: slicer.mrmlScene.GetNumberOfNodesByClass("vtkMRMLViewNode")
    )

    def layoutLogic(self):
        return self._logic

    def sliceViewNames(self):
        return list(self._slices)

    def sliceWidget(self, name: str):
        return self._slices.get(name)

    def mrmlSliceLogics(self):
        return self._application_logic.GetSliceLogics()

    def threeDWidget(self, index: int):
        return qMRMLThreeDWidget(self) if 0 <= index < self.threeDViewCount else None

    def resetSliceViews(self):
        for widget in self._slices.values():
            widget.sliceLogic().FitSliceToBackground()

    def _update_views(self, *_):
        if slicer.mrmlScene.IsBatchProcessing():
            return
        for node in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
            if node.GetLayoutName() not in self._slices:
                logic = slicer.vtkMRMLSliceLogic()
                self._slices[node.GetLayoutName()] = qMRMLSliceWidget(logic)
                logic.SetMRMLApplicationLogic(self._application_logic)
                logic.SetMRMLScene(slicer.mrmlScene)
                logic.SetSliceNode(node)
                self.mrmlSliceLogics().AddItem(logic)
            self._slices[node.GetLayoutName()].sliceLogic().ResizeSliceNode(*VIEW_SIZE)
        if self._shown != self.layout:
            self._shown = self.layout
            self.layoutChanged.emit(self._shown)
