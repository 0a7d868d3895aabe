from collections import Counter

import pytest

from hypercombiner.errors import InvalidValueError, MissingInputError
from hypercombiner_training.data.folds import TEST_FOLD, Folds, SplitConfig


@pytest.fixture
def read_folds(tmp_path):
    def read_text(text, **options):
        (tmp_path / "folds.csv").write_text(text, encoding="utf-8")
        return Folds(SplitConfig(folds=tmp_path / "folds.csv", **options))

    return read_text


@pytest.mark.parametrize("cell", ["4", "04", "4.0", "4,00"])
def test_a_fold_number_is_read_as_a_spreadsheet_writes_it(read_folds, cell):
    text = f"patient;fold\np0;{cell}\n"
    assert read_folds(text, validation_fold=4).is_validation("p0")
    assert read_folds(text, test_fold="04").get_fold("p0") == TEST_FOLD


def test_a_patient_in_two_folds_is_rejected(read_folds):
    folds = read_folds("\ufeffPatient;Fold\np0;1\np1;test\np2;0\np1;1\n")
    with pytest.raises(InvalidValueError, match="line 5: patient p1") as caught:
        folds.get_fold("p0")
    assert caught.value.name == "patient"


@pytest.mark.parametrize("row", ["", "p2,", "p2,tset", "p2,1.5", "p2,-1"])
def test_a_patient_without_a_valid_fold_is_rejected(read_folds, row):
    with pytest.raises(InvalidValueError, match="p2") as caught:
        read_folds(f"patient,fold\np0,1\n{row}\n").get_fold("p2")
    assert caught.value.name == "fold"


@pytest.mark.parametrize("header", ["patient,split", "patient,fold,fold"])
def test_a_table_needs_one_fold_column(read_folds, header):
    with pytest.raises(MissingInputError) as caught:
        read_folds(f"{header}\np0,1\n").get_fold("p0")
    assert caught.value.name == "fold"


def test_a_small_cohort_is_stratified_by_lesion():
    has_lesion = {f"patient {number}": number < 10 for number in range(25)}
    folds = Folds(SplitConfig()).stratify_patients(has_lesion)
    counts = Counter((folds.get_fold(patient), positive) for patient, positive in has_lesion.items())
    assert counts == {(str(fold), positive): 3 - positive for fold in range(5) for positive in (True, False)}
