"""Lossless conversion from Python records to Arrow columns.

By default, Arrow coerces `[1.5, True]` to floats, `1.5` to an int, and a str to a list of its characters.
"""

import datetime
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np
import pyarrow as pa

from zmr.errors import FatalError
from zmr.formats.arrow.type_rules import ARROW_ERRORS, get_field_values, resolve_type
from zmr.formats.base import describe_value
from zmr.serialization.arrow_values import is_list, replace_nanosecond_types, replace_types
from zmr.serialization.nanoseconds import NanosecondValue, count_nanoseconds

ARROW_TYPES: dict[Any, pa.DataType] = {
    str: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
}

_PRIMITIVE_TYPES = (str, int, float, bool)


def get_tuple_column_names(row: tuple[Any, ...]) -> Sequence[str]:
    """Return the field names of a named tuple, or the default column names for a tuple like `row`."""
    default_names = ("key", "value") if len(row) == 2 else [f"column{index}" for index in range(len(row))]
    return getattr(row, "_fields", default_names)


def make_record_batch(records: list[Any], column_name: str, types: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    """Convert dicts to columns by key, tuples by index, and other `records` to the single column `column_name`."""
    classes = set(map(type, records))
    columns: Mapping[str, Sequence[Any]] = {column_name: records}
    if not records:
        columns = dict.fromkeys(types, ())
    elif all(issubclass(record_class, dict) for record_class in classes):
        columns = {name: get_field_values(records, name) for name in dict.fromkeys(chain.from_iterable(records))}
    elif all(issubclass(record_class, tuple) for record_class in classes) and len(set(map(len, records))) == 1:
        examples = dict(zip(map(type, records), records, strict=True)).values() if len(classes) > 1 else ()
        if len({row._fields for row in examples if hasattr(row, "_fields")}) > 1:
            descriptions = ", ".join(map(describe_value, examples))
            raise FatalError(f"named tuples in one batch need the same fields: {descriptions}")
        columns = dict(zip(get_tuple_column_names(records[0]), zip(*records, strict=True), strict=True))
    return pa.record_batch({name: make_array(values, name, types.get(name)) for name, values in columns.items()})


def make_array(values: Sequence[Any], name: str, declared: pa.DataType | None = None) -> pa.Array:
    """Convert `values` to the column `name`, of the `declared` or inferred type. Raise `FatalError` if one changes.

    Every conversion of user data from Python to Arrow uses this function.
    """
    if not isinstance(name, str):
        raise FatalError(f"a column's name must be a str, not {describe_value(name)}")
    if not name.isascii() and name.encode(errors="ignore").decode() != name:
        raise FatalError(f"a column's name cannot contain a lone surrogate, but {name!r} does")
    if declared is None and values and (first_class := type(values[0])) in _PRIMITIVE_TYPES:
        with suppress(*ARROW_ERRORS):  # The general path handles unsigned integers, and names an invalid value.
            if countOf(map(type, values), first_class) == len(values):
                return pa.array(values, ARROW_TYPES[first_class])
    try:
        arrow_type = resolve_type(values, name, declared)
    except UnicodeEncodeError as error:
        raise FatalError(f"a field's name in column {name!r} has a lone surrogate: {error.object!r}") from None
    if replace_nanosecond_types(arrow_type) == arrow_type:  # Arrow would truncate a `NanosecondValue`.
        with suppress(*ARROW_ERRORS):
            return pa.array(values, arrow_type)
    normalized = list(map(_normalize_value, values))
    storage_type = _get_storage_type(arrow_type)
    try:
        return pa.array(normalized, storage_type).cast(arrow_type)
    except ARROW_ERRORS as error:
        invalid_value = next((value for value in normalized if not _is_convertible(value, storage_type)), values)
        message = f"column {name!r} cannot store {describe_value(invalid_value)} as {arrow_type}: {error}"
    # Converting the parts of a nested value raises an error that names the innermost one.
    if isinstance(invalid_value, dict) and pa.types.is_struct(arrow_type):
        for field in arrow_type:
            make_array([invalid_value.get(field.name)], f"{name}.{field.name}", field.type)
    elif isinstance(invalid_value, tuple) and is_list(arrow_type):
        make_array(invalid_value, f"{name}[]", arrow_type.value_type)
    raise FatalError(message)


def _get_storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return `arrow_type` without extension types such as UUID, which Arrow cannot build inside a nested type."""
    return replace_types(arrow_type, lambda item: getattr(item, "storage_type", item))


def _normalize_value(value: Any) -> Any:
    """Replace UUIDs and NumPy and Arrow scalars, which Arrow converts only to the identical type, with plain values."""
    if isinstance(value, dict):
        return {_normalize_value(key): _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(_normalize_value, value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        microseconds = value.astype(f"{value.dtype.char}8[us]")
        converted = microseconds.item()
        is_exact = np.isnat(value) or (microseconds == value and not isinstance(converted, int))
        return converted if is_exact else value
    if isinstance(value, pa.Scalar):
        return _normalize_value(value.as_py())
    if isinstance(value, NanosecondValue) and value.nanosecond:
        return count_nanoseconds(value)
    if isinstance(value, uuid.UUID):
        return value.bytes
    return value.item() if isinstance(value, np.generic) else value


def _is_convertible(value: Any, arrow_type: pa.DataType) -> bool:
    try:
        pa.array([value], arrow_type)
    except ARROW_ERRORS:
        return False
    return True
