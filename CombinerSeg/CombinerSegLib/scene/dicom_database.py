"""Access to Slicer's DICOM database."""

from pathlib import Path
from typing import Any

import slicer


def get_open_database() -> Any:
    database = getattr(slicer, "dicomDatabase", None)  # The DICOM module sets it after start-up.
    return database if database is not None and database.isOpen else None


def add_to_database(paths: list[Path]) -> bool:
    """Copy the files into the database, so that the originals may move. Return whether any were added."""
    import ctk

    if not paths or (database := get_open_database()) is None:
        return False
    indexer = ctk.ctkDICOMIndexer()
    indexer.addListOfFiles(database, [str(path) for path in paths], True)
    indexer.waitForImportFinished()
    return True
