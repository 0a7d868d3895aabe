import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hypercombiner.io.cases import CaseFiles
from hypercombiner.radiomics.settings import Extraction
from hypercombiner.rules import DecisionTable, LinearMixture, RuleChoice, Stacking, ZonalRule
from hypercombiner.utils.digest import compute_digest


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study/series").mkdir(parents=True)
    for name in ("DICOMDIR", "series/1.dcm", "series/2.dcm"):
        (tmp_path / "study" / name).write_text(name)
    return tmp_path / "study"


def assert_distinct_digests(items):
    assert len(set(map(compute_digest, items))) == len(items)


def overwrite_keeping_size_and_time(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_moving_or_touching_a_study_keeps_its_digest(study, tmp_path):
    moved = shutil.copytree(study, tmp_path / "elsewhere/study", copy_function=shutil.copyfile)
    os.utime(moved / "series/1.dcm", (0, 0))
    assert compute_digest(CaseFiles(moved)) == compute_digest(CaseFiles(study))


@pytest.mark.parametrize("entry_point", ["", "DICOMDIR"])
@pytest.mark.parametrize(
    "modify", [overwrite_keeping_size_and_time, Path.unlink, lambda path: path.with_name("3.dcm").touch()]
)
def test_any_modification_of_a_study_changes_its_digest(study, entry_point, modify):
    before = compute_digest(CaseFiles(study / entry_point))
    modify(study / "series/1.dcm")
    assert compute_digest(CaseFiles(study / entry_point)) != before


def test_every_field_of_a_case_changes_its_digest(study):
    empty = CaseFiles()
    values = {name: {"t2w": study} if value == {} else study for name, value in vars(empty).items()}
    assert_distinct_digests([empty, *(replace(empty, **{name: value}) for name, value in values.items())])


def test_an_unreadable_path_matches_nothing(tmp_path):
    assert_distinct_digests([tmp_path / "absent"] * 2)


def test_different_rules_have_different_digests():
    rules = [DecisionTable.from_number(number) for number in range(256)]
    rules += [LinearMixture(["dwi", "adc"], [0.5 + step, 0.5 - step]) for step in (0, 1e-6)]
    rules += [LinearMixture(["t2w", "adc"], [0.5, 0.5]), Stacking(["dwi", "adc"], [0.5, 0.5, 0])]
    zonal_rules = map(ZonalRule.for_both_zones, rules)
    assert_distinct_digests(
        [RuleChoice(rule, threshold) for rule in zonal_rules for threshold in (None, 0.4)]
    )


def test_an_arrays_digest_depends_on_its_values_shape_and_type_but_not_its_memory_layout():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_distinct_digests([array, array + 1, array.reshape(3, 2), array.view(np.uint32), array.tobytes()])
    assert compute_digest(np.asfortranarray(array)) == compute_digest(array)


def test_different_pydantic_models_have_different_digests():
    assert_distinct_digests([Extraction(kernel_radius=1), Extraction(kernel_radius=2)])


def test_an_unsupported_type_is_an_error():
    with pytest.raises(TypeError):
        compute_digest(object())
