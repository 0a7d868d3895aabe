"""Frame selection for multi-b series, which Slicer loads as a volume sequence or a multi-volume."""

from collections.abc import Callable
from dataclasses import dataclass

import slicer

from CombinerSegLib.scene.dicom_origin import get_node_uids, persist_attribute, read_instance_headers
from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.state import Node
from CombinerSegLib.scene.volumes import get_stored_volume
from hypercombiner.data.volume import Volume
from hypercombiner.io.dicom.header import SliceHeader
from hypercombiner.io.dicom.series import Series, classify_content, is_calculated

# Scenes store these tokens in place of a frame's b-value or gain.
_UNKNOWN, _STACKED, _CALCULATED = "unknown", "stacked", "calculated"


@dataclass(frozen=True)
class Frame:
    """Frame `index` of `count`: either all of `node`, or one `component` of it."""

    node: Node
    index: int = 0
    count: int = 1
    component: int | None = None

    @property
    def volume(self) -> Volume:
        """A view of the voxels, without parent transforms."""
        return get_stored_volume(self.node, self.component)

    @property
    def headers(self) -> list[SliceHeader]:
        uids = get_node_uids(self.node)
        if self.component is not None:  # A multi-volume lists its instances frame by frame.
            size = len(uids) // self.count
            uids = uids[self.index * size : (self.index + 1) * size]
        headers = read_instance_headers(uids)
        # One enhanced file may hold every frame, and nothing identifies the slices of this one.
        is_enhanced = self.count > 1 and headers and headers[0].is_multi_frame
        return [] if is_enhanced and len(headers) > self.volume.grid.shape[0] else headers


def select_frame(node: Node, role: str) -> tuple[Frame, float | None]:
    """Return the frame to use in `role` and its b-value. For DWI, that is the frame with the highest."""
    frames = list_frames(node)
    if len(frames) > 1 and role != "dwi":
        reason = f"the series has {len(frames)} frames, but only DWI may have several; select a single volume"
        raise NodeError(reason, problem="multiple_frames")
    if _STACKED in (tokens := _get_b_value_tokens(node, frames)):
        reason = (
            "the volume has several images at one position, such as two stacked b-values; reload the series "
            "as a volume sequence by b-value (select Advanced in the DICOM module)"
        )
        raise NodeError(reason, problem="stacked_frames")
    b_values = {index: float(token) for index, token in enumerate(tokens) if token != _UNKNOWN}
    if role != "dwi" or (len(frames) == 1 and not b_values):
        return frames[0], None
    highest = [index for index, b_value in b_values.items() if b_value == max(b_values.values())]
    if len(highest) != 1:
        cause = "several share the highest b-value" if b_values else "their b-values are unknown"
        reason = f"the series has {len(frames)} frames, and {cause}; select a single high-b volume"
        raise NodeError(reason, problem="b_values")
    return frames[highest[0]], b_values[highest[0]]


def get_acquired_frames(node: Node) -> dict[float, tuple[Frame, float]]:
    """Return each acquired (not calculated) DWI frame and the gain included in its signal, by b-value."""
    frames = list_frames(node)
    gains = _read_tokens(node, "Gains", frames, _get_gain_token)
    if len(gains) != len(frames):  # Without its files, a single frame may be a calculated image.
        gains = ["1" if len(frames) > 1 else _CALCULATED] * len(frames)
    return {
        float(b_value): (frame, float(gain))
        for frame, b_value, gain in zip(frames, _get_b_value_tokens(node, frames), gains, strict=True)
        if b_value not in (_UNKNOWN, _STACKED) and gain != _CALCULATED
    }


def find_sequence_browser(node: Node) -> Node | None:
    """Return the sequence browser that uses `node` as its proxy."""
    browsers = slicer.util.getNodesByClass("vtkMRMLSequenceBrowserNode")
    return next((browser for browser in browsers if browser.GetSequenceNode(node) is not None), None)


def show_frame(node: Node, frame: Frame) -> None:
    if frame.count > 1 and (browser := find_sequence_browser(node)) is not None:
        # A browser numbers the items of its master sequence, which may be a different sequence.
        index_value = browser.GetSequenceNode(node).GetNthIndexValue(frame.index)
        if (item := browser.GetMasterSequenceNode().GetItemNumberFromIndexValue(index_value)) >= 0:
            browser.SetPlaybackActive(False)
            browser.SetSelectedItemNumber(item)


def list_frames(node: Node) -> list[Frame]:
    sequence = _get_frame_container(node)
    if sequence is not node and (count := sequence.GetNumberOfDataNodes()) > 1:
        return [Frame(sequence.GetNthDataNode(index), index, count) for index in range(count)]
    if node.GetAttribute("MultiVolume.FrameLabels") and (image := node.GetImageData()) is not None:
        count = image.GetNumberOfScalarComponents()
        return [Frame(node, index, count, index) for index in range(count)]
    return [Frame(node)]


def _get_frame_container(node: Node) -> Node:
    return node if (browser := find_sequence_browser(node)) is None else browser.GetSequenceNode(node)


def _get_b_value_tokens(node: Node, frames: list[Frame]) -> list[str]:
    """Return a b-value or token per frame. The files take precedence: Slicer may label frames by time."""
    tokens, container = _read_tokens(node, "BValues", frames, _get_b_token), _get_frame_container(node)
    tag = container.GetAttribute("MultiVolume.FrameIdentifyingDICOMTagName") or ""
    if (len(tokens) != len(frames) or set(tokens) == {_UNKNOWN}) and tag.endswith("B-value"):
        tokens = (container.GetAttribute("MultiVolume.FrameLabels") or "").replace(",", " ").split()
    return tokens if len(tokens) == len(frames) else [_UNKNOWN] * len(frames)


def _read_tokens(node: Node, name: str, frames: list[Frame], get_token: Callable[..., str]) -> list[str]:
    """Return `get_token(headers)` for each frame, or the tokens stored in the scene if a file is missing."""
    headers = [frame.headers for frame in frames]
    return persist_attribute(node, name, " ".join(map(get_token, headers)) if all(headers) else "").split()


def _get_gain_token(headers: list[SliceHeader]) -> str:
    return _CALCULATED if is_calculated(headers[0]) else str(headers[0].signal_scale)


def _get_b_token(headers: list[SliceHeader]) -> str:
    series = Series(tuple(headers))
    if 0 < len(series.slice_positions) < len(headers) or len(series.b_values) > 1:
        return _STACKED
    # Some scanners store the ADC map among the frames, with a b-value.
    is_image = classify_content(series.first_header) == "image"
    return f"{series.b_values[0]:g}" if series.b_values and is_image else _UNKNOWN
