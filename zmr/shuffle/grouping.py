"""Divides grouped pairs into batches of complete groups, each small enough to convert to Python objects."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmr.shuffle import arrow_buffers, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray, iter_bounded_ranges, take_rows
from zmr.shuffle.key_column import KeyColumn
from zmr.shuffle.pair_batch import estimate_memory_bytes
from zmr.shuffle.sort import GroupedPairs
from zmr.shuffle.spilled_tuple import SpilledTuple
from zmr.shuffle.spilled_values import SpilledValues
from zmr.spill import TaskScratch, compute_memory_budget

MAX_GROUP_BATCH_BYTES = 1 << 20
_GROUP_MEMORY_FRACTION = 1 / 16


@dataclass(frozen=True, slots=True)
class GroupBatch:
    """Complete groups: distinct keys, each with all its values."""

    keys: KeyColumn
    starts: NumpyArray
    """The index in `values` of each group's first value, followed by the value count."""
    sizes_bytes: NumpyArray
    """The size in bytes of each group."""
    values: Array | SpilledValues
    """`SpilledValues` only if the batch has a single group."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def value_counts(self) -> NumpyArray:
        """The value count of each group."""
        return np.diff(self.starts)

    def slice_groups(self, start: int, end: int) -> GroupBatch:
        """Return the batch of groups `start:end`."""
        if end - start == len(self):
            return self
        starts = self.starts[start : end + 1]
        assert not isinstance(self.values, SpilledValues)
        values = self.values[starts[0] : starts[-1]]
        return GroupBatch(self.keys[start:end], starts - starts[0], self.sizes_bytes[start:end], values)

    def iter_group_values(self) -> Iterator[Sequence[Any]]:
        """Yield the values of each group, as a tuple or a `SpilledTuple`."""
        if isinstance(self.values, SpilledValues):
            return iter([SpilledTuple(self.values, self.keys)])
        return value_column.iter_groups(self.values, self.starts)


class _GroupBuilder:
    """Accumulates the values of one group, and spills them if they exceed its memory budget."""

    def __init__(self, key: KeyColumn, memory_bytes: int, scratch: TaskScratch) -> None:
        self.key = key
        self._memory_bytes, self._scratch = memory_bytes, scratch
        self._columns: list[Array] = []
        self._spilled_values: SpilledValues | None = None
        self._value_count = self._size_bytes = 0

    def add_values(self, column: Array, size_bytes: int) -> None:
        self._columns.append(column)
        self._value_count += len(column)
        self._size_bytes += size_bytes
        budget_bytes = compute_memory_budget(self._memory_bytes, _GROUP_MEMORY_FRACTION)
        if estimate_memory_bytes(self._size_bytes, self._value_count) > budget_bytes:
            self._spilled_values = self._spilled_values or SpilledValues(self._memory_bytes, self._scratch)
            while self._columns:
                self._spilled_values.append_column(self._columns.pop(0))

    def build_batch(self) -> GroupBatch:
        values = self._spilled_values or value_column.concat_values(self._columns)
        return GroupBatch(self.key, np.array([0, self._value_count]), np.array([self._size_bytes]), values)


def iter_group_batches(
    sorted_batches: Iterable[tuple[GroupedPairs, bool]],
    memory_bytes: int,
    scratch: TaskScratch,
    max_batch_bytes: int = MAX_GROUP_BATCH_BYTES,
) -> Iterator[GroupBatch]:
    """Regroup the output of `sort_blocks`. Each batch is within `max_batch_bytes`, or has a single group."""
    max_bytes = min(max_batch_bytes, compute_memory_budget(memory_bytes, _GROUP_MEMORY_FRACTION))
    builder: _GroupBuilder | None = None
    for batch, may_continue in sorted_batches:
        order, starts = batch.order, batch.starts
        byte_offsets = arrow_buffers.compute_offsets(batch.estimate_row_sizes())
        totals = estimate_memory_bytes(byte_offsets[starts], starts)
        # Inflate the size of a group that may span input batches, so that it gets a separate range.
        if builder:
            totals[1:] += max_bytes
        if may_continue:
            totals[-1] += max_bytes
        for first_group, end_group in iter_bounded_ranges(totals, max_bytes):
            boundaries = starts[first_group : end_group + 1]
            keys, indices = batch.pairs.keys.take_rows(order[boundaries[:-1]]), order[boundaries[0] : boundaries[-1]]
            if builder and builder.key.get_key_bytes(0) != keys.get_key_bytes(0):
                yield builder.build_batch()
                builder = None
            scratch.grouped_row_count += len(indices)
            if totals[end_group] - totals[first_group] <= max_bytes:
                values = take_rows(batch.pairs.values, indices)
                yield GroupBatch(keys, boundaries - boundaries[0], np.diff(byte_offsets[boundaries]), values)
                continue
            builder = builder or _GroupBuilder(keys, memory_bytes, scratch)
            offsets = byte_offsets[boundaries[0] : boundaries[1] + 1]
            for start, end in iter_bounded_ranges(offsets, max_bytes):
                size_bytes = int(offsets[end] - offsets[start])
                builder.add_values(take_rows(batch.pairs.values, indices[start:end]), size_bytes)
        del batch  # It may reference a large value that `builder` has spilled.
    if builder:
        yield builder.build_batch()


def align_batches(streams: Sequence[Iterator[GroupBatch]]) -> Iterator[list[GroupBatch | None]]:
    """Yield one batch from each sorted stream for successive key ranges, or None if a stream has no key in a range."""
    heads = [next(stream, None) for stream in streams]
    while any(heads):
        bound = min(head.keys.get_key_bytes(-1) for head in heads if head)
        counts = [arrow_buffers.count_rows_below(head.keys.data, bound, or_equal=True) if head else 0 for head in heads]
        entries = list(zip(heads, counts, strict=True))
        yield [head.slice_groups(0, count) if head and count else None for head, count in entries]
        for index, (head, count) in enumerate(entries):
            if head:
                heads[index] = head.slice_groups(count, len(head)) if count < len(head) else next(streams[index], None)
