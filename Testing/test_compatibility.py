"""Files that release 0.3.0 wrote still open, and programs that follow its manual still run."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import hypercombiner as hc
from hypercombiner.evaluation.report import load_evaluation_report
from hypercombiner.io.images import read_image
from hypercombiner.utils.output_directory import read_verified_report
from support.cli import read_csv, read_report, run_successfully
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS, TINY_SIGNIFICANCE

IMAGES = {name: f"cohort/case-0/{name}.nii.gz" for name in ("t2w", "dwi", "adc")}
ZONES = Path("cohort/case-0/zones.nii.gz")


@pytest.fixture(autouse=True)
def working_directory(released_files, monkeypatch):
    monkeypatch.chdir(released_files)


@pytest.fixture
def expected():
    return json.loads(Path("models/expected.json").read_bytes())


def segment_case(model=TINY_MODELS, significance=TINY_SIGNIFICANCE, radiomics=None):
    runner = hc.Runner(model, "cpu", radiomics, significance=significance)
    runner.read(hc.load_case(hc.CaseFiles(images=IMAGES, zones=ZONES)))
    return runner.scored(runner.under("any"))


def test_rule_files_load():
    table, mixture = hc.DecisionTable.from_number(119), hc.LinearMixture(["dwi", "adc"], [0.7, 0.3])
    stacking = hc.Stacking(["t2w", "adc"], [4, 6, -5])
    assert hc.load_rule("rules/table-and-mixture.json") == hc.ZonalRule(table, mixture, 0.4)
    assert hc.load_rule("rules/stacking.json") == hc.ZonalRule(stacking, stacking)


def test_a_zone_model_gives_the_same_zones(phantom_evidence, expected):
    assert np.bincount(phantom_evidence.zones.array.ravel()) == pytest.approx(expected["anatomy"], abs=10)


# `full` conditioning runs in bfloat16 on processors that have it.
@pytest.mark.parametrize(("name", "tolerance"), [("full", 2e-3), ("dynunet", 1e-5)])
def test_a_lesion_model_gives_the_same_probabilities(name, tolerance, expected):
    result = segment_case(f"models/{name}.safetensors")
    assert result.probability[::500] == pytest.approx(expected[name], abs=tolerance)


def test_a_radiomics_model_gives_the_same_evidence(expected):
    assert max(expected["radiomics"]) > 0
    evidence = segment_case(radiomics=TINY_RADIOMICS).evidence["radiomics"]
    assert evidence[::100] == pytest.approx(expected["radiomics"], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "path"), [("crf", "models/crf.safetensors"), ("contrast", TINY_SIGNIFICANCE)]
)
def test_a_significance_model_gives_the_same_scores(name, path, expected):
    scores = [lesion.significance for lesion in segment_case(significance=path).lesions]
    assert scores == pytest.approx(expected[name], abs=1e-5)


def test_a_result_directory_is_reproduced_and_replaced():
    stored_report = read_verified_report(Path("results"))
    stored_maps = {path: read_image(path) for path in Path("results").glob("*.nii.gz")}
    inputs = [f"--{name}={path}" for name, path in IMAGES.items()]
    run_successfully("segment", *inputs, "--zones", ZONES, "--out", "results")

    report = read_report("results")
    assert report.keys() >= stored_report.keys()
    assert report["files"].keys() == stored_report["files"].keys()
    for lesion, stored_lesion in zip(report["lesions"], stored_report["lesions"], strict=True):
        assert lesion.keys() >= stored_lesion.keys()
    for path, stored_map in stored_maps.items():
        np.testing.assert_allclose(read_image(path).array, stored_map.array, atol=1e-5)


def test_a_batch_directory_is_continued():
    (stored_row,) = read_csv("batch/summary.csv")
    shutil.copy(
        "cohort/case-1/lesion.nii.gz", "cohort/case-1/lesion_high_grade.nii.gz"
    )  # Batches ignore masks.
    run_successfully("batch", "cohort", "--out", "batch")
    first_row, second_row = read_csv("batch/summary.csv")
    assert list(first_row)[: len(stored_row)] == list(stored_row)
    assert (first_row["lesions"], second_row["status"]) == (stored_row["lesions"], "ok")


def test_a_discovery_report_loads_whole():
    stored = read_report("discovery")
    loaded = load_evaluation_report(Path("discovery/report.json")).model_dump(mode="json")
    assert len(loaded["rules"]) == 426
    assert all(loaded[key] == stored[key] for key in loaded.keys() & stored.keys())
    assert stored.keys() - loaded.keys() <= {"format_version", "files", "software"}


@pytest.mark.bundled_weights
def test_the_python_examples_run_unchanged():
    run_successfully("demo", "--rule", "pirads", bundled_weights=True)
    Path("results").rename("stored-results")
    runpy.run_path("python-example.py")
    assert read_report("results")["lesions"] == read_report("demo")["lesions"] != []


def test_the_feature_map_example_runs_unchanged():
    shutil.copy(IMAGES["t2w"], ".")
    shutil.copy(ZONES, ".")
    runpy.run_path("feature-maps-example.py")
    assert len(list(Path().glob("*_glcm_Contrast.nii.gz"))) == 9
