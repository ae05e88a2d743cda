"""External merge sort: writes sorted runs to a spill buffer, then merges them in as many passes as memory requires."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from zmr.shuffle import arrow_buffers, block_codec
from zmr.shuffle.pair_batch import PairBatch, concat_batches, estimate_memory_bytes, iter_row_ranges
from zmr.shuffle.sort import GroupedPairs, sort_pairs
from zmr.spill import SpillBuffer, TaskScratch, compute_memory_budget

_SORT_MEMORY_FRACTION = 0.4
_SPILL_MEMORY_FRACTION = 0.52
_SORT_TO_MERGE_BUDGET_RATIO = 3
_MIN_FAN_IN, _MAX_FAN_IN = 8, 42
# These sizes, like those of the blocks below, are results of `estimate_memory_bytes`.
_MIN_BLOCK_BYTES, _EFFICIENT_BLOCK_BYTES = 4000, 500_000
_LARGE_ROW_MEMORY_BYTES = estimate_memory_bytes(arrow_buffers.LARGE_ROW_BYTES, 1)


@dataclass(frozen=True, slots=True)
class _SortedRun:
    spill_buffer: SpillBuffer
    block_indices: range
    largest_block_bytes: int


def sort_blocks(
    payload_lists: Iterable[list[bytes]], memory_bytes: int, scratch: TaskScratch
) -> Iterator[tuple[GroupedPairs, bool]]:
    """Yield the rows of all payloads as batches in key order, each with whether its last group may continue."""
    sort_budget = compute_memory_budget(memory_bytes, _SORT_MEMORY_FRACTION)
    merge_budget = sort_budget // _SORT_TO_MERGE_BUDGET_RATIO
    # A second merge pass costs less than blocks of a few hundred rows do.
    efficient_bytes = min(merge_budget // _MIN_FAN_IN, _EFFICIENT_BLOCK_BYTES)
    block_bytes = max(merge_budget // _MAX_FAN_IN, efficient_bytes, _MIN_BLOCK_BYTES)
    spill_buffer = SpillBuffer(scratch, int(memory_bytes * _SPILL_MEMORY_FRACTION))
    decoder = block_codec.BlockDecoder()
    runs: list[_SortedRun] = []

    def count_rows(batch: GroupedPairs) -> GroupedPairs:
        scratch.sorted_row_count += len(batch.order)
        return batch

    def sort_decoded_rows() -> Iterator[GroupedPairs]:
        if decoder.estimated_memory_bytes:
            yield count_rows(sort_pairs(concat_batches(list(map(PairBatch.from_columns, decoder.pop_columns())))))

    for payloads in payload_lists:
        scratch.progress_count += 1
        if decoder.estimated_memory_bytes >= sort_budget:
            runs.append(_write_run(sort_decoded_rows(), spill_buffer, block_bytes, scratch))
        decoder.add_payloads(payloads)
        del payloads
    # A large row is written to a run, so that the sorted input is freed before reduce decodes that row.
    if not runs and decoder.estimated_memory_bytes < sort_budget + _LARGE_ROW_MEMORY_BYTES:
        yield from ((batch, False) for batch in sort_decoded_rows())
        return
    runs.append(_write_run(sort_decoded_rows(), spill_buffer, block_bytes, scratch))
    while len(merge_groups := _plan_merge_pass(runs, merge_budget)) > 1:
        spill_buffer = SpillBuffer(scratch, block_bytes)
        runs = [_write_run(_merge_runs(group), spill_buffer, block_bytes, scratch) for group in merge_groups]
    yield from ((batch, True) for batch in _merge_runs(runs))


def _write_run(
    batches: Iterable[GroupedPairs], spill_buffer: SpillBuffer, max_block_bytes: int, scratch: TaskScratch
) -> _SortedRun:
    first_index, largest_block_bytes = len(spill_buffer), 0
    for batch in batches:
        for start, end, block_bytes in iter_row_ranges(batch.estimate_row_sizes(), max_block_bytes):
            (payload,) = block_codec.encode_blocks(batch.pairs.take_rows(batch.order[start:end]).columns)
            if len(payload) > arrow_buffers.LARGE_ROW_BYTES:
                spill_buffer.append_to_file([payload])
            else:
                spill_buffer.append(payload)
            largest_block_bytes = max(largest_block_bytes, block_bytes)
            scratch.progress_count += 1
        del batch
    if largest_block_bytes > _LARGE_ROW_MEMORY_BYTES:
        pa.default_memory_pool().release_unused()  # Arrow's allocator would retain the freed copy of the large row.
    return _SortedRun(spill_buffer, range(first_index, len(spill_buffer)), largest_block_bytes)


def _plan_merge_pass(runs: Sequence[_SortedRun], budget_bytes: int) -> list[list[_SortedRun]]:
    """Group adjacent runs so that one block of each is within `budget_bytes`. Any two runs may form a group."""
    groups: list[list[_SortedRun]] = [[]]
    for run in runs:
        if len(groups[-1]) > 1 and sum(member.largest_block_bytes for member in (*groups[-1], run)) > budget_bytes:
            groups.append([])
        groups[-1].append(run)
    return groups


class _RunCursor:
    """Reads a sorted run. `rows` holds the rows that are decoded but not yet merged."""

    def __init__(self, run: _SortedRun) -> None:
        payloads = map(run.spill_buffer.read_item, run.block_indices)
        self._blocks = map(PairBatch.from_columns, map(block_codec.decode_block, payloads))
        self._refill_threshold_bytes = min(run.largest_block_bytes, _LARGE_ROW_MEMORY_BYTES) // 2
        self._deferred_block: PairBatch | None = None
        self.rows = next(self._blocks)
        self._update_key_range()

    def pop_rows(self, bound: bytes, *, or_equal: bool) -> PairBatch | None:
        """Remove and return the decoded rows whose keys are less than `bound`, or equal to it if `or_equal`."""
        if self.first_key > bound or (self.first_key == bound and not or_equal):
            return None
        row_count = arrow_buffers.count_rows_below(self.rows.keys.data, bound, or_equal=or_equal)
        popped_rows, self.rows = self.rows[:row_count], self.rows[row_count:]
        # A nearly empty cursor would limit the next merge round to a few rows.
        while not self.rows or self.rows.estimated_memory_bytes < self._refill_threshold_bytes:
            block, self._deferred_block = self._deferred_block or next(self._blocks, None), None
            if block is None:
                break
            if self.rows and block.estimated_memory_bytes > _LARGE_ROW_MEMORY_BYTES:
                self._deferred_block = block  # Concatenation would copy the large row.
                break
            self.rows = concat_batches([self.rows, block]) if self.rows else block
        if self.rows:
            self._update_key_range()
        else:
            self.rows = self.rows.take_rows(np.empty(0, np.intp))  # An empty slice would retain the block's buffers.
        return popped_rows

    def _update_key_range(self) -> None:
        self.first_key, self.last_key = self.rows.keys.get_key_bytes(0), self.rows.keys.get_key_bytes(-1)


def _merge_runs(runs: Sequence[_SortedRun]) -> Iterator[GroupedPairs]:
    cursors = list(map(_RunCursor, runs))
    while cursors := [cursor for cursor in cursors if cursor.rows]:
        bound, bound_index = min((cursor.last_key, index) for index, cursor in enumerate(cursors))
        # That run may have more rows with the key `bound`. For stability, they must precede those of later runs.
        batches = (cursor.pop_rows(bound, or_equal=index <= bound_index) for index, cursor in enumerate(cursors))
        yield sort_pairs(concat_batches(list(filter(None, batches))))
