"""Writes tables of one schema to Parquet files that other engines can read."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zmr.errors import FatalError
from zmr.formats.arrow.schemas import cast_table
from zmr.formats.arrow.type_rules import get_type_category
from zmr.formats.file_sequence import FileSequence
from zmr.serialization.arrow_values import EMPTY_DICT_TYPE, iter_leaf_arrays, replace_types

PLACEHOLDER_FIELD = pa.field("_empty", pa.null())
"""The only column of a file whose rows have no fields. Other engines reject a file without columns."""

_WRITER_OPTIONS = {"write_page_checksum": True, "dictionary_pagesize_limit": 1 << 17}
"""Arrow's default dictionary limit suits much larger row groups, and wastes time on columns of distinct values."""
_MIN_FREE_FRACTION = 1 / 8
"""A file with less free space is complete, since further row groups would be too small."""
_CHUNK_METADATA_BYTES = 160
_MAX_STATISTICS_BYTES = 4096
_ENCODING_OVERHEAD = 1.3
"""A column of distinct values is stored as a dictionary and its indexes."""


class ParquetFileWriter:
    """Writes one file to `stream`, in the nearest schema to `schema` that Parquet supports."""

    def __init__(self, stream: Any, schema: pa.Schema, compression: str | None) -> None:
        fields = [field.with_type(replace_types(field.type, _get_stored_type)) for field in schema]
        fields = [field for field in fields if field != PLACEHOLDER_FIELD] or [PLACEHOLDER_FIELD]
        self._schema = pa.schema(fields, schema.metadata)
        try:
            self._writer = pq.ParquetWriter(stream, self._schema, compression=compression or "none", **_WRITER_OPTIONS)
        except pa.ArrowNotImplementedError as error:
            raise FatalError(f"Parquet cannot store these columns: {error}") from None

    def write_table(self, table: pa.Table) -> None:
        """Cast `table` to the file's schema, and write it as a row group."""
        if PLACEHOLDER_FIELD.name not in self._schema.names and PLACEHOLDER_FIELD.name in table.schema.names:
            table = table.drop_columns(PLACEHOLDER_FIELD.name)
        try:
            self._writer.write_table(cast_table(table, self._schema))
        except pa.ArrowInvalid as error:
            raise FatalError(f"the rows do not match the schema: {error}") from None

    def close(self) -> None:
        """Write the footer."""
        self._writer.close()


def _get_stored_type(arrow_type: pa.DataType) -> pa.DataType:
    return EMPTY_DICT_TYPE if pa.types.is_struct(arrow_type) and not arrow_type.num_fields else arrow_type


class ParquetPartWriter:
    """Writes a part as one file, or as several of at most `files.max_bytes`."""

    _has_rows: bool

    def __init__(self, files: FileSequence, schema: pa.Schema, compression: str | None) -> None:
        self._files, self._schema, self._compression = files, schema, compression
        self._open_file()

    def write_table(self, table: pa.Table) -> None:
        """Write `table` as one row group, or as several if it does not fit in the current file."""
        if (max_bytes := self._files.max_bytes) is None:
            return self._writer.write_table(table)
        # A slice of a dictionary column would count the entire dictionary.
        table = cast_table(table, pa.schema([_decode_dictionaries(field) for field in table.schema]))
        while len(table):
            free_bytes = max_bytes - self._file.tell() - self._footer_bytes
            row_count = len(table)
            while row_count and (size_bytes := _estimate_stored_bytes(table[:row_count])) > free_bytes:
                row_count = min(row_count * 7 // 8, max(row_count * free_bytes // size_bytes, row_count // 16))
            is_nearly_full = row_count < len(table) and free_bytes < max_bytes * _MIN_FREE_FRACTION
            if self._has_rows and (is_nearly_full or not row_count):
                self.close()
                self._open_file()
                continue
            row_group, table = table[: row_count or 1], table[row_count or 1 :]
            self._writer.write_table(row_group)
            self._footer_bytes += _estimate_metadata_bytes(row_group)
            self._has_rows = True
        return None

    def close(self) -> None:
        """Write the footer, and stage the current file."""
        self._writer.close()
        self._file.finish_file()

    def _open_file(self) -> None:
        self._file = self._files.create_file(".parquet")
        self._writer = ParquetFileWriter(self._file, self._schema, self._compression)
        self._footer_bytes = 2 * self._schema.serialize().size  # It is stored in both Arrow's and Parquet's form.
        self._has_rows = False


def _decode_dictionaries(field: pa.Field) -> pa.Field:
    return field.with_type(
        replace_types(field.type, lambda item: item.value_type if pa.types.is_dictionary(item) else item)
    )


def _estimate_stored_bytes(table: pa.Table) -> int:
    """Return an upper estimate of the size of a row group. Page headers repeat the statistics of the footer."""
    # Parquet stores narrow integers in 4 bytes.
    data_bytes = sum(max(column.nbytes, 4 * len(column)) for column in table.columns)
    return int(data_bytes * _ENCODING_OVERHEAD) + 2 * _estimate_metadata_bytes(table)


def _estimate_metadata_bytes(table: pa.Table) -> int:
    """Return an upper estimate of a row group's entry in the footer, which has each column's extreme values."""
    size_bytes = 0
    for column in table.columns:
        for leaf in iter_leaf_arrays(column.combine_chunks()):
            is_text = get_type_category(leaf.type) in ("string", "binary")
            value_bytes = (pc.max(pc.binary_length(leaf.cast(pa.large_binary()))).as_py() or 0) if is_text else 16
            size_bytes += _CHUNK_METADATA_BYTES + 2 * min(value_bytes, _MAX_STATISTICS_BYTES)
    return size_bytes
