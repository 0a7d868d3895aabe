"""Selection of the default rule, and fitting of the significance score, on out-of-fold evidence."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product

import numpy as np
from sklearn.linear_model import LogisticRegression

from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array
from hypercombiner.evaluation.findings import FindingMatcher
from hypercombiner.inference.fusion import EncodedCase
from hypercombiner.models.defaults import InputDefaults, ScoreCoefficients
from hypercombiner.postprocessing.lesions import label_lesions
from hypercombiner.rules import DEFAULT_RULE_NAME, LinearMixture, ZonalRule, serialize_rule
from hypercombiner.significance.evidence_score import compute_score_features, find_neighbours
from hypercombiner.significance.scores import find_scoring_points
from hypercombiner.utils.text import format_count, format_list
from hypercombiner_training.data.folds import NO_FOLD

MIN_POSITIVE_CASES = 20  # With fewer cancers, a fitted rule would be less reliable than the preset.
ALPHA_STEPS = 5
THRESHOLDS = np.arange(0.1, 0.91, 0.05).round(2).tolist()
SCORE_ITERATIONS = 3
CASE_VOXEL_STRIDE = 7  # The smoothed evidence hardly changes over this many voxels.

type Inputs = tuple[str, ...]


@dataclass(frozen=True)
class HeldOutCase:
    fold: str
    inputs: Inputs
    is_positive: bool
    load: Callable[[], tuple[EncodedCase, FindingMatcher]]
    """Returns the case as encoded by the network that held out its fold. No caller keeps it in memory."""
    apply_offsets: Callable[[str], Hashable]
    """Applies and returns the logit offsets that were selected without a fold. Its own fold's offsets would
    carry the other folds' labels into the defaults that are fitted without them."""


@dataclass(frozen=True)
class FittedDefaults:
    by_fold: dict[str, list[InputDefaults]]
    """The defaults that were fitted without each fold. Those of `NO_FOLD` were fitted on all folds."""
    metrics: dict[str, float]
    """Each fold scored under the rule that was selected without it."""


def fit_defaults(
    cases: Sequence[HeldOutCase], modalities: Inputs, max_false_positives: float, min_volume_ml: float
) -> FittedDefaults:
    """Fit a rule and a score for each set of `modalities` that enough positive cases have."""
    folds = [NO_FOLD, *sorted({case.fold for case in cases})]
    fitted = FittedDefaults({fold: [] for fold in folds}, {})
    for inputs in _list_subsets(modalities):
        subset = [case for case in cases if set(inputs) <= set(case.inputs)]
        positive_folds = [case.fold for case in subset if case.is_positive]
        if len(positive_folds) < MIN_POSITIVE_CASES or len(set(positive_folds)) < 2:
            for defaults in fitted.by_fold.values():
                defaults += _extend_to_dwi(defaults, inputs)
            continue
        rules, case_folds = _list_rules(inputs), np.array([case.fold for case in subset])
        counts = np.stack([_count_detections(case, rules, folds) for case in subset], axis=1)
        by_fold = dict(zip(folds, counts, strict=True))
        selected = {f: _select_rule(by_fold[f][case_folds != f], max_false_positives) for f in folds}
        scores = _fit_scores(subset, inputs, {fold: rules[i] for fold, i in selected.items()}, min_volume_ml)
        for fold, index in selected.items():
            rule = serialize_rule(rules[index])
            fitted.by_fold[fold].append(InputDefaults(inputs=inputs, rule=rule, score=scores[fold]))
        held_out = np.array([by_fold[case.fold][i, selected[case.fold]] for i, case in enumerate(subset)])
        title = f"Default rule for {_format_inputs(inputs)} ({format_count(len(subset), 'case')})"
        names = "lesion sensitivity", "false positives per case", "lesion Dice"
        fitted.metrics.update(
            {f"{title}: {name}": float(v) for name, v in zip(names, _summarise_counts(held_out), strict=True)}
        )
    return fitted


def _list_subsets(modalities: Inputs) -> Iterator[Inputs]:
    return (subset for size in range(len(modalities)) for subset in combinations(modalities, size + 1))


def _format_inputs(inputs: Inputs) -> str:
    return format_list(map(get_display_name, inputs))


def _extend_to_dwi(fitted: Sequence[InputDefaults], inputs: Inputs) -> list[InputDefaults]:
    """Adapt the defaults for `inputs` without DWI, when too few cases have DWI to fit its weight.

    High-b DWI comes from the same acquisition as ADC, so the two share ADC's weight equally.
    """
    others = tuple(name for name in inputs if name != "dwi")
    source = next((defaults for defaults in fitted if defaults.inputs == others), None)
    if source is None or "adc" not in others:
        return []

    def split_adc_weight(weights: Mapping[str, float]) -> dict[str, float]:
        return {name: weights["adc"] / 2 if name in ("dwi", "adc") else weights[name] for name in inputs}

    alpha = split_adc_weight(dict(zip(others, source.rule["peripheral"]["alpha"], strict=True)))
    mixture = LinearMixture(inputs, list(alpha.values()))
    rule = serialize_rule(replace(source.zonal_rule, peripheral=mixture, transition=mixture))
    score = source.score.model_copy(update={"weights": split_adc_weight(source.score.weights)})
    return [InputDefaults(inputs=inputs, rule=rule, score=score)]


def _list_rules(inputs: Inputs) -> list[ZonalRule]:
    """Return every mixture on a grid, at each of `THRESHOLDS` in turn."""
    rules = []
    for steps in product(range(ALPHA_STEPS + 1), repeat=len(inputs)):
        if sum(steps) == ALPHA_STEPS:
            mixture = LinearMixture(inputs, [step / ALPHA_STEPS for step in steps])
            rules += [ZonalRule(mixture, mixture, threshold, DEFAULT_RULE_NAME) for threshold in THRESHOLDS]
    return rules


def _count_detections(case: HeldOutCase, rules: Sequence[ZonalRule], folds: Sequence[str]) -> Array:
    """Return (fold, rule, 4): the numbers of significant findings, hits and false positives, and Dice."""
    encoded, matcher = case.load()

    @cache
    def count_under_offsets(_: Hashable) -> list[list[float]]:
        return [
            [len(m.hit_confidences), int(np.count_nonzero(m.hit_confidences)), len(m.false_positives), m.dice]
            for probability in encoded.predict_probabilities(rules[:: len(THRESHOLDS)])
            for m in matcher.match_findings(probability, THRESHOLDS)
        ]

    return np.array([count_under_offsets(case.apply_offsets(fold)) for fold in folds])


def _summarise_counts(counts: Array) -> tuple[Array, Array, Array]:
    """Reduce the axis of cases to sensitivity, false positives per case, and Dice of the positive cases."""
    findings, hits, false_positives, dice = np.moveaxis(counts, -1, 0)
    mean_dice = np.where(findings > 0, dice, 0).sum(0) / (findings > 0).sum(0)
    return hits.sum(0) / findings.sum(0), false_positives.mean(0), mean_dice


def _select_rule(counts: Array, max_false_positives: float) -> int:
    """Return the rule of highest sensitivity plus Dice, among those with few enough false positives."""
    sensitivity, false_positives, dice = _summarise_counts(counts)
    is_allowed = false_positives <= max(max_false_positives, false_positives.min())
    return int(np.where(is_allowed, sensitivity + dice, -1).argmax())


def _fit_scores(
    cases: Sequence[HeldOutCase], inputs: Inputs, rules: dict[str, ZonalRule], min_volume_ml: float
) -> dict[str, ScoreCoefficients]:
    """Fit a score without each fold, on the lesions that its entry in `rules` outlines in the others."""
    lesions: dict[str, list[tuple[Array, bool]]] = {fold: [] for fold in rules}
    case_features: dict[str, list[tuple[Array, bool]]] = {fold: [] for fold in rules}
    for case in cases:
        (encoded, matcher), examples = case.load(), {}
        for fold in rules.keys() - {case.fold}:
            if (key := (case.apply_offsets(fold), rules[fold])) not in examples:
                examples[key] = _extract_examples(encoded, matcher, inputs, rules[fold], min_volume_ml)
            features, case_lesions = examples[key]
            case_features[fold].append((features, case.is_positive))
            lesions[fold] += case_lesions
    return {fold: _fit_coefficients(inputs, lesions[fold], case_features[fold]) for fold in rules}


def _extract_examples(
    encoded: EncodedCase, matcher: FindingMatcher, inputs: Inputs, rule: ZonalRule, min_volume_ml: float
) -> tuple[Array, list[tuple[Array, bool]]]:
    """Return the (voxel, input) features of the case, and those near each lesion with whether it is a hit."""
    region, probability = encoded.region, next(encoded.predict_probabilities([rule]))
    maps = [compute_score_features(region, encoded.predict_own_evidence(name)) for name in inputs]
    features = np.stack(maps, axis=1, dtype=np.float32)
    labels = label_lesions(region, probability, rule.threshold, min_volume_ml)
    bags = [features[find_neighbours(region, p)] for p in find_scoring_points(region, labels, probability)]
    return features[::CASE_VOXEL_STRIDE].copy(), list(
        zip(bags, matcher.classify_lesions(labels), strict=True)
    )


def _fit_coefficients(
    inputs: Inputs, lesions: Sequence[tuple[Array, bool]], cases: Sequence[tuple[Array, bool]]
) -> ScoreCoefficients:
    """Fit to labelled (voxel, input) features. Each example is represented by its highest-scoring voxel."""

    def select_peaks(examples: Sequence[tuple[Array, bool]]) -> tuple[Array, list[bool]]:
        valid = [(bag, label) for bag, label in examples if not np.isnan(bag).any(axis=1).all()]
        return np.array([bag[np.nanargmax(bag @ weights)] for bag, _ in valid]), [label for _, label in valid]

    weights = np.ones(len(inputs))
    for _ in range(SCORE_ITERATIONS):
        peaks, labels = select_peaks(lesions)
        # If the rule outlines nothing, each case's peak is the only candidate lesion.
        weights, bias = _fit_logistic(peaks, labels) if labels else _fit_logistic(*select_peaks(cases))
    peaks, labels = select_peaks(cases)
    (case_slope,), case_bias = _fit_logistic((peaks @ weights + bias)[:, None], labels)
    named_weights = dict(zip(inputs, weights.tolist(), strict=True))
    return ScoreCoefficients(weights=named_weights, bias=bias, case_slope=case_slope, case_bias=case_bias)


def _fit_logistic(features: Array, labels: list[bool]) -> tuple[Array, float]:
    """Fit a weakly penalised regression. Two faint examples of opposite class keep a one-class fit finite."""
    features = np.concatenate([features, [features.mean(axis=0)] * 2])
    sample_weights = [*[1] * len(labels), 0.1, 0.1]
    model = LogisticRegression(alpha=0.3).fit(features, [*labels, False, True], sample_weights)
    return model.coef_[0].astype(float), float(model.intercept_[0])
