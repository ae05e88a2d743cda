"""Finds the row boundaries of a CSV file whose quoted fields may contain line terminators.

At the start of a line, a parser is either between rows or inside quotes. To find a row near an offset, we scan from an
earlier offset under both hypotheses. Once they converge on the same row, that row is certain. A hypothesis is
discarded if it implies a row longer than the limit, since such a row fails the job in the range where it starts.
"""

import re
from itertools import accumulate, pairwise
from typing import BinaryIO

from zmr.formats.csv.dialect import Dialect, has_paired_quotes
from zmr.formats.streams import MIN_READ_BYTES
from zmr.formats.text.splitter import LINE_END, LINE_SPLITTER, RecordSplitter

_UNKNOWN_OFFSET = -1


class QuotedRowSplitter(RecordSplitter):
    """Finds rows as the `csv` module does: a quote is special only at the start of a field."""

    _size_limit_suggestion = (
        ": check for an unclosed quote, set escape= if quotes are escaped, or increase max_row_size="
    )

    def __init__(self, separator: bytes, quote: bytes, max_record_bytes: int) -> None:
        self.max_record_bytes = max_record_bytes
        self._separator, self._quote = separator, quote
        patterns = {b"quote": re.escape(quote), b"delimiters": re.escape(separator) + rb"\r\n"}
        # In concatenated files, a byte order mark can precede the first field of any row.
        patterns[b"start"] = rb"(?:(?<![^%(delimiters)s])|(?<=\xef\xbb\xbf)(?<![^\r\n\xbf]\xef\xbb\xbf))" % patterns
        patterns[b"text"] = rb"[^%(quote)s]*+" % patterns
        patterns[b"quoted"] = rb"%(start)s%(quote)s%(text)s(?:%(quote)s%(quote)s%(text)s)*+%(quote)s" % patterns
        row = rb"(?:[^%(quote)s\r\n]++|%(quoted)s|(?!%(start)s)%(quote)s)*+(?:\r\n?|\n)" % patterns
        self._row_pattern = re.compile(row)
        self._rows_pattern = re.compile(rb"(?:%s)*+" % row)
        self._row_or_remainder_pattern = re.compile(row + rb"|.+", re.DOTALL)
        self._closed_quotes_pattern = re.compile(rb"(?:[^%(quote)s]++|%(quoted)s|(?!%(start)s)%(quote)s)*+" % patterns)
        self._well_quoted_cache = b"", 0
        """Data and the length of its well-quoted prefix. A chunk is checked when it is split and when it is parsed."""

    def find_last_record_end(self, data: bytes, stop: int) -> int:
        """Return the end offset of the last complete row in `data[:stop]`, or 0."""
        first_quote = data.find(self._quote, 0, stop)
        last_line_end = super().find_last_record_end(data, stop)
        if first_quote < 0:
            return last_line_end
        start = super().find_last_record_end(data, first_quote)
        if has_paired_quotes(memoryview(data)[start:last_line_end], self._separator, self._quote):  # A fast path.
            self._well_quoted_cache = data, last_line_end
            return last_line_end
        if self._closed_quotes_pattern.fullmatch(data, start, last_line_end):
            return last_line_end
        match = self._rows_pattern.match(data, start, stop)
        return match.end() if match else 0

    def find_next_record_end(self, data: bytes, start: int) -> int:
        """Return the end offset of the row at `start`, or `len(data)` if it is incomplete."""
        match = self._row_pattern.match(data, start)
        return match.end() if match else len(data)

    def split_records(self, data: bytes) -> list[bytes]:
        """Return the rows in `data`, with their line terminators."""
        return self._row_or_remainder_pattern.findall(data) if self._quote in data else super().split_records(data)

    def is_well_quoted(self, data: bytes) -> bool:
        """Return whether every quote in `data` belongs to a quoted field, so that all parsers agree on it."""
        cached_data, length = self._well_quoted_cache
        is_cached = len(data) == length and cached_data.startswith(data)
        return is_cached or self._quote not in data or has_paired_quotes(data, self._separator, self._quote)

    def find_preceding_row(self, stream: BinaryIO, offset: int, first_row_offset: int) -> int:
        """Return the offset of a row that starts between `first_row_offset`, which is a row start, and `offset`."""
        lookback_bytes = MIN_READ_BYTES
        while True:
            position = max(offset - lookback_bytes, first_row_offset)
            candidates = self._find_candidate_rows(stream, position, offset, position == first_row_offset)
            if len(candidates) == 1:
                return candidates.pop()
            lookback_bytes = max(4 * lookback_bytes, self.max_record_bytes + MIN_READ_BYTES)

    def _find_candidate_rows(self, stream: BinaryIO, position: int, offset: int, is_row_start: bool) -> set[int]:
        """Return the offset of the last row before `offset`, under each viable hypothesis about `position`."""
        stream.seek(position)
        # Each hypothesis is the offset of its last row, and the bytes read from that row.
        hypotheses = {position: b""}
        if not is_row_start:
            data = b""
            while not (line_end := LINE_END.search(data)):
                position += len(data)
                if not (data := stream.read(min(MIN_READ_BYTES, offset - position))):
                    return set()
            position = stream.seek(position + line_end.end())
            hypotheses = {position: b"", _UNKNOWN_OFFSET: self._quote}
        while chunk := stream.read(min(self.max_record_bytes + MIN_READ_BYTES, offset - position)):
            position += len(chunk)
            viable_hypotheses = {}
            for row_offset, partial_row in hypotheses.items():
                data = partial_row + chunk
                row_end = self.find_last_record_end(data, len(data))
                if len(data) - row_end <= self.max_record_bytes:
                    viable_hypotheses[position - len(data) + row_end if row_end else row_offset] = data[row_end:]
            if not viable_hypotheses:
                raise self._make_size_error(stream.name, max(0, *hypotheses))
            hypotheses = viable_hypotheses
        return set() if _UNKNOWN_OFFSET in hypotheses else set(hypotheses)


class _MaskingRowSplitter(QuotedRowSplitter):
    """Finds the rows of a dialect that has escapes or padding."""

    def __init__(self, dialect: Dialect, quote: bytes, max_record_bytes: int) -> None:
        super().__init__(dialect.separator.encode(), quote, max_record_bytes)
        self._mask_rows = dialect.mask_rows

    def find_last_record_end(self, data: bytes, stop: int) -> int:
        return super().find_last_record_end(self._mask_rows(data), stop)

    def find_next_record_end(self, data: bytes, start: int) -> int:
        return super().find_next_record_end(self._mask_rows(data), start)

    def split_records(self, data: bytes) -> list[bytes]:
        offsets = accumulate(map(len, super().split_records(self._mask_rows(data))), initial=0)
        return [data[start:end] for start, end in pairwise(offsets)]


def create_row_splitter(dialect: Dialect, max_row_bytes: int) -> RecordSplitter:
    """Return a splitter for the rows of `dialect`."""
    if not dialect.quote:
        return LINE_SPLITTER
    if dialect.escape or dialect.is_padded:
        return _MaskingRowSplitter(dialect, dialect.quote.encode(), max_row_bytes)
    return QuotedRowSplitter(dialect.separator.encode(), dialect.quote.encode(), max_row_bytes)
