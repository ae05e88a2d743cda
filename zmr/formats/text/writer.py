"""Encoding and line buffering for the writers of text formats."""

import codecs
from typing import Any

from zmr.formats.base import BufferedRecordError, Part, Sink
from zmr.formats.compression import get_codec
from zmr.formats.streams import BATCH_BYTES, BLOCK_BYTES, PartFileWriter


class TextOutput:
    """The destination of a part's text."""

    has_header = False
    """Whether the first record is a header, which every file needs."""

    def write(self, data: Any) -> int:
        """Write the UTF-8 `data`."""
        raise NotImplementedError

    def finish_file(self) -> None:
        """Stage the output."""
        raise NotImplementedError


class TextFileWriter(PartFileWriter, TextOutput):
    """A part file that transcodes UTF-8 to `encoding`."""

    def __init__(self, part: Part, extension: str, encoding: str) -> None:
        super().__init__(part, extension)
        self._codec = get_codec(extension)
        self._encoding = codecs.lookup(encoding).name
        self._encoder = codecs.getincrementalencoder(encoding)()

    def write(self, data: Any) -> int:
        """Write the UTF-8 `data`, and return its size in the file's encoding."""
        try:
            return super().write(data if self._encoding == "utf-8" else self._encoder.encode(str(data, "utf-8")))
        except UnicodeEncodeError as error:
            raise BufferedRecordError(f"{error.object[error.start]!r} cannot be encoded in {self._encoding}") from None

    def end_member(self) -> int:
        """Start a new member of a compressed file, and return the stored size of the earlier ones."""
        assert self._compressor and self._codec and self._codec.create_compressor
        self._stream.write(self._compressor.flush())
        self._compressor = self._codec.create_compressor()
        return self._stream.tell()


class TextSink(Sink):
    """Buffers lines without terminators. A subclass calls `_flush_lines` when `_remaining_bytes` is exhausted."""

    def __init__(self, file: TextOutput, terminator: str = "\n") -> None:
        self._terminator = terminator
        self._file = file
        self._lines: list[str] = []
        self._remaining_bytes = BLOCK_BYTES

    def close(self) -> None:
        """Write the buffered lines and stage the file."""
        self._flush_lines()
        self._file.finish_file()

    def _flush_lines(self) -> int:
        """Write the buffered lines, and return the capacity of the empty buffer."""
        if self._lines:
            # Only the last line can be long. It is encoded in slices, so that it is never copied in full.
            long_line = self._lines.pop() if len(self._lines[-1]) > BATCH_BYTES else ""
            self._lines.append("")
            try:
                self._file.write(self._terminator.join(self._lines).encode())
                for start in range(0, len(long_line), BATCH_BYTES):
                    self._file.write(long_line[start : start + BATCH_BYTES].encode())
            except UnicodeEncodeError as error:
                context = error.object[max(error.start - 40, 0) : error.end].rpartition("\n")[2]
                raise BufferedRecordError(f"cannot encode the lone surrogate at the end of {context!r}") from None
            if long_line:
                self._file.write(self._terminator.encode())
            self._lines.clear()
        return BLOCK_BYTES
