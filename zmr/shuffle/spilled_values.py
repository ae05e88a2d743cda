"""Stores and sorts the values of a group that is too large to hold as Python objects."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain, repeat
from typing import Any

from zmr.shuffle import arrow_buffers, block_codec, value_column
from zmr.shuffle.arrow_buffers import Array
from zmr.shuffle.pair_batch import estimate_memory_bytes, iter_row_ranges
from zmr.shuffle.pair_encoder import iter_pair_batches
from zmr.shuffle.value_order import SortKey, ValueSorter
from zmr.spill import SpillBuffer, TaskScratch, compute_memory_budget

_MAX_BLOCK_BYTES = 1 << 20
_FAN_IN = 32
_SPILL_MEMORY_FRACTION, _RUN_MEMORY_FRACTION, _BLOCK_MEMORY_FRACTION = 1 / 16, 1 / 12, 1 / 256


class SpilledValues:
    """Blocks of values in a spill buffer. User code reads them through a `SpilledTuple`."""

    def __init__(self, memory_bytes: int, scratch: TaskScratch) -> None:
        self._memory_bytes, self.scratch = memory_bytes, scratch
        self._spill_buffer = SpillBuffer(scratch, compute_memory_budget(memory_bytes, _SPILL_MEMORY_FRACTION))
        self.block_starts = [0]
        """The index of each block's first value, followed by the value count."""

    def __len__(self) -> int:
        return self.block_starts[-1]

    def append_column(self, column: Array) -> None:
        """Append the values of `column`, as one or more blocks."""
        max_bytes = min(_MAX_BLOCK_BYTES, compute_memory_budget(self._memory_bytes, _BLOCK_MEMORY_FRACTION))
        for start, end, _ in iter_row_ranges(arrow_buffers.estimate_row_sizes(column), max_bytes):
            self._spill_buffer.append(next(block_codec.encode_blocks([column[start:end]])))
            self.block_starts.append(len(self) + end - start)

    def read_column(self, block_index: int) -> Array:
        """Return the values of the block at `block_index`."""
        self.scratch.progress_count += 1
        return block_codec.decode_block(self._spill_buffer.read_item(block_index))[0]

    def iter_columns(self) -> Iterator[Array]:
        """Yield the values of each block."""
        return map(self.read_column, range(len(self._spill_buffer)))

    def sort_values(self, key: SortKey) -> SpilledValues:
        """Return the values in the order of `ValueSorter`, using a stable external merge sort."""
        sorter = ValueSorter(key)
        spilled, runs = self._write_runs(sorter.sort_values(values) for values in self._iter_unsorted_runs())
        while len(runs) > 1:
            merge_groups = batched(map(spilled._read_run, runs), _FAN_IN, strict=False)
            spilled, runs = self._write_runs([sorter.merge_runs(group) for group in merge_groups])
        return spilled

    def _iter_unsorted_runs(self) -> Iterator[list[Any]]:
        values: list[Any] = []
        used_bytes = 0
        for column in self.iter_columns():
            values += value_column.to_python(column)
            used_bytes += estimate_memory_bytes(int(column.nbytes), len(column))
            if used_bytes > compute_memory_budget(self._memory_bytes, _RUN_MEMORY_FRACTION):
                yield values
                values, used_bytes = [], 0
        yield values

    def _read_run(self, block_indices: range) -> Iterator[Any]:
        return chain.from_iterable(map(value_column.to_python, map(self.read_column, block_indices)))

    def _write_runs(self, runs: Iterable[Iterable[Any]]) -> tuple[SpilledValues, list[range]]:
        """Return a new instance that contains `runs`, and the block indexes of each run."""
        spilled, block_ranges = SpilledValues(self._memory_bytes, self.scratch), []
        for run in runs:
            first_index = len(spilled._spill_buffer)
            for batch in iter_pair_batches(zip(repeat(None), run)):
                spilled.append_column(batch.values)
            block_ranges.append(range(first_index, len(spilled._spill_buffer)))
        return spilled, block_ranges
