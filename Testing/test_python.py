"""The public names, and the page that describes them."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hypercombiner
from hypercombiner.cli import main

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8")


@pytest.mark.bundled_weights
def test_the_examples_run_and_agree_with_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), {})
    script, command = (json.loads(Path(out, "report.json").read_bytes()) for out in ("results", "demo"))
    assert script["lesions"]
    assert (script["rule"], script["lesions"]) == (command["rule"], command["lesions"])


def test_every_public_name_is_documented_and_is_what_a_type_checker_sees():
    tree = ast.parse(Path(hypercombiner.__file__).read_text(encoding="utf-8"))
    (imports,) = (node.body for node in tree.body if isinstance(node, ast.If))
    modules = {alias.asname: line.module for line in imports for alias in line.names}
    assert sorted(modules) == sorted(hypercombiner.__all__)
    for name, module in modules.items():
        assert getattr(hypercombiner, name) is getattr(sys.modules[module], name)
        assert re.search(rf"`(hc\.)?{name}\b|, {name}\(", PAGE)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Runer"):
        _ = hypercombiner.Runer


def test_a_name_loads_only_what_it_needs():
    code = (
        "import sys, hypercombiner as h; print('numpy' in sys.modules); h.Case; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
