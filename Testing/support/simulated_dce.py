"""Simulated DCE scans. The curves and the signal come from dcmri, an implementation independent of ours."""

from datetime import datetime, timedelta

import dcmri
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

TR, FLIP_ANGLE, RELAXIVITY, T1 = 0.004, 15, 3.5, 1.597
START_TIME = datetime(2020, 1, 2, 12)


def simulate_concentration(times, ktrans, ve, injection=20.0, dose=0.1):
    """Return a Tofts curve in mM, for `ktrans` in 1/min, and `times` and `injection` in seconds."""
    fine_times = np.arange(0, times[-1] + 0.5, 0.25)
    plasma = 1000 * dcmri.aif_parker(fine_times, injection) / (1 - 0.42) * dose / 0.1
    return np.interp(times, fine_times, dcmri.conc_comp(ktrans / 60 * plasma, 60 * ve / ktrans, fine_times))


def simulate_signal(concentrations, t1=T1, flip_angle=FLIP_ANGLE):
    rates = 1 / np.asarray(t1) + RELAXIVITY * np.asarray(concentrations, float)
    return dcmri.signal_ss(20_000, rates.ravel(), TR, flip_angle).reshape(rates.shape)


def write_dce_series(
    directory, volumes, times, *, number=10, one_series=False, edit=None, start=START_TIME, **tags
):
    """Write an axial 3 T gradient-echo scan, and return its paths as (volume, slice).

    `edit(dataset, volume_index, slice_index)` is called just before each file is saved.
    """
    directory.mkdir(parents=True, exist_ok=True)
    paths = np.empty(np.shape(volumes)[:2], object)
    for index, k in np.ndindex(paths.shape):
        series, timestamp = number + index * (not one_series), start + timedelta(seconds=float(times[index]))
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.update(
            {
                "SOPClassUID": uid.MRImageStorage,
                "SOPInstanceUID": f"1.2.3.{series}.{index}.{k}",
                "PatientName": "Secret^Name",
                "PatientID": "P1",
                "StudyInstanceUID": "1.2.3",
                "StudyDate": "20200102",
                "SeriesInstanceUID": f"1.2.3.{series}",
                "SeriesNumber": series,
                "Modality": "MR",
                "ImageType": ["ORIGINAL", "PRIMARY", "M"],
                "ScanningSequence": "GR",
                "MagneticFieldStrength": 3,
                "RepetitionTime": 1000 * TR,
                "EchoTime": 1.5,
                "FlipAngle": FLIP_ANGLE,
                "AcquisitionTime": f"{timestamp:%H%M%S.%f}",
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [3, 3],
                **tags,
            }
        )
        dataset.ImagePositionPatient = np.add(
            tags.get("ImagePositionPatient", (0, 0, 0)), (0, 0, 6 * k)
        ).tolist()
        pixels = np.rint(volumes[index][k]).clip(0).astype(np.uint16)
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        if edit:
            edit(dataset, index, k)
        paths[index, k] = directory / f"{series}-{index}-{k}.dcm"
        dataset.save_as(paths[index, k], enforce_file_format=True)
    return paths
