import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hypercombiner.errors import (
    InputError,
    InvalidValueError,
    LimitExceededError,
    MissingInputError,
)
from hypercombiner.io import cohort
from hypercombiner.io.cases import CaseFiles, load_case
from hypercombiner.io.cohort import read_cohort
from hypercombiner.io.cohort_case import CohortCase, LesionFiles
from hypercombiner.io.errors import (
    CohortError,
    TableError,
)
from support.errors import expect_error

ROWS = [
    ["case", "t2w", "dicom", "lesion", "patient", "age", "psa", "grade", "remark"],
    ["007", "a b/t2w.nii.gz", "", "a b/é.mha", "P1", "63", "7.5", "2", "seen; twice, or more"],
    ["b", "", "raw/b", "", "", "", "", "", ""],
]


def write_manifest(directory, text):
    (directory / "cohort.csv").write_text(text, encoding="utf-8")
    return directory / "cohort.csv"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@given(
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "sep={}", "My cohort{}"]),
    header=st.sampled_from([str, str.upper, lambda name: f" {name.title()} "]),
    slash=st.sampled_from("/\\"),
    decimal=st.sampled_from(["7.5", "7,5"]),
    blank=st.sampled_from([[], [""] * 9]),
)
def test_a_manifest_from_a_spreadsheet_reads_like_a_clean_one(
    tmp_path_factory, delimiter, encoding, newline, title, header, slash, decimal, blank
):
    directory = tmp_path_factory.getbasetemp()
    first, second = ([cell.replace("/", slash).replace("7.5", decimal) for cell in row] for row in ROWS[1:])
    with (directory / "cohort.csv").open("w", encoding=encoding, newline="") as file:
        file.write(title and title.format(delimiter) + newline)
        writer = csv.writer(file, delimiter=delimiter, lineterminator=newline)
        writer.writerows([map(header, ROWS[0]), first, blank, second, blank])
    assert read_cohort(directory / "cohort.csv") == [
        CohortCase(
            "007",
            CaseFiles(None, {"t2w": directory / "a b/t2w.nii.gz"}, values={"age": 63, "psa": 7.5}),
            (LesionFiles({"t2w": directory / "a b/é.mha"}),),
            "P1",
            2,
        ),
        CohortCase("b", CaseFiles(directory / "raw/b"), patient="b"),
    ]


@pytest.mark.parametrize(
    ("text", "error_type", "fields", "mentioned_values"),
    [
        ("", TableError, {"problem": "header"}, []),
        ("id,t2w\na,a.nii", TableError, {"problem": "header", "column": "case"}, []),
        ("case,t2w\n", CohortError, {"problem": "empty"}, []),
        ("case,age\na,60", MissingInputError, {"name": "dicom"}, []),
        ("case,t2w,T2W\na,a.nii,b.nii", TableError, {"problem": "repeated", "column": "t2w"}, []),
        ("case,t2,adc\na,a.nii,b.nii", TableError, {"problem": "unknown", "column": "t2"}, ["'t2w'"]),
        ("case,t2w,patient_id\na,a.nii,1", TableError, {"problem": "unknown"}, ["'patient'"]),
        ("case,t2w,hbv\na,a.nii,b.nii", TableError, {"problem": "unknown"}, ["line 2", "b.nii", "hbv"]),
        ("case,t2w,dwl\na,a.nii,series", TableError, {"problem": "unknown"}, ["line 2", "series", "dwl"]),
        ("case,t2w,psa\na,a.nii,7,5", TableError, {"problem": "cell_count"}, ["line 2"]),
        ('case,t2w\na,"a.nii\nb,b.nii', TableError, {"problem": "syntax"}, []),
        ('case,t2w,psa\n\na,a.nii,"1,234"', TableError, {"problem": "ambiguous"}, ["line 3", "psa", "1,234"]),
        ("case;t2w;psa\na;a.nii;1.234", TableError, {"problem": "ambiguous"}, ["line 2", "psa", "1.234"]),
        ("case,t2w,psa\na,a.nii,<0.1", InvalidValueError, {"name": "psa"}, ["line 2", "<0.1"]),
        ("case,t2w,grade\na,a.nii,7", InvalidValueError, {"name": "grade"}, ["line 2", "'7'", "0 to 5"]),
        ("case,t2w\na,a\tb.nii", InvalidValueError, {"name": "t2w"}, ["line 2"]),
        ("case,t2w\n,a.nii", CohortError, {"problem": "no_name"}, ["line 2"]),
        ("case,t2w\nab,a\nAB,b", CohortError, {"problem": "repeated_name"}, ["line 3", "AB", "line 2"]),
        *[
            (f"case,t2w\n{name},a.nii", CohortError, {"problem": "unsafe_name"}, ["line 2"])
            for name in ("..", "a/b", "a\\b", "a:b", "a.", "NUL", "com1.x")
        ],
    ],
)
def test_invalid_manifests_are_rejected_with_the_location(
    tmp_path, text, error_type, fields, mentioned_values
):
    (tmp_path / "series").mkdir()
    path = write_manifest(tmp_path, text)
    with expect_error(error_type, path, *mentioned_values, **fields):
        read_cohort(path)


def test_columns_with_a_hash_prefix_are_ignored(tmp_path):
    (case,) = read_cohort(write_manifest(tmp_path, "case,t2w,#adc,PSA (ng/mL)\na,a.nii,b.nii,4"))
    assert (list(case.files.images), case.files.values) == (["t2w"], {"psa": 4})


def test_clinical_columns_that_resemble_short_image_names_are_ignored(tmp_path):
    (case,) = read_cohort(write_manifest(tmp_path, "case,t2w,PID,cT,CTV,met\na,a.nii,17,T2a,41,no"))
    assert case.files == CaseFiles(None, {"t2w": tmp_path / "a.nii"})


def test_column_names_may_have_spaces_and_units(tmp_path):
    header = "case,dicom,DWI Series,Weight (kg),Activity [MBq],Height (m),# uptake minutes"
    (case,) = read_cohort(write_manifest(tmp_path, f"{header}\na,x,6,82,185,1.8,60"))
    assert (case.files.series, case.files.values) == ({"dwi": 6}, {"weight_kg": 82, "activity_mbq": 185})


def test_ct_is_used_with_a_pet_given_by_path_or_by_series_number(tmp_path):
    by_path, by_number = read_cohort(
        write_manifest(tmp_path, "case,dicom,pet,pet_series,ct\na,x,p,,c\nb,x,,7,c")
    )
    assert by_path.files.ct == by_number.files.ct == tmp_path / "c"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_rejected_with_advice(tmp_path, encoding):
    (tmp_path / "cohort.csv").write_text("case,t2w\né,a.nii", encoding=encoding)
    with expect_error(TableError, "CSV UTF-8", problem="encoding"):
        read_cohort(tmp_path / "cohort.csv")


def test_the_cohort_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(cohort, "MAX_CASES", 1)
    with expect_error(LimitExceededError, limit=1):
        read_cohort(write_manifest(tmp_path, "case,t2w\na,a.nii\nb,b.nii"))


def test_case_directories_may_contain_images_studies_or_series(tmp_path, write_series):
    create_files(
        tmp_path,
        "a/T2W.NII.GZ",
        "a/adc.mha",
        "a/Lesion.nrrd",
        "a/t2w.json",
        "b/zones.nii",
        ".git/x",
        "notes.txt",
    )
    write_series(tmp_path / "b/t2w", 1, "t2w")
    write_series(tmp_path / "b/other", 2, "adc")
    write_series(tmp_path / "c/T2W", 1, "t2w")
    a, b, c = tmp_path / "a", tmp_path / "b", tmp_path / "c"
    assert read_cohort(tmp_path) == [
        CohortCase(
            "a",
            CaseFiles(None, {"t2w": a / "T2W.NII.GZ", "adc": a / "adc.mha"}),
            (LesionFiles({"t2w": a / "Lesion.nrrd"}),),
        ),
        CohortCase("b", CaseFiles(b, zones=b / "zones.nii")),
        CohortCase("c", CaseFiles(None, {"t2w": c / "T2W"})),
    ]


def test_two_images_with_one_name_are_ambiguous(tmp_path):
    create_files(tmp_path, "a/t2w.nii", "a/t2w.mha")
    with expect_error(CohortError, "t2w.mha", "t2w.nii", problem="repeated_name"):
        read_cohort(tmp_path)


def test_an_invalid_case_fails_only_when_it_is_loaded(tmp_path, write_series):
    write_series(tmp_path / "good", 1, "t2w")
    *invalid_cases, valid_case = read_cohort(
        write_manifest(tmp_path, "case,t2w\nabsent,absent.nii\nempty,\ngood,good")
    )
    for case in invalid_cases:
        with pytest.raises(InputError):
            load_case(case.files)
    assert load_case(valid_case.files).modalities == ("t2w",)
