"""The block implementations that the readers share."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from zmr.errors import FatalError
from zmr.formats.base import Block
from zmr.task_context import Position

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass
class RecordLocator:
    """Locates the records of one block. In this base class, an offset is a record index in the file."""

    path: str
    first_offset: int

    def get_offset(self, index: int) -> int:
        """Return the file offset of the block's record at `index`."""
        return self.first_offset + index

    def describe_location(self, index: int) -> str:
        """Return the location of the block's record at `index`, for an error message."""
        return f"{self.path}, record {self.get_offset(index) + 1}"


class LocatedBlock(Block):
    """A block that delegates record positions to a `RecordLocator`."""

    locator: RecordLocator

    def get_position(self, index: int) -> Position:
        """Return the path and offset of the record at `index`."""
        return Position(self.locator.path, self.locator.get_offset(index))

    def describe_location(self, index: int) -> str:
        """Return the location of the record at `index`, for an error message."""
        return self.locator.describe_location(index)


@dataclass
class ListBlock(LocatedBlock):
    """A block of Python objects."""

    records: list[Any]
    locator: RecordLocator
    decode_errors: dict[int, Exception] = field(default_factory=dict)
    _: KW_ONLY
    column_name: str = "value"
    """The name of the only column of a batch whose records have no fields."""
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.records)

    def to_records(self) -> list[Any]:
        """Return the records, without copying them."""
        return self.records

    def to_batch(self) -> pa.RecordBatch:
        """Convert the valid records to Arrow columns, and add those that prevent it to `decode_errors`."""
        with suppress(FatalError):
            return self._convert_valid_records()
        from zmr.formats.arrow.row_validation import find_unconvertible_records

        records = {index: record for index, record in enumerate(self.records) if index not in self.decode_errors}
        self.decode_errors.update(find_unconvertible_records(records, self.column_name, self.column_types))
        try:
            return self._convert_valid_records()
        except FatalError as error:
            raise FatalError(f"cannot convert the block at {self.describe_location(0)} to Arrow: {error}") from None

    def _convert_valid_records(self) -> pa.RecordBatch:
        from zmr.formats.arrow.conversion import make_record_batch

        valid_records = [record for index, record in enumerate(self.records) if index not in self.decode_errors]
        return make_record_batch(valid_records, self.column_name, self.column_types)


@dataclass
class ArrowBlock(LocatedBlock):
    """A block of Arrow columns."""

    batch: pa.RecordBatch
    locator: RecordLocator

    def __len__(self) -> int:
        return len(self.batch)

    def to_records(self) -> list[Any]:
        """Convert the rows to dicts."""
        from zmr.serialization.arrow_values import to_python_rows

        try:
            return to_python_rows(self.batch)
        except (ValueError, OverflowError) as error:
            message = f"cannot convert the block at {self.describe_location(0)} to Python values: {error}"
            raise FatalError(f"{message} Omit the column with columns=, or use map_batch.") from None

    def to_batch(self) -> pa.RecordBatch:
        """Return the batch, without copying it."""
        return self.batch
