"""Decoding of Parquet row groups in bounded memory, with exact INT96 timestamps."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zmr.errors import FatalError
from zmr.formats.arrow.schemas import spill_table
from zmr.formats.parquet.projection import FieldPath
from zmr.formats.streams import BATCH_BYTES
from zmr.serialization.arrow_values import iter_leaf_arrays

_MAX_READ_BUFFER_BYTES = 1 << 20
_TOTAL_READ_BUFFER_BYTES = 1 << 24
_TYPICAL_PAGE_BYTES = 1 << 20
_MAX_DECODER_BYTES = 160 << 20
"""A row group whose column decoders need more than this in total is decoded in several passes."""
_PASS_DECODER_BYTES = 1 << 25
_MAX_EXPANDED_BYTES = 1 << 23
"""The limit on one read if every value in it is the longest of its column."""
_SCAN_ROWS = 256


type _Chunks = dict[int, pq.ColumnChunkMetaData]


class RowGroupReader:
    """Reads the fields of a Parquet file at the paths `columns`, or all of them if `columns` is None."""

    def __init__(self, stream: BinaryIO, file: pq.ParquetFile, columns: Sequence[FieldPath] | None, path: str) -> None:
        self._stream = stream
        self._metadata = file.metadata
        self._path = path
        selected_paths = set(columns or ())
        # The Parquet type of each leaf column, by top-level column and leaf index.
        leaves: dict[str, dict[int, pq.ColumnSchema]] = {}
        for index, column_path in enumerate(file.reader.column_paths):
            if columns is None or not selected_paths.isdisjoint(accumulate((name,) for name in column_path)):
                leaves.setdefault(column_path[0], {})[index] = file.schema.column(index)
        for name, count in Counter(file.schema_arrow.names).items():
            if count > 1 and name in leaves:
                raise FatalError(f"{path} has more than one column named {name!r}")
        self._leaves = leaves
        selected = {index: leaf for column in self._leaves.values() for index, leaf in column.items()}
        int96_indexes = {index for index, leaf in selected.items() if leaf.physical_type == "INT96"}
        self._int96_columns = {name for name, column in self._leaves.items() if int96_indexes.intersection(column)}
        self._value_widths = {index: max(leaf.length, 4) for index, leaf in selected.items()}
        self._string_indexes = [index for index, leaf in selected.items() if leaf.physical_type == "BYTE_ARRAY"]
        self._buffer_size = min(_MAX_READ_BUFFER_BYTES, _TOTAL_READ_BUFFER_BYTES // max(len(selected), 1))
        self._microsecond_reader = self._open_reader(coerce_int96_timestamp_unit="us")
        self._nanosecond_reader = self._open_reader() if self._int96_columns else None

    def iter_batches(self, group_index: int, max_rows: int, max_values: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a row group in batches of about `BATCH_BYTES`, within `max_rows` and `max_values`."""
        group = self._metadata.row_group(group_index)
        chunks = {index: group.column(index) for index in self._value_widths}
        value_count = decoded_bytes = stored_bytes = 0
        for index, chunk in chunks.items():
            value_count += chunk.num_values
            stored_bytes += chunk.total_uncompressed_size
            decoded_bytes += max(chunk.total_uncompressed_size, chunk.num_values * self._value_widths[index])
        batch_rows = min(
            max_rows,
            max_values * group.num_rows // max(value_count, 1),
            BATCH_BYTES * group.num_rows // max(decoded_bytes, 1),
        )
        expanded_bytes = self._estimate_expanded_bytes(group_index, chunks, max(1, min(batch_rows, _SCAN_ROWS)))
        read_rows = max(1, min(batch_rows, _MAX_EXPANDED_BYTES * group.num_rows // max(expanded_bytes, 1)))
        # Decoders retain at most twice the stored bytes, so most row groups need no estimate.
        column_groups = self._group_columns(chunks) if 2 * stored_bytes > _MAX_DECODER_BYTES else []
        if len(column_groups) > 1:
            batches = self._decode_in_passes(group_index, column_groups, read_rows)
        else:
            batches = self._decode_columns(group_index, list(self._leaves), read_rows)
        return _coalesce_batches(batches, batch_rows) if read_rows < batch_rows else batches

    def _open_reader(self, **options: Any) -> pq.ParquetReader:
        """Return the low-level reader, which selects columns by index, since a name with a dot is ambiguous."""
        options |= {"buffer_size": self._buffer_size, "pre_buffer": False, "page_checksum_verification": True}
        return pq.ParquetFile(self._stream, metadata=self._metadata, **options).reader

    def _estimate_expanded_bytes(self, group_index: int, chunks: _Chunks, scan_rows: int) -> int:
        """Return the size of the dictionary- and prefix-encoded strings if each were the longest in its column.

        The metadata does not record how far these encodings expand. The result is 0 if it cannot exceed the limit.
        """
        # No string is longer than its column chunk.
        string_chunks = [chunks[index] for index in self._string_indexes]
        if sum(chunk.num_values * chunk.total_uncompressed_size for chunk in string_chunks) <= _MAX_EXPANDED_BYTES:
            return 0
        prefix_indexes = [index for index in self._string_indexes if "DELTA_BYTE_ARRAY" in chunks[index].encodings]
        dictionary_indexes = [index for index in self._string_indexes if _has_dictionary(chunks[index])]
        # Arrow cannot read a prefix-encoded column as a dictionary.
        reader = self._open_reader(read_dictionary=list(set(dictionary_indexes).difference(prefix_indexes)))
        total_bytes = 0
        for index in {*dictionary_indexes, *prefix_indexes}:
            batches = reader.iter_batches(scan_rows, [group_index], [index], use_threads=False)
            total_bytes += chunks[index].num_values * _find_max_length(batches)
        return total_bytes

    def _group_columns(self, chunks: _Chunks) -> list[list[str]]:
        """Return the names of the columns to decode in each pass."""
        leaf_sizes = {index: _estimate_decoder_bytes(chunk) for index, chunk in chunks.items()}
        sizes = {name: sum(leaf_sizes[index] for index in leaves) for name, leaves in self._leaves.items()}
        if sum(sizes.values()) <= _MAX_DECODER_BYTES:
            return [list(sizes)]
        groups: list[list[str]] = []
        group_bytes = 0
        for name, size in sizes.items():
            if not groups or group_bytes + size > _PASS_DECODER_BYTES:
                groups.append([])
                group_bytes = 0
            groups[-1].append(name)
            group_bytes += size
        return groups

    def _decode_columns(self, group_index: int, names: Sequence[str], row_count: int) -> Iterator[pa.RecordBatch]:
        def read_columns(reader: pq.ParquetReader, selected: Iterable[str]) -> Any:
            indexes = [index for name in selected for index in self._leaves[name]]
            return reader.iter_batches(row_count, [group_index], indexes, use_threads=False)

        batches = read_columns(self._microsecond_reader, names)
        if not (int96_names := [name for name in names if name in self._int96_columns]):
            yield from batches
            return
        for batch, nanosecond_batch in zip(batches, read_columns(self._nanosecond_reader, int96_names), strict=True):
            for name in int96_names:
                column = _select_exact_timestamps(batch[name], nanosecond_batch[name], f"{self._path}, column {name!r}")
                batch = batch.set_column(batch.schema.get_field_index(name), name, column)
            yield batch

    def _decode_in_passes(self, group_index: int, passes: list[list[str]], row_count: int) -> Iterator[pa.RecordBatch]:
        """Decode the columns of each of `passes` into a temporary file, and then join their batches column-wise."""
        with tempfile.TemporaryFile() as spill_file:
            ranges_by_pass = []
            for names in passes:
                batches = self._decode_columns(group_index, names, row_count)
                ranges_by_pass.append([(spill_file.tell(), spill_table(spill_file, batch)) for batch in batches])
            for batch_ranges in zip(*ranges_by_pass, strict=True):
                fields, columns = [], []
                for start, size in batch_ranges:
                    spill_file.seek(start)
                    batch = pa.ipc.open_stream(spill_file.read(size)).read_next_batch()
                    fields += batch.schema
                    columns += batch.columns
                yield pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def _has_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return "RLE_DICTIONARY" in chunk.encodings or "PLAIN_DICTIONARY" in chunk.encodings


def _estimate_decoder_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Return the memory of a decoder, which retains one page, and the dictionary as stored and as decoded."""
    stored_bytes: int = chunk.total_uncompressed_size
    dictionary_bytes = 0
    if _has_dictionary(chunk) and chunk.dictionary_page_offset:
        compressed_bytes = max(chunk.data_page_offset - chunk.dictionary_page_offset, 0)
        dictionary_bytes = min(stored_bytes, compressed_bytes * stored_bytes // max(chunk.total_compressed_size, 1))
    return min(stored_bytes - dictionary_bytes, _TYPICAL_PAGE_BYTES) + 2 * dictionary_bytes


def _find_max_length(batches: Iterable[pa.RecordBatch]) -> int:
    """Return the length of the longest string in one leaf column. With a dictionary, read only the dictionary."""
    max_length = 0
    for batch in batches:
        (leaf,) = iter_leaf_arrays(batch.column(0))
        if pa.types.is_decimal(leaf.type):
            return int(leaf.type.byte_width)
        is_dictionary = pa.types.is_dictionary(leaf.type)
        strings = (leaf.dictionary if is_dictionary else leaf).cast(pa.large_binary())
        max_length = max(max_length, pc.max(pc.binary_length(strings)).as_py() or 0)
        if is_dictionary and len(strings):
            break
    return max_length


def _coalesce_batches(batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[pa.RecordBatch]:
    """Concatenate small batches, so that one long value in a dictionary does not shrink every batch."""
    pending: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for batch in batches:
        batch_bytes = batch.get_total_buffer_size()
        is_full = row_count + len(batch) > max_rows or byte_count + batch_bytes > BATCH_BYTES
        if pending and (is_full or batch.schema != pending[0].schema):
            yield pending[0] if len(pending) == 1 else pa.concat_batches(pending)
            pending, row_count, byte_count = [], 0, 0
        pending.append(batch)
        row_count += len(batch)
        byte_count += batch_bytes
    if pending:
        yield pa.concat_batches(pending)


def _select_exact_timestamps(microseconds: pa.Array, nanoseconds: pa.Array, location: str) -> pa.Array:
    """Return whichever decoding of an INT96 column is exact, preferring `microseconds`.

    Arrow checks neither: microseconds truncate, and nanoseconds wrap around outside the years 1677 to 2262.
    """
    truncated = overflowed = None
    for coarse, fine in zip(iter_leaf_arrays(microseconds), iter_leaf_arrays(nanoseconds), strict=True):
        if coarse.type == fine.type:
            continue
        coarse_ticks, fine_ticks = (leaf.drop_null().view(pa.int64()).to_numpy() for leaf in (coarse, fine))
        # The product wraps around as Arrow's does, so only a remainder makes the two differ.
        if (has_remainder := coarse_ticks * 1000 != fine_ticks).any():
            truncated = np.datetime64(int(coarse_ticks[has_remainder][0]), "us")
        if (has_overflowed := fine_ticks // 1000 != coarse_ticks).any():
            overflowed = np.datetime64(int(coarse_ticks[has_overflowed][0]), "us")
    if truncated is None:
        return microseconds
    if overflowed is None:
        return nanoseconds
    conflict = f"the nanoseconds after {truncated} and the year of {overflowed}"
    raise FatalError(f"{location}: no Arrow timestamp represents both {conflict}. Omit the column with columns=")
