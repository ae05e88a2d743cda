"""Assigns each key to a partition: by hash, by range, or by a user function."""

import reprlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgpack
import numpy as np

from zmr.graph.stage import KeyOrder, StageSpec
from zmr.shuffle import arrow_buffers, key_codec, key_column
from zmr.shuffle.arrow_buffers import Array, KeyPrefixes, NumpyArray, take_rows, to_objects
from zmr.shuffle.hashing import factorize_keys, hash_keys
from zmr.shuffle.key_column import KeyColumn
from zmr.shuffle.key_order import PREFIX_BITS, read_prefixes
from zmr.shuffle.sort import sort_keys

_MIN_HOT_KEY_ROWS = 64

type Partitioner = Callable[[KeyColumn], NumpyArray]


def make_partitioner(stage: StageSpec, reducer_count: int, bounds: bytes | None) -> Partitioner:
    """Return a function that computes each key's partition index. `bounds` is a result of `choose_bounds`."""
    partition = stage.partitioner
    if reducer_count == 1:
        return partial(_partition_by_range, [])
    if stage.key_order in (KeyOrder.HASHED, KeyOrder.POSITION):
        return partial(_spread_hot_keys if stage.spreads_hot_keys else _partition_by_prefix, reducer_count)
    if callable(partition):
        return partial(_partition_by_function, partition, reducer_count)
    if partition == "hash":
        return partial(_partition_by_hash, reducer_count)
    if bounds is None:
        raise ValueError(f"partition={partition!r} requires bounds, but bounds is None")
    return partial(_partition_by_range, msgpack.unpackb(bounds))


def _partition_by_hash(reducer_count: int, keys: KeyColumn) -> NumpyArray:
    return hash_keys(keys.data) % np.uint64(reducer_count)


def _partition_by_prefix(reducer_count: int, keys: KeyColumn) -> NumpyArray:
    return read_prefixes(keys) * np.uint64(reducer_count) >> np.uint64(PREFIX_BITS)


def _spread_hot_keys(reducer_count: int, keys: KeyColumn) -> NumpyArray:
    """Partition by prefix, but divide a key that has more rows than an average partition between all partitions."""
    partitions = _partition_by_prefix(reducer_count, keys)
    max_rows = max(_MIN_HOT_KEY_ROWS, len(keys) // reducer_count)
    prefixes = read_prefixes(keys)
    is_overloaded = np.bincount(partitions.astype(np.intp), minlength=reducer_count) > max_rows
    candidates, counts = np.unique(prefixes[is_overloaded[partitions]], return_counts=True)
    for prefix in candidates[counts > max_rows]:
        rows = np.flatnonzero(prefixes == prefix)
        partitions[rows] = np.arange(len(rows)) * reducer_count // len(rows)
    return partitions


def _partition_by_function(function: Callable[[Any], Any], reducer_count: int, keys: KeyColumn) -> NumpyArray:
    group_ids, first_indices = factorize_keys(keys.data)
    partition_keys = []
    for key in keys.take_rows(first_indices).to_python():
        try:
            partition_keys.append(key_codec.validate_key(function(key)))
        except Exception as error:
            error.add_note(f"in the partition function, for key {reprlib.repr(key)}")
            raise
    return _partition_by_hash(reducer_count, key_column.from_python(partition_keys))[group_ids]


def _partition_by_range(bounds: list[bytes], keys: KeyColumn) -> NumpyArray:
    if not bounds:
        return np.zeros(len(keys), np.uint8)
    bound_prefixes = KeyPrefixes(arrow_buffers.from_bytes(bounds)).read_words()
    key_prefixes = KeyPrefixes(keys.data).read_words()
    partitions = bound_prefixes.searchsorted(key_prefixes)
    ties = np.flatnonzero(bound_prefixes.take(partitions, mode="clip") == key_prefixes)
    if len(ties):
        partitions[ties] = list(map(partial(bisect_right, bounds), to_objects(take_rows(keys.data, ties))))
    return partitions


def choose_bounds(columns: Sequence[Array], reducer_count: int) -> bytes:
    """Return the serialized lower bounds of all partitions except the first, from `columns` of sampled encoded keys."""
    if not any(map(len, columns)):
        return bytes(msgpack.packb([]))
    sample = arrow_buffers.concat_arrays(columns)
    order, starts = sort_keys(sample)
    counts = _cap_key_counts(np.diff(starts), reducer_count)
    midpoints = np.cumsum(counts) - counts / 2
    partitions = np.minimum(midpoints * reducer_count // counts.sum(), reducer_count - 1)
    first_groups = np.flatnonzero(np.diff(partitions)) + 1
    return bytes(msgpack.packb(to_objects(take_rows(sample, order[starts[first_groups]]))))


def _cap_key_counts(counts: NumpyArray, reducer_count: int) -> NumpyArray:
    """Cap each count at the size of one partition. A hot key fills only one, so the other keys get all the others."""
    largest_counts = np.sort(counts)[::-1][:reducer_count]
    remaining_rows = counts.sum() - np.cumsum(largest_counts) + largest_counts
    partition_sizes = remaining_rows / (reducer_count - np.arange(len(largest_counts)))
    valid_caps = partition_sizes[largest_counts <= partition_sizes]
    return np.asarray(np.minimum(counts, valid_caps[0] if len(valid_caps) else largest_counts[-1]))
