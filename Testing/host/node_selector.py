"""`slicer.qMRMLNodeComboBox`, over the real scene. As in Slicer, a QComboBox picks the next node."""

import weakref

import shiboken6
import slicer
import vtk
from PySide6 import QtCore, QtWidgets

from host.pythonqt import define_property


class qMRMLNodeComboBox(QtWidgets.QWidget):
    currentNodeChanged = QtCore.Signal(object)
    currentNodeIDChanged = QtCore.Signal(str)
    nodeActivated = QtCore.Signal(object)

    nodeTypes = define_property("QStringList", [], "_update_items")
    hideChildNodeTypes = define_property("QStringList", [], "_update_items")
    showChildNodeTypes = define_property(bool, True, "_update_items")
    showHidden = define_property(bool, False, "_update_items")
    noneEnabled = define_property(bool, False, "_update_items")
    noneDisplay = define_property(str, "None", "_update_items")
    addEnabled = define_property(bool, True)
    removeEnabled = define_property(bool, True)
    renameEnabled = define_property(bool, False)
    selectNodeUponCreation = define_property(bool, True)

    def __init__(self, parent: QtWidgets.QWidget | None = None):
        super().__init__(parent)
        self._scene, self._observed_nodes, self._box = None, {}, QtWidgets.QComboBox()
        self._box.setSizeAdjustPolicy(QtWidgets.QComboBox.AdjustToMinimumContentsLengthWithIcon)
        self._box.currentIndexChanged.connect(self._emit_current_node)
        layout = QtWidgets.QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self._box)
        self.setEnabled(False)

    def setMRMLScene(self, scene: slicer.vtkMRMLScene):
        if scene is not self._scene:
            self._scene = scene
            self._add_observer(scene, scene.NodeAddedEvent, "_update_items")
            self._add_observer(scene, scene.NodeAboutToBeRemovedEvent, "_update_items", pass_node=True)
            self._add_observer(scene, scene.EndImportEvent, "_rebuild_items")
            self._update_items()
            self.setEnabled(True)

    def mrmlScene(self):
        return self._scene

    def currentNode(self):
        return self._scene.GetNodeByID(self.currentNodeID) if self.currentNodeID else None

    def setCurrentNode(self, node: slicer.vtkMRMLNode | None):
        self.setCurrentNodeID(node.GetID() if node else "")

    def setCurrentNodeID(self, node_id: str):
        index = self._box.findData(node_id)
        self._box.setCurrentIndex(0 if index < 0 and self.noneEnabled else index)

    currentNodeID = QtCore.Property(str, lambda self: self._box.currentData() or "", setCurrentNodeID)

    def nodeCount(self):
        return self._box.count() - self.noneEnabled if self._scene else 0

    def nodeFromIndex(self, index: int):
        return self._scene.GetNodeByID(self._box.itemData(index + self.noneEnabled) or "")

    def _add_observer(self, subject, event, method, pass_node=False):
        selector = weakref.ref(self)

        @vtk.calldata_type(vtk.VTK_OBJECT)
        def on_event(caller, _, node=None):
            if selector() and shiboken6.isValid(selector()):
                getattr(selector(), method)(*[node] * pass_node)
            else:
                caller.RemoveObserver(tag)

        # The scene model goes before other observers.
        tag = subject.AddObserver(event, on_event, 10.0)
        return tag

    def _accepts_node(self, node):
        if not self.nodeTypes:
            return True
        if node.GetHideFromEditors() and not self.showHidden:
            return False
        if not self.showChildNodeTypes:
            return node.GetClassName() in self.nodeTypes
        return any(map(node.IsA, self.nodeTypes)) and not any(map(node.IsA, self.hideChildNodeTypes))

    def _update_items(self, removed_node=None):
        if not self._scene or (self._scene.IsImporting() and not removed_node):
            return
        nodes = {
            n.GetID(): n for n in self._scene.GetNodes() if n is not removed_node and self._accepts_node(n)
        }
        if removed_node:
            nodes = {key: node for key, node in nodes.items() if key in self._observed_nodes}
        for key in self._observed_nodes.keys() - nodes.keys():
            node, tag = self._observed_nodes.pop(key)
            node.RemoveObserver(tag)
        for key in nodes.keys() - self._observed_nodes.keys():
            self._observed_nodes[key] = (
                nodes[key],
                self._add_observer(nodes[key], vtk.vtkCommand.ModifiedEvent, "_update_names"),
            )
        rows = {"": self.noneDisplay} if self.noneEnabled else {}
        rows |= {key: node.GetName() or "" for key, node in nodes.items()}
        for index in reversed(range(self._box.count())):
            if self._box.itemData(index) not in rows:
                self._box.removeItem(index)
        for index, (key, name) in enumerate(rows.items()):
            if self._box.findData(key) < 0:
                self._box.insertItem(index, name, key)

    def _rebuild_items(self):
        """List the nodes anew, as the scene model does after an import. The selection is lost."""
        while self.nodeCount():
            self._box.removeItem(self._box.count() - 1)
        self._update_items()

    def _update_names(self):
        for key, (node, _) in self._observed_nodes.items():
            index, name = self._box.findData(key), node.GetName() or ""
            if index >= 0 and self._box.itemText(index) != name:
                self._box.setItemText(index, name)
                if key == self.currentNodeID:  # The real signals follow the current text.
                    self._emit_current_node()

    def _emit_current_node(self):
        self.currentNodeChanged.emit(self.currentNode())
        self.currentNodeIDChanged.emit(self.currentNodeID)
