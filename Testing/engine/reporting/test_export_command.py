"""`--export` on the command line, and the absence of patient identifiers from the other outputs."""

import gzip
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from hypercombiner.io.images import read_image, write_image
from support import dicom_export
from support.cli import read_csv, read_report, run_cli, run_rejected, run_successfully
from support.dicom_export import list_validation_errors, run_program, write_series
from support.geometry import move_volume

TILT_DEGREES = (12, -4, 5)
IDENTIFIERS = ["zqx", "jjy", "wvk", dicom_export.UID_ROOT, "19310419", "1931-04-19", "20170923", "2017-09-23"]


@pytest.fixture(scope="module")
def identifiable_study(phantom, tmp_path_factory):
    """Return an oblique study with an identifier in every name. A repeated T2W makes notes mention series."""
    study = tmp_path_factory.mktemp("Zqx cohort") / "case" / "Zqx study"
    images = [("t2w", phantom.case.images["t2w"]), *phantom.case.images.items()]
    for number, (name, image) in enumerate(images, start=1):
        write_series(study / f"Jjy series {number}", move_volume(image, TILT_DEGREES), name, number=number)
    return study


def find_identifiers(output_directory, *logs):
    texts = {f"log {index}": log for index, log in enumerate(logs)}
    for path in output_directory.rglob("*"):
        texts[f"name of {path.name}"] = str(path.relative_to(output_directory))
        if path.name.endswith(".nii.gz"):  # Only the gzip and NIfTI headers: voxels can match by chance.
            data = path.read_bytes()
            texts[path.name] = (data[:10] + gzip.decompress(data)[:352]).decode("latin-1")
        elif path.is_file() and path.suffix != ".dcm":
            texts[path.name] = re.sub(r"base64,[\w+/=]+", "", path.read_text("utf-8"))
    assert {"report.json", "report.html", "lesions.nii.gz"} <= texts.keys()
    return [(name, word) for name, text in texts.items() for word in IDENTIFIERS if word in text.lower()]


def test_the_search_covers_every_identifier_in_the_study():
    for value in (dicom_export.INHERITED_IDENTIFIERS | dicom_export.DROPPED_IDENTIFIERS).values():
        assert any(word in value.lower() for word in IDENTIFIERS)


def test_segment_exports_and_leaks_no_identifier(identifiable_study, phantom, tmp_path, capfd, recwarn):
    for name, image in {"zones": phantom.zones, "pet": phantom.pet}.items():
        write_image(move_volume(image, TILT_DEGREES), tmp_path / f"Zqx {name}.nii.gz")
    inputs = ["--zones", tmp_path / "Zqx zones.nii.gz", "--pet", tmp_path / "Zqx pet.nii.gz", "--psa", 9]
    out = tmp_path / "out"
    result = run_successfully(
        "segment", identifiable_study, *inputs, "--export", "RTSTRUCT, sr", "--out", out
    )
    logs = [result.stdout, result.stderr, *capfd.readouterr(), *(str(warning.message) for warning in recwarn)]
    assert not find_identifiers(out, *logs)

    report = read_report(out)
    assert sorted(report["exports"].values()) == ["rtstruct", "seg", "seg", "sr"]
    # The flagged lesion is the edge of the bladder on PET.
    lesions = {lesion["side"]: lesion for lesion in reversed(report["lesions"]) if not lesion["flags"]}
    assert lesions["left"]["sector"] == "left mid PZpl"
    assert lesions["right"]["sector"] in ("right mid TZa", "right mid AS")
    page = (out / "report.html").read_text("utf-8")
    for lesion in lesions.values():  # The phantom's tumours have an ADC of 680, and an SUV of 14 before blur.
        assert 500 < lesion["adc"]["p10"] < 850
        assert 7 < lesion["suv"]["max"] < 14
        for cell in (lesion["sector"], f"{lesion['adc']['mean']:.0f}", f"{lesion['suv']['max']:.1f}"):
            assert f"<td>{cell}</td>" in page
    assert f"{9 / report['gland_volume_ml']:.3f} ng/mL²" in page


def test_a_batch_exports_from_a_zip_and_leaks_no_identifier(identifiable_study, tmp_path, capfd):
    with zipfile.ZipFile(tmp_path / "Zqx.zip", "w") as archive:
        for path in identifiable_study.rglob("*.dcm"):
            archive.write(path, path.relative_to(identifiable_study))
    incomplete = shutil.copytree(identifiable_study / "Jjy series 2", tmp_path / "Zqx incomplete")
    (incomplete / "07.dcm").unlink()
    (tmp_path / "Zqx.csv").write_text("case,dicom,patient\none,Zqx.zip,Zqx\ntwo,Zqx incomplete,Wvk\n")
    result = run_cli("batch", tmp_path / "Zqx.csv", "--export", "seg", "--out", tmp_path / "out")
    assert [row["status"] for row in read_csv(tmp_path / "out/summary.csv")] == ["ok", "failed"]
    assert str(incomplete) in result.stderr  # Only the terminal shows the path, which the user needs to find.
    logs = [result.stdout, result.stderr.replace(str(incomplete), ""), *capfd.readouterr()]
    assert not find_identifiers(tmp_path / "out", *logs)
    assert not list_validation_errors(tmp_path / "out/one/lesions.seg.dcm")


@pytest.mark.parametrize(
    ("formats", "fields"), [("seg", {"problem": "not_dicom"}), ("seg,stl", {"name": "exports"})]
)
def test_an_impossible_export_is_rejected_before_torch_is_imported(phantom_files, tmp_path, formats, fields):
    command = [
        "segment",
        "--t2w",
        phantom_files / "t2w.nii.gz",
        "--export",
        formats,
        "--out",
        tmp_path / "out",
    ]
    assert vars(run_rejected(*command)).items() >= fields.items()
    script = "import sys, hypercombiner.cli; print(hypercombiner.cli.main(), 'torch' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert process.stdout.split() == ["2", "False"]
    assert not (tmp_path / "out").exists()


def test_the_exports_of_a_real_study_match_its_maps(study, real_data, tmp_path):
    out, labels = tmp_path / "out", real_data / "studies/labels/ProstateX-0000"
    grades = read_image(Path(f"{labels}_lesion.nii.gz"))
    write_image(replace(grades, array=grades.array.clip(0, 1)), tmp_path / "mask.nii")
    inputs = [f"--zones={labels}_zones.nii.gz", f"--evidence=mask={tmp_path}/mask.nii", "--alpha=mask=1"]
    run_successfully("segment", study("0000"), *inputs, "--export", "all", "--out", out)
    # The public archive's patient name and empty study ID cause warnings.
    errors = [error for path in out.glob("*.dcm") for error in list_validation_errors(path)]
    assert not [error for error in errors if "Patient's Name" not in error and "Study ID" not in error]
    run_program("segimage2itkimage", "--inputDICOM", out / "lesions.seg.dcm", "--outputDirectory", tmp_path)
    run_program(
        "paramap2itkimage", "--inputDICOM", out / "probability.pmap.dcm", "--outputDirectory", tmp_path
    )
    arguments = ["--input", out / "contours.rtstruct.dcm", "--fixed", out / "zones.nii.gz"]
    run_program("plastimatch", "convert", *arguments, "--output-prefix", tmp_path)
    grid = sitk.ReadImage(out / "zones.nii.gz")

    def read_voxels(path):
        image = sitk.Resample(sitk.ReadImage(path), grid, interpolator=sitk.sitkNearestNeighbor)
        return sitk.GetArrayFromImage(image)

    first_lesion, zones = read_voxels(out / "lesions.nii.gz") == 1, read_voxels(out / "zones.nii.gz")
    assert first_lesion.any()
    assert np.array_equal(read_voxels(tmp_path / "1.nrrd") > 0, first_lesion)
    assert np.array_equal(read_voxels(tmp_path / "Lesion 1.mha") > 0, first_lesion)
    assert np.array_equal(read_voxels(tmp_path / "Peripheral zone.mha") > 0, zones == 1)
    assert np.array_equal(read_voxels(tmp_path / "pmap.nrrd"), read_voxels(out / "probability.nii.gz"))
