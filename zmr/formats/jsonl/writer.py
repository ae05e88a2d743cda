"""The writer of JSON Lines files."""

import dataclasses
import datetime
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any

import msgspec
import orjson

from zmr.errors import FatalError
from zmr.formats.base import Sink, describe_value
from zmr.formats.streams import BLOCK_BYTES
from zmr.formats.text.writer import TextOutput

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_NESTING_DEPTH = 250
# orjson encodes, since msgspec silently converts sets and bytes. It would round UTC offsets, and ignore the order of
# an OrderedDict.
_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
_LINE_OPTIONS = _OPTIONS | orjson.OPT_APPEND_NEWLINE
_ESCAPED_CHARACTERS = "".join(map(chr, range(32))) + '"\\'
_TEMPORAL_TYPES = (datetime.date, datetime.time)


class JsonlSink(Sink):
    """Writes records as JSON, and rejects any value that JSON cannot represent exactly."""

    def __init__(self, file: TextOutput) -> None:
        self._file = file
        self._buffer = bytearray()

    def write_records(self, records: Iterable[Any]) -> None:
        """Write each of `records` as one line."""
        buffer, encode_json = self._buffer, orjson.dumps
        remaining_bytes = BLOCK_BYTES - len(buffer)
        for record in records:
            try:
                line = encode_json(record, _convert_object, _LINE_OPTIONS)
            except TypeError:
                line = _encode_validated_line(record)
            if line.find(b"null") >= 0 and _can_contain_nan(record):
                line = _encode_validated_line(record)
            remaining_bytes -= len(line)
            if remaining_bytes >= 0:
                buffer += line
            else:  # The line may be very long, so it is not copied into the buffer.
                self._flush_buffer()
                self._file.write(line)
                remaining_bytes = BLOCK_BYTES
                del line

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Write each row of `batch` as a JSON object."""
        if batch.num_columns:
            labels = [orjson.dumps(name).decode() + ":" for name in batch.schema.names]
            self._render_columns("{}", labels, batch.columns)

    def write_columns(self, columns: Sequence[pa.Array]) -> bool:
        """Write the rows of `columns` as JSON arrays if no value needs escaping, and return whether it did."""
        from zmr.formats.arrow.text_rendering import is_renderable

        if can_render := all(is_renderable(column, _ESCAPED_CHARACTERS) for column in columns):
            self._render_columns("[]", [""] * len(columns), columns)
        return can_render

    def _render_columns(self, brackets: str, labels: Sequence[str], columns: Sequence[pa.Array]) -> None:
        from zmr.formats.arrow import text_rendering

        fragments: list[Any] = []
        for label, column in zip(labels, columns, strict=True):
            prefix = fragments.pop() + "," if fragments else brackets[0]
            if text_rendering.is_plain_text(column, _ESCAPED_CHARACTERS):
                fragments += [f'{prefix}{label}"', column, '"']
            else:
                fragments += [prefix + label, text_rendering.render_as_text(column, _encode_values, "null"), ""]
        fragments[-1] += brackets[1] + "\n"
        self._flush_buffer()
        self._file.write(text_rendering.concatenate_rows(fragments))

    def close(self) -> None:
        """Write the buffered lines and stage the file."""
        self._flush_buffer()
        self._file.finish_file()

    def _flush_buffer(self) -> None:
        self._file.write(self._buffer)
        self._buffer.clear()


def _encode_values(values: list[Any]) -> list[bytes]:
    with suppress(TypeError):
        if not _can_contain_nan(values):
            return list(map(orjson.dumps, values, repeat(_convert_object), repeat(_OPTIONS)))
    return [_encode_validated_line(value)[:-1] for value in values]


def _convert_object(value: Any) -> Any:
    """Replace a value that orjson does not encode itself. After an error, the caller validates the entire record."""
    if isinstance(value, _TEMPORAL_TYPES):
        return value.isoformat()
    if isinstance(value, tuple):
        return tuple(value)
    if field_names := _list_field_names(type(value)):  # type: ignore[arg-type]
        fields = {name: getattr(value, name) for name in field_names}
        if not _can_contain_nan(fields):
            return fields
    return _to_json_value(value, _MAX_NESTING_DEPTH)


@lru_cache(maxsize=256)
def _list_field_names(cls: type) -> list[str]:
    is_record = dataclasses.is_dataclass(cls) and not issubclass(cls, Mapping | Sequence | int | float)
    return [field.name for field in dataclasses.fields(cls)] if is_record else []


def _can_contain_nan(value: Any) -> bool:
    """Return False if `value` has no NaN or infinity, which orjson would write as null."""
    try:
        encoded = msgspec.msgpack.encode(value)
    except TypeError, ValueError, OverflowError:
        return True
    # In msgpack, these values are a float marker followed by an exponent with every bit set.
    return encoded.find(b"\xcb\x7f") >= 0 or encoded.find(b"\xcb\xff") >= 0


def _encode_validated_line(record: Any) -> bytes:
    return orjson.dumps(_to_json_value(record, _MAX_NESTING_DEPTH), None, _LINE_OPTIONS)


def _to_json_value(value: Any, remaining_depth: int) -> Any:
    """Convert `value` to types that orjson writes exactly, or raise FatalError."""
    if remaining_depth < 0:
        raise FatalError(f"jsonl cannot store a value nested more than {_MAX_NESTING_DEPTH} levels deep")
    match value:
        case None | bool():
            return value
        case int():
            return orjson.Fragment(int.__repr__(value))
        case float() if math.isfinite(value):
            return float(value)
        case str():
            try:
                return orjson.Fragment(orjson.dumps(value))
            except TypeError:  # orjson rejects lone surrogates.
                return orjson.Fragment(json.dumps(value))
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Mapping():
            return {_to_json_key(key): _to_json_value(item, remaining_depth - 1) for key, item in value.items()}
        case bytes() | bytearray() | memoryview():
            pass
        case Sequence():
            return [_to_json_value(item, remaining_depth - 1) for item in value]
        case _ if type(value).__module__ == "numpy" and value.dtype.kind in "biufU" and value.dtype.char != "g":
            return _to_json_value(value.tolist(), remaining_depth)
        case _:
            from decimal import Decimal

            from zmr.serialization.value_types import simplify_value

            if isinstance(value, Decimal) and value.is_finite():
                return orjson.Fragment(Decimal.__str__(value))
            if (simplified := simplify_value(value)) is not value:
                return _to_json_value(simplified, remaining_depth - 1)
    raise FatalError(f"jsonl cannot store {describe_value(value)}: convert it to a JSON value, or use write='zmr'")


def _to_json_key(key: Any) -> str:
    if not isinstance(key, str) or key.encode(errors="ignore").decode() != key:
        raise FatalError(f"a dict key in jsonl must be text, not {describe_value(key)}: convert it, or use write='zmr'")
    return str.__str__(key)
