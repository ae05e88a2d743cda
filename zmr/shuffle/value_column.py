"""Converts Python values to an Arrow column and back, preserving their types.

A column is typed when its values are all `str`, `bytes`, `int`, `float` or `bool`, optionally with `None`. Tuples of
one length are a struct whose fields are named "0", "1" and so on. Objects of one class that
`object_codecs` supports are a struct with one field, whose name identifies the class. Any other column holds one pickle
per value.
"""

import base64
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from functools import reduce
from itertools import islice, pairwise, repeat
from operator import iadd
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.serialization.arrow_values import to_python_values
from zmr.serialization.pickles import load_pickles, make_serializer, pickle_records
from zmr.shuffle import arrow_buffers, object_codecs
from zmr.shuffle.arrow_buffers import BINARY, BOOL, FLOAT, INT, NULL, NUMPY_TYPES, STRING, Array, NumpyArray

MAX_TUPLE_FIELDS = 32
PICKLE_TYPE = pa.struct([("zmr.pickle", BINARY)])

_OBJECT_PREFIX = "zmr.object:"
_PICKLING_BATCH_ROWS = 8192
_FIELD_NAMES = [str(index) for index in range(MAX_TUPLE_FIELDS)]
_STRUCT_CODES: dict[type, str] = {int: "qQ", float: "d", bool: "?"}
_STRING_LAYOUTS = dict.fromkeys([STRING, pa.large_string(), pa.string_view()], STRING)
_BINARY_LAYOUTS = dict.fromkeys([BINARY, pa.large_binary(), pa.binary_view()], BINARY)
_PROMOTABLE_TYPES = {INT: set(filter(pa.types.is_integer, NUMPY_TYPES)) - {pa.uint64()}, FLOAT: {pa.float32(), FLOAT}}

type _ColumnFactory = Callable[[Sequence[Any]], Array | None]


class PickledValue(msgspec.Struct, gc=False):
    """A snapshot of a value at the time it was yielded."""

    data: bytes


def from_python(values: Sequence[Any], value_types: AbstractSet[type] | None = None) -> Array:
    """Return the column of `values`. `value_types` is the set of their exact types, if the caller knows it."""
    value_types = value_types or set(map(type, values))
    if (column := make_typed_column(values, value_types, from_python)) is not None:
        return column
    if len(value_types) == 1 and (codec := object_codecs.get_codec(cls := next(iter(value_types)))):
        items = codec.encode(cls, values)
        if items is not None and (column := make_typed_column(items, None, from_python)) is not None:
            return _make_object_column(cls, None, column)
    return _pickle_values(values)


def from_flat_records(cls: type, records: list[Any]) -> Array:
    """Return the column of dicts or instances of the record class `cls`, whose fields are immutable scalars."""
    names, fields = object_codecs.split_records(cls, records) or ((), [])
    if not 0 < len(names) <= MAX_TUPLE_FIELDS:
        return from_pickles(pickle_records(records))
    return _make_object_column(cls, names, from_tuple_fields(fields, len(names), from_python))


def _make_object_column(cls: type, field_names: tuple[str, ...] | None, items: Array) -> Array:
    description = base64.b64encode(make_serializer()((cls, field_names))).decode()
    return pa.StructArray.from_arrays([items], [_OBJECT_PREFIX + description])


def _is_object_type(arrow_type: pa.DataType) -> bool:
    is_single_field = arrow_type.num_fields == 1 and pa.types.is_struct(arrow_type)
    return bool(is_single_field and arrow_type.names[0].startswith(_OBJECT_PREFIX))


def _decode_objects(column: Array) -> list[Any]:
    if column.null_count:
        validity = arrow_buffers.get_validity(column)
        objects = iter(_decode_objects(arrow_buffers.take_rows(column, np.flatnonzero(validity))))
        return [next(objects) if is_valid else None for is_valid in validity.tolist()]
    cls, field_names = _load_description(column.type)
    items = to_python(column.field(0))
    if field_names is not None:
        return object_codecs.build_records(cls, field_names, items)
    codec = object_codecs.get_codec(cls)
    assert codec
    return codec.decode(cls, items)


def _load_description(arrow_type: pa.DataType) -> tuple[Any, tuple[str, ...] | None]:
    cls, field_names = pickle.loads(base64.b64decode(arrow_type.names[0].removeprefix(_OBJECT_PREFIX)))
    return cls, field_names


def make_typed_column(
    values: Sequence[Any], value_types: AbstractSet[type] | None = None, make_field: _ColumnFactory | None = None
) -> Array | None:
    """Return the column of `values`, or None if it needs pickles. `make_field` converts each field of tuples."""
    value_types = value_types or set(map(type, values))
    if value_types <= {NoneType}:
        return pa.nulls(len(values))
    value_type, *other_types = value_types - {NoneType}
    if other_types:
        return None
    if NoneType in value_types:
        return _make_nullable_column(values, value_type)
    if value_type is str:
        with suppress(UnicodeEncodeError):
            return arrow_buffers.from_strings(values)
    if value_type is bytes:
        return arrow_buffers.from_bytes(values)
    if value_type is tuple:
        return _from_tuples(values, make_field or make_typed_column)
    # A constant, such as the 1 of a word count, is packed only once.
    is_constant = value_type is int and values[0] is values[-1] and values.count(values[0]) == len(values)
    items, repeat_count = (values[:1], len(values)) if is_constant else (values, 1)
    for code in _STRUCT_CODES.get(value_type, ""):
        with suppress(struct.error):
            data = struct.Struct(f"{len(items)}{code}").pack(*items) * repeat_count
            return arrow_buffers.from_numpy(np.frombuffer(data, code))
    return None


def _from_tuples(values: Sequence[tuple[Any, ...]], make_field: _ColumnFactory) -> Array | None:
    width = len(values[0])
    if not 0 < width <= MAX_TUPLE_FIELDS or len(set(map(len, values))) > 1:
        return None
    return from_tuple_fields(reduce(iadd, values, []), width, make_field)


def from_tuple_fields(flat_fields: list[Any], width: int, make_field: _ColumnFactory) -> Array | None:
    """Return the column of the tuples of length `width` whose concatenation is `flat_fields`."""
    fields = [make_field(flat_fields[index::width]) for index in range(width)]
    return None if any(field is None for field in fields) else make_tuple_column(fields)


def _make_nullable_column(values: Sequence[Any], value_type: type) -> Array | None:
    if value_type not in (str, bytes, *_STRUCT_CODES):
        return None
    placeholder = value_type()
    column = make_typed_column([placeholder if value is None else value for value in values], {value_type})
    if column is None:
        return None
    validity = arrow_buffers.pack_bitmap(np.array([value is not None for value in values]))
    return pa.Array.from_buffers(column.type, len(column), [validity, *column.buffers()[1:]])


def _pickle_values(values: Sequence[Any]) -> Array:
    serialize = make_serializer()
    return from_pickles([value.data if type(value) is PickledValue else serialize(value) for value in values])


def from_pickles(pickles: Sequence[bytes]) -> Array:
    """Return the column of the values that a serializer pickled as `pickles`."""
    return pa.StructArray.from_arrays([arrow_buffers.from_bytes(pickles)], PICKLE_TYPE.names)


def make_tuple_column(fields: Sequence[Array]) -> Array:
    """Return the column of the tuples that have one item from each of `fields`."""
    return pa.StructArray.from_arrays(fields, [str(index) for index in range(len(fields))])


def get_tuple_fields(column: Array) -> list[Array]:
    """Return the child arrays of a struct column."""
    return [column.field(index) for index in range(column.type.num_fields)]


def is_tuple_type(arrow_type: pa.DataType) -> bool:
    """Return whether a column of `arrow_type` holds tuples."""
    field_count = arrow_type.num_fields
    return bool(field_count and pa.types.is_struct(arrow_type) and arrow_type.names == _FIELD_NAMES[:field_count])


def may_be_mutable(arrow_type: pa.DataType) -> bool:
    """Return whether `to_python` can return mutable objects for a column of `arrow_type`."""
    if is_tuple_type(arrow_type):
        return any(may_be_mutable(field.type) for field in arrow_type)
    if _is_object_type(arrow_type) and (codec := object_codecs.get_codec(_load_description(arrow_type)[0])):
        return codec.is_mutable or may_be_mutable(arrow_type.field(0).type)
    return bool(pa.types.is_nested(arrow_type))


def count_record_fields(arrow_type: pa.DataType) -> int:
    """Return the number of dict items and instance attributes in each value of a column of `arrow_type`."""
    if _is_object_type(arrow_type):
        return len(_load_description(arrow_type)[1] or ())
    return sum(count_record_fields(field.type) for field in arrow_type) if is_tuple_type(arrow_type) else 0


def is_opaque(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a struct that encodes Python objects other than tuples."""
    return bool(arrow_type == PICKLE_TYPE) or _is_object_type(arrow_type)


def contains_opaque(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type`, or any field of its tuples, is opaque."""
    if is_tuple_type(arrow_type):
        return any(contains_opaque(field.type) for field in arrow_type)
    return is_opaque(arrow_type)


def _contains_pickles(arrow_type: pa.DataType) -> bool:
    if is_tuple_type(arrow_type):
        return any(_contains_pickles(field.type) for field in arrow_type)
    return bool(arrow_type == PICKLE_TYPE)


def to_python(column: Array) -> list[Any]:
    """Return the values of `column` as Python objects."""
    arrow_type = column.type
    values: list[Any]
    if arrow_type in (STRING, BINARY):
        return arrow_buffers.to_objects(column)
    if arrow_type == PICKLE_TYPE:
        return _unpickle_column(column.field(0))
    if _is_object_type(arrow_type):
        return _decode_objects(column)
    if arrow_type in NUMPY_TYPES or arrow_type == BOOL:
        values = arrow_buffers.to_numpy(column).tolist()
    elif is_tuple_type(arrow_type):
        values = list(_iter_tuples(column))
    else:
        return to_python_values(column)
    if column.null_count:
        for index in np.flatnonzero(~arrow_buffers.get_validity(column)).tolist():
            values[index] = None
    return values


def iter_groups(column: Array, starts: NumpyArray) -> Iterator[tuple[Any, ...]]:
    """Yield the values between each pair of adjacent `starts`, which range from 0 to `len(column)`."""
    if is_tuple_type(column.type) and not column.null_count:
        # Built lazily, because thousands of live tuples would trigger garbage collections.
        return map(tuple, map(islice, repeat(_iter_tuples(column)), np.diff(starts).tolist()))
    values = tuple(to_python(column))
    if len(values) == len(starts) - 1:
        return zip(values)
    return (values[start:end] for start, end in pairwise(starts.tolist()))


def _iter_tuples(column: Array) -> Iterator[tuple[Any, ...]]:
    return zip(*map(to_python, get_tuple_fields(column)), strict=True)


def _unpickle_column(pickles: Array) -> list[Any]:
    if len(pickles) == 1:  # Avoids a copy of a large value.
        return [pickle.loads(arrow_buffers.get_binary_buffers(pickles)[1].data, fix_imports=False)]
    # The vectorized equivalent of `join_pickles`.
    _, data = arrow_buffers.get_binary_buffers(pc.binary_replace_slice(pickles, -1, arrow_buffers.MAX_ARRAY_BYTES, b""))
    return load_pickles(data.data, len(pickles))


def concat_values(columns: Sequence[Array]) -> Array:
    """Concatenate `columns`. Incompatible types fall back to pickles, which distinguish `1` from `1.0`."""
    arrow_types = {column.type for column in columns}
    if len(arrow_types) == 1:
        return arrow_buffers.concat_arrays(columns)
    for promoted_type, source_types in _PROMOTABLE_TYPES.items():
        if arrow_types <= source_types:
            return pa.concat_arrays([column.cast(promoted_type) for column in columns])
    arrow_type, *other_types = arrow_types - {NULL}
    if not other_types and not _contains_pickles(arrow_type):
        return pa.concat_arrays([pa.nulls(len(item), arrow_type) if item.type == NULL else item for item in columns])
    is_same_width = all(is_tuple_type(other) and other.num_fields == arrow_type.num_fields for other in arrow_types)
    is_same_class = all(map(_is_object_type, arrow_types)) and len({other.names[0] for other in arrow_types}) == 1
    if (is_same_width or is_same_class) and not any(column.null_count for column in columns):
        fields = list(map(concat_values, zip(*map(get_tuple_fields, columns), strict=True)))
        return pa.StructArray.from_arrays(fields, arrow_type.names)
    return arrow_buffers.concat_arrays([pickles for column in columns for pickles in _to_pickle_columns(column)])


def _to_pickle_columns(column: Array) -> list[Array]:
    if column.type == PICKLE_TYPE:
        return [column]
    starts = range(0, len(column), _PICKLING_BATCH_ROWS)
    chunks = (to_python(column.slice(start, _PICKLING_BATCH_ROWS)) for start in starts)
    if _is_object_type(column.type) and _load_description(column.type)[1]:
        return [from_pickles(pickle_records(records)) for records in chunks]
    return list(map(_pickle_values, chunks))


def from_arrow(column: Array) -> Array:
    """Convert a batch function's column to a type that the block codec supports."""
    storage_type = _get_storage_type(column.type)
    if storage_type is None:
        return _pickle_values(to_python_values(column))
    return column if storage_type == column.type else column.cast(storage_type)


def _get_storage_type(arrow_type: pa.DataType) -> pa.DataType | None:
    if pa.types.is_dictionary(arrow_type):
        return _get_storage_type(arrow_type.value_type)
    if pa.types.is_struct(arrow_type):
        fields = [(field.name, _get_storage_type(field.type)) for field in arrow_type]
        return None if any(field_type is None for _, field_type in fields) else pa.struct(fields)
    if pa.types.is_map(arrow_type):
        key_type, item_type = _get_storage_type(arrow_type.key_type), _get_storage_type(arrow_type.item_type)
        return None if key_type is None or item_type is None else pa.map_(key_type, item_type)
    if isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        item_type = _get_storage_type(arrow_type.value_type)
        return None if item_type is None else pa.list_(item_type, getattr(arrow_type, "list_size", -1))
    fixed_width_checks = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_fixed_size_binary, pa.types.is_null)
    if any(is_type(arrow_type) for is_type in fixed_width_checks):
        return arrow_type
    return (_STRING_LAYOUTS | _BINARY_LAYOUTS).get(arrow_type)
