"""The sample task: maps a stratified sample of the input, and chooses the bounds of a range partitioning.

The input is divided into many strata for each reducer, so sorted input is sampled as evenly as any other. Each stratum
contributes records in proportion to its size.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from zmr.executor.attempt_context import AttemptContext
from zmr.executor.bad_files import TolerantReader
from zmr.executor.operator_chain import OperatorChain
from zmr.executor.streams import BlockStream
from zmr.formats.base import Block, Reader
from zmr.formats.blocks import ArrowBlock, RecordLocator
from zmr.formats.intermediate.sources import get_source_reader
from zmr.graph.stage import StageInput
from zmr.model.stages import FileRange, Split
from zmr.shuffle import arrow_buffers
from zmr.shuffle.arrow_buffers import Array
from zmr.shuffle.key_order import apply_order
from zmr.shuffle.partitioner import choose_bounds
from zmr.storage.file_ranges import resolve_file_range
from zmr.task_context import Position

_STRATA_PER_REDUCER = 16
_MAX_STRATA = 20_000
_RECORDS_PER_STRATUM = 16
_FIRST_READ_BYTES = 8192
_MAX_SCANNED_BLOCKS = 512
"""The total over all strata, for input without random access, such as a gzip file or a row group."""
_MIN_SCANNED_QUOTA = 2 * _RECORDS_PER_STRATUM
_ORDER_TEST_RECORDS = 64
_MAX_BUFFERED_BLOCKS = 16
_MAX_KEY_BYTES = 1024
_MAX_SAMPLE_BYTES = 16_000_000
_MAX_PAIRS = 50_000_000

_Sample = tuple[Position, Any]
"""A record, or for `map_batch` a batch of one row, with its position."""


def sample_bounds(context: AttemptContext, splits: Sequence[Split]) -> bytes:
    """Return the encoded range bounds for `context.reducer_count` partitions of `splits`."""
    return choose_bounds(_downsample_keys(_iter_sampled_keys(context, splits)), context.reducer_count)


def _iter_sampled_keys(context: AttemptContext, splits: Sequence[Split]) -> Iterator[Array]:
    # Bad records are ignored here, since the map tasks will report them.
    context = dataclasses.replace(
        context, max_skipped_records=sys.maxsize, skipped_records=[], has_input_positions=True
    )
    total_bytes = max(1, sum(split.size_bytes for split in splits))
    stratum_bytes = math.ceil(total_bytes / min(context.reducer_count * _STRATA_PER_REDUCER, _MAX_STRATA))
    for input_index in sorted({split.input_index for split in splits}):
        stage_input = context.stage.inputs[input_index]
        reader, pair_count = get_source_reader(stage_input.source), 0
        sampler = _StratifiedSampler(
            TolerantReader(reader) if context.max_skipped_files else reader,
            stage_input.reads_arrow,
            stratum_bytes,
            total_bytes,
            partial(_is_ordered, context, stage_input),
            context.progress.report_progress,
        )
        ranges = [file_range for split in splits if split.input_index == input_index for file_range in split.ranges]
        strata = enumerate(sampler.iter_strata(ranges), start=input_index * _MAX_STRATA * 2)
        for keys in _map_samples(context, stage_input, strata):
            yield keys
            pair_count += len(keys)
            if pair_count > _MAX_PAIRS:
                break


def _map_samples(
    context: AttemptContext, stage_input: StageInput, strata: Iterable[tuple[int, list[_Sample]]]
) -> Iterator[Array]:
    """Yield the prefixes of the keys that the map operators emit for the numbered `strata`."""
    chain, blocks = OperatorChain(context), ((index, 0, _SampleBlock(samples)) for index, samples in strata)
    stream = BlockStream(blocks, is_arrow=stage_input.reads_arrow)
    for batch in chain.iter_pair_batches(chain.apply_operators(stream, stage_input.operators, yields_pairs=True)):
        yield pc.binary_slice(apply_order(batch.keys, context.stage.key_order).data, 0, _MAX_KEY_BYTES)
        context.skipped_records.clear()


def _is_ordered(context: AttemptContext, stage_input: StageInput, samples: list[_Sample]) -> bool:
    """Return whether the keys depend on the position of `samples`, or may do so in the records that follow them."""
    progress_callback, sample_count = context.progress.progress_callback, min(len(samples) // 3, _ORDER_TEST_RECORDS)
    first_keys, last_keys = (
        sorted(key for keys in islice(_map_samples(context, stage_input, [(0, part)]), 4) for key in keys.to_pylist())
        for part in (samples[: sample_count or 1], samples[-sample_count or -1 :])
    )
    context.progress.progress_callback = progress_callback
    if not (first_keys and last_keys):
        return True
    return first_keys[0] == last_keys[-1] or not first_keys[0] <= last_keys[len(last_keys) // 2] <= first_keys[-1]


def _downsample_keys(columns: Iterable[Array]) -> list[Array]:
    """Retain each key with equal probability, which is halved whenever the sample exceeds `_MAX_SAMPLE_BYTES`."""
    generator = np.random.default_rng(0)
    sample: list[Array] = []
    size_bytes, probability = 0, 1.0

    def sample_rows(column: Array, fraction: float) -> Array:
        return arrow_buffers.take_rows(column, np.flatnonzero(generator.random(len(column)) < fraction))

    for column in columns:
        sample.append(sample_rows(column, probability))
        size_bytes += sample[-1].nbytes
        if size_bytes > _MAX_SAMPLE_BYTES:
            sample = [sample_rows(arrow_buffers.concat_arrays(sample), 0.5)]
            size_bytes, probability = size_bytes // 2, probability / 2
    return sample


@dataclasses.dataclass(frozen=True)
class _StratifiedSampler:
    reader: Reader
    is_per_batch: bool
    stratum_bytes: int
    total_bytes: int
    is_ordered: Callable[[list[_Sample]], bool]
    report_progress: Callable[[], None]

    def iter_strata(self, ranges: Sequence[FileRange]) -> Iterator[list[_Sample]]:
        """Yield each stratum's samples, last first, so that bytes with no record start count for their row group."""
        pending_bytes, width_bytes = 0, self.stratum_bytes
        for file_range in reversed(ranges):
            end, is_splittable = file_range.end, self.reader.is_splittable(file_range.path)
            while end > file_range.start:
                start = max(file_range.start, end - width_bytes) if is_splittable else file_range.start
                pending_bytes += end - start
                if pending_bytes >= self.stratum_bytes:
                    if samples := self._sample_stratum(replace(file_range, start=start, end=end), pending_bytes):
                        pending_bytes, width_bytes = 0, max(self.stratum_bytes, width_bytes // 2)
                        yield samples
                    else:
                        width_bytes = min(self.stratum_bytes * _STRATA_PER_REDUCER // 4, width_bytes * 2)
                end = start

    def _sample_stratum(self, stratum: FileRange, represented_bytes: int) -> list[_Sample]:
        quota = represented_bytes * _RECORDS_PER_STRATUM // self.stratum_bytes
        max_blocks = 1 + represented_bytes * _MAX_SCANNED_BLOCKS // self.total_bytes
        middle = stratum.start + _FIRST_READ_BYTES
        if middle >= stratum.end or not self.reader.is_splittable(stratum.path):
            return self._sample_range(stratum, quota, max_blocks)
        samples = self._sample_range(replace(stratum, end=middle), quota, max_blocks)
        if len(samples) < quota:
            remainder = replace(stratum, start=middle)
            samples += self._sample_range(remainder, quota - len(samples), 1 if samples else max_blocks)
        return samples

    def _sample_range(self, file_range: FileRange, quota: int, max_blocks: int) -> list[_Sample]:
        """Return up to `quota` evenly spaced records from the first `max_blocks` blocks of `file_range`.

        If the range stands for several strata and is ordered by key, those blocks would not represent it, so read all.
        """
        samples: list[_Sample] = []
        stride, record_count, max_block_length = 1, 0, 1
        is_arrow = self.is_per_batch or self.reader.is_columnar
        blocks = self.reader.read_blocks(resolve_file_range(file_range), arrow=is_arrow)
        for block_count, block in enumerate(blocks, start=1):
            self.report_progress()
            max_block_length = max(max_block_length, len(block))
            while (record_count + len(block)) // stride > 2 * min(quota, max_block_length * _MAX_BUFFERED_BLOCKS):
                samples, stride = samples[::2], stride * 2
            if indices := range(-record_count % stride, len(block), stride):
                samples += self._take_records(block, indices)
            record_count += len(block)
            if block_count == max_blocks and not (quota >= _MIN_SCANNED_QUOTA and samples and self.is_ordered(samples)):
                break
        return samples if len(samples) <= quota else [samples[index * len(samples) // quota] for index in range(quota)]

    def _take_records(self, block: Block, indices: range) -> list[_Sample]:
        if self.is_per_batch or self.reader.is_columnar:
            batch = block.to_batch()
            rows = batch.take(arrow_buffers.from_numpy(np.arange(indices.start, len(batch), indices.step)))
            if self.is_per_batch:
                return [(block.get_position(indices[index]), rows.slice(index, 1)) for index in range(len(rows))]
            records = ArrowBlock(rows, RecordLocator(*block.get_position(indices.start))).to_records()
            return list(zip(map(block.get_position, indices), records, strict=True))
        records = block.to_records()
        return [(block.get_position(index), records[index]) for index in indices if index not in block.decode_errors]


@dataclasses.dataclass
class _SampleBlock(Block):
    """The samples of one stratum, as a block for the map operators."""

    samples: list[_Sample]

    def __len__(self) -> int:
        return len(self.samples)

    def to_records(self) -> list[Any]:
        return [record for _, record in self.samples]

    def to_batch(self) -> pa.RecordBatch:
        # A reader that infers types may infer different ones for each block.
        rows = [pa.Table.from_batches([row]) for row in self.to_records()]
        return pa.concat_tables(rows, promote_options="permissive").combine_chunks().to_batches()[0]

    def get_position(self, index: int) -> Position:
        return self.samples[index][0]

    def describe_location(self, index: int) -> str:
        return "{}, offset {}".format(*self.get_position(index))
