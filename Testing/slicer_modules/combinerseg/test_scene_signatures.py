"""Which changes to the inputs make a result stale."""

import json

import numpy as np
import pytest
import slicer

from CombinerSegLib.scene.inputs import show_selected_frames
from CombinerSegLib.scene.signatures import compute_signature, have_same_inputs
from CombinerSegLib.scene.volumes import write_volume
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes
from support.scene_nodes import add_plain_volume, add_zone_segmentation, translate_node


@pytest.mark.parametrize("seed", range(4))
def test_the_signature_is_invariant_to_renaming_and_reopening(seed, load_series, reopen_scene):
    rng = np.random.default_rng(seed)
    volume = make_axial_volume(rng.normal(size=(6, 9, 8)).astype(np.float32), (3.3, 0.71, 0.71))
    volume = move_volume(volume, rng.uniform(-20, 20, 3), rng.uniform(-150, 150, 3))
    write_volume(t2w := add_plain_volume("t2w"), reorder_axes(volume, *LAYOUTS[seed]))
    nodes = {"t2w": t2w, "adc": load_series("adc", positions=(0, 3, 9, 12))}
    nodes["zones"] = add_zone_segmentation(t2w, ["PZ", "TZ"])
    translate_node(t2w, rng.uniform(1, 99))
    signature = json.loads(json.dumps(compute_signature(nodes), allow_nan=False))
    assert [len(record["voxels"]) for record in signature.values()] == [1, 1, 2]
    t2w.SetName("renamed")
    assert have_same_inputs(signature, compute_signature(reopen_scene(nodes)))


def test_the_signature_changes_with_voxels_positions_and_roles(load_series, mri):
    nodes = {**mri, "adc": load_series("adc", positions=(0, 3, 9, 12))}
    nodes["zones"] = add_zone_segmentation(mri["t2w"], ["PZ", "TZ"])
    show_selected_frames(nodes)
    for apply_change in [
        lambda: slicer.util.arrayFromVolume(nodes["t2w"]).put(7, 999),
        lambda: slicer.util.arrayFromVolume(nodes["dwi"]).put(7, 999),
        lambda: nodes["t2w"].SetOrigin(np.add(nodes["t2w"].GetOrigin(), 0.1)),
        lambda: translate_node(nodes["dwi"], 0.1),
        lambda: translate_node(nodes["zones"], 0.1),
        lambda: slicer.util.arrayFromGridTransform(nodes["adc"].GetParentTransformNode()).put(14, 1),
        lambda: nodes["zones"].GetSegmentation().GetNthSegment(0).SetName("TZ"),
        lambda: nodes.update(t2w=nodes["adc"], adc=nodes["t2w"]),
        lambda: nodes.pop("dwi"),
    ]:
        signature = compute_signature(nodes)
        apply_change()
        assert not have_same_inputs(signature, compute_signature(nodes))
