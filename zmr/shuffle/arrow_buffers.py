"""Conversions between Arrow arrays and NumPy arrays through their buffers.

The engine avoids `pa.array` and `pa.scalar`, which infer types and import pandas if it is installed.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Array = pa.Array
type NumpyArray = NDArray[Any]

BINARY, STRING, INT, FLOAT, BOOL, NULL = pa.binary(), pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null()
MAX_ARRAY_BYTES = 2**31 - 1
"""The range of the 32-bit offsets of one array."""
LARGE_ROW_BYTES = 16_000_000
"""Above this size, a row is referenced instead of copied, because each copy adds to peak memory."""

_NUMERIC_DTYPES = map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"))
_ARROW_TYPES = {dtype: pa.from_numpy_dtype(dtype) for dtype in _NUMERIC_DTYPES}
NUMPY_TYPES = {arrow_type: dtype for dtype, arrow_type in _ARROW_TYPES.items()}
_TAKE_KERNEL, _NO_BOUNDS_CHECK = pc.get_function("array_take"), pc.TakeOptions(boundscheck=False)
_PREFIX_MASKS = np.array([2**64 - 2 ** (64 - 8 * byte_count) for byte_count in range(9)], np.uint64)


def pack_bitmap(flags: NumpyArray) -> pa.Buffer:
    """Return boolean `flags` as an Arrow bitmap."""
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def from_numpy(items: NumpyArray) -> Array:
    """Return numeric or boolean `items` as an Arrow array."""
    if items.dtype == bool:
        return pa.Array.from_buffers(BOOL, len(items), [None, pack_bitmap(items)])
    data = pa.py_buffer(np.ascontiguousarray(items))
    return pa.Array.from_buffers(_ARROW_TYPES[items.dtype], len(items), [None, data])


def to_numpy(array: Array) -> NumpyArray:
    """Return a numeric or boolean `array` as a NumPy array. The value of a null row is undefined."""
    if array.type == BOOL:
        return _unpack_bitmap(array, buffer_index=1)
    dtype = NUMPY_TYPES[array.type]
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def get_validity(array: Array) -> NumpyArray:
    """Return a mask of the non-null rows of `array`, which must have nulls."""
    return _unpack_bitmap(array, buffer_index=0)


def _unpack_bitmap(array: Array, buffer_index: int) -> NumpyArray:
    bits = np.frombuffer(array.buffers()[buffer_index], np.uint8)
    return np.unpackbits(bits, count=array.offset + len(array), bitorder="little")[array.offset :].view(bool)


def has_nan_or_negative_zero(floats: NumpyArray) -> bool:
    """Return whether `floats` contains NaN or -0.0."""
    return bool(np.isnan(floats).any() or np.signbit(floats[floats == 0]).any())


def compute_offsets(lengths: NumpyArray, dtype: type = np.int64) -> NumpyArray:
    """Return 0 followed by the cumulative sums of `lengths`."""
    offsets: NumpyArray = np.zeros(len(lengths) + 1, dtype)
    np.add.accumulate(lengths, dtype=dtype, out=offsets[1:])
    return offsets


def get_offsets(array: Array) -> NumpyArray:
    """Return the offsets of a string, binary or list `array`. The first offset may be nonzero."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, array.offset * 4)


def get_lengths(array: Array) -> NumpyArray:
    """Return the length of each row of a string, binary or list `array`."""
    offsets = get_offsets(array)
    return np.subtract(offsets[1:], offsets[:-1])


def get_binary_buffers(array: Array) -> tuple[NumpyArray, NumpyArray]:
    """Return the zero-based offsets and the data of a string or binary `array`."""
    offsets = get_offsets(array)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return (offsets - offsets[0] if offsets[0] else offsets), data


def make_binary_array(offsets: NumpyArray, data: bytes | NumpyArray, arrow_type: pa.DataType = BINARY) -> Array:
    """Return the array whose rows are the ranges of `data` between adjacent `offsets`."""
    if len(data) > MAX_ARRAY_BYTES:
        raise OverflowError(f"a key or value is limited to 2 GB, but a column has {len(data):,} bytes")
    buffers = [None, pa.py_buffer(offsets.astype(np.int32, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(arrow_type, len(offsets) - 1, buffers)


def _compute_item_offsets(items: Sequence[str] | Sequence[bytes]) -> NumpyArray:
    try:
        return compute_offsets(np.frombuffer(bytearray(map(len, items)), np.uint8), np.int32)
    except ValueError:  # A length exceeds 255.
        return compute_offsets(np.fromiter(map(len, items), np.int64, len(items)))


def from_bytes(items: Sequence[bytes]) -> Array:
    """Return `items` as a binary array."""
    return make_binary_array(_compute_item_offsets(items), b"".join(items))


def from_strings(items: Sequence[str]) -> Array:
    """Return `items` as a string array. Raise `UnicodeEncodeError` for a lone surrogate."""
    text = "".join(items)
    data = text.encode()
    offsets = _compute_item_offsets(items)
    if len(data) > len(text):
        if len(data) > LARGE_ROW_BYTES:  # The index of character offsets would take 8 bytes per character.
            del text
            return make_binary_array(compute_offsets(np.array([len(item.encode()) for item in items])), data, STRING)
        is_character_start = np.frombuffer(data + b" ", np.int8) >= -0x40
        offsets = np.flatnonzero(is_character_start)[offsets]
    return make_binary_array(offsets, data, STRING)


def to_objects(array: Array) -> list[Any]:
    """Return the rows of a string or binary `array` as Python objects."""
    objects: list[Any] = array.to_numpy(zero_copy_only=False).tolist()
    return objects


def take_rows(array: Array, indices: NumpyArray) -> Array:
    """Return the rows of `array` at `indices`, which are not bounds-checked."""
    if len(indices) == 1 and (row := array.slice(int(indices[0]), 1)).nbytes > LARGE_ROW_BYTES:
        return row
    return _TAKE_KERNEL.call([array, from_numpy(indices)], _NO_BOUNDS_CHECK)


def sample_rows(array: Array, row_count: int) -> Array:
    """Return a deterministic sample of `array`. The stride is prime, so that periodic data does not bias it."""
    return take_rows(array, np.arange(row_count) * 2_654_435_761 % len(array))


def concat_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenate `arrays`, without a copy if there is only one."""
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def join_rowwise(*operands: Array | bytes) -> Array:
    """Concatenate binary arrays and constant byte strings row by row."""
    arguments = [from_bytes([item])[0] if isinstance(item, bytes) else item for item in (*operands, b"")]
    return pc.binary_join_element_wise(*arguments)


def extract_slices(data: NumpyArray, starts: NumpyArray, ends: NumpyArray) -> Array:
    """Return the ascending, disjoint ranges `starts:ends` of `data` as a binary array."""
    slices_and_gaps = make_binary_array(np.stack([starts, ends], axis=1).ravel(), data)
    return take_rows(slices_and_gaps, np.arange(0, len(slices_and_gaps), 2))


def make_sliding_view(data: NumpyArray, dtype: str = "<u8") -> NumpyArray:
    """Return `len(data) + 1` overlapping items, one starting at each byte of `data`, padded with zeros."""
    padded = np.concatenate([data, np.zeros(np.dtype(dtype).itemsize, np.uint8)])
    return np.ndarray(len(data) + 1, dtype, padded, strides=(1,))


class KeyPrefixes:
    """Reads eight bytes of each row of a binary array as an integer that has the same sort order."""

    def __init__(self, array: Array) -> None:
        offsets, data = get_binary_buffers(array)
        self._starts, self._ends = offsets[:-1].astype(np.intp), offsets[1:]
        self._words = make_sliding_view(data)

    def read_words(self, byte_offset: int = 0) -> NumpyArray:
        """Return the eight bytes at `byte_offset` of each row, padded with zeros."""
        starts = np.minimum(self._starts + byte_offset, self._ends) if byte_offset else self._starts
        words = self._words[starts].byteswap(inplace=True)
        words &= _PREFIX_MASKS.take(self._ends - starts, mode="clip")
        return words


def count_rows_below(sorted_array: Array, bound: bytes, *, or_equal: bool) -> int:
    """Return the number of rows of `sorted_array` that are less than `bound`, or equal to it if `or_equal`."""
    bisect = bisect_right if or_equal else bisect_left
    return bisect(sorted_array, bound, key=pa.BinaryScalar.as_py)


def estimate_row_sizes(array: Array) -> NumpyArray:
    """Return the approximate size in bytes of each row."""
    arrow_type = array.type
    if arrow_type in (BINARY, STRING):
        return get_lengths(array).astype(np.int64) + 4
    if pa.types.is_struct(arrow_type):
        field_sizes = (estimate_row_sizes(array.field(index)) for index in range(arrow_type.num_fields))
        return sum(field_sizes, np.zeros(len(array), np.int64))
    if arrow_type.num_fields:
        offsets, items = get_list_items(array)
        offset_bytes = 0 if pa.types.is_fixed_size_list(arrow_type) else 4
        return np.diff(compute_offsets(estimate_row_sizes(items))[offsets]) + offset_bytes
    return np.full(len(array), 1 if arrow_type in (NULL, BOOL) else arrow_type.byte_width)


def get_list_items(array: Array) -> tuple[NumpyArray, Array]:
    """Return the zero-based offsets and the items of a list, fixed-size list or map `array`."""
    if pa.types.is_fixed_size_list(array.type):
        offsets = (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    else:
        offsets = get_offsets(array).astype(np.int64)
    return offsets - offsets[0], array.values[offsets[0] : offsets[-1]]


def iter_bounded_ranges(cumulative_sizes: NumpyArray, max_size: int) -> Iterator[tuple[int, int]]:
    """Yield consecutive `(start, end)` item ranges, each of at most `max_size` or of a single item."""
    start = 0
    while start < len(cumulative_sizes) - 1:
        end = max(start + 1, int(cumulative_sizes.searchsorted(cumulative_sizes[start] + max_size, "right")) - 1)
        yield start, end
        start = end
