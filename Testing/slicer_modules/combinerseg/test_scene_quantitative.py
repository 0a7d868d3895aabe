"""SUV and DCE nodes in the scene, from files loaded with Slicer's own reader."""

import numpy as np
import pydicom
import pytest
import slicer

from CombinerSegLib.scene.dce import list_study_files, write_dce_maps
from CombinerSegLib.scene.dicom_origin import get_dicom_origin
from CombinerSegLib.scene.errors import NodeError
from CombinerSegLib.scene.pet import convert_node_to_suv
from CombinerSegLib.scene.volumes import get_stored_volume, read_volume
from host.dicom import convert_to_suv, load_study
from hypercombiner.data.modalities import DCE
from hypercombiner.errors import MissingInputError
from hypercombiner.worker import handlers
from support.errors import expect_error
from support.scene_nodes import translate_node
from support.simulated_dce import simulate_concentration, simulate_signal, write_dce_series

TO_SUV = 80_000 / 100e6


@pytest.fixture
def load_pet(tmp_path):
    """Return a function that loads three slices of 1000, 2000 and 3000 Bq/mL, after a 100 MBq injection."""

    def write_and_load(**tags):
        tracer = pydicom.Dataset()
        tracer.RadionuclideTotalDose = 100e6
        tags = {
            "SOPClassUID": pydicom.uid.PositronEmissionTomographyImageStorage,
            "Modality": "PT",
            "Units": "BQML",
            "DecayCorrection": "ADMIN",
            "PatientWeight": 80,
            "RadiopharmaceuticalInformationSequence": [tracer],
            **tags,
        }
        write_dce_series(tmp_path, [np.multiply.outer([1000, 2000, 3000], np.ones((4, 4)))], [0], **tags)
        return load_study(tmp_path)[0]

    return write_and_load


def get_slice_suvs(node, **overrides):
    return convert_node_to_suv(node, get_stored_volume(node), overrides)[0].array[:, 0, 0]


def test_activity_is_converted_to_suv_without_modifying_the_node(load_pet):
    node = load_pet(PatientWeight=None)
    with expect_error(MissingInputError, name="weight_kg"):
        get_slice_suvs(node)
    assert get_slice_suvs(node, weight_kg=80) == pytest.approx([0.8, 1.6, 2.4])
    assert get_slice_suvs(node, weight_kg=40) == pytest.approx([0.4, 0.8, 1.2])
    assert slicer.util.arrayFromVolume(node).max() == 3000


def test_each_slice_keeps_its_own_slope(load_pet):
    def set_slope(dataset, _, k):
        dataset.update({"RescaleSlope": 1 + 20.5 * k, "RescaleIntercept": 0})

    assert get_slice_suvs(load_pet(edit=set_slope)) == pytest.approx([0.8, 21.5 * 1.6, 42 * 2.4])


@pytest.mark.parametrize("converter", ["the PET extension", "a script"])
def test_a_node_in_suv_is_not_converted_twice(load_pet, converter):
    node = load_pet()
    if converter == "a script":
        slicer.util.updateVolumeFromArray(node, slicer.util.arrayFromVolume(node) * TO_SUV)
    else:
        convert_to_suv(node, TO_SUV)
    suv, _, values = convert_node_to_suv(node, get_stored_volume(node), {})
    assert suv.array[:, 0, 0] == pytest.approx([0.8, 1.6, 2.4])
    assert values == {"weight_kg": 80, "activity_mbq": 100}


def test_a_node_in_neither_file_units_nor_suv_is_rejected(load_pet):
    node = load_pet(PatientWeight=60)
    slicer.util.updateVolumeFromArray(node, slicer.util.arrayFromVolume(node) / 1000)
    with expect_error(NodeError, problem="units"):
        get_slice_suvs(node)


@pytest.mark.parametrize("name", ["DRO_1_0", "DRO_2_1", "DRO_2_4", "DRO_3_2"])
def test_reference_objects_give_their_suv_in_the_scene(unpack, name):
    (node,) = load_study(next(unpack("reference/suv-objects").rglob(name)) / "PT")
    suv = convert_node_to_suv(node, get_stored_volume(node), {})[0].array
    assert np.quantile(suv[suv > 0], [0, 0.5, 1]) == pytest.approx([0.2, 1, 4], abs=0.005)


def test_dce_maps_inherit_the_study_and_the_transform_of_their_reference(tmp_path):
    times = np.arange(0, 140, 7.0)
    curve = simulate_signal(simulate_concentration(times, 0.3, 0.4))
    write_dce_series(
        tmp_path, np.multiply.outer(curve, np.ones((3, 4, 4))), times, ImagePositionPatient=[5, -9, 2]
    )
    node, *_ = load_study(tmp_path)
    dce_maps = handlers.compute_dce_maps(None, list_study_files(node), "The study")
    nodes = write_dce_maps(node, dce_maps)
    assert tuple(nodes) == DCE
    assert "input function" in dce_maps.notes[0]
    ktrans = read_volume(nodes["ktrans"])
    np.testing.assert_allclose(ktrans.array, 0.3, rtol=0.03)
    np.testing.assert_allclose(ktrans.grid.affine, read_volume(node).grid.affine, atol=1e-4)
    assert (get_dicom_origin(nodes["ve"]).patient_id, get_dicom_origin(nodes["ve"]).study_uid) == (
        "P1",
        "1.2.3",
    )
    translate_node(node, 7)
    assert write_dce_maps(node, dce_maps) == nodes
    np.testing.assert_allclose(read_volume(nodes["ve"]).grid.affine, read_volume(node).grid.affine, atol=1e-4)
    with expect_error(NodeError, problem="no_dicom"):
        list_study_files(nodes["ttp"])
