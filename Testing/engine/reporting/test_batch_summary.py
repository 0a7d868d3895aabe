from pathlib import Path

import pytest

from hypercombiner.errors import FileAccessError
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase, LesionFiles
from hypercombiner.reporting.batch_summary import COLUMNS, BatchSummary, redact_paths
from hypercombiner.utils.output_directory import OverwriteError
from hypercombiner.utils.tables import CSV_ENCODING

OLDEST_HEADER = "case,status,gland_volume_ml,lesions,highest_confidence,largest_lesion_ml,rule,device,message"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("{study}: no DICOM images", "<dicom>: no DICOM images"),
        ("{study}: the file {inner} is damaged", "<dicom>: the file <a file in dicom> is damaged"),
        ("{study} with {t2w}: two patients", "<dicom> with <t2w>: two patients"),
        ("{study} (series 4): the image is blank", "<dicom> (series 4): the image is blank"),
        ("OSError: cannot open '{inner}'", "OSError: cannot open '<a file in dicom>"),
    ],
)
@pytest.mark.parametrize("spell", [Path, Path.absolute])
def test_input_paths_are_replaced_with_their_roles(message, expected, spell):
    study, t2w = Path("scans/Smith (John)"), Path("scans/Smith (John)/Smith t2.nii.gz")
    text = message.format(study=spell(study), t2w=spell(t2w), inner=spell(study / "SMITH, J/1.dcm"))
    assert redact_paths(text, CaseFiles(study, {"t2w": t2w})) == expected


def test_zone_and_lesion_mask_paths_are_replaced_with_their_roles():
    pz, tz, t2w, adc = (Path(f"Smith {name}.nii") for name in ("pz", "tz", "t2w", "adc"))
    files, lesions = CaseFiles(zones=(pz, tz)), [LesionFiles({"t2w": t2w, "adc": adc})]
    assert redact_paths(f"{pz}; {tz}; {t2w}; {adc}", files, lesions) == "<zones>; <zones>; <lesion>; <lesion>"


def test_the_oldest_summary_format_is_replaced_unless_the_user_added_a_column(tmp_path):
    (path := tmp_path / "summary.csv").write_bytes(f"{OLDEST_HEADER}\r\none,ok\r\n".encode(CSV_ENCODING))
    BatchSummary(path, {})
    assert path.read_text(CSV_ENCODING) == ",".join(COLUMNS) + "\n"
    assert path.read_text(CSV_ENCODING).startswith(OLDEST_HEADER)
    path.write_bytes(f"{OLDEST_HEADER},mine\r\n".encode(CSV_ENCODING))
    with pytest.raises(OverwriteError):
        BatchSummary(path, {})


def test_a_temporary_lock_by_excel_neither_stops_the_batch_nor_loses_a_row(tmp_path, monkeypatch):
    def deny_access(*_, **__):
        raise PermissionError

    summary, case = BatchSummary(tmp_path / "summary.csv", {}), CohortCase("one", CaseFiles())
    with monkeypatch.context() as excel:
        excel.setattr(Path, "open", deny_access)
        summary.add_failure(case, "the image is blank")
    summary.sort_rows([case])
    assert summary.path.read_text(CSV_ENCODING).splitlines()[1].startswith("one,failed,")


def test_a_lasting_lock_by_excel_asks_the_user_to_close_it(tmp_path, monkeypatch):
    def deny_access(*_):
        (error := PermissionError(13, "Access is denied")).winerror = 5
        raise error

    monkeypatch.setattr(Path, "replace", deny_access)
    with pytest.raises(FileAccessError, match="close any program") as caught:
        BatchSummary(tmp_path / "summary.csv", {})
    assert caught.value.sources == (str(tmp_path / "summary.csv"),)
