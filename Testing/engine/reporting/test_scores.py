"""The case score, the order of lesions and the uncounted evidence, in every output."""

import re
from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.postprocessing.uncounted_evidence import find_uncounted_evidence
from hypercombiner.reporting.json_report import build_report, sort_lesions
from hypercombiner.reporting.results import render_html_report
from hypercombiner.rules import preset
from hypercombiner.significance import scores
from support.cli import read_csv, read_report, run_successfully
from support.tiny_models import write_calibrated_model


@pytest.fixture(scope="module")
def model_options(tmp_path_factory):
    directory = write_calibrated_model(tmp_path_factory.mktemp("model"), registration="rigid")
    return [f"--model={directory}", "--significance=bundled", "--rule=default", "--register=none"]


def test_unscored_lesions_come_last_in_label_order():
    values = [None, 0.2, 0.0, None, 0.9, 0.2]
    report = {"lesions": [{"label": i, "significance": value} for i, value in enumerate(values, start=1)]}
    assert [lesion["label"] for lesion in sort_lesions(report)] == [5, 2, 6, 3, 1, 4]


def test_the_html_report_sorts_by_significance_and_the_json_report_by_label(phantom, phantom_evidence):
    result = phantom_evidence.under(preset("pirads", phantom.case.inputs))
    result = result.with_scores([scores.Score(p, i / 10) for i, p in enumerate(result.scoring_points)])
    report, labels = build_report(phantom.case, result), list(range(1, len(result.lesions) + 1))
    assert [lesion["label"] for lesion in report["lesions"]] == labels != [1]
    html = render_html_report(report, phantom.case, result)
    assert list(map(int, re.findall(r"<tr><td>(\d+)</td>", html))) == labels[::-1] * 2
    assert list(map(int, re.findall(r"<h3>Lesion (\d+)", html))) == labels[::-1]
    assert (report["case_score"], "Case score" in html) == (None, False)


def test_uncounted_evidence_is_strong_large_and_overlaps_no_lesion(phantom_evidence):
    region = phantom_evidence.region
    positions = region.zones.grid.to_positions(region.get_indices())
    centres = region.gland_sample.mean(axis=0) + np.array([[-14, 0, 0], [14, 0, 0], [0, -12, 0], [0, 12, 0]])
    distances = np.linalg.norm(positions - centres[:, None], axis=2)
    counted, strong, weak, small = distances < np.array([[4], [4], [4], [2]])
    evidence = {"t2w": 0.5 * strong, "adc": 0.9 * (counted | small) + 0.7 * strong + 0.49 * weak}
    labels = np.zeros(len(positions), np.uint16)
    labels[counted.argmax()] = 1
    entries = find_uncounted_evidence(region, labels, evidence, {"warning": strong})
    assert [(entry.input, entry.peak_evidence) for entry in entries] == [("adc", 0.7), ("t2w", 0.5)]
    assert (entries[0].side, entries[0].flags) == ("left", ("warning",))
    assert entries[0].volume_ml == pytest.approx(strong.sum() * region.zones.grid.voxel_ml)
    assert entries[0].centre_lps_mm == pytest.approx(centres[1], abs=1)


def test_applying_a_rule_does_not_compute_the_uncounted_evidence(phantom, phantom_evidence):
    result = phantom_evidence.under(preset("pirads", phantom.case.inputs))
    assert "uncounted_evidence" not in vars(result)
    assert replace(result, labels=np.zeros_like(result.labels)).uncounted_evidence


def test_a_calibrated_models_scores_are_shown_without_confidence(model_options, tmp_path):
    stdout = run_successfully("demo", *model_options, "--out", tmp_path).stdout
    report, html = read_report(tmp_path), (tmp_path / "report.html").read_text("utf-8")
    assert report["lesions"][0].keys() >= {"label", "confidence", "significance"}
    for text in (stdout, html):
        assert f"{report['case_score']:.2f}" in text
        assert "40% T2W + 60% ADC evidence is at least 0.4" in text
        assert "confidence" not in text.lower()
    assert "radiologist-marked" not in html
    assert html.count(report["models"]["lesions"]["sha256"]) == 1


def test_uncounted_evidence_is_listed_when_there_is_no_lesion(model_options, tmp_path):
    stdout = run_successfully("demo", *model_options, "--rule=0", "--out", tmp_path).stdout
    report, html = read_report(tmp_path), (tmp_path / "report.html").read_text("utf-8")
    assert (report["lesions"], report["case_score"] > 0.5) == ([], True)
    assert stdout.count("\nUncounted ") == len(report["uncounted_evidence"]) > 0
    assert all(entry["sector"] in html for entry in report["uncounted_evidence"])


def test_the_batch_summary_ends_with_the_case_score(model_options, phantom_files, tmp_path):
    (manifest := tmp_path / "cohort.csv").write_text(f"case,t2w\none,{phantom_files / 't2w.nii.gz'}\n")
    run_successfully("batch", manifest, *model_options, "--out", tmp_path / "out")
    (row,) = read_csv(tmp_path / "out/summary.csv")
    assert list(row.items())[-1] == ("case_score", str(read_report(tmp_path / "out/one")["case_score"]))
    assert row["rule"] == "T2W evidence is at least 0.4"
