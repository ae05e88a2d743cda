"""The options that the text formats share, and the reading of a file range as chunks of complete records."""

import codecs
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, BinaryIO

from msgspec.structs import replace

from zmr.errors import FatalError, UsageError
from zmr.formats import streams
from zmr.formats.base import Part
from zmr.formats.blocks import RecordLocator
from zmr.formats.compression import CODECS, Compression, get_codec
from zmr.formats.hive_partitioning import PartitionedFormat
from zmr.formats.output_metadata import read_output_metadata
from zmr.formats.text.binary_signatures import SIGNATURE_BYTES, describe_binary_file, describe_utf16_file
from zmr.formats.text.separators import SeparatorSplitter, is_self_overlapping
from zmr.formats.text.size_limit import SizeLimitedTextOutput
from zmr.formats.text.splitter import LINE_SPLITTER, Chunks, RecordSplitter, is_long_line
from zmr.formats.text.writer import TextFileWriter, TextOutput
from zmr.model.stages import FileRange
from zmr.units import GB

_MAX_LINE_COUNT_BYTES = GB
"""A range that starts after this offset reports byte offsets, since line numbers require reading all preceding data."""
_ENCODING_SUGGESTION = "set the file's encoding, as in encoding='cp1252', or errors='replace'"
_ERROR_HANDLERS = ("strict", "replace", "ignore", "backslashreplace", "surrogateescape")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True, kw_only=True)
class TextFormat(PartitionedFormat):
    """The base class of the line-oriented formats."""

    encoding: str = "utf-8"
    errors: str = "strict"
    """For reading: the error handler for undecodable bytes, as in `bytes.decode`. By default, they are a bad record."""
    compression: Compression | None = None
    """For writing. An input file is decompressed according to its extension."""

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_decoding(self.encoding, self.errors)
        if self.compression not in (None, *CODECS):
            raise UsageError(f"compression must be one of {', '.join(CODECS)}, not {self.compression!r}")

    def is_splittable(self, path: str) -> bool:
        """Return whether the file at `path` is uncompressed and the encoding is ASCII-compatible."""
        return not get_codec(path) and _is_ascii_compatible(self.encoding)

    def get_format_options(self, file_metadata: Sequence[bytes] = ()) -> dict[str, Any]:
        """Return the encoding, unless it is the default."""
        return {} if self.encoding == "utf-8" else {"encoding": self.encoding}

    def _create_file(self, part: Part, extension: str, record_pattern: bytes = rb"[^\n]*+\n") -> TextOutput:
        """`record_pattern` matches one record with its terminator."""
        suffix = CODECS[self.compression].extensions[0] if self.compression else ""
        if self.max_file_size is not None:
            files = self._create_file_sequence(part)
            return SizeLimitedTextOutput(files, extension + suffix, self.encoding, record_pattern)
        return TextFileWriter(part, extension + suffix, self.encoding)


def validate_decoding(encoding: str, errors: str) -> None:
    """Raise UsageError unless `encoding` and `errors` are valid arguments of `bytes.decode`."""
    try:
        "".encode(encoding)
    except LookupError, TypeError:
        raise UsageError(f"encoding must be the name of a Python text encoding, not {encoding!r}") from None
    if errors not in _ERROR_HANDLERS:
        raise UsageError(f"errors must be one of {', '.join(_ERROR_HANDLERS)}, not {errors!r}")


def is_splittable_text(encoding: str, separator: str | None = None) -> bool:
    """Return whether record boundaries can be found in the encoded bytes, starting at any offset."""
    if separator is None:
        return _is_ascii_compatible(encoding)
    # In an encoding such as Shift JIS, a printable byte can be the second half of a character.
    is_unambiguous = _is_utf8(encoding) or (max(separator) < " " and _is_ascii_compatible(encoding))
    return is_unambiguous and not is_self_overlapping(separator)


@cache
def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


@cache
def _is_ascii_compatible(encoding: str) -> bool:
    """Return whether line terminators and quotes can be found in the encoded bytes, starting at any offset."""
    name = codecs.lookup(encoding).name
    is_stateful = name.startswith(("iso2022", "hz", "utf-7"))
    return name == "utf-8-sig" or ('\r\n"'.encode(name) == b'\r\n"' and not is_stateful)


def _has_utf16_mark(stream: Any) -> bool:
    prefix: bytes = stream.peek(len(codecs.BOM_UTF32_LE))
    return prefix.startswith(_UTF16_MARKS) and not prefix.startswith(codecs.BOM_UTF32_LE)


def _has_byte_pair(data: bytes, pair: bytes) -> bool:
    """Return `pair in data`, several times faster. Chinese and Japanese text has a BOM's first byte in most lines."""
    import numpy as np

    value = np.frombuffer(pair, np.uint16)[0]
    return any((np.frombuffer(data, np.uint16, (len(data) - start) // 2, start) == value).any() for start in (0, 1))


def normalize_newlines(text: str) -> str:
    """Replace CRLF and CR with LF."""
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def split_lines(text: str) -> list[str]:
    """Split `text` at LF, CRLF and CR. `str.splitlines` would also split at form feeds and Unicode separators."""
    lines = normalize_newlines(text).split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


class _Utf8Stream(streams.InputStream):
    """Transcodes a stream to UTF-8."""

    def __init__(self, stream: BinaryIO, encoding: str, errors: str) -> None:
        self._text_stream = io.TextIOWrapper(stream, encoding, errors, newline="")
        self._errors = errors
        self._pending = b""
        self.name = stream.name

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = self._text_stream.read(len(buffer)).encode(errors=self._errors)
        data, self._pending = self._pending[: len(buffer)], self._pending[len(buffer) :]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class TextRangeReader:
    """Reads one range of a text file as chunks of complete records, encoded in `chunk_encoding`."""

    def __init__(
        self,
        file_range: FileRange,
        encoding: str,
        errors: str = "strict",
        separator: str | None = None,
        *,
        must_be_utf8: bool = False,
    ) -> None:
        self.file_range = file_range
        self.path = file_range.path
        self._file_encoding, self._errors, self._separator = encoding, errors, separator
        is_utf8, is_splittable = _is_utf8(encoding), is_splittable_text(encoding, separator)
        self._is_transcoded = not is_utf8 and (must_be_utf8 or not is_splittable)
        self._is_seekable = is_splittable and not (self._is_transcoded or get_codec(self.path))
        self.is_entire_file = not self._is_seekable or file_range.end - file_range.start >= file_range.file_size
        self.chunk_encoding = "utf-8" if is_utf8 or self._is_transcoded else encoding
        self.line_splitter = SeparatorSplitter(separator.encode()) if separator else LINE_SPLITTER
        self._line_count_chunks: Chunks | None = None
        self._line_count_state = (0, 1, b"")
        """The offset up to which lines are counted, the line number there, and the remainder of its chunk."""

    @contextmanager
    def open_stream(self) -> Iterator[BinaryIO]:
        """Open the file at offset 0, as a stream in `chunk_encoding`."""
        try:
            with streams.open_file_range(self.file_range) as stream:
                if _is_utf8(self._file_encoding) and _has_utf16_mark(stream):
                    self._file_encoding, self._is_transcoded = "utf-16", True
                    self._is_seekable, self.is_entire_file = False, True
                if self.file_range.start and not self._is_seekable:
                    # The planner split the file without knowing its encoding. The first range reads all of it.
                    stream.seek(0, io.SEEK_END)
                if self._is_transcoded:
                    stream = io.BufferedReader(
                        _Utf8Stream(stream, self._file_encoding, self._errors), streams.MIN_READ_BYTES
                    )
                yield stream
        except UnicodeError as error:
            message = f"{self.path} is not {self._file_encoding} text ({error}): {_ENCODING_SUGGESTION}"
            raise FatalError(message) from None

    def read_chunks(self, *, arrow: bool = False) -> Chunks:
        """Yield the lines that start in the file range, in larger chunks if `arrow` is set."""
        start, splitter = self.file_range.start, self.line_splitter
        chunk_bytes = streams.BATCH_BYTES if arrow else streams.BLOCK_BYTES
        with self.open_stream() as stream:
            scan_offset = start - splitter.lookback_bytes
            if self._is_seekable and scan_offset >= len(codecs.BOM_UTF8):
                stream.seek(scan_offset)
            else:
                scan_offset = self.read_preamble(stream)
            end = sys.maxsize if self.is_entire_file else self.file_range.end
            yield from splitter.iter_chunks(stream, scan_offset, start, end, chunk_bytes)

    def decode_text(self, data: bytes | memoryview) -> str:
        """Decode `data`, or raise ValueError."""
        try:
            return str(data, self.chunk_encoding, self._errors)
        except UnicodeDecodeError as error:
            message = f"not {self._file_encoding} text (byte {data[error.start]:#04x}): {_ENCODING_SUGGESTION}"
            raise ValueError(message) from None

    def to_utf8(self, data: bytes) -> bytes:
        """Return `data` as valid UTF-8, or raise ValueError."""
        if self.chunk_encoding != "utf-8":
            return self.decode_text(data).encode()
        if data.isascii():
            return data
        text = self.decode_text(data)
        return data if self._errors == "strict" else text.encode()

    def read_entire_file(self) -> Chunks:
        """Yield all lines of the file, including those outside the file range."""
        file_range = replace(self.file_range, start=0, end=self.file_range.file_size)
        return TextRangeReader(file_range, self._file_encoding, self._errors, self._separator).read_chunks()

    def find_content_end(self, padding: bytes) -> int:
        """Return the offset after the last byte of the file that is not in `padding`, or 0."""
        with self.open_stream() as stream:
            if self._is_seekable:
                for offset in reversed(range(0, self.file_range.file_size, streams.MIN_READ_BYTES)):
                    stream.seek(offset)
                    if content := stream.read(streams.MIN_READ_BYTES).rstrip(padding):
                        return offset + len(content)
                return 0
            offset = content_end = 0
            while data := stream.read(streams.BLOCK_BYTES):
                if content := data.rstrip(padding):
                    content_end = offset + len(content)
                offset += len(data)
            return content_end

    def has_byte_order_mark(self, data: bytes) -> bool:
        """Return whether a line of `data` starts with a byte order mark, as in concatenated files."""
        mark = codecs.BOM_UTF8
        if mark[0] not in data or not _has_byte_pair(data, mark[:2]) or self._is_zmr_output:
            return False
        terminators = [self._separator.encode()] if self._separator else [b"\n", b"\r"]
        return data.startswith(mark) or any(terminator + mark in data for terminator in terminators)

    def strip_byte_order_mark(self, record: bytes) -> bytes:
        """Return `record` without leading byte order marks. In a zmr job's output, U+FEFF is data and is preserved."""
        while record.startswith(codecs.BOM_UTF8) and not self._is_zmr_output:
            record = record.removeprefix(codecs.BOM_UTF8)
        return record

    @cached_property
    def _is_zmr_output(self) -> bool:
        return read_output_metadata(self.path).format in ("lines", "jsonl", "csv", "tsv")

    def describe_location(self, offset: int) -> str:
        """Return the path and the line number or byte offset of the record at `offset`."""
        if self.file_range.start > _MAX_LINE_COUNT_BYTES:
            return f"{self.path}, byte {offset:,}"
        return f"{self.path}, line {self._find_line_number(offset)}"

    def _find_line_number(self, offset: int) -> int:
        """Count lines in a separate pass that resumes from the previous call, so that only errors incur the cost."""
        if self._line_count_chunks is None or offset < self._line_count_state[0]:
            self._line_count_chunks, self._line_count_state = self.read_entire_file(), (0, 1, b"")
        position, line_number, remainder = self._line_count_state
        while position < offset:
            if not remainder:
                position, remainder = next(self._line_count_chunks, (offset, b""))
            data, remainder = remainder[: offset - position], remainder[offset - position :]
            position += len(data)
            line_number += self.line_splitter.count_terminators(data)
        self._line_count_state = position, line_number, remainder
        return line_number

    def read_preamble(self, stream: Any) -> int:
        """Reject a file that would be misread as text, skip a byte order mark, and return the resulting offset."""
        prefix = stream.peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]
        description = describe_binary_file(self.path, prefix)
        if not description or self._is_zmr_output:
            description = describe_utf16_file(prefix)
        if description:
            raise FatalError(f"{self.path} is not {self._file_encoding} text, but {description}")
        if not prefix.startswith(codecs.BOM_UTF8):
            return 0
        output_encoding = read_output_metadata(self.path).format_options.get("encoding", "utf-8")
        if self._is_zmr_output and codecs.lookup(output_encoding).name != "utf-8-sig":
            return 0
        return len(stream.read(len(codecs.BOM_UTF8)))


class TextRecordLocator(RecordLocator):
    """Computes the byte offsets of the records in a chunk on first use."""

    record_indexes: list[int] | None = None
    """The index in the chunk of each record in the block, if they differ."""

    def __init__(self, source: TextRangeReader, offset: int, data: bytes, splitter: RecordSplitter = LINE_SPLITTER):
        super().__init__(source.path, offset)
        self._source = source
        # A chunk of one record needs no data to find its offset, and a long one must not stay in memory.
        self._data = b"" if splitter.ends_at_newline and is_long_line(data) else data
        self._splitter = splitter

    @cached_property
    def _offsets(self) -> list[int]:
        return list(accumulate(map(len, self._splitter.split_records(self._data)), initial=self.first_offset))

    def get_offset(self, index: int) -> int:
        """Return the byte offset of the block's record at `index`."""
        return self._offsets[index if self.record_indexes is None else self.record_indexes[index]]

    def describe_location(self, index: int) -> str:
        """Return the path and line number of the block's record at `index`."""
        return self._source.describe_location(self.get_offset(index))
