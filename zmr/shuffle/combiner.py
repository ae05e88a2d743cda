"""Applies a combine function to each key's values. `sum`, `min` and `max` run in NumPy if the result is identical."""

import builtins
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from zmr.graph.operators import Aggregation, select_first
from zmr.shuffle import arrow_buffers, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.combiner_verifier import CombineFunction, CombinerVerifier
from zmr.shuffle.grouping import GroupBatch, iter_group_batches
from zmr.shuffle.hashing import factorize_keys
from zmr.shuffle.pair_batch import PairBatch, PairBuffer
from zmr.shuffle.pair_encoder import iter_value_columns
from zmr.shuffle.sort import GroupedPairs, sort_group_ids
from zmr.shuffle.spilled_values import SpilledValues
from zmr.spill import TaskScratch, compute_memory_budget

_BUFFER_MEMORY_FRACTION = 0.45
_CPU_CACHE_BYTES = 32_000_000
_AGGREGATION_KERNELS = (operator.add, min, max, select_first)


class Combiner:
    """Runs the combine `function` in one task, and verifies it on the task's first groups."""

    def __init__(self, function: CombineFunction, scratch: TaskScratch) -> None:
        self._function, self._scratch = function, scratch
        self._aggregation = function if isinstance(function, Aggregation) else None
        builtin = self._aggregation.builtin_merge if self._aggregation else function
        kernels = _AGGREGATION_KERNELS if self._aggregation else (sum, min, max)
        self._kernel = builtin if any(builtin is kernel for kernel in kernels) else None
        """The function that NumPy may replace."""
        self._verifier = CombinerVerifier(function, is_trusted=bool(self._kernel))

    def combine_batches(self, batches: Iterable[PairBatch], memory_bytes: int) -> Iterator[PairBatch]:
        """Yield the output of a map task with as few pairs per key as `memory_bytes` allows."""
        budget_bytes = compute_memory_budget(memory_bytes, _BUFFER_MEMORY_FRACTION)
        buffer = PairBuffer()
        if self._aggregation and self._aggregation.fold:
            budget_bytes //= 2
            batches = self._fold_batches(batches, budget_bytes, memory_bytes)
        elif self._kernel:
            batches = self._preaggregate_batches(iter(batches), min(budget_bytes // 2, _CPU_CACHE_BYTES))
        for batch in batches:
            buffer.add_batches(batch)
            if buffer.estimated_memory_bytes > budget_bytes:
                buffer.add_batches(*self._combine_batch(buffer.pop_all(), memory_bytes))
                if buffer.estimated_memory_bytes > budget_bytes // 2:
                    yield buffer.pop_all()
        if buffer:
            yield from self._combine_batch(buffer.pop_all(), memory_bytes)

    def _fold_batches(self, batches: Iterable[PairBatch], max_bytes: int, memory_bytes: int) -> Iterator[PairBatch]:
        buffer = PairBuffer()
        for batch in chain(batches, [None]):
            if batch:
                buffer.add_batches(batch)
            if buffer and (not batch or buffer.estimated_memory_bytes > max_bytes):
                pairs = buffer.pop_all()
                for groups in self._iter_groups(pairs, factorize_keys(pairs.keys.data)[0], memory_bytes):
                    yield PairBatch(groups.keys, self.fold_groups(groups))

    def _preaggregate_batches(self, batches: Iterator[PairBatch], max_bytes: int) -> Iterator[PairBatch]:
        """Combine pairs while they are in the CPU cache, until that fails to halve their size."""
        buffer = PairBuffer()
        for batch in batches:
            buffer.add_batches(batch)
            if (input_bytes := buffer.estimated_memory_bytes) > max_bytes:
                buffer.add_batches(*self._combine_batch(buffer.pop_all(), memory_bytes=None))
                if buffer.estimated_memory_bytes > input_bytes // 2:
                    break
                yield buffer.pop_all()
        if buffer:
            yield buffer.pop_all()
        yield from batches

    def _combine_batch(self, batch: PairBatch, memory_bytes: int | None) -> Iterator[PairBatch]:
        """Yield one pair per key. If `memory_bytes` is None, yield `batch` unchanged unless NumPy can combine it."""
        group_ids, first_indices = factorize_keys(batch.keys.data)
        if len(first_indices) == len(batch):
            yield batch
        elif (column := self._combine_in_numpy(batch.values, group_ids, first_indices)) is not None:
            yield PairBatch(batch.keys.take_rows(first_indices), column)
        elif memory_bytes is None:
            yield batch
        else:
            for groups in self._iter_groups(batch, group_ids, memory_bytes):
                yield PairBatch(groups.keys, self.combine_groups(groups))

    def _iter_groups(self, batch: PairBatch, group_ids: NumpyArray, memory_bytes: int) -> Iterator[GroupBatch]:
        grouped_pairs = GroupedPairs(batch, *sort_group_ids(group_ids))
        return iter_group_batches([(grouped_pairs, False)], memory_bytes, self._scratch)

    def fold_groups(self, groups: GroupBatch) -> Array:
        """As `combine_groups`, for values that the `fold` of an aggregation has not yet converted."""
        if not (self._aggregation and self._aggregation.fold):
            return self.combine_groups(groups)
        self._verifier.verify_groups(groups)
        return self._map_groups(self._aggregation.fold, groups)

    def combine_groups(self, groups: GroupBatch) -> Array:
        """Return a column with one combined value per group."""
        if not (self._aggregation and self._aggregation.fold):
            self._verifier.verify_groups(groups)
        if isinstance(spilled_values := groups.values, SpilledValues):
            return self._map_groups(lambda _: self._combine_spilled_values(spilled_values), groups)
        if self._aggregation and len(groups) == len(groups.values):
            return groups.values
        group_ids = np.repeat(np.arange(len(groups)), groups.value_counts)
        if (column := self._combine_in_numpy(groups.values, group_ids, groups.starts[:-1])) is not None:
            return column
        function = self._function
        return self._map_groups(lambda values: function(list(values)), groups)

    def _map_groups(self, function: Callable[[Sequence[Any]], Any], groups: GroupBatch) -> Array:
        scratch, group_index = self._scratch, 0

        def iter_results() -> Iterator[Any]:
            nonlocal group_index
            for group_index, values in enumerate(groups.iter_group_values()):  # noqa: B007
                scratch.progress_count += 1
                yield function(values)

        try:
            return value_column.concat_values(list(iter_value_columns(iter_results())))
        except Exception as error:
            scratch.raise_if_failed()
            name = self._aggregation.origin if self._aggregation else "combine"
            error.add_note(f"in {name}, for key {reprlib.repr(groups.keys.get_key(group_index))}")
            raise

    def _combine_spilled_values(self, spilled_values: SpilledValues) -> Any:
        """Merge the results of equally many blocks, since a single accumulator would be copied for each block."""
        results: list[Any] = []
        for block_count, column in enumerate(spilled_values.iter_columns(), start=1):
            results.append(self._function(value_column.to_python(column)))
            for _ in range((block_count & -block_count).bit_length() - 1):
                results[-2:] = [self._function(results[-2:])]
        return self._function(results) if len(results) > 1 else results[0]

    def _combine_in_numpy(self, column: Array, group_ids: NumpyArray, first_indices: NumpyArray) -> Array | None:
        """Return one value per group, or None if NumPy cannot reproduce the result of the combine function."""
        if self._kernel is select_first:
            return arrow_buffers.take_rows(column, first_indices)
        if not self._kernel or column.type not in arrow_buffers.NUMPY_TYPES or column.null_count:
            return None
        values = arrow_buffers.to_numpy(column)
        is_float = values.dtype.kind == "f"
        if self._kernel is operator.add and is_float:
            results = np.full(len(first_indices), -0.0)  # The identity of addition, also for negative zero.
            with np.errstate(all="ignore"):
                np.add.at(results, group_ids, values.astype(results.dtype, copy=False))
        elif self._kernel is sum and is_float:
            # Python's float sum is compensated, and NumPy's is not.
            order, starts = sort_group_ids(group_ids)
            groups = map(islice, repeat(iter(values[order].tolist())), np.diff(starts).tolist())
            results = np.fromiter(map(builtins.sum, groups), np.float64, len(first_indices))
        elif self._kernel in (sum, operator.add):
            if max(int(values.max()), -int(values.min())) * len(values) >= 2**63:
                return None
            results = np.zeros(len(first_indices), np.int64)
            np.add.at(results, group_ids, values.astype(results.dtype, copy=False))
        else:
            # Python's result depends on the order of NaNs and of signed zeros.
            if is_float and arrow_buffers.has_nan_or_negative_zero(values):
                return None
            results = values[first_indices]
            ufunc = np.minimum if self._kernel is min else np.maximum
            ufunc.at(results, group_ids, values)
        return arrow_buffers.from_numpy(results)
