"""Encodes Python keys that have no typed column. It groups each field by type, and encodes each group at once."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timezone
from decimal import Decimal
from functools import lru_cache, partial, reduce
from itertools import count, pairwise, repeat, starmap
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.serialization.pickles import make_serializer, pickle_records
from zmr.shuffle import arrow_buffers, key_codec, key_codec_batch, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.key_codec import TagLevel

_MIN_VECTORIZED_ROWS = 24
_MICROSECONDS_PER_DAY = 86_400_000_000
_TEMPORAL_DTYPE = np.dtype([("tag", "u1"), ("sign", "u1"), ("microseconds", ">i8")])
_DEFAULT_TYPE_TAG = bytes([key_codec.AS_DECODED])
_MAX_CACHED_DECIMAL_LENGTH = 40
_encode_decimal = lru_cache(maxsize=1 << 14)(key_codec.encode_field)
"""Cached, since the encoding takes several microseconds, and amounts recur in many chunks."""

type _Operands = list[Array | bytes]


class _Field(NamedTuple):
    """One field of each key. Its bytes and its type tags are the row-wise concatenations of their operands."""

    data: _Operands
    type_tags: _Operands
    tag_levels: NumpyArray


def factorize_objects(items: Sequence[Any]) -> tuple[list[Any], NumpyArray]:
    """Return the distinct items in order of first occurrence, and each item's index among them."""
    indices: dict[Any, int] = defaultdict(count().__next__)
    item_indices = np.fromiter(map(indices.__getitem__, items), np.int32, len(items))
    return list(indices), item_indices


class ObjectKeyEncoder:
    """The vectorized form of `key_codec` for validated keys of any types."""

    def __init__(self) -> None:
        self.has_ambiguous_time = False
        """Whether an encoded key has a datetime whose UTC offset depends on `fold`."""
        self._has_uncommon_types = False

    def encode_keys(self, keys: Sequence[Any]) -> tuple[Array, Array | None]:
        """Return the bytes of `keys`, and their type tags if any key has them."""
        field = _encode_groups(keys, type, self._encode_keys_of_type)
        type_tags = _join_operands(field.type_tags, len(keys)) if field.tag_levels.any() else None
        return _join_operands(field.data, len(keys)), type_tags

    def _encode_keys_of_type(self, key_type: Any, keys: Sequence[Any]) -> _Field:
        """Return the field of complete keys, whose type tags are final."""
        row_count = len(keys)
        if issubclass(key_type, str | bytes):
            column = value_column.make_typed_column(keys, {key_type})
            encoded = None if column is None else key_codec_batch.encode_key_column(column)
            data = encoded[0] if encoded else arrow_buffers.from_bytes(list(map(key_codec.encode_key, keys)))
            field = _make_uniform_field(
                [data], row_count, TagLevel.NONE if key_type in (str, bytes) else TagLevel.PICKLE
            )
        elif key_codec.is_named_tuple_type(key_type):
            field = _encode_groups(keys, len, self._encode_tuples)
            type_tags = [key_codec.NAMED_TUPLE_PREFIX, *field.type_tags, make_serializer()(key_type)]
            field = _Field(field.data, type_tags, np.maximum(field.tag_levels, TagLevel.SCALARS))
        else:
            field = self._encode_type(key_type, keys)
        if not field.tag_levels.any():
            return field._replace(type_tags=[])
        pickled_rows = np.flatnonzero(field.tag_levels == TagLevel.PICKLE)
        pickles = arrow_buffers.from_bytes([b"", *self._pickle_keys([keys[row] for row in pickled_rows.tolist()])])
        indices = np.where(field.tag_levels == TagLevel.SCALARS, np.arange(row_count) + len(pickles), 0)
        indices[pickled_rows] = np.arange(1, len(pickles))
        candidates = pa.concat_arrays([pickles, _join_operands(field.type_tags, row_count)])
        return field._replace(type_tags=[arrow_buffers.take_rows(candidates, indices)])

    def _pickle_keys(self, keys: list[Any]) -> list[bytes]:
        # Only the serializer's traversal preserves the `fold` of a subclass of datetime.
        return list(map(make_serializer(), keys)) if self._has_uncommon_types else pickle_records(keys)

    def _encode_type(self, field_type: Any, values: Sequence[Any]) -> _Field:
        field = self._encode_vectorized(field_type, values) if len(values) >= _MIN_VECTORIZED_ROWS else None
        return field or self._encode_individually(values)

    def _encode_vectorized(self, field_type: Any, values: Sequence[Any]) -> _Field | None:
        if field_type is NoneType:
            return _make_uniform_field([bytes([key_codec.NONE_TAG])], len(values), TagLevel.NONE)
        if field_type in (str, bytes, int, float, bool):
            return _encode_scalars(field_type, values)
        if field_type in (date, datetime):
            return _encode_dates(values) if field_type is date else _encode_datetimes(values)
        if field_type is Decimal and max(map(len, map(str, values))) <= _MAX_CACHED_DECIMAL_LENGTH:
            decimals = arrow_buffers.from_bytes(list(map(_encode_decimal, values)))
            return _make_uniform_field([decimals], len(values), TagLevel.PICKLE)
        if issubclass(field_type, tuple):
            field = _encode_groups(values, len, self._encode_tuples)
            return field if field_type is tuple else _make_uniform_field(field.data, len(values), TagLevel.PICKLE)
        if issubclass(field_type, np.generic):  # A component of a value type, which validation does not convert.
            return _encode_groups(list(map(key_codec.validate_key, values)), type, self._encode_type)
        value_type = key_codec.get_key_kind(field_type)
        if not isinstance(value_type, tuple) or value_type.is_unordered or issubclass(field_type, complex):
            return None
        prefix = key_codec.VALUE_TYPE_PREFIX + key_codec.encode_field(value_type.name)
        # Enum members are few, also where the keys that contain them are distinct.
        distinct_values, indices = factorize_objects(values) if value_type.is_enum else (values, None)
        components = list(map(value_type.list_components, distinct_values))
        data = _encode_groups(components, len, partial(self._encode_tuples, prefix=prefix)).data
        if indices is not None:
            data = [arrow_buffers.take_rows(_join_operands(data, len(components)), indices)]
        return _make_uniform_field(data, len(values), TagLevel.PICKLE)

    def _encode_tuples(self, width: int, values: Sequence[Any], prefix: bytes = bytes([key_codec.TUPLE_TAG])) -> _Field:
        if len(values) < _MIN_VECTORIZED_ROWS:
            field = self._encode_individually(list(map(tuple, values)))
            return field._replace(data=[prefix, pc.binary_replace_slice(field.data[0], 0, 1, b"")])
        flat_values: list[Any] = reduce(operator.iadd, values, [])
        data: _Operands = [prefix]
        type_tags: _Operands = []
        tag_levels = np.zeros(len(values), np.int64)
        for index in range(width):
            field = _encode_groups(flat_values[index::width], type, self._encode_type)
            data += field.data
            type_tags += field.type_tags
            tag_levels = np.maximum(tag_levels, field.tag_levels)
        return _Field([*data, bytes([key_codec.TERMINATOR])], type_tags, tag_levels)

    def _encode_individually(self, values: Sequence[Any]) -> _Field:
        type_tags, tag_levels = zip(*map(key_codec.list_type_tags, values), strict=True)
        if TagLevel.PICKLE in tag_levels:
            values = list(map(key_codec.validate_key, values))  # Components of value types may be NumPy scalars.
            self._has_uncommon_types = True
            self.has_ambiguous_time |= any(map(key_codec.has_ambiguous_time, values))
        data = arrow_buffers.from_bytes(list(map(key_codec.encode_field, values)))
        return _Field([data], [arrow_buffers.from_bytes(type_tags)], np.array(tag_levels))


def _encode_groups(
    values: Sequence[Any], get_label: Callable[[Any], Any], encode_group: Callable[[Any, Sequence[Any]], _Field]
) -> _Field:
    """Call `encode_group` with each label and the values that have it, and restore the order of `values`."""
    if len(labels := set(map(get_label, values))) == 1:
        return encode_group(labels.pop(), values)
    distinct_labels, group_ids = factorize_objects(list(map(get_label, values)))
    order = group_ids.argsort(kind="stable")
    sorted_values = list(map(values.__getitem__, order.tolist()))
    starts = arrow_buffers.compute_offsets(np.bincount(group_ids)).tolist()
    groups = map(sorted_values.__getitem__, starmap(slice, pairwise(starts)))
    fields = list(map(encode_group, distinct_labels, groups, strict=True))
    indices = np.empty_like(order)
    indices[order] = np.arange(len(order))
    data = pa.concat_arrays([_join_operands(field.data, len(field.tag_levels)) for field in fields])
    type_tags = pa.concat_arrays([_join_operands(field.type_tags, len(field.tag_levels)) for field in fields])
    tag_levels = np.concatenate([field.tag_levels for field in fields])[indices]
    return _Field([arrow_buffers.take_rows(data, indices)], [arrow_buffers.take_rows(type_tags, indices)], tag_levels)


def _join_operands(operands: _Operands, row_count: int) -> Array:
    if all(isinstance(operand, bytes) for operand in operands):
        constant = b"".join(operands)
        return arrow_buffers.make_binary_array(np.arange(row_count + 1) * len(constant), constant * row_count)
    return operands[0] if len(operands) == 1 else arrow_buffers.join_rowwise(*operands)


def _make_uniform_field(data: _Operands, row_count: int, tag_level: TagLevel) -> _Field:
    return _Field(data, [_DEFAULT_TYPE_TAG], np.full(row_count, tag_level))


def _encode_scalars(field_type: type, values: Sequence[Any]) -> _Field | None:
    column, encoder = value_column.make_typed_column(values, {field_type}), key_codec_batch.ColumnEncoder(len(values))
    if column is None or not encoder.add_field(column):
        return None
    return _Field(encoder.operands, [bytes(encoder.type_tags)], encoder.needs_tags * TagLevel.SCALARS)


def _encode_dates(values: Sequence[date]) -> _Field:
    days = np.fromiter(map(date.toordinal, values), np.int64, len(values)) - key_codec.EPOCH.toordinal()
    return _encode_microseconds(key_codec.DATE_TAG, days * _MICROSECONDS_PER_DAY, TagLevel.NONE)


def _encode_datetimes(values: Sequence[datetime]) -> _Field | None:
    zone_types = set(map(type, map(operator.attrgetter("tzinfo"), values)))
    if zone_types == {timezone}:
        tag, epoch, tag_level = key_codec.AWARE_DATETIME_TAG, key_codec.UTC_EPOCH, TagLevel.PICKLE
    elif zone_types == {NoneType} and not any(map(operator.attrgetter("fold"), values)):
        tag, epoch, tag_level = key_codec.DATETIME_TAG, key_codec.EPOCH, TagLevel.NONE
    else:
        return None
    durations = list(map(operator.sub, values, repeat(epoch)))
    days, seconds, microseconds = (
        np.fromiter(map(operator.attrgetter(name), durations), np.int64, len(values))
        for name in ("days", "seconds", "microseconds")
    )
    field = _encode_microseconds(tag, days * _MICROSECONDS_PER_DAY + seconds * 1_000_000 + microseconds, tag_level)
    if all(value.tzinfo is UTC and not value.fold for value in values):
        return _Field(field.data, [bytes([key_codec.AS_UTC])], np.full(len(values), TagLevel.SCALARS))
    return field


def _encode_microseconds(tag: int, microseconds: NumpyArray, tag_level: TagLevel) -> _Field:
    records = np.empty(len(microseconds), _TEMPORAL_DTYPE)
    records["tag"], records["sign"], records["microseconds"] = tag, 0x80 - (microseconds < 0), microseconds
    data = arrow_buffers.make_binary_array(np.arange(len(records) + 1) * records.itemsize, records.view(np.uint8))
    return _make_uniform_field([data], len(records), tag_level)
