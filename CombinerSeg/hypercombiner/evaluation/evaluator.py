"""`evaluate` and `discover`: the stages that turn a cohort into a report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from hypercombiner.batch.config import compute_config_digest
from hypercombiner.batch.jobs import CaseFailure, Job, Outcome
from hypercombiner.batch.pool import Pool, open_pool
from hypercombiner.data.modalities import get_display_name
from hypercombiner.errors import InputError
from hypercombiner.evaluation import jobs, outputs
from hypercombiner.evaluation.analysis import CohortAnalysis
from hypercombiner.evaluation.cohort_selection import FAILED, TRAINED, CohortSelection, assign_patient_indices
from hypercombiner.evaluation.config import STAGES, EvaluationConfig
from hypercombiner.evaluation.match_table import LesionMatchTable
from hypercombiner.evaluation.plan import DEFAULT_LABEL, EvaluationPlan
from hypercombiner.evaluation.report import EvaluationReport, read_selection_checksums
from hypercombiner.io.cohort_case import CohortCase
from hypercombiner.io.images import write_image
from hypercombiner.reporting.batch_summary import redact_paths
from hypercombiner.rules import RuleChoice
from hypercombiner.utils.filesystem import create_scratch_directory
from hypercombiner.utils.output_directory import stage_results
from hypercombiner.utils.text import format_count

ENCODING, SCORING, DISTANCES, UNCERTAINTY = STAGES
MAX_PLOTTED_CASES = 6

type StageObserver = Callable[[str, Iterable[Outcome[Any]], int], Iterable[Outcome[Any]]]
"""Receives one of `STAGES`, its outcomes as they arrive, and their number. It must yield the outcomes."""


class StageError(InputError):
    """A failure stopped the whole run. Completed work stays in the cache."""

    stage: str


def run_evaluation(
    config: EvaluationConfig, observe_stage: StageObserver = lambda _, outcomes, __: outcomes
) -> EvaluationReport:
    """Evaluate `config.rule`, or discover a rule, and write the outputs. Failed cases are excluded."""
    if config.cache_directory:
        config.cohort.require_outside(config.cache_directory, jobs.CACHE_OPTION)
    cases = config.cohort.read_cases(config.output_directory)
    with open_pool(config.inference, config.cohort.scheduler) as pool:
        return CohortEvaluator(config, cases, pool, observe_stage).run_stages()


class CohortEvaluator:
    """The state of one run."""

    def __init__(
        self, config: EvaluationConfig, cases: Sequence[CohortCase], pool: Pool, observe_stage: StageObserver
    ) -> None:
        self.config, self.cases, self.pool, self.observe_stage = config, cases, pool, observe_stage
        self.cache = jobs.EvidenceCache(config.cache_directory or config.output_directory / "cache")
        self.selection = CohortSelection([case.name for case in cases])
        self.records: list[jobs.CaseRecord] = []
        """The scored cases, in the order of the match table."""
        self.notes: list[str] = []

    def run_stages(self) -> EvaluationReport:
        directory, kind = self.config.output_directory, "evaluation" if self.config.rule else "discovery"
        with stage_results(directory, kind) as staging, create_scratch_directory(staging.parent) as scratch:
            self._encode_cases()
            cache_keys = {record.cache_key for record in self.selection.included.values()}
            analysis = self._score_rules(self._create_plan(), LesionMatchTable(scratch))
            report = self._build_report(analysis)
            uncertainty = self._estimate_uncertainty(analysis, report, staging)
            case_rows = outputs.build_case_rows(self.selection, self.records, analysis)
            outputs.write_outputs(staging, report, case_rows, uncertainty)
        if not self.config.cache_directory:
            self.cache.prune_entries(cache_keys)
        return report

    def _encode_cases(self) -> None:
        config, checksums = self.config, read_selection_checksums(self.config.rule_file)
        loader = config.cohort.create_loader(config.inference)
        digest = compute_config_digest(config.inference)
        job = jobs.EncodingJob(self.cache, loader, digest, config.include_trained, checksums)
        records = [record for _, record in self._run_job(ENCODING, job, self.cases)]
        self.selection.include_cases(records, include_trained=config.include_trained)

    def _create_plan(self) -> EvaluationPlan:
        """Exclude cases as needed: a discovery needs all inputs, an evaluation only those of its rule."""
        selection, choice, requested = self.selection, self.config.rule, self.config.inputs
        card = next(iter(selection.included.values())).model_card
        assert card
        if requested:
            selection.restrict_inputs(requested)
        if choice:
            selection.require_inputs(lambda case: case.resolve_rule(choice).used_inputs)
        counts, case_count = selection.count_inputs(), len(selection.included)
        inputs = requested or selection.find_common_inputs()
        if choice:
            offered, records = requested or tuple(counts), selection.included.values()
            input_sets = offered, inputs, *(record.inputs for record in records)
            default_rule = next(
                filter(None, (jobs.find_default_rule(card, names) for names in input_sets)), None
            )
            plan = EvaluationPlan.for_evaluation(inputs, card.threshold, choice, offered, default_rule)
            thresholds = {rule.threshold for r in records for rule in r.resolve_candidates(plan) if rule}
            plan = replace(plan, case_thresholds=tuple(sorted(thresholds - set(plan.thresholds))))
        else:
            plan = EvaluationPlan.for_discovery(inputs, card.threshold)
            selection.require_inputs(lambda _: inputs)
        self.notes += [
            f"The {'mixtures' if choice else 'rules'} do not use {get_display_name(name)}, which {count} of "
            f"{case_count} cases have. To include it, specify the inputs explicitly."
            for name, count in counts.items()
            if name not in plan.inputs
        ]
        return plan

    def _score_rules(self, plan: EvaluationPlan, match_table: LesionMatchTable) -> CohortAnalysis:
        included, records, distances = self.selection.included, self.records, {}
        for name, result in self._run_job(SCORING, jobs.SweepJob(self.cache, plan), list(included.values())):
            matches, distances[name] = result
            match_table.add_case(len(records), matches)
            records.append(included[name])
        self.selection.require_cases()
        rules = [record.resolve_candidates(plan) for record in records]
        is_scored = np.array([list(map(bool, row)) for row in rules])
        patients = assign_patient_indices(records)
        analysis = CohortAnalysis(plan, self.config.ranking, match_table, patients, is_scored)
        if plan.given:
            analysis.case_thresholds[:] = [[rule.threshold if rule else 0 for rule in row] for row in rules]
        else:
            job = jobs.DistanceJob(self.cache, plan, analysis.thresholds)
            distances |= self._run_job(DISTANCES, job, list(compress(records, analysis.has_lesion_anywhere)))
        for index, record in enumerate(records):
            if distances[record.name] is not None:
                analysis.distances[index] = distances[record.name]
        return analysis

    def _build_report(self, analysis: CohortAnalysis) -> EvaluationReport:
        excluded, excluded_counts = self.selection.excluded, self.selection.count_excluded()
        selection_set = [] if self.config.rule else compress(self.records, analysis.in_selection_set)
        return analysis.build_report(
            counts={
                "learnt_from": sum(bool(record.prior_use) for record in self.records),
                "held_out": sum(bool(record.held_out_patients) for record in self.records),
                "cases": len(self.cases),
                "failed": excluded_counts[FAILED],
                "trained_on": excluded_counts[TRAINED],
            },
            notes=[*self.notes, *_list_cohort_notes(self.records, analysis)],
            problems={case.name: excluded[case.name][1] for case in self.cases if case.name in excluded},
            models={kind: model for record in self.records for kind, model in record.models.items()},
            chosen_on=sorted(record.image_checksum for record in selection_set),
        )

    def _estimate_uncertainty(
        self, analysis: CohortAnalysis, report: EvaluationReport, directory: Path
    ) -> dict[str, jobs.CaseUncertainty]:
        """Write any requested maps, and return the cases to plot, preferring positive test-set cases."""
        case_names = [record.name for record in self.records]
        order = sorted(zip(~analysis.in_test_set, ~analysis.has_lesion, case_names, strict=True))
        names, plotted = [name for *_, name in order[:MAX_PLOTTED_CASES]], {}
        rule, write_maps = report.headline.score.rule, self.config.write_uncertainty_maps
        choice = self.config.rule or RuleChoice(rule, rule.threshold)
        records = [record for record in self.records if write_maps or record.name in names]
        job = jobs.UncertaintyJob(self.cache, choice, report.seed)
        for name, result in self._run_job(UNCERTAINTY, job, records):
            if write_maps:
                write_image(result.frequency.embed(result.grid), directory / f"uncertainty_{name}.nii.gz")
            if name in names:
                plotted[name] = result
        return {name: plotted[name] for name in names}

    def _run_job[T](self, stage: str, job: Job[T], cases: Sequence[CohortCase]) -> Iterator[tuple[str, T]]:
        """Yield each case's name and result, and exclude the cases that fail.

        A cache error, such as a full disk, stops the run instead, so that it cannot shrink the cohort. So
        does any failure after the patients have been split.
        """
        for outcome in self.observe_stage(stage, self.pool.map_cases(job, cases), len(cases)):
            case = outcome.case
            if not isinstance(outcome, CaseFailure):
                yield case.name, outcome.value
            elif outcome.option == jobs.CACHE_OPTION:
                raise StageError(f"{outcome.message}. Rerun to resume.", stage=stage, option=outcome.option)
            elif stage in (DISTANCES, UNCERTAINTY):
                raise StageError(f"{outcome.message}. Rerun to resume.", stage=stage, sources=(case.name,))
            else:
                self.selection.exclude_case(
                    case.name, redact_paths(outcome.message, case.files, case.lesions)
                )


def _list_cohort_notes(records: Sequence[jobs.CaseRecord], analysis: CohortAnalysis) -> Iterator[str]:
    if count := sum(bool(record.held_out_patients) for record in records):
        yield (
            f"The lesion model was trained on {count} of the {len(records)} cases. Each was "
            "scored out of fold, by the ensemble member that held the patient out. Any default rule or "
            "threshold is that member's. The segment command uses the whole ensemble."
        )
    if (given := analysis.plan.given) and given.choice and given.label == DEFAULT_LABEL:
        rules = {record.resolve_rule(given.choice) for record in records}
        if rules != {given.rule}:
            yield (
                "Each case was scored under the default rule for its own images and network. The rule and "
                "the threshold that this report describes are the whole model's, for one set of images."
            )
    if count := sum(not {*analysis.plan.offered_inputs} <= {*record.usable_inputs} for record in records):
        yield (
            f"An input is missing in {format_count(count, 'case')}. Presets adapt to each case; the mixtures "
            f"are scored on the {format_count(analysis.is_scored[:, 0].sum(), 'case')} with every input."
        )
    if (pirads := analysis.plan.pirads) and (count := np.sum(~analysis.get_scored_cases(pirads))):
        yield f"The preset's metrics and the test omit {format_count(count, 'case')} that it cannot score."
    if count := sum(record.outside_fraction > 0.5 for record in records):
        yield (
            f"In {format_count(count, 'case')}, most of the lesion volume is outside the search region and "
            "counts as missed. Check the masks and zones of the cases that cases.csv identifies."
        )
    if (count := analysis.patients.max() + 1) < len({record.patient for record in records}):
        yield (
            f"Some cases have identical images or the same DICOM or PI-CAI patient ID, so the {len(records)} "
            f"cases count as {format_count(count, 'patient')}. A manifest's patient column overrides the ID, "
            "unless it repeats the case name."
        )
