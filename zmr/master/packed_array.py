"""Stores one struct for each task as compressed bytes in one buffer. As objects they would use ten times the memory."""

from array import array
from collections.abc import Callable, Iterator
from types import UnionType

import lz4.block
import msgspec

_encode_struct = msgspec.msgpack.Encoder().encode


class PackedStructArray[Item: msgspec.Struct]:
    """An array of `item_type`. Iteration skips the indexes that were never assigned."""

    def __init__(self, item_type: type[Item] | UnionType, length: int) -> None:
        self._decode_item: Callable[[bytes], Item] = msgspec.msgpack.Decoder(item_type).decode
        self._dictionary = b""
        """The first item, as the LZ4 dictionary: the splits or the counters of one stage are nearly identical."""
        self._buffer = bytearray()
        self._start_offsets = array("Q", bytes(8 * length))
        self._end_offsets = array("Q", self._start_offsets)

    def __len__(self) -> int:
        return len(self._end_offsets)

    def __setitem__(self, index: int, item: Item) -> None:
        encoded = _encode_struct(item)
        self._dictionary = self._dictionary or encoded
        self._start_offsets[index] = len(self._buffer)
        self._buffer += lz4.block.compress(encoded, dict=self._dictionary)
        self._end_offsets[index] = len(self._buffer)

    def __getitem__(self, index: int) -> Item:
        compressed = self._buffer[self._start_offsets[index] : self._end_offsets[index]]
        return self._decode_item(lz4.block.decompress(compressed, dict=self._dictionary))

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index, end_offset in enumerate(self._end_offsets) if end_offset)

    def truncate_items(self, length: int) -> None:
        """Remove the items from index `length` on."""
        del self._start_offsets[length:], self._end_offsets[length:]

    def has_item(self, index: int) -> bool:
        """Return whether `index` has been assigned."""
        return self._end_offsets[index] > 0
