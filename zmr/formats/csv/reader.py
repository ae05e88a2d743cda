"""The reader of CSV and TSV files."""

import csv
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, BinaryIO

from zmr.errors import FatalError
from zmr.formats.blocks import ArrowBlock, ListBlock, LocatedBlock
from zmr.formats.csv.empty_rows import EmptyRowPolicy
from zmr.formats.csv.fields import FieldParser
from zmr.formats.csv.layout import Layout, detect_layout
from zmr.formats.csv.options import CsvOptions
from zmr.formats.csv.row_boundaries import QuotedRowSplitter, create_row_splitter
from zmr.formats.csv.sample import read_sample, remove_separator_directive
from zmr.formats.streams import BATCH_BYTES, BLOCK_BYTES, MAX_RECORD_BYTES, prepend_bytes
from zmr.formats.text.reader import TextRangeReader, TextRecordLocator, split_lines
from zmr.formats.text.splitter import Chunks, is_long_line, view_line_content
from zmr.model.stages import FileRange
from zmr.units import parse_size

_BLOCK_BYTES = 2 * BLOCK_BYTES  # Each call of Arrow's parser has a high fixed cost.
_MIN_ARROW_BYTES = 1 << 14


class _MalformedRowError(ValueError):
    """A row has invalid quoting or an unexpected field count."""


class CsvRangeReader:
    """Reads one file range. With `is_job_output`, zmr wrote the file, so nothing about it is detected."""

    def __init__(self, options: CsvOptions, file_range: FileRange, partition_columns: list[str], is_job_output: bool):
        self._options = options
        self._partition_columns = partition_columns
        self._is_job_output = is_job_output
        # In an encoding such as Shift JIS, the byte of `escape` can be the second half of a character.
        self._source = TextRangeReader(file_range, options.encoding, options.errors, must_be_utf8=bool(options.escape))
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))

    def read_blocks(self, arrow: bool) -> Iterator[LocatedBlock]:
        """Yield the rows that start in the file range, in larger blocks if `arrow` is set."""
        with self._source.open_stream() as stream:
            parser, chunks = self._open_chunks(stream, BATCH_BYTES if arrow else _BLOCK_BYTES)
            for offset, data in chunks:
                if len(block := parser.parse_chunk(offset, data, arrow)):
                    yield block

    def _open_chunks(self, stream: BinaryIO, chunk_bytes: int) -> tuple[_ChunkParser, Chunks]:
        """Detect the layout. Return its parser, and the chunks of the data rows that start in the file range."""
        source, options = self._source, self._options
        max_row_bytes = parse_size(options.max_row_size)
        sample = read_sample(stream, source.read_preamble(stream), options.skip_lines, max_row_bytes)
        if not self._is_job_output:
            sample = remove_separator_directive(sample)
        try:
            if sample.remainder and not any(map(bytes.strip, sample.lines)):
                raise ValueError(f"the first row is longer than max_row_size={options.max_row_size!r}")
            layout = detect_layout(source, sample, options, self._partition_columns, self._is_job_output)
        except ValueError as error:
            raise FatalError(f"{source.describe_location(sample.offset)}: {error}") from None
        parser = _ChunkParser(source, options, layout, EmptyRowPolicy(source, options, layout, sample))
        splitter, data_offset = parser.splitter, layout.data_offset
        if source.is_entire_file:
            unread_data = b"".join([*sample.lines, sample.remainder])[data_offset - sample.offset :]
            return parser, splitter.iter_chunks(
                prepend_bytes(unread_data, stream), data_offset, 0, sys.maxsize, chunk_bytes
            )
        start, end = source.file_range.start, source.file_range.end
        if data_offset >= end:
            return parser, iter(())
        scan_offset = max(start - 1, data_offset)
        if isinstance(splitter, QuotedRowSplitter):
            scan_offset = splitter.find_preceding_row(stream, scan_offset, data_offset)
        stream.seek(scan_offset)
        return parser, splitter.iter_chunks(stream, scan_offset, start, end, chunk_bytes)


class _ChunkParser:
    """Parses each chunk in bulk, and row by row only if it may contain a bad record."""

    def __init__(self, source: TextRangeReader, options: CsvOptions, layout: Layout, policy: EmptyRowPolicy) -> None:
        self._empty_row_policy = policy
        self.splitter = create_row_splitter(layout.dialect, parse_size(options.max_row_size))
        self._source, self._options, self._layout = source, options, layout
        self._names, self._dialect, self._header_row = layout.names, layout.dialect, layout.header_row
        self._reader_options = layout.dialect.reader_options
        self._null_texts = options.null_texts
        if "" in self._null_texts and layout.dialect.quote:
            self._reader_options = self._reader_options | {"quoting": csv.QUOTE_NOTNULL}
        self._omitted_indexes = layout.list_omitted_indexes()
        self._used_names = [name for index, name in enumerate(layout.names) if index not in layout.unused_indexes]
        self._min_field_count = layout.names.index(self._used_names[-1]) + 1 if self._used_names else 0
        self._has_one_column = max(layout.field_count, len(layout.names)) == 1
        self._has_ambiguous_quotes = layout.dialect.separator == "\t" and options.quote is ...

    def parse_chunk(self, offset: int, data: bytes, arrow: bool) -> LocatedBlock:
        """Parse the complete rows in `data`, which is at `offset`."""
        locator = TextRecordLocator(self._source, offset, data, self.splitter)
        standard_data, quote = self._dialect.standardize_rows(data), self._dialect.quote
        # Arrow builds dicts of strings faster than Python does, but it copies a long line several times.
        is_long_unquoted = is_long_line(data) and not (quote and quote.encode() in data)
        should_use_arrow = arrow or not (self._options.types or is_long_unquoted or len(data) < _MIN_ARROW_BYTES)
        block = self._parse_with_arrow(standard_data, locator) if should_use_arrow else None
        if block is None and not arrow:
            block = self._parse_with_python(standard_data, locator)
        if block is None or self._should_check_rows(data, len(block)):
            return self._parse_each_row(data, locator, arrow)
        return block

    def _should_check_rows(self, data: bytes, row_count: int) -> bool:
        """Return whether a chunk that parsed successfully may still contain a bad record."""
        if self._source.has_byte_order_mark(data):
            return True
        has_header_text = self._header_row and self._header_row in data
        if has_header_text and any(map(self._is_repeated_header, self.splitter.split_records(data))):
            return True
        has_multiline_row = self._has_ambiguous_quotes and b'"' in data and len(data.splitlines()) > row_count
        return has_multiline_row and any(map(self._has_merged_rows, self.splitter.split_records(data)))

    def _is_repeated_header(self, row: bytes) -> bool:
        return row.rstrip(b"\r\n") == self._header_row

    def _has_merged_rows(self, row: bytes) -> bool:
        """Return whether `row` is probably several rows of an unquoted TSV file, joined by a literal quote."""
        lines = row.splitlines() if self._has_ambiguous_quotes else []
        tab_counts = {line.count(b"\t") for line in lines if line}
        if len(lines) < 2 or len(tab_counts) > 1 or (self._names and tab_counts != {len(self._names) - 1}):
            return False
        return 0 < self._count_fields(row) <= row.count(b"\t")  # At least one tab is inside quotes.

    def _count_fields(self, row: bytes) -> int:
        """Return the number of fields in `row`, or 0 if it cannot be parsed."""
        with suppress(ValueError):
            return len(self._parse_fields(row))
        return 0

    def _parse_fields(self, row: bytes) -> list[Any]:
        text = self._source.decode_text(self._dialect.standardize_rows(row))
        try:
            return next(csv.reader([text], **self._reader_options), [])
        except csv.Error as error:
            suggestion = self._suggest_escape(row) or "check separator=, or set quote=None if quotes are literal"
            raise _MalformedRowError(f"invalid quoting ({error}): {suggestion}") from None

    def _suggest_escape(self, row: bytes) -> str:
        quote = self._dialect.quote
        is_escaped = quote and not self._dialect.escape and b"\\" + quote.encode() in row
        return r"set escape='\\' if a backslash escapes quotes, as in Spark's CSV" if is_escaped else ""

    def _split_rows(self, text: str) -> list[list[Any]]:
        """Return the fields of each row. `str.split` is twice as fast as `csv`, which parses only the quoted lines."""
        separator, quote = self._dialect.separator, self._dialect.quote or "\n"
        if "" not in self._null_texts:
            lines = split_lines(text)
            quoted_lines = [line for line in lines if quote in line]
            with suppress(csv.Error):
                quoted_rows = list(csv.reader(quoted_lines, **self._reader_options))[::-1]
                if len(quoted_rows) == len(quoted_lines):
                    return [quoted_rows.pop() if quote in line else line.split(separator) for line in lines]
        return list(csv.reader(io.StringIO(text, newline=""), **self._reader_options))

    def _replace_null_texts(self, fields: list[Any]) -> list[Any]:
        # With quotes, `csv` has already replaced each empty field that is not quoted.
        null_texts, has_quotes = self._null_texts, self._dialect.quote
        return [None if field in null_texts and (field or not has_quotes) else field for field in fields]

    def _parse_with_python(self, data: bytes, locator: TextRecordLocator) -> LocatedBlock | None:
        """Parse a chunk in bulk, or return None if any row is empty or invalid."""
        names = self._used_names
        with suppress(ValueError, IndexError, csv.Error):
            content = view_line_content(data) if is_long_line(data) else data
            rows = self._split_rows(self._source.decode_text(content))
            field_count = self._layout.field_count if names else len(rows[0])
            if set(map(len, rows)) != {field_count} or not all(map(any, rows)):
                return None
            if field_count == 1 and not self._has_one_column:  # A line may have only spaces.
                return None
            if any(any(map(itemgetter(index), rows)) for index in self._omitted_indexes):
                return None
            if self._null_texts:
                rows = list(map(self._replace_null_texts, rows))
            for index, parser in self._layout.parsers.items():
                if parser.column_type is not str:
                    _convert_column(rows, index, parser)
            for index in reversed(self._omitted_indexes):
                for row in rows:
                    del row[index]
            return ListBlock(list(map(dict, map(zip, repeat(names), rows)) if names else map(tuple, rows)), locator)
        return None

    def _parse_with_arrow(self, data: bytes, locator: TextRecordLocator) -> LocatedBlock | None:
        """Parse a chunk in bulk, or return None if Arrow's result could differ from Python's."""
        from zmr.formats.csv.arrow_reader import parse_csv_batch

        splitter = self.splitter
        if not self._names or (isinstance(splitter, QuotedRowSplitter) and not splitter.is_well_quoted(data)):
            return None
        batch = parse_csv_batch(data, self._source.chunk_encoding, self._layout, self._null_texts)
        return None if batch is None else ArrowBlock(batch, locator)

    def _parse_each_row(self, data: bytes, locator: TextRecordLocator, arrow: bool) -> LocatedBlock:
        """Parse a chunk row by row, and record an error for each bad row."""
        records: list[Any] = []
        decode_errors: dict[int, Exception] = {}
        locator.record_indexes = []
        end_offset = locator.first_offset
        for row_index, row in enumerate(self.splitter.split_records(data)):
            end_offset += len(row)
            try:
                record = self._parse_row(row, end_offset - len(row))
                row_records = [] if record is None else [record]
            except ValueError as error:
                # An unmatched quote can merge many rows, so each line counts as one bad record.
                row_records = row.splitlines() if isinstance(error, _MalformedRowError) else [row.rstrip(b"\r\n")]
                line_count = len(row_records)
                cause = ValueError(f"{error} (the row spans {line_count:,} lines)" if line_count > 1 else str(error))
                decode_errors |= dict.fromkeys(range(len(records), len(records) + line_count), cause)
            records += row_records
            locator.record_indexes += [row_index] * len(row_records)
        block = ListBlock(records, locator, decode_errors)
        if arrow:
            from zmr.formats.csv.arrow_reader import get_arrow_type

            block.column_types = {name: get_arrow_type(self._options.types.get(name, str)) for name in self._used_names}
        return block

    def _parse_row(self, raw_row: bytes, offset: int) -> Any:
        """Return the record for `raw_row`, or None if the row is skipped. Raise ValueError if it is invalid."""
        row = self._source.strip_byte_order_mark(raw_row)
        names, fields = self._names, self._parse_fields(row)
        if row and not fields and self._has_one_column and self._empty_row_policy.should_keep_line(offset):
            fields = [None if "" in self._null_texts else ""]
        if not fields or not (self._has_one_column or row.strip(b" \r\n")):
            return None
        # After a byte order mark, the column names are another file's header, even in a different order.
        is_next_header = row != raw_row and self._options.header is None and set(fields) == set(names)
        if is_next_header or (self._header_row and self._is_repeated_header(row)):
            raise ValueError("the header is repeated, as in concatenated files: set header=True if this row is data")
        if self._has_merged_rows(row):
            suggestion = "set quote=None if quotes are literal, otherwise quote='\"'"
            raise _MalformedRowError(f"a quote joins lines that each look like a row: {suggestion}")
        if len(fields) > 1 and not any(fields) and not self._empty_row_policy.should_keep_row(len(fields), offset):
            return None
        if names:
            self._validate_field_count(row, fields)
        fields = self._replace_null_texts(fields) if self._null_texts else fields
        for index, parser in self._layout.parsers.items():
            if index >= len(fields):
                raise ValueError(f"the row has {len(fields)} fields, but types= names column {index}")
            fields[index] = parser.convert_field(fields[index])
        if not names:
            return tuple(fields)
        record = dict(zip(names, fields, strict=False))
        for index in self._layout.unused_indexes:
            if not record.get(names[index], True):
                del record[names[index]]
        return record

    def _validate_field_count(self, row: bytes, fields: list[Any]) -> None:
        name_count = len(self._names)
        max_count = max(name_count, self._layout.field_count)
        if not self._min_field_count <= len(fields) <= max_count or any(fields[name_count:]):
            message = (
                f"the row has {len(fields)} fields, {fields!r:.100}, but the columns are {self._used_names!r:.200}"
            )
            suggestion = self._suggest_escape(row) or "if those are incorrect, set separator=, skip_lines= or names="
            raise _MalformedRowError(f"{message}: {suggestion}")


def _convert_column(rows: list[list[Any]], index: int, parser: FieldParser) -> None:
    parse_standard = parser.parse_standard
    for row in rows:
        text = row[index]
        try:
            row[index] = parse_standard(text) if text else None
        except Exception:  # A user's function in `types` may raise any exception.
            row[index] = parser.convert_field(text)
