"""The first rows of a CSV file. Every file range reads the same sample, and so detects the same layout."""

import csv
import re
from collections import Counter
from functools import cached_property
from itertools import islice
from typing import BinaryIO, NamedTuple

from zmr.formats.csv.dialect import Dialect
from zmr.units import MB

_INITIAL_BYTES = 1 << 15
_MAX_BYTES = MB
"""The sample exceeds this only to complete its first line."""
_MIN_LINE_COUNT = 8
_MAX_LINE_COUNT = 50
_SEPARATOR_DIRECTIVE = re.compile(rb'"?sep=([^\w\r\n"])"?[,;\t]*\s*', re.IGNORECASE)


class Sample(NamedTuple):
    """The data that follows the skipped lines."""

    offset: int
    lines: list[bytes]
    """The complete lines, with their terminators."""
    remainder: bytes
    """The other bytes that were read."""
    declared_separator: str | None = None

    def join_first_lines(self) -> bytes:
        """Return the lines from which the layout is detected."""
        blank_count = next((index for index, line in enumerate(self.lines) if line.strip(b",;\t \r\n")), 0)
        return b"".join(self.lines[: blank_count + _MAX_LINE_COUNT])


def read_sample(stream: BinaryIO, offset: int, skip_lines: int, max_row_bytes: int) -> Sample:
    """Read a sample from `stream`, which is at `offset`. It has no lines if the first exceeds `max_row_bytes`."""
    data = b""
    while True:
        read_bytes = max(_INITIAL_BYTES, len(data))
        chunk = stream.read(read_bytes)
        is_at_end = len(chunk) < read_bytes
        lines = (data + chunk).splitlines(keepends=True)
        remainder = b"" if is_at_end else lines.pop()
        offset += sum(map(len, lines[:skip_lines]))
        lines, skip_lines = lines[skip_lines:], max(0, skip_lines - len(lines))
        if is_at_end:
            break
        data = b"".join(lines) + remainder
        line_count = len(list(islice(filter(bytes.strip, lines), _MIN_LINE_COUNT)))
        if line_count == _MIN_LINE_COUNT or len(data) > (_MAX_BYTES if line_count else max_row_bytes):
            break
    return Sample(offset, lines, remainder)


def remove_separator_directive(sample: Sample) -> Sample:
    """Move a spreadsheet's first line of `sep=;` from `lines` to `declared_separator`."""
    lines = sample.lines
    if lines and (directive := _SEPARATOR_DIRECTIVE.fullmatch(lines[0])) and directive[1].isascii():
        return Sample(sample.offset + len(lines[0]), lines[1:], sample.remainder, directive[1].decode())
    return sample


class Row(NamedTuple):
    """A row of the sample that has at least one field with text."""

    fields: list[str]
    """Without surrounding spaces. A row with invalid quoting has its first line as its only field."""
    first_line: int
    end_line: int
    follows_blank_row: bool

    @property
    def filled_count(self) -> int:
        """The number of fields that are not empty."""
        return len(self.fields) - self.fields.count("")

    @property
    def used_count(self) -> int:
        """The number of fields, without trailing empty ones."""
        count = len(self.fields)
        while not self.fields[count - 1]:
            count -= 1
        return count


class Table:
    """The first rows of a sample, as `dialect` parses them."""

    def __init__(self, sample: Sample, dialect: Dialect, encoding: str) -> None:
        self.dialect = dialect
        self.rows: list[Row] = []
        data = dialect.standardize_rows(sample.join_first_lines())
        lines = [line.decode(encoding, "replace") for line in data.splitlines(keepends=True)]
        is_complete = not sample.remainder and len(lines) == len(sample.lines)
        reader = csv.reader((line.lstrip("\ufeff") for line in lines), **dialect.reader_options)
        follows_blank_row = False
        while (first_line := reader.line_num) < len(lines):
            try:
                fields = list(map(str.strip, next(reader)))
            except csv.Error:
                if reader.line_num == len(lines) and self.rows and not is_complete:
                    break
                fields = [lines[first_line].strip()]
            if is_filled := any(fields):
                self.rows.append(Row(fields, first_line, reader.line_num, follows_blank_row))
            follows_blank_row = not is_filled

    @cached_property
    def width(self) -> int:
        """The usual number of fields. The first half of the rows is ignored, since it may be a preamble."""
        counts = Counter(len(row.fields) for row in self.rows[len(self.rows) // 2 :])
        return max(counts, key=lambda width: (counts[width], width == len(self.rows[0].fields), width), default=0)

    @cached_property
    def used_width(self) -> int:
        """`width`, without trailing columns that are always empty."""
        rows = (row for row in self.rows if len(row.fields) == self.width)
        return max((self.width if row.fields[-1] else row.used_count for row in rows), default=0)

    def is_aligned(self, row: Row) -> bool:
        """Return whether `row` has the table's columns, apart from trailing separators."""
        field_count = len(row.fields)
        return field_count == self.width or (field_count >= max(2, self.used_width) and row.used_count <= self.width)

    def list_values(self, column_index: int, first_row_index: int) -> list[str]:
        """Return the values that are not empty in one column."""
        rows = self.rows[first_row_index:]
        return [row.fields[column_index] for row in rows if len(row.fields) > column_index and row.fields[column_index]]
