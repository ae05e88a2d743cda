"""Rewrites encoded keys so that their ascending byte order is a stage's `KeyOrder`. Sorting knows no other order."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from zmr.graph.stage import KeyOrder
from zmr.shuffle import arrow_buffers
from zmr.shuffle.arrow_buffers import Array, NumpyArray
from zmr.shuffle.hashing import hash_keys
from zmr.shuffle.key_codec import BYTES_TAG
from zmr.shuffle.key_column import KeyColumn

PREFIX_BITS = 32
_PREFIX_BYTES = PREFIX_BITS // 8
_ESCAPED_ZERO, _TERMINATOR = b"\0\xff", b"\0\0"
_POSITION_DTYPE = np.dtype([("prefix", ">u4"), ("tag", "u1"), ("index", ">u8")])


def compute_hash_prefixes(keys: KeyColumn) -> NumpyArray:
    """Return the part of each key's hash that determines its position in `KeyOrder.HASHED`."""
    return hash_keys(keys.data) >> np.uint64(64 - PREFIX_BITS)


def read_prefixes(keys: KeyColumn) -> NumpyArray:
    """Return the prefix of each key that is in `KeyOrder.HASHED` or `KeyOrder.POSITION`."""
    return arrow_buffers.KeyPrefixes(keys.data).read_words() >> np.uint64(64 - PREFIX_BITS)


def compute_first_prefix(partition: int, partition_count: int) -> int:
    """Return the lowest prefix in `partition`."""
    return ((partition << PREFIX_BITS) + partition_count - 1) // partition_count


def make_positions(split_index: int, split_count: int, record_indexes: range, type_tags: Array | None = None) -> Array:
    """Return keys in `KeyOrder.POSITION`. With `split_count` partitions, each split becomes one partition.

    Each ends with the `type_tags` of its record's key, since a shuffle retains only those of the first equal key.
    """
    positions = np.empty(len(record_indexes), _POSITION_DTYPE)
    positions["prefix"], positions["tag"] = compute_first_prefix(split_index, split_count), BYTES_TAG
    positions["index"] = np.arange(record_indexes.start, record_indexes.stop)
    column = _to_binary_array(positions)
    return column if type_tags is None else arrow_buffers.join_rowwise(column, type_tags)


def read_type_tags(positions: Array) -> Array | None:
    """Return the `type_tags` of `make_positions`."""
    if arrow_buffers.get_lengths(positions).max() == _POSITION_DTYPE.itemsize:
        return None
    return pc.binary_replace_slice(positions, 0, _POSITION_DTYPE.itemsize, b"")


def apply_order(keys: KeyColumn, order: KeyOrder) -> KeyColumn:
    """Return `keys` rewritten for `order`."""
    if order is KeyOrder.HASHED:
        return replace(keys, data=_prepend_prefixes(keys.data, compute_hash_prefixes(keys)))
    if order is KeyOrder.DESCENDING:
        # Inverting the bytes reverses the order only if no key is a prefix of another.
        escaped = pc.replace_substring(keys.data, b"\0", _ESCAPED_ZERO)
        return replace(keys, data=_invert_bytes(arrow_buffers.join_rowwise(escaped, _TERMINATOR)))
    return keys


def restore_keys(keys: KeyColumn, order: KeyOrder) -> KeyColumn:
    """Undo `apply_order`."""
    if order is KeyOrder.ASCENDING:
        return keys
    if order is KeyOrder.DESCENDING:
        escaped = pc.binary_slice(_invert_bytes(keys.data), 0, -len(_TERMINATOR))
        return replace(keys, data=pc.replace_substring(escaped, _ESCAPED_ZERO, b"\0"))
    return replace(keys, data=pc.binary_replace_slice(keys.data, 0, _PREFIX_BYTES, b""))


def _prepend_prefixes(keys: Array, prefixes: NumpyArray) -> Array:
    """Insert a constant and overwrite it, which takes half the time of `join_rowwise`."""
    padded_keys = pc.binary_replace_slice(keys, 0, 0, bytes(_PREFIX_BYTES))
    if len(keys):
        offsets, data = arrow_buffers.get_binary_buffers(padded_keys)
        np.ndarray(len(data) - _PREFIX_BYTES + 1, ">u4", data, strides=(1,))[offsets[:-1]] = prefixes
    return padded_keys


def _to_binary_array(items: NumpyArray) -> Array:
    return arrow_buffers.make_binary_array(np.arange(len(items) + 1) * items.itemsize, items.view(np.uint8))


def _invert_bytes(array: Array) -> Array:
    offsets, data = arrow_buffers.get_binary_buffers(array)
    return arrow_buffers.make_binary_array(offsets, ~data)
