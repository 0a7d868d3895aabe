"""`summary.csv`: one row for each case of a batch."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from hypercombiner.errors import report_write_errors
from hypercombiner.io.cases import CaseFiles
from hypercombiner.io.cohort_case import CohortCase, LesionFiles
from hypercombiner.utils.filesystem import is_dicomdir, write_atomically
from hypercombiner.utils.output_directory import OverwriteError, Report, list_previous_results
from hypercombiner.utils.tables import CSV_ENCODING, Row, write_csv

COLUMNS = (
    *("case", "status", "gland_volume_ml", "lesions", "highest_confidence", "largest_lesion_ml", "rule"),
    *("device", "message", "psa_density_ng_ml2", "diffusion_offset_mm", "highest_significance"),
    "case_score",
)
_MIN_COLUMN_COUNT = 9  # Every release's summary starts with this many of COLUMNS.
STALE_RESULTS_NOTE = " (The results in this case's directory are from a previous run.)"


class BatchSummary:
    """Writes each row as soon as it is added, so that a stopped batch keeps its record."""

    def __init__(self, path: Path, finished_reports: Mapping[str, Report]) -> None:
        self.path = path
        self.rows = {name: _build_row(name, report) for name, report in finished_reports.items()}
        counts = range(_MIN_COLUMN_COUNT, len(COLUMNS) + 1)
        headers = tuple((",".join(COLUMNS[:count]) + "\r\n").encode(CSV_ENCODING) for count in counts)
        if path.exists() and not path.read_bytes().startswith(headers):
            reason = "this file is not a batch summary; move it, or choose another output directory"
            raise OverwriteError(reason, sources=(str(path),))
        self._rewrite_file([*self.rows.values()])

    def add_result(self, case: CohortCase, report: Report) -> None:
        self._append_row(case, _build_row(case.name, report))

    def add_failure(self, case: CohortCase, message: str) -> None:
        note = STALE_RESULTS_NOTE if list_previous_results(self.path.with_name(case.name)) else ""
        message = redact_paths(message, case.files) + note
        self._append_row(case, {"case": case.name, "status": "failed", "message": message})

    def sort_rows(self, cases: Iterable[CohortCase]) -> None:
        """Rewrite the file in the order of `cases`, instead of the order of completion."""
        self._rewrite_file([self.rows[case.name] for case in cases])

    def _append_row(self, case: CohortCase, row: Row) -> None:
        self.rows[case.name] = row
        # Excel locks a file that it has open. No row is lost, since `sort_rows` writes them all again.
        with report_write_errors(self.path), suppress(PermissionError):
            write_csv(self.path, [row], COLUMNS, append=True)

    def _rewrite_file(self, rows: list[Row]) -> None:
        with write_atomically(self.path) as temporary_path:
            write_csv(temporary_path, rows, COLUMNS)


def _build_row(case_name: str, report: Report) -> Row:
    lesions = report["lesions"]
    scores = [lesion["significance"] for lesion in lesions]
    return {
        "case": case_name,
        "status": "ok",
        "gland_volume_ml": report["gland_volume_ml"],
        "lesions": len(lesions),
        "highest_confidence": max((lesion["confidence"] for lesion in lesions), default=None),
        "largest_lesion_ml": max((lesion["volume_ml"] for lesion in lesions), default=None),
        "rule": report["rule"]["words"],
        "device": report["device"],
        "message": " ".join(report["notes"]),
        "psa_density_ng_ml2": report["psa_density_ng_ml2"],
        "diffusion_offset_mm": (report["alignment"] or {}).get("offset_mm"),
        "highest_significance": None if None in scores else max(scores, default=None),
        "case_score": report["case_score"],
    }


def redact_paths(message: str, files: CaseFiles, lesions: Iterable[LesionFiles] = ()) -> str:
    """Replace each input path with its role, such as `<t2w>`, since file names often identify the patient."""
    masks = [("lesion", path) for lesion in lesions for path in lesion.masks.values()]
    roles = {
        str(spelling): role
        for role, path in (*files.list_paths(), *masks)
        for root in ([path, path.parent] if is_dicomdir(path) else [path])
        for spelling in (root, root.absolute(), root.resolve())
    }
    if not roles:
        return message
    roots = "|".join(map(re.escape, sorted(roles, key=len, reverse=True)))
    subpath = r"[/\\].*?(?=: |; | is | cannot |$)"
    pattern = re.compile(rf"(?<![\w/\\.-])({roots})(?:({subpath})|(?![\w.]))")
    return pattern.sub(lambda match: f"<{'a file in ' if match[2] else ''}{roles[match[1]]}>", message)
