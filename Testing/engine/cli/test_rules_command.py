import json

import pytest

from hypercombiner.errors import InvalidValueError
from support.cli import assert_error, run_rejected, run_successfully

JSON_KEYS = ["number", "decision", "alpha", "residual", "t_values", "separable", "beta", "odds_ratios"]


def run_rules(*arguments):
    return run_successfully("rules", *arguments).stdout


def test_one_rule_prints_one_object_with_the_raw_beta():
    record = json.loads(run_rules(63, "--json"))
    assert list(record) == JSON_KEYS
    assert record["decision"] == [0, 0, 1, 1, 1, 1, 1, 1]
    assert record["beta"] == pytest.approx([18.17, 18.17, -0.20, -8.53], abs=0.01)


def test_all_rules_print_as_strict_json():
    records = json.loads(run_rules("--json"), parse_constant=pytest.fail)
    assert [record["number"] for record in records] == list(range(256))
    assert sum(record["separable"] for record in records) == 104


def test_undefined_values_are_null():
    record = json.loads(run_rules(0, "--json"))
    assert (record["alpha"], record["t_values"]) == (None, None)


def test_the_overview_has_one_line_per_rule():
    lines = run_rules().splitlines()[1:]
    assert len(lines) == 256
    assert lines[119].split()[:5] == ["119", "01110111", "0.09", "0.45", "0.45"]
    assert lines[119].endswith("DWI or ADC")


@pytest.mark.parametrize(
    ("number", "text"), [(119, "rule 23"), (0, "no valid mixture"), (105, "not separable")]
)
def test_the_details_of_a_rule_show_where_its_fits_fail(number, text):
    assert text in run_rules(number)


@pytest.mark.parametrize("number", [256, -1])
def test_a_number_out_of_range_is_rejected(number):
    assert_error(run_rejected("rules", number), InvalidValueError, name="number")
