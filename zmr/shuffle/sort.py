"""Stable in-memory sorts of encoded keys. They sort integer prefixes in NumPy, which is faster than sorting strings."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.shuffle import arrow_buffers
from zmr.shuffle.arrow_buffers import Array, NumpyArray, take_rows, to_numpy
from zmr.shuffle.hashing import factorize_keys
from zmr.shuffle.integer_sort import find_group_starts, sort_by_high_bits
from zmr.shuffle.pair_batch import PairBatch

_MAX_COMPARISON_SORT_ROWS = 200
_MAX_COMMON_PREFIX_BYTES = 256
_MAX_COPIED_KEY_BYTES = 48
_MAX_SAMPLE_DUPLICATES = 8
"""If each key occurs twice, the sample has about 18 duplicates."""
_DENSE_RANK = pc.RankOptions(tiebreaker="dense")


@dataclass(frozen=True, slots=True)
class GroupedPairs:
    """Pairs, with a stable permutation that makes equal keys adjacent."""

    pairs: PairBatch
    order: NumpyArray
    starts: NumpyArray
    """The index in `order` of each group's first row, followed by the row count."""

    def estimate_row_sizes(self) -> NumpyArray:
        """Return the approximate size in bytes of each pair, permuted by `order`."""
        return self.pairs.estimate_row_sizes()[self.order]


def sort_pairs(batch: PairBatch) -> GroupedPairs:
    """Group the pairs of `batch` in ascending key order."""
    return GroupedPairs(batch, *sort_keys(batch.keys.data))


def sort_keys(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    """Return the `order` and `starts` of a `GroupedPairs` for encoded `keys`, in ascending key order."""
    if len(keys) > _MAX_COMPARISON_SORT_ROWS:
        if _is_sorted(keys[:_MAX_COMPARISON_SORT_ROWS]) and _is_sorted(keys):
            return np.arange(len(keys)), find_group_starts(to_numpy(pc.not_equal(keys[:-1], keys[1:])))
        duplicate_count, hot_key, has_distinct_prefixes = _sample_keys(keys)
        if hot_key is not None and (is_hot := pc.equal(keys, hot_key)).true_count > len(keys) // 2:
            return _sort_with_hot_key(keys, to_numpy(is_hot))
        if duplicate_count > _MAX_SAMPLE_DUPLICATES:
            if has_distinct_prefixes and keys.nbytes <= len(keys) * _MAX_COPIED_KEY_BYTES:
                return _sort_by_identifying_prefix(keys)
            return _sort_by_distinct_keys(keys)
    order, is_boundary = _sort_by_prefix(keys)
    return order, find_group_starts(is_boundary)


def sort_group_ids(group_ids: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """As `sort_keys`, for non-negative `group_ids` below 2**32."""
    order, is_boundary = sort_by_high_bits(group_ids.astype(np.uint64, copy=False) << 32)
    return order, find_group_starts(is_boundary)


def sort_within_groups(group_ids: NumpyArray, column: Array) -> NumpyArray:
    """Return the stable order of rows by ascending `group_ids`, then by `column`, which is flat and has no nulls."""

    def sort_by_comparison(indices: NumpyArray) -> NumpyArray:
        columns = [arrow_buffers.from_numpy(group_ids[indices]), take_rows(column, indices)]
        table = pa.RecordBatch.from_arrays(columns, ["group", "value"])
        return indices[to_numpy(pc.sort_indices(table, [("group", "ascending"), ("value", "ascending")]))]

    if column.type in (arrow_buffers.STRING, arrow_buffers.BINARY):
        prefixes = _extract_sort_prefixes(column)
    elif pa.types.is_integer(column.type):
        integers = to_numpy(column)
        prefixes = integers.astype(np.uint64) - integers.min().astype(np.uint64)
        prefixes <<= np.uint64(64 - max(1, int(prefixes.max()).bit_length()))
    else:
        return sort_by_comparison(np.arange(len(column)))
    group_bits = max(1, int(group_ids[-1]).bit_length())
    order, is_boundary = sort_by_high_bits(group_ids.astype(np.uint64) << 64 - group_bits | prefixes >> group_bits)
    ties = _find_ties(is_boundary)
    order[ties] = sort_by_comparison(order[ties])
    return order


def _find_ties(is_boundary: NumpyArray) -> NumpyArray:
    """Return the sorted positions of the rows that compare equal to an adjacent row."""
    padded = np.concatenate([[True], is_boundary, [True]])
    return np.flatnonzero(~(padded[1:] & padded[:-1]))


def _is_sorted(keys: Array) -> bool:
    return not pc.greater(keys[:-1], keys[1:]).true_count


def _sample_keys(keys: Array) -> tuple[int, pa.Scalar | None, bool]:
    """Return a sample's number of duplicates, its majority key if any, and whether its keys' prefixes all differ."""
    sample = arrow_buffers.sample_rows(keys, int(6 * len(keys) ** 0.5))
    group_ids, first_indices = factorize_keys(sample)
    counts = np.bincount(group_ids)
    majority_key = take_rows(sample, first_indices[[counts.argmax()]])[0] if counts.max() > len(sample) // 2 else None
    _, is_boundary = sort_by_high_bits(_extract_sort_prefixes(sample)[first_indices])
    return len(sample) - len(counts), majority_key, bool(is_boundary.all())


def _sort_by_identifying_prefix(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    """Sort repeated keys that rarely share a prefix with another key, such as keys that start with their hash."""
    order, is_boundary = sort_by_high_bits(_extract_sort_prefixes(keys))
    sorted_keys = take_rows(keys, order)
    is_collision = to_numpy(pc.not_equal(sorted_keys[:-1], sorted_keys[1:])) & ~is_boundary
    if is_collision.any():
        run_ids = np.concatenate([[0], np.cumsum(is_boundary)])
        has_collision = np.zeros(run_ids[-1] + 1, bool)
        has_collision[run_ids[1:][is_collision]] = True
        _resolve_ties(keys, order, is_boundary, np.flatnonzero(has_collision[run_ids]))
    return order, find_group_starts(is_boundary)


def _sort_by_distinct_keys(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    group_ids, first_indices = factorize_keys(keys)
    ranks = np.empty(len(first_indices), np.uint64)
    ranks[_sort_by_prefix(take_rows(keys, first_indices))[0]] = np.arange(len(ranks), dtype=np.uint64)
    return sort_group_ids(ranks[group_ids])


def _sort_with_hot_key(keys: Array, is_hot: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """Sort the other rows with one row of the hot key, then insert all rows of that key at its position."""
    hot_indices = np.flatnonzero(is_hot)
    indices = np.append(np.flatnonzero(~is_hot), hot_indices[0])
    order, starts = sort_keys(take_rows(keys, indices))
    hot_position = int(order.argmax())
    starts[starts > hot_position] += len(hot_indices) - 1
    return np.concatenate([indices[order[:hot_position]], hot_indices, indices[order[hot_position + 1 :]]]), starts


def _sort_by_rank(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    """A comparison sort. Ranks give the group boundaries, whereas comparing adjacent keys would need a copy of them."""
    return sort_by_high_bits(to_numpy(pc.rank(keys, options=_DENSE_RANK)) << 32)


def _sort_by_prefix(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    if len(keys) <= _MAX_COMPARISON_SORT_ROWS:
        return _sort_by_rank(keys)
    order, is_boundary = sort_by_high_bits(_extract_sort_prefixes(keys))
    ties = _find_ties(is_boundary)
    if len(ties):
        _resolve_ties(keys, order, is_boundary, ties)
    return order, is_boundary


def _resolve_ties(keys: Array, order: NumpyArray, is_boundary: NumpyArray, ties: NumpyArray) -> None:
    """Update `order` and `is_boundary` at the positions `ties`, which are entire runs of equal prefixes."""
    # Tied rows stay within their range of positions, so one sort resolves all ties.
    indices = order[ties]
    tie_order, is_boundary[ties[:-1]] = _sort_by_rank(take_rows(keys, indices))
    order[ties] = indices[tie_order]


def _extract_sort_prefixes(keys: Array) -> NumpyArray:
    """Return the first 64 bits of each key after the prefix that is common to all keys."""
    prefixes, byte_offset = arrow_buffers.KeyPrefixes(keys), 0
    max_offset = min(int(arrow_buffers.get_lengths(keys).max()), _MAX_COMMON_PREFIX_BYTES)
    while True:
        words = prefixes.read_words(byte_offset)
        common_bits = 64 - (int(words.min()) ^ int(words.max())).bit_length()
        if common_bits < 16 or byte_offset + 8 >= max_offset:
            words <<= np.uint64(common_bits % 64)
            return words
        byte_offset += common_bits // 8
