import base64
import io
import re

import nibabel
import numpy as np
import pytest
from PIL import Image

from hypercombiner.data.modalities import MRI
from hypercombiner.data.phantom import LESIONS
from hypercombiner.io.images import write_image
from hypercombiner.reporting.json_report import DISCLAIMER
from hypercombiner.rules import DecisionTable, ZonalRule, save_rule
from hypercombiner.utils.digest import hash_file
from support.cli import read_report, run_successfully
from support.geometry import LAYOUTS, reorder_axes
from support.tiny_models import TINY_MODELS

MAP_NAMES = ["probability", "lesions", "zones", "evidence_t2w", "evidence_dwi", "evidence_adc"]


def run_segment(case_directory, output_directory, *options):
    inputs = [f"--{name}={case_directory / name}.nii.gz" for name in MRI]
    return run_successfully("segment", *inputs, *options, "--out", output_directory)


@pytest.fixture(scope="module", params=[0, 37], ids=["axial", "permuted and left-handed"])
def out(request, phantom, tmp_path_factory):
    """Return the phantom's output directory. Its parent contains the inputs."""
    directory = tmp_path_factory.mktemp("étude 1")
    for name, image in phantom.case.images.items():
        write_image(reorder_axes(image, *LAYOUTS[request.param]), directory / f"{name}.nii.gz")
    run_segment(directory, directory / "out")
    return directory / "out"


def test_the_maps_have_the_t2w_grid_in_nibabel(out):
    expected_files = {*(f"{name}.nii.gz" for name in MAP_NAMES), "report.json", "report.html"}
    assert {path.name for path in out.iterdir()} == expected_files
    t2w = nibabel.load(out.parent / "t2w.nii.gz")
    for name in MAP_NAMES:
        image = nibabel.load(out / f"{name}.nii.gz")
        assert image.shape == t2w.shape
        assert image.affine == pytest.approx(t2w.affine)


def test_the_report_agrees_with_the_maps(out):
    report, affine = read_report(out), nibabel.load(out / "lesions.nii.gz").affine
    probability, labels, zones, *evidence = (nibabel.load(out / f"{n}.nii.gz").get_fdata() for n in MAP_NAMES)
    assert report["gland_volume_ml"] == pytest.approx(np.count_nonzero(zones) * 0.00075, abs=1e-3)
    assert len(report["lesions"]) == labels.max() == len(LESIONS)
    for lesion in report["lesions"]:
        mask = labels == lesion["label"]
        centre_ras = nibabel.affines.apply_affine(affine, np.argwhere(mask)).mean(axis=0)
        assert lesion["side"] == ("right" if centre_ras[0] > 0 else "left")
        assert lesion["centre_lps_mm"] == pytest.approx(centre_ras * [-1, -1, 1], abs=1e-3)
        assert lesion["confidence"] == pytest.approx(probability[mask].max(), abs=1e-3)
        means = [values[mask].mean() for values in evidence]
        assert list(lesion["evidence"].values()) == pytest.approx(means, abs=1e-3)
        assert 0.4 < lesion["significance"] < 1


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_each_report_names_the_rule_the_model_and_the_inputs_but_no_directory(out, models, name):
    text, sha256 = (out / name).read_text(encoding="utf-8"), hash_file(TINY_MODELS / "lesions.safetensors")
    for expected in ("DWI or ADC", sha256, "adc.nii.gz", DISCLAIMER, models.lesions.card.limits):
        assert expected in text
    assert out.parent.name not in text


def test_the_html_report_has_radiological_orientation_and_overlays_on_the_lesion(out):
    page = (out / "report.html").read_text(encoding="utf-8")
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    section = page.split(": left, peripheral zone")[1].split("</div>")[0]
    layers = [
        Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]*)', section)
    ]
    assert len(layers) == 9
    dwi, heatmap, outlines = layers[3:6]

    def find_posterior_centroid(mask):
        return np.argwhere(mask[len(mask) // 2 :]).mean(axis=0)

    lesion_centroid = find_posterior_centroid(np.array(dwi) > 0.75 * np.max(dwi))
    assert lesion_centroid[1] > 0.6 * dwi.width
    assert find_posterior_centroid(np.array(outlines) == 3) == pytest.approx(lesion_centroid, abs=6)
    assert find_posterior_centroid(np.array(heatmap) > 8) == pytest.approx(lesion_centroid, abs=6)


def test_a_rule_file_keeps_its_threshold_and_its_name_is_escaped(phantom_files, tmp_path):
    table = DecisionTable.from_number(51)
    save_rule(ZonalRule(table, table, 0.8, name="<script>x</script>"), tmp_path / "rule.json")
    run_segment(phantom_files, tmp_path / "out", "--rule", tmp_path / "rule.json")
    report = read_report(tmp_path / "out")
    assert (report["rule"]["words"], report["rule"]["threshold"]) == ("DWI", 0.8)
    assert [entry["used_by_rule"] for entry in report["inputs"].values()] == [False, True, False]
    assert "<script>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.bundled_weights
def test_the_demo_runs_with_the_bundled_models_and_reports_their_limits(tmp_path):
    run_successfully("demo", "--out", tmp_path, bundled_weights=True)
    models = read_report(tmp_path)["models"]
    assert models.keys() == {"anatomy", "lesions", "significance"}
    assert models["lesions"]["limits"]
