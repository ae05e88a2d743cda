"""The file format between stages: frames of `block_codec` or Arrow IPC, an index of the frames, and a footer.

The records of a file are addressed as if all had the same size, so a byte range selects an exact range of records.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from zmr.errors import FatalError
from zmr.formats.base import Block, Part, Reader, Sink, Writer
from zmr.formats.intermediate.blocks import ColumnBlock, PairBlock, RowBlock, ValueBlock, decode_payload
from zmr.formats.streams import PartFileWriter, open_file_range
from zmr.graph.stage import INTERMEDIATE_FORMAT
from zmr.model.stages import FileContents, FileRange, StoredFile
from zmr.shuffle.key_order import compute_hash_prefixes
from zmr.shuffle.pair_encoder import iter_value_columns
from zmr.task_context import Position, current_task

_MAGIC_AND_VERSION = b"zmrc\x01"
_MAX_BLOCK_VALUES = 1 << 15
"""Bounds the Python objects of a block of rows, since a frame is as large as the batch that was written."""
_INDEX_ENTRY = struct.Struct("<QIIII")
_FOOTER = struct.Struct(f"<QI{len(_MAGIC_AND_VERSION)}s")
"""The size and checksum of the index, and the version of the format."""


class Frame(NamedTuple):
    """The location of one frame, and its entry in the index."""

    offset: int
    size_bytes: int
    record_count: int
    checksum: int
    first_hash: int
    last_hash: int


class Intermediate(Reader, Writer):
    """Stores any picklable records, as typed columns where possible."""

    name = INTERMEDIATE_FORMAT

    def is_splittable(self, path: str) -> bool:
        """Return True."""
        return True

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records that `file_range` addresses."""
        with open_file_range(file_range, decompress=False) as stream:
            frames = read_index(stream, file_range.file_size)
            records = file_range.to_record_range(sum(frame.record_count for frame in frames))
            first_index = 0
            for frame in frames:
                start, end = max(0, records.start - first_index), min(frame.record_count, records.stop - first_index)
                if start < end:
                    frame_block = read_frame(stream, frame)
                    step = end - start
                    if isinstance(frame_block, RowBlock) and not arrow:
                        step = max(1, _MAX_BLOCK_VALUES // max(1, frame_block.batch.num_columns))
                    for block_start in range(start, end, step):
                        block = frame_block.slice_rows(slice(block_start, min(end, block_start + step)))
                        block.first_position = Position(file_range.path, first_index + block_start)
                        read_count = first_index + block_start + len(block) - records.start
                        current_task.read_fraction = read_count / len(records)
                        yield block
                first_index += frame.record_count

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes one file."""
        return IntermediateSink(PartFileWriter(part, ".columns"))

    def get_format_options(self, file_metadata: Sequence[bytes] = (), /) -> dict[str, Any]:
        """Return the `FileContents` of each part."""
        return {"contents": [msgspec.msgpack.decode(metadata) for metadata in file_metadata]}


@contextmanager
def open_stored_file(file: StoredFile) -> Iterator[BinaryIO]:
    """Open `file` for `read_index` and `read_frame`."""
    with open_file_range(file.make_range(0, file.contents.record_count), decompress=False, read_ahead=False) as stream:
        yield stream


def read_index(stream: BinaryIO, file_size: int) -> list[Frame]:
    """Return the frames of the file that `stream` reads."""
    index_end = file_size - _FOOTER.size
    stream.seek(max(index_end, 0))
    index_bytes, checksum, magic = _FOOTER.unpack(stream.read(_FOOTER.size).ljust(_FOOTER.size))
    if magic != _MAGIC_AND_VERSION or index_bytes > index_end:
        raise FatalError(f"{stream.name} is truncated, or was written by another version of zmr")
    frames, offset = [], 0
    for entry in _INDEX_ENTRY.iter_unpack(_read_section(stream, index_end - index_bytes, index_bytes, checksum)):
        frames.append(Frame(offset, *entry))
        offset += frames[-1].size_bytes
    return frames


def read_frame(stream: BinaryIO, frame: Frame) -> ColumnBlock:
    """Read, verify and decode `frame`."""
    payload = _read_section(stream, frame.offset, frame.size_bytes, frame.checksum)
    return decode_payload(payload)


def _read_section(stream: BinaryIO, offset: int, size_bytes: int, checksum: int) -> bytes:
    stream.seek(offset)
    data = stream.read(size_bytes)
    if crc32(data) != checksum:
        raise FatalError(f"{stream.name} is corrupt: checksum mismatch in the {size_bytes:,} bytes at byte {offset:,}")
    return data


class IntermediateSink(Sink):
    """Writes each block as one frame."""

    def __init__(self, file: PartFileWriter) -> None:
        self._file = file
        self._frames: list[Frame] = []
        self._key_types: set[str] = set()

    def write_records(self, records: Iterable[Any]) -> None:
        """Encode and write `records`."""
        for column in iter_value_columns(iter(records)):
            self.write_block(ValueBlock(column))

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Write the rows of `batch`, which must not be empty, with their Arrow types."""
        self.write_block(RowBlock(batch))

    def write_block(self, block: ColumnBlock) -> None:
        """Write the columns of `block`, which must not be empty."""
        hashes = [0, 0]
        if isinstance(block, PairBlock):
            self._key_types |= block.batch.keys.list_type_names()
            hashes = compute_hash_prefixes(block.batch.keys.take_rows(np.array([0, len(block) - 1]))).tolist()
        payload = block.encode_payload()
        self._frames.append(Frame(self._file.tell(), len(payload), len(block), crc32(payload), *hashes))
        self._file.write(payload)

    def close(self) -> None:
        """Write the index and the footer."""
        frames = self._frames
        record_count = sum(frame.record_count for frame in frames)
        self._file.write(bytes(max(0, record_count - self._file.tell())))  # Each record needs its own address.
        index = b"".join(_INDEX_ENTRY.pack(*frame[1:]) for frame in frames)
        self._file.write(index + _FOOTER.pack(len(index), crc32(index), _MAGIC_AND_VERSION))
        self._file.finish_file()
        hashes = (frames[0].first_hash, frames[-1].last_hash) if frames else (0, 0)
        self.file_metadata = msgspec.msgpack.encode(FileContents(record_count, *hashes, tuple(sorted(self._key_types))))
