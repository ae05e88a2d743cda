"""The functions that `Dataset` methods add to a pipeline. They are importable, so that they pickle by reference."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import reduce
from itertools import batched, count
from operator import length_hint
from types import NoneType
from typing import Any

KeyFunction = Callable[[Any], Any] | None

_MERGE_FAN_IN = 16
_FOLD_CHUNK_LENGTH = 64
_SCALAR_TYPES = (int, float, str, NoneType)
_CONTAINER_TYPES = (set, frozenset, dict, list, tuple, str, bytes)


def get_record(record: Any) -> Any:
    """Return `record`."""
    return record


def discard_value(_value: Any) -> None:
    """Return None."""


def swap_sides(values: tuple[Any, Any]) -> tuple[Any, Any]:
    """Return the two values of a join in the other order."""
    return values[1], values[0]


def add_missing_left(value: Any) -> tuple[None, Any]:
    """Return the values of a join for a right `value` that has no match."""
    return None, value


def merge_values(merge: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Merge `values` in their order, as a tree. From left to right, a union of sets would take quadratic time."""
    while len(values) > _MERGE_FAN_IN:
        values = [reduce(merge, chunk) for chunk in batched(values, _MERGE_FAN_IN, strict=False)]
    return reduce(merge, values)


def fold_values(
    initial: Any, add: Callable[[Any, Any], Any], merge: Callable[[Any, Any], Any], values: Sequence[Any]
) -> Any:
    """Return the result of adding `values` to a copy of `initial`.

    An `add` such as `seen | {value}` copies a growing container, so a large one is set aside and merged at the end.
    """
    result = initial if type(initial) in _SCALAR_TYPES else deepcopy(initial)
    if len(values) <= _FOLD_CHUNK_LENGTH:
        return reduce(add, values, result)
    partial_results = []
    for chunk in batched(values, _FOLD_CHUNK_LENGTH, strict=False):
        previous_result, result = result, reduce(add, chunk, result)
        is_copied = result is not previous_result and isinstance(result, _CONTAINER_TYPES)
        if is_copied and len(result) > 2 * length_hint(initial) + _FOLD_CHUNK_LENGTH // 2:
            partial_results.append(result)
            result = deepcopy(initial)
    return merge_values(merge, [*partial_results, result])


def select_top(record_count: int, key: KeyFunction, values: Iterable[Any]) -> list[Any]:
    """Return the largest of `values` in descending order. Equal ones stay in their order."""
    return heapq.nlargest(record_count, values, key)


def merge_top(record_count: int, key: KeyFunction, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Merge two results of `select_top`."""
    return select_top(record_count, key, [*first, *second])


def count_partition(records: Iterator[Any]) -> list[int]:
    """Return the number of `records`, as the only output."""
    counter = count()
    deque(zip(records, counter, strict=False), maxlen=0)
    return [next(counter)]


def sum_partition(records: Iterator[Any]) -> list[Any]:
    """Return the sum of `records`, as the only output."""
    return [sum(records)]


def reduce_partition(function: Callable[[Any, Any], Any], records: Iterator[Any]) -> Iterator[Any]:
    """Yield the reduction of `records`, unless there are none."""
    for first_record in records:
        yield reduce(function, records, first_record)
