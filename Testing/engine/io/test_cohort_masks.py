"""Several graded lesion masks, ADC outlines and two zone masks, in each cohort layout."""

import numpy as np
import pytest

from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner.io.cases import load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.cohort_case import LesionFiles
from hypercombiner.io.errors import CohortError, TableError
from hypercombiner.io.prostatex_masks import GRADE_TABLE
from support.errors import expect_error
from support.published_cohort import write_published_cohort
from support.tiny_cohort import make_case


def read_manifest_case(directory, **cells):
    (path := directory / "cohort.csv").write_text(
        f"case,t2w,{','.join(cells)}\na,t.nii,{','.join(cells.values())}"
    )
    return read_cohort(path)[0]


def read_directory_case(directory, *stems):
    (directory / "a").mkdir()
    for stem in ("t2w", *stems):
        (directory / "a" / f"{stem}.nii.gz").touch()
    return read_cohort(directory)[0]


def test_a_manifest_lists_masks_adc_outlines_and_grades_in_parallel(tmp_path):
    lists = {"lesion": "1.nii | 2.nii|-|", "lesion_adc": "1a.nii||3a.nii|", "lesion_grade": "3|0|NA|"}
    case = read_manifest_case(tmp_path, **lists, zones_pz="pz.nii", zones_tz="tz.nii")
    assert case.lesions == (
        LesionFiles({"t2w": tmp_path / "1.nii", "adc": tmp_path / "1a.nii"}, 3),
        LesionFiles({"t2w": tmp_path / "2.nii"}, 0),
        LesionFiles({"adc": tmp_path / "3a.nii"}),
    )
    assert (case.files.zones, case.grade) == ((tmp_path / "pz.nii", tmp_path / "tz.nii"), None)


@pytest.mark.parametrize(("grade", "expected"), [("", 3), ("4", 4)])
def test_the_grade_of_a_case_defaults_to_that_of_its_highest_lesion(tmp_path, grade, expected):
    assert (
        read_manifest_case(tmp_path, lesion="1.nii|2.nii", lesion_grade="3|1", grade=grade).grade == expected
    )


@pytest.mark.parametrize(
    ("cells", "error_type", "name"),
    [
        ({"lesion": "1.nii|2.nii", "lesion_grade": "3"}, InvalidValueError, "lesion"),
        ({"lesion": "1.nii", "lesion_adc": "1a.nii|2a.nii"}, InvalidValueError, "lesion"),
        ({"lesion": "1.nii", "lesion_grade": "3+4"}, InvalidValueError, "lesion_grade"),
        ({"lesion": "", "lesion_grade": "3"}, InvalidValueError, "lesion_grade"),
        ({"zones_pz": "pz.nii"}, MissingInputError, "zones_tz"),
        ({"zones": "z.nii", "zones_tz": "tz.nii"}, InvalidValueError, "zones"),
    ],
)
def test_inconsistent_mask_columns_are_rejected_with_the_line(tmp_path, cells, error_type, name):
    with expect_error(error_type, "line 2", name=name):
        read_manifest_case(tmp_path, **cells)


def test_a_misspelt_grade_column_is_rejected_but_other_lesion_columns_are_ignored(tmp_path):
    with expect_error(TableError, "'lesion_grade'", problem="unknown"):
        read_manifest_case(tmp_path, lesion="1.nii", lesion_grades="1")
    assert len(read_manifest_case(tmp_path, lesion="1.nii", lesion_id="7", lesion_side="left").lesions) == 1


def test_a_case_directory_groups_masks_by_name_and_ignores_predictions(tmp_path):
    stems = "lesion1_grade3", "Lesion_1-ADC", "lesion2_t2_grade_0", "lesion3_adc", "zones_pz", "zones_tz"
    case = read_directory_case(tmp_path, *stems, "lesions")
    first, first_adc, second, third, pz, tz = (tmp_path / f"a/{stem}.nii.gz" for stem in stems)
    assert sorted(case.lesions, key=str) == [
        LesionFiles({"adc": third}),
        LesionFiles({"t2w": first, "adc": first_adc}, 3),
        LesionFiles({"t2w": second}, 0),
    ]
    assert (case.files.zones, case.files.dicom) == ((pz, tz), None)


@pytest.mark.parametrize(
    ("stems", "error_type", "fields"),
    [
        (["lesion1_grade7"], InvalidValueError, {"name": "lesion_grade"}),
        (["lesion1_grade3+4"], InvalidValueError, {"name": "lesion_grade"}),
        (["lesion1_grade2", "lesion1_adc_grade3"], InvalidValueError, {"name": "lesion_grade"}),
        (["lesion1", "lesion_1"], CohortError, {"problem": "repeated_name"}),
        (["zones_tz"], MissingInputError, {"name": "zones_pz"}),
    ],
)
def test_inconsistent_mask_files_are_rejected(tmp_path, stems, error_type, fields):
    with expect_error(error_type, "directory a", **fields):
        read_directory_case(tmp_path, *stems)


@pytest.fixture
def published(tmp_path):
    return write_published_cohort(tmp_path, {1: 3, 2: 0}, dwi_patients=[2])


def test_the_published_layout_is_read_despite_irregular_names(published):
    t2w = next(published.glob("Files/lesions/Images/T2/*0001*"))
    (published / "Files/prostate/Images").mkdir()
    t2w = t2w.rename(published / "Files/prostate/Images" / t2w.name)
    first, second = cases = read_cohort(published)
    assert [(case.name, case.grade, list(case.files.images)) for case in cases] == [
        ("ProstateX-0001", 3, ["t2w", "adc"]),
        ("ProstateX-0002", 0, ["t2w", "dwi", "adc"]),
    ]
    assert first.files.images["t2w"] == t2w
    assert [(list(lesion.masks), lesion.grade) for lesion in second.lesions] == [(["t2w", "adc"], 0)]
    np.testing.assert_array_equal(load_case(second.files).zones.array, make_case(2)["zones"].array)


@pytest.mark.parametrize(
    ("rows", "name"),
    [
        (["ProstateX-0001_Finding1,3"], "lesion"),
        (["ProstateX-0001_Finding1,3", "ProstateX-0001_Finding2,1", "ProstateX-0002_Finding1,1"], "lesion"),
        (["ProstateX-0001_Finding1,3", "ProstateX-0001_Finding1,1"], "grade"),
        (["ProstateX-0001_Finding1,7"], "grade"),
        (["ProstateX-0001_Finding1,"], "grade"),
    ],
)
def test_a_published_finding_needs_a_mask_and_one_grade(published, rows, name):
    (published / GRADE_TABLE).write_text("\n".join(["ID,Gleason Grade Group", *rows]))
    with expect_error(InvalidValueError, name=name):
        read_cohort(published)


def test_a_grade_table_may_have_semicolons_and_no_break_spaces(published):
    text = (published / GRADE_TABLE).read_text().replace(",", ";").replace("No biopsy", "No\N{NBSP}biopsy")
    (published / GRADE_TABLE).write_text(text, encoding="utf-8")
    assert [case.grade for case in read_cohort(published)] == [3, 0]


def test_two_published_files_for_one_image_are_ambiguous(published):
    (published / "Extra/DWI/prostatex_2.nii").touch()
    with expect_error(CohortError, problem="repeated_name"):
        read_cohort(published)
