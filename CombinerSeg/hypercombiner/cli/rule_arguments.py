"""Convert `--rule`, `--alpha`, `--beta` and `--threshold` to a rule."""

import os.path
import re
from argparse import Namespace
from collections.abc import Sequence

from hypercombiner import rules
from hypercombiner.cli.output import make_argument_error
from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.errors import add_error_context
from hypercombiner.rules import DEFAULT_RULE_NAME, PRESETS, RuleChoice, ZonalRule
from hypercombiner.rules.validation import InvalidRuleError, normalize_input_name, validate_threshold

_BIAS = "bias"
_RULE_NAMES = (DEFAULT_RULE_NAME, *PRESETS)


def parse_rule(args: Namespace) -> RuleChoice:
    threshold = None if args.threshold is None else validate_threshold(args.threshold)
    for flag, family, extras in (("alpha", rules.LinearMixture, ()), ("beta", rules.Stacking, (_BIAS,))):
        if (text := getattr(args, flag)) is not None:
            with add_error_context(f"--{flag} {text}"):
                return RuleChoice(ZonalRule.for_both_zones(family(*_parse_weights(text, extras))), threshold)
    if args.rule is None or args.rule.lower() in _RULE_NAMES:
        return RuleChoice(args.rule and args.rule.lower(), threshold)
    if re.fullmatch(r"[-+]?\d+", args.rule):
        with add_error_context(f"--rule {args.rule}"):
            table = rules.DecisionTable.from_number(int(args.rule))
        return RuleChoice(ZonalRule(table, table, name=f"rule {table.number}"), threshold)
    if not os.path.lexists(args.rule):
        reason = f"expected an existing file, a rule number or a preset ({', '.join(_RULE_NAMES)})"
        raise make_argument_error("rule", args.rule, reason)
    rule = rules.load_rule(args.rule)
    return RuleChoice(rule, threshold or rule.threshold)


def _parse_weights(text: str, extras: Sequence[str]) -> tuple[list[str], list[float]]:
    """Return the input names in canonical order, and their weights followed by the weights of `extras`."""
    items = text.split(",")
    weights = _parse_named_weights(items) if "=" in text else _parse_positional_weights(items, extras)
    if (_BIAS in weights) != (_BIAS in extras):
        reason = "a stacking rule needs bias=NUMBER" if extras else "a linear mixture has no bias"
        raise InvalidRuleError(reason, name=_BIAS)
    names = [name for name in dict.fromkeys([*MODALITIES, *weights]) if name in weights and name != _BIAS]
    return names, [weights[name] for name in (*names, *extras)]


def _parse_positional_weights(items: Sequence[str], extras: Sequence[str]) -> dict[str, float]:
    values = list(map(_parse_number, items))
    layouts = [(*names, *extras) for names in (MRI, MODALITIES)]
    for layout in layouts:
        if len(layout) == len(values):
            return dict(zip(layout, values, strict=True))
    reason = f"expected {' or '.join(map(','.join, layouts))}, or named weights such as t2w=0.6"
    raise InvalidRuleError(reason, name="weights", problem="length")


def _parse_named_weights(items: Sequence[str]) -> dict[str, float]:
    weights = {}
    for item in items:
        name, separator, value = item.partition("=")
        name = _BIAS if name.strip().lower() == _BIAS else normalize_input_name(name)
        if not (name and separator):
            raise InvalidRuleError(f"{item!r} is not NAME=NUMBER; name every weight or none", name="names")
        if name in weights:
            raise InvalidRuleError(f"{name} has more than one weight", name="names", problem="duplicate")
        weights[name] = _parse_number(value)
    return weights


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        reason = f"{text.strip()!r} is not a number; separate the weights with commas"
        raise InvalidRuleError(reason, name="weights") from None
