"""DCE from DICOM. Except for one study, the files are simulated with each vendor's timing tags."""

import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pydicom
import pytest

from hypercombiner.data.volume import Grid
from hypercombiner.errors import (
    LimitExceededError,
)
from hypercombiner.io.dicom.dce import has_dce, read_dce
from hypercombiner.io.dicom.index import index_series
from hypercombiner.io.errors import (
    IncompleteSeriesError,
    SliceGeometryError,
)
from hypercombiner.quantitative.errors import (
    DceError,
)
from support.errors import expect_error
from support.simulated_dce import T1, simulate_concentration, simulate_signal, write_dce_series
from support.simulated_dicom import make_dataset, make_enhanced_dataset, save_series

TIMES = np.arange(0, 140, 7.0)
KTRANS = np.geomspace(0.1, 0.8, 12).reshape(3, 2, 2)
CURVES = np.transpose([simulate_concentration(TIMES, ktrans, 0.3) for ktrans in KTRANS.flat]).reshape(
    -1, 3, 2, 2
)


def read_ktrans(directory):
    """Return the Ktrans array, and the source and notes as one string."""
    maps = read_dce(index_series(directory))
    return maps.volumes["ktrans"].array, " ".join((maps.source, *maps.notes))


def set_ge_timing(dataset, index, _):
    dataset.update({"AcquisitionTime": "120000", "TriggerTime": 1000 * TIMES[index]})


def set_philips_tags(dataset, index, _):
    """Give each time point its own scale slope, and shuffle the instance numbers."""
    dataset.update({"Manufacturer": "Philips", "TemporalPositionIdentifier": index + 1, "RescaleSlope": 1.5})
    dataset.InstanceNumber = index * 7 % len(TIMES)
    dataset.private_block(0x2005, "Philips MR Imaging DD 001", create=True).add_new(0x0E, "FL", 1 + index % 3)
    dataset.PixelData = (dataset.pixel_array * (1 + index % 3)).astype("<u2").tobytes()


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"one_series": True},
        {"one_series": True, "edit": set_ge_timing},
        {"one_series": True, "edit": set_philips_tags},
        {"start": datetime(2020, 1, 2, 23, 59, 10)},
        {"start": datetime(2020, 1, 2, 23, 59, 10), "one_series": True},
    ],
    ids=["many", "one", "GE", "Philips", "many at midnight", "one at midnight"],
)
def test_every_layout_gives_each_voxel_its_ktrans(tmp_path, layout):
    paths = write_dce_series(tmp_path, simulate_signal(CURVES), TIMES, **layout)
    shutil.copy(paths[3, 1], tmp_path / "copy.dcm")
    ktrans, description = read_ktrans(tmp_path)
    np.testing.assert_allclose(ktrans, KTRANS, rtol=0.03)
    assert "20 time points" in description
    assert "assumed T1 of 1597 ms" in description


@pytest.mark.parametrize("file_count", [1, len(TIMES)])
def test_enhanced_files_in_a_zip_give_the_same_ktrans(tmp_path, file_count):
    paths = write_dce_series(
        tmp_path / "classic", simulate_signal(CURVES * 2), TIMES, one_series=True, PatientWeight=50
    )
    datasets = [
        make_enhanced_dataset([*map(pydicom.dcmread, group.flat)]) for group in np.split(paths, file_count)
    ]
    for dataset in datasets:
        dataset.EchoPulseSequence = "GRADIENT"
        dataset.ContrastBolusAgentSequence = [
            make_dataset(CodeMeaning="Gadoterate meglumine", ContrastBolusVolume=20)
        ]
    save_series(tmp_path / "enhanced", datasets)
    ktrans, description = read_ktrans(
        Path(shutil.make_archive(tmp_path / "study", "zip", tmp_path / "enhanced"))
    )
    np.testing.assert_allclose(ktrans, KTRANS, rtol=0.03)
    assert "0.200 mmol/kg of gadoterate" in description


def test_subtractions_fat_images_and_other_scans_are_ignored(tmp_path):
    volumes, water = simulate_signal(CURVES), ["DERIVED", "PRIMARY", "DIXON", "WATER"]
    write_dce_series(tmp_path, volumes, TIMES, ImageType=water)
    write_dce_series(tmp_path, volumes[-1:], [1500], number=40, ImageType=water)
    write_dce_series(tmp_path, volumes + 300, TIMES, number=50, one_series=True)
    for number, image_type in ((60, "SUB"), (61, "FAT")):
        write_dce_series(
            tmp_path, volumes - 99, TIMES, number=number, one_series=True, ImageType=["ORIGINAL", image_type]
        )
    ktrans, description = read_ktrans(tmp_path)
    np.testing.assert_allclose(ktrans, KTRANS, rtol=0.03)
    assert "2 dynamic scans or reconstructions; series 10 to 29 was used" in description


@pytest.mark.parametrize("angles", [(5, 10, 15, 20, 30), (3,)], ids=["the paper's", "with the baseline"])
def test_t1_comes_from_the_flip_angles_before_the_injection(tmp_path, angles):
    t1 = np.linspace(0.9, 2.2, 12).reshape(KTRANS.shape)
    write_dce_series(tmp_path, simulate_signal(CURVES, t1), TIMES)
    assert np.abs(read_ktrans(tmp_path)[0] / KTRANS - 1).max() > 0.3
    for index, angle in enumerate(angles):
        write_dce_series(
            tmp_path,
            simulate_signal(CURVES[:1], t1, angle),
            [30 * index - 200],
            number=index + 1,
            FlipAngle=angle,
        )
    write_dce_series(tmp_path, simulate_signal(CURVES[-1:], t1, 8), [200], number=50, FlipAngle=8)
    maps = read_dce(index_series(tmp_path))
    np.testing.assert_allclose(maps.volumes["t1"].array, 1000 * t1, rtol=0.01)
    np.testing.assert_allclose(maps.volumes["ktrans"].array, KTRANS, rtol=0.03)
    assert "T1 from variable flip angles" in maps.notes[0]


def test_flip_angles_with_different_gains_give_no_t1(tmp_path):
    write_dce_series(tmp_path, simulate_signal(CURVES), TIMES)
    write_dce_series(tmp_path, simulate_signal(CURVES[:1], T1, 3) / 10, [-60], number=1, FlipAngle=3)
    ktrans, description = read_ktrans(tmp_path)
    np.testing.assert_allclose(ktrans, KTRANS, rtol=0.03)
    assert "no plausible T1" in description


@pytest.mark.parametrize("one_series", [False, True])
@pytest.mark.parametrize(
    ("slice_index", "error_type", "problem"),
    [(1, IncompleteSeriesError, "gap"), (-1, SliceGeometryError, "mismatch")],
)
def test_a_missing_slice_is_rejected(tmp_path, one_series, slice_index, error_type, problem):
    volumes = np.concatenate([simulate_signal(CURVES)] * 2, axis=1)
    write_dce_series(tmp_path, volumes, TIMES, one_series=one_series)[8, slice_index].unlink()
    with expect_error(error_type, "DCE series 10", problem=problem):
        read_ktrans(tmp_path)


@pytest.mark.parametrize(
    ("constant", "value"), [("MAX_TIME_POINTS", 19), ("MAX_SAMPLES", 20 * KTRANS.size - 1)]
)
def test_the_scan_size_is_limited(tmp_path, monkeypatch, constant, value):
    write_dce_series(tmp_path, simulate_signal(CURVES), TIMES)
    monkeypatch.setattr(f"hypercombiner.io.dicom.dce.{constant}", value)
    with expect_error(LimitExceededError, limit=19):
        read_ktrans(tmp_path)


def test_time_points_without_times_are_rejected(tmp_path):
    write_dce_series(tmp_path, simulate_signal(CURVES), TIMES, AcquisitionTime="")
    with expect_error(DceError, problem="timing"):
        read_ktrans(tmp_path)


def test_the_target_grid_does_not_change_the_values(tmp_path):
    write_dce_series(tmp_path, np.tile(simulate_signal(CURVES), (1, 1, 8, 8)), TIMES)
    full_maps = read_dce(study := index_series(tmp_path)).volumes
    target_grid = full_maps["ve"].grid.crop(np.s_[0:3, 6:9, 9:11])
    for name, cropped in read_dce(study, target_grid).volumes.items():
        assert cropped.array.size < full_maps[name].array.size / 4
        np.testing.assert_allclose(
            cropped.embed(target_grid).array, full_maps[name].embed(target_grid).array, rtol=1e-4
        )
    with expect_error(DceError, problem="overlap"):
        read_dce(study, Grid(target_grid.shape, target_grid.affine + 500 * np.eye(4, k=3)))


def test_real_studies_without_dce_have_none(study):
    assert not has_dce(index_series(study("0000")))
