"""`evaluate` and `discover` score an ensemble's training patients with the member that held them out."""

import shutil
from dataclasses import replace

import pytest

from hypercombiner.batch.config import CaseLoader
from hypercombiner.evaluation import outputs
from hypercombiner.evaluation.cohort_selection import ALIAS_USE
from hypercombiner.evaluation.overlap import compute_dice
from hypercombiner.evaluation.report import load_evaluation_report
from hypercombiner.inference.evidence import Evidence
from hypercombiner.inference.runner import Runner
from hypercombiner.io.cases import load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.images import read_image
from hypercombiner.models.metadata import hash_patient_id
from hypercombiner.models.network_models import load_models, save_model, select_held_out_member
from support.cli import read_csv, run_successfully
from support.planted_rules import write_planted_cohort
from support.tiny_models import DEFAULT_RULE_THRESHOLD, MEMBER_PATIENTS, write_calibrated_model

COLUMNS = ("t2w", "adc", "zones", "lesion")
NAMES = (*MEMBER_PATIENTS, "new")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_planted_cohort(tmp_path_factory.mktemp("planted"), lambda t2w, dwi, adc: t2w or adc, 3)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_calibrated_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run_command(cohort, model_directory, tmp_path, monkeypatch):
    """Return a function that runs a command on the cohort under `names`, and returns cases.csv."""
    monkeypatch.setattr(outputs, "render_html", lambda *_: "")

    def run(*arguments, names=NAMES, patients=("", "", ""), columns=COLUMNS, model=model_directory):
        rows = [("case", "patient", *columns)]
        for index, labels in enumerate(zip(names, patients, strict=False)):
            rows.append((*labels, *(f"{cohort}/case-{index:03}/{column}.nii.gz" for column in columns)))
        (manifest := tmp_path / "cohort.csv").write_text("\n".join(map(",".join, rows)))
        options = "--model", model, "--cache", tmp_path / "cache", "--out", tmp_path / arguments[0]
        run_successfully(arguments[0], manifest, *options, *arguments[1:])
        return read_csv(tmp_path / arguments[0] / "cases.csv")

    return run


@pytest.fixture(scope="module")
def compute_expected_dice(cohort, model_directory):
    """Return a function that segments a case with the member that held out `patient`, or the ensemble."""

    def compute(case_index, patient, rule=None):
        runner, entry = Runner(model_directory, "cpu"), read_cohort(cohort)[case_index]
        member = select_held_out_member(runner.models.lesions, [hash_patient_id(patient)])
        runner.models = replace(runner.models, lesions=member or runner.models.lesions)
        runner.read(load_case(replace(entry.files, images={n: entry.files.images[n] for n in COLUMNS[:2]})))
        result, truth = runner.under(rule), read_image(entry.lesions[0].masks["t2w"])
        predicted = result.region.paint(result.labels).resample_labels(truth.grid)
        return pytest.approx(compute_dice(predicted.array, truth.array), abs=1e-6)

    return compute


@pytest.mark.parametrize("rule", [None, "any"])
def test_each_case_gets_the_rule_and_threshold_of_its_member(
    run_command, compute_expected_dice, tmp_path, rule
):
    rows = run_command("evaluate", *(["--rule", rule] if rule else []))
    assert [float(row["dice"]) for row in rows] == [compute_expected_dice(*c, rule) for c in enumerate(NAMES)]
    assert ["held out" in row["message"] for row in rows] == [True, True, False]
    report = load_evaluation_report(tmp_path / "evaluate")
    assert (report.counts["held_out"], report.counts["trained_on"], report.descriptive) == (2, 0, False)
    assert any("out of fold" in note for note in report.notes)
    if not rule:
        score = report.headline.score
        assert (score.label, score.rule.threshold) == ("default rule", DEFAULT_RULE_THRESHOLD)
        assert report.pirads


def test_a_discovery_uses_the_member_in_every_stage(run_command, compute_expected_dice, tmp_path):
    rows = run_command("discover", names=NAMES[:2])
    rule = load_evaluation_report(tmp_path / "discover").headline.score.rule
    assert [float(row["dice"]) for row in rows] == [
        compute_expected_dice(*c, rule) for c in enumerate(NAMES[:2])
    ]


def test_a_renamed_case_does_not_reuse_the_cache_entry_of_another_member(run_command, compute_expected_dice):
    values = [float(run_command("evaluate", names=[name])[0]["dice"]) for name in NAMES]
    assert values == [compute_expected_dice(0, name) for name in NAMES]
    assert len(set(values)) == len(NAMES)


def test_the_dicom_patient_id_selects_the_member(run_command, compute_expected_dice, monkeypatch):
    patient = hash_patient_id(NAMES[1])
    monkeypatch.setattr(CaseLoader, "load_case", lambda _, files: replace(load_case(files), patient=patient))
    (row,) = run_command("evaluate", names=["renamed"])
    assert float(row["dice"]) == compute_expected_dice(0, NAMES[1])


def test_the_member_is_kept_when_the_gpu_runs_out_of_memory(run_command, compute_expected_dice, monkeypatch):
    expected, gather, networks = compute_expected_dice(0, NAMES[0]), Evidence.gather, []

    def fail_once(case, models, *arguments):
        networks.append(type(models.lesions.network).__name__)
        if len(networks) == 1:
            raise RuntimeError("CUDA out of memory")
        return gather(case, models, *arguments)

    monkeypatch.setattr(Evidence, "gather", fail_once)
    assert float(run_command("evaluate", names=NAMES[:1])[0]["dice"]) == expected
    assert networks[-1] == "Combiner"


def test_a_case_that_only_shares_a_patient_with_a_training_case_is_excluded(run_command):
    rows = run_command("evaluate", names=[NAMES[0], "follow-up"], patients=["Jones", "Jones"])
    assert [row["status"] for row in rows] == ["reported", "trained on"]
    assert ALIAS_USE in rows[1]["message"]


def test_a_training_patient_of_the_zone_model_is_excluded_unless_zones_are_given(
    run_command, model_directory, tmp_path
):
    model, anatomy = (
        shutil.copytree(model_directory, tmp_path / "model"),
        load_models(model_directory, "cpu").anatomy,
    )
    card = anatomy.card.model_copy(update={"training_patients": (hash_patient_id(NAMES[0]),)})
    save_model(card, anatomy.network, model / "anatomy.safetensors")
    for columns, status in ((COLUMNS, "reported"), (("t2w", "adc", "lesion"), "trained on")):
        rows = run_command("evaluate", names=NAMES[:2], columns=columns, model=model)
        assert [row["status"] for row in rows] == [status, "reported"]
