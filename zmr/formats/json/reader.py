"""The `json` format: the elements of a top-level array, or otherwise each top-level value."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

from zmr.errors import FatalError
from zmr.formats.base import Block, Reader
from zmr.formats.blocks import ListBlock, RecordLocator
from zmr.formats.hive_partitioning import add_partition_columns, get_partition_columns
from zmr.formats.output_metadata import read_output_metadata
from zmr.formats.streams import BATCH_BYTES, BLOCK_BYTES, MAX_RECORD_BYTES
from zmr.formats.text.reader import TextRangeReader, validate_decoding
from zmr.model.stages import FileRange
from zmr.units import format_size

_DECODER = msgspec.json.Decoder()
_MAX_UNCUT_CHUNKS = 4
"""A file of up to this many chunks is decoded with one call."""
_WHITESPACE = b" \t\r\n"
_VALUE_START = re.compile(r"[^ \t\r\n\ufeff]")
_FIRST_KEY = re.compile(rb'\s*\{\s*"[^"\\]{1,100}"')


@dataclass(frozen=True, kw_only=True)
class Json(Reader):
    """Reads each element of a top-level JSON array. A file that is not an array yields each top-level value."""

    encoding: str = "utf-8"
    errors: str = "strict"
    """The error handler for undecodable bytes, as in `bytes.decode`."""

    def __post_init__(self) -> None:
        validate_decoding(self.encoding, self.errors)

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records of the entire file."""
        parser = _DocumentParser(TextRangeReader(file_range, self.encoding, self.errors, must_be_utf8=True))
        blocks = parser.read_blocks(BATCH_BYTES // 4 if arrow else BLOCK_BYTES)
        return add_partition_columns(blocks, get_partition_columns(file_range))


def _try_decode_array(data: bytes) -> list[Any] | None:
    """Return the elements of the array `data`, or None if msgspec rejects it."""
    with suppress(ValueError, RecursionError):
        records: list[Any] = _DECODER.decode(data)
        return records
    return None


class _DocumentParser:
    """Cuts one file into chunks of complete records, and decodes each chunk with one call."""

    def __init__(self, source: TextRangeReader) -> None:
        self._source = source
        self._offset = 0
        """The file offset of the first byte that is not decoded."""
        self._is_at_end = False

    def read_blocks(self, chunk_bytes: int) -> Iterator[ListBlock]:
        record_count = 0
        with self._source.open_stream() as stream:
            for records in self._iter_record_lists(stream, chunk_bytes):
                if records:
                    yield ListBlock(records, RecordLocator(self._source.path, record_count))
                    record_count += len(records)

    def _iter_record_lists(self, stream: BinaryIO, chunk_bytes: int) -> Iterator[list[Any]]:
        self._offset = self._source.read_preamble(stream)
        if self._source.file_range.file_size <= _MAX_UNCUT_CHUNKS * chunk_bytes:
            chunk_bytes = max(chunk_bytes, self._source.file_range.file_size + 1)
        if not (data := self._skip_whitespace(stream, b"", chunk_bytes)):
            return
        if data.startswith(b"[") and read_output_metadata(self._source.path).format != "jsonl":
            if self._is_at_end and (records := _try_decode_array(data)):
                yield records
                return
            self._offset += 1
            yield from self._iter_elements(stream, data[1:], chunk_bytes)
        else:
            yield from self._iter_values(stream, data, chunk_bytes)

    def _read_chunk(self, stream: BinaryIO, chunk_bytes: int) -> bytes:
        chunk = stream.read(chunk_bytes)
        self._is_at_end = len(chunk) < chunk_bytes
        return chunk

    def _skip_whitespace(self, stream: BinaryIO, data: bytes, chunk_bytes: int) -> bytes:
        """Return the unread data from the first byte that is not whitespace, which is empty at the end of the file."""
        while data := data or self._read_chunk(stream, chunk_bytes):
            content = data.lstrip(_WHITESPACE)
            self._offset += len(data) - len(content)
            if data := content:
                break
        return data

    def _iter_elements(self, stream: BinaryIO, data: bytes, chunk_bytes: int) -> Iterator[list[Any]]:
        # A cut that is guessed is exact if the data before it parses. A guess costs much less than a scan.
        delimiter = b"," + match[0] if (match := _FIRST_KEY.match(data)) else b","
        can_guess, is_first_chunk = True, True
        while True:
            if len(data) <= chunk_bytes // 2:
                data += self._read_chunk(stream, chunk_bytes)
            records = None
            if can_guess:
                end = len(data.rstrip(_WHITESPACE)) if self._is_at_end else data.rfind(delimiter) + 1
                if end and data[end - 1] in b",]":
                    records = _try_decode_array(b"[%b]" % data[: end - 1])
                    can_guess = records is not None
            if not records:
                data, end = self._read_to_boundary(stream, data, chunk_bytes, is_array=True)
                records = self._decode_elements(data, end, is_first_chunk)
            is_closed = data[end - 1] != ord(",")
            self._offset, data, is_first_chunk = self._offset + end, data[end:], False
            yield records
            if is_closed:
                break
        if self._skip_whitespace(stream, data, chunk_bytes):
            suggestion = "set read='jsonl' if each line is a record"
            raise self._make_error(self._offset, f"more data follows the top-level array: {suggestion}")

    def _iter_values(self, stream: BinaryIO, data: bytes, chunk_bytes: int) -> Iterator[list[Any]]:
        while data:
            end = len(data)
            if not self._is_at_end:
                data, end = self._read_to_boundary(stream, data, chunk_bytes, is_array=False)
            chunk, data = data[: end or None], data[end or len(data) :]
            try:
                records = _DECODER.decode_lines(chunk)
            except ValueError, RecursionError:
                records = self._decode_with_standard_library(chunk, self._offset)
            self._offset += len(chunk)
            del chunk
            yield records
            data += self._read_chunk(stream, chunk_bytes)

    def _read_to_boundary(
        self, stream: BinaryIO, data: bytes, chunk_bytes: int, *, is_array: bool
    ) -> tuple[bytes, int]:
        """Extend `data` to a complete record. Return it and its last boundary, or 0 if the file ends first."""
        from zmr.formats.json.scanner import BoundaryScanner

        scanner, chunks, size_bytes = BoundaryScanner(is_array), [], 0
        while data:
            chunks.append(data)
            if end := scanner.find_last_boundary(data):
                return b"".join(chunks), size_bytes + end
            size_bytes += len(data)
            if size_bytes > MAX_RECORD_BYTES:
                message = f"a record is longer than the limit of {format_size(MAX_RECORD_BYTES)}"
                raise self._make_error(self._offset, f"{message}. Only a top-level array is read by element")
            data = self._read_chunk(stream, chunk_bytes)
        return b"".join(chunks), 0

    def _decode_elements(self, data: bytes, end: int, is_first_chunk: bool) -> list[Any]:
        """Decode the elements in `data[:end]`, which ends with a comma or a closing bracket unless it is invalid."""
        has_comma = end and data[end - 1] == ord(",")
        array = b"[%b]" % data[: end - 1] if has_comma else b"[" + data[: end or None]
        try:
            records: list[Any] = _DECODER.decode(array)
        except ValueError, RecursionError:
            records = self._decode_with_standard_library(array, self._offset - 1)[0]
        if not records and (has_comma or not is_first_chunk):
            raise self._make_error(self._offset + end - 1, "invalid JSON: a comma is not between two elements")
        return records

    def _decode_with_standard_library(self, data: bytes, offset: int) -> list[Any]:
        """Decode the values in `data`. Unlike msgspec, `json` accepts NaN and lone surrogates, and locates an error."""
        values, position, decode_value = [], 0, json.JSONDecoder().raw_decode
        try:
            text = self._source.decode_text(data)
            while match := _VALUE_START.search(text, position):
                value, position = decode_value(text, match.start())
                values.append(value)
        except json.JSONDecodeError as error:
            context = text[error.pos : error.pos + 30].partition("\n")[0]
            cause = f"{error.msg}, found {context!r}" if context else "the file is truncated"
            offset += len(text[: error.pos].encode(errors="replace"))
            raise self._make_error(offset, f"invalid JSON: {cause}") from None
        except ValueError as error:
            valid_bytes = getattr(error.__context__, "start", 0)
            raise self._make_error(offset + valid_bytes, str(error)) from None
        except RecursionError:
            message = f"JSON nested deeper than Python's recursion limit of {sys.getrecursionlimit()}"
            raise self._make_error(offset, message) from None
        return values

    def _make_error(self, offset: int, message: str) -> FatalError:
        # Lines are not counted by the line reader, since a document may be one line that exceeds its limit.
        line_number, remaining_bytes = 1, offset
        with self._source.open_stream() as stream:
            while remaining_bytes > 0 and (data := stream.read(min(remaining_bytes, BATCH_BYTES))):
                line_number += data.count(b"\n")
                remaining_bytes -= len(data)
        return FatalError(f"{self._source.path}, line {line_number}, byte {offset:,}: {message}")
