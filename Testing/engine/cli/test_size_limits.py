"""A process with little memory and CPU time rejects every input that exceeds a size limit."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
from pydicom import encaps, uid

from hypercombiner.io.cohort import MAX_CASES
from hypercombiner.io.dicom.files import MAX_ARCHIVE_BYTES, MAX_FILE_BYTES
from hypercombiner.io.manifest import MAX_TABLE_BYTES
from hypercombiner.io.validation import MAX_VOXELS, check_size
from hypercombiner.utils.filesystem import MAX_STUDY_FILES
from support import cli
from support.simulated_dicom import make_t2w_series, save_series

# 512 MiB and 20 s of CPU time for all commands together, including the imports.
LIMITED_SCRIPT = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
sys.path.append(sys.argv[1])
from support.cli import run_rejected
for command in json.loads(sys.argv[2]):
    print(json.dumps(vars(run_rejected(*command, "--out", "out"))))
"""


def write_nifti_header(path, shape, trailing_bytes=b""):
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2)), np.eye(4)).header
    header.set_data_shape(shape)
    path.write_bytes(gzip.compress(header.binaryblock) + trailing_bytes)


def write_gzip_bomb(path):
    write_nifti_header(path, (2, 2, 2), gzip.compress(bytes(1 << 24)) * 1024)


def write_large_nrrd(path):
    path.write_text("NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n0")


def write_large_mha(path):
    path.write_text("NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n")


def write_large_dicom(path):
    for dataset in (datasets := make_t2w_series("ge")):
        dataset.Rows = dataset.Columns = 60_000
        dataset.PixelData = encaps.encapsulate([bytes(64)])
    save_series(path, datasets, syntax=uid.RLELossless)


def write_archive(path, file_count, declared_size):
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(file_count):
            archive.writestr(entry := zipfile.ZipInfo(f"{number}.dcm"), b"")
            entry.file_size = declared_size


def write_large_manifest(path):
    path.touch()
    os.truncate(path, MAX_TABLE_BYTES + 1)


def write_long_manifest(path):
    path.write_text("case,t2w\n" + "".join(f"c{number},t2w.nii\n" for number in range(MAX_CASES + 1)))


# By file name: the function that writes the input, and the expected fields of its error.
OVERSIZED_INPUTS = {
    "large.nii.gz": (lambda path: write_nifti_header(path, (9000,) * 3), {"limit": MAX_VOXELS}),
    "header-only.nii.gz": (lambda path: write_nifti_header(path, (512, 512, 2048)), {"problem": "truncated"}),
    "bomb.nii.gz": (write_gzip_bomb, {"problem": "corrupt"}),
    "large.nrrd": (write_large_nrrd, {"limit": MAX_VOXELS}),
    "large.mha": (write_large_mha, {"limit": MAX_VOXELS}),
    "large-dicom": (write_large_dicom, {"limit": MAX_VOXELS}),
    "one-file.zip": (lambda path: write_archive(path, 1, 3 << 30), {"limit": MAX_FILE_BYTES}),
    "all-files.zip": (lambda path: write_archive(path, 17, 1 << 30), {"limit": MAX_ARCHIVE_BYTES}),
    "many-files.zip": (lambda path: write_archive(path, MAX_STUDY_FILES + 1, 0), {"limit": MAX_STUDY_FILES}),
    "large.csv": (write_large_manifest, {"limit": MAX_TABLE_BYTES}),
    "long.csv": (write_long_manifest, {"limit": MAX_CASES}),
}


def test_oversized_inputs_are_rejected_within_the_resource_limits(tmp_path):
    pytest.importorskip("resource")
    for name, (write_input, _) in OVERSIZED_INPUTS.items():
        write_input(tmp_path / name)
    commands = [
        ["batch", name] if ".csv" in name else ["segment", "--t2w", name] for name in OVERSIZED_INPUTS
    ]
    output = subprocess.check_output(
        [sys.executable, "-c", LIMITED_SCRIPT, Path(cli.__file__).parents[1], json.dumps(commands)],
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory.
    )
    assert not (tmp_path / "out").exists()
    for name, error in zip(OVERSIZED_INPUTS, map(json.loads, output.splitlines()), strict=True):
        assert error["sources"][0] == name
        assert error.items() >= OVERSIZED_INPUTS[name][1].items()


@pytest.mark.parametrize(
    "size",
    [(1024, 1024, 192), (512, 512, 2000), (440, 440, 1300)],
    ids=["3D T2W", "whole-body CT", "total-body PET"],
)
def test_the_largest_real_scans_are_within_the_limit(size):
    assert check_size(size) is None
