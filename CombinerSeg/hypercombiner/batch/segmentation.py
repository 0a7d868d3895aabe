"""Segment a case and write its results, alone or as a job of a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hypercombiner.batch.config import CaseLoader
from hypercombiner.batch.resume import write_with_completion_marker
from hypercombiner.data.case import Case
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.reporting.export import require_exportable
from hypercombiner.reporting.results import write_results
from hypercombiner.rules import RuleChoice
from hypercombiner.utils.output_directory import Report, require_inputs_preserved

if TYPE_CHECKING:
    from hypercombiner.inference.runner import Runner


@dataclass(frozen=True)
class Segmenter:
    loader: CaseLoader
    rule: RuleChoice
    exports: tuple[str, ...] = ()
    points: tuple[tuple[float, ...], ...] = ()
    """Additional positions to score, in LPS mm."""

    def segment_files(self, files: CaseFiles, get_runner: Callable[[], "Runner"], directory: Path) -> Report:
        # A zone label map may be a previous result, since every run writes it again.
        zone_masks = files.zones if isinstance(files.zones, tuple) else ()
        require_inputs_preserved([*files.images.values(), *files.evidence.values(), *zone_masks], directory)
        return self.segment_case(self.loader.load_case(files), get_runner, directory)

    def segment_case(self, case: Case, get_runner: Callable[[], "Runner"], directory: Path) -> Report:
        """Write the results to `directory`. `get_runner` may import torch, so the cheap check comes first."""
        require_exportable(case, self.exports)
        runner = get_runner()
        inputs = runner.get_inputs(case)
        rule = runner.resolve_rule(self.rule, case)
        # An image that is present but unusable passes here, and `under` reports the specific cause.
        rule.require_inputs([*dict.fromkeys([*inputs, *case.inputs])])
        runner.read(case)
        return write_results(case, runner.scored(runner.under(rule), self.points), directory, self.exports)


@dataclass(frozen=True)
class SegmentationJob:
    segmenter: Segmenter
    batch_directory: Path
    settings: str
    """The digest of everything that determines a result, except the case's own inputs."""

    def __call__(self, runner: "Runner", case: CohortCase) -> Report:
        def write_case(directory: Path) -> Report:
            return self.segmenter.segment_files(case.files, lambda: runner, directory)

        return write_with_completion_marker(case, self.batch_directory, self.settings, write_case)
