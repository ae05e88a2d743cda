"""Columns of encoded keys. Keys of mixed or uncommon types are encoded and decoded individually."""

from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.shuffle import arrow_buffers, key_codec, key_codec_batch, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.hashing import factorize_keys
from zmr.shuffle.key_objects import ObjectKeyEncoder, factorize_objects

_EXACTLY_COMPARED_TYPES = frozenset({str, bytes, int, type(None)})
"""Equal keys of these types are indistinguishable."""


@dataclass(frozen=True, slots=True)
class KeyColumn:
    """Keys in the encoding of `key_codec`."""

    data: Array
    type_tags: Array | None = None
    """None if no key has type tags."""

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice) -> KeyColumn:
        return KeyColumn(*[column[rows] for column in self.columns])

    @property
    def columns(self) -> list[Array]:
        """The encoded keys and, if present, the type tags."""
        return [self.data] if self.type_tags is None else [self.data, self.type_tags]

    def take_rows(self, indices: NumpyArray) -> KeyColumn:
        """Return the keys at `indices`."""
        return KeyColumn(*[arrow_buffers.take_rows(column, indices) for column in self.columns])

    def get_key_bytes(self, index: int) -> bytes:
        """Return the encoding of the key at `index`."""
        return bytes(self.data[index].as_py())

    def get_key(self, index: int) -> Any:
        """Return the key at `index` as a Python object."""
        return key_codec.decode_key(*[column[index].as_py() for column in self.columns])

    def to_python(self) -> list[Any]:
        """Return the keys as Python objects."""
        if (column := self.to_typed_column()) is not None:
            return value_column.to_python(column)
        return list(map(key_codec.decode_key, *map(arrow_buffers.to_objects, self.columns), strict=False))

    def to_value_column(self) -> Array:
        """Return the keys as a value column."""
        column = self.to_typed_column()
        return value_column.from_python(self.to_python()) if column is None else column

    def list_type_names(self) -> set[str]:
        """Return the type names of the keys, except that of None."""
        if self.to_typed_column() is not None:
            return {key_codec.get_key_type_name(self.get_key(0))}
        distinct_keys = self.take_rows(factorize_keys(self.data)[1]).to_python()
        return set(map(key_codec.get_key_type_name, distinct_keys)) - {"None"}

    def to_typed_column(self) -> Array | None:
        """Return the keys as a typed value column, or None if they have mixed or uncommon types."""
        return key_codec_batch.decode_key_column(self.data, self.type_tags)


def concat_keys(columns: Sequence[KeyColumn]) -> KeyColumn:
    """Concatenate one or more key `columns`."""
    data = arrow_buffers.concat_arrays([keys.data for keys in columns])
    if all(keys.type_tags is None for keys in columns):
        return KeyColumn(data)
    type_tags = [keys.type_tags or arrow_buffers.make_binary_array(np.zeros(len(keys) + 1), b"") for keys in columns]
    return KeyColumn(data, arrow_buffers.concat_arrays(type_tags))


def from_python(keys: Sequence[Any], key_types: AbstractSet[type] | None = None) -> KeyColumn:
    """Encode validated `keys`. `key_types` is the set of their exact types, if the caller knows it."""
    return from_typed(value_column.make_typed_column(keys, key_types), lambda: keys)


def from_typed(
    column: Array | None, list_keys: Callable[[], Sequence[Any]], *, preserves_keys: bool = False
) -> KeyColumn:
    """Encode validated keys from their typed `column` if possible, and otherwise from `list_keys()`."""
    if column is not None and (encoded := key_codec_batch.encode_key_column(column)):
        return KeyColumn(*encoded)
    keys = list_keys()
    encoder = ObjectKeyEncoder()
    if preserves_keys and not _EXACTLY_COMPARED_TYPES.issuperset(map(type, keys)):
        return KeyColumn(*encoder.encode_keys(keys))
    # Equal keys share the type tags of the first occurrence, which is the only one that reduce receives.
    distinct_keys, group_ids = factorize_objects(keys)
    distinct_column = KeyColumn(*encoder.encode_keys(distinct_keys))
    if len(distinct_keys) == len(keys):
        return distinct_column
    # `==` ignores `fold` within one time zone, so it may have merged keys whose encodings differ.
    return KeyColumn(*encoder.encode_keys(keys)) if encoder.has_ambiguous_time else distinct_column.take_rows(group_ids)


def from_arrow(column: Array) -> KeyColumn:
    """Encode a batch function's `column`, with structs as tuples. Raise `InvalidOutputError` for an invalid key."""
    column = value_column.from_arrow(column)
    if encoded := key_codec_batch.encode_key_column(column):
        return KeyColumn(*encoded)
    if pa.types.is_nested(column.type) or column.type == arrow_buffers.NULL:
        return from_python(list(map(key_codec.validate_key, _to_python_keys(column))))
    factorized = pc.dictionary_encode(column, null_encoding="encode")
    distinct_keys = from_python(list(map(key_codec.validate_key, _to_python_keys(factorized.dictionary))))
    return distinct_keys.take_rows(arrow_buffers.to_numpy(factorized.indices))


def _to_python_keys(column: Array) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":
        column = _to_microseconds(column)
    if not pa.types.is_struct(column.type) or column.type == value_column.PICKLE_TYPE:
        return value_column.to_python(column)
    keys = zip(*map(_to_python_keys, value_column.get_tuple_fields(column)), strict=True)
    return [key if is_valid else None for key, is_valid in zip(keys, column.is_valid().to_pylist(), strict=True)]


def _to_microseconds(column: Array) -> Array:
    """Raise `InvalidOutputError` for a key with nanoseconds, which no Python key can represent."""
    if pa.types.is_timestamp(column.type):
        arrow_type = pa.timestamp("us", column.type.tz)
    else:
        arrow_type = pa.duration("us") if pa.types.is_duration(column.type) else pa.time64("us")
    try:
        return column.cast(arrow_type)
    except pa.ArrowInvalid as error:
        raise key_codec.InvalidOutputError(f"a key cannot have nanoseconds, so cast it to int64: {error}") from None
