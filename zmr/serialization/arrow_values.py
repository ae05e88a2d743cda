"""Arrow arrays as Python values, with enough type information to convert them back."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from zmr.serialization.nanoseconds import add_nanosecond

EMPTY_DICT_TYPE = pa.map_(pa.string(), pa.null())
"""Stands for a struct without fields, which Parquet cannot store."""
_MIN_VECTORIZED_ROWS = 32
_MIN_DAY, _MAX_DAY = np.datetime64("0001-01-02"), np.datetime64("9999-12-30")
_UTC_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


class MapItems(list[tuple[Any, Any]]):
    """The `(key, value)` pairs of an Arrow map. A dict would lose duplicate keys, and be inferred as a struct."""

    arrow_type: pa.MapType | None = None
    """Set only for an empty map, which has no items to infer a type from."""


def is_list(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a list in any layout. A map is not."""
    return isinstance(arrow_type, _LIST_TYPES) and not pa.types.is_map(arrow_type)


def iter_leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the non-nested arrays that hold the values of `array`, in schema order."""
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from iter_leaf_arrays(child)
    elif pa.types.is_map(array.type):
        yield from iter_leaf_arrays(array.cast(pa.list_(array.type.field(0))))
    elif is_list(array.type):
        yield from iter_leaf_arrays(array.flatten())
    else:
        yield array


def to_python_values(array: pa.Array) -> list[Any]:
    """Return the values of `array`, with maps as `MapItems`, and nanoseconds with or without pandas."""
    arrow_type = array.type
    if (microsecond_type := replace_nanosecond_types(arrow_type)) == arrow_type:
        values = _convert_array(array)
    else:
        values = _convert_nanoseconds(array, microsecond_type)
    convert = _make_map_converter(arrow_type) if arrow_type.num_fields else None
    return values if convert is None else [_convert_optional(convert, value) for value in values]


def to_python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return a dict for each row of `batch`, with the values of `to_python_values`."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"column name {max(names, key=names.count)!r} occurs more than once.")
    converted_columns = {}
    for index, arrow_type in enumerate(batch.schema.types):
        if _needs_conversion(arrow_type):
            converted_columns[names[index]] = to_python_values(batch.column(index))
            batch = batch.set_column(index, names[index], pa.nulls(len(batch)))
    rows: list[dict[str, Any]] = batch.to_pylist()
    for name, values in converted_columns.items():
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


@lru_cache(maxsize=256)
def _needs_conversion(arrow_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(arrow_type) or _has_slow_conversion(arrow_type):
        return True
    return bool(replace_nanosecond_types(arrow_type) != arrow_type or _make_map_converter(arrow_type))


def _has_slow_conversion(arrow_type: pa.DataType) -> bool:
    """For these types and for dictionaries, `to_pylist` creates an Arrow scalar for each value."""
    return any(check(arrow_type) for check in (pa.types.is_timestamp, pa.types.is_date32, pa.types.is_decimal))


def _convert_array(array: pa.Array) -> list[Any]:
    """Return the same values as `to_pylist`. `array` has no nanoseconds."""
    values: list[Any] | None = None
    if len(array) - array.null_count >= _MIN_VECTORIZED_ROWS:
        if pa.types.is_dictionary(array.type) and array.type.value_type in (pa.string(), pa.large_string()):
            array = array.dictionary_decode()
        elif _has_slow_conversion(array.type):
            values = _convert_non_null(array.drop_null())
    if values is None:
        return list(array.to_pylist())
    if not array.null_count:
        return values
    remaining_values = iter(values)
    return [next(remaining_values) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def _convert_non_null(array: pa.Array) -> list[Any] | None:
    """Convert decimals, dates or timestamps. Return None if one may be out of Python's range."""
    if pa.types.is_decimal(array.type):
        return list(map(Decimal, array.cast(pa.string()).to_pylist())) if array.type.scale >= 0 else None
    times = array.to_numpy(zero_copy_only=False)
    if not _MIN_DAY <= times.min().astype("M8[D]") <= times.max().astype("M8[D]") <= _MAX_DAY:
        return None
    if not getattr(array.type, "tz", None):
        return list(times.tolist())
    instants = map(_UTC_EPOCH.__add__, times.view(f"m8[{array.type.unit}]").tolist())
    return list(map(datetime.astimezone, instants, repeat(array[0].as_py().tzinfo)))


def replace_types(arrow_type: pa.DataType, replace: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `arrow_type` with `replace` applied to it and to each type inside it, innermost first."""
    children = [arrow_type.field(index) for index in range(arrow_type.num_fields)]
    if pa.types.is_map(arrow_type):
        children = [arrow_type.key_field, arrow_type.item_field]
    fields = [child.with_type(replace_types(child.type, replace)) for child in children]
    if fields != children:
        if pa.types.is_struct(arrow_type):
            arrow_type = pa.struct(fields)
        elif pa.types.is_map(arrow_type):
            arrow_type = pa.map_(*fields)
        elif is_list(arrow_type):
            arrow_type = pa.list_(*fields)
    return replace(arrow_type)


@lru_cache(maxsize=256)
def replace_nanosecond_types(arrow_type: pa.DataType) -> pa.DataType:
    """Return `arrow_type` with microseconds wherever its unit is nanoseconds."""
    return replace_types(arrow_type, _get_microsecond_type)


def _get_microsecond_type(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(arrow_type) and getattr(arrow_type.value_type, "unit", None) == "ns":
        arrow_type = arrow_type.value_type
    if getattr(arrow_type, "unit", None) != "ns":
        return arrow_type
    if pa.types.is_timestamp(arrow_type):
        return pa.timestamp("us", arrow_type.tz)
    return pa.duration("us") if pa.types.is_duration(arrow_type) else pa.time64("us")


def _convert_nanoseconds(array: pa.Array, microsecond_type: pa.DataType) -> list[Any]:
    """Return the values of `array`, whose type is or contains one in nanoseconds."""
    values: list[Any]
    with suppress(pa.ArrowInvalid):  # A value has digits below a microsecond.
        return _convert_array(array.cast(microsecond_type))
    if pa.types.is_dictionary(array.type):
        return to_python_values(array.dictionary_decode())
    if pa.types.is_struct(array.type):
        rows = zip(*map(to_python_values, array.flatten()), strict=True)
        values = [dict(zip(array.type.names, row, strict=True)) for row in rows]
    elif array.type.num_fields:
        lists = array.cast(pa.list_(array.type.field(0)))
        items = iter(to_python_values(lists.flatten()))
        if pa.types.is_map(array.type):
            items = (tuple(entry.values()) for entry in items)
        values = [list(islice(items, length or 0)) for length in lists.value_lengths().to_pylist()]
    else:
        array = pa.concat_arrays([array])  # The copy has an offset of 0.
        ticks = np.frombuffer(array.buffers()[1], np.int64, len(array))
        # The remainder of a negative value is positive, unlike that of Arrow's cast.
        microseconds, remainders = np.divmod(ticks, 1000)
        buffers = [array.buffers()[0], pa.py_buffer(microseconds)]
        values = pa.Array.from_buffers(microsecond_type, len(array), buffers).to_pylist()
        pairs = zip(values, remainders.tolist(), strict=True)
        return [add_nanosecond(value, extra) if extra and value is not None else value for value, extra in pairs]
    return [value if is_valid else None for value, is_valid in zip(values, array.is_valid().to_pylist(), strict=True)]


type _Converter = Callable[[Any], Any]


@lru_cache(maxsize=256)
def _make_map_converter(arrow_type: pa.DataType) -> _Converter | None:
    """Return a function that wraps each map in a value of `arrow_type`, or None if the type contains no map."""
    if pa.types.is_map(arrow_type):
        return partial(_convert_map, arrow_type, _make_map_converter(arrow_type.item_type))
    if is_list(arrow_type) and (convert_item := _make_map_converter(arrow_type.value_type)):
        return lambda items: [_convert_optional(convert_item, item) for item in items]
    if pa.types.is_struct(arrow_type):
        converters = {field.name: convert for field in arrow_type if (convert := _make_map_converter(field.type))}
        return partial(_convert_struct, converters) if converters else None
    return None


def _convert_optional(convert: _Converter, value: Any) -> Any:
    return None if value is None else convert(value)


def _convert_struct(converters: dict[str, _Converter], fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: _convert_optional(convert, fields[name]) for name, convert in converters.items()}


def _convert_map(arrow_type: pa.MapType, convert_value: _Converter | None, pairs: list[tuple[Any, Any]]) -> Any:
    if not pairs and arrow_type == EMPTY_DICT_TYPE:
        return {}
    if convert_value is not None:
        pairs = [(key, _convert_optional(convert_value, value)) for key, value in pairs]
    items = MapItems(pairs)
    if not items:
        items.arrow_type = arrow_type
    return items
