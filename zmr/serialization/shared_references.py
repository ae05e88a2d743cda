"""Finds shared references in a value, which decide whether its pickle needs a memo.

Only sharing that a program controls counts. Whether two equal strings or dates are one object depends on caches and
on how they were decoded, so strings are compared by value, and small immutable objects are ignored.
"""

import copyreg
import datetime
import decimal
import enum
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from gc import get_referents
from typing import Any

import numpy as np

MAX_SHORT_STRING_LENGTH = 64
MAX_DUPLICATE_STRING_LENGTH = 4096
"""The total length of the repeats of long strings that a pickle may contain."""

_CONTAINER_TYPES = frozenset({dict, list, tuple, set, frozenset, Counter, OrderedDict, defaultdict, deque})
"""Types whose pickle contains the objects that `gc.get_referents` returns, and the `str` keys of a mapping."""

_record_types: set[type] = set(_CONTAINER_TYPES)
"""These types, and the classes with the same property that have occurred as the type of a value."""

_MAX_RECORD_TYPES = 1024
_MAX_CONSTANT_LENGTH = 16
_MAX_CONTAINERS = 8
"""In a value with at most this many nested containers, repeated dict keys are not counted."""
_TEMPORAL_TYPES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)
_IMMUTABLE_TYPES = frozenset({int, float, bool, types.NoneType, str, bytes, complex, range, *_TEMPORAL_TYPES})
_IMMUTABLE_BASES = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum),
    *(datetime.tzinfo, decimal.Decimal, uuid.UUID, np.number, np.bool_, np.datetime64, np.dtype),
)
_PICKLE_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")

get_identity = object.__hash__
"""Unique among live objects, like `id`. But `id` raises an audit event, which the tasks' audit hook slows down."""


class LazyTuple:
    """Base class of a sequence that represents a tuple, and must have that tuple's pickle."""


class LazyTupleError(Exception):
    """The value contains a `LazyTuple`, which must be replaced before the value is inspected."""


@lru_cache(maxsize=1024)
def is_immutable_type(value_type: type) -> bool:
    """Return whether instances of `value_type` are immutable scalars, or are pickled by name."""
    return value_type in _IMMUTABLE_TYPES or issubclass(value_type, _IMMUTABLE_BASES)


def is_small_constant(value: Any) -> bool:
    """Return whether `value` is an immutable scalar, or a short tuple or frozenset of such scalars."""
    value_type: type = type(value)
    if value_type is tuple or value_type is frozenset:
        return len(value) <= _MAX_CONSTANT_LENGTH and all(map(is_immutable_type, map(type, value)))
    return is_immutable_type(value_type)


def has_shared_references(value: Any) -> bool:
    """Return whether a pickle of `value` without a memo would duplicate an object, or too many bytes of strings."""
    if type(value) not in _record_types:
        get_children = _select_child_getter(type(value))  # type: ignore[arg-type]
        if get_children is not get_referents:
            return get_children is not None and _search_shared_references(value)
        if len(_record_types) < _MAX_RECORD_TYPES:
            _record_types.add(type(value))
    # This runs for every value, so a typical record of a few containers is accepted without further calls.
    items = get_referents(value)
    container_ids: list[int] = []
    string_length = 0
    for item in items:
        item_type: type = type(item)
        if item_type is str:
            string_length += len(item)
        elif item_type not in _IMMUTABLE_TYPES or item_type is bytes:
            if item_type not in _record_types:
                if item_type is not bytes and is_immutable_type(item_type):
                    continue
                return _search_shared_references(value)
            item_id = get_identity(item)
            if item_id in container_ids or len(container_ids) == _MAX_CONTAINERS:
                return _search_shared_references(value)
            container_ids.append(item_id)
            items += get_referents(item)
    return string_length > MAX_DUPLICATE_STRING_LENGTH and _search_shared_references(value)


def _search_shared_references(value: Any) -> bool:
    visited: dict[int, Any] = {}
    long_strings: list[str | bytes] = []
    if _has_repeated_object((value,), visited, long_strings):
        return True
    if len(visited) > _MAX_CONTAINERS + 1:
        keys = (key for container in visited.values() if isinstance(container, dict) for key in container)
        long_strings += [key for key in keys if type(key) is str and len(key) > MAX_SHORT_STRING_LENGTH]
    if len(long_strings) < 2:
        return False
    lengths = list(map(len, long_strings))
    # Strings of distinct lengths are distinct, which avoids hashing them.
    if sum(lengths) - sum(set(lengths)) <= MAX_DUPLICATE_STRING_LENGTH:
        return False
    return sum(lengths) - sum(map(len, set(long_strings))) > MAX_DUPLICATE_STRING_LENGTH


def _has_repeated_object(items: Iterable[Any], visited: dict[int, Any], long_strings: list[str | bytes]) -> bool:
    """Traverse `items` depth first. `visited` keeps each object alive, so that its id is not reused."""
    for item in items:
        item_type: type = type(item)
        if item_type is str or item_type is bytes:
            if len(item) > MAX_SHORT_STRING_LENGTH:
                long_strings.append(item)
        elif item_type not in _IMMUTABLE_TYPES:
            get_children = get_referents if item_type in _CONTAINER_TYPES else _select_child_getter(item_type)
            if get_children is None:
                continue
            if get_identity(item) in visited and not is_small_constant(item):
                return True
            visited[get_identity(item)] = item
            if _has_repeated_object(get_children(item), visited, long_strings):
                return True
    return False


@lru_cache(maxsize=1024)
def _select_child_getter(value_type: type) -> Callable[[Any], Iterable[Any]] | None:
    """Return the function that lists the objects in an instance's pickle, or None for an immutable type."""
    if is_immutable_type(value_type):
        return None
    if issubclass(value_type, LazyTuple):
        raise LazyTupleError
    if value_type is np.ndarray:
        return _list_array_objects
    # Protocol 3 drops `fold` unless a reducer is registered, and registration is by exact type.
    if issubclass(value_type, datetime.datetime | datetime.time) and value_type not in copyreg.dispatch_table:
        copyreg.pickle(value_type, reduce_with_fold)
    has_default_pickle = all(getattr(value_type, name) is getattr(object, name) for name in _PICKLE_METHODS)
    return get_referents if has_default_pickle and value_type not in copyreg.dispatch_table else _list_reduced_objects


def reduce_with_fold(value: Any) -> Any:
    """Reduce a `datetime` or `time` with protocol 4, the first that includes `fold`."""
    return value.__reduce_ex__(4)


def _list_array_objects(array: np.ndarray[Any, Any]) -> Iterable[Any]:
    return array.ravel().tolist() if array.dtype.hasobject else ()


def _list_reduced_objects(value: Any) -> Iterable[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(3)
    if isinstance(reduced, str):
        return ()
    # The arguments and the state are followed by iterators of list items and dict items.
    return [*reduced[1:3], *(item for items in reduced[3:5] if items for item in items)]
