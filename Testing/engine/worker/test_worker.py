import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from hypercombiner.data.modalities import MRI
from hypercombiner.data.volume import Volume
from hypercombiner.errors import FileAccessError, InputError, MissingInputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.inference.result import Result
from hypercombiner.rules import LinearMixture, ZonalRule, preset
from hypercombiner.significance.model import load_classifier
from hypercombiner.worker import handlers
from hypercombiner.worker.client import Request, Worker, WorkerCrashedError
from support.tiny_models import TINY_MODELS, TINY_SIGNIFICANCE

CONFIG = InferenceConfig(TINY_MODELS, "cpu", significance=TINY_SIGNIFICANCE)


class RecordingWorker(Worker):
    def __init__(self, python=sys.executable, **options):
        super().__init__(python, **options)
        self.outcomes, self.steps = [], []

    def submit_call(self, handler, **arguments):
        self.submit(Request(handler, arguments, self.outcomes.append, self.outcomes.append))

    def collect_outcomes(self):
        """Poll until idle, and return the results and errors since the last call."""
        deadline, self.steps = time.monotonic() + 300, []
        while self.is_busy:
            assert time.monotonic() < deadline
            if self.poll() and self.progress:
                self.steps.append(self.progress)
            time.sleep(0.001)
        outcomes, self.outcomes[:] = list(self.outcomes), []
        return outcomes

    def run_call(self, handler, **arguments):
        self.submit_call(handler, **arguments)
        (outcome,) = self.collect_outcomes()
        return outcome


@pytest.fixture(scope="module")
def worker():
    worker = RecordingWorker()
    yield worker
    worker.stop()


@pytest.fixture
def loaded_worker(worker, phantom):
    if not worker.summary:
        worker.run_call(handlers.load_case, case=phantom.case, config=CONFIG)
    return worker


def make_mixture(t2w_weight):
    return ZonalRule.for_both_zones(LinearMixture(MRI, [t2w_weight, 1 - t2w_weight, 0]))


def test_loading_reports_rising_progress_and_leaves_no_image_on_disk(worker, phantom, phantom_evidence):
    summary = worker.run_call(handlers.load_case, case=phantom.case, config=CONFIG)
    fractions = [progress.fraction for progress in worker.steps]
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] <= 1
    assert (worker.summary, worker.progress) == (summary, None)
    assert np.array_equal(summary.region.voxels, phantom_evidence.region.voxels)
    models = phantom_evidence.provenance.models | {"significance": load_classifier(TINY_SIGNIFICANCE).summary}
    assert summary.provenance == replace(phantom_evidence.provenance, models=models)
    assert {file.suffix for file in worker.process.directory.iterdir()} <= {".txt", ".maps"}


def test_results_equal_those_computed_in_process(loaded_worker, phantom_evidence):
    rule = preset("pirads", MRI, 0.4)
    result, expected = loaded_worker.run_call(handlers.apply_rule, rule=rule), phantom_evidence.under(rule)
    assert np.array_equal(result.labels, expected.labels)
    np.testing.assert_allclose(result.probability, expected.probability, atol=1e-4)
    for name in MRI:
        np.testing.assert_allclose(result.evidence[name], expected.evidence[name], atol=1e-4)


def test_only_the_newest_queued_rule_runs_and_it_precedes_other_requests(loaded_worker):
    for weight in np.linspace(0, 1, 50):
        loaded_worker.submit_call(handlers.apply_rule, rule=make_mixture(weight))
        loaded_worker.submit_call(handlers.score_points, points=[(1.0, 2.0, 3.0)])
    assert loaded_worker.get_pending(handlers.apply_rule).arguments["rule"] == make_mixture(1)
    *results, scores = loaded_worker.collect_outcomes()
    assert [result.rule for result in results] == [make_mixture(0), make_mixture(1)]
    assert len(scores) == 1


def test_a_rejected_request_leaves_the_case_loaded(loaded_worker):
    error = loaded_worker.run_call(
        handlers.apply_rule, rule=ZonalRule.for_both_zones(LinearMixture(["pet"], [1]))
    )
    assert isinstance(error, MissingInputError)
    assert error.name == "pet"
    assert type(loaded_worker.run_call(handlers.score_points, points=None)) is InputError
    assert isinstance(loaded_worker.run_call(handlers.apply_rule, rule=make_mixture(0.5)), Result)


def test_an_input_error_in_the_success_callback_reaches_the_failure_callback(loaded_worker):
    error, failures = InputError("The scene rejects the result."), []

    def reject_result(_):
        raise error

    loaded_worker.submit(
        Request(handlers.apply_rule, {"rule": make_mixture(0)}, reject_result, failures.append)
    )
    loaded_worker.collect_outcomes()
    assert failures == [error]


def test_a_failed_load_drops_queued_requests_and_keeps_the_child(worker, phantom, tmp_path):
    worker.submit_call(handlers.load_case, case=phantom.case, config=replace(CONFIG, model=tmp_path))
    worker.submit_call(handlers.apply_rule, rule=make_mixture(0))
    (error,), child = worker.collect_outcomes(), worker.process.child
    assert str(tmp_path) in str(error)
    noise = np.random.default_rng(0).normal(200, 50, phantom.case.grid.shape)
    case = replace(phantom.case, images={"t2w": Volume(noise, phantom.case.grid)})
    error = worker.run_call(handlers.load_case, case=case, config=CONFIG)
    assert isinstance(error, InputError)
    assert not isinstance(error, WorkerCrashedError)
    assert (worker.process.child, worker.summary) == (child, None)


def test_a_crash_is_reported_and_the_next_case_loads(loaded_worker, phantom):
    process = loaded_worker.process
    process.child.kill()
    process.child.wait()
    assert isinstance(loaded_worker.run_call(handlers.apply_rule, rule=make_mixture(0)), WorkerCrashedError)
    assert not process.directory.exists()
    summary = loaded_worker.run_call(handlers.load_case, case=phantom.case, config=CONFIG)
    assert isinstance(summary, CaseSummary)


def test_the_child_exits_and_cleans_up_when_its_parent_is_gone(phantom):
    worker = RecordingWorker()
    worker.submit_call(handlers.load_case, case=phantom.case, config=CONFIG)
    worker.process.requests.close()
    assert worker.process.child.wait(60) == 0
    assert not worker.process.directory.exists()
    worker.stop()


def test_a_non_persistent_child_ends_after_its_request():
    worker = RecordingWorker(persistent=False)
    worker.submit_call(handlers.compute_dce_maps, files=[], study_name="The study")
    process, (error,) = worker.process, worker.collect_outcomes()
    assert error.sources[0] == "The study"
    assert (worker.process, process.is_alive, process.directory.exists()) == (None, False, False)


def test_a_missing_interpreter_is_named(phantom):
    worker = RecordingWorker("no-such-python")
    with pytest.raises(FileAccessError) as raised:
        worker.submit_call(handlers.load_case, case=phantom.case, config=CONFIG)
    assert "no-such-python" in raised.value.sources[0]
    assert not worker.is_busy
