"""Compare tag parsing and pixel decoding with pydicom, DCMTK and GDCM."""

import io
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid

from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.dicom.header import read_first_header
from hypercombiner.io.dicom.tags import PIXEL_DATA, read_file_meta
from hypercombiner.io.errors import (
    FileFormatError,
)
from support import simulated_dicom as scanners
from support.errors import expect_error
from support.simulated_dicom import T2W, make_enhanced_dataset, make_t2w_series, save_series

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
LOSSLESS = {
    "jpeg": ("dcmcjpeg", "+e1"),
    "jpeg-predictor-6": ("dcmcjpeg", "+el"),
    "jpeg-fragments": ("dcmcjpeg", "+e1", "+fs", "1"),
    "jpeg-ls": ("dcmcjpls",),
    "jpeg-2000": ("gdcmconv", "--j2k"),
    "rle": ("dcmcrle",),
    "deflated": ("dcmconv", "+td"),
    "big-endian": ("dcmconv", "+tb"),
    "undefined-lengths": ("dcmconv", "+ti", "-e"),
    "no-preamble": ("dcmconv", "+ti", "-F"),
}


def read_t2w(path):
    return load_case(CaseFiles(images={"t2w": path})).images["t2w"].array


def assert_same_tags(tags, dataset):
    assert [tag for tag in tags.elements if tag < PIXEL_DATA] == [
        e.tag for e in dataset if e.tag < PIXEL_DATA
    ]
    for element in dataset:
        if element.VR == "SQ":
            for item, expected_item in zip(tags.get_items(int(element.tag)), element.value, strict=True):
                assert_same_tags(item, expected_item)
        elif element.VR in ("DS", "IS", "US", "UL", "FD") and element.VM:
            expected = np.array(element.value, float).ravel().tolist()
            assert list(tags.get_numbers(int(element.tag), element.VR)) == expected


@pytest.mark.parametrize(
    "name",
    [
        "CT_small",
        "MR_small_implicit",
        "MR_small_bigendian",
        "image_dfl",
        "rtplan",
        "rtstruct",
        "liver_1frame",
        "test-SR",
        "UN_sequence",
        "nested_priv_SQ",
        "examples_overlay",
        "JPEG2000",
        "waveform_ecg",
    ],
)
def test_tags_match_pydicom(name):
    data = (SAMPLES / f"{name}.dcm").read_bytes()
    _, tags = read_file_meta(data)
    tags.parse_elements(len(tags.data), stop_tag=PIXEL_DATA)
    with warnings.catch_warnings(action="ignore"):
        assert_same_tags(tags, pydicom.dcmread(io.BytesIO(data), force=True, stop_before_pixels=True))


@pytest.mark.parametrize("name", ["RLE", "jp2klossless", "jpeg_ls_lossless", "bigendian", "padded"])
def test_pydicoms_samples_decode_to_their_original(name):
    (pixels,) = read_first_header(SAMPLES / f"MR_small_{name}.dcm").pixels.read_frames([0])
    np.testing.assert_array_equal(pixels, pydicom.dcmread(SAMPLES / "MR_small.dcm").pixel_array)


@pytest.mark.parametrize("encoding", LOSSLESS)
@pytest.mark.parametrize("signed", [False, True])
def test_a_copy_in_another_transfer_syntax_reads_the_same(tmp_path, run_tool, encoding, signed):
    values, datasets = T2W - 400 * signed, make_t2w_series("siemens")
    for dataset, pixels in zip(datasets, values, strict=True):
        dataset.set_pixel_data(pixels.astype("i2" if signed else "u2"), "MONOCHROME2", 16 if signed else 12)
    (path,) = save_series(tmp_path, [make_enhanced_dataset(datasets)])
    run_tool(*LOSSLESS[encoding], path, tmp_path / "copy")
    np.testing.assert_array_equal(read_t2w(tmp_path / "copy"), values)


def test_lossy_compression_gets_a_note(tmp_path, run_tool):
    (path,) = save_series(
        tmp_path, [make_enhanced_dataset(scanners.make_series("ge", 1, T2W, BitsStored=12, HighBit=11))]
    )
    run_tool("dcmcjpls", "+en", "+md", "2", path, tmp_path / "copy")
    case = load_case(CaseFiles(images={"t2w": tmp_path / "copy"}))
    assert 0 < np.abs(case.images["t2w"].array - T2W).max() <= 2
    assert "lossy compression" in case.notes[-1]


@pytest.mark.parametrize("encoding", ["jpeg", "jpeg-ls", "jpeg-2000"])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_truncated_compressed_stream_is_rejected(tmp_path, run_tool, capfd, encoding, ending):
    path = save_series(tmp_path, make_t2w_series("siemens"))[2]
    run_tool(*LOSSLESS[encoding], path, path)
    dataset = pydicom.dcmread(path)
    (stream,) = pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1)
    dataset.PixelData = pydicom.encaps.encapsulate([stream[:-40] + ending])
    dataset.save_as(path)
    with expect_error(FileFormatError, path, problem="corrupt", path=str(path)):
        read_t2w(tmp_path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("encoding", ["jpeg", "jpeg-ls", "jpeg-2000"])
@pytest.mark.parametrize("shape", [(4, 4), (8, 10), (40, 40)])
def test_a_compressed_image_of_the_wrong_size_is_rejected(tmp_path, run_tool, encoding, shape):
    (path,) = save_series(tmp_path, [make_enhanced_dataset(make_t2w_series("siemens"))])
    run_tool(*LOSSLESS[encoding], path, path)
    dataset = pydicom.dcmread(path)
    dataset.Rows, dataset.Columns = shape
    dataset.save_as(path)
    with expect_error(FileFormatError, problem="corrupt", path=str(path)):
        read_t2w(path)


def test_an_unsupported_transfer_syntax_is_rejected(tmp_path):
    path = save_series(tmp_path, make_t2w_series("siemens"))[0]
    dataset = pydicom.dcmread(path)
    dataset.compress(uid.RLELossless)
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    dataset.save_as(path)
    with expect_error(FileFormatError, uid.MPEG2MPML, problem="compression", path=str(path)):
        read_t2w(tmp_path)


def test_a_header_longer_than_the_initial_read_is_parsed(tmp_path):
    datasets = make_t2w_series("siemens")
    scanners.add_private_tag(datasets[1], 0x00091001, "Filler", "OB", bytes(2_000_000))
    save_series(tmp_path, datasets)
    np.testing.assert_array_equal(read_t2w(tmp_path), T2W)
