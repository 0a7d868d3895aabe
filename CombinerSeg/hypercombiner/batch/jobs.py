"""A job is a function that a pool runs on each case. Its outcome is a value or a one-line error."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hypercombiner.errors import InputError

if TYPE_CHECKING:
    from hypercombiner.inference.config import InferenceConfig
    from hypercombiner.inference.runner import Runner
    from hypercombiner.io.cohort_case import CohortCase

logger = logging.getLogger(__name__)

type Job[T] = Callable[[Runner, CohortCase], T]
"""To run on a cluster, the job and its return value must be picklable."""
type Outcome[T] = CaseSuccess[T] | CaseFailure


@dataclass(frozen=True)
class CaseSuccess[T]:
    case: CohortCase
    value: T


@dataclass(frozen=True)
class CaseFailure:
    case: CohortCase
    message: str
    option: str | None = None
    """The parameter that can resolve the error, as in `InputError`."""


def create_runner(config: InferenceConfig) -> Runner:
    """Load the models. The first call imports torch."""
    from hypercombiner.inference.runner import Runner

    return Runner.from_config(config)


def run_job[T](job: Job[T], runner: Runner, case: CohortCase) -> Outcome[T]:
    """Run `job` on a shallow copy of `runner`, so that no state of one case reaches the next."""
    try:
        return CaseSuccess(case, job(copy.copy(runner), case))
    except Exception as error:  # No failure of one case, including MemoryError, may stop the others.
        logger.debug("Case %s failed.", case.name, exc_info=True)
        return CaseFailure(case, summarize_error(error), getattr(error, "option", None))


def summarize_error(error: BaseException) -> str:
    """Return only the first line of the message, because later lines may list patient identifiers."""
    message = str(error).partition("\n")[0]
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}".rstrip(": ")
