"""Table 3 and Figure 4, as Markdown, PNG and CSV files."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hypercombiner.evaluation.metrics import METRICS, RuleOutcome
from hypercombiner.evaluation.report import Estimate
from hypercombiner.rules import LinearMixture
from hypercombiner.utils.tables import write_csv
from hypercombiner.utils.text import format_count
from hypercombiner_training.data.cohort import describe_subjects
from hypercombiner_training.data.subjects import Subject
from hypercombiner_training.experiments.table3 import scorer
from hypercombiner_training.experiments.table3.config import Row, Table3Config
from hypercombiner_training.reporting.markdown import format_table

AREAS = {"gland": "WG", "transition": "TZ", "peripheral": "PZ"}
COLUMNS = {"dice": "Dice", "hd95": "HD95", "recall": "recall", "precision": "precision"}
METHOD = (
    "WG is the whole gland, TZ the transition zone and PZ the peripheral zone. Dice and HD95 (mm) are means "
    "over patients, with the standard deviation over cases in brackets. Recall and precision are per lesion. "
    "The CSV files and the figure include 95% intervals if there are enough patients to bootstrap."
)


@dataclass(frozen=True)
class Table3Report:
    config: Table3Config
    evaluate_row: Callable[[Row, int, str], tuple[RuleOutcome, list[scorer.RuleOrVote]]]
    """Takes a row, the number of a decision table and an area."""
    directory: Path

    def write_files(self, test_subjects: list[Subject]) -> None:
        config, notice = self.config, "Simulated data. " * any(s.is_simulated for s in test_subjects)
        seeds = format_count(len(config.seeds), "seed")
        caption = f"{notice}{config.data} Test set: {describe_subjects(test_subjects)}; {seeds}."
        numbers = ", ".join(f"{AREAS[area]} {number}" for area, number in config.numbers)
        paragraphs = ["# Table 3", caption, f"{METHOD} Rules are fitted to these decision tables: {numbers}."]
        paragraphs += self._write_table()
        if config.comparisons:
            self._write_figure(caption)
            header = "Rules", "Networks", "Mean difference (95% interval)", "Largest under one rule"
            paragraphs += ["## Figure 4", "![Figure 4](figure4.png)", "Whole-gland Dice over these rules:"]
            paragraphs.append(format_table(header, self._compare_rows()))
        (self.directory / "table3.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")

    def _write_table(self) -> list[str]:
        """Write table3.csv, and return the Markdown paragraphs of the same table."""
        rows, records, selected = [], [], []
        for row in self.config.rows:
            rows.append(cells := [row.name])
            for area, number in self.config.numbers:
                outcome, rules = self.evaluate_row(row, number, area)
                labels = {"model": row.name, "area": area, "rule": "; ".join(map(_describe_rule, rules))}
                case_values = {"dice": outcome.counts[area].dice, "hd95": outcome.counts[area].distances}
                for metric in COLUMNS:
                    estimate = _estimate_metric(outcome, metric, area)
                    records.append({**labels, "metric": metric, **dict(estimate)})
                    cells.append(METRICS[metric].format_value(estimate.value))
                    if metric in case_values and estimate.value is not None:
                        cells[-1] += f" ({METRICS[metric].format_value(np.nanstd(case_values[metric]))})"
                if row.rule == "best":
                    selected.append([row.name, AREAS[area], labels["rule"]])
        write_csv(self.directory / "table3.csv", records)
        header = ["Model", *(f"{area} {column}" for area in AREAS.values() for column in COLUMNS.values())]
        best = ["Selected on the validation patients:", format_table(("Model", "Area", "Rule"), selected)]
        return [format_table(header, rows), *(best if selected else [])]

    def _compare_rows(self) -> Iterator[list[str]]:
        """Yield the difference in whole-gland Dice for each pair of rows in each comparison."""
        for comparison in self.config.comparisons:
            for reference, row in combinations(comparison.rows, 2):
                outcomes = [self._get_outcomes(each, "gland") for each in (row, reference)]
                first, second = map(scorer.pool_outcomes, outcomes)
                sample = scorer.get_patient_sample(*first.patients)
                mean = sample.estimate_difference(first, second, "dice", "gland")
                interval = "" if mean.low is None else f" ({mean.low:+.3f} to {mean.high:+.3f})"
                dice = [[scorer.compute_mean_dice(outcome, "gland") for outcome in each] for each in outcomes]
                names = f"{row.name} minus {reference.name}"
                largest = max(np.subtract(dice[0], dice[1]), key=abs)
                yield [comparison.title, names, f"{mean.value:+.3f}{interval}", f"{largest:+.3f}"]

    def _write_figure(self, caption: str) -> None:
        comparisons, numbers, records = self.config.comparisons, self.config.compared_numbers, []
        figure = Figure((13, 1.2 + 3.2 * len(comparisons)), layout="constrained")
        panel_rows = figure.subplots(len(comparisons), len(AREAS), sharey=True, squeeze=False)
        for comparison, panels in zip(comparisons, panel_rows, strict=True):
            width = 0.8 / len(comparison.rows)
            for area, axes in zip(AREAS, panels, strict=True):
                for index, row in enumerate(comparison.rows):
                    estimates = [_estimate_metric(o, "dice", area) for o in self._get_outcomes(row, area)]
                    value, low, high = np.array([[e.value, e.low, e.high] for e in estimates], float).T
                    positions = np.arange(len(numbers)) - 0.4 + (index + 0.5) * width
                    axes.bar(positions, value, width, label=row.name)
                    axes.vlines(positions, low, high, "black", linewidth=1)
                    labels = {"rules": comparison.title, "model": row.name, "area": area}
                    for number, estimate in zip(numbers, estimates, strict=True):
                        records.append({**labels, "number": number, **dict(estimate)})
                axes.set_xticks(range(len(numbers)), map(str, numbers))
                axes.set_title(f"{comparison.title}, {AREAS[area]}", parse_math=False)
                axes.set(xlabel="Rule number", ylim=(0, 1))
            panels[0].set_ylabel("Dice")
            panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.suptitle(textwrap.fill(caption, 170), fontsize=9, parse_math=False)
        figure.savefig(self.directory / "figure4.png", dpi=110)
        write_csv(self.directory / "figure4.csv", records)

    def _get_outcomes(self, row: Row, area: str) -> list[RuleOutcome]:
        return [self.evaluate_row(row, number, area)[0] for number in self.config.compared_numbers]


def _estimate_metric(outcome: RuleOutcome, metric: str, area: str) -> Estimate:
    return scorer.get_patient_sample(*outcome.patients).estimate_metric(outcome, metric, area)


def _describe_rule(rule: scorer.RuleOrVote) -> str:
    if isinstance(rule, LinearMixture):
        return f"alpha {', '.join(f'{weight:.2g}' for weight in rule.alpha)}"
    return "majority vote" if rule is None else rule.words()
