"""Starts the calls of a `ManagedFunction` for later records while the task waits for the result of an earlier one.

The operator still calls the function for one record at a time, and each call returns the result of one that was started
early. Order, attribution and skipping are therefore those of a plain function.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from zmr.executor.record_loop import RecordRange
from zmr.graph.operators import Operator, RecordOperator, RecordOperatorType
from zmr.managed_functions import CallResult, ManagedFunction

_QUEUED_CALLS_PER_CALL = 4
"""One slow call delays the results of those after it, but not their start."""

Arguments = tuple[Any, ...] | None
"""The arguments of one call, or None for a record that the function will not be called with."""


def prefetch_calls[Item](function: ManagedFunction, calls: Iterable[tuple[Item, Arguments]]) -> Iterator[Item]:
    """Yield the item of each of `calls`. The consumer must then call `function` with that item's arguments."""
    runner, call_limit = function.get_runner(), function.max_concurrent_calls
    max_queued_count = 1 if call_limit == 1 else call_limit * _QUEUED_CALLS_PER_CALL
    queue: deque[tuple[Item, Future[CallResult] | None]] = deque()

    def pop_item() -> Item:
        item, runner.next_call = queue.popleft()
        return item

    try:
        for item, arguments in calls:
            queue.append((item, runner.start_call(arguments, {}) if arguments else None))
            if len(queue) > max_queued_count:
                yield pop_item()
        while queue:
            yield pop_item()
    finally:
        runner.next_call = None
        for _, call in queue:
            if call:
                call.cancel()


def iter_record_calls(ranges: Iterable[RecordRange], operator: Operator) -> Iterator[tuple[RecordRange, Arguments]]:
    """Yield a range for each record of `ranges`, with the same id and location, and the arguments of `operator`."""
    for record_range in ranges:
        (records,), decode_errors = record_range.load_arguments(), record_range.get_decode_errors()
        for index, record in enumerate(records):
            describe_location = partial(record_range.describe_location, index)
            if not isinstance(records, list):  # The location is that of an earlier loop, which is about to advance.
                describe_location = partial(str, describe_location())
            errors = {0: decode_errors[index]} if index in decode_errors else {}
            first_index = record_range.first_record_index + index
            single_range = _make_single_range(record_range.range_index, first_index, record, describe_location, errors)
            yield single_range, None if errors else _get_arguments(operator, record)


def _get_arguments(operator: Operator, record: Any) -> Arguments:
    if isinstance(operator, RecordOperator) and operator.type is RecordOperatorType.MAP_VALUES:
        return (record[1],) if isinstance(record, tuple | list) and len(record) == 2 else None
    return (record,)


def _make_single_range(
    range_index: int, record_index: int, record: Any, describe_location: Callable[[], str], errors: dict[int, Exception]
) -> RecordRange:
    return RecordRange(range_index, record_index, lambda: ([record],), lambda _: describe_location(), lambda: errors)
