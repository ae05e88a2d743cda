"""Splits a stream into chunks of complete records. Each record belongs to the file range in which it starts."""

import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from zmr.errors import FatalError
from zmr.formats.streams import MAX_RECORD_BYTES, MIN_READ_BYTES
from zmr.units import format_size

LINE_END = re.compile(rb"\r\n?|\n")
LONG_LINE_BYTES = 1 << 22
"""A line of at least this length is read into a separate chunk, and is not copied."""

type Chunks = Iterator[tuple[int, bytes]]
"""The file offset and data of each chunk."""


class RecordSplitter:
    """Finds records that end at LF, CRLF or CR, as in Python's text files. `data` starts at a record boundary."""

    max_record_bytes = MAX_RECORD_BYTES
    ends_at_newline = True
    lookback_bytes = 1
    """The distance before an offset from which a scan finds a record that starts at that offset."""
    _size_limit_suggestion = ""

    def find_last_record_end(self, data: bytes, stop: int) -> int:
        """Return the end offset of the last complete record in `data[:stop]`, or 0."""
        newline = data.rfind(b"\n", 0, stop)
        return max(newline, data.rfind(b"\r", newline + 1, stop)) + 1

    def find_next_record_end(self, data: bytes, start: int) -> int:
        """Return the end offset of the record at `start`, or `len(data)` if it is incomplete."""
        match = LINE_END.search(data, start)
        return match.end() if match else len(data)

    def split_records(self, data: bytes) -> list[bytes]:
        """Return the records in `data`, with their line terminators."""
        return data.splitlines(keepends=True)

    def strip_terminator(self, record: bytes) -> bytes:
        """Return `record` without its line terminator."""
        return record.rstrip(b"\r\n")

    def count_terminators(self, data: bytes) -> int:
        """Return the number of line terminators in `data`."""
        return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)

    def find_record_start(self, data: bytes, offset: int) -> int:
        """Return the offset of the first record that starts at or after `offset`."""
        return self.find_next_record_end(data, self.find_last_record_end(data, offset - 1)) if offset > 0 else 0

    def iter_chunks(self, stream: BinaryIO, offset: int, start: int, end: int, chunk_bytes: int) -> Chunks:
        """Yield the records that start in `[start, end)`, in chunks of about `chunk_bytes`.

        `stream` is positioned at `offset`, from which a scan finds the correct record boundaries.
        """
        max_bytes = self.max_record_bytes
        data = b""
        while offset < end and not (offset < start and offset + len(data) > end):
            previous_length = len(data)
            is_long = previous_length >= LONG_LINE_BYTES and self.ends_at_newline and _find_line_end(data) < 0
            if is_long:
                # A line that started in an earlier range is read only up to the end of this range.
                data = _complete_line(stream, data, min(max_bytes, end - offset) if offset < start else max_bytes)
                is_at_end = len(data) == previous_length
            else:
                # No read exceeds the limit, so only the first record of a chunk can.
                read_bytes = min(max_bytes, max(min(chunk_bytes, end - offset), MIN_READ_BYTES, len(data)))
                data += stream.read(read_bytes)
                # After a short read, the last chunk needs no scan, unless its last record is unterminated.
                is_terminated = self.ends_at_newline and data.endswith(b"\n")
                is_at_end = len(data) - previous_length < (read_bytes if is_terminated else 1)
            if len(data) > max_bytes and self.find_next_record_end(data, 0) > max_bytes:
                raise self._make_size_error(stream.name, offset)
            # A final CR may be the first byte of a CRLF, unless `_complete_line` has already checked.
            stop = len(data) - 1 if data.endswith(b"\r") and not is_long else len(data)
            chunk_end = len(data) if is_at_end else self.find_last_record_end(data, stop)
            if offset + chunk_end > end:
                chunk_end = self.find_record_start(data, end - offset)
            chunk_start = chunk_end if offset + chunk_end <= start else self.find_record_start(data, start - offset)
            # The chunk is popped, so that this frame holds no reference to it while the caller runs.
            pending = [(offset + chunk_start, data[chunk_start:chunk_end])]
            offset, data = offset + chunk_end, data[chunk_end:]
            if chunk_start < chunk_end:
                yield pending.pop()
            if is_at_end:
                return

    def _make_size_error(self, path: str, offset: int) -> FatalError:
        limit = f"{format_size(self.max_record_bytes)}{self._size_limit_suggestion}"
        return FatalError(f"{path}, byte {offset:,}: a record is longer than the limit of {limit}")


LINE_SPLITTER = RecordSplitter()


def is_long_line(data: bytes) -> bool:
    """Return whether `data` is exactly one line, of at least `LONG_LINE_BYTES`."""
    return len(data) >= LONG_LINE_BYTES and _find_line_end(data) in (-1, len(view_line_content(data)))


def view_line_content(line: bytes) -> memoryview:
    """Return `line` without its line terminator, and without copying it."""
    terminator_length = 2 if line.endswith(b"\r\n") else int(line.endswith((b"\r", b"\n")))
    return memoryview(line)[: len(line) - terminator_length]


def _find_line_end(data: bytes) -> int:
    """Return the index of the first CR or LF, or -1. On long data, this is much faster than `LINE_END`."""
    newline = data.find(b"\n")
    carriage_return = data.find(b"\r", 0, newline if newline >= 0 else len(data))
    return carriage_return if carriage_return >= 0 else newline


def _complete_line(stream: Any, prefix: bytes, max_bytes: int) -> bytes:
    """Return `prefix` and the remainder of its line, with the terminator. Stop early once that exceeds `max_bytes`."""
    # A BytesIO grows in place and returns its buffer, whereas each concatenation would copy the line.
    line = io.BytesIO()
    line.write(prefix)
    while line.tell() <= max_bytes and (buffered := stream.peek(1)):
        index = _find_line_end(buffered)
        line.write(stream.read(index + 1 if index >= 0 else len(buffered)))
        if index >= 0:
            if buffered[index] == ord("\r") and stream.peek(1).startswith(b"\n"):
                line.write(stream.read(1))
            break
    return line.getvalue()
