"""The syntax of one CSV file, and its translation to standard CSV, which is all that the bulk parsers read."""

import csv
import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

_MIN_VECTORIZED_BYTES = 1024


@cache
def _make_byte_table(members: bytes) -> np.ndarray:
    return np.isin(np.arange(256), list(members))


def has_paired_quotes(data: bytes | memoryview, separator: bytes, quote: bytes) -> bool:
    """Return whether every quote in the standard CSV `data` opens or closes a field, or is doubled inside one."""
    byte_values = np.frombuffer(data, np.uint8)
    quote_offsets = np.flatnonzero(byte_values == ord(quote))
    # A doubled quote closes and reopens. At either end of the data, clipping selects the quote itself.
    adjacent = byte_values.take(np.concatenate([quote_offsets[::2] - 1, quote_offsets[1::2] + 1]), mode="clip")
    return len(quote_offsets) % 2 == 0 and bool(_make_byte_table(separator + quote + b"\r\n")[adjacent].all())


def _mask_pairs(data: bytes, offsets: np.ndarray) -> bytes:
    """Replace the two bytes at each of `offsets` with a byte that is never special."""
    byte_values = np.frombuffer(data, np.uint8).copy()
    byte_values[offsets] = byte_values[offsets + 1] = 0x80
    return byte_values.tobytes()


def _is_inside_quotes(data: bytes, offsets: np.ndarray, quote: bytes) -> np.ndarray:
    """Return whether an odd number of quotes precedes each of `offsets`."""
    quote_offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(quote))
    return np.searchsorted(quote_offsets, offsets) & 1 == 1


@dataclass(frozen=True)
class Dialect:
    """The special characters of a file."""

    separator: str
    quote: str | None
    escape: str | None = None
    """Inside a quoted field, it precedes a literal quote or a literal `escape`. Elsewhere it is data."""
    is_padded: bool = False
    """Whether spaces around a field are not part of it, as in `name, city`."""

    @cached_property
    def reader_options(self) -> dict[str, Any]:
        """The arguments of `csv.reader` for standardized data."""
        quoting = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        return {"delimiter": self.separator, "quotechar": self.quote, "quoting": quoting, "strict": True}

    def standardize_rows(self, data: bytes) -> bytes:
        """Remove the padding from the rows in `data`, and replace escapes with doubled quotes. Lines are preserved."""
        if self.is_padded and b" " in data:
            data = self._remove_padding(data)
        if self.escape and self.escape.encode() in data:
            data = self._remove_escapes(data)
        return data

    def mask_rows(self, data: bytes) -> bytes:
        """Return standard CSV that has the same length and row boundaries as `data`."""
        assert self.quote
        data = self._mask_escapes(data)
        if self.is_padded and self.quote.encode() in data:
            separator, byte_values = self.separator.encode(), np.frombuffer(b"\n\n" + data, np.uint8).copy()
            space_offsets = np.flatnonzero(byte_values == ord(self.quote)) - 1
            space_offsets = space_offsets[byte_values[space_offsets] == ord(" ")]
            preceding = byte_values[space_offsets - 1]
            byte_values[space_offsets[preceding == ord(separator)]] = ord(separator)
            data = byte_values[2:].tobytes()
            if _make_byte_table(b" \r\n")[preceding].any():
                data = self._quote_padding_pattern.sub(lambda match: separator * len(match[0]), data)
        return data

    def _mask_escapes(self, data: bytes) -> bytes:
        if self.escape and self.escape.encode() in data:
            return _mask_pairs(data, self._find_escapes(data))
        return data

    def _find_escapes(self, data: bytes) -> np.ndarray:
        """Return the offset of each `escape` that precedes a quote or an `escape`, and is not itself escaped."""
        assert self.escape and self.quote
        byte_values = np.frombuffer(data, np.uint8)
        offsets = np.flatnonzero(byte_values[:-1] == ord(self.escape))
        run_starts = np.maximum.accumulate(np.where(np.diff(offsets, prepend=-2) > 1, offsets, 0))
        offsets = offsets[(offsets - run_starts) & 1 == 0]
        is_escape = _make_byte_table((self.escape + self.quote).encode())[byte_values[offsets + 1]]
        return np.extract(is_escape, offsets)

    def _remove_escapes(self, data: bytes) -> bytes:
        """Inside quoted fields, double each escaped quote, and replace each escaped `escape` with one."""
        assert self.quote
        if len(data) >= _MIN_VECTORIZED_BYTES:
            offsets, quote = self._find_escapes(data), self.quote.encode()
            masked, byte_values = _mask_pairs(data, offsets), np.frombuffer(data, np.uint8).copy()
            is_quoted, precedes_quote = (
                _is_inside_quotes(masked, offsets, quote),
                byte_values[offsets + 1] == ord(quote),
            )
            # Counting quotes gives the wrong result after a literal quote in an unquoted field.
            if is_quoted[precedes_quote].all() and has_paired_quotes(masked, self.separator.encode(), quote):
                byte_values[offsets[precedes_quote]] = ord(quote)
                doubled_offsets = offsets[is_quoted & ~precedes_quote]
                return (np.delete(byte_values, doubled_offsets) if len(doubled_offsets) else byte_values).tobytes()
        return self._quoted_field_pattern.sub(self._replace_escapes, data)

    def _remove_padding(self, data: bytes) -> bytes:
        """Remove each run of spaces that is beside a separator or a line terminator, and outside quotes."""
        if len(data) < _MIN_VECTORIZED_BYTES or b"\0" in data:
            return self._padded_field_pattern.sub(rb"\1", data)
        separator, quote = self.separator.encode(), (self.quote or "").encode()
        masked = self._mask_escapes(data)
        byte_values = np.frombuffer(b"\n%b\n" % masked, np.uint8)
        is_space = byte_values == ord(" ")
        is_field_end = (byte_values == ord(separator)) | (byte_values == ord("\n")) | (byte_values == ord("\r"))
        is_blank = is_space | is_field_end
        is_space[1:-1] &= is_blank[:-2] | is_blank[2:]  # Most spaces are between two words, and need no further work.
        edges = np.flatnonzero(is_space[1:] != is_space[:-1])
        starts, ends = edges[::2], edges[1::2]
        is_padding = is_field_end[starts] | is_field_end[ends + 1]
        if quote:
            is_padding &= ~_is_inside_quotes(masked, starts, quote)
        starts, ends = starts[is_padding], ends[is_padding]
        lengths = ends - starts
        if (padding_bytes := lengths.sum()) > len(lengths):
            starts = np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(padding_bytes)
        # Deleting a marker with `replace` is several times faster than selecting the other bytes with a mask.
        marked = bytearray(data)
        np.frombuffer(marked, np.uint8)[starts] = 0
        unpadded = bytes(marked.replace(b"\0", b""))
        # Counting quotes gives the wrong result after a literal quote in an unquoted field.
        if quote and not has_paired_quotes(self._mask_escapes(unpadded), separator, quote):
            return self._padded_field_pattern.sub(rb"\1", data)
        return unpadded

    def _replace_escapes(self, match: re.Match[bytes]) -> bytes:
        assert self.escape and self.quote
        escape, quote = self.escape.encode(), self.quote.encode()
        return escape.join(part.replace(escape + quote, quote + quote) for part in match[0].split(escape + escape))

    @cached_property
    def _quoted_field_pattern(self) -> re.Pattern[bytes]:
        # A pattern that starts with a literal is searched for much faster than one that starts with a lookbehind.
        return self._compile_pattern(rb"%(quote)s(?<![^%(ends)s].)%(content)s%(quote)s")

    @cached_property
    def _quote_padding_pattern(self) -> re.Pattern[bytes]:
        return self._compile_pattern(rb" (?<![^%(ends)s] ) *+(?=%(quote)s)")

    @cached_property
    def _padded_field_pattern(self) -> re.Pattern[bytes]:
        return self._compile_pattern(rb"%(start)s *+(%(quoted)s|(?: *+[^ %(ends)s]++)*+) *+(?![^%(ends)s])")

    def _compile_pattern(self, template: bytes) -> re.Pattern[bytes]:
        parts = {b"ends": re.escape(self.separator).encode() + rb"\r\n", b"quoted": rb"(?!)"}
        parts[b"start"] = rb"(?<![^%(ends)s])" % parts
        if self.quote:
            parts |= {b"quote": re.escape(self.quote).encode(), b"escape": re.escape(self.escape or "").encode()}
            escaped = rb"|%(escape)s." if self.escape else b""
            parts[b"content"] = (rb"(?:[^%(quote)s%(escape)s]++|%(quote)s{2}" + escaped + rb")*+") % parts
            parts[b"quoted"] = rb"%(quote)s%(content)s%(quote)s" % parts
        return re.compile(template % parts, re.DOTALL)


get_dialect = cache(Dialect)
"""Returns a shared instance, so that its patterns are compiled once."""
