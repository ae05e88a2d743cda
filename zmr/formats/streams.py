"""The byte streams under every format: input file ranges and output part files."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from zmr.errors import FatalError, InputChangedError
from zmr.formats.base import Part
from zmr.formats.compression import DECOMPRESSION_ERRORS, MAX_WINDOW_BYTES, Codec, get_codec, is_window_error
from zmr.model.stages import FileRange
from zmr.storage import get_store
from zmr.storage.paths import is_url
from zmr.units import MB, format_size

MAX_RECORD_BYTES = 256 * MB
BLOCK_BYTES = 1 << 17
"""Small enough that the Python objects of a block stay in the CPU cache."""
BATCH_BYTES = 1 << 22
MIN_READ_BYTES = 1 << 14
"""The initial size of a read outside the file range."""
_READ_AHEAD_BYTES = 1 << 22
_SMALL_FILE_BYTES = 1 << 19
_open_streams: WeakValueDictionary[str, BinaryIO] = WeakValueDictionary()
"""The stream of the stored bytes of each open file, by path."""


class MemberRange(FileRange, frozen=True, gc=True):
    """An entire member of an archive. It exists only inside a task, and its `path` is not a path in a store."""

    content: bytes = b""
    open_file: Callable[[], Any] | None = None
    """Opens a member that is too large to be in `content`."""
    count_bytes: Callable[[int], None] | None = None
    """Receives the decompressed sizes of a compressed member, and raises past the archive's expansion limit."""


@contextmanager
def open_file_range(file_range: FileRange, *, decompress: bool = True, read_ahead: bool = True) -> Iterator[BinaryIO]:
    """Open the file of `file_range` at offset 0. The stream is seekable unless it is decompressed."""
    with _open_file(file_range) as file:
        raw_stream = _ReadAheadStream(file, file_range)
        codec = get_codec(file_range.path) if decompress else None
        if not codec and file_range.file_size <= _SMALL_FILE_BYTES and not is_url(file_range.path):
            read_ahead = False  # A read that exceeds the buffer bypasses it, which saves a copy.
        range_bytes = file_range.end - file_range.start if read_ahead else 0
        stream: BinaryIO = io.BufferedReader(raw_stream, min(_READ_AHEAD_BYTES, range_bytes + MIN_READ_BYTES))
        _open_streams[file_range.path] = stream
        if codec:
            reject_empty_file(file_range, "a compressed file")
            count_bytes = file_range.count_bytes if isinstance(file_range, MemberRange) else None
            stream = io.BufferedReader(_DecompressingStream(stream, raw_stream, codec, count_bytes), BLOCK_BYTES)
        yield stream


def get_read_fraction(file_range: FileRange) -> float:
    """Return the fraction of `file_range` that precedes the position of its stream, or 1 if that is not open."""
    offset = file_range.end
    if stream := _open_streams.get(file_range.path):
        with suppress(ValueError):  # The reader has closed it.
            offset = min(max(stream.tell(), file_range.start), file_range.end)
    return (offset - file_range.start) / max(1, file_range.end - file_range.start)


def _open_file(file_range: FileRange) -> Any:
    if isinstance(file_range, MemberRange):
        return file_range.open_file() if file_range.open_file else io.BytesIO(file_range.content)
    return get_store(file_range.path).open_file(file_range.path, file_range.version)


def prepend_bytes(prefix: bytes, stream: BinaryIO) -> BinaryIO:
    """Return a stream of `prefix` and then the remainder of `stream`, so that data can be read again without a seek."""
    return io.BufferedReader(_PrefixedStream(prefix, stream), MIN_READ_BYTES)


def reject_empty_file(file_range: FileRange, file_type: str) -> None:
    """Raise FatalError if the file of `file_range` has 0 bytes, since its `file_type` always has a header."""
    if file_range.file_size == 0:
        message = f"{file_range.path} has 0 bytes, but {file_type} is never empty"
        raise FatalError(f"{message}: it is truncated, as after a failed download. Replace or remove it")


class InputStream(io.RawIOBase):
    """The base class of raw input streams. A subclass implements `readinto` and advances `_position`."""

    _position = 0

    def readable(self) -> bool:
        """Return True."""
        return True

    def tell(self) -> int:
        """Return the offset of the next byte."""
        return self._position


class _PrefixedStream(InputStream):
    def __init__(self, prefix: bytes, stream: Any) -> None:
        self._prefix, self._stream = io.BytesIO(prefix), stream
        self.name = stream.name

    def readinto(self, buffer: Any) -> int:
        byte_count: int = self._prefix.readinto(buffer) or self._stream.readinto(buffer)
        self._position += byte_count
        return byte_count


class _ReadAheadStream(InputStream):
    """Makes large reads inside a file range, and small but growing ones outside it, for stores with high latency."""

    def __init__(self, file: Any, file_range: FileRange) -> None:
        self._file = file
        self._range = file_range
        self._bytes_outside_range = 0
        self.name = file_range.path
        self.has_storage_error = False

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._range.file_size)[whence]
        self._file.seek(self._position)
        self._bytes_outside_range = 0
        return self._position

    def readinto(self, buffer: Any) -> int:
        position, file_size = self._position, self._range.file_size
        if position >= file_size:
            return 0
        is_in_range = self._range.start - MIN_READ_BYTES <= position < self._range.end
        max_bytes = MIN_READ_BYTES + (self._range.end - position if is_in_range else self._bytes_outside_range)
        try:
            byte_count: int = self._file.readinto(memoryview(buffer)[: min(max_bytes, file_size - position)])
        except Exception:
            self.has_storage_error = True
            raise
        if not byte_count:
            raise InputChangedError(
                f"{self.name} ends at byte {position:,}, but had {file_size:,} when the job was planned"
            )
        self._position += byte_count
        if not is_in_range:
            self._bytes_outside_range += byte_count
        return byte_count


class _DecompressingStream(InputStream):
    def __init__(
        self,
        compressed_stream: BinaryIO,
        raw_stream: _ReadAheadStream,
        codec: Codec,
        count_bytes: Callable[[int], None] | None,
    ) -> None:
        self._count_bytes = count_bytes
        self._open_source = partial(codec.open_reader, compressed_stream)
        self._source: Any = None
        self._raw_stream = raw_stream
        self.name = raw_stream.name

    def readinto(self, buffer: Any) -> int:
        try:
            if self._source is None:  # Opening it may read a header, and so fail.
                self._source = self._open_source()
            data = self._source.read(len(buffer))
        except DECOMPRESSION_ERRORS as error:
            if self._raw_stream.has_storage_error:  # It may be transient, so it must stay retryable.
                raise
            if is_window_error(error):
                limit = format_size(MAX_WINDOW_BYTES)
                raise FatalError(f"{self.name} needs a compression window above the limit of {limit}") from None
            message = f"{self.name} is truncated, corrupt, or not compressed as its extension indicates"
            raise FatalError(f"{message} (after {self._position:,} decompressed bytes): {error}") from None
        if self._count_bytes:
            self._count_bytes(len(data))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class PartFileWriter(io.RawIOBase):
    """One output file, compressed according to its extension.

    Only `finish_file` stages the file. `close` must not, since libraries and the garbage collector call it.
    """

    def __init__(self, part: Part, extension: str) -> None:
        codec = get_codec(extension)
        self._compressor = codec.create_compressor() if codec and codec.create_compressor else None
        self._stream = part.create_file(extension)
        self._position = 0

    def writable(self) -> bool:
        """Return True."""
        return True

    def tell(self) -> int:
        """Return the number of uncompressed bytes written."""
        return self._position

    def write(self, data: Any) -> int:
        """Write all of `data`, and return its length."""
        self._stream.write(self._compressor.compress(data) if self._compressor else data)
        self._position += len(data)
        return len(data)

    def finish_file(self) -> None:
        """Flush the compressor and stage the file."""
        if self._compressor:
            self._stream.write(self._compressor.flush())
        self._stream.close()
