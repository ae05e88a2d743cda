"""The order of `sort_values`: Python's `<`, made total so that the result does not depend on the sort algorithm.

NaN sorts last, and aware datetimes sort by instant, also inside tuples and lists. Any other partial order, such as
that of sets, is an error if two values are unordered.
"""

import heapq
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cmp_to_key, lru_cache, partial, total_ordering
from itertools import chain, pairwise
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from zmr.shuffle.arrow_buffers import BINARY, BOOL, FLOAT, STRING, Array, to_numpy
from zmr.shuffle.value_column import get_tuple_fields, is_opaque

type SortKey = Callable[[Any], Any] | None

# None and dict do not support `<`, so `sorted` itself raises if the order depends on one.
_TOTALLY_ORDERED_TYPES = frozenset({int, bool, str, bytes, date, time, timedelta, NoneType, dict})
_NAN_TYPES = (float, np.floating, np.datetime64, np.timedelta64)


@total_ordering
class _MaximumSentinel:
    """The replacement of NaN in a sort key: equal to itself, and greater than any other object."""

    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected comparison.

    def __lt__(self, other: object) -> bool:
        return False


_NAN_REPLACEMENT = _MaximumSentinel()


def has_total_order(column: Array) -> bool:
    """Return whether `sorted` alone produces the order of `ValueSorter` for any values of `column`."""
    if pa.types.is_struct(column.type):
        return not is_opaque(column.type) and all(map(has_total_order, get_tuple_fields(column)))
    if column.type == FLOAT:
        return not np.isnan(to_numpy(column)).any()
    return bool(pa.types.is_integer(column.type) or column.type in (STRING, BINARY, BOOL))


class ValueSorter:
    """Sorts values by `key`, or by the values themselves if it is None. Raises `TypeError` for unordered values."""

    def __init__(self, key: SortKey) -> None:
        self._key = key
        self._needs_normalization = False
        """Whether a sort key seen so far may not be totally ordered by `<`."""

    def sort_values(self, group: Sequence[Any]) -> list[Any]:
        """Return the values of `group` in stable order."""
        if len(group) == 1:
            self._needs_normalization = True
            return list(group)
        sort_keys = group if self._key is None else [self._key(value) for value in group]
        if _are_totally_ordered(sort_keys):
            # `sorted` calls its key function once for each value, in order, so this supplies the computed keys.
            return sorted(group, key=None if self._key is None else partial(next, iter(sort_keys)))
        self._needs_normalization = True
        entries = zip(map(_normalize_sort_key, sort_keys), group, strict=True)
        return list(_iter_checked_values(sorted(entries, key=itemgetter(0))))

    def merge_runs(self, runs: Iterable[Iterable[Any]]) -> Iterator[Any]:
        """Merge earlier results of `sort_values` into the result that it would return for their concatenation."""
        key = self._key
        if not self._needs_normalization:
            return iter(heapq.merge(*runs, key=key))
        entries = [((_normalize_sort_key(item if key is None else key(item)), item) for item in run) for run in runs]
        # `heapq.merge` detects ties with `==`, but `sorted` uses only `<`.
        return _iter_checked_values(heapq.merge(*entries, key=cmp_to_key(_compare_entries)))


def _compare_entries(left: tuple[Any, Any], right: tuple[Any, Any]) -> int:
    return -1 if left[0] < right[0] else 1 if right[0] < left[0] else 0


def _are_totally_ordered(sort_keys: Sequence[Any]) -> bool:
    """Return True if `sort_keys` need neither normalization nor a check. The loops over them run in C."""
    key_types = set(map(type, sort_keys))
    for key_type in key_types - _TOTALLY_ORDERED_TYPES:
        subset: Any = sort_keys if len(key_types) == 1 else [item for item in sort_keys if type(item) is key_type]
        if key_type is float:
            is_ordered = not math.isnan(sum(subset))
        elif key_type is datetime:
            is_ordered = set(map(type, map(attrgetter("tzinfo"), subset))) <= {NoneType, timezone}
        else:
            is_ordered = _is_sequence_type(key_type) and _are_totally_ordered(list(chain.from_iterable(subset)))
        if not is_ordered:
            return False
    return True


@lru_cache(maxsize=256)
def _is_sequence_type(key_type: Any) -> bool:
    """Return whether instances of `key_type` compare as tuples or as lists."""
    return key_type.__lt__ is tuple.__lt__ or key_type.__lt__ is list.__lt__


def _normalize_sort_key(sort_key: Any) -> Any:
    key_type: Any = type(sort_key)
    if key_type in _TOTALLY_ORDERED_TYPES:
        return sort_key
    if isinstance(sort_key, _NAN_TYPES):
        return sort_key if sort_key == sort_key else _NAN_REPLACEMENT
    if _is_sequence_type(key_type):
        items = map(_normalize_sort_key, sort_key)
        return tuple(items) if isinstance(sort_key, tuple) else list(items)
    if isinstance(sort_key, Decimal) and sort_key.is_nan():
        return _NAN_REPLACEMENT
    if key_type.__lt__ is datetime.__lt__ and (offset := sort_key.utcoffset()) is not None:
        # Datetimes with one tzinfo object compare by local time and others by instant, which is not transitive.
        return sort_key.replace(tzinfo=timezone(offset))
    return sort_key


def _iter_checked_values(entries: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    """Yield the values of sorted `(sort key, value)` entries, checking that adjacent sort keys are ordered."""
    for previous, entry in pairwise(chain([None], entries)):
        assert entry
        if previous and not (previous[0] < entry[0] or _is_tie(previous[0], entry[0])):
            raise TypeError(
                f"sort_values requires a total order, but {reprlib.repr(previous[0])} and {reprlib.repr(entry[0])}"
                " are neither equal nor ordered. Set sort_values to a key function that orders them"
            )
        yield entry[1]


def _is_tie(left: Any, right: Any) -> bool:
    """Assuming that `left < right` is false, return whether the two are equivalent rather than unordered."""
    left_type: type = type(left)
    if _is_sequence_type(left_type):
        pairs = zip(left, right, strict=False)
        return next((_is_tie(first, second) for first, second in pairs if not first == second), True)  # noqa: SIM201
    return not _has_explicit_less_or_equal(left_type) or bool(left <= right)


@lru_cache(maxsize=256)
def _has_explicit_less_or_equal(key_type: type) -> bool:
    """Return whether `<=` was written together with `<`. One that is inherited or derived may be false for a tie."""
    methods = next(vars(base) for base in key_type.__mro__ if "__lt__" in vars(base))
    modules = {getattr(methods.get(name), "__module__", None) for name in ("__lt__", "__le__")}
    return "__le__" in methods and "functools" not in modules and methods["__lt__"] is not vars(object)["__lt__"]
