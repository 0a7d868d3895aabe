"""Rules, which combine per-input probabilities into one: their families, presets, fits and file format."""

from hypercombiner.rules.families import DecisionTable, LinearMixture, Rule, Stacking
from hypercombiner.rules.fitting import (
    MAX_LISTED_INPUTS,
    Fit,
    MixtureFit,
    StackingFit,
    fit_mixture,
    fit_stacking,
    fit_stackings,
    separable_rules,
)
from hypercombiner.rules.presets import PRESETS, RuleChoice, get_default_preset, preset
from hypercombiner.rules.serialization import deserialize_rule, load_rule, save_rule, serialize_rule
from hypercombiner.rules.truth_tables import enumerate_conditions
from hypercombiner.rules.zonal import DEFAULT_RULE_NAME, ZonalRule

__all__ = [
    "DEFAULT_RULE_NAME",
    "MAX_LISTED_INPUTS",
    "PRESETS",
    "DecisionTable",
    "Fit",
    "LinearMixture",
    "MixtureFit",
    "Rule",
    "RuleChoice",
    "Stacking",
    "StackingFit",
    "ZonalRule",
    "deserialize_rule",
    "enumerate_conditions",
    "fit_mixture",
    "fit_stacking",
    "fit_stackings",
    "get_default_preset",
    "load_rule",
    "preset",
    "save_rule",
    "separable_rules",
    "serialize_rule",
]
