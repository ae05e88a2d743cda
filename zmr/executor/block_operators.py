"""`limit` and `sample` on columns, which need no Python objects and keep the Arrow types of rows."""

from collections.abc import Iterable, Iterator

import numpy as np

from zmr.formats.intermediate.blocks import ColumnBlock
from zmr.graph.operators import Sample

_SAMPLE_CHUNK_RECORDS = 4096


def limit_blocks(blocks: Iterator[ColumnBlock], record_count: int) -> Iterator[ColumnBlock]:
    """Yield the first `record_count` records of `blocks`, and read no block after those."""
    while record_count and (block := next(blocks, None)) is not None:
        if len(block) > record_count:
            block = block.take_rows(np.arange(record_count))
        record_count -= len(block)
        yield block


def sample_blocks(blocks: Iterable[ColumnBlock], sample: Sample, first_record_index: int) -> Iterator[ColumnBlock]:
    """Yield the records of `blocks` that `iter_selections` selects."""
    generator = _create_generator(sample, first_record_index)
    for block in blocks:
        if len(indices := np.flatnonzero(generator.random(len(block)) < sample.fraction)):
            yield block.take_rows(indices)


def iter_selections(sample: Sample, first_record_index: int) -> Iterator[bool]:
    """Yield whether to retain each record."""
    generator = _create_generator(sample, first_record_index)
    while True:
        yield from (generator.random(_SAMPLE_CHUNK_RECORDS) < sample.fraction).tolist()


def _create_generator(sample: Sample, first_record_index: int) -> np.random.Generator:
    """The generator is advanced to the first record, so splits do not matter."""
    return np.random.Generator(np.random.PCG64(sample.seed).advance(first_record_index))
