import re
from itertools import product

import numpy as np
import pytest

from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.rules import DecisionTable, LinearMixture

NUMERALS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight"]


def evaluate_description(description, positive):
    """Evaluate a description for the `positive` inputs. Fail if it mixes "and" with "or" ambiguously."""
    if description in ("always", "never"):
        return description == "always"
    if vote := re.fullmatch(r"(at least|at most|exactly) (.+) of (.+)", description):
        counts = [NUMERALS.index(word) for word in re.split(", | or ", vote[2])]
        positive_count = sum(name in positive for name in re.split(", | and ", vote[3]))
        return {
            "at least": positive_count >= counts[0],
            "at most": positive_count <= counts[0],
            "exactly": positive_count in counts,
        }[vote[1]]
    for pattern, split in ((", (and|or) ", ", (?:and|or) "), (" (and|or) ", ", | and | or ")):
        if conjunctions := set(re.findall(pattern, description)):
            (conjunction,) = conjunctions
            parts = [evaluate_description(part, positive) for part in re.split(split, description)]
            return all(parts) if conjunction == "and" else any(parts)
    negation, name = re.fullmatch(r"(?:both |either )?(not )?(\w+)", description).groups()
    return (name in positive) != bool(negation)


def parse_description(description, modalities):
    rows = product(*[(None, name.upper()) for name in modalities])
    return DecisionTable(modalities, [evaluate_description(description, row) for row in rows])


@pytest.mark.parametrize(
    ("number", "description"),
    [
        (0, "never"),
        (7, "T2W, and either DWI or ADC"),
        (10, "T2W and not ADC"),
        (15, "T2W"),
        (23, "at least two of T2W, DWI and ADC"),
        (31, "T2W, or both DWI and ADC"),
        (102, "exactly one of DWI and ADC"),
        (119, "DWI or ADC"),
        (127, "T2W, DWI or ADC"),
        (243, "DWI or not T2W"),
        (255, "always"),
    ],
)
def test_common_rules_have_the_expected_descriptions(number, description):
    assert DecisionTable.from_number(number).words(0.5) == description


def test_descriptions_of_all_256_tables_are_short_and_parse_to_the_same_table():
    for number in range(256):
        table = DecisionTable.from_number(number)
        assert parse_description(table.words(0.5), MRI) == table
        assert len(table.words(0.5)) <= 100


@pytest.mark.parametrize(("modalities", "sample_count"), [(MODALITIES, 400), (tuple("ABCDEFGH"), 2)])
def test_descriptions_of_larger_tables_parse_to_the_same_table(modalities, sample_count):
    rng = np.random.default_rng(0)
    for positive_rate in rng.random(sample_count):
        table = DecisionTable(modalities, rng.random(2 ** len(modalities)) < positive_rate)
        assert parse_description(table.words(0.5), modalities) == table


def test_descriptions_of_all_four_input_votes_parse_to_the_same_table():
    for by_count in product((0, 1), repeat=5):
        table = DecisionTable(MODALITIES, [by_count[row.bit_count()] for row in range(16)])
        assert parse_description(table.words(0.5), MODALITIES) == table


def test_the_description_depends_on_the_threshold():
    rule = LinearMixture(("t2w", "radiomics"), (0.6, 0.4))
    assert [rule.words(threshold) for threshold in (0.3, 0.5, 0.7)] == [
        "T2W or Radiomics",
        "T2W",
        "T2W and Radiomics",
    ]
