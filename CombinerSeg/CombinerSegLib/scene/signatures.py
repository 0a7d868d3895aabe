"""Checksums of the inputs' voxels and samples of their positions, which detect stale results."""

import zlib
from typing import Any

import numpy as np

from CombinerSegLib.scene.frames import list_frames, select_frame
from CombinerSegLib.scene.state import Node, Nodes
from CombinerSegLib.scene.transforms import create_lattice, transform_to_world
from CombinerSegLib.scene.volumes import iterate_stored_segments
from CombinerSegLib.scene.zones import get_segment_names, parse_zone_name
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import InputError
from hypercombiner.io.validation import check_geometry

type Signature = dict[str, dict[str, Any]]
"""By input role: `voxels`, `places` and (absent from early scenes) `frames`. Scenes store these keys."""

_BLOCK_COUNT, _SAMPLE_COUNT = 3, 6  # Blocks per axis of a volume, and samples per axis of a block.
_TOLERANCE_MM = 0.01  # Saving a scene rounds its geometry.


def compute_signature(nodes: Nodes) -> Signature:
    """Return JSON data that is invariant to node names, voxel order, saving and sequence browsing."""
    return {role: _compute_node_signature(node, role) for role, node in nodes.items()}


def have_same_voxels(first: Signature, second: Signature) -> bool:
    same_roles = first.keys() == second.keys()
    return same_roles and all(first[role]["voxels"] == second[role]["voxels"] for role in first)


def have_same_inputs(first: Signature, second: Signature) -> bool:
    return have_same_voxels(first, second) and all(
        np.allclose(first[role]["places"], second[role]["places"], rtol=0, atol=_TOLERANCE_MM)
        and first[role].get("frames", second[role].get("frames")) == second[role].get("frames")
        for role in first
    )


def _compute_node_signature(node: Node, role: str) -> dict[str, Any]:
    frame_checksums = []
    try:
        if node.IsA("vtkMRMLSegmentationNode"):
            zones = [parse_zone_name(name) for name in get_segment_names(node)]
            parts = [(zones[index], _to_canonical(mask)) for index, mask in iterate_stored_segments(node)]
        else:
            parts = [(0, _to_canonical(select_frame(node, role)[0].volume))]
            if len(frames := list_frames(node)) > 1:  # A computed image may depend on all of them.
                frame_checksums = [zlib.crc32(_to_canonical(frame.volume).array.data) for frame in frames]
    except InputError:
        parts = []
    return {
        "voxels": [f"{zone} {part.grid.shape} {zlib.crc32(part.array.data):08x}" for zone, part in parts],
        "places": [_sample_positions(node, part.grid) for _, part in parts],
        "frames": frame_checksums,
    }


def _to_canonical(volume: Volume) -> Volume:
    """Normalise the voxel order, because loading a scene reverses the slices of a left-handed volume."""
    if not (np.isfinite(volume.grid.affine).all() and volume.grid.voxel_ml):
        check_geometry(volume.grid)
    return volume.to_canonical()


def _sample_positions(node: Node, grid: Grid) -> Any:
    """Return the mean world position in mm of each block of the volume, so that a local warp is detected."""
    # Only voxel centres: between slices, an acquisition transform interpolates differently after reloading.
    axes = [np.linspace(0, max(size - 1, 1), _BLOCK_COUNT * _SAMPLE_COUNT).round() for size in grid.shape]
    positions = transform_to_world(node, grid.to_positions(create_lattice(axes)))
    blocks = positions.reshape(*(_BLOCK_COUNT, _SAMPLE_COUNT) * 3, 3)
    return np.nan_to_num(blocks.mean(axis=(1, 3, 5))).round(3).ravel().tolist()
