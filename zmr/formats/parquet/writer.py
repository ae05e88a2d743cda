"""The writer of Parquet files."""

import copy
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import IO, Any

import pyarrow as pa

from zmr.errors import FatalError
from zmr.formats.arrow.conversion import ARROW_TYPES, get_tuple_column_names, make_array
from zmr.formats.arrow.schemas import cast_table, spill_table, widen_schema
from zmr.formats.arrow.type_rules import get_class_category
from zmr.formats.base import BufferedRecordError, Sink, describe_value
from zmr.formats.file_sequence import FileSequence
from zmr.formats.parquet.file_writer import PLACEHOLDER_FIELD, ParquetPartWriter
from zmr.formats.streams import BATCH_BYTES
from zmr.serialization.arrow_values import MapItems

_ROW_GROUP_BYTES = 1 << 24
_MAX_BUFFERED_ROWS = 2048
_MAX_BUFFERED_ARRAYS = 1 << 15
"""Each array has about 1 KB of overhead, which `nbytes` does not count."""
_MAX_SHORT_LENGTH = 256
"""`_MAX_BUFFERED_ROWS` bounds the total size of strings up to this length."""
_BYTES_PER_ITEM = 8
_FIXED_SIZE_TYPES = frozenset({*ARROW_TYPES, type(None)}) - {str, bytes}


class _ValueCopier:
    _variable_bytes = 0

    def _copy_value(self, value: Any) -> Any:
        """Add the size of `value` to `_variable_bytes`, and return a deep copy in which sequences are tuples."""
        if type(value) in _FIXED_SIZE_TYPES:
            return value
        if type(value) is str or type(value) is bytes:
            self._variable_bytes += len(value)
            return value
        if type(value) is list or type(value) is tuple:
            return self._copy_sequence(value)
        if isinstance(value, MapItems):
            items = copy.copy(value)
            items[:] = map(self._copy_value, value)
            return items
        if type(value) is dict or isinstance(value, Mapping):
            return {key: self._copy_value(item) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
            return self._copy_sequence(value)
        if get_class_category(value.__class__) is None:
            from zmr.serialization.value_types import simplify_value

            if (simplified := simplify_value(value)) is not value:
                return self._copy_value(simplified)
        self._variable_bytes += getattr(value, "nbytes", 0) or sys.getsizeof(value)
        return copy.copy(value)

    def _copy_sequence(self, items: Sequence[Any]) -> tuple[Any, ...]:
        self._variable_bytes += _BYTES_PER_ITEM * len(items)
        item_types = set(map(type, items))
        if item_types == {str}:
            self._variable_bytes += sum(map(len, items))
        elif not item_types <= _FIXED_SIZE_TYPES:
            return tuple(map(self._copy_value, items))
        return tuple(items)


class RowConverter(_ValueCopier):
    """Converts one record as `ParquetSink` does, without the fields in `omitted_names`."""

    def __init__(self, schema: pa.Schema | None, omitted_names: Sequence[str]) -> None:
        self._schema, self._omitted_names = schema, omitted_names

    def convert_record(self, record: Any) -> pa.Table:
        """Return a table of one row, or raise FatalError."""
        schema, fields = self._schema, {}
        if isinstance(record, Mapping):
            fields = {name: value for name, value in record.items() if name not in self._omitted_names}
        elif isinstance(record, tuple):  # The sink itself rejects a tuple of another length, and any other record.
            fields = dict(zip(schema.names if schema else get_tuple_column_names(record), record, strict=False))
        types = dict(zip(schema.names, schema.types, strict=True)) if schema else {}
        arrays = {name: make_array([self._copy_value(value)], name, types.get(name)) for name, value in fields.items()}
        return cast_table(pa.table(arrays), schema) if schema else pa.table(arrays)


class ParquetSink(Sink, _ValueCopier):
    """Writes one part. Without a declared `schema`, row groups are spilled until the inferred types are final."""

    def __init__(self, files: FileSequence, schema: pa.Schema | None, compression: str | None) -> None:
        self._compression = compression
        self._files = files
        self._is_declared = schema is not None
        self._schema = pa.schema([]) if schema is None else schema
        self._writer = None if schema is None else ParquetPartWriter(files, schema, compression)
        self._names: tuple[str, ...] = ()
        self._column_count = -1
        self._tuple_length = -1  # The length of a tuple that is known to match `_names`.
        self._get_row: Callable[[dict[str, Any]], tuple[Any, ...]] = tuple
        self._values: list[Any] = []  # In row-major order.
        self._max_buffered_values = 1
        self._variable_bytes = 0  # The approximate size of the strings and containers in `_values`.
        self._tables: list[pa.Table] = []
        self._buffered_bytes = 0
        self._spill_file: IO[bytes] | None = None
        self._spilled_sizes: list[int] = []

    def write_records(self, records: Iterable[Any]) -> None:
        """Write each dict or tuple in `records` as a row."""
        # The size of earlier rows sets the row limit. `_variable_bytes` detects rows that are much larger than those.
        values = self._values
        for record in records:
            try:
                if type(record) is dict and len(record) == self._column_count:
                    row = self._get_row(record)
                elif type(record) is tuple and len(record) == self._tuple_length:
                    row = record
                else:
                    row = self._convert_to_row(record)
            except KeyError:
                row = self._convert_to_row(record)
            for value in row:
                if type(value) is str:
                    if len(value) > _MAX_SHORT_LENGTH:
                        self._variable_bytes += len(value)
                elif type(value) not in _FIXED_SIZE_TYPES:
                    row = tuple([self._copy_value(item) for item in row])
                    break
            values += row
            if len(values) >= self._max_buffered_values or self._variable_bytes > BATCH_BYTES:
                self._flush_rows()

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Write the rows of `batch`."""
        self._flush_rows()
        self._add_table(pa.Table.from_batches([batch]).replace_schema_metadata())

    def write_rows(self, batch: pa.RecordBatch) -> bool:
        """Write `batch` with its types, unless a declared schema requires a check of each record."""
        if can_write := bool(batch.num_columns) and not self._is_declared:
            self.write_batch(batch)
        return can_write

    def close(self) -> None:
        """Write the spilled and buffered rows with the final schema, and stage the file."""
        self._flush_rows()
        if self._writer is None:
            self._writer = ParquetPartWriter(self._files, self._schema, self._compression)
        if self._spill_file:
            with self._spill_file as file:
                file.seek(0)
                for size in self._spilled_sizes:
                    self._writer.write_table(cast_table(pa.ipc.open_stream(file.read(size)).read_all(), self._schema))
        self._flush_row_group()
        self._writer.close()
        self.file_metadata = bytes(self._schema.serialize())

    def _convert_to_row(self, record: Any) -> tuple[Any, ...]:
        """Return the values of `record` in column order, adding any new columns."""
        if isinstance(record, Mapping):
            if not (record or self._names):
                self._set_column_names(tuple(self._schema.names[:1] or [PLACEHOLDER_FIELD.name]))
            if record.keys() - self._names:
                self._set_column_names(tuple(dict.fromkeys([*self._names, *record])))
            return tuple(map(record.get, self._names))
        if not (isinstance(record, tuple) and record):
            raise FatalError(f"a Parquet row must be a dict or a tuple, not {describe_value(record)}")
        names = tuple(self._schema.names if self._is_declared else get_tuple_column_names(record))
        if names != self._names:
            if len(names) != len(record) or (self._names and not self._is_declared):
                raise FatalError(f"{describe_value(record)} does not match the columns {list(self._names or names)}")
            self._set_column_names(names)
        if type(record) is tuple:
            self._tuple_length = len(names)
        return record

    def _set_column_names(self, names: tuple[str, ...]) -> None:
        self._flush_rows()
        self._names, self._tuple_length = names, -1
        if len(names) > 1:  # With one name, `itemgetter` does not return a tuple.
            self._column_count, self._get_row = len(names), itemgetter(*names)

    def _flush_rows(self) -> None:
        """Convert the buffered values to a table."""
        if not self._values:
            return
        types = dict(zip(self._schema.names, self._schema.types, strict=True)) if self._is_declared else {}
        columns = ((name, self._values[index :: len(self._names)]) for index, name in enumerate(self._names))
        try:
            table = pa.table({name: make_array(values, name, types.get(name)) for name, values in columns})
            rows_per_batch = BATCH_BYTES * len(table) // (table.get_total_buffer_size() + 1)
            self._max_buffered_values = len(self._names) * min(_MAX_BUFFERED_ROWS, 4 * len(table), rows_per_batch)
            self._values.clear()
            self._variable_bytes = 0
            self._add_table(table)
        except FatalError as error:
            raise BufferedRecordError(str(error)) from None

    def _add_table(self, table: pa.Table) -> None:
        if not self._is_declared:
            self._schema = widen_schema(self._schema, table.schema)
        self._tables.append(cast_table(table, self._schema))
        self._buffered_bytes += table.nbytes
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._flush_row_group()
        elif len(self._tables) * len(self._schema) > _MAX_BUFFERED_ARRAYS:
            tables = (cast_table(buffered, self._schema) for buffered in self._tables)
            self._tables = [pa.concat_tables(tables).combine_chunks()]

    def _flush_row_group(self) -> None:
        tables = [cast_table(table, self._schema) for table in self._tables if len(table)]
        self._tables, self._buffered_bytes = [], 0
        if not tables:
            return
        row_group = pa.concat_tables(tables)
        if self._writer is None:
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115
            self._spilled_sizes.append(spill_table(self._spill_file, row_group))
            return
        self._writer.write_table(row_group)
