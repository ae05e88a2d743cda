"""The names of the files into which `max_file_size` divides one part."""

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Part
from zmr.formats.streams import PartFileWriter
from zmr.units import KB, format_size, parse_size

MAX_FILES_PER_PART = 10_000
_MIN_FILE_BYTES = KB


def parse_max_file_size(max_file_size: int | str | None) -> int | None:
    """Return the option `max_file_size` in bytes, or raise UsageError."""
    if max_file_size is None:
        return None
    if (size_bytes := parse_size(max_file_size)) < _MIN_FILE_BYTES:
        raise UsageError(f"max_file_size must be at least {format_size(_MIN_FILE_BYTES)}, not {max_file_size!r}")
    return size_bytes


class FileSequence:
    """Creates a part's files. With `max_bytes`, their extensions start with `.c0000`, `.c0001` and so on."""

    def __init__(self, part: Part, max_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self.part = part
        self._file_count = 0

    def get_next_extension(self, extension: str) -> str:
        """Return `extension` with the prefix of the next file."""
        if self._file_count == MAX_FILES_PER_PART:
            raise FatalError(f"max_file_size divides one part into more than {MAX_FILES_PER_PART:,} files: increase it")
        self._file_count += 1
        return extension if self.max_bytes is None else f".c{self._file_count - 1:04}{extension}"

    def create_file(self, extension: str) -> PartFileWriter:
        """Open the next file."""
        return PartFileWriter(self.part, self.get_next_extension(extension))
