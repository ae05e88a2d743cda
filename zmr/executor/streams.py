"""The records between two operators: blocks, which may be columnar, or Python objects that a `RecordLoop` yields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from zmr.executor.record_loop import RecordLoop
from zmr.formats.base import Block
from zmr.formats.intermediate.blocks import PairBlock, RowBlock
from zmr.shuffle.pair_batch import PairBatch

IndexedBlock = tuple[int, int, Block]
"""The index of a file range, the index of a block's first record in that range, and the block."""


@dataclass(frozen=True)
class BlockStream:
    """Records in blocks. With `is_columnar`, each is a `ColumnBlock`. With `is_arrow`, Arrow is their native form."""

    blocks: Iterable[IndexedBlock]
    is_columnar: bool = False
    is_arrow: bool = False
    is_function_output: bool = False


@dataclass(frozen=True)
class RecordStream:
    """Python records. An error in producing or consuming one is attributed to the current record of `loop`."""

    records: Iterator[Any]
    loop: RecordLoop


Stream = BlockStream | RecordStream


def index_blocks(blocks: Iterable[Block]) -> Iterator[IndexedBlock]:
    """Number the records of `blocks` as one range."""
    first_record_index = 0
    for block in blocks:
        yield 0, first_record_index, block
        first_record_index += len(block)


def get_column_blocks(stream: Stream) -> Iterable[IndexedBlock] | None:
    """Return the records of `stream` as `ColumnBlock`s, or None if they are not in columns."""
    if not isinstance(stream, BlockStream) or not (stream.is_columnar or stream.is_arrow):
        return None
    if stream.is_columnar:
        return stream.blocks
    blocks = filter(lambda item: len(item[2]), stream.blocks)
    return ((range_index, first_index, RowBlock(block.to_batch(), block)) for range_index, first_index, block in blocks)


def stream_pairs(batches: Iterable[PairBatch]) -> BlockStream:
    return BlockStream(index_blocks(map(PairBlock, batches)), is_columnar=True)


def iter_encoded_pairs(stream: Stream) -> Iterator[PairBatch]:
    """Yield the batches of a stream that `EncodePairs` or a file of pairs produces."""
    assert isinstance(stream, BlockStream)
    for _, _, block in stream.blocks:
        assert isinstance(block, PairBlock)
        yield block.batch
