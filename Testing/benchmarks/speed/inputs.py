"""The timed inputs: real studies, and larger inputs that are resampled from them or simulated.

None comes from a test study. Each is created on first use, and cached.
"""

import csv
import shutil
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import uid

from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Grid, Volume
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.images import read_image, write_image
from support import misalignment
from support.simulated_dicom import format_decimals, make_dataset

STUDIES = [f"ProstateX-{number}" for number in ("0001", "0003", "0007", "0008", "0010")]
TYPICAL_STUDY, LARGEST_STUDY = STUDIES[:2]  # Glands of 27 and 134 mL.
LESION_MM = 10
T2W_SERIES, PD_SERIES = "series-10", "series-11"  # In the typical study.
FINE_SPACING = (3, 0.1875, 0.1875)


def create_input(name, cohort, directory):
    """Create an input if it is absent. It is renamed last, so one that exists is complete."""
    if not (path := directory / name).exists():
        shutil.rmtree(partial_path := directory / f"{name}.partial", ignore_errors=True)
        partial_path.mkdir(parents=True)
        INPUTS[name].write(cohort, partial_path)
        partial_path.rename(path)
    return path


def read_case(directory):
    """Load a DICOM study, or a directory's three images."""
    images = {name: path for name in MRI if (path := directory / f"{name}.nii.gz").exists()}
    return load_case(CaseFiles(None if images else directory, images))


def read_study(study):
    """Return the images, zones and a lesion mask. The studies have no cancer, so the lesion is a box."""
    images = dict(read_case(study).images)
    grid = images["t2w"].grid
    zones = read_image(study / "zones.nii.gz").resample_labels(grid)
    lesion = np.zeros(grid.shape, np.uint8)
    lesion[grid.get_window(misalignment.sample_gland_positions(zones).mean(axis=0), LESION_MM)] = 1
    return images | {"zones": zones, "lesion": Volume(lesion, grid)}


def write_case(volumes, directory, spacing=None):
    """Write the volumes, with the T2W and its masks resampled to `spacing`."""
    grid = volumes["t2w"].grid.with_spacing(spacing) if spacing else None
    for name, volume in volumes.items():
        if grid and name == "t2w":
            volume = Volume(np.rint(volume.resample(grid).array).astype(np.uint16), grid)
        elif grid and name in ("zones", "lesion"):
            volume = volume.resample_labels(grid)
        write_image(volume, directory / f"{name}.nii.gz")


def write_resampled_images(cohort, directory, spacing=None):
    write_case(read_study(cohort / TYPICAL_STUDY), directory, spacing)


def write_large_gland(cohort, directory):
    """Write the study with the largest gland, scaled up until the gland is 150 mL."""
    volumes = read_study(cohort / LARGEST_STUDY)
    zones = volumes["zones"]
    scale = (150 / (np.count_nonzero(zones.array) * zones.grid.voxel_ml)) ** (1 / 3)
    scaling = np.diag([scale, scale, scale, 1])
    enlarged = {
        name: Volume(volume.array, Grid(volume.grid.shape, scaling @ volume.grid.affine))
        for name, volume in volumes.items()
    }
    write_case(enlarged, directory, tuple(zones.grid.spacing))


def copy_study(cohort, directory):
    for series in (cohort / TYPICAL_STUDY).glob("series-*"):
        shutil.copytree(series, directory / series.name, copy_function=shutil.copyfile)


def write_fine_study(cohort, directory):
    """Copy the study, with its T2W slices resampled to `FINE_SPACING`."""
    copy_study(cohort, directory)
    t2w = read_case(directory).images["t2w"]
    fine = t2w.resample(t2w.grid.with_spacing(FINE_SPACING))
    for path in (directory / T2W_SERIES).iterdir():
        dataset = pydicom.dcmread(path)
        index = round(fine.grid.to_indices(np.array(dataset.ImagePositionPatient, float))[0])
        dataset.Rows, dataset.Columns = fine.grid.shape[1:]
        dataset.PixelData = np.rint(fine.array[index]).astype(np.uint16).tobytes()
        dataset.PixelSpacing = format_decimals(FINE_SPACING[1:])
        dataset.ImagePositionPatient = format_decimals(fine.grid.to_positions((index, 0, 0)))
        dataset.save_as(path)


def write_dce_study(cohort, directory, time_points):
    """Copy the study, and add 210 s of simulated DCE with the PD's headers, one series per time point."""
    from support.simulated_dce import FLIP_ANGLE, TR, simulate_concentration, simulate_signal

    copy_study(cohort, directory)
    times, rng = np.linspace(0, 210, time_points), np.random.default_rng(0)
    curves = np.array(
        [simulate_signal(simulate_concentration(times, ktrans, 0.3)) for ktrans in np.linspace(0.02, 0.6, 32)]
    )
    start = datetime(2000, 1, 1, 13)
    for slice_index, path in enumerate(sorted((directory / PD_SERIES).iterdir())):
        dataset = pydicom.dcmread(path)
        density = dataset.pixel_array / 1000
        tissue = np.minimum(20 * density, len(curves) - 1).astype(int)
        dataset.update({"RepetitionTime": 1000 * TR, "FlipAngle": FLIP_ANGLE, "SequenceName": "*fl3d1"})
        dataset.SeriesDescription = dataset.ProtocolName = "simulated dynamic"
        for index, seconds in enumerate(times):
            values = density * curves[tissue, index] + rng.normal(0, 3, density.shape)
            dataset.PixelData = values.clip(0, 4095).astype(np.uint16).tobytes()
            dataset.SeriesNumber, dataset.SeriesInstanceUID = 100 + index, f"1.2.5.{index}"
            dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = (
                f"1.2.5.{index}.{slice_index}"
            )
            dataset.AcquisitionTime = f"{start + timedelta(seconds=seconds):%H%M%S.%f}"
            (series := directory / f"series-{dataset.SeriesNumber}").mkdir(exist_ok=True)
            dataset.save_as(series / f"{slice_index}.dcm")


def write_pet_ct(cohort, directory, slices):
    """Write a simulated PET/CT of the typical study's patient, aligned but in its own frame of reference."""
    volumes, rng = read_study(cohort / TYPICAL_STUDY), np.random.default_rng(0)
    trunk = misalignment.simulate_ct(volumes["t2w"], volumes["zones"], length_mm=3 * slices)

    def make_grid(pixels, mm):
        affine = trunk.grid.affine @ np.diag([1, mm / 3, mm / 3, 1])
        affine[:3, 3] = trunk.grid.centre - affine[:3, :3] @ ((np.array([slices, pixels, pixels]) - 1) / 2)
        return Grid((slices, pixels, pixels), affine)

    grid = make_grid(220, 3.3)
    suv = np.where(trunk.resample(grid, outside=-1000).array > -500, 0.8, 0.01)
    suv = (suv + 12 * volumes["lesion"].resample(grid).array) * rng.gamma(25, 1 / 25, grid.shape)
    tracer = make_dataset(
        RadionuclideTotalDose=2e8, RadionuclideHalfLife=3600, RadiopharmaceuticalStartTime="100000"
    )
    first = pydicom.dcmread(next((cohort / TYPICAL_STUDY / PD_SERIES).iterdir()))
    patient = {"PatientID": first.PatientID, "PatientName": first.PatientName, "PatientWeight": 80}
    pet = {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "Modality": "PT",
        "Units": "BQML",
        "CorrectedImage": ["DECY", "ATTN"],
        "DecayCorrection": "START",
        "RadiopharmaceuticalInformationSequence": [tracer],
    }
    _write_axial(Volume(1250 * suv, grid), directory / "pet", 1, patient | pet)  # 100 MBq in 80 kg
    ct = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}
    _write_axial(trunk.resample(make_grid(512, 0.98), outside=-1000), directory / "ct", 2, patient | ct)


def _write_axial(volume, directory, number, tags):
    directory.mkdir()
    dataset = make_dataset(
        StudyInstanceUID="1.2.6",
        StudyDate="20200102",
        FrameOfReferenceUID="1.2.7",
        SeriesInstanceUID=f"1.2.6.{number}",
        SeriesNumber=number,
        SeriesDescription="simulated",
        SeriesDate="20200102",
        SeriesTime="110000",
        AcquisitionDate="20200102",
        AcquisitionTime="110000",
        ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        PixelSpacing=format_decimals(volume.grid.spacing[1:]),
        SliceThickness=3,
        RescaleSlope=1,
        RescaleIntercept=0,
        **tags,
    )
    for index, pixels in enumerate(volume.array):
        dataset.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.InstanceNumber, dataset.SOPInstanceUID = index + 1, f"1.2.6.{number}.{index}"
        dataset.ImagePositionPatient = format_decimals(volume.grid.to_positions((index, 0, 0)))
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)


def write_manifests(cohort, directory):
    """Write manifests `N.csv` that repeat the five studies, with each row as a separate patient."""
    for name in STUDIES:
        write_image(read_study(cohort / name)["lesion"], directory / f"{name}.nii.gz")
    for count in (1, 2, 5, 10, 100, 1000):
        with (directory / f"{count}.csv").open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file)
            table.writerow(["case", "dicom", "lesion"])
            for number, name in zip(range(count), cycle(STUDIES)):
                table.writerow([f"case-{number:04}", (cohort / name).resolve(), f"{name}.nii.gz"])


class Input(NamedTuple):
    label: str
    size: float
    """The size relative to the typical input of its kind, in voxels, gland volume, files or slices."""
    write: Callable


INPUTS = {
    "study": Input("usual study", 1, copy_study),
    "usual": Input("usual images", 1, write_resampled_images),
    "t2w-1024": Input("1024² T2W", (1024 / 384) ** 2, partial(write_resampled_images, spacing=FINE_SPACING)),
    "study-1024": Input("1024² study", (1024 / 384) ** 2, write_fine_study),
    "t2w-isotropic": Input("isotropic T2W", 6, partial(write_resampled_images, spacing=(0.5, 0.5, 0.5))),
    "gland-150ml": Input("150 mL gland", 150 / 26.8, write_large_gland),
    "dce-30": Input("692 files", 692 / 212, partial(write_dce_study, time_points=30)),
    "dce-300": Input("5,012 files", 5012 / 212, partial(write_dce_study, time_points=300)),
    "pet-pelvis": Input("pelvis", 1, partial(write_pet_ct, slices=60)),
    "pet-body": Input("whole body", 10, partial(write_pet_ct, slices=600)),
    "manifests": Input("", 1, write_manifests),
}
