from dataclasses import fields, replace
from pathlib import Path

import pytest

from hypercombiner.batch.config import CohortConfig, DirectoryInCohortError, compute_config_digest
from hypercombiner.errors import InvalidValueError
from hypercombiner.inference.config import InferenceConfig
from hypercombiner.io.cases import CaseFiles
from support.tiny_models import TINY_MODELS, TINY_RADIOMICS, TINY_SIGNIFICANCE


@pytest.fixture
def manifest(tmp_path):
    (path := tmp_path / "cohort.csv").write_text("case,dicom,dwi_series,zones\none,a,7,z.nii\ntwo,b,,\n")
    return path


def test_overrides_replace_a_cases_paths_but_not_its_series(manifest):
    overrides = CaseFiles(zones="{case}.nii", series={"dwi": 5, "t2w": 3}, study=2)
    cases = CohortConfig(manifest, overrides).read_cases(Path("out"))
    assert [(case.files.zones, case.files.series, case.files.study) for case in cases] == [
        (Path("one.nii"), {"dwi": 7, "t2w": 3}, 2),
        (Path("two.nii"), {"dwi": 5, "t2w": 3}, 2),
    ]


def test_an_override_without_the_case_placeholder_is_rejected(manifest):
    with pytest.raises(InvalidValueError, check=lambda error: error.name == "zones"):
        CohortConfig(manifest, CaseFiles(zones="one.nii")).read_cases(Path("out"))


def test_a_directory_inside_the_cohort_is_rejected(tmp_path):
    with pytest.raises(DirectoryInCohortError, check=lambda error: error.option == "cache_directory"):
        CohortConfig(tmp_path).require_outside(tmp_path / "a/b", "cache_directory")


def test_every_inference_option_except_the_device_changes_the_digest():
    default = InferenceConfig()
    values = {"model": TINY_MODELS, "radiomics": TINY_RADIOMICS, "significance": TINY_SIGNIFICANCE}
    values |= {"device": "cpu", "register": "rigid", "smooth": True}
    assert values.keys() == {field.name for field in fields(default)}
    digests = {
        name: compute_config_digest(replace(default, **{name: value})) for name, value in values.items()
    }
    assert len(set(digests.values())) == len(digests)
    assert digests["device"] == compute_config_digest(default)
