"""The `files` format: one record for each file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zmr.errors import FatalError
from zmr.formats.base import Block, Reader
from zmr.formats.blocks import ListBlock, RecordLocator
from zmr.formats.compression import get_codec
from zmr.formats.streams import BLOCK_BYTES, MAX_RECORD_BYTES, MemberRange, open_file_range
from zmr.model.stages import FileRange
from zmr.units import format_size


class File(NamedTuple):
    """The path and contents of an input file."""

    path: str
    bytes: bytes


@dataclass(frozen=True, kw_only=True)
class Files(Reader):
    """Reads each file as a `File`."""

    decompress: bool = True
    """If False, a compressed file or an archive is returned as stored."""

    @property
    def unpacks_archives(self) -> bool:
        """Whether `decompress` is set."""
        return self.decompress

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield one block with one record."""
        yield ListBlock([File(file_range.path, self._read_contents(file_range))], _FileLocator(file_range.path, 0))

    def _read_contents(self, file_range: FileRange) -> bytes:
        if isinstance(file_range, MemberRange) and not (file_range.open_file or get_codec(file_range.path)):
            return file_range.content
        chunks: list[bytes] = []
        size_bytes = 0
        if file_range.file_size <= MAX_RECORD_BYTES:
            with open_file_range(file_range, decompress=self.decompress, read_ahead=False) as stream:
                while size_bytes <= MAX_RECORD_BYTES:
                    if not (chunk := stream.read(BLOCK_BYTES if chunks else file_range.file_size + 1)):
                        return b"".join(chunks)
                    chunks.append(chunk)
                    size_bytes += len(chunk)
        limit = format_size(MAX_RECORD_BYTES)
        raise FatalError(f"{file_range.path} exceeds the limit of {limit}: stream it with a custom reader")


class _FileLocator(RecordLocator):
    def describe_location(self, index: int) -> str:
        return self.path
