import errno
import json

import pytest

from hypercombiner.data.modalities import MRI
from hypercombiner.errors import FileAccessError, LimitExceededError
from hypercombiner.rules import (
    DecisionTable,
    LinearMixture,
    Stacking,
    ZonalRule,
    load_rule,
    preset,
    save_rule,
)
from hypercombiner.rules.serialization import MAX_FILE_BYTES, RuleFileError
from hypercombiner.rules.validation import InvalidRuleError

RULE = ZonalRule(
    LinearMixture(MRI, (0.33, 0.33, 0.33)), Stacking(["pet"], (9, -4.5)), 0.4, "Zoë's", "A trial"
)


@pytest.fixture
def path(tmp_path):
    save_rule(RULE, tmp_path / "rule.json")
    return tmp_path / "rule.json"


def get_load_error(path, error_type):
    with pytest.raises(error_type) as error:
        load_rule(path)
    assert error.value.sources[0] == str(path)
    return error.value


@pytest.mark.parametrize(
    "rule", [RULE, preset("pirads", ["dwi", "adc"], 0.3), preset("any", list("abcdefgh"))]
)
def test_a_saved_rule_loads_as_an_equal_one(rule, path):
    save_rule(rule, path)
    assert load_rule(path) == rule
    assert list(path.parent.iterdir()) == [path]


def test_a_plain_rule_is_saved_for_both_zones(path):
    save_rule(DecisionTable.from_number(23), str(path))
    assert load_rule(str(path)) == ZonalRule.for_both_zones(DecisionTable.from_number(23))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_loads_as_the_same_rule(encoding, path):
    text = json.dumps(json.loads(path.read_bytes()), indent="\t", ensure_ascii=False)
    path.write_text(text.replace("t2w", "T2W"), encoding, newline="\r\n")
    assert load_rule(path) == RULE


@pytest.mark.parametrize(
    ("old", "new", "problem", "key"),
    [
        ('"format_version": 1', '"format_version": 2, "later": 0', "version", None),
        ('"format_version": 1,', "", "missing key", "format_version"),
        ('"threshold"', '"treshold"', "unknown key", "treshold"),
        ('"threshold": 0.4,', "", "missing key", "threshold"),
        ('"threshold": 0.4', '"threshold": 0.4, "threshold": 0.6', "duplicate key", "threshold"),
        ('"beta"', '"alpha"', "unknown key", "alpha"),
    ],
)
def test_an_invalid_key_is_reported(old, new, problem, key, path):
    path.write_text(path.read_text().replace(old, new))
    error = get_load_error(path, RuleFileError)
    assert (error.problem, error.key) == (problem, key)


@pytest.mark.parametrize(
    ("old", "new", "name", "problem"),
    [
        ('"format_version": 1', '"format_version": "1"', "format_version", "value"),
        ('"threshold": 0.4', '"threshold": 40', "threshold", "value"),
        ('"A trial"', "null", "note", "value"),
        ('"stacking"', '"forest"', "family", "value"),
        ('"stacking"', "[]", "family", "value"),
        ('["pet"]', '"pet"', "modalities", "value"),
        ('["pet"]', "[4]", "modalities", "value"),
        ("-4.5", "NaN", "beta", "value"),
        ("-4.5", '"-4.5"', "beta", "value"),
        ("-4.5", "true", "beta", "value"),
        ("-4.5", "-4,5", "beta", "length"),
    ],
)
def test_an_invalid_value_is_reported_with_its_key_and_zone(old, new, name, problem, path):
    path.write_text(path.read_text().replace(old, new))
    error = get_load_error(path, InvalidRuleError)
    assert (error.name, error.problem) == (name, problem)
    assert error.sources[1:] == (("transition zone",) if name in ("family", "modalities", "beta") else ())


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "json"),
        (b'{"format_version": 1, "thre', "json"),
        (b"[" * 50_000, "json"),
        (b"[119]", "missing key"),
        ('{"name": "Zoë"}'.encode("cp1252"), "encoding"),
    ],
    ids=["empty", "truncated", "nested", "list", "ansi"],
)
def test_a_corrupt_file_is_rejected(content, problem, path):
    path.write_bytes(content)
    assert get_load_error(path, RuleFileError).problem == problem


def test_an_oversized_file_is_rejected(path):
    path.write_bytes(b" " * 200_000)
    assert get_load_error(path, LimitExceededError).limit == MAX_FILE_BYTES


def test_a_missing_file_or_a_directory_is_rejected(tmp_path):
    assert get_load_error(tmp_path / "absent.json", FileAccessError).errno == errno.ENOENT
    assert get_load_error(tmp_path, FileAccessError).errno in (errno.EISDIR, errno.EACCES)


@pytest.mark.parametrize("target", ["directory", "absent/rule.json"])
def test_a_failed_save_leaves_no_file(target, tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(FileAccessError) as error:
        save_rule(RULE, tmp_path / target)
    assert error.value.sources == (str(tmp_path / target),)
    assert [item.name for item in tmp_path.rglob("*")] == ["directory"]
