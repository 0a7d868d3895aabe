"""Reading and writing volume and segmentation nodes, with any voxel order and create_transform."""

import numpy as np
import pytest
import slicer
import vtk
from scipy.spatial.transform import Rotation

from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.volumes import (
    create_ras_matrix,
    read_segments,
    read_volume,
    to_lps,
    to_ras,
    write_volume,
)
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.images import write_image
from hypercombiner.io.validation import check_geometry
from support.errors import expect_error
from support.geometry import LAYOUTS, make_axial_volume, move_volume, reorder_axes

SEEDS = range(8)
SLOPE = np.array([1.0, -2.0, 0.5])


def create_random_volume(seed, shape=(9, 30, 24)):
    """Return an oblique volume in a random axis order, which may be left-handed."""
    rng = np.random.default_rng(seed)
    volume = make_axial_volume(rng.integers(1, 999, shape, np.int16), (3, 1, 1.25))
    return reorder_axes(
        move_volume(volume, rng.uniform(-25, 25, 3), rng.uniform(-40, 40, 3)), *LAYOUTS[seed * 7 % 48]
    )


def get_voxel_centres(grid):
    return grid.to_positions(np.moveaxis(np.indices(grid.shape), 0, -1))


def add_volume_node(volume, class_name="vtkMRMLScalarVolumeNode"):
    node = slicer.mrmlScene.AddNewNodeByClass(class_name, "volume")
    write_volume(node, volume)
    return node


def add_parent_transform(node, mapping):
    parent = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    if isinstance(mapping, np.ndarray):
        parent.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(mapping))
    else:
        parent.SetAndObserveTransformToParent(mapping)
    node.SetAndObserveTransformNodeID(parent.GetID())
    return parent


def create_rigid_matrix(seed):
    rng, matrix = np.random.default_rng(seed), np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rng.uniform(-1, 1, 3)).as_matrix()
    matrix[:3, 3] = rng.uniform(-9, 9, 3)
    return matrix


def create_shear_matrix(_grid):
    matrix = create_rigid_matrix(1)
    matrix[0, 2] += 0.3
    return matrix


def create_warp(grid):
    sources, targets = vtk.vtkPoints(), vtk.vtkPoints()
    for corner in to_ras(grid.corners):
        sources.InsertNextPoint(corner)
        targets.InsertNextPoint(corner + np.array([5, 0, -3]))
    sources.InsertNextPoint(to_ras(grid.centre))
    targets.InsertNextPoint(to_ras(grid.centre) + np.array([7, 2, -3]))
    spline = vtk.vtkThinPlateSplineTransform()
    spline.SetBasisToR()
    spline.SetSourceLandmarks(sources)
    spline.SetTargetLandmarks(targets)
    return spline


def get_world_position(node, index):
    """Return the LPS position of a voxel according to Slicer's own transforms."""
    matrix, world = vtk.vtkMatrix4x4(), [0.0] * 3
    node.GetIJKToRASMatrix(matrix)
    node.TransformPointToWorld(matrix.MultiplyPoint((*index[::-1], 1))[:3], world)
    return np.array([-world[0], -world[1], world[2]])


def add_segmentation_node(masks, grid):
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "outlines")
    for mask in masks:
        image = slicer.vtkOrientedImageData()
        image.DeepCopy(add_volume_node(Volume(mask, grid)).GetImageData())
        image.SetImageToWorldMatrix(create_ras_matrix(grid))
        segment = node.GetSegmentation().AddEmptySegment()
        slicer.vtkSlicerSegmentationsModuleLogic.SetBinaryLabelmapToSegment(image, node, segment)
    return node


def create_box_masks(grid):
    """Return four masks (two overlapping, one empty, one single voxel) and their label map."""
    masks = np.zeros((4, *grid.shape), bool)
    masks[0, 1:6, 2:7, 1:5] = masks[1, 4:8, 5:8, 3:8] = masks[3, -1, 0, -1] = True
    return masks, (masks * np.arange(1, 5)[:, None, None, None]).max(axis=0)


def test_the_patients_left_is_negative_in_ras():
    assert to_ras([10, 20, 30]).tolist() == to_lps([10, 20, 30]).tolist() == [-10, -20, 30]
    matrix = create_ras_matrix(make_axial_volume(np.zeros((2, 2, 2))).grid)
    assert matrix.MultiplyPoint((1, 2, 3, 1)) == (-1, -2, 9, 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_file_that_slicer_loads_keeps_its_voxels_and_geometry(seed, tmp_path):
    volume = create_random_volume(seed)
    write_image(volume, tmp_path / "image.nrrd")
    node = slicer.modules.volumes.logic().AddArchetypeVolume(str(tmp_path / "image.nrrd"), "image", 0)
    actual = read_volume(node).to_canonical()
    assert np.array_equal(actual.array, volume.to_canonical().array)
    assert np.allclose(actual.grid.affine, volume.grid.to_canonical().affine, atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_nested_rigid_and_scaling_transforms_change_only_the_geometry(seed):
    volume = create_random_volume(seed)
    node = add_volume_node(volume)
    assert np.allclose(get_world_position(node, (1, 2, 3)), volume.grid.to_positions((1, 2, 3)))
    add_parent_transform(
        add_parent_transform(node, create_rigid_matrix(seed)),
        create_rigid_matrix(seed + 1) @ np.diag([-1.5, 1.5, 1.5, 1]),
    )
    actual = read_volume(node)
    assert np.array_equal(actual.array, volume.array)
    for index in [(0, 0, 0), (5, 0, 1), (2, 7, 8)]:
        assert np.allclose(actual.grid.to_positions(index), get_world_position(node, index))


@pytest.mark.parametrize("create_transform", [create_shear_matrix, create_warp])
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_sheared_or_warped_volume_is_resampled_to_its_world_position(seed, create_transform):
    grid = create_random_volume(seed).grid
    ramp = Volume((get_voxel_centres(grid) @ SLOPE).astype(np.float32), grid)
    node = add_volume_node(ramp)
    add_parent_transform(node, create_transform(grid))
    before = slicer.mrmlScene.GetNumberOfNodes(), node.GetMTime()
    actual = read_volume(node)
    assert (slicer.mrmlScene.GetNumberOfNodes(), node.GetMTime()) == before
    check_geometry(actual.grid)
    for index in np.random.default_rng(seed).integers(3, np.array(grid.shape) - 3, (20, 3)):
        point = np.eye(4) * 0.01
        point[:, 3] = (*get_world_position(node, index), 1)
        value = actual.resample(Grid((1, 1, 1), point)).array.item()
        assert value == pytest.approx(ramp.array[tuple(index)], abs=0.4)  # This is about 0.2 mm.
    assert actual.grid.contains(
        [get_world_position(node, index) for index in [(0, 0, 0), np.array(grid.shape) - 1]]
    ).all()


def test_a_warped_labelmap_gains_no_new_labels():
    grid = create_random_volume(0).grid
    node = add_volume_node(
        Volume(create_box_masks(grid)[1].astype(np.uint8) * 10, grid), "vtkMRMLLabelMapVolumeNode"
    )
    add_parent_transform(node, create_warp(grid))
    assert {0, 10, 20} <= set(np.unique(read_volume(node).array)) <= {0, 10, 20, 40}


def test_reading_and_writing_both_copy_and_writing_removes_the_transform():
    volume = create_random_volume(0)
    node = add_volume_node(volume)
    add_parent_transform(node, create_rigid_matrix(0))
    write_volume(node, volume)
    expected = volume.array.copy()
    volume.array[:] = read_volume(node).array[:] = 0
    assert np.array_equal(read_volume(node).array, expected)
    assert np.allclose(read_volume(node).grid.affine, volume.grid.affine)


def test_empty_vector_and_flattened_volumes_are_rejected_by_name():
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLVectorVolumeNode", "vector")
    with expect_error(NodeError, problem="empty", sources=("'vector'",)):
        read_volume(node)
    slicer.util.updateVolumeFromArray(node, np.ones((4, 4, 4, 3), np.uint8))
    with expect_error(NodeError, problem="components", sources=("'vector'",)):
        read_volume(node)
    add_parent_transform(node := add_volume_node(create_random_volume(0)), np.diag([1.0, 1, 0, 1]))
    with expect_error(NodeError, problem="geometry", sources=("'volume'",)):
        read_volume(node)


@pytest.mark.parametrize("seed", SEEDS)
def test_segments_are_read_exactly_in_any_voxel_order_and_without_events(seed):
    grid = create_random_volume(seed).grid
    masks, expected = create_box_masks(grid)
    node = add_segmentation_node(masks, grid)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetAllSegmentsVisibility(False)
    if seed % 2:
        node.GetSegmentation().CollapseBinaryLabelmaps(False)
    events, node_count = [], slicer.mrmlScene.GetNumberOfNodes()
    for observed in (node, node.GetSegmentation()):
        observed.AddObserver(vtk.vtkCommand.AnyEvent, lambda _, event: events.append(event))
    target = reorder_axes(Volume(expected, grid), *LAYOUTS[seed * 5]).crop(np.s_[0:9, 1:9, 0:8])
    assert np.array_equal(read_segments(node, grid).array, expected)
    assert np.array_equal(read_segments(node, target.grid).array, target.array)
    assert (events, slicer.mrmlScene.GetNumberOfNodes()) == ([], node_count)


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_transformed_segments_on_another_grid_are_read_by_position(seed):
    grid = create_random_volume(seed).grid
    masks, labels = create_box_masks(grid)
    node = add_segmentation_node(masks, grid)
    add_parent_transform(node, create_rigid_matrix(seed))
    add_parent_transform(volume_node := add_volume_node(Volume(labels, grid)), create_rigid_matrix(seed))
    transformed = read_volume(volume_node)
    target = transformed.grid.with_spacing((0.73, 0.91, 1.13))
    actual, expected = read_segments(node, target).array, transformed.resample_labels(target).array
    assert np.count_nonzero(actual != expected) <= 0.01 * np.count_nonzero(expected) > 0
    assert not read_segments(node, move_volume(transformed, shift=(500, 0, 0)).grid).array.any()


def test_a_warped_segment_follows_its_warp():
    grid = create_random_volume(0).grid
    mask = np.linalg.norm(get_voxel_centres(grid) - grid.centre, axis=-1) < 4
    node = add_segmentation_node([mask], grid)
    add_parent_transform(node, create_warp(grid))
    fine = grid.with_spacing((0.5, 0.5, 0.5))
    actual = read_segments(node, fine)
    transformed = fine.to_indices(
        to_lps([create_warp(grid).TransformPoint(point) for point in to_ras(get_voxel_centres(grid)[mask])])
    )
    inverse = create_warp(grid).GetInverse()
    sources = [inverse.TransformPoint(point) for point in to_ras(get_voxel_centres(fine)[actual.array > 0])]
    assert actual.array[tuple(np.rint(transformed).astype(int).T)].mean() > 0.98
    assert mask[tuple(np.rint(grid.to_indices(to_lps(sources))).astype(int).T)].mean() > 0.98


def test_a_segment_with_only_a_surface_is_rasterised_without_modifying_the_node():
    grid = make_axial_volume(np.zeros((30, 30, 30)), (1, 1, 1)).grid
    sphere = vtk.vtkSphereSource(
        center=to_ras([10, 15, 20]).tolist(), radius=6, theta_resolution=30, phi_resolution=30
    )
    sphere.Update()
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    node.SetSourceRepresentationToClosedSurface()
    node.AddSegmentFromClosedSurfaceRepresentation(sphere.GetOutput(), "ball")
    inside = get_voxel_centres(grid)[read_segments(node, grid).array > 0]
    assert np.allclose(inside.mean(axis=0), (10, 15, 20), atol=0.3)
    assert len(inside) == pytest.approx(905, rel=0.1)
    assert not node.GetSegmentation().ContainsRepresentation("Binary labelmap")
