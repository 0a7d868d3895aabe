"""Computation of a missing ADC map or high-b image from the DWI node's voxels."""

from collections.abc import Iterable

from CombinerSegLib.scene.dicom_origin import get_dicom_origin
from CombinerSegLib.scene.frames import get_acquired_frames, select_frame
from CombinerSegLib.scene.state import Node, Nodes
from CombinerSegLib.scene.transforms import copy_to_world
from CombinerSegLib.scene.volumes import quote_node_name
from hypercombiner.data.volume import Volume
from hypercombiner.io.assembly import InputImage
from hypercombiner.io.dicom.stack import is_same_grid
from hypercombiner.quantitative import diffusion


def compute_diffusion_inputs(nodes: Nodes) -> dict[str, InputImage]:
    """Compute an ADC map if none is selected, and a high-b DWI if the selected b-value is too low."""
    if not (node := nodes.get("dwi")):
        return {}
    (selected_frame, selected_b), frames = select_frame(node, "dwi"), get_acquired_frames(node)
    can_fit = diffusion.can_fit_decay(frames)
    needs_adc = can_fit and "adc" not in nodes
    needs_high_b = selected_b in frames and diffusion.should_compute_high_b(selected_b)
    if not (needs_adc or needs_high_b):
        return {}
    images = {
        b: _scale_volume(copy_to_world(node, frame.volume), 1 / gain) for b, (frame, gain) in frames.items()
    }
    max_b = max(images)
    if not all(is_same_grid(image.grid, images[max_b].grid) for image in images.values()):
        return {}
    computed, headers = {}, tuple(selected_frame.headers)

    def add_image(name: str, volume: Volume, b_value: float, description: str) -> None:
        source = f"{get_dicom_origin(node).source}, {description}, {volume.grid.shape[0]} slices"
        computed[name] = InputImage(volume, source, quote_node_name(node), (node, name), headers, b_value)

    adc = _read_adc(nodes["adc"], images[max_b]) if "adc" in nodes and not can_fit else None
    if needs_high_b and (can_fit or adc):
        high_b = _scale_volume(diffusion.compute_high_b(images, adc), frames[max_b][1])
        sources = _join_b_values(images) + ("" if can_fit else " and the ADC")
        b_value = diffusion.HIGH_B_VALUE
        add_image("dwi", high_b, b_value, f"b = {b_value:g} computed from b = {sources}")
    if needs_adc and (fitted := diffusion.compute_adc(images)).array.any():
        b_values = diffusion.select_adc_b_values(images)
        add_image("adc", fitted, b_values[-1], f"computed from b = {_join_b_values(b_values)}")
    return computed


def _read_adc(node: Node, dwi: Volume) -> Volume | None:
    adc = copy_to_world(node, select_frame(node, "adc")[0].volume)
    return diffusion.standardise_adc_units(adc) if is_same_grid(adc.grid, dwi.grid) else None


def _join_b_values(b_values: Iterable[float]) -> str:
    return ", ".join(f"{b:g}" for b in sorted(b_values))


def _scale_volume(volume: Volume, factor: float) -> Volume:
    return volume if factor == 1 else Volume(volume.array * factor, volume.grid)
