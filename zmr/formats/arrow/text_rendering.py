"""Vectorized conversion between Arrow columns and text, with the same result as converting each value."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.serialization.arrow_values import to_python_values

type _ValueRenderer = Callable[[list[Any]], Sequence[str | bytes]]


def is_string_type(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a string type with an offsets buffer."""
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def is_plain_text(column: pa.Array, special_characters: str) -> bool:
    """Return whether `column` has only non-null strings without any of `special_characters`."""
    if not is_string_type(column.type) or column.null_count:
        return False
    data = bytes(_view_string_data(column))
    return not any(character.encode() in data for character in special_characters)


def is_renderable(column: pa.Array, special_characters: str) -> bool:
    """Return whether every text format supports `column`: integers, finite floats or strings that need no escaping."""
    if pa.types.is_float64(column.type):
        return not pc.is_finite(column).false_count
    return bool(pa.types.is_integer(column.type)) or is_plain_text(column, special_characters)


def render_as_text(column: pa.Array, render_values: _ValueRenderer, null_text: str) -> pa.Array:
    """Convert `column` to strings. Arrow formats integers and most floats as Python does; `render_values` the rest."""
    if pa.types.is_integer(column.type):
        return _cast_to_strings(column, null_text)
    if not pa.types.is_float64(column.type):
        return _encode_strings(render_values(to_python_values(column)))
    magnitudes = np.abs(np.frombuffer(column.buffers()[1] or b"", np.float64, len(column), column.offset * 8))
    strings = column.cast(pa.large_string())
    if (is_integral := magnitudes == np.floor(magnitudes)).any():
        strings = pc.if_else(_make_mask(is_integral), _join_fragments([strings, ".0"]), strings)
    # Outside this range, at least one of the formatters uses exponent notation.
    if (has_exponent := ~((magnitudes >= 1e-4) & (magnitudes < 1e9) | (magnitudes == 0))).any():
        mask = _make_mask(has_exponent)
        strings = pc.replace_with_mask(strings, mask, _encode_strings(render_values(column.filter(mask).to_pylist())))
    return _cast_to_strings(strings, null_text)


def quote_column(column: pa.Array, special_characters: str, quote: str) -> pa.Array:
    """Enclose in `quote` each string of `column` that contains one of the ASCII `special_characters`."""
    strings = _cast_to_strings(column, "")
    offsets, data = _get_string_offsets(strings), np.frombuffer(_view_string_data(strings), np.uint8)
    needs_quotes = np.zeros(len(strings), bool)
    for character in special_characters:
        needs_quotes[offsets.searchsorted(np.flatnonzero(data == ord(character)) + offsets[0], "right") - 1] = True
    mask = _make_mask(needs_quotes)
    escaped = pc.replace_substring(strings.filter(mask), quote, 2 * quote)
    return pc.replace_with_mask(strings, mask, _join_fragments([quote, escaped, quote]))


def make_string_scalar(text: str) -> pa.Scalar:
    """Return `text` as a large string scalar, without importing pandas."""
    return _encode_strings([text])[0]


def find_line_ends(data: bytes) -> Any:
    """Return the offset of each LF in `data`, followed by `len(data)` if the last line is unterminated."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return ends if data.endswith(b"\n") else np.append(ends, len(data))


def make_line_batch(data: bytes) -> pa.RecordBatch:
    """Split the UTF-8 `data` at each LF, into a batch with the one column `line`."""
    ends = find_line_ends(data)
    lines = _make_string_array(np.append(0, ends - np.arange(len(ends))), data.replace(b"\n", b""), pa.string())
    return pa.RecordBatch.from_arrays([lines], ["line"])


def concatenate_rows(fragments: list[pa.Array | str]) -> memoryview:
    """Return the `fragments` of all rows as UTF-8, in row-major order. A str is repeated in every row."""
    return _view_string_data(_join_fragments(fragments))


def render_delimited_rows(columns: Sequence[pa.Array], separator: str) -> memoryview:
    """Return the rows of `columns` as lines of UTF-8, with the one-byte `separator` between fields."""
    # A join's cost grows with its fragment count, so each row ends with a separator that is then replaced by LF.
    rows = _join_fragments([*columns, ""], separator)
    np.frombuffer(rows.buffers()[2], np.uint8)[_get_string_offsets(rows)[1:] - 1] = ord("\n")
    return _view_string_data(rows)


def _join_fragments(fragments: list[pa.Array | str], separator: str = "") -> pa.Array:
    items = [*fragments, separator]
    strings = [make_string_scalar(item) if isinstance(item, str) else item.cast(pa.large_string()) for item in items]
    return pc.binary_join_element_wise(*strings)


def _cast_to_strings(column: pa.Array, null_text: str) -> pa.Array:
    strings = column.cast(pa.large_string())
    return pc.coalesce(strings, make_string_scalar(null_text)) if strings.null_count else strings


def _make_mask(flags: Any) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(np.packbits(flags, bitorder="little"))])


def _make_string_array(offsets: Any, data: bytes, arrow_type: pa.DataType) -> pa.Array:
    """Build an array from buffers, since `pa.array` and `pa.scalar` take a second to import pandas if installed."""
    offsets = np.asarray(offsets, np.int64 if pa.types.is_large_string(arrow_type) else np.int32)
    return pa.Array.from_buffers(arrow_type, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _encode_strings(strings: Sequence[str | bytes]) -> pa.Array:
    encoded = [text.encode() if isinstance(text, str) else text for text in strings]
    return _make_string_array(np.cumsum([0, *map(len, encoded)]), b"".join(encoded), pa.large_string())


def _view_string_data(column: pa.Array) -> memoryview:
    if not len(column):
        return memoryview(b"")
    offsets = _get_string_offsets(column)
    return memoryview(column.buffers()[2] or b"").cast("B")[offsets[0] : offsets[-1]]


def _get_string_offsets(column: pa.Array) -> Any:
    dtype = np.int64 if pa.types.is_large_string(column.type) else np.int32
    return np.frombuffer(column.buffers()[1], dtype, column.offset + len(column) + 1)[column.offset :]
