"""The Annotations section: the user's true lesions and false positives."""

from collections.abc import Callable

import numpy as np
import qt
import slicer

from CombinerSegLib.panel import widgets
from CombinerSegLib.scene import views
from CombinerSegLib.scene.edits import open_segment_editor
from hypercombiner.data.volume import Volume
from RuleExplorerLib.logic import RuleExplorerLogic
from RuleExplorerLib.scene.annotations import Annotations, Segment


class AnnotationsSection:
    def __init__(self, logic: RuleExplorerLogic, get_selected_lesion: Callable[[], Volume | None]) -> None:
        self.logic, self._get_selected_lesion = logic, get_selected_lesion
        self._rows: list[tuple[Annotations, int, Segment]] = []
        self.widget, form = widgets.create_section("Annotations")
        self.accept_button = self._create_add_button("Mark as true lesion", logic.lesions)
        self.reject_button = self._create_add_button("Mark as false positive", logic.false_positives)
        form.addRow(widgets.create_row(self.accept_button, self.reject_button))
        self.selectors: dict[Annotations, widgets.Widget] = {}
        self.draw_buttons: dict[Annotations, widgets.Widget] = {}
        for annotations in (logic.lesions, logic.false_positives):
            form.addRow(f"{annotations.kind.name}s:", self._create_selector_row(annotations))
        self.table = widgets.create_table(
            lambda index: self._run_action(self._show_segment, index), height=100
        )
        self.table.itemChanged.connect(self._on_item_changed)
        self.message_label = widgets.create_label()
        widgets.add_rows(form, self.table, self.message_label)
        widgets.set_label_text(self.message_label, "")

    def refresh_widgets(self) -> None:
        self.widget.visible = self.logic.result is not None
        self.accept_button.enabled = self.reject_button.enabled = self._get_selected_lesion() is not None
        rows: list[tuple[Annotations, int, Segment]] = []
        for annotations, selector in self.selectors.items():
            with widgets.block_signals(selector):
                selector.setCurrentNodeID(annotations.node.GetID() if annotations.node else "")
            rows += [(annotations, *entry) for entry in enumerate(annotations.list_segments())]
        self.table.visible = bool(rows)
        if rows != self._rows:
            self._rows, cells = rows, [[owner.kind.name, segment.name] for owner, _, segment in rows]
            with widgets.block_signals(self.table):
                widgets.fill_table(self.table, ["Include as", "Segment"], cells)
                for index, (_, _, segment) in enumerate(rows):
                    state = qt.Qt.Checked if segment.is_included else qt.Qt.Unchecked
                    self.table.item(index, 0).setCheckState(state)
                self.table.resizeColumnsToContents()

    def _create_add_button(self, text: str, annotations: Annotations) -> widgets.Widget:
        def add_lesion() -> None:
            self._run_action(annotations.add_segment, self._get_selected_lesion())

        return widgets.create_button(text, add_lesion, "Add the selected lesion to the segmentation below.")

    def _create_selector_row(self, annotations: Annotations) -> widgets.Widget:
        selector = self.selectors[annotations] = slicer.qMRMLNodeComboBox()
        selector.nodeTypes = ["vtkMRMLSegmentationNode"]
        selector.noneEnabled, selector.addEnabled, selector.removeEnabled = True, False, False
        selector.setMRMLScene(slicer.mrmlScene)
        selector.connect(
            "nodeActivated(vtkMRMLNode*)", lambda node: self._run_action(annotations.select_node, node)
        )
        self.draw_buttons[annotations] = widgets.create_button(
            "Draw…", lambda: self._run_action(self._draw_segment, annotations), "Draw a new segment."
        )
        return widgets.create_row(selector, self.draw_buttons[annotations])

    def _run_action[T](self, action: Callable[[T], object], argument: T) -> None:
        with widgets.show_errors(self.message_label):
            action(argument)
        self.logic.notify_changed()

    def _draw_segment(self, annotations: Annotations) -> None:
        segment_id, image = annotations.add_segment(), next(iter(self.logic.state.inputs.values()))
        open_segment_editor(annotations.node, image).SetSelectedSegmentID(segment_id)

    def _show_segment(self, row: int) -> None:
        annotations, index, _ = self._rows[row]
        jump_to_mask(annotations.read_mask([index]))

    def _on_item_changed(self, item: widgets.Widget) -> None:
        annotations, index, segment = self._rows[item.row()]
        is_included = item.checkState() == qt.Qt.Checked
        # Update the row now, or the refresh would delete the item during its own signal.
        self._rows[item.row()] = annotations, index, segment._replace(is_included=is_included)
        annotations.set_included(segment.id, is_included)
        self.logic.notify_changed()


def jump_to_mask(mask: Volume) -> None:
    """Move the slice views to the voxel nearest the centroid, which may itself lie outside a curved mask."""
    if len(positions := mask.grid.to_positions(np.argwhere(mask.array))):
        views.jump_to_position(positions[np.linalg.norm(positions - positions.mean(axis=0), axis=1).argmin()])
