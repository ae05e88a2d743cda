"""Joins batches of left pairs with a stored right side, on columns. The outputs are in the order of the left pairs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count, repeat

import numpy as np
import pyarrow as pa

from zmr.formats.intermediate.key_index import FileFrame, KeyIndex, get_hash_bounds
from zmr.graph.operators import JoinType, Probe
from zmr.model.stages import StoredFile
from zmr.shuffle import arrow_buffers, value_column
from zmr.shuffle.arrow_buffers import NumpyArray, take_rows
from zmr.shuffle.hashing import factorize_keys
from zmr.shuffle.key_column import KeyColumn
from zmr.shuffle.key_order import compute_hash_prefixes, read_type_tags
from zmr.shuffle.pair_batch import PairBatch, concat_batches
from zmr.shuffle.sort import sort_group_ids

_MAX_OUTPUT_ROWS = 4096
_MAX_OUTPUT_BYTES = 1 << 20
_MAX_TABLE_FRAMES = 4


class _JoinTable:
    """The values of right pairs, grouped by key."""

    def __init__(self, batches: Sequence[PairBatch], join_type: JoinType, *, keeps_keys: bool = False) -> None:
        self.keys: KeyColumn | None = None
        self._group_ids: dict[bytes, int] = {}
        columns, starts = [], np.zeros(1, np.int64)
        if batches:
            batch = concat_batches(batches)
            group_ids, first_indices = factorize_keys(batch.keys.data)
            self._group_ids = dict(zip(arrow_buffers.to_objects(take_rows(batch.keys.data, first_indices)), count()))
            order, starts = sort_group_ids(group_ids)
            columns.append(take_rows(batch.values, order))
            self.keys = batch.keys.take_rows(order) if keeps_keys else None
        if join_type == "left" or not columns:  # The value for a key that has no match.
            columns.append(pa.nulls(1))
        self.values = value_column.concat_values(columns)
        self.value_sizes = arrow_buffers.estimate_row_sizes(self.values)
        self._starts, self._counts = starts, np.append(np.diff(starts), 0)

    def find_matches(self, keys: KeyColumn) -> tuple[NumpyArray, NumpyArray]:
        """Return the index of each key's first value, and its number of values."""
        group_ids = map(self._group_ids.get, arrow_buffers.to_objects(keys.data), repeat(len(self._group_ids)))
        indices = np.fromiter(group_ids, np.intp, len(keys))
        return self._starts[indices], self._counts[indices]


@lru_cache(maxsize=4)
def _load_broadcast_table(files: tuple[StoredFile, ...], join_type: JoinType, keeps_keys: bool) -> _JoinTable:
    """The cache serves the later tasks of this process."""
    index = KeyIndex(files)
    return _JoinTable(list(map(index.load_pairs, index.iter_all_frames())), join_type, keeps_keys=keeps_keys)


class Joiner:
    """Runs `probe` in one task. Unless `is_broadcast`, the right `files` and each left batch are in hash order."""

    def __init__(self, probe: Probe, files: Sequence[StoredFile], *, is_broadcast: bool) -> None:
        self._type, self._has_positions = probe.join.type, probe.has_positions or probe.is_reversed
        self._broadcast_table = (
            _load_broadcast_table(tuple(files), self._type, probe.is_reversed) if is_broadcast else None
        )
        self._index = KeyIndex(files)
        self._table_frames: list[FileFrame] = []
        self._table = _JoinTable([], self._type)

    def join_batch(self, left: PairBatch) -> Iterator[PairBatch]:
        """Yield the outputs for `left`, in batches of bounded size."""
        if self._broadcast_table:
            yield from self._join_with_table(left, self._broadcast_table)
            return
        hashes = compute_hash_prefixes(left.keys)
        frames = self._index.find_frames(hashes)
        first_hashes, last_hashes = get_hash_bounds([frame for _, frame in frames])
        first_frames, end_frames = last_hashes.searchsorted(hashes), first_hashes.searchsorted(hashes, "right")
        start = 0
        while start < len(left):
            end = int(end_frames.searchsorted(first_frames[start] + _MAX_TABLE_FRAMES, "right"))
            if end > start:
                table = self._load_table(frames[first_frames[start] : end_frames[end - 1]])
                yield from self._join_with_table(left[start:end], table)
            else:
                end = int(hashes.searchsorted(hashes[start], "right"))
                yield from self._join_with_hot_key(left[start:end], frames[first_frames[start] : end_frames[start]])
            start = end

    def _load_table(self, frames: list[FileFrame]) -> _JoinTable:
        if frames != self._table_frames:
            self._table_frames, self._table = frames, _JoinTable(list(map(self._index.load_pairs, frames)), self._type)
        return self._table

    def _join_with_table(self, left: PairBatch, table: _JoinTable) -> Iterator[PairBatch]:
        starts, counts = table.find_matches(left.keys)
        if self._type in ("semi", "anti"):
            return self._select_rows(left, counts > 0)
        return self._combine_rows(left, table, starts, np.maximum(counts, 1) if self._type == "left" else counts)

    def _join_with_hot_key(self, left: PairBatch, frames: list[FileFrame]) -> Iterator[PairBatch]:
        """Join rows of one hash, whose right values may exceed memory, with one frame at a time."""
        has_match = np.zeros(len(left), bool)
        for frame in frames:
            has_match |= self._load_table([frame]).find_matches(left.keys)[1] > 0
            if has_match.all():
                break
        if self._type in ("semi", "anti"):
            yield from self._select_rows(left, has_match)
            return
        for index in range(len(left)):
            row = left[index : index + 1]
            if not has_match[index]:
                yield from self._join_with_table(row, self._load_table([]))
                continue
            for table in (self._load_table([frame]) for frame in frames):
                yield from self._combine_rows(row, table, *table.find_matches(row.keys))

    def _select_rows(self, left: PairBatch, has_match: NumpyArray) -> Iterator[PairBatch]:
        indices = np.flatnonzero(has_match if self._type == "semi" else ~has_match)
        if len(indices):
            yield self._build_output(left.take_rows(indices))

    def _combine_rows(
        self, left: PairBatch, table: _JoinTable, starts: NumpyArray, counts: NumpyArray
    ) -> Iterator[PairBatch]:
        """Pair row i of `left` with the `counts[i]` values of `table` from `starts[i]`."""
        offsets, left_sizes = arrow_buffers.compute_offsets(counts), left.estimate_row_sizes()
        for first_row in range(0, int(offsets[-1]), _MAX_OUTPUT_ROWS):
            rows = np.arange(first_row, min(first_row + _MAX_OUTPUT_ROWS, offsets[-1]))
            left_rows = offsets.searchsorted(rows, "right") - 1
            right_rows = starts[left_rows] + rows - offsets[left_rows]
            sizes = arrow_buffers.compute_offsets(left_sizes[left_rows] + table.value_sizes[right_rows])
            for start, end in arrow_buffers.iter_bounded_ranges(sizes, _MAX_OUTPUT_BYTES):
                right_values = take_rows(table.values, right_rows[start:end])
                if table.keys:  # The table is the user's left side, whose key may be 1.0 where the other has 1.
                    table_rows = PairBatch(table.keys.take_rows(right_rows[start:end]), right_values)
                    yield self._build_output(table_rows, take_rows(left.values, left_rows[start:end]))
                else:
                    yield self._build_output(left.take_rows(left_rows[start:end]), right_values)

    def _build_output(self, left: PairBatch, *right_values: pa.Array) -> PairBatch:
        positions, values = value_column.get_tuple_fields(left.values) if self._has_positions else (None, left.values)
        if right_values:
            values = value_column.make_tuple_column([values, *right_values])
        if positions is None:
            return PairBatch(left.keys, values)
        keys = KeyColumn(left.keys.data, read_type_tags(positions))
        return PairBatch(KeyColumn(positions), value_column.make_tuple_column([keys.to_value_column(), values]))


def list_key_types(files: Iterable[StoredFile]) -> set[str]:
    """Return the type names of the keys in `files`."""
    return {name for file in files for name in file.contents.key_types}
