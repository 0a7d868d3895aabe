"""Unusual paths, and output directories that are in use or not empty."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel
import pytest

from hypercombiner.batch.config import DirectoryInCohortError
from hypercombiner.batch.resume import BatchLockError, lock_batch_directory
from hypercombiner.cli import main
from hypercombiner.io.images import write_image
from hypercombiner.utils import output_directory
from hypercombiner.utils.output_directory import OverwriteError, read_verified_report
from support.cli import add_tiny_models, assert_error
from support.filesystem import make_read_only, snapshot_directory
from support.tiny_cohort import make_case

UNUSUAL_NAME = "résultats d'été 前 [1] 100% {case}"


@pytest.mark.parametrize(
    "command", ["segment", "convert", "batch", "evaluate", "discover", "features", "predict"]
)
def test_unusual_paths_and_read_only_inputs_work_and_user_files_remain(
    expect_success, inputs, tmp_path, command
):
    (tmp_path / UNUSUAL_NAME / "drafts").mkdir(parents=True)
    for name in ("notes.txt", "drafts/report.json", ".hidden", "evidence_mine.nii.gz"):
        (tmp_path / UNUSUAL_NAME / name).write_text("mine")
    before = snapshot_directory(tmp_path)
    with make_read_only(inputs):
        expect_success(command, tmp_path / UNUSUAL_NAME)
    assert read_verified_report(tmp_path / UNUSUAL_NAME / ("p0" if command == "batch" else "."))
    assert snapshot_directory(tmp_path).items() > before.items()
    assert not list(tmp_path.rglob(".hypercombiner*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows arbitrary bytes in a name")
def test_a_name_that_is_not_utf8_works(expect_success, tmp_path):
    (case := tmp_path / "cohort" / os.fsdecode(b"M\xfcller")).mkdir(parents=True)
    for name, suffix in {"t2w": ".nrrd", "adc": ".mha", "zones": ".nii.gz"}.items():
        write_image(make_case(0)[name], case / f"{name}{suffix}")
    expect_success(["batch", case.parent], tmp_path / "out")
    assert read_verified_report(tmp_path / "out" / case.name)["inputs"].keys() == {"t2w", "adc", "zones"}
    expect_success("evaluate", tmp_path / case.name)


@pytest.mark.parametrize("command", ["segment", "convert", "batch", "evaluate", "features"])
def test_a_file_at_the_output_path_is_preserved(expect_rejection, tmp_path, command):
    (out := tmp_path / "out").write_text("mine")
    assert_error(expect_rejection(command, out), output_directory.OutputIsFileError, sources=(str(out),))
    assert snapshot_directory(tmp_path) == {"out": b"mine"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("segment", "report.json"),
        ("segment", "lesions.nii.gz"),
        ("convert", "t2w.nii.gz"),
        ("features", "shape.csv"),
        ("batch", "summary.csv"),
    ],
)
def test_a_user_file_with_the_name_of_a_result_is_preserved(expect_rejection, tmp_path, command, name):
    (tmp_path / name).write_text("mine")
    assert_error(expect_rejection(command, tmp_path), OverwriteError, sources=(str(tmp_path / name),))
    assert snapshot_directory(tmp_path) == {name: b"mine"}


def test_a_modified_result_is_preserved(expect_success, expect_rejection, tmp_path):
    expect_success("segment", tmp_path)
    write_image(make_case(0)["zones"], (zones := tmp_path / "zones.nii.gz").with_suffix(""))
    zones.with_suffix("").replace(zones)
    before = snapshot_directory(tmp_path)
    assert_error(
        expect_rejection("segment", tmp_path, "--zones", zones), OverwriteError, sources=(str(zones),)
    )
    assert snapshot_directory(tmp_path) == before


def test_results_that_were_edited_in_slicer_are_preserved(expect_rejection, tmp_path):
    for text in ("edited", "edited again"):
        with output_directory.stage_results(tmp_path, "segmentation") as directory:
            (directory / "lesions.nii.gz").write_text(text)
            output_directory.write_report(directory, {"kind": "segmentation", "edited_by_hand": True})
    assert_error(expect_rejection("segment", tmp_path), output_directory.EditedResultsError)
    assert (tmp_path / "lesions.nii.gz").read_text() == "edited again"


def test_a_rerun_leaves_no_stale_result(expect_success, tmp_path):
    expect_success("segment", tmp_path)
    dwi = make_case(0)["dwi"]
    write_image(dwi.crop(tuple(slice(0, size - 1) for size in dwi.grid.shape)), tmp_path / "dwi.nii")
    expect_success(["segment", "--dwi", tmp_path / "dwi.nii", "--zones", tmp_path / "zones.nii.gz"], tmp_path)
    assert [path.name for path in tmp_path.glob("evidence*")] == ["evidence_dwi.nii.gz"]
    assert nibabel.load(tmp_path / "lesions.nii.gz").shape == nibabel.load(tmp_path / "dwi.nii").shape
    assert "T2W" in " ".join(read_verified_report(tmp_path)["notes"])


def test_a_previous_result_that_is_now_an_input_is_preserved(
    expect_success, expect_rejection, run_command, tmp_path
):
    expect_success("batch", tmp_path)
    before, rule = snapshot_directory(tmp_path / "p0"), "--alpha=mine=0.5,dwi=0.5"
    error = expect_rejection(
        "segment", tmp_path / "p0", f"--evidence=mine={tmp_path}/p0/probability.nii.gz", rule
    )
    assert_error(error, output_directory.InputOverwriteError)
    result = run_command("batch", tmp_path, f"--evidence=mine={tmp_path}/{{case}}/probability.nii.gz", rule)
    assert result.status == 1
    assert f"{error} (see --out)" in result.stderr
    assert snapshot_directory(tmp_path / "p0") == before


def test_segment_does_not_replace_converted_images(expect_success, expect_rejection, tmp_path):
    expect_success("convert", tmp_path)
    before = snapshot_directory(tmp_path)
    assert_error(expect_rejection("segment", tmp_path), output_directory.ResultKindError)
    assert snapshot_directory(tmp_path) == before


def test_segment_does_not_replace_feature_maps(expect_success, expect_rejection, tmp_path):
    expect_success("features", tmp_path)
    assert_error(expect_rejection("segment", tmp_path), output_directory.ResultKindError)
    assert (tmp_path / "original_firstorder_Mean.nii.gz").exists()


def test_a_batch_cannot_write_inside_its_cohort(expect_rejection, inputs):
    error = expect_rejection(["batch", inputs / "cohort"], inputs / "cohort/results")
    assert_error(error, DirectoryInCohortError, option="output_directory")


def test_the_demo_images_can_be_segmented_into_the_demo_directory(expect_success, tmp_path):
    expect_success("demo", out := tmp_path / UNUSUAL_NAME)
    images = snapshot_directory(out / "simulated")
    expect_success(["segment", "--adc", out / "simulated/adc.nii.gz", "--zones", out / "zones.nii.gz"], out)
    assert snapshot_directory(out / "simulated") == images
    assert len(images) == 4


def test_concurrent_runs_leave_the_complete_results_of_one(expect_success, build_command, tmp_path, capsys):
    rules = ["--rule=15", "--rule=51"]
    for rule in rules:
        expect_success("segment", tmp_path / rule, rule)
    commands = [add_tiny_models(*build_command("segment", tmp_path / "out", rule)) for rule in rules]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):  # First into a new directory, and then into an existing one.
            assert list(pool.map(main, commands)) == [0, 0]
            assert snapshot_directory(tmp_path / "out") in [snapshot_directory(tmp_path / r) for r in rules]
    assert capsys.readouterr().err == ""


def test_a_second_batch_in_a_locked_directory_is_rejected(expect_success, expect_rejection, tmp_path):
    with lock_batch_directory(tmp_path):
        assert_error(expect_rejection("batch", tmp_path), BatchLockError)
    assert not snapshot_directory(tmp_path)
    expect_success("batch", tmp_path)
