"""Batches of pairs as columns, and estimates of their memory use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zmr.shuffle import arrow_buffers, key_column, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray

_OVERHEAD_BYTES_PER_ROW = 80


def estimate_memory_bytes[Size: (int, NumpyArray)](size_bytes: Size, row_count: Any) -> Size:
    """Return the memory needed to group or sort rows: the data, one copy of it, and per-row index arrays."""
    return size_bytes * 2 + row_count * _OVERHEAD_BYTES_PER_ROW  # type: ignore[no-any-return]


def iter_row_ranges(row_sizes: NumpyArray, max_memory_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Yield `(start, end, memory_bytes)` for consecutive ranges, each within `max_memory_bytes` or of a single row."""
    totals = estimate_memory_bytes(arrow_buffers.compute_offsets(row_sizes), np.arange(len(row_sizes) + 1))
    del row_sizes
    for start, end in arrow_buffers.iter_bounded_ranges(totals, max_memory_bytes):
        yield start, end, int(totals[end] - totals[start])


@dataclass(frozen=True)
class PairBatch:
    """A key column and a value column of equal length."""

    keys: key_column.KeyColumn
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> PairBatch:
        return PairBatch(self.keys[rows], self.values[rows])

    def take_rows(self, indices: NumpyArray) -> PairBatch:
        """Return the pairs at `indices`."""
        return PairBatch(self.keys.take_rows(indices), arrow_buffers.take_rows(self.values, indices))

    @property
    def columns(self) -> list[Array]:
        """The arrays in the order that blocks store them: values, keys and, if present, type tags."""
        return [self.values, *self.keys.columns]

    @classmethod
    def from_columns(cls, columns: Sequence[Array]) -> PairBatch:
        """Return the batch that has these `columns`."""
        return cls(key_column.KeyColumn(*columns[1:]), columns[0])

    @cached_property
    def estimated_memory_bytes(self) -> int:
        """The memory needed to group or sort this batch."""
        return estimate_memory_bytes(sum(int(column.nbytes) for column in self.columns), len(self))

    def estimate_row_sizes(self) -> NumpyArray:
        """Return the approximate size in bytes of each pair."""
        value_sizes, *key_sizes = map(arrow_buffers.estimate_row_sizes, self.columns)
        return sum(key_sizes, value_sizes)


def concat_batches(batches: Sequence[PairBatch]) -> PairBatch:
    """Concatenate one or more `batches`."""
    keys = key_column.concat_keys([batch.keys for batch in batches])
    return PairBatch(keys, value_column.concat_values([batch.values for batch in batches]))


class PairBuffer:
    """Accumulates batches that will be processed as one."""

    def __init__(self) -> None:
        self._batches: list[PairBatch] = []
        self.estimated_memory_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add_batches(self, *batches: PairBatch) -> None:
        """Append `batches`."""
        self._batches += batches
        self.estimated_memory_bytes += sum(batch.estimated_memory_bytes for batch in batches)

    def pop_all(self) -> PairBatch:
        """Remove all batches and return their concatenation."""
        batches, self._batches, self.estimated_memory_bytes = self._batches, [], 0
        return concat_batches(batches)
