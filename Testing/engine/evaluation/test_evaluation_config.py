import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from hypercombiner.batch.config import CohortConfig
from hypercombiner.errors import InvalidValueError, LimitExceededError, MissingInputError
from hypercombiner.evaluation.config import EvaluationConfig, RankingConfig
from hypercombiner.rules import DecisionTable, RuleChoice, ZonalRule
from hypercombiner.rules.validation import InvalidRuleError

DWI_ONLY = RuleChoice(ZonalRule.for_both_zones(DecisionTable.from_number(51)))


def create_config(**options):
    return EvaluationConfig(cohort=CohortConfig(Path("cohort")), output_directory=Path("out"), **options)


def test_a_config_normalises_its_inputs_and_can_be_pickled():
    config = create_config(inputs=(" DWI", "MyMap"), rule=DWI_ONLY)
    assert config.inputs == ("dwi", "MyMap")
    assert pickle.loads(pickle.dumps(config)) == config


def test_importing_the_config_or_the_report_does_not_import_torch():
    modules = "hypercombiner.evaluation.config, hypercombiner.evaluation.analysis"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"inputs": ("dwi", "DWI")}, InvalidRuleError),
        ({"inputs": tuple("abcde")}, LimitExceededError),
        ({"inputs": ("t2w",), "rule": DWI_ONLY}, MissingInputError),
    ],
)
def test_invalid_inputs_are_rejected(options, error_type):
    with pytest.raises(error_type) as error:
        create_config(**options)
    assert error.value.option == "inputs"


@pytest.mark.parametrize(("name", "value"), [("metric", "accuracy"), ("area", "apex"), ("seed", -1)])
def test_an_invalid_ranking_is_rejected(name, value):
    with pytest.raises(InvalidValueError) as error:
        RankingConfig(**{name: value})
    assert error.value.name == name
