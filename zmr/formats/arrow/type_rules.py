"""The rules for which Python values an Arrow type represents exactly.

Arrow's own inference and conversion coerce: a datetime beside a date loses its time, and a str beside bytes is
encoded. `resolve_type` replaces that inference, and `widen_type` applies the same rules to types that were inferred
separately, so that the outcome does not depend on where a batch ends.
"""

import datetime
import decimal
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from zmr.errors import FatalError
from zmr.formats.base import describe_value
from zmr.serialization.arrow_values import MapItems, is_list
from zmr.serialization.nanoseconds import get_nanosecond
from zmr.serialization.shared_references import get_identity

ARROW_ERRORS = (pa.ArrowException, NotImplementedError, OverflowError, TypeError, ValueError)

_NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_MAX_DECIMAL128_DIGITS, _MAX_DECIMAL256_DIGITS, _MAX_INTEGER_DIGITS = 38, 76, 20
_FLOAT_OVERFLOW_LIMITS = {pa.float16(): 65520.0, pa.float32(): 2.0**128 - 2.0**103}
_EMPTY_CONTAINER_TYPES = (pa.list_(pa.null()), pa.struct([]))


class _TypeCategory(NamedTuple):
    """A set of types that differ only in range, precision or layout."""

    python_classes: tuple[type, ...]
    arrow_predicates: tuple[Callable[[pa.DataType], bool], ...]
    default_type: pa.DataType | None = None
    """None if the type depends on the values."""
    also_accepts: tuple[str, ...] = ()
    """The other categories of Python values that a column of this category accepts."""


_BINARY_PREDICATES = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)
# Subclasses precede their base classes.
_CATEGORIES = {
    "bool": _TypeCategory((bool, np.bool_), (types.is_boolean,), pa.bool_()),
    "duration": _TypeCategory((datetime.timedelta, np.timedelta64), (types.is_duration,)),
    "interval": _TypeCategory((pa.MonthDayNano,), (types.is_interval,), pa.month_day_nano_interval()),
    "integer": _TypeCategory((int, np.integer), (types.is_integer,)),
    "float": _TypeCategory((float, np.float32, np.float16), (types.is_floating,), also_accepts=("integer",)),
    "decimal": _TypeCategory((decimal.Decimal,), (types.is_decimal,), also_accepts=("integer",)),
    "string": _TypeCategory((str,), (types.is_string, types.is_large_string, types.is_string_view), pa.string()),
    "binary": _TypeCategory((bytes, bytearray, memoryview), _BINARY_PREDICATES, pa.binary()),
    "timestamp": _TypeCategory((datetime.datetime, np.datetime64), (types.is_timestamp,)),
    "date": _TypeCategory((datetime.date,), (types.is_date,), pa.date32()),
    "time": _TypeCategory((datetime.time,), (types.is_time,), pa.time64("us")),
    "uuid": _TypeCategory((uuid.UUID,), (pa.uuid().equals,), pa.uuid(), also_accepts=("binary",)),
    "map": _TypeCategory((MapItems,), (types.is_map,), also_accepts=("list", "struct")),
    "list": _TypeCategory((list, tuple, np.ndarray), (is_list,), also_accepts=("map",)),
    "struct": _TypeCategory((dict,), (types.is_struct,), also_accepts=("list",)),
}
_DEFAULT_TYPES = {
    name: category.default_type for name, category in _CATEGORIES.items() if category.default_type is not None
}


@lru_cache(maxsize=256)
def get_type_category(arrow_type: pa.DataType) -> str:
    """Return the name of the category of `arrow_type`, such as "integer". An unlisted type is its own category."""
    names = (
        name for name, category in _CATEGORIES.items() if any(test(arrow_type) for test in category.arrow_predicates)
    )
    return next(names, str(arrow_type))


@lru_cache(maxsize=256)
def get_class_category(value_class: type) -> str | None:
    """Return the name of the category of `value_class`, or None if Arrow has no type for it."""
    names = (name for name, category in _CATEGORIES.items() if issubclass(value_class, category.python_classes))
    return next(names, None)


def get_field_values(records: Sequence[dict[str, Any]], name: str) -> list[Any]:
    """Return the field `name` of each record, with None where it is missing."""
    if set(map(type, records)) == {dict}:  # Indexing a defaultdict would insert the missing key.
        with suppress(KeyError):
            return list(map(itemgetter(name), records))
    return [record.get(name) for record in records]


def resolve_type(values: Sequence[Any], name: str, declared: pa.DataType | None = None) -> pa.DataType:
    """Return the type of the column `name`: `declared` if it is set, or else the type inferred from `values`.

    Raise `FatalError` for a value that Arrow would silently change. Arrow itself rejects one that is out of range.
    """
    classes = set(map(type, values))
    if NoneType in classes:
        classes.remove(NoneType)
        values = [value for value in values if value is not None]
    if not values:
        return pa.null() if declared is None else declared
    if declared is None:
        return _infer_type(values, classes, name)
    _check_values(values, classes, name, declared)
    return declared


def _infer_type(values: Sequence[Any], classes: set[type], name: str) -> pa.DataType:
    categories = set(map(get_class_category, classes))
    if len(categories) > 1:
        groups: dict[str | None, list[Any]] = {}
        for value in values:
            groups.setdefault(get_class_category(value.__class__), []).append(value)
        return _widen_groups(groups.values(), name)
    (category,) = categories
    match category:
        case "integer" | "float":
            return _infer_number_type(values, classes, category)
        case "decimal":
            return _infer_decimal_type(values, name)
        case "timestamp" | "duration":
            return _infer_temporal_type(values, classes, category, name)
        case "list":
            return pa.list_(resolve_type(_flatten_lists(values, classes, name), f"{name}[]"))
        case "map":
            return _infer_map_type(values, name)
        case "struct":
            field_names = dict.fromkeys(chain.from_iterable(values))
            if not all(isinstance(field_name, str) for field_name in field_names):
                return _infer_map_type([MapItems(value.items()) for value in values], name)
            return pa.struct({key: resolve_type(get_field_values(values, key), f"{name}.{key}") for key in field_names})
        case None:
            if all(isinstance(value, pa.Scalar) for value in values):
                return reduce(lambda left, right: widen_type(left, right, name), {value.type for value in values})
            unsupported = next(value for value in values if not isinstance(value, pa.Scalar))
            raise FatalError(f"column {name!r} cannot store {describe_value(unsupported)}: it has no Arrow type")
        case "time":
            return resolve_type(values, name, pa.time64("ns" if any(map(get_nanosecond, values)) else "us"))
    return _DEFAULT_TYPES[category]


def _widen_groups(groups: Iterable[Sequence[Any]], name: str) -> pa.DataType:
    """Return the common type of groups of values that are inferred separately."""
    first, *others = groups
    common_type = resolve_type(first, name)
    for group in others:
        group_type = resolve_type(group, name)
        try:
            common_type = widen_type(common_type, group_type, name)
        except FatalError as error:
            raise FatalError(f"{error}, such as {describe_value(first[0])} and {describe_value(group[0])}") from None
    return common_type


def _infer_number_type(values: Sequence[Any], classes: set[type], category: str) -> pa.DataType:
    # Unless a value needs it, uint64 would fail to widen with the negative integers of another batch.
    if len(classes) == 1 and isinstance(values[0], np.generic) and not isinstance(values[0], np.uint64):
        return pa.from_numpy_dtype(values[0].dtype)
    if category == "float":
        return pa.float64()
    return pa.uint64() if max(values) >= 2**63 else pa.int64()


def _infer_decimal_type(values: Sequence[decimal.Decimal], name: str) -> pa.DataType:
    try:
        inferred = pa.infer_type(values)
        return _make_decimal_type(inferred.precision - inferred.scale, max(inferred.scale, 0))
    except ARROW_ERRORS as error:
        longest = max(values, key=lambda value: len(f"{value:f}") if value.is_finite() else math.inf)
        raise FatalError(f"column {name!r} cannot store {describe_value(longest)}: {error}") from None


def _make_decimal_type(integer_digits: int, scale: int) -> pa.DataType:
    precision = max(integer_digits, 0) + scale
    return (pa.decimal128 if precision <= _MAX_DECIMAL128_DIGITS else pa.decimal256)(precision, scale)


def _infer_temporal_type(values: Sequence[Any], classes: set[type], category: str, name: str) -> pa.DataType:
    unit = "us"
    if not classes <= {datetime.datetime, datetime.timedelta}:
        units = set(map(_get_time_unit, values))
        if units == {"D"} and category == "timestamp":
            return pa.date32()
        unit = min(units & _NANOSECONDS_PER_UNIT.keys(), key=_NANOSECONDS_PER_UNIT.__getitem__, default="s")
    if category == "duration":
        return pa.duration(unit)
    # Some tzinfo classes are unhashable, and unpickling makes an instance for each value.
    by_instance = {get_identity(getattr(value, "tzinfo", None)): value for value in values}
    by_zone = {repr(getattr(value, "tzinfo", None)): value for value in by_instance.values()}
    if len(by_zone) > 1:
        zone = _widen_groups([[value] for value in by_zone.values()], name).tz
    else:
        zone = _get_zone_name(values[0])
    return pa.timestamp(unit, zone)


def _get_time_unit(value: Any) -> str:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return str(np.datetime_data(value.dtype)[0])
    return "ns" if _get_subsecond_nanoseconds(value) % 1000 else "us"


def _get_subsecond_nanoseconds(value: Any) -> int:
    """Return the fractional second of a datetime, time or timedelta."""
    microseconds = value.microseconds if isinstance(value, datetime.timedelta) else getattr(value, "microsecond", 0)
    return microseconds * 1000 + get_nanosecond(value)


def _get_zone_name(value: Any) -> str | None:
    if getattr(value, "tzinfo", None) is None:
        return None
    try:
        return str(pa.infer_type([value]).tz)
    except ARROW_ERRORS:  # Arrow has no name for this zone, but the instant is still exact.
        return "UTC"


def _flatten_lists(values: Sequence[Any], classes: set[type], name: str) -> list[Any]:
    if any(issubclass(value_class, np.ndarray) for value_class in classes):
        _reject_values(values, name, "list", lambda value: getattr(value, "ndim", 1) == 0)
    return list(chain.from_iterable(values))


def _infer_map_type(values: Sequence[MapItems], name: str) -> pa.DataType:
    keys, items = _split_pairs(values, name)
    if not keys:
        return _EMPTY_CONTAINER_TYPES[0] if values[0].arrow_type is None else values[0].arrow_type
    return pa.map_(resolve_type(keys, f"{name}.key"), resolve_type(items, f"{name}.value"))


def _split_pairs(maps: Sequence[Any], name: str) -> tuple[list[Any], list[Any]]:
    pairs = [pair for value in maps for pair in (value.items() if isinstance(value, dict) else value)]
    _reject_values(pairs, name, "map", _is_invalid_map_entry)
    return [key for key, _ in pairs], [item for _, item in pairs]


def _is_invalid_map_entry(pair: Any) -> bool:
    return not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] is None


def _reject_values(values: Iterable[Any], name: str, column_type: object, is_invalid: Callable[[Any], object]) -> None:
    for value in filter(is_invalid, values):
        raise FatalError(f"column {name!r} has type {column_type}, which would change {describe_value(value)}")


def _check_values(values: Sequence[Any], classes: set[type], name: str, declared: pa.DataType) -> None:
    def reject_values(is_invalid: Callable[[Any], object]) -> None:
        _reject_values(values, name, declared, is_invalid)

    category = get_type_category(declared)
    if types.is_dictionary(declared):
        return _check_values(values, classes, name, declared.value_type)
    if isinstance(declared, pa.BaseExtensionType) and category != "uuid":
        return _check_values(values, classes, name, declared.storage_type)
    categories = {category, *_CATEGORIES[category].also_accepts} if category in _CATEGORIES else set()
    if invalid_classes := {value_class for value_class in classes if get_class_category(value_class) not in categories}:
        reject_values(lambda item: type(item) in invalid_classes and not (category == "date" and _is_numpy_date(item)))
    match category:
        case "float" if limit := _FLOAT_OVERFLOW_LIMITS.get(declared):
            reject_values(lambda value: limit <= abs(value if type(value) is int else float(value)) < math.inf)
        case "timestamp" | "time" | "duration":
            is_naive = getattr(declared, "tz", None) is None
            reject_values(lambda value: (getattr(value, "tzinfo", None) is None) != is_naive)
            if declared.unit != "us" or not classes <= {datetime.datetime, datetime.time, datetime.timedelta}:
                resolution = _NANOSECONDS_PER_UNIT[declared.unit]
                reject_values(lambda value: _get_subsecond_nanoseconds(value) % resolution)
        case "list":
            resolve_type(_flatten_lists(values, classes, name), f"{name}[]", declared.value_type)
        case "map":
            keys, items = _split_pairs(values, name)
            resolve_type(keys, f"{name}.key", declared.key_type)
            resolve_type(items, f"{name}.value", declared.item_type)
        case "struct":
            names = declared.names
            known_names = set(names)
            reject_values(lambda row: len(row) != len(names) if isinstance(row, tuple) else not isinstance(row, dict))
            reject_values(lambda value: isinstance(value, dict) and not known_names.issuperset(value))
            records = [value if isinstance(value, dict) else dict(zip(names, value, strict=True)) for value in values]
            for field in declared:
                resolve_type(get_field_values(records, field.name), f"{name}.{field.name}", field.type)
    return None


def _is_numpy_date(value: Any) -> bool:
    return isinstance(value, np.datetime64) and _get_time_unit(value) == "D"


def widen_fields(left: Iterable[pa.Field], right: Iterable[pa.Field], prefix: str = "") -> dict[str, pa.DataType]:
    """Return the common type of each field that `left` or `right` has. `prefix` starts its name in an error."""
    field_types = {field.name: field.type for field in left}
    for field in right:
        field_types[field.name] = widen_type(field_types.get(field.name, pa.null()), field.type, prefix + field.name)
    return field_types


def widen_type(left: pa.DataType, right: pa.DataType, name: str) -> pa.DataType:
    """Return a type for the values of both `left` and `right`, or raise `FatalError` that names the column `name`."""
    if left == right or pa.null() in (left, right):
        return right if left == pa.null() else left
    if types.is_dictionary(left) or types.is_dictionary(right):
        left, right = (item.value_type if types.is_dictionary(item) else item for item in (left, right))
        return widen_type(left, right, name)
    match sorted({get_type_category(left), get_type_category(right)}):
        case ["struct"]:
            return pa.struct(widen_fields(left, right, f"{name}."))
        case ["list"]:
            return pa.list_(widen_type(left.value_type, right.value_type, f"{name}[]"))
        case ["map"]:
            key_type = widen_type(left.key_type, right.key_type, f"{name}.key")
            return pa.map_(key_type, widen_type(left.item_type, right.item_type, f"{name}.value"))
        case ["list", "map"] | ["map", "struct"] if left in _EMPTY_CONTAINER_TYPES or right in _EMPTY_CONTAINER_TYPES:
            return left if types.is_map(left) else right
        case ["integer"]:
            return pa.uint64() if pa.uint64() in (left, right) else pa.int64()
        case ["float"] | ["float", "integer"]:
            return pa.float64()
        case ["decimal"] | ["decimal", "integer"]:
            left_digits, left_scale = _get_decimal_digits(left)
            right_digits, right_scale = _get_decimal_digits(right)
            digits, scale = max(left_digits, right_digits), max(left_scale, right_scale)
            if digits + scale <= _MAX_DECIMAL256_DIGITS:
                return _make_decimal_type(digits, scale)
        case ["timestamp"] if (left.tz is None) == (right.tz is None):
            return pa.timestamp(_get_finer_type(left, right).unit, left.tz if left.tz == right.tz else "UTC")
        case ["duration"] | ["time"]:
            return _get_finer_type(left, right)
        case [category] if category in _DEFAULT_TYPES:
            return _DEFAULT_TYPES[category]
    raise FatalError(f"column {name!r} has both {left} and {right} values, but a column has one type")


def _get_decimal_digits(arrow_type: pa.DataType) -> tuple[int, int]:
    """Return the number of digits before and after the decimal point."""
    if types.is_integer(arrow_type):
        return _MAX_INTEGER_DIGITS, 0
    return arrow_type.precision - arrow_type.scale, arrow_type.scale


def _get_finer_type(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    return min(left, right, key=lambda arrow_type: _NANOSECONDS_PER_UNIT[arrow_type.unit])
