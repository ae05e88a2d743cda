"""Encodes columns as block payloads, for both regions and spills.

A payload is the msgpack array `[row_count, layout, buffer, ...]`. Buffers hold lengths instead of offsets, and bytes
instead of bits, so the buffers of many small blocks can be concatenated and decoded as one array.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zmr.mapoutput.region_file import iter_slices
from zmr.shuffle import arrow_buffers, value_column
from zmr.shuffle.arrow_buffers import BINARY, BOOL, FLOAT, INT, LARGE_ROW_BYTES, NULL, STRING, Array, NumpyArray
from zmr.shuffle.pair_batch import estimate_memory_bytes

type _Buffer = bytes | memoryview

_COMMON_TYPES = [BINARY, STRING, INT, FLOAT, BOOL, NULL]
_LENGTH_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.uint32}
_STRUCT, _LIST, _FIXED_LIST, _MAP = "s", "l", "f", "m"
_MIN_COPIED_SLICE_COUNT, _MAX_COPIED_SLICE_BYTES = 64, 1000
_encode_msgpack = msgspec.msgpack.Encoder().encode  # The same output as the msgpack library, three times as fast.
_decode_msgpack = msgspec.msgpack.Decoder().decode
_decode_msgpack_views = msgspec.msgpack.Decoder(list[int | memoryview]).decode


def encode_blocks(columns: Sequence[Array], boundaries: NumpyArray | None = None) -> Iterator[bytes]:
    """Yield one payload for the rows between each pair of adjacent `boundaries`, by default one for all rows."""
    boundaries = np.array([0, len(columns[0])]) if boundaries is None else boundaries
    buffers: list[Iterable[_Buffer]] = []
    layout = _encode_msgpack([_encode_array(column, boundaries, buffers) for column in columns])
    return map(_encode_msgpack, zip((boundaries[1:] - boundaries[:-1]).tolist(), repeat(layout), *buffers))


def _encode_array(array: Array, boundaries: NumpyArray, buffers: list[Iterable[_Buffer]]) -> list[Any]:
    """Append the buffers of `array` to `buffers`, and return its layout: `[type, has_nulls, *type_parameters]`."""

    def add_lengths() -> int:
        lengths = arrow_buffers.get_lengths(array)
        lengths = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        buffers.append(_split_buffer(lengths, boundaries))
        return lengths.itemsize

    arrow_type = array.type
    has_nulls = bool(array.null_count) and arrow_type != NULL
    if has_nulls:
        buffers.append(_split_buffer(arrow_buffers.get_validity(array), boundaries))
    if arrow_type in (BINARY, STRING):
        length_width = add_lengths()
        offsets, data = arrow_buffers.get_binary_buffers(array)
        buffers.append(_split_buffer(data, offsets[boundaries]))
        return [_encode_type(arrow_type), has_nulls, length_width]
    if pa.types.is_struct(arrow_type):
        fields = [_encode_array(field, boundaries, buffers) for field in value_column.get_tuple_fields(array)]
        return [_STRUCT, has_nulls, arrow_type.names, fields]
    if arrow_type.num_fields:
        if pa.types.is_fixed_size_list(arrow_type):
            layout = [_FIXED_LIST, has_nulls, arrow_type.list_size]
        else:
            layout = [_MAP if pa.types.is_map(arrow_type) else _LIST, has_nulls, add_lengths()]
        offsets, items = arrow_buffers.get_list_items(array)
        return [*layout, _encode_array(items, offsets[boundaries], buffers)]
    if arrow_type == BOOL:
        buffers.append(_split_buffer(arrow_buffers.to_numpy(array), boundaries))
    elif arrow_type != NULL:
        data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
        buffers.append(_split_buffer(data, (boundaries + array.offset) * arrow_type.byte_width))
    return [_encode_type(arrow_type), has_nulls]


def _split_buffer(items: NumpyArray, boundaries: NumpyArray) -> Iterable[_Buffer]:
    data, offsets = items.view(np.uint8), boundaries * items.itemsize
    if len(offsets) > _MIN_COPIED_SLICE_COUNT and len(data) < len(offsets) * _MAX_COPIED_SLICE_BYTES:
        # At this size, copies cost less than views.
        return arrow_buffers.to_objects(arrow_buffers.make_binary_array(offsets, data))
    return iter_slices(data.data, offsets[:-1], offsets[1:])


@lru_cache(maxsize=256)
def _encode_type(arrow_type: pa.DataType) -> int | str | bytes:
    if arrow_type in _COMMON_TYPES:
        return _COMMON_TYPES.index(arrow_type)
    return str(arrow_type) if arrow_type in arrow_buffers.NUMPY_TYPES else pickle.dumps(arrow_type)


@lru_cache(maxsize=256)
def _decode_type(type_code: int | str | bytes) -> pa.DataType:
    if isinstance(type_code, int):
        return _COMMON_TYPES[type_code]
    return pa.type_for_alias(type_code) if isinstance(type_code, str) else pickle.loads(type_code)


class BlockDecoder:
    """Accumulates payloads, and decodes consecutive payloads that have the same layout as one list of columns."""

    def __init__(self) -> None:
        self._decoded_columns: list[list[Array]] = []
        self._pending_fields: list[Any] = []
        """The concatenated fields of payloads with one layout. A list for each would trigger garbage collections."""
        self._fields_per_payload = 0
        self.estimated_memory_bytes = 0

    def add_payloads(self, payloads: Sequence[bytes]) -> None:
        """Append one or more `payloads`."""
        decode_payload = _decode_msgpack_views if len(payloads[0]) > LARGE_ROW_BYTES else _decode_msgpack
        fields: list[Any] = decode_payload(payloads[0])
        field_count, layout = len(fields), fields[1]
        fields += chain.from_iterable(map(_decode_msgpack, payloads[1:]))
        if fields[1::field_count] != [layout] * len(payloads):
            for payload in payloads:
                self.add_payloads([payload])
            return
        if self._pending_fields and layout != self._pending_fields[1]:
            self._decode_pending_fields()
        self._pending_fields += fields
        self._fields_per_payload = field_count
        self.estimated_memory_bytes += estimate_memory_bytes(sum(map(len, payloads)), sum(fields[::field_count]))

    def pop_columns(self) -> list[list[Array]]:
        """Remove and return the columns of all payloads."""
        self._decode_pending_fields()
        columns, self._decoded_columns, self.estimated_memory_bytes = self._decoded_columns, [], 0
        return columns

    def _decode_pending_fields(self) -> None:
        stride = self._fields_per_payload
        row_counts, layouts, *buffer_lists = [self._pending_fields[index::stride] for index in range(stride)]
        self._pending_fields.clear()
        buffers = map(_join_buffers, buffer_lists)
        columns = [_decode_array(layout, sum(row_counts), buffers) for layout in _decode_msgpack(layouts[0])]
        self._decoded_columns.append(columns)


def _join_buffers(buffers: list[_Buffer]) -> _Buffer:
    return buffers[0] if len(buffers) == 1 and len(buffers[0]) > LARGE_ROW_BYTES else b"".join(buffers)


def decode_block(payload: bytes) -> list[Array]:
    """Return the columns of one payload."""
    decoder = BlockDecoder()
    decoder.add_payloads([payload])
    return decoder.pop_columns()[0]


def _decode_array(layout: list[Any], row_count: int, buffers: Iterator[_Buffer]) -> Array:
    type_code, has_nulls, *parameters = layout
    array_buffers = [arrow_buffers.pack_bitmap(np.frombuffer(next(buffers), bool)) if has_nulls else None]
    if type_code == _STRUCT:
        fields = [_decode_array(field_layout, row_count, buffers) for field_layout in parameters[1]]
        arrow_type = pa.struct([(name, field.type) for name, field in zip(parameters[0], fields, strict=True)])
        return pa.Array.from_buffers(arrow_type, row_count, array_buffers, children=fields)
    if type_code == _FIXED_LIST:
        items = _decode_array(parameters[1], row_count * parameters[0], buffers)
        return pa.Array.from_buffers(pa.list_(items.type, parameters[0]), row_count, array_buffers, children=[items])
    if parameters:
        offsets = arrow_buffers.compute_offsets(np.frombuffer(next(buffers), _LENGTH_DTYPES[parameters[0]]), np.int32)
        array_buffers.append(pa.py_buffer(offsets))
    if type_code in (_LIST, _MAP):
        items = _decode_array(parameters[1], int(offsets[-1]), buffers)
        if type_code == _LIST:
            return pa.Array.from_buffers(pa.list_(items.type), row_count, array_buffers, children=[items])
        map_type = pa.map_(*(field.type for field in items.type))
        return pa.Array.from_buffers(map_type, row_count, array_buffers, children=[items.view(map_type.field(0).type)])
    arrow_type = _decode_type(type_code)
    if arrow_type == NULL:
        return pa.nulls(row_count)
    # `bytes` copies a view of the payload, which is not aligned for fixed-width types.
    data = next(buffers) if arrow_type in (BINARY, STRING) else bytes(next(buffers))
    data_buffer = arrow_buffers.pack_bitmap(np.frombuffer(data, bool)) if arrow_type == BOOL else pa.py_buffer(data)
    return pa.Array.from_buffers(arrow_type, row_count, [*array_buffers, data_buffer])
