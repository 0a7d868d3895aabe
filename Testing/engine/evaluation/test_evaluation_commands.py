"""`evaluate` and `discover`, from simulated images through the tiny networks to the output files."""

import json
import os
import shutil

import numpy as np
import pytest

from hypercombiner.batch.config import DirectoryInCohortError
from hypercombiner.cli import main
from hypercombiner.data.volume import Volume
from hypercombiner.errors import MissingInputError
from hypercombiner.evaluation import outputs
from hypercombiner.evaluation.case import EvaluationCase
from hypercombiner.evaluation.cohort_selection import EmptyCohortError
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.evaluation.report import ReportFileError, load_evaluation_report
from hypercombiner.inference.runner import Runner
from hypercombiner.io.images import read_image, write_image
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import save_model
from support.cli import read_csv, read_report, run_cli, run_rejected, run_successfully
from support.clusters import start_local_cluster
from support.geometry import reorder_axes
from support.planted_rules import write_planted_cohort
from support.tiny_models import TINY_MODELS

IMAGE_COLUMNS = ("t2w", "dwi", "adc", "zones", "lesion")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_planted_cohort(tmp_path_factory.mktemp("planted"), lambda t2w, dwi, adc: dwi, 13)


@pytest.fixture(scope="module")
def discovery(cohort, tmp_path_factory):
    output = tmp_path_factory.mktemp("discovery")
    run_successfully("discover", cohort, "--inputs", "DWI,adc", "--out", output)
    return output


@pytest.fixture(scope="module")
def trained_model(models, tmp_path_factory):
    """Return a model directory whose lesion card lists a training patient and a validation patient."""
    directory = tmp_path_factory.mktemp("model")
    shutil.copy(TINY_MODELS / "anatomy.safetensors", directory)
    patients = {"training_patients": "ProstateX-0014", "validation_patients": "ProstateX-0003"}
    card = models.lesions.card.model_copy(update={key: (hash_patient_id(patients[key]),) for key in patients})
    save_model(card, models.lesions.network, directory / "lesions.safetensors")
    return directory


@pytest.fixture
def small_cohort(cohort, tmp_path):
    for name in ("case-000", "case-001"):
        shutil.copytree(cohort / name, tmp_path / "small" / name)
    return tmp_path / "small"


@pytest.fixture
def skip_html(monkeypatch):
    monkeypatch.setattr(outputs, "render_html", lambda *_: "")


@pytest.fixture
def format_row(cohort):
    """Return a function that formats a manifest row with the files of one of the cohort's cases."""

    def format_case_row(name, case_index, patient="", grade="", **overrides):
        paths = {column: cohort / f"case-{case_index:03}" / f"{column}.nii.gz" for column in IMAGE_COLUMNS}
        return ",".join(map(str, [name, patient, grade, *(paths | overrides).values()]))

    return format_case_row


def write_manifest(directory, *rows):
    (path := directory / "cohort.csv").write_text(
        "\n".join([f"case,patient,grade,{','.join(IMAGE_COLUMNS)}", *rows])
    )
    return path


def read_statuses(directory):
    return [row["status"] for row in read_csv(directory / "cases.csv")]


def test_the_planted_rule_is_recovered_through_the_networks(discovery):
    report = load_evaluation_report(discovery)
    assert report.headline.score.words == "DWI"
    assert not report.descriptive
    assert set(read_statuses(discovery)) == {"choosing", "reported"}
    assert (discovery / "report.html").read_text(encoding="utf-8").count("data:image/png") == 12 + 6


def test_segment_with_the_selected_rule_reproduces_the_reported_metrics(cohort, discovery, tmp_path):
    row = next(row for row in read_csv(discovery / "cases.csv") if row["dice"])
    case = cohort / row["case"]
    images = [f"--{name}={case / name}.nii.gz" for name in ("t2w", "dwi", "adc", "zones")]
    run_successfully("segment", *images, "--rule", discovery / "rule.json", "--out", tmp_path)
    predicted, truth = read_image(tmp_path / "lesions.nii.gz").array, read_image(case / "lesion.nii.gz").array
    assert compute_dice(predicted, truth) == pytest.approx(float(row["dice"]), abs=1e-6)
    assert predicted.max() == float(row["marked"])


def test_evaluating_a_discovered_rule_excludes_its_selection_set(cohort, discovery, tmp_path, skip_html):
    options = "--inputs", "DWI,adc", "--threshold", 0.3, "--cache", discovery / "cache", "--out", tmp_path
    run_successfully("evaluate", cohort, "--rule", discovery / "rule.json", *options)
    expected = [status.replace("choosing", "trained on") for status in read_statuses(discovery)]
    assert read_statuses(tmp_path) == expected
    assert set(read_report(tmp_path)["problems"].values()) == {"this patient was used to select the rule"}


def test_a_small_cohort_gets_all_426_rules_marked_as_descriptive(small_cohort, tmp_path, skip_html):
    run_successfully("discover", small_cohort, "--metric=ap", "--zone=peripheral", "--out", tmp_path / "out")
    rows = read_csv(tmp_path / "out" / "rules.csv")
    assert len({row["rule"] for row in rows}) == len(rows) == 426
    assert {row["status"] for row in rows} == {"descriptive"}
    ranked = [float(row["peripheral_ap"]) for row in rows if row["contender"] == "True"]
    assert ranked == sorted(ranked, reverse=True)
    assert ranked[0] > 0


def test_a_rerun_repeats_only_unfinished_corrupt_or_changed_cases(
    small_cohort, tmp_path, monkeypatch, skip_html
):
    reads, sweeps, read, match_rules = [], [], Runner.read, EvaluationCase.match_rules

    def interrupt_second_sweep(*arguments):
        sweeps.append(1)
        if len(sweeps) == 2:
            raise KeyboardInterrupt
        return match_rules(*arguments)

    monkeypatch.setattr(Runner, "read", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setattr(EvaluationCase, "match_rules", interrupt_second_sweep)
    output, cache = tmp_path / "out", tmp_path / "out" / "cache"
    command = "discover", small_cohort, "--inputs", "dwi", "--out", output
    assert run_cli(*command).status == 130
    assert list(output.iterdir()) == [cache]
    run_successfully(*command)
    assert (len(reads), len(sweeps)) == (2, 3)
    first_table = (output / "rules.csv").read_bytes()
    if os.name == "posix":
        assert not any(path.stat().st_mode & 0o077 for path in [cache, *cache.iterdir()])

    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:200])
    run_successfully(*command)
    assert (len(reads), (output / "rules.csv").read_bytes()) == (4, first_table)

    shutil.copyfile(small_cohort / "case-000/lesion.nii.gz", small_cohort / "case-001/lesion.nii.gz")
    (cache / "mine.npz").touch()
    run_successfully(*command)
    assert len(reads) == 5
    assert (output / "rules.csv").read_bytes() != first_table
    assert len({path.name[:32] for path in cache.iterdir()} - {"mine.npz"}) == 2
    assert (cache / "mine.npz").exists()


def test_failed_and_training_cases_are_listed_with_the_reason(cohort, format_row, trained_model, tmp_path):
    (corrupt := tmp_path / "Smith.nii.gz").write_text("not an image")
    manifest = write_manifest(
        tmp_path,
        format_row("=good", 0, "<i>"),
        format_row("copy", 0),
        format_row("benign", 1, grade=0, lesion=""),
        format_row("t2w only", 2, dwi="", adc=""),
        format_row("unlabelled", 3, lesion=""),
        format_row("corrupt", 4, lesion=corrupt),
        format_row("renamed", 5, "ProstateX-0014"),
        format_row("ProstateX-0014_2", 6),
    )
    command = "evaluate", manifest, "--model", trained_model, "--out", (output := tmp_path / "out")
    result = run_cli(*command)
    assert result.status == 1
    assert "4 of 8 cases scored, 2 failed, 2 training cases excluded" in result.stdout
    assert read_statuses(output) == ["reported"] * 4 + ["failed"] * 2 + ["trained on"] * 2
    rows = {row["case"]: row for row in read_csv(output / "cases.csv")}
    assert rows["'=good"]["dice"] == rows["copy"]["dice"] != ""
    assert "no true lesion" in rows["benign"]["message"]
    assert "no lesion mask" in rows["unlabelled"]["message"]
    report = load_evaluation_report(output / "report.html")
    assert report.counts["patients"] == 3
    assert list(report.problems) == ["unlabelled", "corrupt", "renamed", "ProstateX-0014_2"]
    assert any("An input is missing in 1 case." in note for note in report.notes)
    assert not any(b"Smith" in path.read_bytes() for path in output.glob("*.*"))

    assert run_cli(*command, "--rule", 51, "--include-trained", "--uncertainty").status == 1
    report = load_evaluation_report(output)
    assert report.problems["t2w only"] == "DWI: the input is missing"
    assert report.descriptive
    assert report.comparison.p_value is None
    assert "2 of the cases trained a model" in report.verdict
    frequency, mask = map(read_image, (output / "uncertainty_copy.nii.gz", cohort / "case-000/lesion.nii.gz"))
    assert np.allclose(frequency.grid.affine, mask.grid.affine)
    assert frequency.array[mask.array > 0].max() > 0.8


def test_cases_are_grouped_by_patient_and_suspect_masks_are_reported(
    cohort, format_row, trained_model, tmp_path, skip_html
):
    mask = read_image(cohort / "case-000/lesion.nii.gz")
    write_image(reorder_axes(mask, (2, 0, 1), (True, False, True)), flipped := tmp_path / "flipped.nrrd")
    write_image(Volume(0 * mask.array, mask.grid), empty := tmp_path / "empty.nrrd")
    corner = 0 * mask.array
    corner[0, :3, :3] = 1
    write_image(Volume(corner, mask.grid), outside := tmp_path / "outside.nrrd")
    dwi_only = {"t2w": "", "adc": ""}
    manifest = write_manifest(
        tmp_path,
        format_row("original", 0, **dwi_only),
        format_row("flipped", 0, lesion=flipped, **dwi_only),
        format_row("10417_1000424", 1, lesion=outside, **dwi_only),
        format_row("10417_1001424", 2, grade=1, lesion=empty, **dwi_only),
        format_row("not outlined", 2, grade=2, lesion=empty, **dwi_only),
        format_row("ProstateX-0014-first", 3, "Jones", **dwi_only),
        format_row("follow-up", 4, "Jones", **dwi_only),
    )
    options = "--model", trained_model, "--threshold", 0.37, "--out", (output := tmp_path / "out")
    assert run_cli("evaluate", manifest, *options).status == 1
    rows, report = read_csv(output / "cases.csv"), load_evaluation_report(output)
    assert read_statuses(output) == ["reported"] * 4 + ["failed"] + ["trained on"] * 2
    assert float(rows[0]["dice"]) == float(rows[1]["dice"]) > 0
    assert "grade 2 but an empty lesion mask" in report.problems["not outlined"]
    assert report.counts["patients"] == 2
    assert any("In 1 case, most of the lesion volume is outside" in note for note in report.notes)


def test_the_report_describes_the_rule_that_was_scored_when_inputs_vary(format_row, tmp_path, skip_html):
    t2w_only = [format_row(f"t2w only {index}", index, dwi="", adc="") for index in (1, 2)]
    manifest, output = write_manifest(tmp_path, format_row("complete", 0), *t2w_only), tmp_path / "out"
    command = "evaluate", manifest, "--cache", tmp_path / "cache", "--out", output

    def run_evaluate(*options):
        status = run_cli(*command, *options).status
        return status, load_evaluation_report(output), read_csv(output / "cases.csv")[0]

    _, report, row_with_all_inputs = run_evaluate()
    assert (report.headline.score.rule.used_inputs, report.inputs) == (("t2w", "dwi", "adc"), ("t2w",))
    assert any("An input is missing in 2 cases." in note for note in report.notes)

    status, report, row_with_t2w = run_evaluate("--inputs", "t2w")
    assert (status, report.headline.score.words) == (0, "T2W")
    assert report.headline.score.reported == report.availability[0].equal.reported
    assert row_with_t2w != row_with_all_inputs

    status, report, _ = run_evaluate("--rule", 51)
    assert (status, report.inputs, report.notes) == (1, ("t2w", "dwi", "adc"), ())

    for options, name in ((["--inputs=t2w,adcc"], "adcc"), (["--rule=51", "--inputs=t2w"], "dwi")):
        error = run_rejected(*command, *options)
        assert (type(error), error.name, error.option) == (MissingInputError, name, "inputs")


def test_a_renamed_study_is_recognised_by_its_dicom_patient_id(study, real_data, trained_model, tmp_path):
    labels = real_data / "studies/labels/ProstateX-0003"
    row = f"new,{study('0003')},{labels}_zones.nii.gz,{labels}_lesion.nii.gz"
    (manifest := tmp_path / "cohort.csv").write_text(f"case,dicom,zones,lesion\n{row}\n")
    error = run_rejected("evaluate", manifest, "--model", trained_model, "--out", tmp_path / "out")
    assert isinstance(error, EmptyCohortError)
    assert (error.failed_count, error.trained_count, error.option) == (0, 1, "include_trained")


def test_a_cache_inside_the_cohort_is_rejected(cohort, tmp_path):
    error = run_rejected("discover", cohort, "--cache", cohort / "cache", "--out", tmp_path)
    assert (type(error), error.option) == (DirectoryInCohortError, "cache_directory")


def test_a_cluster_gives_the_same_results(small_cohort, tmp_path, skip_html):
    command = "discover", small_cohort, "--inputs", "dwi"
    run_successfully(*command, "--out", tmp_path / "local")
    with start_local_cluster(1, tmp_path) as cluster:
        run_successfully(*command, "--scheduler", cluster.scheduler_address, "--out", tmp_path / "cluster")
    assert read_csv(tmp_path / "cluster/rules.csv") == read_csv(tmp_path / "local/rules.csv")


def test_the_help_lists_every_metric(capsys):
    with pytest.raises(SystemExit):
        main(["discover", "--help"])
    assert f": {', '.join(METRICS)} (" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"kind": "segmentation"}, "kind"),
        ({"format_version": 2}, "version"),
        ({"metric": "accuracy"}, "content"),
        ({"rules": [{}]}, "content"),
        ({"inputs": ["pet"]}, "content"),
    ],
)
def test_an_invalid_report_is_rejected(discovery, tmp_path, change, problem):
    (path := tmp_path / "report.json").write_text(json.dumps(read_report(discovery) | change))
    with pytest.raises(ReportFileError) as error:
        load_evaluation_report(tmp_path)
    assert (error.value.problem, error.value.sources) == (problem, (str(path),))
