"""A view layout for each set of modalities: one slice view per modality, and a 3D view."""

from collections.abc import Collection
from itertools import batched, combinations

import slicer

from hypercombiner.data.modalities import MODALITIES, get_display_name

FIRST_LAYOUT_ID = 7300  # Scenes store the layout IDs.
VIEW_GROUP = 73  # Links these views with each other, and not with Red, Yellow and Green.
VIEW_COLOURS = {"t2w": "#9fb8d0", "dwi": "#d9b36c", "adc": "#8fc9a5", "pet": "#d99494"}


def get_view_name(modality: str) -> str:
    return f"CombinerSeg{get_display_name(modality)}"


def get_layout_id(modalities: Collection[str]) -> int:
    return FIRST_LAYOUT_ID + sum(1 << MODALITIES.index(name) for name in modalities)


def register_layouts() -> None:
    if not (manager := slicer.app.layoutManager()):  # There is none without a main window.
        return
    layout_node = manager.layoutLogic().GetLayoutNode()
    for count in range(1, len(MODALITIES) + 1):
        for modalities in combinations(MODALITIES, count):
            if not layout_node.IsLayoutDescription(layout_id := get_layout_id(modalities)):
                layout_node.AddLayoutDescription(layout_id, _format_layout(modalities))


def _format_layout(modalities: tuple[str, ...]) -> str:
    views = [*map(_format_slice_view, modalities), _format_view("vtkMRMLViewNode", "1", viewlabel="1")]
    rows = batched(views, max(2, (len(views) + 1) // 2))
    return _format_group("vertical", [_format_group("horizontal", row) for row in rows])


def _format_group(direction: str, items: Collection[str]) -> str:
    return f'<layout type="{direction}">{"".join(f"<item>{item}</item>" for item in items)}</layout>'


def _format_slice_view(modality: str) -> str:
    name, colour = get_display_name(modality), VIEW_COLOURS[modality]
    properties = {"orientation": "Axial", "viewlabel": name, "viewcolor": colour, "viewgroup": VIEW_GROUP}
    return _format_view("vtkMRMLSliceNode", get_view_name(modality), **properties)


def _format_view(class_name: str, tag: str, **properties: object) -> str:
    items = (f'<property name="{key}" action="default">{text}</property>' for key, text in properties.items())
    return f'<view class="{class_name}" singletontag="{tag}">{"".join(items)}</view>'
