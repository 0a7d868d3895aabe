import shutil
import sys

import numpy as np
import pytest

from hypercombiner.cli import main
from hypercombiner.cli.arguments import parse_cohort_config
from hypercombiner.cli.parser import create_parser
from hypercombiner.data.modalities import CLINICAL_VALUES
from hypercombiner.data.volume import Volume
from hypercombiner.errors import InputError, InvalidValueError
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.images import write_image
from hypercombiner.reporting.batch_summary import STALE_RESULTS_NOTE
from support.cli import (
    add_tiny_models,
    assert_error,
    read_csv,
    read_report,
    run_cli,
    run_rejected,
    run_successfully,
)


def test_a_batch_from_an_excel_manifest_continues_after_a_failed_case(phantom_files, tmp_path):
    shutil.copytree(phantom_files, tmp_path / "scans")
    (tmp_path / "cohort.csv").write_text(
        "Case;T2W;DWI;ADC\r\n"
        "missing;scans\\absent.nii.gz;;\r\n"
        ";;;\r\n"
        "=1+1;scans\\t2w.nii.gz;scans\\dwi.nii.gz;scans\\adc.nii.gz\r\n"
        "Müller;scans\\t2w.nii.gz;;\r\n",
        encoding="utf-8-sig",
        newline="",
    )
    result = run_cli("batch", tmp_path / "cohort.csv", "--threshold", "0.6", "--out", out := tmp_path / "out")
    assert result.status == 1
    missing, complete, t2w_only = read_csv(out / "summary.csv")
    assert (missing["status"], complete["status"], t2w_only["status"]) == ("failed", "ok", "ok")
    assert missing["message"] == "<t2w>: no such file or directory"
    assert "absent.nii.gz" in result.stderr
    assert (complete["case"], complete["lesions"]) == ("'=1+1", "2")
    assert (t2w_only["case"], t2w_only["rule"]) == ("Müller", "T2W")
    assert {path.name for path in out.iterdir()} == {"summary.csv", "=1+1", "Müller"}
    assert read_report(out / "=1+1")["rule"]["threshold"] == 0.6


def test_a_directory_of_cases_gives_the_report_of_segment_and_can_be_rerun(phantom_files, tmp_path):
    case = shutil.copytree(phantom_files, tmp_path / "cohort/one")
    for _ in range(2):
        run_successfully("batch", case.parent, "--out", tmp_path / "batch")
    assert len(read_csv(tmp_path / "batch/summary.csv")) == 1
    inputs = [f"--{name}={case / name}.nii.gz" for name in ("t2w", "dwi", "adc", "zones")]
    run_successfully("segment", *inputs, "--out", tmp_path / "single")
    assert (tmp_path / "batch/one/report.json").read_text() == (tmp_path / "single/report.json").read_text()


@pytest.mark.parametrize("error", [MemoryError(), InputError("two patients:\n  ID 123456")])
def test_a_failure_is_recorded_without_patient_ids_and_flags_stale_results(
    run_command, expect_success, tmp_path, monkeypatch, error
):
    def raise_error(*_, **__):
        raise error

    expect_success("batch", tmp_path)
    monkeypatch.setattr("hypercombiner.batch.config.load_case", raise_error)
    assert run_command("batch", tmp_path).status == 1
    (row,) = read_csv(tmp_path / "summary.csv")
    assert row["message"].endswith(STALE_RESULTS_NOTE)
    assert "123456" not in row["message"]


def test_inputs_outside_the_cohort_are_found_by_case_name(
    phantom, phantom_files, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cohort.csv").write_text(f"case,dwi,psa\none,{phantom_files}/dwi.nii.gz,8\ntwo,absent.nii,\n")
    shutil.copy(phantom_files / "zones.nii.gz", "one-zones.nii.gz")
    grid = phantom.case.images["dwi"].grid
    write_image(Volume(np.full(grid.shape, 0.9, np.float32), grid), tmp_path / "one-map.nii.gz")
    command = ["batch", "cohort.csv", "--evidence=mine={case}-map.nii.gz", "--alpha=mine=1", "--out=out"]
    assert_error(run_rejected(*command, "--zones", "one-zones.nii.gz"), InvalidValueError, name="zones")
    assert not (tmp_path / "out").exists()

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(add_tiny_models(*command, "--zones", "{case}-zones.nii.gz")) == 1
    one, two = read_csv(tmp_path / "out/summary.csv")
    assert (one["rule"], one["lesions"], one["highest_confidence"]) == ("mine", "1", "0.9")
    assert two["status"] == "failed"
    assert float(one["psa_density_ng_ml2"]) == pytest.approx(8 / float(one["gland_volume_ml"]), abs=0.001)
    stdout, stderr = capsys.readouterr()
    assert "\r100% |" in stderr
    assert stdout.startswith("one: 1 lesion\n")


def test_batch_has_every_option_of_segment_except_those_of_one_patient():
    (commands,) = create_parser()._subparsers._group_actions
    segment, batch = (
        {action.dest for action in commands.choices[name]._actions} for name in ("segment", "batch")
    )
    assert segment - batch == {"dicom", "point", *CLINICAL_VALUES}


def test_series_and_study_options_become_the_cohorts_overrides():
    args = create_parser().parse_args(["batch", "cohort", "--series=dwi=5,t2w=3", "--study=2", "--out=out"])
    assert parse_cohort_config(args).overrides == CaseFiles(series={"dwi": 5, "t2w": 3}, study=2)
