"""`hypercombiner rules`: the numbered decision tables, with the weights that are fitted to each."""

import json
from argparse import Namespace
from collections.abc import Sequence
from itertools import zip_longest

from hypercombiner import rules
from hypercombiner.data.modalities import MRI, get_display_name
from hypercombiner.rules import MixtureFit, StackingFit

_RULE_COUNT = 2**2 ** len(MRI)
_INPUT_NAMES = [get_display_name(name) for name in MRI]


def run_rules(args: Namespace) -> int:
    show_all = args.number is None
    tables = list(map(rules.DecisionTable.from_number, range(_RULE_COUNT) if show_all else [args.number]))
    fits = list(zip(map(rules.fit_mixture, tables), rules.fit_stackings(tables), strict=True))
    if args.json:
        records = [_build_record(*pair) for pair in fits]
        print(json.dumps(records if show_all else records[0], allow_nan=False))
    else:
        print(_format_overview(fits) if show_all else _format_details(*fits[0]))
    return 0


def _build_record(mixture: MixtureFit, stacking: StackingFit) -> dict[str, object]:
    return (
        {"number": mixture.table.number, "decision": mixture.table.decisions}
        | {name: getattr(mixture, name) for name in ("alpha", "residual", "t_values")}
        | {name: getattr(stacking, name) for name in ("separable", "beta", "odds_ratios")}
    )


def _format_overview(fits: Sequence[tuple[MixtureFit, StackingFit]]) -> str:
    names = " ".join(_INPUT_NAMES)
    rows = [["Rule", "Decision", f"Alpha: {names}", f"Beta: {names} bias", "Positive when"]]
    for mixture, stacking in fits:
        table = mixture.table
        alpha = " ".join(_format_numbers(mixture.alpha, ".2f")) or "no valid mixture"
        beta = " ".join(_format_numbers(stacking.beta, "z6.2f")) if stacking.separable else "not separable"
        rows.append([str(table.number), "".join(map(str, table.decisions)), alpha, beta, table.words()])
    return _align_table(rows)


def _format_details(mixture: MixtureFit, stacking: StackingFit) -> str:
    table = mixture.table
    states = [*rules.enumerate_conditions(len(MRI)).T, table.decisions]
    titles = [*_INPUT_NAMES, "Lesion"]
    decisions = [[title, *("-+"[state] for state in row)] for title, row in zip(titles, states, strict=True)]
    weights = [
        ["", *_INPUT_NAMES, "bias"],
        ["alpha", *(_format_numbers(mixture.alpha, ".4f") or ["none"])],
        ["t value", *(_format_numbers(mixture.t_values, ".4f") or ["none"])],
        ["beta", *_format_numbers(stacking.beta, "z.2f")],
        ["odds ratio", *_format_numbers(stacking.odds_ratios, ".3g")],
    ]
    exact = "The fit reproduces every decision."
    separable = "separable" if stacking.separable else "not separable"
    return (
        f"Rule {table.number}: {table.words()}\n\n{_align_table(decisions)}\n\n{_align_table(weights)}\n\n"
        f"Mixture: residual {mixture.residual:.4f}. {mixture.invalid_reason or mixture.change() or exact}\n"
        f"Stacking: {separable}, squared error {stacking.squared_error:.3g}. {stacking.change() or exact}"
    )


def _format_numbers(values: Sequence[float] | None, specification: str) -> list[str]:
    return [format(value, specification) for value in values or ()]


def _align_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
