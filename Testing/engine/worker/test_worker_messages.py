"""Corrupt real messages in both directions. None may raise, or leave either side waiting forever."""

import io
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given

from hypercombiner.errors import InputError, InvalidValueError, MissingInputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.inference.result import Result
from hypercombiner.rules import preset
from hypercombiner.worker import READY, handlers, process
from hypercombiner.worker.client import Request, Worker, WorkerCrashedError
from hypercombiner.worker.messages import (
    CaseLoaded,
    CaseSkipped,
    Progress,
    Response,
    RuleApplied,
    decode_message,
    encode_message,
)
from hypercombiner.worker.server import Server
from support import fuzzing
from support.tiny_models import TINY_MODELS, TINY_SIGNIFICANCE

RULE = preset("pirads", ("t2w", "dwi", "adc"), 0.5)
CONFIG = InferenceConfig(TINY_MODELS, "cpu", significance=TINY_SIGNIFICANCE)


def corrupt_line(line):
    return fuzzing.corrupt_bytes(line.strip()).map(lambda text: text.replace(b"\n", b"") + b"\n")


def send_line(server, line):
    """Return the messages that the server sends in response."""
    server.responses = io.BytesIO()
    server.handle_request(line)
    return list(map(decode_message, server.responses.getvalue().splitlines()))


@pytest.fixture(scope="module")
def session(tmp_path_factory, phantom):
    """Return a server with a loaded case, and each handler's arguments and final message."""
    thread_count, server = torch.get_num_threads(), Server(tmp_path_factory.mktemp("worker"), io.BytesIO())
    case = replace(phantom.case, zones=phantom.zones)
    arguments = {
        handlers.load_case: {"case": case, "config": CONFIG},
        handlers.apply_rule: {"rule": RULE},
        handlers.score_points: {"points": [[1, 2, 3]]},
        handlers.estimate_uncertainty: {"rule": RULE, "labels": phantom.lesions, "seed": 0, "spread": 0.25},
    }
    responses = {call[0]: send_line(server, encode_message(call))[-1] for call in arguments.items()}
    assert list(map(type, responses.values())) == [CaseLoaded, RuleApplied, Response, Response]
    yield SimpleNamespace(server=server, arguments=arguments, responses=responses)
    torch.set_num_threads(thread_count)


def assert_case_is_intact(server, expected_rows):
    assert isinstance(
        send_line(server, encode_message((handlers.apply_rule, {"rule": RULE})))[0], RuleApplied
    )
    assert np.array_equal(server.maps.rows, expected_rows)


@pytest.mark.parametrize("handler", [handlers.apply_rule, handlers.score_points])
def test_a_corrupt_request_gets_one_response_and_leaves_the_case_intact(session, handler):
    expected_rows, response_types = np.array(session.server.maps.rows), set()

    @given(corrupt_line(encode_message((handler, session.arguments[handler]))))
    def send_request(line):
        (response,) = send_line(session.server, line)
        response_types.add(type(response))

    send_request()
    assert {InputError} <= response_types <= {InputError, type(session.responses[handler])}
    assert_case_is_intact(session.server, expected_rows)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("handler", "name"),
    [
        (handlers.score_points, "points"),
        (handlers.estimate_uncertainty, "rule"),
        (handlers.estimate_uncertainty, "labels"),
    ],
)
def test_a_query_with_an_invalid_argument_leaves_the_case_intact(session, handler, name):
    expected_rows = np.array(session.server.maps.rows)

    @given(fuzzing.VALUES)
    def send_request(value):
        line = encode_message((handler, session.arguments[handler] | {name: value}))
        (response,) = send_line(session.server, line)
        assert isinstance(response, InputError | Response)

    send_request()
    assert_case_is_intact(session.server, expected_rows)


def test_no_request_uses_the_previous_case_after_a_failed_load(session, tmp_path):
    server = Server(tmp_path, io.BytesIO())
    server.runner, (load_call, *other_calls) = session.server.runner, session.arguments.items()
    line = encode_message((handlers.load_case, load_call[1] | {"config": replace(CONFIG, model=tmp_path)}))
    assert isinstance(send_line(server, line)[-1], InputError)
    for call in other_calls:
        (error,) = send_line(server, encode_message(call))
        assert (type(error), error.name) == (MissingInputError, "case")


class UnsharedError(InvalidValueError):
    detail: str


def raise_unshared_error(_):
    raise UnsharedError("It is invalid.", name="seed", detail="", option="seed", sources=("a.csv",))


def test_an_error_keeps_its_fields_as_a_type_that_needs_no_import(tmp_path):
    (error,) = send_line(Server(tmp_path, io.BytesIO()), encode_message((raise_unshared_error, {})))
    assert (type(error), error.name, error.option) == (InvalidValueError, "seed", "seed")
    assert str(error) == "a.csv: It is invalid."


class FakePipe(io.RawIOBase):
    def __init__(self):
        self.unread = b"{Python's start-up} may print" + READY

    def fileno(self):
        return -1

    def read(self, _):
        chunk, self.unread = self.unread[:1000], self.unread[1000:]
        return chunk or None


class MockedWorker(Worker):
    """A worker whose child is replaced by `receive_line`. It needs the `mock_child` fixture."""

    def __init__(self, **options):
        super().__init__(sys.executable, **options)
        self.outcomes = []

    def submit_call(self, handler, arguments):
        self.submit(Request(handler, arguments, self.outcomes.append, self.outcomes.append))

    def receive_line(self, line):
        """Return the results and errors that `line` causes."""
        self.outcomes.clear()
        self.process.responses.unread += line
        assert self.poll()
        return list(self.outcomes)


@pytest.fixture
def mock_child(monkeypatch, session, tmp_path):
    """Return the line that announces the session's case. Each new child makes a copy of its maps."""
    loaded, maps_path = session.responses[handlers.load_case], tmp_path / "copy.maps"

    def start_child(*_, **__):
        shutil.copy(loaded.maps_path, maps_path)
        return SimpleNamespace(stdin=io.BytesIO(), stdout=FakePipe(), poll=lambda: None, kill=int, wait=int)

    monkeypatch.setattr(process.subprocess, "Popen", start_child)
    monkeypatch.setattr(process.os, "set_blocking", lambda *_: None)
    return encode_message(replace(loaded, maps_path=maps_path))


@pytest.mark.parametrize(
    ("handler", "expected_type"),
    [(handlers.load_case, CaseSummary), (handlers.apply_rule, Result), (handlers.score_points, list)],
)
def test_any_response_is_either_decoded_or_ends_the_child(session, mock_child, handler, expected_type):
    is_load, outcome_types = handler is handlers.load_case, set()
    valid_line = mock_child if is_load else encode_message(session.responses[handler])

    @example(valid_line)
    @example(encode_message("not a message"))
    @example(encode_message(Path("absent.message")))
    @given(corrupt_line(valid_line))
    def receive_response(line):
        worker = MockedWorker()
        worker.submit_call(handlers.load_case, session.arguments[handlers.load_case])
        directory = worker.process.directory
        if not is_load:
            worker.receive_line(mock_child)
            worker.submit_call(handler, session.arguments[handler])
        (outcome,) = worker.receive_line(line)
        assert not worker.is_busy
        if not isinstance(outcome, expected_type):
            assert (worker.process, directory.exists()) == (None, False)
        outcome_types.add(type(outcome))
        worker.stop()

    receive_response()
    assert outcome_types == {expected_type, WorkerCrashedError}


def test_a_cpu_fallback_announces_the_case_again_before_the_result(session, mock_child, tmp_path):
    worker = MockedWorker()
    worker.submit_call(handlers.load_case, session.arguments[handlers.load_case])
    worker.receive_line(mock_child)
    worker.submit_call(handlers.apply_rule, {"rule": RULE})
    loaded = session.responses[handlers.load_case]
    maps_path = shutil.copy(loaded.maps_path, tmp_path / "cpu.maps")
    (summary,) = worker.receive_line(encode_message(replace(loaded, maps_path=maps_path)))
    assert (summary, worker.is_busy) == (worker.summary, True)
    (result,) = worker.receive_line(encode_message(session.responses[handlers.apply_rule]))
    assert (result.region, worker.is_busy) == (summary.region, False)
    worker.stop()


@pytest.mark.usefixtures("mock_child")
def test_a_cohort_run_reports_progress_and_skipped_cases_until_it_ends():
    worker = MockedWorker(persistent=False)
    worker.submit_call(handlers.run_cohort, {})
    directory, progress = worker.process.directory, Progress("Encoding", 0.5)
    assert worker.receive_line(encode_message(progress) + encode_message(CaseSkipped("a", "b"))) == []
    assert worker.progress == progress
    assert worker.receive_line(encode_message(Response("outcome"), directory)) == ["outcome"]
    assert (worker.skipped_cases, worker.process, directory.exists()) == ({"a": "b"}, None, False)
