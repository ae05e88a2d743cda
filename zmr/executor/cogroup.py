"""Reads a partition's groups in key order, in batches, with the inputs of a join aligned by key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zmr.executor.attempt_context import AttemptContext
from zmr.formats.intermediate.key_index import KeyIndex
from zmr.graph.operators import PerBatch
from zmr.graph.stage import KeyOrder, StageInput
from zmr.model.tasks import RegionLocation
from zmr.shuffle import arrow_buffers, key_column, key_order
from zmr.shuffle.block_codec import encode_blocks
from zmr.shuffle.block_compression import decompress_payloads
from zmr.shuffle.external_sort import sort_blocks
from zmr.shuffle.grouping import MAX_GROUP_BATCH_BYTES, GroupBatch, align_batches, iter_group_batches
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.region_reader import read_regions
from zmr.shuffle.sort import sort_keys
from zmr.spill import TaskScratch


class CogroupBatch:
    """The groups in one key range: for each input, a `GroupBatch`, or None if it has no key in the range."""

    def __init__(self, inputs: list[GroupBatch | None], order: KeyOrder = KeyOrder.ASCENDING) -> None:
        """The keys of `inputs` were rewritten for `order`, and are restored."""
        self.inputs = inputs
        batches = [batch for batch in inputs if batch]
        self.keys, self.sizes, self.counts = batches[0].keys, batches[0].sizes_bytes, batches[0].value_counts
        self._key_indices: list[arrow_buffers.NumpyArray] = []
        """For each non-empty input, the index in `keys` of each of its groups."""
        if len(batches) > 1:
            self._merge_keys(batches)
        if order is not KeyOrder.ASCENDING:
            self.keys = key_order.restore_keys(self.keys, order)
            self.inputs = [batch and replace(batch, keys=key_order.restore_keys(batch.keys, order)) for batch in inputs]

    def _merge_keys(self, batches: list[GroupBatch]) -> None:
        all_keys = key_column.concat_keys([batch.keys for batch in batches])
        order, starts = sort_keys(all_keys.data)
        self.keys = all_keys.take_rows(order[starts[:-1]])
        self.sizes = np.add.reduceat(np.concatenate([batch.sizes_bytes for batch in batches])[order], starts[:-1])
        self.counts = np.add.reduceat(np.concatenate([batch.value_counts for batch in batches])[order], starts[:-1])
        key_indices = np.empty_like(order)
        key_indices[order] = np.repeat(np.arange(len(self.keys)), np.diff(starts))
        self._key_indices = np.split(key_indices, np.cumsum([len(batch) for batch in batches])[:-1])

    def bisect_keys(self) -> tuple[CogroupBatch, CogroupBatch]:
        """Return the lower and the upper half of the key range. There must be at least two keys."""
        middle_key = self.keys.get_key_bytes(len(self.keys) // 2)
        lower: list[GroupBatch | None] = []
        upper: list[GroupBatch | None] = []
        for batch in self.inputs:
            index = arrow_buffers.count_rows_below(batch.keys.data, middle_key, or_equal=False) if batch else 0
            lower.append(batch.slice_groups(0, index) if batch and index else None)
            upper.append(batch.slice_groups(index, len(batch)) if batch and index < len(batch) else None)
        return CogroupBatch(lower), CogroupBatch(upper)

    def build_arguments(self) -> tuple[list[Any], *tuple[Iterable[Any], ...]]:
        """Return the keys, then for each input one group of values per key, which is empty if it lacks the key."""
        key_indices = iter(self._key_indices)
        columns = [self._align_groups(batch, next(key_indices, None) if batch else None) for batch in self.inputs]
        return self.keys.to_python(), *columns

    def _align_groups(self, batch: GroupBatch | None, key_indices: Any) -> Iterable[Sequence[Any]]:
        if batch and len(batch) == len(self.keys):
            return batch.iter_group_values()
        groups: list[Sequence[Any]] = [()] * len(self.keys)
        if batch:
            for key_index, group in zip(key_indices.tolist(), batch.iter_group_values(), strict=True):
                groups[key_index] = group
        return groups


def iter_cogroup_batches(
    context: AttemptContext, scratch: TaskScratch, partition: int, regions: Sequence[RegionLocation]
) -> Iterator[CogroupBatch]:
    """Sort and group `regions` of `partition`. The inputs of a join stay separate only for a reduce operator."""
    stage = context.stage
    is_join = bool(stage.input_names and stage.reduce_operator)
    payload_streams: list[Iterable[list[bytes]] | None] = []
    for name in stage.input_names if is_join else [""]:
        inputs = {index: item for index, item in enumerate(stage.inputs) if item.name == name or not is_join}
        input_regions = [region for region in regions if region.input_index in inputs]
        if partitioned_inputs := [item for item in inputs.values() if item.is_partitioned]:
            payload_streams.append(_read_partitioned_input(context, partitioned_inputs[0], partition))
        else:
            payload_streams.append(
                decompress_payloads(read_regions(input_regions, partition)) if input_regions else None
            )
    memory_bytes = context.memory_bytes // max(1, sum(map(bool, payload_streams)))
    max_batch_bytes = memory_bytes if isinstance(stage.reduce_operator, PerBatch) else MAX_GROUP_BATCH_BYTES
    streams = [
        iter_group_batches(sort_blocks(payloads or (), memory_bytes, scratch), memory_bytes, scratch, max_batch_bytes)
        for payloads in payload_streams
    ]
    aligned_batches: Iterable[list[GroupBatch | None]] = ([batch] for batch in streams[0])
    if len(streams) > 1:
        aligned_batches = align_batches(streams)
    return (CogroupBatch(batches, stage.key_order) for batches in aligned_batches)


def _read_partitioned_input(context: AttemptContext, stage_input: StageInput, partition: int) -> Iterator[list[bytes]]:
    """Yield the stored pairs of `partition` as the payloads that a shuffle would deliver."""
    start, end = (key_order.compute_first_prefix(index, context.reducer_count) for index in (partition, partition + 1))
    index = KeyIndex(context.list_stored_files(stage_input.source))
    for batch in map(index.load_pairs, index.iter_frames_in_range(start, end)):
        keys = key_order.apply_order(batch.keys, KeyOrder.HASHED)
        first_row, end_row = key_order.read_prefixes(keys).searchsorted(np.array([start, end], np.uint64))
        if first_row < end_row:
            yield list(encode_blocks(PairBatch(keys, batch.values)[first_row:end_row].columns))
