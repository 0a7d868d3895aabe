"""Loading any rule file returns a working rule or raises InputError."""

import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hypercombiner.data.modalities import MRI
from hypercombiner.errors import InputError
from hypercombiner.rules import (
    LinearMixture,
    Stacking,
    ZonalRule,
    load_rule,
    preset,
    save_rule,
    serialize_rule,
)
from support.fuzzing import corrupt_bytes, mutate_document

TABLES = serialize_rule(preset("pirads", MRI))
WEIGHTS = serialize_rule(ZonalRule(LinearMixture(MRI, [0.5, 0.5, 0]), Stacking(MRI, [1, 2, 3, -4])))
FILES = st.one_of(
    *(
        mutate_document(document).map(lambda changed: json.dumps(changed).encode())
        for document in (TABLES, WEIGHTS)
    ),
    corrupt_bytes(json.dumps(WEIGHTS).encode()),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("rules") / "rule.json"


@settings(max_examples=500)
@given(content=FILES)
@example(content=json.dumps(TABLES | {"name": "\ud800"}).encode())
def test_a_corrupted_file_is_rejected_by_name_or_loads_a_working_rule(path, content):
    path.write_bytes(content)
    try:
        rule = load_rule(path)
    except InputError as error:
        assert str(error).encode().startswith(str(path).encode())  # noqa: PT017
        return
    assert f"{rule.words()}{rule.name}{rule.note}".encode()
    for zone_rule in rule.by_zone.values():
        values = zone_rule({name: np.float32([0, 0.3, 1]) for name in zone_rule.modalities})
        assert ((values >= 0) & (values <= 1)).all()
    save_rule(rule, path)
    assert load_rule(path) == rule
