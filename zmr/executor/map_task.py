"""The map task: maps a split's records to a region file, or in a map-only stage to the sink."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from zmr.executor.attempt_context import AttemptContext, add_engine_counters
from zmr.executor.bad_files import skip_bad_file
from zmr.executor.operator_chain import OperatorChain
from zmr.executor.record_loop import RANGES_PER_LOOP
from zmr.executor.streams import BlockStream, IndexedBlock, Stream
from zmr.formats.base import Sink
from zmr.formats.intermediate.blocks import RowBlock
from zmr.formats.intermediate.sources import get_source_reader
from zmr.formats.streams import get_read_fraction
from zmr.graph.operators import FileSource, ItemSource, StoredSource
from zmr.graph.stage import KeyOrder
from zmr.mapoutput.region_file import encode_sizes, pack_trailer
from zmr.model.stages import Split
from zmr.model.tasks import MapResult, WriteResult
from zmr.shuffle.combiner import Combiner
from zmr.shuffle.key_order import apply_order
from zmr.shuffle.map_writer import MapOutputWriter
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.partitioner import make_partitioner
from zmr.storage.file_ranges import resolve_file_range
from zmr.task_context import current_task


def map_to_regions(context: AttemptContext, split: Split, path: str, bounds: bytes | None) -> MapResult:
    """Map, combine and partition `split` into a region file at `path`. `bounds` are for range partitioning."""
    chain = OperatorChain(context, split.first_record_index)
    return write_regions(context, chain, split, iter_combined_batches(context, chain, split), path, bounds)


def iter_combined_batches(context: AttemptContext, chain: OperatorChain, split: Split) -> Iterator[PairBatch]:
    """Return the pairs that `split` maps to, after the stage's combiner."""
    batches = _count_pairs(chain.iter_pair_batches(_map_split(context, chain, split, yields_pairs=True)))
    if combiner := context.stage.combiner:
        return Combiner(combiner, chain.scratch).combine_batches(batches, context.memory_bytes)
    return batches


def write_regions(
    context: AttemptContext,
    chain: OperatorChain,
    split: Split,
    batches: Iterator[PairBatch],
    path: str,
    bounds: bytes | None,
) -> MapResult:
    """Partition `batches`, the pairs of `split`, into a region file at `path`."""
    stage = context.stage
    writer_memory_bytes = context.memory_bytes // 3 if stage.combiner else context.memory_bytes
    partitioner = make_partitioner(stage, context.reducer_count, bounds)
    writer = MapOutputWriter(partitioner, context.reducer_count, writer_memory_bytes, chain.scratch)
    input_name = stage.inputs[split.input_index].name
    for batch in batches:
        if input_name and stage.key_order is KeyOrder.ASCENDING:
            context.join_key_types.update(("", input_name, name) for name in batch.keys.list_type_names())
        writer.add_batch(replace(batch, keys=apply_order(batch.keys, stage.key_order)))
        del batch  # A combiner's batches are large, and it is about to buffer the next one.
    writer.flush_partitions()
    add_engine_counters(shuffle_bytes=int(writer.region_lengths.sum()), map_spills=chain.scratch.spill_count)
    result = MapResult(digest=writer.digest, region_sizes=encode_sizes(writer.uncompressed_lengths))
    writer.write_file(path, pack_trailer(context.attach_task_metrics(result)))
    return result


def map_to_sink(context: AttemptContext, split: Split, sink: Sink) -> WriteResult:
    """Map `split`, and write the outputs to `sink`."""
    chain = OperatorChain(context, split.first_record_index)
    chain.write_to_sink(_map_split(context, chain, split, yields_pairs=False), sink)
    return WriteResult()


def _map_split(context: AttemptContext, chain: OperatorChain, split: Split, *, yields_pairs: bool) -> Stream:
    stage_input = context.stage.inputs[split.input_index]
    context.has_input_positions, is_stored = True, isinstance(stage_input.source, StoredSource)
    blocks = _read_split(context, split)
    if is_stored:
        first_blocks = list(itertools.islice(blocks, 1))
        is_arrow = any(isinstance(block, RowBlock) for _, _, block in first_blocks)
        blocks = itertools.chain(iter(first_blocks), blocks)  # An exhausted iterator releases its list.
    elif isinstance(stage_input.source, ItemSource):
        is_arrow = stage_input.source.is_arrow  # The items of a list must first be collected into larger batches.
    else:
        is_arrow = stage_input.reads_arrow or get_source_reader(stage_input.source).is_columnar
    stream = BlockStream(blocks, is_columnar=is_stored, is_arrow=is_arrow)
    return chain.apply_operators(stream, stage_input.operators, yields_pairs=yields_pairs)


def _read_split(context: AttemptContext, split: Split) -> Iterator[IndexedBlock]:
    stage_input, replay_id = context.stage.inputs[split.input_index], context.replay_record_id
    reader = get_source_reader(stage_input.source)
    may_skip_files = context.max_skipped_files and isinstance(stage_input.source, FileSource)
    for range_index, file_range in enumerate(split.ranges):
        if replay_id and replay_id[0] < RANGES_PER_LOOP and range_index != replay_id[0]:
            continue
        resolved_range = resolve_file_range(file_range)
        if may_skip_files and skip_bad_file(context, reader, resolved_range):
            continue
        first_record_index = 0
        for block in reader.read_blocks(resolved_range, arrow=stage_input.reads_arrow):
            add_engine_counters(input_records=len(block))
            range_fraction = current_task.read_fraction or get_read_fraction(file_range)
            context.progress.input_progress.start_block((range_index + range_fraction) / len(split.ranges))
            yield range_index, first_record_index, block
            first_record_index += len(block)
            current_task.read_fraction = None
    context.progress.input_progress.start_block(1.0)


def _count_pairs(batches: Iterator[PairBatch]) -> Iterator[PairBatch]:
    for batch in batches:
        add_engine_counters(map_output_records=len(batch))
        yield batch
