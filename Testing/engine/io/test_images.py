import gzip
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from hypercombiner.data.volume import Grid, Volume
from hypercombiner.errors import (
    FileAccessError,
)
from hypercombiner.io.errors import (
    FileFormatError,
    GeometryError,
)
from hypercombiner.io.images import read_image, write_image
from support.errors import expect_error

VALUES = np.random.default_rng(0).uniform(0, 100, (4, 9, 10)).astype(np.float32)
FORMATS = [(".nii", False), (".nii.gz", True), *[(s, c) for s in (".nrrd", ".mha") for c in (False, True)]]


@st.composite
def generate_affines(draw):
    """Generate oblique or axis-aligned affines, of either handedness."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    axes = (
        Rotation.from_quat(rng.normal(size=4)).as_matrix()
        if draw(st.booleans())
        else rng.permutation(np.eye(3))
    )
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [axes * rng.uniform(0.3, 5, 3) * rng.choice([-1, 1], 3), rng.uniform(-200, 200, 3)]
    )
    return affine


def to_ras_affine(affine):
    return (np.diag([-1, -1, 1, 1]) @ affine)[:, [2, 1, 0, 3]]


def assert_rejected(path, capfd, error_type, *problems):
    """Assert that the error names `path` and one of `problems`, and that no library prints anything."""
    with expect_error(error_type, sources=(str(path),)) as error:
        read_image(path)
    assert not problems or error.value.problem in problems
    assert capfd.readouterr().err == ""


@given(affine=generate_affines(), suffix=st.sampled_from([".nii.gz", ".nii", ".nrrd", ".mha"]))
def test_a_written_image_keeps_its_values_and_position(tmp_path_factory, affine, suffix):
    path, grid = tmp_path_factory.getbasetemp() / f"written{suffix}", Grid(VALUES.shape, affine)
    write_image(Volume(VALUES, grid), path)
    np.testing.assert_array_equal(read_image(path).array, VALUES)
    np.testing.assert_allclose(read_image(path).grid.corners, grid.corners, atol=1e-3)
    if ".nii" in suffix:
        for form in (nibabel.load(path).get_sform(), nibabel.load(path).get_qform()):
            np.testing.assert_allclose(form, to_ras_affine(affine), atol=1e-3)
        np.testing.assert_allclose(Volume.from_sitk(sitk.ReadImage(path)).grid.affine, affine, atol=1e-3)


@given(
    affine=generate_affines(),
    form=st.sampled_from(["qform", "sform"]),
    order=st.sampled_from("<>"),
    dtype=st.sampled_from(["u1", "i2", "u2", "i4", "f4", "f8"]),
)
def test_nifti_reads_as_in_nibabel_and_simpleitk(tmp_path_factory, affine, form, order, dtype):
    image = nibabel.Nifti1Image(VALUES.T, None, nibabel.Nifti1Header(endianness=order), dtype=dtype)
    image.header.set_zooms(Grid(VALUES.shape, affine).spacing[::-1])
    getattr(image, f"set_{form}")(to_ras_affine(affine), code=1)
    nibabel.save(image, path := tmp_path_factory.getbasetemp() / "nibabel.nii.gz")
    volume = read_image(path)
    np.testing.assert_allclose(volume.array, nibabel.load(path).get_fdata().T, atol=1e-4)
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-3)
    np.testing.assert_allclose(
        volume.grid.affine, Volume.from_sitk(sitk.ReadImage(path)).grid.affine, atol=1e-3
    )


def test_every_real_label_reads_as_in_simpleitk(real_data):
    for path in sorted(real_data.glob("studies/labels/*.nii.gz")):
        actual, expected = read_image(path), Volume.from_sitk(sitk.ReadImage(path))
        np.testing.assert_array_equal(actual.array, expected.array)
        np.testing.assert_allclose(actual.grid.corners, expected.grid.corners, atol=0.01)


@pytest.mark.parametrize(("suffix", "compressed"), FORMATS)
@pytest.mark.parametrize("length", [0, 20, 400, 900, -12, -1])
def test_a_truncated_file_is_rejected_without_library_output(tmp_path, capfd, suffix, compressed, length):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES), path := tmp_path / f"a{suffix}", compressed)
    path.write_bytes(path.read_bytes()[:length])
    assert_rejected(path, capfd, FileFormatError, "truncated", "corrupt", "empty")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_corrupt_compressed_data_is_rejected(tmp_path, capfd, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES), path := tmp_path / f"a{suffix}", True)
    data = path.read_bytes()
    path.write_bytes(data[:-300] + bytes(20) + data[-280:])
    assert_rejected(path, capfd, FileFormatError, "corrupt")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize(
    ("image", "problems"),
    [
        (sitk.Image([8, 8], sitk.sitkInt16), ["2d"]),
        (sitk.Image([8, 8, 1], sitk.sitkInt16), ["2d"]),
        (sitk.Image([8, 8, 4], sitk.sitkVectorUInt8, 3), ["pixel_type", "4d"]),
        (sitk.Image([8, 8, 4, 2], sitk.sitkInt16), ["4d"]),
    ],
)
def test_anything_but_one_3d_volume_is_rejected(tmp_path, capfd, suffix, image, problems):
    sitk.WriteImage(image, path := tmp_path / f"a{suffix}")
    assert_rejected(path, capfd, (GeometryError, FileFormatError), *problems)


def test_a_wrong_gzip_checksum_is_rejected(tmp_path, capfd):
    """The stream stays valid and complete, so only the checksum reveals the changed voxel."""
    write_image(Volume(VALUES, Grid(VALUES.shape, np.eye(4))), tmp_path / "a.nii")
    data = bytearray(gzip.compress((tmp_path / "a.nii").read_bytes(), compresslevel=0))
    data[-100] ^= 1
    (path := tmp_path / "a.nii.gz").write_bytes(data)
    assert_rejected(path, capfd, FileFormatError, "corrupt")


@pytest.mark.parametrize(
    "fields",
    [
        {"vox_offset": 0},
        {"bitpix": 0},
        {"scl_slope": 1, "scl_inter": np.nan},
        {"scl_slope": np.inf},
        {"pixdim": [0, -1, -1, -1, 0, 0, 0, 0]},
        {"quatern_d": 1.000001},
    ],
    ids=str,
)
def test_harmless_nifti_header_defects_are_ignored_silently(tmp_path, capfd, caplog, fields):
    image = nibabel.Nifti1Image(VALUES.T, None)
    image.set_qform(to_ras_affine(affine := np.eye(4)[:, [2, 1, 0, 3]]), code=1)
    data = image.to_bytes()
    header = nibabel.Nifti1Header(data[:348])
    for name, value in fields.items():
        header[name] = value
    (path := tmp_path / "a.nii").write_bytes(header.binaryblock + data[348:])
    volume = read_image(path)
    np.testing.assert_array_equal(volume.array, VALUES, strict=True)
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-5)
    assert (capfd.readouterr().err, caplog.text) == ("", "")


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("meter", 1000), ("micron", 0.001), ("unknown", 1)])
def test_nifti_lengths_are_converted_to_millimetres(tmp_path, unit, mm_per_unit):
    affine = np.array([[0, 0, 1, 5], [0, 2, 0, 6], [3, 0, 0, 7], [0, 0, 0, mm_per_unit]])
    image = nibabel.Nifti1Image(VALUES.T, to_ras_affine(affine) / mm_per_unit)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path := tmp_path / "a.nii")
    np.testing.assert_allclose(read_image(path).grid.affine[:3], affine[:3], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_nifti_preserves_the_data_type(tmp_path, dtype):
    write_image(Volume(array := VALUES.astype(dtype), Grid(VALUES.shape, np.eye(4))), tmp_path / "a.nii.gz")
    result = read_image(tmp_path / "a.nii.gz").array
    np.testing.assert_array_equal(result, array.astype("u1") if dtype == "?" else array, strict=True)
    assert result.flags.writeable


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
def test_a_fourth_axis_of_length_one_is_dropped(tmp_path, suffix):
    image = sitk.GetImageFromArray(VALUES)
    image.SetOrigin((1, 2, 3))
    image.SetDirection((0, 1, 0, 1, 0, 0, 0, 0, 1))
    sitk.WriteImage(sitk.JoinSeries([image]), path := tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_image(path).array, VALUES)
    np.testing.assert_allclose(read_image(path).grid.affine, Volume.from_sitk(image).grid.affine, atol=1e-6)


def write_nrrd(path, fields, sizes="10 9 4"):
    header = f"NRRD0004\ntype: float\ndimension: {len(sizes.split())}\nsizes: {sizes}\nendian: little\n"
    path.write_bytes(f"{header}encoding: raw\n{fields}\n\n".encode() + VALUES.tobytes())
    return path


def write_mha(path, fields, sizes="10 9 4"):
    header = f"ObjectType = Image\nNDims = 3\nDimSize = {sizes}\nElementType = MET_FLOAT\n{fields}\n"
    path.write_bytes(f"{header}ElementDataFile = LOCAL\n".encode() + VALUES.tobytes())
    return path


@pytest.mark.parametrize(
    ("sizes", "extra"), [("10 9 4", ""), ("10 9 4 1", " none\nkinds: domain domain domain list")]
)
def test_a_nrrd_in_ras_is_converted_to_lps(tmp_path, sizes, extra):
    fields = "space: right-anterior-superior\nspace origin: (1,2,3)\n"
    fields += f"space directions: (1,0,0) (0,2,0) (0,0,3){extra}"
    volume = read_image(write_nrrd(tmp_path / "a.nrrd", fields, sizes))
    np.testing.assert_array_equal(volume.array, VALUES)
    np.testing.assert_allclose(volume.grid.to_positions([1, 1, 1]), [-2, -4, 6])


def test_a_file_without_an_orientation_is_rejected(tmp_path, capfd):
    nibabel.save(nibabel.Nifti1Image(VALUES, None), tmp_path / "a.nii")
    mirrored = nibabel.Nifti1Image(VALUES, np.eye(4))
    mirrored.set_qform(np.diag([-1, 1, 1, 1]), code=1, update_affine=False)
    nibabel.save(mirrored, tmp_path / "b.nii")
    write_nrrd(tmp_path / "a.nrrd", "spacings: 1 1 3")
    write_nrrd(tmp_path / "b.nrrd", "space: 3D-right-handed\nspace directions: (1,0,0) (0,1,0) (0,0,1)")
    write_mha(tmp_path / "a.mha", "ElementSpacing = 1 1 3")
    for path in tmp_path.iterdir():
        assert_rejected(path, capfd, GeometryError, "orientation")


@pytest.mark.parametrize("third_axis", [(0, 0, 0), (1, 0, 0), (0.5, 0, 1), (0, 0, 1e4), (0, 0, np.nan)])
def test_degenerate_geometry_is_rejected(tmp_path, capfd, third_axis):
    image = nibabel.Nifti1Image(VALUES, None)
    image.header.set_sform(np.column_stack([np.eye(4)[:, :2], [*third_axis, 0], [0, 0, 0, 1]]), code=1)
    nibabel.save(image, tmp_path / "a.nii")
    x, y, z = third_axis
    write_nrrd(tmp_path / "a.nrrd", f"space: LPS\nspace directions: (1,0,0) (0,1,0) ({x},{y},{z})")
    write_mha(tmp_path / "a.mha", f"TransformMatrix = 1 0 0 0 1 0 {x} {y} {z}")
    for path in tmp_path.iterdir():
        # ITK itself fails on some of these, with the same exception as for a corrupt file.
        problems = ["degenerate", "skew"] + ["corrupt"] * (path.suffix != ".nii")
        assert_rejected(path, capfd, (GeometryError, FileFormatError), *problems)


def test_compressed_nifti_is_one_gzip_stream_of_the_uncompressed_file(tmp_path):
    for name in ("a.nii", "a.nii.gz"):
        write_image(Volume(VALUES[:, ::-1], Grid(VALUES.shape, np.eye(4))), tmp_path / name)
    assert zlib.decompress((tmp_path / "a.nii.gz").read_bytes(), 31) == (tmp_path / "a.nii").read_bytes()
    np.testing.assert_array_equal(nibabel.load(tmp_path / "a.nii.gz").dataobj, VALUES[:, ::-1].T)


def test_missing_and_non_image_files_are_rejected(tmp_path, capfd):
    assert_rejected(tmp_path / "a.nii.gz", capfd, FileAccessError)
    assert_rejected(tmp_path, capfd, FileFormatError, "format")
    for name in ("a.png", "a.nii", "a.nrrd", "a.mha"):
        (tmp_path / name).write_text("not an image\n" * 50)
        assert_rejected(tmp_path / name, capfd, FileFormatError, "format" if name == "a.png" else "corrupt")


@pytest.mark.parametrize("name", ["é ü/T2 W.NII.GZ", "ß/a.Nii", "a b/ñ.NRRD", "前立腺/a.Mha"])
def test_spaces_accents_and_capitals_in_a_path_do_not_matter(tmp_path, name):
    (path := tmp_path / name).parent.mkdir()
    write_image(Volume(VALUES, Grid(VALUES.shape, np.eye(4))), path)
    np.testing.assert_array_equal(read_image(path).array, VALUES)


def test_a_compressed_nifti_is_not_confused_with_the_plain_one_beside_it(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES), tmp_path / "a.nii.gz")
    sitk.WriteImage(sitk.GetImageFromArray(VALUES + 1), tmp_path / "a.nii")
    np.testing.assert_array_equal(read_image(tmp_path / "a.nii.gz").array, VALUES)


def test_a_program_with_no_standard_error_reads_through_itk(tmp_path, monkeypatch, capfd):
    def raise_bad_descriptor(_):
        raise OSError(9, "Bad file descriptor")

    write_image(Volume(VALUES, Grid(VALUES.shape, np.eye(4))), path := tmp_path / "a.nrrd")
    with monkeypatch.context() as patch:
        patch.setattr("os.dup", raise_bad_descriptor)
        np.testing.assert_array_equal(read_image(path).array, VALUES)
