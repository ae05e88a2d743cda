"""Blocks of records in the shuffle's columns. They pass from one stage to the next without becoming Python objects."""

import io
import reprlib
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from zmr.formats.base import Block, Sink
from zmr.formats.blocks import ArrowBlock, ListBlock, RecordLocator
from zmr.shuffle import arrow_buffers, block_codec, key_codec_batch, value_column
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.key_column import KeyColumn
from zmr.shuffle.pair_batch import PairBatch
from zmr.task_context import Position

_IPC_PREFIX = b"\xff" * 4
"""Starts an Arrow stream, and no payload of `block_codec`."""

format_key = reprlib.Repr(maxstring=200, maxother=200, maxlong=200).repr


def describe_key(keys: KeyColumn, index: int) -> str:
    """Return the key at `index` as the location of a record."""
    return f"key {format_key(keys.get_key(index))}"


class DerivedBlock(Block):
    """A block whose records are not in an input file."""

    first_position = Position("", 0)
    """That of the first record, if the block was read from an intermediate."""

    def to_batch(self) -> pa.RecordBatch:
        """Convert the records to Arrow columns."""
        return ListBlock(self.to_records(), RecordLocator("an intermediate", 0)).to_batch()

    def get_position(self, index: int) -> Position:
        """Return the intermediate file, and the index of the record in it."""
        return Position(self.first_position.path, self.first_position.offset + index)


class ColumnBlock(DerivedBlock):
    """A block that the intermediate format stores as it is."""

    @abstractmethod
    def encode_payload(self) -> bytes:
        """Return the bytes that `decode_payload` reads."""

    @abstractmethod
    def count_fields(self) -> int:
        """Return the number of named fields in each record, whose memory the stored size does not reflect."""

    @abstractmethod
    def slice_rows(self, rows: slice) -> ColumnBlock:
        """Return the records `rows`, without a copy."""

    @abstractmethod
    def take_rows(self, indices: NumpyArray) -> ColumnBlock:
        """Return the records at `indices`."""

    @abstractmethod
    def to_pair_batch(self) -> PairBatch | None:
        """Return the records as pairs, or None if they must be validated individually."""

    @abstractmethod
    def write_columns(self, sink: Sink) -> bool:
        """Write the records through a fast path of `sink`. If there is none, only return False."""


def decode_payload(payload: bytes) -> ColumnBlock:
    """Return the block that was encoded as `payload`."""
    if payload.startswith(_IPC_PREFIX):
        return RowBlock(pa.ipc.open_stream(payload).read_next_batch())
    columns = block_codec.decode_block(payload)
    return ValueBlock(columns[0]) if len(columns) == 1 else PairBlock(PairBatch.from_columns(columns))


@dataclass
class RowBlock(ColumnBlock):
    """Dicts that are the rows of an Arrow batch. `source` is the block of a reader that has the same rows."""

    batch: pa.RecordBatch
    source: Block | None = None

    def __len__(self) -> int:
        return len(self.batch)

    def encode_payload(self) -> bytes:
        """Use Arrow's stream format, which supports every type."""
        batch, file = self.batch.replace_schema_metadata(), io.BytesIO()
        with pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        return file.getvalue()

    def count_fields(self) -> int:
        """Return the column count."""
        return int(self.batch.num_columns)

    def slice_rows(self, rows: slice) -> RowBlock:
        """Return the records `rows`."""
        return RowBlock(self.batch[rows])

    def take_rows(self, indices: NumpyArray) -> RowBlock:
        """Return the records at `indices`."""
        try:
            return RowBlock(self.batch.take(arrow_buffers.from_numpy(indices)))
        except pa.ArrowNotImplementedError:  # Some layouts, such as string views, have no `take` kernel.
            return RowBlock(pa.concat_batches([self.batch.slice(index, 1) for index in indices.tolist()]))

    def to_records(self) -> list[Any]:
        """Convert the rows to dicts."""
        return (self.source or ArrowBlock(self.batch, RecordLocator("an intermediate", 0))).to_records()

    def to_batch(self) -> pa.RecordBatch:
        """Return the batch, with its original types."""
        return self.batch

    def describe_location(self, index: int) -> str:
        """Describe the record by its location in `source`, or else by its value."""
        if self.source:
            return self.source.describe_location(index)
        return _describe_record(self.slice_rows(slice(index, index + 1)))

    def to_pair_batch(self) -> None:
        """Return None, since a dict is not a pair."""

    def write_columns(self, sink: Sink) -> bool:
        """Write the batch, if `sink` stores Arrow types."""
        return sink.write_rows(self.batch)


def _describe_record(block: ColumnBlock) -> str:
    """Describe the only record of `block` by its value, since users cannot inspect the files between stages."""
    return f"the record {reprlib.repr(block.to_records()[0])} from the previous step"


@dataclass
class ValueBlock(ColumnBlock):
    """Any records, in a value column."""

    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def encode_payload(self) -> bytes:
        """Encode the value column."""
        return next(block_codec.encode_blocks([self.values]))

    def count_fields(self) -> int:
        """Return the field count of the values."""
        return value_column.count_record_fields(self.values.type)

    def slice_rows(self, rows: slice) -> ValueBlock:
        """Return the records `rows`."""
        return ValueBlock(self.values[rows])

    def take_rows(self, indices: NumpyArray) -> ValueBlock:
        """Return the records at `indices`."""
        return ValueBlock(arrow_buffers.take_rows(self.values, indices))

    def to_records(self) -> list[Any]:
        """Decode the records."""
        return value_column.to_python(self.values)

    def describe_location(self, index: int) -> str:
        """Describe the record by its value."""
        return _describe_record(self.slice_rows(slice(index, index + 1)))

    def to_pair_batch(self) -> PairBatch | None:
        """Return the records as pairs, if they are tuples of two fields with keys of one common type."""
        fields = self._get_fields()
        encoded_keys = key_codec_batch.encode_key_column(fields[0]) if len(fields) == 2 else None
        return PairBatch(KeyColumn(*encoded_keys), fields[1]) if encoded_keys else None

    def write_columns(self, sink: Sink) -> bool:
        """Write tuples field by field, and other records as one column."""
        fields = self._get_fields()
        return sink.write_columns(fields) if fields else sink.write_values(self.values)

    def _get_fields(self) -> list[Array]:
        has_only_tuples = value_column.is_tuple_type(self.values.type) and not self.values.null_count
        return value_column.get_tuple_fields(self.values) if has_only_tuples else []


@dataclass
class PairBlock(ColumnBlock):
    """`(key, value)` records with encoded keys."""

    batch: PairBatch

    def __len__(self) -> int:
        return len(self.batch)

    def encode_payload(self) -> bytes:
        """Encode the values, the keys and their type tags."""
        return next(block_codec.encode_blocks(self.batch.columns))

    def count_fields(self) -> int:
        """Return the field count of the values."""
        return value_column.count_record_fields(self.batch.values.type)

    def slice_rows(self, rows: slice) -> PairBlock:
        """Return the pairs `rows`."""
        return PairBlock(self.batch[rows])

    def take_rows(self, indices: NumpyArray) -> PairBlock:
        """Return the pairs at `indices`."""
        return PairBlock(self.batch.take_rows(indices))

    def to_records(self) -> list[Any]:
        """Decode the pairs."""
        return list(zip(self.batch.keys.to_python(), value_column.to_python(self.batch.values), strict=True))

    def describe_location(self, index: int) -> str:
        """Describe the pair by its key."""
        return describe_key(self.batch.keys, index)

    def to_pair_batch(self) -> PairBatch:
        """Return the pairs."""
        return self.batch

    def write_columns(self, sink: Sink) -> bool:
        """Write the keys and the values as two columns, if the keys have one type."""
        keys = self.batch.keys.to_typed_column()
        return keys is not None and sink.write_columns([keys, self.batch.values])
