"""Hadoop's block framing, which its Snappy and LZ4 codecs write.

A file is a sequence of blocks. A block is its decompressed size and then compressed chunks, each preceded by its
compressed size, until they add up to the block's size. Sizes are 32-bit big-endian integers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import lz4.block

_MAX_BLOCK_BYTES = 1 << 28
_EMPTY_CHUNK = b"\0\0\0\1\0"


class HadoopBlockReader:
    """Decompresses `stream` with `decompress_chunk(chunk, max_bytes)`. Raises EOFError or OSError for invalid data."""

    def __init__(self, decompress_chunk: Callable[[bytes, int], Any], stream: Any) -> None:
        self._decompress_chunk = decompress_chunk
        self._stream = stream
        self._chunks = self._iter_chunks()
        self._buffer = memoryview(b"")

    def read(self, size: int) -> memoryview:
        """Return at most `size` decompressed bytes, or none at the end of the file."""
        while not self._buffer and (chunk := next(self._chunks, None)) is not None:
            self._buffer = memoryview(chunk)
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def _iter_chunks(self) -> Iterator[bytes]:
        while first_byte := self._stream.read(1):  # `peek` would copy the stream's entire buffer.
            remaining_bytes = self._read_size(first_byte)
            # Some versions of Hadoop end an empty file with an empty chunk.
            if remaining_bytes == 0 and self._stream.peek(len(_EMPTY_CHUNK) + 1) == _EMPTY_CHUNK:
                self._stream.read(len(_EMPTY_CHUNK))
            while remaining_bytes:
                chunk = self._decompress_chunk(self._read_bytes(self._read_size()), remaining_bytes)
                remaining_bytes -= len(chunk)
                yield chunk

    def _read_size(self, prefix: bytes = b"") -> int:
        size = int.from_bytes(prefix + self._read_bytes(4 - len(prefix)))
        if size > _MAX_BLOCK_BYTES:
            raise OSError(f"it is not in Hadoop's block framing: size {size:,} exceeds {_MAX_BLOCK_BYTES:,} bytes")
        return size

    def _read_bytes(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        if len(data) < size:
            raise EOFError(f"it ends inside a Hadoop block: expected {size:,} more bytes, but read {len(data):,}")
        return data


def decompress_snappy_chunk(chunk: bytes, max_bytes: int) -> Any:
    """Decompress a raw Snappy block of at most `max_bytes`."""
    import cramjam

    try:
        if (size := cramjam.snappy.decompress_raw_len(chunk)) > max_bytes:
            raise OSError(f"a Snappy chunk contains {size:,} bytes, but its block has only {max_bytes:,} remaining")
        return cramjam.snappy.decompress_raw(chunk)
    except cramjam.DecompressionError as error:
        raise OSError(str(error)) from None


def decompress_lz4_chunk(chunk: bytes, max_bytes: int) -> bytes:
    """Decompress a raw LZ4 block of at most `max_bytes`."""
    try:
        return bytes(lz4.block.decompress(chunk, uncompressed_size=max_bytes))
    except lz4.block.LZ4BlockError as error:
        raise OSError(str(error)) from None
