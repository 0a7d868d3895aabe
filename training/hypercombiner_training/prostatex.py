"""Convert the PROSTATEx extracts to a cohort: `python -m hypercombiner_training.prostatex DATA OUT`."""

import argparse
import csv
import shutil
import tarfile
from pathlib import Path

from hypercombiner.utils.tables import write_csv

CLINICAL_COLUMNS = {"age": "patient_age", "psa": "psa", "grade": "case_ISUP"}
IMAGE_NAMES = {"t2": "t2w", "zones": "zones", "lesion": "lesion"}


def write_cohort(extracts: Path, cohort: Path) -> None:
    """Write one directory per patient, the finding patches, and a manifest with age, PSA and grade."""
    cohort.mkdir(parents=True, exist_ok=True)
    for archive in sorted(extracts.glob("studies/ProstateX-????.tar.xz")):
        with tarfile.open(archive) as study:
            study.extractall(cohort, filter="data")
    for source in [*extracts.glob("t2-crops/*.nii.gz"), *extracts.glob("studies/labels/*.nii.gz")]:
        patient, suffix = source.name.removesuffix(".nii.gz").split("_")
        if name := IMAGE_NAMES.get(suffix):
            (cohort / patient).mkdir(exist_ok=True)
            shutil.copyfile(source, cohort / patient / f"{name}.nii.gz")
    shutil.copyfile(extracts / "finding-patches.npz", cohort / "finding-patches.npz")
    write_manifest(extracts / "clinical.csv", cohort)


def write_manifest(clinical_table: Path, cohort: Path) -> None:
    with clinical_table.open(encoding="utf-8", newline="") as file:
        clinical = {row["ProxID"]: row for row in csv.DictReader(file)}
    rows = []
    for case in sorted(path.name for path in cohort.glob("ProstateX-????")):
        files = {name: f"{case}/{name}.nii.gz" for name in IMAGE_NAMES.values()}
        files = {name: path if (cohort / path).exists() else "" for name, path in files.items()}
        values = {name: clinical.get(case, {}).get(column, "") for name, column in CLINICAL_COLUMNS.items()}
        rows.append({"case": case, "dicom": "" if files["t2w"] else case, **files, **values})
    write_csv(cohort / "manifest.csv", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=write_cohort.__doc__)
    parser.add_argument("extracts", type=Path, metavar="DATA")
    parser.add_argument("cohort", type=Path, metavar="OUT")
    write_cohort(**vars(parser.parse_args()))
