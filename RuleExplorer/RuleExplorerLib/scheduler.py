"""Run queries about CombinerSeg's case in a second worker, so that its sliders never wait for them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from CombinerSegLib import dependencies
from CombinerSegLib.background_task import BackgroundTask, Status
from CombinerSegLib.logic import CombinerSegLogic
from hypercombiner.errors import InputError
from hypercombiner.inference.case_summary import CaseSummary
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.worker import handlers

type ModelSummaries = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Query:
    """A call of a worker handler. Queries with the same handler and key have the same result."""

    handler: Callable[..., Any]
    key: Any
    description: str = field(compare=False)
    arguments: Mapping[str, Any] = field(compare=False)
    convert_result: Callable[[Any], Any] = field(default=lambda result: result, compare=False)


class RequestScheduler:
    """Load the case on demand, run one query at a time, and cache each handler's latest result and error."""

    def __init__(self, combiner: CombinerSegLogic) -> None:
        self.combiner = combiner
        self.task = BackgroundTask(persistent=True, crash_advice="Click Resume to restart it.")
        self.task.polled.connect(self._record_error)
        self.stop_status: Status | None = None
        """The reason why no further query runs on this case until `resume_queries`."""
        self._queries: list[Query] = []
        self._running: Query | None = None
        self._results: dict[object, tuple[Query, Any]] = {}
        self._errors: dict[object, tuple[Query, Status]] = {}

    @property
    def status(self) -> Status:
        if self.task.is_running:
            return self.task.status
        errors = (status for query, status in self._errors.values() if query in self._queries)
        return self.stop_status or next(errors, Status())

    def get_latest_result(self, handler: Callable[..., Any]) -> tuple[Any, Any]:
        """Return the key and result of the handler's last successful query, or two Nones."""
        query, result = self._results.get(handler, (None, None))
        return query and query.key, result

    def schedule_queries(self, queries: list[Query]) -> None:
        """Start the first of `queries` that has neither a result nor an error, unless one is running."""
        self._queries = queries
        finished = [query for query, _ in (*self._results.values(), *self._errors.values())]
        pending = [query for query in queries if query not in finished]
        if pending and not (self.task.is_running or self.stop_status):
            try:
                self._submit_query(pending[0])
            except InputError as error:
                self.stop_status = Status.from_error(error)

    def stop_queries(self, status: Status) -> None:
        self.task.cancel()
        self.stop_status = status

    def resume_queries(self) -> None:
        self.stop_status = None
        self._errors.clear()

    def unload_case(self) -> None:
        self.task.worker.unload_case()
        self._results.clear()
        self.resume_queries()

    def _submit_query(self, query: Query) -> None:
        def store_result(result: object) -> None:
            self._results[query.handler] = query, query.convert_result(result)

        self._running = query
        if self.task.worker.summary:
            self.task.submit(query.handler, store_result, query.description, **query.arguments)
        elif dependencies.find_missing_requirements():  # The scene was saved on another computer.
            self.stop_status = Status("Some Python packages are missing. Click Resume to install them.")
        else:
            case, config = self.combiner.read_case(), get_rule_inference_config(self.combiner)
            self.task.submit(handlers.load_case, self._check_models, "Starting", case=case, config=config)

    def _record_error(self) -> None:
        if not (status := self.task.status).is_error:
            return
        if self._running and self.task.worker.summary:
            self._errors[self._running.handler] = self._running, status
        else:  # The case did not load, or the process crashed.
            self.stop_status = status

    def _check_models(self, summary: CaseSummary) -> None:
        """Stop if a model file has been replaced since CombinerSeg's results, as in a reopened scene."""
        expected = self.combiner.results.summary
        if expected and get_checksums(expected.provenance.models) != get_checksums(summary.provenance.models):
            reason = "The model has changed since CombinerSeg computed its results. Click Run in CombinerSeg."
            self.stop_queries(Status.from_error(InputError(reason)))


def get_rule_inference_config(combiner: CombinerSegLogic) -> InferenceConfig:
    """Return CombinerSeg's config without smoothing or its classifier, which rule comparisons do not use."""
    config = combiner.inference_config
    return InferenceConfig(config.model, radiomics=config.radiomics, register=config.register)


def select_rule_models(models: ModelSummaries) -> ModelSummaries:
    """Omit the significance classifier, which only scores the lesions that a rule has detected."""
    return {kind: model for kind, model in models.items() if kind != "significance"}


def get_checksums(models: ModelSummaries) -> dict[str, str]:
    return {kind: model.get("sha256", "") for kind, model in select_rule_models(models).items()}
