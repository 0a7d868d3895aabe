"""A small simulated DICOM study, a result to export from it, and third-party readers of the exports."""

import shutil
import subprocess
import sysconfig

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid

from hypercombiner.data.region import Region
from hypercombiner.data.volume import Volume
from hypercombiner.inference.result import Provenance, Result
from hypercombiner.postprocessing.lesions import label_lesions
from hypercombiner.rules import preset
from support.geometry import make_axial_volume

SHAPE, SPACING = (9, 61, 53), (3, 0.8, 0.9)  # Odd, so that a Segmentation's frames straddle bytes.
INHERITED_IDENTIFIERS = {
    "PatientName": "Zqxé^Wvkö",
    "PatientID": "ZQX-ID-4471",
    "PatientBirthDate": "19310419",
    "AccessionNumber": "ZQX-ACC-90",
    "StudyID": "ZQX-STUDY",
    "StudyDate": "20170923",
    "StudyDescription": "Zqx study",
    "ReferringPhysicianName": "Zqx^Referrer",
}
DROPPED_IDENTIFIERS = {
    "SeriesDescription": "Jjy series",
    "ProtocolName": "Jjy protocol",
    "InstitutionName": "Jjy hospital",
    "StationName": "JJY-STATION",
    "OperatorsName": "Jjy^Operator",
    "PatientAddress": "1 Jjy Street",
    "PatientComments": "Jjy comment",
    "ImageComments": "Jjy comment",
    "DeviceSerialNumber": "JJY-1",
}
_SEQUENCE_TAGS = {
    "t2w": {"ImageType": ["ORIGINAL", "PRIMARY", "M"], "ScanningSequence": "SE", "EchoTime": 104},
    "dwi": {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"], "DiffusionBValue": 1400.0},
    "adc": {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]},
}
UID_ROOT = "1.2.826.0.1.3680043.8.498.77"


def make_dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_series(directory, volume, kind="t2w", *, number=1, frames=0, edit=None):
    """Write classic files, or enhanced files of `frames` slices each with a per-frame orientation."""
    directory.mkdir(parents=True, exist_ok=True)
    affine, spacing = volume.grid.affine, volume.grid.spacing
    orientation = [*(affine[:3, 2] / spacing[2]).round(8), *(affine[:3, 1] / spacing[1]).round(8)]
    measures = {"PixelSpacing": list(spacing[1:].round(6)), "SliceThickness": spacing[0].round(6)}
    positions = [list(volume.grid.to_positions([k, 0, 0]).round(5)) for k in range(len(volume.array))]
    for start in range(0, len(positions), frames or 1):
        dataset = make_dataset(
            SpecificCharacterSet="ISO_IR 100",
            SOPClassUID=uid.EnhancedMRImageStorage if frames else uid.MRImageStorage,
            SOPInstanceUID=f"{UID_ROOT}.{number}.{start + 1}",
            SeriesInstanceUID=f"{UID_ROOT}.{number}",
            StudyInstanceUID=f"{UID_ROOT}.100",
            FrameOfReferenceUID=f"{UID_ROOT}.101",
            StudyTime="101500",
            SeriesNumber=number,
            InstanceNumber=start + 1,
            Modality="MR",
            Manufacturer="SIEMENS",
            PatientSex="M",
            RepetitionTime=4000,
            **{"ScanningSequence": "EP", "EchoTime": 63}
            | _SEQUENCE_TAGS[kind]
            | INHERITED_IDENTIFIERS
            | DROPPED_IDENTIFIERS,
        )
        dataset.private_block(0x0029, "JJY", create=True).add_new(1, "LO", "Jjy private")
        dataset.file_meta = FileMetaDataset(make_dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
        pixels = volume.array[slice(start, start + frames) if frames else start].clip(0).astype(np.uint16)
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        if frames:
            dataset.SharedFunctionalGroupsSequence = [Dataset()]
            dataset.PerFrameFunctionalGroupsSequence = [
                make_dataset(
                    PlanePositionSequence=[make_dataset(ImagePositionPatient=position)],
                    PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=orientation)],
                    PixelMeasuresSequence=[make_dataset(**measures)],
                )
                for position in positions[start : start + frames]
            ]
        else:
            dataset.update(measures)
            dataset.ImagePositionPatient, dataset.ImageOrientationPatient = positions[start], orientation
        if edit:
            edit(dataset, start)
        dataset.save_as(directory / f"{start:02}.dcm", enforce_file_format=True)
    return directory


def make_synthetic_maps():
    """Return zones and probability, with axes towards S, P and L. The lesions are listed in label order."""
    z, y, x = np.indices(SHAPE) * np.reshape(SPACING, (3, 1, 1, 1)) - np.reshape([12, 24, 23.4], (3, 1, 1, 1))
    zones = ((x / 21) ** 2 + (y / 19) ** 2 + (z / 11) ** 2 < 1).astype(np.uint8)
    zones[(x / 12) ** 2 + ((y + 3) / 11) ** 2 + (z / 8) ** 2 < 1] = 2  # The peripheral zone is a ring.
    probability = np.random.default_rng(0).random(SHAPE, np.float32) * 0.4
    probability[3:6, 40:49, 36:43] = 0.95  # Left posterior, with two holes.
    probability[4, 42, 39] = probability[4, 44:47, 38:41] = 0
    probability[4, 45, 39] = 0.95  # An island in one of the holes.
    probability[[2, 2, 2, 3], [24, 25, 26, 27], [16, 17, 16, 17]] = 0.9  # Joined only at corners.
    probability[1, 30, 20] = 0.8  # One-voxel islands.
    probability[7, 33, 31] = 0.7
    return make_axial_volume(zones, SPACING), make_axial_volume(probability, SPACING)


def make_synthetic_result(grid, threshold=0.5, names=("t2w",)):
    """Return a Result from `make_synthetic_maps` on `grid`, without running a network."""
    zones, probability = (Volume(volume.array, grid.to_canonical()) for volume in make_synthetic_maps())
    region = Region.from_zones(zones, 3)
    values = region.extract_values(probability)
    card = {"name": "drawn", "sha256": "0", "limits": "", "training_data": "", "licence": ""}
    provenance = Provenance({"anatomy": card}, "cpu", ("A note of 5° and 2 µm.",))
    labels = label_lesions(region, values, threshold, 0)
    rule = preset("pirads", ["t2w"], threshold)
    return Result(region, rule, dict.fromkeys(names, values), values, labels, provenance)


def run_program(program, *arguments, check=True):
    """Return the output of a third-party program, or skip the test if it is not installed."""
    if not (path := shutil.which(program) or shutil.which(program, path=sysconfig.get_path("scripts"))):
        pytest.skip(f"needs {program}")
    process = subprocess.run([path, *map(str, arguments)], capture_output=True, errors="replace", timeout=120)
    assert not (check and process.returncode), process.stdout + process.stderr
    return process.stdout + process.stderr


def list_validation_errors(path):
    """Run dciodvfy. Its 2022 tables lack QUANTITY, the image type that highdicom and dcmqi write."""
    lines = run_program("dciodvfy", path, check=False).splitlines()
    assert {"Segmentation", "RTStructureSet", "ParametricMap", "EnhancedSR"} & set(lines), lines
    return [line for line in lines if line.startswith(("Error", "Warning")) and "<QUANTITY>" not in line]
