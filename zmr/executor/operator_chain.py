"""Runs a task's operators as one lazy stream, from its input to the shuffle or the sink.

Consecutive record operators share one `RecordLoop`, so a skipped record is one that enters the first of them.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, count, islice
from typing import Any

from zmr.executor import batch_functions, block_operators, subprocess_operator
from zmr.executor.attempt_context import AttemptContext, add_engine_counters
from zmr.executor.batch_skipping import copy_batch, iter_outputs_without_bad_records
from zmr.executor.concurrent_calls import iter_record_calls, prefetch_calls
from zmr.executor.fusion import FusedFunction, find_concurrent_function, group_fusible_operators
from zmr.executor.input_position import hide_position
from zmr.executor.join import Joiner, list_key_types
from zmr.executor.key_counting import iter_pair_lists
from zmr.executor.record_copies import iter_copies, needs_copies
from zmr.executor.record_loop import RecordFunction, RecordLoop, RecordRange, wrap_user_function
from zmr.executor.streams import (
    BlockStream,
    IndexedBlock,
    RecordStream,
    Stream,
    get_column_blocks,
    index_blocks,
    iter_encoded_pairs,
    stream_pairs,
)
from zmr.executor.word_counting import is_word_split, iter_word_pairs
from zmr.formats.base import Block, Sink
from zmr.formats.blocks import ArrowBlock, ListBlock, RecordLocator
from zmr.formats.intermediate.blocks import ColumnBlock, DerivedBlock
from zmr.formats.intermediate.format import IntermediateSink
from zmr.graph import operators
from zmr.graph.functions import count_partition
from zmr.graph.operators import EncodePairs, Operator, PerBatch, RecordOperator, RecordOperatorType
from zmr.managed_functions import ManagedFunction
from zmr.shuffle import value_column
from zmr.shuffle.key_order import make_positions
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.pair_encoder import iter_pair_batches
from zmr.spill import TaskScratch, compute_memory_budget
from zmr.task_context import current_task

_COUNTER_MEMORY_FRACTION = 0.125


class OperatorChain:
    """The record loops of one attempt. `first_record_index` is that of the task's input in its dataset."""

    def __init__(self, context: AttemptContext, first_record_index: int = 0) -> None:
        self.scratch = TaskScratch(context.scratch_directory)
        self._context, self._first_record_index = context, first_record_index
        self._loops: list[RecordLoop] = []
        self._is_on_same_record = False
        """Whether the engine's current work is all for one record, and so does not count as progress."""
        context.progress.progress_callback = self._sample_progress

    def create_loop(self) -> RecordLoop:
        """Return the loop for the next operator that calls a function."""
        self._loops.append(RecordLoop(self._context, self.scratch, len(self._loops)))
        self._context.progress.input_progress.get_block_fraction = self._loops[0].get_range_fraction
        return self._loops[-1]

    def apply_operators(self, stream: Stream, chained: Sequence[Operator], *, yields_pairs: bool = False) -> Stream:
        """Return `stream` after the operators `chained`. With `yields_pairs`, a shuffle follows the last of them."""
        if isinstance(stream, BlockStream) and stream.is_columnar and self._context.stage.has_dataset_operators:
            self._context.has_input_positions = False  # The user did not ask for this intermediate.
        self.construct_instances(chained)
        steps = group_fusible_operators(chained)
        for index, step in enumerate(steps, start=1):
            precedes_pairs = isinstance(steps[index], EncodePairs) if index < len(steps) else yields_pairs
            if isinstance(stream, RecordStream) and not isinstance(step, list) and needs_copies(step, chained):
                stream = RecordStream(iter_copies(stream.records), stream.loop)
            stream = self._apply_step(stream, step, yields_pairs=precedes_pairs)
            if isinstance(step, operators.PerSplit) and index < len(steps) and not precedes_pairs:
                assert isinstance(stream, RecordStream)
                stream = RecordStream(hide_position(stream.records), stream.loop)
        return stream

    def construct_instances(self, chained: Sequence[object]) -> None:
        """Construct the classes of the operators `chained` now, so that no record is charged for it."""
        progress = self._context.progress
        for function in (getattr(operator, "function", None) for operator in chained):
            if isinstance(function, ManagedFunction):
                progress.is_constructing = True
                function.get_runner()
                progress.is_constructing = False
                progress.report_progress()
                if function.max_concurrent_calls:  # The task reads ahead of the calls.
                    self._context.has_input_positions = False

    def iter_pair_batches(self, stream: Stream, encoder: EncodePairs | None = None) -> Iterator[PairBatch]:
        """Return the records of `stream` as encoded pairs. A `Job` has no `encoder`."""
        if isinstance(stream, RecordStream):
            return self._encode_pairs(stream.records, stream.loop, encoder)
        loop = self.create_loop()
        if stream.is_columnar and not loop.is_replaying:
            return self._convert_blocks(stream.blocks, loop, encoder)
        return self._encode_pairs(loop.iter_outputs(self._open_ranges(stream, loop), yields_pairs=True), loop, encoder)

    def write_to_sink(self, stream: Stream, sink: Sink) -> None:
        """Write the records of `stream` to `sink`, as columns if both allow it."""
        if isinstance(stream, BlockStream) and stream.is_arrow and stream.is_function_output:
            batch_functions.write_batches((block.to_batch() for _, _, block in stream.blocks), sink)
        elif (blocks := get_column_blocks(stream)) is not None:
            self._write_blocks(blocks, sink)
        else:
            stream = self._to_record_stream(stream)
            stream.loop.write_records(stream.loop.attribute_errors(stream.records), sink)

    def _sample_progress(self) -> object:
        return [loop.get_progress() for loop in self._loops], self._is_on_same_record or self.scratch.progress_count

    def _apply_step(self, stream: Stream, step: Operator | list[RecordOperator], *, yields_pairs: bool) -> Stream:
        match step:
            case list():
                return self._apply_record_operators(stream, step, yields_pairs=yields_pairs)
            case operators.PerRecord(function):
                checked_function = wrap_user_function(function, "map", yields_pairs=yields_pairs)
                return self._map_records(stream, checked_function, yields_pairs, step)
            case operators.PerSplit():
                return self._map_split(stream, step, yields_pairs=yields_pairs)
            case PerBatch():
                return self._map_batches(stream, step, yields_pairs=yields_pairs)
            case EncodePairs():
                return stream_pairs(self.iter_pair_batches(stream, step))
            case operators.TagPositions():
                return stream_pairs(self._tag_positions(iter_encoded_pairs(stream)))
            case operators.Probe():
                return stream_pairs(hide_position(self._join_pairs(iter_encoded_pairs(stream), step)))
            case operators.Pipe(origin):
                chunks = subprocess_operator.iter_input_chunks(self._iter_records(stream), step)
                line_lists = subprocess_operator.iter_output_lines(chunks, step)
                return self.stream_outputs(hide_position(line_lists), ListBlock, origin)
        if isinstance(step, operators.Limit | operators.Sample) and (blocks := get_column_blocks(stream)) is not None:
            assert isinstance(stream, BlockStream)
            selected = self._select_rows(self._track_blocks(blocks), step)
            return BlockStream(index_blocks(selected), is_columnar=True, is_arrow=stream.is_arrow)
        stream = self._to_record_stream(stream)
        match step:
            case operators.Limit(_, record_count):
                return RecordStream(islice(stream.records, record_count), stream.loop)
            case operators.Enumerate():
                return RecordStream(zip(stream.records, count(self._first_record_index)), stream.loop)
            case operators.Sample():
                selections = block_operators.iter_selections(step, self._first_record_index)
                return RecordStream(compress(stream.records, selections), stream.loop)
        raise AssertionError(step)

    def _select_rows(self, blocks: Iterator[ColumnBlock], step: operators.Limit | operators.Sample) -> Iterator[Block]:
        if isinstance(step, operators.Limit):
            return block_operators.limit_blocks(blocks, step.record_count)
        return block_operators.sample_blocks(blocks, step, self._first_record_index)

    def _track_blocks(self, blocks: Iterable[IndexedBlock]) -> Iterator[ColumnBlock]:
        for _, _, block in blocks:
            assert isinstance(block, ColumnBlock)
            self.scratch.progress_count += 1
            yield block

    def _apply_record_operators(self, stream: Stream, fused: list[RecordOperator], *, yields_pairs: bool) -> Stream:
        # A `Counter` would mix the outputs of a record that is later skipped with those of others.
        if fused[-1].type is not RecordOperatorType.COUNT_ONCE or self._context.handles_bad_records:
            return self._map_records(stream, FusedFunction(fused), yields_pairs, fused[0])
        if len(fused) > 1 and is_word_split(fused[-2]):
            stream = self._map_records(stream, FusedFunction(fused[:-2]), False, fused[0])
            batches = iter_word_pairs(stream.records, FusedFunction(fused[-2:-1]))
            return stream_pairs(stream.loop.attribute_errors(batches))
        stream = self._map_records(stream, FusedFunction(fused[:-1]), False, fused[0])
        max_bytes = compute_memory_budget(self._context.memory_bytes, _COUNTER_MEMORY_FRACTION)
        return RecordStream(chain.from_iterable(iter_pair_lists(stream.records, max_bytes)), stream.loop)

    def _map_records(
        self, stream: Stream, function: RecordFunction, yields_pairs: bool, first_operator: Operator
    ) -> RecordStream:
        loop = self.create_loop()
        ranges = self._open_ranges(stream, loop, can_retry=bool(self._context.max_skipped_records))
        # A crash or a timeout can be attributed to a record only if calls run one at a time.
        if (concurrent := find_concurrent_function(first_operator)) and not (
            self._context.track_records or loop.is_replaying
        ):
            ranges = prefetch_calls(concurrent, iter_record_calls(ranges, first_operator))
        return RecordStream(loop.iter_outputs(ranges, function, yields_pairs=yields_pairs), loop)

    def _map_split(self, stream: Stream, operator: operators.PerSplit, *, yields_pairs: bool) -> RecordStream:
        loop, function = self.create_loop(), operator.function
        loop.split_function_name = str(operator.origin or "map_split")
        if not operator.origin:
            function = wrap_user_function(function, "map_split", yields_pairs=yields_pairs)

        def iter_outputs() -> Iterator[Any]:
            if function is count_partition and (blocks := get_column_blocks(stream)) is not None:
                yield sum(map(len, self._track_blocks(blocks)))
                return
            outputs = function(loop.iter_outputs(self._open_ranges(stream, loop)))
            for output in () if outputs is None else outputs:
                # `function` may read all its records first, and then only its outputs indicate progress.
                self.scratch.progress_count += 1
                yield output

        return RecordStream(iter_outputs(), loop)

    def _map_batches(self, stream: Stream, operator: PerBatch, *, yields_pairs: bool) -> BlockStream:
        name = str(operator.origin or "map_batch")
        makes_pairs = yields_pairs and not operator.origin  # A job's function returns a key and a value column.
        located_batches = self._iter_batches(stream, operator)
        if operator.origin:
            located_batches = hide_position(located_batches)
        loop, can_skip = self.create_loop(), bool(self._context.max_skipped_records)
        if concurrent := find_concurrent_function(operator):
            prepare_batch = copy_batch if can_skip else lambda batch: batch
            calls = ((item, (prepare_batch(item[0]),) if len(item[0]) else None) for item in located_batches)
            located_batches = prefetch_calls(concurrent, calls)

        def compute_outputs(batch: Any) -> Iterator[Any]:
            self.scratch.progress_count += 1
            for output in batch_functions.iter_batch_outputs(operator, batch, name):
                self.scratch.progress_count += 1
                yield batch_functions.convert_to_pair_batch(output) if makes_pairs else output

        def iter_outputs() -> Iterator[Any]:
            for batch, describe_location in located_batches:
                try:
                    if can_skip:
                        yield from iter_outputs_without_bad_records(batch, compute_outputs, loop, describe_location)
                    else:
                        yield from compute_outputs(batch)
                except Exception as error:
                    error.add_note(f"in {name}, on the batch that starts at {describe_location()}")
                    raise

        if makes_pairs:
            return stream_pairs(iter_outputs())
        return self.stream_outputs(iter_outputs(), ArrowBlock if operator.batch_format == "arrow" else ListBlock, name)

    def _iter_batches(self, stream: Stream, operator: PerBatch) -> Iterator[batch_functions.LocatedBatch]:
        """Return the arguments of the function of `operator`, each with a description of its first record."""
        has_batches = isinstance(stream, BlockStream) and (stream.is_arrow or not operator.origin)
        if isinstance(stream, BlockStream) and has_batches and operator.batch_format == "arrow":
            batches = self._iter_arrow_batches(stream, self.create_loop())
            return batch_functions.resize_batches(batches, operator.batch_size)
        lists = batch_functions.iter_record_lists(self._iter_records(stream), operator.batch_size)
        return (batch_functions.convert_records(records, operator) for records in lists)

    def _iter_arrow_batches(self, stream: BlockStream, loop: RecordLoop) -> Iterator[tuple[Any, Block]]:
        for range_index, first_record_index, block in stream.blocks:
            record_range = self._open_block(loop, False, range_index, first_record_index, block)
            loop.mark_range_read(record_range, len(block))
            batch = block.to_batch()
            if block.decode_errors:  # The record loop raises for them, or skips them.
                deque(loop.iter_outputs([record_range]), maxlen=0)
            if loop is self._loops[0] and self._context.has_input_positions:
                current_task.position = lambda: block.get_position(0)
            yield batch, block

    def stream_outputs(self, outputs: Iterable[Any], block_class: Any, origin: object) -> BlockStream:
        """Return the stream of the lists or Arrow batches that an operator returns."""

        def iter_blocks() -> Iterator[Block]:
            record_count = 0
            for output in outputs:
                self.scratch.progress_count += 1
                yield block_class(output, RecordLocator(f"the output of {origin}", record_count))
                record_count += len(output)

        return BlockStream(index_blocks(iter_blocks()), is_arrow=block_class is ArrowBlock, is_function_output=True)

    def _tag_positions(self, batches: Iterable[PairBatch]) -> Iterator[PairBatch]:
        context, indexes = self._context, range(0)
        for batch in batches:
            indexes = range(indexes.stop, indexes.stop + len(batch))
            positions = make_positions(context.task_index, context.map_count, indexes, batch.keys.type_tags)
            yield PairBatch(batch.keys, value_column.make_tuple_column([positions, batch.values]))

    def _join_pairs(self, batches: Iterable[PairBatch], probe: operators.Probe) -> Iterator[PairBatch]:
        is_broadcast = probe.join.id in self._context.broadcast_joins
        files = self._context.list_stored_files(probe.join.right if is_broadcast else probe.ordered_right)
        joiner = Joiner(probe, files, is_broadcast=is_broadcast)
        left_types: set[str] = set()
        for batch in batches:
            self.scratch.progress_count += 1
            left_types |= batch.keys.list_type_names()
            for output in joiner.join_batch(batch):
                self.scratch.progress_count += 1
                yield output
        sides = ["the left side", "the right side"][:: -1 if probe.join.is_swapped else 1]
        for side, key_types in zip(sides, (left_types, list_key_types(files)), strict=True):
            self._context.join_key_types.update((str(probe.origin), side, name) for name in key_types)

    def _to_record_stream(self, stream: Stream) -> RecordStream:
        if isinstance(stream, RecordStream):
            return stream
        loop = self.create_loop()
        return RecordStream(loop.iter_outputs(self._open_ranges(stream, loop)), loop)

    def _iter_records(self, stream: Stream) -> Iterator[Any]:
        stream = self._to_record_stream(stream)
        return stream.loop.attribute_errors(stream.records)

    def _open_ranges(self, stream: Stream, loop: RecordLoop, *, can_retry: bool = False) -> Iterable[RecordRange]:
        if isinstance(stream, BlockStream):
            return (self._open_block(loop, can_retry, *item) for item in stream.blocks)
        records = stream.loop.attribute_errors(stream.records)
        return [RecordRange(0, 0, lambda: (records,), lambda _: stream.loop.describe_current_record())]

    def _open_block(
        self, loop: RecordLoop, can_retry: bool, range_index: int, first_record_index: int, block: Block
    ) -> RecordRange:
        """Return `block` as a `RecordRange`. If it is the task's input, point `zmr.position` at it."""
        if loop is self._loops[0] and self._context.has_input_positions:
            current_task.position = lambda: block.get_position(loop.record_index)
        needs_copy = can_retry and not isinstance(block, DerivedBlock)  # That decodes new records for each call.
        load_records = _make_record_copier(block) if needs_copy else lambda: (block.to_records(),)
        return RecordRange(
            range_index, first_record_index, load_records, block.describe_location, lambda: block.decode_errors
        )

    def _encode_pairs(self, pairs: Iterator[Any], loop: RecordLoop, encoder: EncodePairs | None) -> Iterator[PairBatch]:
        loop.pair_consumer = encoder.origin if encoder else None
        batches = iter_pair_batches(pairs, preserves_keys=bool(encoder and encoder.preserves_keys))
        return self._track_record_progress(loop.attribute_errors(batches), loop)

    def _track_record_progress(self, batches: Iterable[PairBatch], loop: RecordLoop) -> Iterator[PairBatch]:
        progress = None
        for batch in batches:
            previous_progress, progress = progress, loop.get_progress()
            self._is_on_same_record = not loop.split_function_name and progress == previous_progress
            yield batch
        self._is_on_same_record = False

    def _convert_blocks(
        self, blocks: Iterable[IndexedBlock], loop: RecordLoop, encoder: EncodePairs | None
    ) -> Iterator[PairBatch]:
        for range_index, first_record_index, block in blocks:
            assert isinstance(block, ColumnBlock)
            self.scratch.progress_count += 1
            if batch := block.to_pair_batch():
                yield batch
            else:
                record_range = self._open_block(loop, False, range_index, first_record_index, block)
                yield from self._encode_pairs(loop.iter_outputs([record_range], yields_pairs=True), loop, encoder)

    def _write_blocks(self, blocks: Iterable[IndexedBlock], sink: Sink) -> None:
        loop = self.create_loop()
        for range_index, first_record_index, block in blocks:
            assert isinstance(block, ColumnBlock)
            self.scratch.progress_count += 1
            if isinstance(sink, IntermediateSink):
                sink.write_block(block)
            elif not block.write_columns(sink):
                record_range = self._open_block(loop, False, range_index, first_record_index, block)
                loop.write_records(loop.iter_outputs([record_range]), sink)
                continue
            add_engine_counters(output_records=len(block))


def _make_record_copier(block: Block) -> Callable[[], tuple[list[Any]]]:
    """Return a loader of unmodified records for retries. A block may cache its records, and map may mutate them."""
    snapshot = b""

    def load_records() -> tuple[list[Any]]:
        nonlocal snapshot
        if snapshot:
            return (pickle.loads(snapshot),)
        records = block.to_records()
        if records and type(records[0]) not in (str, bytes):
            with suppress(Exception):
                snapshot = pickle.dumps(records)
        return (records,)

    return load_records
