import numpy as np
import pytest
from pydicom import Dataset, uid

from hypercombiner.data.modalities import MODALITIES
from hypercombiner.data.volume import Volume
from hypercombiner.errors import MissingInputError
from hypercombiner.io.images import read_image, write_image
from hypercombiner.quantitative.bladder import BLADDER_FLAG
from hypercombiner.quantitative.errors import SuvValueError
from hypercombiner.quantitative.pet import ASSUMED_REGISTERED_NOTE, SUV_CURVE_NOTE
from hypercombiner.reporting.feature_maps import _read_image
from support.cli import assert_error, read_csv, read_report, run_cli, run_rejected, run_successfully
from support.simulated_dce import write_dce_series


@pytest.fixture
def pet_in_bq_per_ml(tmp_path, phantom):
    write_image(Volume(phantom.pet.array * 1800, phantom.pet.grid), path := tmp_path / "activity.nii.gz")
    return path


@pytest.fixture
def pet_without_weight(tmp_path, phantom):
    """Return the simulated PET as DICOM in Bq/mL, for 80 kg and 160 MBq, with no weight in its tags."""
    pet, tracer = phantom.pet.to_canonical(), Dataset()
    tracer.RadionuclideTotalDose = 160e6

    def set_position(dataset, _, slice_index):
        dataset.ImagePositionPatient = pet.grid.to_positions((slice_index, 0, 0)).round(4).tolist()

    tags = {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "Modality": "PT",
        "Units": "BQML",
        "DecayCorrection": "ADMIN",
        "PixelSpacing": pet.grid.spacing[1:].round(4).tolist(),
        "RescaleSlope": 2,
        "RadiopharmaceuticalInformationSequence": [tracer],
    }
    write_dce_series(tmp_path / "pet", [pet.array * 1000], [0], edit=set_position, **tags)
    return tmp_path / "pet"


def test_the_demo_pet_joins_the_default_rule_and_both_reports_explain_it(tmp_path, phantom_files):
    run_successfully("demo", "--out", tmp_path / "demo")
    assert not (tmp_path / "demo/evidence_pet.nii.gz").exists()
    inputs = [f"--{name}={tmp_path}/demo/simulated/{name}.nii.gz" for name in MODALITIES]
    run_successfully("segment", *inputs, "--zones", phantom_files / "zones.nii.gz", "--out", tmp_path)
    report, page = read_report(tmp_path), (tmp_path / "report.html").read_text(encoding="utf-8")
    assert report["rule"]["name"] == "pirads+pet"
    assert SUV_CURVE_NOTE in report["notes"]
    assert [BLADDER_FLAG] in [lesion["flags"] for lesion in report["lesions"]]
    assert all(text in page for text in (SUV_CURVE_NOTE, BLADDER_FLAG, "PET, SUV 0"))
    assert read_image(tmp_path / "evidence_pet.nii.gz").array.max() > 0.95


def test_pet_in_other_units_is_rejected_only_if_the_rule_uses_it(tmp_path, phantom_files, pet_in_bq_per_ml):
    out = tmp_path / "out"
    command = ["segment", "--t2w", phantom_files / "t2w.nii.gz", "--pet", pet_in_bq_per_ml, "--out", out]
    assert_error(error := run_rejected(*command), SuvValueError, problem="too_high")
    assert str(pet_in_bq_per_ml) in error.sources[0]
    assert not out.exists()
    assert error.reason in run_successfully(*command, "--rule", "pirads").stdout


def test_batch_reads_pet_from_a_manifest(tmp_path, phantom, phantom_files, pet_in_bq_per_ml):
    write_image(phantom.pet, tmp_path / "suv.nii.gz")
    zones, manifest = phantom_files / "zones.nii.gz", tmp_path / "cohort.csv"
    manifest.write_text(f"case,pet,zones\nvalid,suv.nii.gz,{zones}\ninvalid,{pet_in_bq_per_ml},{zones}\n")
    assert run_cli("batch", manifest, "--pet-registered", "--out", tmp_path / "out").status == 1
    valid, invalid = read_csv(tmp_path / "out/summary.csv")
    assert (valid["status"], valid["rule"], valid["lesions"]) == ("ok", "PET", "3")
    assert ASSUMED_REGISTERED_NOTE in valid["message"]
    assert "not in SUV" in invalid["message"]
    assert read_image(tmp_path / "out/valid/lesions.nii.gz").grid.shape == phantom.zones.grid.shape


def test_convert_requires_a_missing_weight_as_an_option(tmp_path, phantom, pet_without_weight):
    command = ["convert", pet_without_weight, "--out", tmp_path / "out"]
    assert_error(run_rejected(*command), MissingInputError, option="weight_kg")
    assert "weight 80 kg" in run_successfully(*command, "--weight-kg", 80).stdout
    suv = read_image(tmp_path / "out/pet.nii.gz").embed(phantom.pet.grid)
    np.testing.assert_allclose(suv.array, phantom.pet.array.clip(0), atol=1e-3)


@pytest.mark.usefixtures("pet_without_weight")
def test_batch_requires_a_missing_weight_as_a_manifest_column(tmp_path, phantom_files):
    zones, manifest = phantom_files / "zones.nii.gz", tmp_path / "cohort.csv"
    manifest.write_text(f"case,pet,zones,weight_kg\nwith,pet,{zones},80\nwithout,pet,{zones},\n")
    assert run_cli("batch", manifest, "--out", tmp_path / "out").status == 1
    with_weight, without_weight = read_csv(tmp_path / "out/summary.csv")
    assert (with_weight["status"], with_weight["lesions"]) == ("ok", "3")
    assert without_weight["message"].endswith("(see the manifest column weight_kg)")


def test_feature_maps_read_a_pet_series_in_suv(unpack):
    image, _ = _read_image(next(unpack("reference/suv-objects").rglob("DRO_0_0")) / "PT")
    assert image.array.max() == pytest.approx(4, abs=0.005)
