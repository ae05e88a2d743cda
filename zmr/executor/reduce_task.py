"""The reduce task: sorts and groups one partition's regions, and writes the reduce operator's outputs to the sink."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from zmr.executor.attempt_context import AttemptContext, add_engine_counters
from zmr.executor.batch_functions import iter_result_batches, iter_tables
from zmr.executor.cogroup import CogroupBatch, iter_cogroup_batches
from zmr.executor.operator_chain import OperatorChain
from zmr.executor.record_loop import ArgumentColumns, RecordFunction, RecordRange, wrap_user_function
from zmr.executor.streams import BlockStream, RecordStream, Stream, index_blocks
from zmr.formats.base import Sink
from zmr.formats.blocks import ArrowBlock
from zmr.formats.intermediate.blocks import ColumnBlock, DerivedBlock, PairBlock, ValueBlock, describe_key, format_key
from zmr.graph.operators import PerBatch, PerKey
from zmr.graph.stage import GroupOutput, StageSpec, ValueOrder
from zmr.model.tasks import RegionLocation, WriteResult
from zmr.report import LARGEST_KEY_COUNT, KeySize
from zmr.shuffle.combiner import Combiner
from zmr.shuffle.grouping import MAX_GROUP_BATCH_BYTES
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.spilled_values import SpilledValues
from zmr.shuffle.value_order import ValueSorter, has_total_order
from zmr.spill import TaskScratch

Cogroups = Iterable[CogroupBatch]


def reduce_to_sink(
    context: AttemptContext, partition: int, regions: Sequence[RegionLocation], sink: Sink
) -> WriteResult:
    """Reduce `regions` of `partition`, and write the outputs to `sink`."""
    stage, chain, statistics = context.stage, OperatorChain(context), _KeyStatistics(partition)
    cogroups: Cogroups = map(statistics.record_keys, iter_cogroup_batches(context, chain.scratch, partition, regions))
    cogroups = _track_progress(context, chain.scratch, cogroups)
    if stage.origin and len(stage.input_names) > 1:
        cogroups = _record_key_types(context, cogroups)
    chain.construct_instances([stage.reduce_operator])
    stream: Stream
    match stage.reduce_operator:
        case PerBatch() as operator:
            stream = chain.stream_outputs(
                _iter_batch_outputs(context, chain.scratch, operator, cogroups), ArrowBlock, "reduce_batch"
            )
        case GroupOutput.GROUPS:
            stream = BlockStream(index_blocks(_GroupBlock(stage, cogroup) for cogroup in cogroups))
        case GroupOutput() | None as output if stage.combiner or not stage.value_order:
            blocks = (_select_columns(output, batch) for batch in _iter_pair_batches(stage, chain.scratch, cogroups))
            stream = BlockStream(index_blocks(blocks), is_columnar=True)
        case operator:
            loop, function = chain.create_loop(), _build_reduce_function(stage, operator)
            stream = RecordStream(loop.iter_outputs(_iter_key_ranges(cogroups, stage.value_order), function), loop)
    chain.write_to_sink(chain.apply_operators(stream, stage.operators), sink)
    add_engine_counters(reduce_keys=statistics.key_count, skipped_keys=len(context.skipped_records))
    add_engine_counters(reduce_spills=chain.scratch.spill_count)
    return WriteResult(largest_keys=tuple(statistics.largest_keys))


def _track_progress(context: AttemptContext, scratch: TaskScratch, cogroups: Cogroups) -> map[CogroupBatch]:
    """Use `map`, since a generator would keep each batch in memory while the next one is built."""

    def start_block(cogroup: CogroupBatch) -> CogroupBatch:
        context.progress.input_progress.start_block(scratch.get_grouped_fraction())
        return cogroup

    return map(start_block, cogroups)


def _record_key_types(context: AttemptContext, cogroups: Cogroups) -> Iterator[CogroupBatch]:
    """Yield `cogroups`, and then report the key types of each dataset. A task that stops early reports none."""
    key_types: set[tuple[str, str, str]] = set()
    for cogroup in cogroups:
        for number, batch in enumerate(cogroup.inputs, start=1):
            type_names = batch.keys.list_type_names() if batch else ()
            key_types.update((str(context.stage.origin), f"dataset {number}", name) for name in type_names)
        yield cogroup
    context.join_key_types |= key_types


@dataclass
class _GroupBlock(DerivedBlock):
    """One `(key, values)` record for each key of `cogroup`."""

    stage: StageSpec
    cogroup: CogroupBatch

    def __len__(self) -> int:
        return len(self.cogroup.keys)

    def to_records(self) -> list[Any]:
        if order := self.stage.value_order:
            keys, sorters, *groups = _build_sort_arguments(self.cogroup, order)
            groups = [_iter_sorted_groups(order, sorters, column) for column in groups]
        else:
            keys, *groups = self.cogroup.build_arguments()
        records: list[Any] = []
        try:
            records += zip(keys, zip(*groups, strict=True) if self.stage.input_names else groups[0], strict=True)
        except Exception as error:
            error.add_note(f"in the sort_values of {self.stage.origin}, for {self.describe_location(len(records))}")
            raise
        return records

    def describe_location(self, index: int) -> str:
        return describe_key(self.cogroup.keys, index)


class _KeyStatistics:
    """The key count and the largest keys of one partition."""

    def __init__(self, partition: int) -> None:
        self._partition = partition
        self.key_count = 0
        self.largest_keys: list[KeySize] = []

    def record_keys(self, cogroup: CogroupBatch) -> CogroupBatch:
        """Update the statistics with `cogroup`, and return it."""
        self.key_count += len(cogroup.keys)
        threshold_bytes = self.largest_keys[-1].bytes if len(self.largest_keys) == LARGEST_KEY_COUNT else 0
        candidates = np.flatnonzero(cogroup.sizes > threshold_bytes)
        for index in candidates[np.argsort(-cogroup.sizes[candidates], kind="stable")[:LARGEST_KEY_COUNT]].tolist():
            key, value_count = format_key(cogroup.keys.get_key(index)), int(cogroup.counts[index])
            self.largest_keys.append(KeySize(key, value_count, int(cogroup.sizes[index]), self._partition))
        self.largest_keys = heapq.nlargest(LARGEST_KEY_COUNT, self.largest_keys, key=lambda entry: entry.bytes)
        return cogroup


def _iter_key_ranges(cogroups: Cogroups, order: ValueOrder | None) -> Iterator[RecordRange]:
    first_key_index = 0
    for cogroup in cogroups:
        load_arguments = partial(_build_sort_arguments, cogroup, order) if order else cogroup.build_arguments
        yield RecordRange(0, first_key_index, load_arguments, partial(describe_key, cogroup.keys))
        first_key_index += len(cogroup.keys)


def _build_sort_arguments(cogroup: CogroupBatch, order: ValueOrder) -> ArgumentColumns:
    """Return the keys of `cogroup`, a sort function for each key, and the groups of each input."""
    columns = [batch.values for batch in cogroup.inputs if batch]
    sort_values: RecordFunction = ValueSorter(order.sort_key).sort_values
    if order.sort_key is None and all(isinstance(column, pa.Array) and has_total_order(column) for column in columns):
        sort_values = sorted
    arguments = cogroup.build_arguments()
    return arguments[0], [sort_values] * len(cogroup.keys), *arguments[1:]


def _build_reduce_function(stage: StageSpec, operator: PerKey | GroupOutput | None) -> RecordFunction:
    """Return a function of a key, a sort function if `stage` has a value order, and one group for each input."""
    function = (
        wrap_user_function(operator.function, "reduce") if isinstance(operator, PerKey) else _pair_key_with_values
    )
    if operator and stage.input_names:
        function = _pass_groups_by_name(function, stage.input_names)
    if stage.value_order:
        function = _pass_sorted_groups(function, stage.value_order.sort_key)
    return function


def _pair_key_with_values(key: Any, values: Sequence[Any]) -> Iterable[Any]:
    return zip(repeat(key), values)


def _pass_groups_by_name(function: RecordFunction, input_names: Sequence[str]) -> RecordFunction:
    return lambda key, *groups: function(key, **dict(zip(input_names, groups)))  # noqa: B905


def _pass_sorted_groups(function: RecordFunction, sort_key: Callable[[Any], Any] | None) -> RecordFunction:
    # A generator, so that a StopIteration from `sort_key` cannot be mistaken for the end of the keys.
    def reduce_sorted_groups(key: Any, sort: RecordFunction, *groups: Any) -> Iterator[Any]:
        yield from function(key, *[_sort_group(sort_key, sort, group) for group in groups])

    return reduce_sorted_groups


def _iter_sorted_groups(order: ValueOrder, sorters: Iterable[Any], groups: Iterable[Any]) -> Iterator[Sequence[Any]]:
    """A generator, since `map` would mistake a StopIteration from the sort key for the end of the groups."""
    for sort, group in zip(sorters, groups, strict=True):
        yield _sort_group(order.sort_key, sort, group)


def _sort_group(sort_key: Callable[[Any], Any] | None, sort: RecordFunction, group: Any) -> Sequence[Any]:
    return tuple(sort(group)) if type(group) is tuple else group.sort_blocks(sort_key)


def _iter_pair_batches(stage: StageSpec, scratch: TaskScratch, cogroups: Cogroups) -> Iterator[PairBatch]:
    """Yield one pair for each value, or with a combiner for each key."""
    combiner = Combiner(stage.combiner, scratch) if stage.combiner else None
    for cogroup in cogroups:
        (batch,) = filter(None, cogroup.inputs)
        if combiner:
            # No map task has folded the values of an input that is already partitioned.
            combine_groups = combiner.fold_groups if stage.inputs[0].is_partitioned else combiner.combine_groups
            yield PairBatch(batch.keys, combine_groups(batch))
        elif isinstance(batch.values, SpilledValues):
            max_rows = max(1, MAX_GROUP_BATCH_BYTES // max(1, batch.keys.data.nbytes))
            for column in batch.values.iter_columns():
                for start in range(0, len(column), max_rows):
                    values = column[start : start + max_rows]
                    yield PairBatch(batch.keys.take_rows(np.zeros(len(values), np.int32)), values)
        elif len(batch) == len(batch.values):
            yield PairBatch(batch.keys, batch.values)
        else:
            yield PairBatch(batch.keys.take_rows(np.repeat(np.arange(len(batch)), batch.value_counts)), batch.values)


def _select_columns(output: GroupOutput | None, batch: PairBatch) -> ColumnBlock:
    if output is GroupOutput.KEYS:
        return ValueBlock(batch.keys.to_value_column())
    return ValueBlock(batch.values) if output is GroupOutput.VALUES else PairBlock(batch)


def _iter_batch_outputs(
    context: AttemptContext, scratch: TaskScratch, operator: PerBatch, cogroups: Cogroups
) -> Iterator[pa.RecordBatch]:
    stage = context.stage
    schemas: dict[int, pa.Schema] = {}
    key_ranges = (iter_tables(cogroup, stage.value_order, context.memory_bytes) for cogroup in cogroups)
    for keys, tables in (item for key_range in key_ranges for item in key_range):
        scratch.progress_count += 1
        try:
            if stage.input_names:
                # An input with no rows in this key range gets an empty table, with its last schema if it has had one.
                schemas |= {index: table.schema for index, table in tables.items()}
                default_schema = next(iter(tables.values())).schema.set(1, pa.field("value", pa.null()))
                for index in range(len(stage.inputs)):
                    tables.setdefault(index, pa.Table.from_batches([], schemas.get(index, default_schema)))
                result = operator.function(**{name: tables[index] for index, name in enumerate(stage.input_names)})
            else:
                result = operator.function(tables[0])
            for batch in iter_result_batches(result, "reduce_batch"):
                scratch.progress_count += 1
                yield batch
        except Exception as error:
            error.add_note(f"in reduce_batch, on the table from {describe_key(keys, 0)} to {describe_key(keys, -1)}")
            raise
