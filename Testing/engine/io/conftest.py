import gc
import itertools
import shutil
import subprocess
import warnings

import nibabel
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid

from hypercombiner.data.volume import Grid, Volume

# The tags that distinguish each sequence type, as Siemens writes them.
PROTOCOLS = {
    "t2w": {"ImageType": ["ORIGINAL", "PRIMARY", "M"], "ScanningSequence": "SE", "EchoTime": 104},
    "dwi": {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"], "ScanningSequence": "EP"},
    "adc": {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"], "ScanningSequence": "EP"},
}


def set_standard_b_value(dataset, b):
    dataset.DiffusionBValue = float(b)


@pytest.fixture(scope="session")
def write_series():
    """Return a function that writes a tiny series and returns its paths.

    A pixel is 100 * series number + b / 100 + slice index + pixel index, so the minimum of a volume
    identifies its source. `edit(dataset, slice_index)` is called just before each file is saved.
    """

    def write_files(
        directory,
        number,
        sequence_type,
        *,
        slices=5,
        b_values=(None,),
        set_b=set_standard_b_value,
        edit=None,
        **tags,
    ):
        directory.mkdir(parents=True, exist_ok=True)
        paths = []
        for b, k in itertools.product(b_values, range(slices)):
            dataset = Dataset()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.update(
                {
                    "SOPClassUID": uid.MRImageStorage,
                    "SOPInstanceUID": f"1.2.3.{number}.{len(paths) + 1}",
                    "PatientName": "Secret^Name",
                    "PatientID": "P1",
                    "StudyInstanceUID": "1.2.3",
                    "StudyDate": "20200102",
                    "SeriesInstanceUID": f"1.2.3.{number}",
                    "SeriesNumber": number,
                    "Modality": "MR",
                    "RepetitionTime": 4000,
                    "EchoTime": 63,
                    "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                    "ImagePositionPatient": [-2, -3, 3 * k],
                    "PixelSpacing": [0.5, 0.75],
                    **PROTOCOLS[sequence_type],
                    **tags,
                }
            )
            pixels = np.arange(24).reshape(4, 6) + 100 * number + (b or 0) // 100 + k
            dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 12, generate_instance_uid=False)
            if b is not None:
                set_b(dataset, b)
            if edit:
                edit(dataset, k)
            paths.append(directory / f"{number}-{len(paths):02}.dcm")
            dataset.save_as(paths[-1], enforce_file_format=True)
        return paths

    return write_files


@pytest.fixture
def small_study(tmp_path, write_series):
    """Write a study to `tmp_path`, and return its paths by modality."""
    return {
        "t2w": write_series(tmp_path, 1, "t2w"),
        "dwi": write_series(tmp_path, 2, "dwi", b_values=(50, 1400)),
        "adc": write_series(tmp_path, 3, "adc"),
    }


@pytest.fixture
def ignore_leaked_resources():
    """Ignore what pydicom's FileSet and highdicom's images leave open, and finalise it within the test."""
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        yield
        gc.collect()


@pytest.fixture(scope="session")
def run_tool():
    """Return a function that runs a third-party program, or skips the test if it is not installed."""

    def run_program(name, *arguments, **options):
        if not shutil.which(name):
            pytest.skip(f"needs {name}: install dcm2niix, dcmtk and libgdcm-tools")
        subprocess.run([name, *map(str, arguments)], check=True, capture_output=True, **options)

    return run_program


@pytest.fixture
def dcm2niix(run_tool, tmp_path_factory):
    """Return a function that converts a directory with dcm2niix to lists of volumes, by series number."""

    def convert_directory(directory):
        output_directory = tmp_path_factory.mktemp("dcm2niix")
        run_tool("dcm2niix", "-f", "%s", "-b", "n", "-p", "n", "-x", "i", "-o", output_directory, directory)
        volumes = {}
        for path in output_directory.glob("*.nii"):
            image = nibabel.load(path)
            affine = np.diag([-1, -1, 1, 1]) @ image.affine[:, [2, 1, 0, 3]]
            arrays = image.get_fdata().T.reshape(-1, *image.shape[2::-1])
            volumes[path.stem] = [Volume(array, Grid(array.shape, affine)) for array in arrays]
        return volumes

    return convert_directory


@pytest.fixture(scope="session")
def assert_volumes_equal():
    """Return a function that compares the values and positions of two volumes, in any voxel order."""

    def assert_same_volume(volume, expected, rtol=1e-6):
        volume, expected = volume.to_canonical(), expected.to_canonical()
        np.testing.assert_allclose(volume.grid.corners, expected.grid.corners, atol=0.01)
        np.testing.assert_allclose(volume.array, expected.array, rtol=rtol)

    return assert_same_volume
