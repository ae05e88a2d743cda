"""The protocols of user-defined readers and writers, and their adapters to the engine's interfaces."""

import copy
import io
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, BinaryIO, Protocol, runtime_checkable

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Block, Part, Reader, Sink, Writer
from zmr.formats.blocks import ListBlock, RecordLocator
from zmr.formats.record_buffer import RecordSpillBuffer
from zmr.formats.streams import BLOCK_BYTES, PartFileWriter, open_file_range
from zmr.model.stages import FileRange

_BATCH_RECORDS = 1024


@runtime_checkable
class RecordReader(Protocol):
    """A user-defined input format."""

    def read(self, stream: BinaryIO, /) -> Iterable[Any]:
        """Yield all records of one file. `stream` is decompressed, and its `name` is the path of the file."""


@runtime_checkable
class RecordWriter(Protocol):
    """A user-defined output format."""

    @property
    def extension(self) -> str:
        """The file extension, such as `.xml`. With `.xml.gz`, zmr compresses the stream."""

    def write(self, stream: BinaryIO, records: Iterator[Any], /) -> object:
        """Write all `records` of one file. This is called once for each part, even if the part has no records."""


class CustomReader(Reader):
    """Adapts a `RecordReader`."""

    def __init__(self, reader: RecordReader) -> None:
        self._reader = reader

    @property
    def unpacks_archives(self) -> bool:
        """The user's attribute of this name. By default, True."""
        return bool(getattr(self._reader, "unpacks_archives", True))

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records of the entire file."""
        record_count = 0
        with open_file_range(file_range) as stream:
            try:
                # A reader may mutate a record when it resumes, so each is either yielded immediately or copied.
                records = self._reader.read(stream)
                if arrow:
                    records = map(copy.deepcopy, records)
                for batch in batched(records, _BATCH_RECORDS if arrow else 1, strict=False):
                    yield ListBlock(list(batch), RecordLocator(file_range.path, record_count))
                    record_count += len(batch)
            except Exception as error:
                error.add_note(f"while reading {file_range.path}, after {record_count:,} records")
                raise


class CustomWriter(Writer):
    """Adapts a `RecordWriter`."""

    def __init__(self, writer: RecordWriter) -> None:
        extension = writer.extension
        if not (isinstance(extension, str) and extension.startswith(".") and "/" not in extension):
            raise UsageError(f"a writer's extension must start with a dot, as in '.xml', but is {extension!r}")
        self._writer = writer

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that calls the user's writer when it is closed."""
        return _CustomSink(self._writer, part)


class _CustomSink(Sink):
    """Buffers the records, since they arrive in many calls and the user's writer takes them in one."""

    def __init__(self, writer: RecordWriter, part: Part) -> None:
        self._writer = writer
        self._part = part
        self._buffer = RecordSpillBuffer()

    def write_records(self, records: Iterable[Any]) -> None:
        for record in records:
            self._buffer.add_record(record)

    def close(self) -> None:
        file = PartFileWriter(self._part, self._writer.extension)
        records = self._buffer.iter_records()
        with io.BufferedWriter(file, BLOCK_BYTES) as stream:
            self._writer.write(stream, records)
        for _ in records:
            raise FatalError(f"{type(self._writer).__name__}.write returned before it had consumed every record")
        self._buffer.close()
        file.finish_file()
