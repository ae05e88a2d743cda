"""The `lines` format: one `str` for each line of text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zmr.errors import FatalError, UsageError
from zmr.formats.base import Block, Part, Sink, describe_value
from zmr.formats.blocks import ArrowBlock, ListBlock
from zmr.formats.text.reader import (
    TextFormat,
    TextRangeReader,
    TextRecordLocator,
    is_splittable_text,
    normalize_newlines,
    split_lines,
)
from zmr.formats.text.splitter import is_long_line, view_line_content
from zmr.formats.text.writer import TextSink
from zmr.model.stages import FileRange

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Lines(TextFormat):
    """Reads and writes each line as a `str` without its line terminator."""

    name = "lines"

    separator: str | None = None
    """The only line terminator. By default, lines end at LF, CRLF or CR, and are written with LF."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by:
            raise UsageError(f"by={self.by!r} needs columns, but lines have none: write jsonl, csv, tsv or parquet")
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise UsageError(f"separator must be a str that is not empty, not {self.separator!r}")

    def is_splittable(self, path: str) -> bool:
        """Return whether the file at `path` is uncompressed, and its lines can be found from any offset."""
        return super().is_splittable(path) and is_splittable_text(self.encoding, self.separator)

    def get_format_options(self, file_metadata: Sequence[bytes] = ()) -> dict[str, Any]:
        """Return the encoding and the separator, unless they are the defaults."""
        return super().get_format_options() | ({"separator": self.separator} if self.separator else {})

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the lines that start in `file_range`."""
        source = TextRangeReader(file_range, self.encoding, self.errors, self.separator)
        for offset, data in source.read_chunks(arrow=arrow):
            block = _parse_chunk(
                source, data, TextRecordLocator(source, offset, data, source.line_splitter), self.separator, arrow
            )
            # A line can be very long, so no reference to it outlives its use.
            del data
            yield block
            del block

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes one `.txt` file."""
        if not self.separator:
            return _LinesSink(self._create_file(part, ".txt"))
        record_pattern = b".*?" + re.escape(self.separator.encode())
        return _SeparatedLinesSink(self._create_file(part, ".txt", record_pattern), self.separator)


def _parse_chunk(
    source: TextRangeReader, data: bytes, locator: TextRecordLocator, separator: str | None, arrow: bool
) -> Block:
    if not source.has_byte_order_mark(data):
        with suppress(ValueError):
            if separator:
                lines = source.decode_text(data).split(separator)
                return ListBlock(lines if lines[-1] else lines[:-1], locator, column_name="line")
            if is_long_line(data):
                return ListBlock([source.decode_text(view_line_content(data))], locator, column_name="line")
            if not arrow:
                return ListBlock(split_lines(source.decode_text(data)), locator, column_name="line")
            from zmr.formats.arrow.text_rendering import make_line_batch

            utf8 = source.to_utf8(data)
            if b"\r" in utf8:
                utf8 = normalize_newlines(utf8.decode()).encode()
            return _ArrowLinesBlock(make_line_batch(utf8), locator)
    return _parse_each_line(source, data, locator)


class _ArrowLinesBlock(ArrowBlock):
    def to_records(self) -> list[Any]:
        return list(self.batch.column(0).to_pylist())


def _parse_each_line(source: TextRangeReader, data: bytes, locator: TextRecordLocator) -> Block:
    """Parse a chunk that has byte order marks or undecodable lines."""
    import pyarrow as pa

    lines = map(source.strip_byte_order_mark, source.line_splitter.split_records(data))
    # A byte order mark at the end of the file is an empty concatenated file, not a line.
    records: list[Any] = [source.line_splitter.strip_terminator(line) for line in lines if line]
    decode_errors: dict[int, Exception] = {}
    for index, line in enumerate(records):
        try:
            records[index] = source.decode_text(line)
        except ValueError as error:
            decode_errors[index] = error
    return ListBlock(records, locator, decode_errors, column_name="line", column_types={"line": pa.string()})


class _LinesSink(TextSink):
    def write_records(self, records: Iterable[Any]) -> None:
        append, remaining_bytes = self._lines.append, self._remaining_bytes
        for line in records:
            if not isinstance(line, str):
                raise _make_type_error(line)
            if "\n" in line or "\r" in line:
                raise FatalError(f"{describe_value(line)} has a line terminator: yield each line without one")
            append(line)
            remaining_bytes -= len(line) + 1
            if remaining_bytes < 0:
                remaining_bytes = self._flush_lines()
        self._remaining_bytes = remaining_bytes

    def write_batch(self, batch: pa.RecordBatch) -> None:
        column = _get_only_column(batch)
        if not self.write_values(column):
            self.write_records(column.to_pylist())

    def write_values(self, column: pa.Array) -> bool:
        from zmr.formats.arrow import text_rendering

        if is_plain := text_rendering.is_plain_text(column, "\r\n"):
            self._flush_lines()
            self._file.write(text_rendering.concatenate_rows([column, "\n"]))
        return is_plain


class _SeparatedLinesSink(TextSink):
    def write_records(self, records: Iterable[Any]) -> None:
        separator = self._terminator
        for line in records:
            if not isinstance(line, str):
                raise _make_type_error(line)
            if (line + separator).find(separator) < len(line):
                raise FatalError(f"{describe_value(line)} would be split at the separator {separator!r}")
            self._lines.append(line)
            self._remaining_bytes -= len(line) + 1
            if self._remaining_bytes < 0:
                self._remaining_bytes = self._flush_lines()

    def write_batch(self, batch: pa.RecordBatch) -> None:
        self.write_records(_get_only_column(batch).to_pylist())


def _make_type_error(record: Any) -> FatalError:
    return FatalError(f"a line of text must be a str, not {describe_value(record)}: convert it, or write tsv or jsonl")


def _get_only_column(batch: pa.RecordBatch) -> pa.Array:
    if batch.num_columns != 1:
        raise FatalError(f"lines of text must be one column, not {batch.schema.names}: select one, or write tsv")
    return batch.column(0)
