"""The adapter that makes every reader accept archives."""

from collections.abc import Iterable, Iterator

from zmr.formats.archives.paths import is_archive_path
from zmr.formats.base import Block, Reader
from zmr.model.stages import FileRange


class ArchiveReader(Reader):
    """Applies `reader` to each member of an archive, and to any other file directly."""

    def __init__(self, reader: Reader) -> None:
        self.is_columnar = reader.is_columnar
        self.reader = reader

    @property
    def unpacks_archives(self) -> bool:
        """False, since this reader takes the archive itself."""
        return False

    def is_splittable(self, path: str) -> bool:
        """Return whether `path` is not an archive, and `reader` can split it."""
        return not is_archive_path(path) and self.reader.is_splittable(path)

    def validate_files(self, files: Iterable[FileRange], /) -> None:
        """Validate `files` with `reader`."""
        self.reader.validate_files(files)

    def read_blocks(self, file_range: FileRange, /, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records that start in `file_range`."""
        if not is_archive_path(file_range.path):
            return self.reader.read_blocks(file_range, arrow=arrow)
        from zmr.formats.archives.members import read_members

        return read_members(self.reader, file_range, arrow)
