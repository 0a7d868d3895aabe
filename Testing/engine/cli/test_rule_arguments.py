import pytest

from hypercombiner.cli.parser import create_parser
from hypercombiner.cli.rule_arguments import parse_rule
from hypercombiner.data.modalities import MODALITIES, MRI
from hypercombiner.errors import InputError, MissingInputError
from hypercombiner.rules import DecisionTable, LinearMixture, Stacking, ZonalRule, preset, save_rule


def parse_options(*arguments):
    """Return the function that resolves the rule, given a case's inputs and the model's threshold."""
    return parse_rule(create_parser().parse_args(["segment", "--out=out", *arguments])).resolve_rule


def test_the_default_preset_adapts_to_each_case_and_takes_the_models_threshold():
    resolve_rule = parse_options()
    assert resolve_rule(MRI, 0.3) == preset("pirads", MRI, 0.3)
    assert resolve_rule(("t2w", "pet"), 0.3) == preset("pirads+pet", ("t2w", "pet"), 0.3)


def test_a_preset_name_is_case_insensitive():
    assert parse_options("--rule", "Majority", "--threshold", "0.6")(MRI, 0.3) == preset("majority", MRI, 0.6)


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("--rule", "0", DecisionTable.from_number(0)),
        ("--rule", "119", DecisionTable.from_number(119)),
        ("--alpha", "0.2, 0.3, 0.5", LinearMixture(MRI, (0.2, 0.3, 0.5))),
        ("--alpha", "0.1,0.2,0.3,0.4", LinearMixture(MODALITIES, (0.1, 0.2, 0.3, 0.4))),
        ("--alpha", "PET=0.4, t2w=0.6", LinearMixture(("t2w", "pet"), (0.6, 0.4))),
        ("--alpha", "Ktrans=0.5,adc=0.5", LinearMixture(("adc", "Ktrans"), (0.5, 0.5))),
        ("--beta", "-0.2,18,18,-8.5", Stacking(MRI, (-0.2, 18, 18, -8.5))),
        ("--beta", "-.5,2,3,4,-5", Stacking(MODALITIES, (-0.5, 2, 3, 4, -5))),
        ("--beta", "Bias=-9,dwi=18", Stacking(["dwi"], (18, -9))),
    ],
)
def test_an_inline_rule_applies_to_both_zones(option, text, expected):
    rule = parse_options(option, text)((*MODALITIES, "Ktrans"), 0.3)
    assert (rule.peripheral, rule.transition, rule.threshold) == (expected, expected, 0.3)


def test_the_threshold_option_overrides_the_file_which_overrides_the_model(tmp_path):
    path = str(tmp_path / "rule.json")
    save_rule(ZonalRule.for_both_zones(DecisionTable.from_number(23), 0.7), path)
    assert parse_options("--rule", path)(MRI, 0.3).threshold == 0.7
    assert parse_options("--rule", path, "--threshold", "0.2")(MRI, 0.3).threshold == 0.2


@pytest.mark.parametrize("arguments", [("--rule", "119"), ("--alpha", "0,0.5,0.5"), ("--beta", "0,1,1,-1")])
def test_an_explicit_rule_may_lack_only_the_inputs_that_it_ignores(arguments):
    resolve_rule = parse_options(*arguments)
    assert resolve_rule(("dwi", "adc"), 0.5).used_inputs == ("dwi", "adc")
    resolve_rule(("dwi", "adc"), 0.5).require_inputs(("dwi", "adc"))
    with pytest.raises(MissingInputError, check=lambda error: error.name == "adc"):
        resolve_rule(("t2w", "dwi"), 0.5).require_inputs(("t2w", "dwi"))


@pytest.mark.parametrize(
    ("option", "text", "fields"),
    [
        ("--rule", "256", {"name": "number", "sources": ("--rule 256",)}),
        ("--rule", "-3", {"name": "number"}),
        ("--rule", "pirad", {"name": "rule", "sources": ("--rule pirad",)}),
        ("--rule", "", {"name": "rule"}),
        ("--rule", __file__, {"problem": "json"}),
        ("--alpha", "", {"name": "weights", "problem": "value"}),
        ("--alpha", "0.5,0.5", {"name": "weights", "problem": "length"}),
        ("--alpha", "0.2;0.3;0.5", {"name": "weights", "problem": "value"}),
        ("--alpha", "-0.2,0.6,0.6", {"name": "alpha", "problem": "negative"}),
        ("--alpha", "1,1,1", {"name": "alpha", "problem": "sum", "sources": ("--alpha 1,1,1",)}),
        ("--alpha", "t2w=0.5,0.5", {"name": "names", "problem": "value"}),
        ("--alpha", "t2w=0.5,T2W=0.5", {"name": "names", "problem": "duplicate"}),
        ("--alpha", "t2w=1,bias=0", {"name": "bias"}),
        ("--beta", "1,2,3", {"name": "weights", "problem": "length"}),
        ("--beta", "dwi=18", {"name": "bias"}),
        ("--beta", "1,2,nan,4", {"name": "beta", "problem": "value"}),
        ("--threshold", "0", {"name": "threshold"}),
        ("--threshold", "nan", {"name": "threshold"}),
    ],
)
def test_an_invalid_option_is_rejected_while_parsing(option, text, fields):
    with pytest.raises(InputError) as caught:
        parse_options(option, text)
    assert vars(caught.value).items() >= fields.items()


def test_only_one_rule_can_be_given(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_options("--rule", "119", "--alpha", "1,0,0")
    assert "not allowed with" in capsys.readouterr().err
