"""The `zmr` format, which stores any picklable value, between stages or as output.

A file consists of a header, frames of pickled records, an index of the frames, and a footer. The reader of each file
range loads the index and then the frames that start in its range, so it never scans, and always detects truncation.
"""

import math
import reprlib
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from isal.isal_zlib import crc32

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Block, Part, Sink, describe_value
from zmr.formats.blocks import ListBlock, RecordLocator
from zmr.formats.file_sequence import FileSequence
from zmr.formats.hive_partitioning import PartitionedFormat, add_partition_columns, get_partition_columns
from zmr.formats.streams import BATCH_BYTES, open_file_range
from zmr.model.stages import FileRange
from zmr.serialization.pickles import (
    UntrustedClassError,
    join_pickles,
    load_data_pickles,
    load_pickles,
    make_serializer,
)
from zmr.storage.base import TEMPORARY_DIRECTORY

_MAGIC = b"\x89zmr\r\n\x1a"
_VERSION = 1
_HEADER = _MAGIC + bytes([_VERSION])
_FRAME_BYTES = 1 << 16
_INDEX_ENTRY = struct.Struct("<QII")
"""The size, record count and checksum of a frame."""
_FOOTER = struct.Struct(f"<QI{len(_MAGIC)}sB")
"""The size and checksum of the index, the magic number and the version."""


@dataclass(frozen=True, kw_only=True)
class Zmr(PartitionedFormat):
    """Stores any picklable value. Reading unpickles, so read only trusted files."""

    name = "zmr"
    _load_pickles = staticmethod(load_pickles)

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records of the frames that start in `file_range`."""
        blocks = _iter_blocks(file_range, BATCH_BYTES // 4 if arrow else 1, self._load_pickles)
        return add_partition_columns(blocks, get_partition_columns(file_range))

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes `.zmr` files."""
        return _ZmrSink(self._create_file_sequence(part))


class UntrustedZmr(Zmr):
    """Reads only records of plain data, so that a file cannot run code."""

    _load_pickles = staticmethod(load_data_pickles)


def _iter_blocks(
    file_range: FileRange, min_block_bytes: int, load_records: Callable[[bytes, int], list[Any]]
) -> Iterator[ListBlock]:
    records: list[Any] = []
    first_index = block_bytes = 0
    for record_index, record_count, frame in _iter_frames(file_range):
        if not records:
            first_index, block_bytes = record_index, 0
        try:
            records += load_records(frame, record_count)
        except UntrustedClassError as error:
            message = f"{file_range.path} contains pickled objects of {str(error)!r}, and unpickling can run any code"
            raise UsageError(f"{message}. If you trust the file, give its format explicitly as 'zmr'") from None
        except (ImportError, AttributeError) as error:
            message = f"{file_range.path} contains objects of a class that cannot be imported ({error})"
            raise FatalError(f"{message}. Define the class in a module that both writer and reader import") from error
        block_bytes += len(frame)
        if block_bytes >= min_block_bytes:
            yield _make_block(file_range.path, first_index, records)
            records = []
    if records:
        yield _make_block(file_range.path, first_index, records)


def _make_block(path: str, first_index: int, records: list[Any]) -> ListBlock:
    if f"/{TEMPORARY_DIRECTORY}/" in path:
        return ListBlock(records, _IntermediateRecordLocator(path, first_index, records))
    return ListBlock(records, RecordLocator(path, first_index))


@dataclass
class _IntermediateRecordLocator(RecordLocator):
    """Describes a record by its value, since users cannot inspect the files between stages."""

    records: list[Any]

    def describe_location(self, index: int) -> str:
        return f"the record {reprlib.repr(self.records[index])} from the previous step"


def _iter_frames(file_range: FileRange) -> Iterator[tuple[int, int, bytes]]:
    """Yield the first record index, record count and data of each frame that starts in `file_range`."""
    with open_file_range(file_range, decompress=False) as stream:
        offset, record_index = len(_HEADER), 0
        for size_bytes, record_count, checksum in _INDEX_ENTRY.iter_unpack(_read_index(stream, file_range)):
            if offset >= file_range.end:
                return
            if offset >= file_range.start:
                yield record_index, record_count, _read_section(stream, "frame", offset, size_bytes, checksum)
            offset += size_bytes
            record_index += record_count


def _read_section(stream: BinaryIO, section_name: str, offset: int, size_bytes: int, checksum: int) -> bytes:
    """Read a frame or the index, and verify its `checksum`."""
    stream.seek(offset)
    data = stream.read(size_bytes)
    if crc32(data) != checksum:
        raise FatalError(f"{stream.name} is corrupt: checksum mismatch in the {section_name} at byte {offset:,}")
    return data


def _read_index(stream: BinaryIO, file_range: FileRange) -> bytes:
    path, file_size = file_range.path, file_range.file_size
    header = stream.read(len(_HEADER)) if file_range.start == 0 else _HEADER
    if not header.startswith(_MAGIC):
        raise FatalError(f"{path} is not in the zmr format")
    index_end = file_size - _FOOTER.size
    stream.seek(max(index_end, 0))
    index_bytes, checksum, magic, version = _FOOTER.unpack(stream.read(_FOOTER.size).ljust(_FOOTER.size))
    if magic != _MAGIC or index_bytes > index_end:
        raise FatalError(f"{path} is truncated, or not in the zmr format: no footer ends at byte {file_size:,}")
    if version != _VERSION or header != _HEADER:
        raise FatalError(f"{path} is not in version {_VERSION} of the zmr format, the only supported version")
    index = _read_section(stream, "index", index_end - index_bytes, index_bytes, checksum)
    # A zeroed footer describes an empty index with a valid checksum.
    frame_bytes = sum(size_bytes for size_bytes, _, _ in _INDEX_ENTRY.iter_unpack(index))
    if len(_HEADER) + frame_bytes + index_bytes != index_end:
        raise FatalError(f"{path} is corrupt: its index does not account for its {file_size:,} bytes")
    return index


class _ZmrSink(Sink):
    def __init__(self, files: FileSequence) -> None:
        self._files = files
        self._serialize_record = make_serializer(is_portable=True)
        self._pickles: list[bytes] = []
        self._open_file()
        self._remaining_bytes = self._get_frame_capacity()

    def write_records(self, records: Iterable[Any]) -> None:
        serialize_record, append, remaining_bytes = self._serialize_record, self._pickles.append, self._remaining_bytes
        for record in records:
            try:
                pickled = serialize_record(record)
            except Exception as error:
                raise FatalError(f"{describe_value(record)} cannot be pickled: {error}") from None
            append(pickled)
            remaining_bytes -= len(pickled)
            if remaining_bytes <= 0:
                self._flush_frame()
                remaining_bytes = self._get_frame_capacity()
        self._remaining_bytes = remaining_bytes

    def close(self) -> None:
        self._write_frame(self._pickles)
        self._finish_file()

    def _open_file(self) -> None:
        self._file = self._files.create_file(".zmr")
        self._file.write(_HEADER)
        self._index = bytearray()

    def _finish_file(self) -> None:
        self._file.write(self._index + _FOOTER.pack(len(self._index), crc32(self._index), _MAGIC, _VERSION))
        self._file.finish_file()

    def _get_free_bytes(self) -> float:
        """Return the size of the largest frame that fits in the current file."""
        used_bytes = self._file.tell() + len(self._index) + _INDEX_ENTRY.size + _FOOTER.size
        return (self._files.max_bytes or math.inf) - used_bytes

    def _get_frame_capacity(self) -> float:
        return min(_FRAME_BYTES, self._get_free_bytes())

    def _flush_frame(self) -> None:
        """Write the buffered records. If they do not all fit, the last one starts the next file."""
        is_too_large = self._files.max_bytes and sum(map(len, self._pickles)) > self._get_free_bytes()
        if is_too_large and (self._index or len(self._pickles) > 1):
            self._write_frame(self._pickles[:-1])
            del self._pickles[:-1]
            self._finish_file()
            self._open_file()
        self._write_frame(self._pickles)
        self._pickles.clear()

    def _write_frame(self, pickles: list[bytes]) -> None:
        if pickles:
            frame = join_pickles(pickles)
            self._index += _INDEX_ENTRY.pack(len(frame), len(pickles), crc32(frame))
            self._file.write(frame)
