"""List and read the files of a directory or a zip archive.

Archives are read in place, so that no copy of patient data is written to disk.
"""

import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, override

from hypercombiner.errors import LimitExceededError
from hypercombiner.io.errors import FileFormatError
from hypercombiner.utils.filesystem import MAX_STUDY_FILES, is_dicomdir, walk_files

MAX_FILE_BYTES = 2 << 30
MAX_ARCHIVE_BYTES = 16 << 30
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)
_EXTRACT_ADVICE = "extract the study, and give its directory"


class Archive:
    """An open zip file. It closes when the last of its members is garbage-collected."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.zip_file = zipfile.ZipFile(path)
        except (*ZIP_ERRORS, ValueError):
            raise FileFormatError.from_corrupt_file(path) from None
        # Cached, because the frames of a multi-frame file are read one at a time.
        self.read_entry = lru_cache(maxsize=1)(partial(_read_entry, self.zip_file))

    def list_members(self) -> list["ArchiveMember"]:
        members = [ArchiveMember(self, e) for e in self.zip_file.infolist() if not e.filename.endswith("/")]
        members = [member for member in members if not member.name.startswith("._")]
        if any(member.entry.flag_bits & 1 for member in members):
            raise FileFormatError(f"{self.path} requires a password; {_EXTRACT_ADVICE}", problem="encrypted")
        if {member.entry.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            reason = f"{self.path} uses a compression method other than Deflate; {_EXTRACT_ADVICE}"
            raise FileFormatError(reason, problem="compression")
        return members


def _read_entry(zip_file: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Read a whole entry, to verify its checksum. `ZipFile.read` would inflate past the declared size."""
    with zip_file.open(entry) as stream:
        return stream.read(entry.file_size)


@dataclass(frozen=True, eq=False)
class ArchiveMember:
    """A file in an archive, with the subset of the `Path` interface that the DICOM reader needs."""

    archive: Archive
    entry: zipfile.ZipInfo

    @override
    def __str__(self) -> str:
        return f"{self.archive.path}/{self.entry.filename}"

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    @property
    def parent(self) -> PurePosixPath:
        return PurePosixPath(str(self)).parent

    def open(self, _mode: str) -> IO[bytes]:
        return self.archive.zip_file.open(self.entry)


type SourceFile = Path | ArchiveMember


def get_file_size(file: SourceFile) -> int:
    return file.entry.file_size if isinstance(file, ArchiveMember) else file.stat().st_size


def read_byte_range(file: SourceFile, start: int, count: int) -> bytes:
    if isinstance(file, ArchiveMember):
        return file.archive.read_entry(file.entry)[start : start + count]
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(count)


def is_archive(path: SourceFile) -> bool:
    return path.name.lower().endswith(".zip")


def list_files(source: Path) -> list[SourceFile]:
    """Return the files of a directory, a DICOMDIR's directory or an archive, or else `source` itself."""
    if source.is_dir() or (is_dicomdir(source) and source.is_file()):
        return enforce_file_limits(walk_files(source if source.is_dir() else source.parent))
    source.stat()  # Raises FileNotFoundError for a missing path.
    return enforce_file_limits(Archive(source).list_members() if is_archive(source) else [source])


def enforce_file_limits(files: Iterable[SourceFile]) -> list[SourceFile]:
    """Return the files as a list, if their count and their extracted size are within the limits."""
    if len(files := list(islice(files, MAX_STUDY_FILES + 1))) > MAX_STUDY_FILES:
        reason = f"the input has more than {MAX_STUDY_FILES:,} files; give the directory of one study"
        raise LimitExceededError(reason, limit=MAX_STUDY_FILES)
    sizes = [get_file_size(file) for file in files if isinstance(file, ArchiveMember)]
    if (total := sum(sizes)) > MAX_ARCHIVE_BYTES or max(sizes, default=0) > MAX_FILE_BYTES:
        limits = f"{MAX_ARCHIVE_BYTES >> 30} GiB, or {MAX_FILE_BYTES >> 30} GiB in one file"
        limit = MAX_ARCHIVE_BYTES if total > MAX_ARCHIVE_BYTES else MAX_FILE_BYTES
        raise LimitExceededError(f"the archive expands past {limits}; {_EXTRACT_ADVICE}", limit=limit)
    return files
