"""The `parquet` format, which is read by row group and written with one schema for all parts."""

import io
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import compress
from typing import Any, BinaryIO, Literal, get_args

import pyarrow as pa
import pyarrow.parquet as pq

from zmr.errors import FatalError, UsageError
from zmr.formats.archives.paths import is_archive_path
from zmr.formats.arrow.row_validation import RowValidator
from zmr.formats.arrow.schemas import deserialize_schema, widen_schema
from zmr.formats.arrow.type_rules import ARROW_ERRORS
from zmr.formats.base import Block, Part, Reader, Sink
from zmr.formats.blocks import ArrowBlock, RecordLocator
from zmr.formats.hive_partitioning import PartitionedFormat, add_partition_columns, get_partition_columns
from zmr.formats.parquet.file_writer import PLACEHOLDER_FIELD, ParquetFileWriter
from zmr.formats.parquet.projection import find_field_path, project_batch
from zmr.formats.parquet.reader import RowGroupReader
from zmr.formats.parquet.writer import ParquetSink, RowConverter
from zmr.formats.streams import open_file_range
from zmr.model.stages import FileRange
from zmr.task_context import current_task

ParquetCompression = Literal["zstd", "snappy", "gzip", "brotli", "lz4"]

_BLOCK_ROWS, _BATCH_ROWS = 2048, 65536
_BLOCK_VALUES, _BATCH_VALUES = 1 << 18, 1 << 21
"""A value takes about 100 bytes as a Python object in a dict, and about 8 in a batch."""


@dataclass(frozen=True, kw_only=True)
class Parquet(PartitionedFormat):
    """Reads each row as a dict, and writes dicts or tuples."""

    name = "parquet"
    is_columnar = True

    columns: Sequence[str] | None = None
    """For reading: the columns to decode, or fields of structs as in `user.name`. By default, all columns."""
    schema: pa.Schema | Mapping[str, Any] | None = None
    """For writing: the Arrow type of each column, as in `{"url": "string"}`. By default, types are inferred."""
    compression: ParquetCompression | None = "zstd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compression not in (None, *get_args(ParquetCompression)):
            choices = ", ".join(get_args(ParquetCompression))
            raise UsageError(f"Parquet's compression must be one of {choices}, not {self.compression!r}")
        validate_column_names(self.columns)
        try:
            self._get_file_schema()
        except ARROW_ERRORS as error:
            raise UsageError(f"schema must be a pyarrow schema, or a dict of types by column: {error}") from None

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the rows of the row groups that start in `file_range`."""
        partition_columns = get_partition_columns(file_range, self.columns)
        return add_partition_columns(
            iter_parquet_blocks(file_range, self.columns, partition_columns, arrow), partition_columns
        )

    def validate_files(self, files: Iterable[FileRange]) -> None:
        """Raise UsageError if one of `columns` is in none of the `files` that have rows, since it may be misspelled."""
        missing_names, example = set(self.columns or ()), ""
        for file_range in files if missing_names else ():
            if is_archive_path(file_range.path):  # The planner does not see its members.
                return
            missing_names -= get_partition_columns(file_range).keys()
            try:
                with _open_parquet_file(file_range) as (_, file):
                    schema, row_count = file.schema_arrow, file.metadata.num_rows
            except FatalError:  # The task that reads the file reports or skips it.
                continue
            missing_names = {name for name in missing_names if not find_field_path(schema, name, file_range.path)}
            if not missing_names:
                return
            if row_count and not example:
                example = f"{file_range.path} has the columns {schema.names}"
        if example:
            raise UsageError(f"no input file has the column {min(missing_names)!r}: {example}")

    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes `.parquet` files."""
        return ParquetSink(self._create_file_sequence(part), self._get_file_schema(), self.compression)

    def create_record_validator(self) -> Callable[[Any], None]:
        """Return a function that rejects a record with a value that its column cannot store."""
        return RowValidator(RowConverter(self._get_file_schema(), self.by_columns).convert_record).validate_record

    @property
    def may_rewrite_files(self) -> bool:
        """Whether the schema is inferred, so that parts may need to be cast to a common one."""
        return self.schema is None

    def merge_metadata(self, file_metadata: list[bytes]) -> bytes | None:
        """Return the serialized common schema of the parts, or None if `schema` is declared."""
        if self.schema is not None or not file_metadata:
            return None
        return bytes(reduce(widen_schema, map(deserialize_schema, dict.fromkeys(file_metadata))).serialize())

    def match_existing_file(self, file_metadata: list[bytes], reader: Reader, file_range: FileRange) -> bytes | None:
        """Return the serialized schema of `file_range` if the inferred one is narrower, as it is for only nulls."""
        metadata = self.merge_metadata(file_metadata)
        schema = self._get_file_schema() if metadata is None else deserialize_schema(metadata)
        with _open_parquet_file(file_range) as (_, file):
            existing_schema = file.schema_arrow
        if (stored_schema := _get_stored_schema(schema)) == existing_schema:
            return metadata
        with suppress(FatalError):
            if self.may_rewrite_files and widen_schema(existing_schema, stored_schema) == existing_schema:
                return bytes(existing_schema.serialize())
        existing_columns, columns = _format_schema(existing_schema), _format_schema(stored_schema)
        raise UsageError(f"{file_range.path} has the columns {existing_columns}, and the job writes {columns}")

    def rewrite_file(self, source: BinaryIO, target: BinaryIO, metadata: bytes) -> None:
        """Copy `source` to `target`, casting it to the serialized schema in `metadata`."""
        file = pq.ParquetFile(source, page_checksum_verification=True)
        with closing(ParquetFileWriter(target, deserialize_schema(metadata), self.compression)) as writer:
            for group_index in range(file.num_row_groups):
                writer.write_table(file.read_row_group(group_index, use_threads=False))

    def _get_file_schema(self) -> pa.Schema | None:
        """Return the declared schema without the partition columns."""
        if self.schema is None:
            return None
        schema = pa.schema(self.schema)
        fields = [field for field in schema if field.name not in self.by_columns]
        return pa.schema(fields or [PLACEHOLDER_FIELD], schema.metadata)


def _get_stored_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema that a file written with `schema` is read with. Parquet lacks some of Arrow's types."""
    stream = io.BytesIO()
    ParquetFileWriter(stream, schema, None).close()
    return pq.read_schema(stream)


def _format_schema(schema: pa.Schema) -> str:
    return f"({', '.join(f'{field.name}: {field.type}' for field in schema)})"


def validate_column_names(columns: Sequence[str] | None) -> None:
    """Raise UsageError unless `columns` is None or a sequence of names."""
    if isinstance(columns, str):
        raise UsageError(f"columns must be a list of names, as in [{columns!r}]")
    if not all(isinstance(name, str) for name in columns or ()):
        raise UsageError(f"columns must be a list of names, not {columns!r}")


def iter_parquet_blocks(
    file_range: FileRange, columns: Sequence[str] | None, partition_names: Container[str], arrow: bool
) -> Iterator[ArrowBlock]:
    """Yield `columns` of the row groups that start in `file_range`. A missing non-partition column is null."""
    max_rows, max_values = (_BATCH_ROWS, _BATCH_VALUES) if arrow else (_BLOCK_ROWS, _BLOCK_VALUES)
    path = file_range.path
    with _open_parquet_file(file_range) as (stream, file):
        schema = file.schema_arrow
        if columns is None and list(schema) == [PLACEHOLDER_FIELD]:
            columns = []
        paths = {name: find_field_path(schema, name, path) for name in columns or ()}
        paths = {name: field_path for name, field_path in paths.items() if field_path or name not in partition_names}
        reader = RowGroupReader(stream, file, None if columns is None else list(filter(None, paths.values())), path)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        offsets = [min(_get_row_group_offset(group), file_range.file_size - 1) for group in groups]
        is_in_range = [file_range.start <= offset < file_range.end for offset in offsets]
        total_row_count = sum(group.num_rows for group in compress(groups, is_in_range))
        group_end_row = read_row_count = 0
        for group_index, group in enumerate(groups):
            row_index, group_end_row = group_end_row, group_end_row + group.num_rows
            if group.num_rows and is_in_range[group_index]:
                for batch in reader.iter_batches(group_index, max_rows, max_values):
                    read_row_count += len(batch)
                    current_task.read_fraction = read_row_count / max(1, total_row_count)
                    yield ArrowBlock(project_batch(batch, paths) if paths else batch, RecordLocator(path, row_index))
                    row_index += len(batch)
                if row_index != group_end_row:
                    raise FatalError(f"{path} is corrupt: row group {group_index} is missing rows")


@contextmanager
def _open_parquet_file(file_range: FileRange) -> Iterator[tuple[BinaryIO, pq.ParquetFile]]:
    with open_file_range(file_range, decompress=False, read_ahead=False) as stream, _translate_errors(file_range.path):
        yield stream, pq.ParquetFile(stream)


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    """Raise FatalError instead of Arrow's errors for invalid data in the file at `path`."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow raises a plain OSError for invalid data, whereas a storage error has an errno or is a subclass.
        is_storage_error = isinstance(error, OSError) and (type(error) is not OSError or error.errno)
        if is_storage_error or isinstance(error, MemoryError):
            raise
        raise FatalError(f"{path} is truncated, corrupt or not Parquet: {error}") from None


def _get_row_group_offset(group: pq.RowGroupMetaData) -> int:
    if not group.num_columns:
        return 0
    column = group.column(0)
    # Some writers record an offset of 0 for an absent dictionary.
    dictionary_offset, data_offset = column.dictionary_page_offset or 0, max(column.data_page_offset, 0)
    return int(dictionary_offset if 0 < dictionary_offset < data_offset else data_offset)
