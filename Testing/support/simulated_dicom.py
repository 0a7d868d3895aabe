"""Simulated studies that follow each vendor's documented conventions (dcm2niix's notes, and DICOM PS3.3).

They test our interpretation of those conventions. None of them came from a scanner.
"""

import math
from copy import deepcopy

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Grid

VENDORS = {
    "siemens": "SIEMENS",
    "ge": "GE MEDICAL SYSTEMS",
    "philips": "Philips Medical Systems",
    "canon": "CANON_MEC",
    "uih": "UIH",
}
B_VALUES = (0, 400, 800)
SHAPE, SPACING = (5, 10, 8), (3.0, 2.0, 1.5)
AXES = Rotation.from_euler("xyz", (14, -6, 4), degrees=True).as_matrix()  # along a row, a column, the normal
GRID = Grid(SHAPE, np.vstack([np.column_stack([AXES[::-1].T * SPACING, (-9, 4, 20)]), (0, 0, 0, 1)]))

_random = np.random.default_rng(0)
T2W = _random.integers(50, 900, SHAPE)
S0 = _random.uniform(2500, 3500, SHAPE)
DIRECTIONAL_ADC = _random.uniform(600, 1600, (3, *SHAPE))  # Diffusion differs by direction.
ADC = DIRECTIONAL_ADC.mean(axis=0)


def simulate_dwi_signal(b, axis=None):
    return S0 * np.exp(-b * 1e-6 * (ADC if axis is None else DIRECTIONAL_ADC[axis]))


def add_private_tag(dataset, tag, creator, vr, value, block=0x10):
    dataset.add_new(tag & 0xFFFF0000 | block, "LO", creator)
    dataset.add_new(tag & 0xFFFF00FF | block << 8, vr, value)


def make_dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def format_decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def make_series(vendor, number, values, slope=1, **tags):
    """Return one classic dataset per slice of `values`."""
    datasets = []
    for k, pixels in enumerate(values):
        dataset = make_dataset(
            SOPClassUID=uid.MRImageStorage,
            PatientName="Secret^Name",
            PatientID="SecretID",
            StudyInstanceUID="1.2.3",
            StudyDate="20200102",
            StudyTime="100000",
            SeriesInstanceUID=f"1.2.3.{number}",
            SeriesNumber=number,
            FrameOfReferenceUID="1.2.4",
            Modality="MR",
            Manufacturer=VENDORS[vendor],
            MagneticFieldStrength=3,
            MRAcquisitionType="2D",
            AcquisitionTime=f"10{number:02}00",
            ImageType=["ORIGINAL", "PRIMARY", "OTHER"],
            RepetitionTime=4000,
            EchoTime=70,
            ImageOrientationPatient=format_decimals(AXES[:2]),
            ImagePositionPatient=format_decimals(GRID.to_positions((k, 0, 0))),
            PixelSpacing=list(SPACING[1:]),
            SliceThickness=SPACING[0],
            SpacingBetweenSlices=SPACING[0],
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data(np.rint(pixels / slope).astype(np.uint16), "MONOCHROME2", 16)
        if slope != 1:
            dataset.RescaleSlope, dataset.RescaleIntercept = f"{slope:.6g}", 0
        dataset.update(tags)
        if vendor == "ge":
            add_private_tag(dataset, 0x0021104F, "GEMS_RELA_01", "SS", len(values))
        elif vendor == "philips":
            add_private_tag(dataset, 0x20011018, "Philips Imaging DD 001", "SL", len(values))
            add_private_tag(dataset, 0x20011003, "Philips Imaging DD 001", "FL", 0.0)
        datasets.append(dataset)
    return datasets


def make_t2w_series(vendor, number=1):
    sequence = "RM" if vendor == "ge" else "SE"  # PROPELLER
    return make_series(vendor, number, T2W, ScanningSequence=sequence, EchoTime=110)


def make_dwi_series(vendor, number=2, b_values=B_VALUES, *, directions=True, standard=False):
    """Return a diffusion series. `standard` uses the tags of enhanced files instead of private ones."""
    datasets = []
    for b in b_values:
        axes = [0, 1, 2] if directions and b else [None]
        for axis in axes + [None] * (vendor == "philips" and len(axes) > 1):
            vector = [0.0] * 3 if axis is None else np.eye(3)[axis].tolist()
            # Philips' gain differs by image, and only the scale slope undoes it.
            gain, slope = (1 + b / 1000, 1.25) if vendor == "philips" else (1, 1)
            sequence = {"philips": "SE", "ge": ["EP", "SE"]}.get(vendor, "EP")
            for dataset in make_series(
                vendor, number, simulate_dwi_signal(b, axis) * gain, slope, ScanningSequence=sequence
            ):
                if vendor == "philips":
                    add_private_tag(
                        dataset, 0x2005100E, "Philips MR Imaging DD 001", "FL", 0.01 * gain / slope
                    )
                (_set_standard_diffusion if standard else _DIFFUSION_SETTERS[vendor])(dataset, b, vector)
                datasets.append(dataset)
    return datasets


def make_adc_series(vendor, number=3):
    unit, image_type = {
        "ge": (1e-6, ["DERIVED", "SECONDARY", "PROCESSED"]),
        "philips": (1e-3, ["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED", "ADC", "UNSPECIFIED"]),
    }.get(vendor, (1, ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]))
    name = "Apparent Diffusion Coefficient (mm2/s)" * (vendor == "ge")
    tags = {"ImageType": image_type, "SeriesDescription": name, "AcquisitionTime": "100200"}
    return make_series(vendor, number, ADC * unit, unit, ScanningSequence="EP", DiffusionBValue=800.0, **tags)


def _set_standard_diffusion(dataset, b, vector):
    dataset.DiffusionBValue = float(b)
    dataset.DiffusionDirectionality = "DIRECTIONAL" if any(vector) else "ISOTROPIC" if b else "NONE"
    if any(vector):
        dataset.DiffusionGradientOrientation = vector


def _set_siemens_diffusion(dataset, b, vector):
    add_private_tag(dataset, 0x0019100C, "SIEMENS MR HEADER", "IS", b + 5 * int(vector[1]))
    if any(vector):
        add_private_tag(dataset, 0x0019100E, "SIEMENS MR HEADER", "FD", vector)


def _set_ge_diffusion(dataset, b, vector):
    add_private_tag(dataset, 0x00431039, "GEMS_PARM_01", "IS", [10**9 + b, 8, 0, 0])
    for tag, value in zip((0x001910BB, 0x001910BC, 0x001910BD), vector, strict=True):
        add_private_tag(dataset, tag, "GEMS_ACQU_01", "DS", value)


def _set_philips_diffusion(dataset, b, vector):
    add_private_tag(dataset, 0x20011003, "Philips Imaging DD 001", "FL", float(b))
    for tag, value in zip((0x200510B0, 0x200510B1, 0x200510B2), vector, strict=True):
        add_private_tag(dataset, tag, "Philips MR Imaging DD 001", "FL", value)


def _set_canon_diffusion(dataset, b, vector):
    if b:
        dataset.DiffusionBValue = float(b)
        dataset.ImageComments = f"b={b}({','.join(f'{value:.3f}' for value in vector)})"


def _set_uih_diffusion(dataset, b, vector):
    add_private_tag(dataset, 0x00651009, "Image Private Header", "FD", float(b))
    add_private_tag(dataset, 0x00651037, "Image Private Header", "FD", vector)


_DIFFUSION_SETTERS = {
    "siemens": _set_siemens_diffusion,
    "ge": _set_ge_diffusion,
    "philips": _set_philips_diffusion,
    "canon": _set_canon_diffusion,
    "uih": _set_uih_diffusion,
}
_PER_FRAME_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    "MRDiffusionSequence": ["DiffusionBValue", "DiffusionDirectionality"],
}
_SHARED_GROUPS = {
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness", "SpacingBetweenSlices"],
    "MRTimingAndRelatedParametersSequence": ["RepetitionTime"],
}


def make_enhanced_dataset(datasets):
    """Combine classic datasets into the frames of one Enhanced MR dataset."""

    def make_groups(dataset, layout):
        values = {
            name: {key: dataset.get(key) for key in keys if key in dataset} for name, keys in layout.items()
        }
        return make_dataset(**{name: [make_dataset(**tags)] for name, tags in values.items() if tags})

    combined = deepcopy(datasets[0])
    combined.SOPClassUID, combined.NumberOfFrames = uid.EnhancedMRImageStorage, len(datasets)
    combined.PixelData = b"".join(dataset.PixelData for dataset in datasets)
    combined.EchoPulseSequence = "SPIN"
    combined.EchoPlanarPulseSequence = "YES" if "DiffusionBValue" in combined else "NO"
    combined.SharedFunctionalGroupsSequence = [make_groups(combined, _SHARED_GROUPS)]
    combined.PerFrameFunctionalGroupsSequence = [
        make_groups(dataset, _PER_FRAME_GROUPS) for dataset in datasets
    ]
    for index, (dataset, frame) in enumerate(
        zip(datasets, combined.PerFrameFunctionalGroupsSequence, strict=True)
    ):
        frame.MREchoSequence = [make_dataset(EffectiveEchoTime=float(dataset.EchoTime))]
        frame.MRImageFrameTypeSequence = [make_dataset(FrameType=dataset.ImageType)]
        volume_index, slice_index = divmod(index, SHAPE[0])
        frame.FrameContentSequence = [
            make_dataset(
                FrameAcquisitionDateTime=dataset.StudyDate + dataset.AcquisitionTime,
                InStackPositionNumber=slice_index + 1,
                DimensionIndexValues=[1, slice_index + 1, volume_index + 1],
            )
        ]
        if vector := dataset.get("DiffusionGradientOrientation"):
            direction = make_dataset(DiffusionGradientOrientation=vector)
            frame.MRDiffusionSequence[0].DiffusionGradientDirectionSequence = [direction]
        if 0x2005100E in dataset:
            private_item = make_dataset(
                ImagePositionPatient=format_decimals(np.array(dataset.ImagePositionPatient, float) + 0.75)
            )
            add_private_tag(
                private_item, 0x2005100E, "Philips MR Imaging DD 001", "FL", dataset[0x2005100E].value
            )
            add_private_tag(frame, 0x2005140F, "Philips MR Imaging DD 005", "SQ", [private_item], block=0x14)
    moved_keys = [key for keys in (*_PER_FRAME_GROUPS.values(), *_SHARED_GROUPS.values()) for key in keys]
    for key in (*moved_keys, "EchoTime", "ScanningSequence", "AcquisitionTime", 0x2005100E, 0x20011003):
        combined.pop(key, None)
    return combined


def make_uih_mosaic(datasets):
    """Combine the slices of one volume into the tiles of one image."""
    across = math.ceil(math.sqrt(len(datasets)))
    tiles = np.zeros((math.ceil(len(datasets) / across) * across, *SHAPE[1:]), np.uint16)
    tiles[: len(datasets)] = [dataset.pixel_array for dataset in datasets]
    combined = deepcopy(datasets[0])
    combined.set_pixel_data(
        np.block([list(row) for row in tiles.reshape(-1, across, *SHAPE[1:])]), "MONOCHROME2", 16
    )
    combined.ImageType = [*combined.ImageType, "VFRAME"]
    positions = [make_dataset(ImagePositionPatient=dataset.ImagePositionPatient) for dataset in datasets]
    add_private_tag(combined, 0x00651050, "Image Private Header", "DS", len(datasets))
    add_private_tag(combined, 0x00651051, "Image Private Header", "SQ", positions)
    return combined


def split_volumes(datasets):
    return [datasets[start : start + SHAPE[0]] for start in range(0, len(datasets), SHAPE[0])]


def save_series(directory, *all_series, syntax=uid.ExplicitVRLittleEndian):
    """Number and write the datasets of each series, and return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for datasets in all_series:
        for number, dataset in enumerate(datasets, 1):
            dataset.InstanceNumber, dataset.SOPInstanceUID = number, f"{dataset.SeriesInstanceUID}.{number}"
            dataset.file_meta.TransferSyntaxUID = syntax
            paths.append(directory / f"{dataset.SeriesNumber}-{number:02}.dcm")
            dataset.save_as(paths[-1], enforce_file_format=True)
    return paths
