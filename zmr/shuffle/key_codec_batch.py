"""The vectorized form of `key_codec`, for a column whose keys all have the same structure and types."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zmr.shuffle import arrow_buffers, key_codec, value_column
from zmr.shuffle.arrow_buffers import BINARY, BOOL, STRING, Array, NumpyArray, extract_slices
from zmr.shuffle.key_codec import AS_BOOL, AS_DECODED, BYTES_TAG, CONTINUATION, SIGN_BIT, TERMINATOR, TEXT_TAG

_NUMBER_DTYPE = np.dtype([("tag", "u1"), ("floor", ">u8")])
_REMAINDER_DTYPE = np.dtype([*_NUMBER_DTYPE.descr, ("marker", "S2"), ("remainder", ">u2")])
_MAX_EXACT_INTEGER = 2**53


def encode_key_column(column: Array) -> tuple[Array, Array | None] | None:
    """Return the encoded keys of `column` and their type tags, or None if they must be encoded individually."""
    if column.type == STRING and not column.null_count:
        return column.view(BINARY), None
    if column.type == BINARY and not column.null_count:
        return arrow_buffers.join_rowwise(bytes([BYTES_TAG]), column), None
    encoder = ColumnEncoder(len(column))
    return encoder.build_columns() if encoder.add_field(column) else None


def decode_key_column(keys: Array, type_tags: Array | None) -> Array | None:
    """Return `keys` as a typed value column, or None if they must be decoded individually."""
    offsets, data = arrow_buffers.get_binary_buffers(keys)
    starts, ends = offsets[:-1].astype(np.intp), offsets[1:]
    first_bytes = data[starts[starts < ends]]
    distinct_tags = [] if type_tags is None else list(filter(None, arrow_buffers.to_objects(pc.unique(type_tags))))
    if not distinct_tags and first_bytes.max(initial=0) < key_codec.NONE_TAG:
        return _cast_to_string(keys)
    if len(first_bytes) < len(keys) or first_bytes.min() < first_bytes.max() or len(distinct_tags) > 1:
        return None
    if not distinct_tags:
        if first_bytes[0] == BYTES_TAG:
            return extract_slices(data, starts + 1, ends)
        return _ColumnDecoder(data, starts, ends, b"", np.ones(len(keys), bool)).read_field()
    if key_codec.has_pickle(distinct_tags[0]):
        return None
    return _ColumnDecoder(data, starts, ends, distinct_tags[0], arrow_buffers.get_lengths(type_tags) == 0).read_field()


class ColumnEncoder:
    """Encodes the same field of every key in one operation."""

    def __init__(self, row_count: int) -> None:
        self.operands: list[Array | bytes] = []
        self.type_tags = bytearray()
        self.needs_tags = np.zeros(row_count, bool)

    def add_field(self, column: Array) -> bool:
        """Append `column`. Return False if a row is invalid, or needs a pickle."""
        arrow_type = column.type
        if column.null_count or value_column.is_opaque(arrow_type):
            return False
        if arrow_type in (STRING, BINARY):
            tag = TEXT_TAG if arrow_type == STRING else BYTES_TAG
            data = column.view(BINARY)
            if not arrow_buffers.get_binary_buffers(data)[1].all():
                data = pc.replace_substring(data, bytes([TERMINATOR]), bytes([TERMINATOR, CONTINUATION]))
            self.operands += bytes([tag]), data, bytes([TERMINATOR])
            self.type_tags.append(AS_DECODED)
            return True
        if pa.types.is_integer(arrow_type):
            self.operands.append(_encode_integers(arrow_buffers.to_numpy(column)))
            self.type_tags.append(AS_DECODED)
            return True
        if arrow_type in arrow_buffers.NUMPY_TYPES or arrow_type == BOOL:
            floats = arrow_buffers.to_numpy(column).astype(np.float64, copy=False)
            self.operands.append(_encode_floats(floats))
            self.type_tags.append(AS_BOOL if arrow_type == BOOL else key_codec.AS_FLOAT)
            self.needs_tags |= _is_integral(floats)
            return not arrow_buffers.has_nan_or_negative_zero(floats)
        if not (pa.types.is_struct(arrow_type) and arrow_type.num_fields):
            return False
        self.operands.append(bytes([key_codec.TUPLE_TAG]))
        is_encodable = all(map(self.add_field, value_column.get_tuple_fields(column)))
        self.operands.append(bytes([TERMINATOR]))
        return is_encodable

    def build_columns(self) -> tuple[Array, Array | None]:
        """Return the encoded keys, and their type tags if any key needs them."""
        data = self.operands[0] if len(self.operands) == 1 else arrow_buffers.join_rowwise(*self.operands)
        tagged_count = int(np.count_nonzero(self.needs_tags))
        if not tagged_count:
            return data, None
        offsets = arrow_buffers.compute_offsets(self.needs_tags, np.int32) * len(self.type_tags)
        return data, arrow_buffers.make_binary_array(offsets, bytes(self.type_tags) * tagged_count)


def _make_number_records(floors: NumpyArray, dtype: np.dtype[Any]) -> NumpyArray:
    bits = floors.view(np.int64)
    records = np.empty(len(floors), dtype)
    records["tag"] = key_codec.NUMBER_TAG
    records["floor"] = (bits ^ (bits >> 63 | -SIGN_BIT)).view(np.uint64)
    return records


def _encode_floats(floats: NumpyArray) -> Array:
    offsets = np.arange(len(floats) + 1, dtype=np.int32) * _NUMBER_DTYPE.itemsize
    return arrow_buffers.make_binary_array(offsets, _make_number_records(floats, _NUMBER_DTYPE).view(np.uint8))


def _is_integral(floats: NumpyArray) -> NumpyArray:
    return np.logical_and(np.floor(floats) == floats, np.isfinite(floats))


def _encode_integers(integers: NumpyArray) -> Array:
    floors = integers.astype(np.float64)
    if np.abs(floors).max() < _MAX_EXACT_INTEGER:
        return _encode_floats(floors)
    floors = np.minimum(floors, np.nextafter(float(np.iinfo(integers.dtype).max), 0))
    floors = np.where(floors.astype(integers.dtype) > integers, np.nextafter(floors, -np.inf), floors)
    records = _make_number_records(floors, _REMAINDER_DTYPE)
    records["marker"] = key_codec.SHORT_REMAINDER
    records["remainder"] = integers - floors.astype(integers.dtype)
    starts = np.arange(len(integers)) * _REMAINDER_DTYPE.itemsize
    lengths = np.where(records["remainder"], _REMAINDER_DTYPE.itemsize, _NUMBER_DTYPE.itemsize)
    return extract_slices(records.view(np.uint8), starts, starts + lengths)


def _cast_to_string(array: Array) -> Array | None:
    try:
        return array.cast(STRING)
    except pa.ArrowInvalid:  # A lone surrogate.
        return None


class _ColumnDecoder:
    """Decodes the same field of every key in one operation. A method returns None if the keys differ in type there."""

    def __init__(
        self, data: NumpyArray, starts: NumpyArray, ends: NumpyArray, type_tags: bytes, is_untagged: NumpyArray
    ) -> None:
        self._data, self._offsets, self._ends = data, starts, ends
        self._words = arrow_buffers.make_sliding_view(data)
        self._type_tags, self._is_untagged = iter(type_tags), is_untagged

    def read_field(self) -> Array | None:
        tag = self._read_tag()
        if tag == key_codec.TUPLE_TAG:
            return self._read_tuples()
        type_tag = next(self._type_tags, AS_DECODED)
        if tag == key_codec.NUMBER_TAG:
            return self._read_numbers(type_tag)
        if tag not in (TEXT_TAG, BYTES_TAG):
            return None
        terminators = np.flatnonzero(self._data == TERMINATOR)
        starts, ends = self._offsets, terminators[terminators.searchsorted(self._offsets)]
        self._offsets = ends + 1
        if (self._data[self._offsets] == CONTINUATION).any():
            return None
        slices = extract_slices(self._data, starts, ends)
        return slices if tag == BYTES_TAG else _cast_to_string(slices)

    def _read_tag(self) -> int | None:
        tags = self._data[self._offsets]
        self._offsets = self._offsets + 1
        return int(tags[0]) if tags.min() == tags.max() else None

    def _read_tuples(self) -> Array | None:
        fields: list[Array] = []
        while self._data[self._offsets[0]] != TERMINATOR:
            if len(fields) == value_column.MAX_TUPLE_FIELDS or (field := self.read_field()) is None:
                return None
            fields.append(field)
        return value_column.make_tuple_column(fields) if fields and self._read_tag() == TERMINATOR else None

    def _read_numbers(self, type_tag: int) -> Array | None:
        bits = self._words[self._offsets].byteswap().view(np.int64)
        floors = (bits ^ (~bits >> 63 | -SIGN_BIT)).view(np.float64)
        is_integral = _is_integral(floors)
        self._offsets = self._offsets + 8
        suffixes = self._words[self._offsets].byteswap() >> 32  # The four bytes after each float.
        has_remainder = (suffixes >> 24 == CONTINUATION) & (self._offsets < self._ends)
        if type_tag != AS_DECODED:
            if (self._is_untagged & (is_integral | (type_tag == AS_BOOL))).any() or has_remainder.any():
                return None
            return arrow_buffers.from_numpy(floors.astype(bool) if type_tag == AS_BOOL else floors)
        if not (is_integral.any() or has_remainder.any()):
            return arrow_buffers.from_numpy(floors)
        minimum, maximum = floors.min(), floors.max()
        dtype = np.int64 if maximum < 2.0**63 else np.uint64
        if not is_integral.all() or minimum < np.iinfo(dtype).min or maximum >= 2.0**64:
            return None
        self._offsets = self._offsets + has_remainder * (_REMAINDER_DTYPE.itemsize - _NUMBER_DTYPE.itemsize)
        return arrow_buffers.from_numpy(floors.astype(dtype) + ((suffixes & 0xFFFF) * has_remainder).astype(dtype))
