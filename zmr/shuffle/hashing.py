"""Hashing and factorization of a column of encoded keys."""

from array import array
from itertools import starmap

import numpy as np
import pyarrow.compute as pc
from cityhash import CityHash64

from zmr.shuffle import arrow_buffers
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.integer_sort import find_group_starts, sort_by_high_bits

_MIN_SAMPLED_ROWS = 4096
_SAMPLING_INTERVAL = 32
_SLICE_BYTES = 1 << 15
_LONG_KEY_BYTES = 100
_SHORT_KEY_BYTES = 32
_SORTED_ROW_COUNTS = range(50_000, 2_000_000)
"""With fewer rows, Arrow's hash table fits in the CPU cache. With more, checksum collisions become likely."""


def hash_keys(keys: Array) -> NumpyArray:
    """Return the CityHash64 of each key. If duplicates are frequent, hash each distinct key once."""
    if _estimate_distinct_fraction(keys) > 0.55:
        return _hash_each_key(keys)  # Deduplication would cost more than it saves.
    encoded = pc.dictionary_encode(keys)
    return _hash_each_key(encoded.dictionary).take(arrow_buffers.to_numpy(encoded.indices))


def factorize_keys(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    """Return each row's group id and each group's first row index. The order of the groups is deterministic."""
    if len(keys) in _SORTED_ROW_COUNTS and arrow_buffers.get_lengths(keys).max() < _SHORT_KEY_BYTES:
        return _factorize_by_sorting(keys)
    has_long_keys = keys.nbytes > max(_SLICE_BYTES, len(keys) * _LONG_KEY_BYTES)
    if has_long_keys and _estimate_distinct_fraction(keys) > 1 / 3:
        # Arrow's hash table holds up to three copies of each distinct key, so group by hash and check for collisions.
        group_ids, first_indices = _factorize_array(arrow_buffers.from_numpy(_hash_each_key(keys)))
        mismatches = (
            pc.not_equal(keys[rows], arrow_buffers.take_rows(keys, first_indices[group_ids[rows]])).true_count
            for rows in _list_slices(keys)
        )
        if len(first_indices) == len(keys) or not any(mismatches):
            return group_ids, first_indices
    return _factorize_array(keys)


def _factorize_by_sorting(keys: Array) -> tuple[NumpyArray, NumpyArray]:
    """Group short keys by sorting their checksums, which avoids the cache misses of a large hash table."""
    words = _pad_keys(keys)
    checksums = np.zeros(len(keys), np.uint64)
    for column in words.T:
        checksums ^= checksums >> 32
        checksums += column
        checksums *= np.uint64(0x9E3779B97F4A7C15)  # Multiplication moves the differences to the high bits.
    order, is_boundary = sort_by_high_bits(checksums)
    starts = find_group_starts(is_boundary)
    first_indices, group_ids = order[starts[:-1]], np.empty_like(order)
    group_ids[order] = np.arange(len(first_indices)).repeat(np.diff(starts))
    has_collision = not np.array_equal(words.take(first_indices, axis=0).take(group_ids, axis=0), words)
    return _factorize_array(keys) if has_collision else (group_ids, first_indices)


def _pad_keys(keys: Array) -> NumpyArray:
    """Return one row of 64-bit words per key: its bytes, then zeros, then its length in the last byte."""
    lengths, (offsets, data) = arrow_buffers.get_lengths(keys), arrow_buffers.get_binary_buffers(keys)
    row_bytes = (int(lengths.max()) // 8 + 1) * 8
    rows = arrow_buffers.make_sliding_view(data, f"V{row_bytes}")[offsets[:-1]].view(np.uint8).reshape(-1, row_bytes)
    rows &= (np.tri(row_bytes, row_bytes, -1, np.uint8) * 0xFF).take(lengths, axis=0)
    rows[:, -1] = lengths
    return rows.view(np.uint64)


def _factorize_array(column: Array) -> tuple[NumpyArray, NumpyArray]:
    encoded = pc.dictionary_encode(column)
    group_ids = arrow_buffers.to_numpy(encoded.indices)
    first_indices = np.full(len(encoded.dictionary), len(column))
    np.minimum.at(first_indices, group_ids, np.arange(len(column)))
    return group_ids, first_indices


def _hash_each_key(keys: Array) -> NumpyArray:
    hashes = array("L")  # It converts 64-bit integers faster than `np.fromiter` does.
    for rows in _list_slices(keys):
        hashes.fromlist(list(map(CityHash64, arrow_buffers.to_objects(keys[rows]))))
    return np.frombuffer(hashes, np.uint64)


def _list_slices(keys: Array) -> list[slice]:
    """Divide the rows into slices of about `_SLICE_BYTES`, which bounds the size of temporary copies."""
    offsets = arrow_buffers.get_offsets(keys).astype(np.int64)
    return list(starmap(slice, arrow_buffers.iter_bounded_ranges(offsets, _SLICE_BYTES)))


def _estimate_distinct_fraction(keys: Array) -> float:
    """Return the fraction of a sample's bytes that are in unique keys, an approximate upper bound for the column."""
    if len(keys) <= _MIN_SAMPLED_ROWS:
        return 1.0
    sample = arrow_buffers.sample_rows(keys, len(keys) // _SAMPLING_INTERVAL)
    group_ids, first_indices = _factorize_array(sample)
    sizes = arrow_buffers.estimate_row_sizes(sample)
    return float(sizes[first_indices[np.bincount(group_ids) == 1]].sum() / sizes.sum())
