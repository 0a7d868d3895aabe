"""Evaluation of a trained network under any rule, with the metrics of `hypercombiner evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import product

import numpy as np
from tqdm import tqdm

from hypercombiner.data.volume import Array
from hypercombiner.errors import MissingInputError
from hypercombiner.evaluation.metrics import RuleOutcome
from hypercombiner.evaluation.resampling import PatientSample
from hypercombiner.models.network_models import read_network_model
from hypercombiner.rules import LinearMixture, Rule, ZonalRule
from hypercombiner_training.data.subjects import Subject, select_with_images
from hypercombiner_training.experiments.table3.config import Row
from hypercombiner_training.segmentation.lesions.plan import LesionPlan
from hypercombiner_training.segmentation.lesions.validation import ValidationCase
from hypercombiner_training.segmentation.rule_sampling import fit_rule, get_default_rule
from hypercombiner_training.segmentation.run import TrainingRun

SIMPLEX_STEPS = 10

type RuleOrVote = Rule | None
"""None is the majority vote."""


class RuleScorer:
    """Evaluates the model of `run`, and caches each outcome."""

    def __init__(self, run: TrainingRun) -> None:
        assert isinstance(run.plan, LesionPlan)
        self.run, self.plan, self.modalities = run, run.plan, run.plan.card.network.modalities
        self._outcomes: dict[tuple[RuleOrVote, tuple[Subject, ...]], RuleOutcome] = {}

    def list_candidates(self, row: Row, number: int) -> Sequence[RuleOrVote]:
        rules, names = self.run.recipe.rules, self.modalities
        if len(names) == 1 or self.plan.card.kind != "lesions":
            return [get_default_rule(names[:1]).peripheral]
        if row.rule == "vote":
            return [None]
        if row.rule == "fitted":
            return [rules.get_fixed_rule(names) or fit_rule(rules.family, number, names)]
        if rules.family == "stacking":
            return rules.list_stacking_rules(names)
        grid = product(range(SIMPLEX_STEPS + 1), repeat=len(names))
        return [LinearMixture(names, np.divide(w, SIMPLEX_STEPS)) for w in grid if sum(w) == SIMPLEX_STEPS]

    def select_rule(self, row: Row, number: int, area: str) -> RuleOrVote:
        """Return the row's candidate with the highest Dice in `area` on the validation patients."""
        if len(candidates := self.list_candidates(row, number)) == 1:
            return candidates[0]
        validation = self.plan.cohort.select_fold(self.run.recipe.split.validation_fold)
        if not (subjects := [s for s in select_with_images(validation, self.modalities) if s.has_lesion]):
            reason = 'rule = "best" needs a validation case with a lesion and all images'
            raise MissingInputError(reason, name="lesion", sources=(str(self.plan.cohort.path),))
        scores = [compute_mean_dice(outcome, area) for outcome in self.evaluate_rules(candidates, subjects)]
        return candidates[int(np.nan_to_num(scores).argmax())]

    def evaluate_rules(self, rules: Sequence[RuleOrVote], subjects: Sequence[Subject]) -> list[RuleOutcome]:
        """Return each rule's outcome. Only one encoded case is in memory at a time."""
        key, run, plan = tuple(subjects), self.run, self.plan
        if new_rules := [rule for rule in rules if (rule, key) not in self._outcomes]:
            path, device = run.model_path, run.options.device
            model = read_network_model(path, device, [type(plan.card)], lambda _: plan.build_network())
            outcomes = []
            for subject in tqdm(subjects, f"Scoring {run.output_directory.name}", leave=False, disable=None):
                case = plan.encode_subject(model.network, subject)
                outcomes.append([_evaluate_case(case, rule, model.card.threshold) for rule in new_rules])
            patients = np.unique([subject.patient for subject in subjects], return_inverse=True)[1]
            for rule, by_case in zip(new_rules, zip(*outcomes, strict=True), strict=True):
                self._outcomes[rule, key] = pool_outcomes(by_case, patients)
        return [self._outcomes[rule, key] for rule in rules]


def pool_outcomes(outcomes: Sequence[RuleOutcome], patients: Array | None = None) -> RuleOutcome:
    """Concatenate the cases of `outcomes`. Each keeps its patient index, unless `patients` is given."""
    if patients is None:
        patients = np.concatenate([outcome.patients for outcome in outcomes])
    return replace(reduce(RuleOutcome.concatenate_with, outcomes), patients=patients)


@cache  # All outcomes of the same patients share their bootstrap resamples.
def get_patient_sample(*patients: int) -> PatientSample:
    return PatientSample(np.array(patients), np.ones(len(patients), bool))


def compute_mean_dice(outcome: RuleOutcome, area: str) -> float:
    return get_patient_sample(*outcome.patients).compute_value(outcome, "dice", area)


def _evaluate_case(case: ValidationCase, rule: RuleOrVote, threshold: float) -> RuleOutcome:
    if rule is None:
        votes = [case.predict_probability(get_default_rule([name])) >= threshold for name in case.inputs]
        probability = (np.mean(votes, axis=0) > 0.5).astype(np.float32)
    else:
        probability = case.predict_probability(ZonalRule.for_both_zones(rule))
    matches = case.ground_truth.match_lesions(probability, [threshold])
    distances = np.array([case.ground_truth.compute_hd95(probability, threshold)])
    return RuleOutcome(matches, np.zeros(1, int), np.zeros(1, int), distances)
