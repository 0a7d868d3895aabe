"""A corrupt file gives a valid result or an InputError, and never another exception.

HYPERCOMBINER_FUZZ=20 runs twenty times as many examples.
"""

import gzip
import os
import struct
import zipfile
from contextlib import suppress

import nibabel
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydicom import uid

from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.images import read_stored, write_image
from support.simulated_dicom import (
    GRID,
    T2W,
    make_dwi_series,
    make_enhanced_dataset,
    make_t2w_series,
    make_uih_mosaic,
    save_series,
    split_volumes,
)

EXAMPLE_MULTIPLIER = int(os.environ.get("HYPERCOMBINER_FUZZ", 1))

BYTE_PATTERNS = [
    *(bytes([byte]) for byte in b"\0\xff\\-09e\x01\x7f\x80"),
    *(b"\xff" * 4, bytes(8), b"SQ", b"UN", b"1e308", b"nan", b"\xfe\xff\0\xe0"),
    *(struct.pack("<f", value) for value in (np.nan, np.inf, 3e38, -1, 1e-40)),
]
changes = st.lists(
    st.tuples(st.integers(0, 2**16 - 1), st.sampled_from(BYTE_PATTERNS)), min_size=1, max_size=3
)


def apply_changes(data, changes, end):
    """Return `data` with byte patterns written at positions within its first `end` bytes."""
    data = bytearray(data)
    for position, pattern in changes:
        start = position * 40_503 % end  # Spreads the positions, since Hypothesis favours small numbers.
        data[start : start + len(pattern)] = pattern
    return bytes(data)


@settings(max_examples=300 * EXAMPLE_MULTIPLIER)
@given(changes=changes, compressed=st.booleans(), qform_only=st.booleans())
def test_nifti_headers(tmp_path_factory, changes, compressed, qform_only):
    write_image(Volume(T2W.astype(np.int16), GRID), path := tmp_path_factory.getbasetemp() / "fuzzed.nii")
    data = path.read_bytes()
    data = apply_changes(data[:254] + bytes(2) + data[256:] if qform_only else data, changes, 348)
    path.write_bytes(gzip.compress(data) if compressed else data)
    with suppress(InputError):
        volume = read_stored(path)
        assert np.isfinite(volume.grid.corners).all()
        if data[:4] == struct.pack("<i", 348):
            header = nibabel.Nifti1Header(data[:348], check=False)
            assert volume.array.shape == header.get_data_shape()[2::-1]
            assert volume.array.dtype in (header.get_data_dtype(), np.float32)


def make_two_b_value_series(vendor, **options):
    return make_dwi_series(vendor, b_values=(0, 800), directions=False, **options)


DWI_WRITERS = {
    "explicit": lambda directory: save_series(directory, make_two_b_value_series("siemens")),
    "implicit": lambda directory: save_series(
        directory, make_two_b_value_series("ge"), syntax=uid.ImplicitVRLittleEndian
    ),
    "enhanced": lambda directory: save_series(
        directory, [make_enhanced_dataset(make_two_b_value_series("philips", standard=True))]
    ),
    "mosaic": lambda directory: save_series(
        directory, [*map(make_uih_mosaic, split_volumes(make_two_b_value_series("uih")))]
    ),
}


@pytest.fixture(scope="module", params=DWI_WRITERS)
def dwi_file(request, tmp_path_factory):
    """Return the path and content of a diffusion file in a study with a valid T2W."""
    save_series(
        directory := tmp_path_factory.mktemp("study"), [make_enhanced_dataset(make_t2w_series("philips"))]
    )
    path = DWI_WRITERS[request.param](directory)[-1]
    return path, path.read_bytes()


@settings(max_examples=40 * EXAMPLE_MULTIPLIER)
@given(changes=changes)
@example(changes=[(357, b"\xfe\xff\0\xe0")])  # Philips' scale slope
def test_dicom_tags(dwi_file, changes):
    path, intact = dwi_file
    path.write_bytes(apply_changes(intact, changes, intact.rindex(b"\xe0\x7f\x10\0")))
    with suppress(InputError):
        np.testing.assert_array_equal(load_case(CaseFiles(path.parent)).images["t2w"].array, T2W)


@pytest.fixture(scope="module")
def zip_file(tmp_path_factory):
    (image,) = save_series(
        directory := tmp_path_factory.mktemp("zip"), [make_enhanced_dataset(make_t2w_series("philips"))]
    )
    with zipfile.ZipFile(path := directory / "study.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(image, image.name)
    return path, path.read_bytes()


@settings(max_examples=100 * EXAMPLE_MULTIPLIER)
@given(changes=changes, at_the_end=st.booleans())
@example(changes=[(30, b"\0")], at_the_end=True)  # a member with no name
def test_zip_files(zip_file, changes, at_the_end):
    path, intact = zip_file
    start = len(intact) - 80 if at_the_end else 0
    path.write_bytes(intact[:start] + apply_changes(intact[start:], changes, 80))
    with suppress(InputError):
        np.testing.assert_array_equal(load_case(CaseFiles(path)).images["t2w"].array, T2W)


cells = st.sampled_from(
    [
        *(
            "",
            "a",
            "b",
            "A",
            "case",
            "t2w.nii",
            "..",
            "/",
            "C:\\x",
            "nul",
            "x" * 300,
            "\0",
            "é\u0301",
            "\ufeff",
        ),
        *("1", "7,5", "1.234", "-1", "1e999", "9" * 5000, "²", "٣", '"', '"a\nb"', "#", "\u2028", " "),
    ]
) | st.text(max_size=4)
columns = st.sampled_from(
    ["t2w", "dicom", "psa", "grade", "dwi_series", "dicom_study", "case", "x", "#x", ""]
)


@settings(max_examples=200 * EXAMPLE_MULTIPLIER)
@given(
    header=st.lists(columns, max_size=3, unique=True),
    rows=st.lists(st.lists(cells, min_size=1, max_size=4), max_size=3),
    delimiter=st.sampled_from(",;\t"),
)
def test_manifests(tmp_path_factory, header, rows, delimiter):
    lines = map(delimiter.join, [["case", *header, "adc"], *rows])
    (path := tmp_path_factory.getbasetemp() / "fuzzed.csv").write_bytes("\n".join(lines).encode())
    with suppress(InputError):
        cases = read_cohort(path)
        assert len({case.name.casefold() for case in cases}) == len(cases)
        for case in cases:
            assert (path.parent / case.name).resolve().parent == path.parent
            assert all(0 <= value < 1e6 for value in case.files.values.values())
