"""The region file, in which a map task stores its output.

    file    index, regions, trailer
    index   for each partition: offset, length and checksum of the entry, 8 bytes each
    region  blocks
    block   payload length (8 bytes), CRC-32 of the payload seeded with the partition (4 bytes), payload
    trailer the `MapResult` as one block, after the last region

A spill is a sequence of blocks. Payloads are opaque here: `zmr.shuffle` defines their format.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from cityhash import CityHash64
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from zmr.model.tasks import MapResult

BLOCK_HEADER = struct.Struct("<QI")
INDEX_ENTRY = struct.Struct("<QQQ")
_ENTRY_CHECKSUM_SEED = 0xA5A5_A5A5_A5A5_A5A5  # Not zero, so that a zeroed index does not read as empty regions.
_CODES_PER_DOUBLING = 6
_TRAILER_SEED = 0xFFFF_FFFF

SIZE_BY_CODE = np.concatenate([[0], 2 ** (np.arange(255) / _CODES_PER_DOUBLING)]).round().astype(np.int64)
"""The size in bytes that each one-byte code of the region table represents, within 6%."""
_MAX_SIZE_BY_CODE = np.concatenate([[0], 2 ** ((np.arange(254) + 0.5) / _CODES_PER_DOUBLING)]).astype(np.int64)


class CorruptBlockError(ValueError):
    """A block or an index entry is truncated or has a wrong checksum."""


def encode_sizes(lengths: NDArray[np.int64]) -> bytes:
    """Return a one-byte code for each of `lengths`, on a logarithmic scale. Only an empty region has code 0."""
    return _MAX_SIZE_BY_CODE.searchsorted(lengths).astype(np.uint8).tobytes()


def compute_index_size(entry_count: int) -> int:
    """Return the size in bytes of `entry_count` index entries."""
    return entry_count * INDEX_ENTRY.size


def pack_index(lengths: NDArray[np.int64]) -> bytes:
    """Return the index for regions of `lengths` that follow it in order."""
    sizes = lengths.view(np.uint64)
    offsets = np.add.accumulate(sizes) - sizes + compute_index_size(len(sizes))
    return pack_entries(np.arange(len(sizes), dtype=np.uint64), offsets, sizes)


def pack_entries(entry_indexes: NDArray[np.uint64], offsets: NDArray[np.uint64], lengths: NDArray[np.uint64]) -> bytes:
    """Return the index entries of `offsets` and `lengths`, with their checksums."""
    return np.array([offsets, lengths, compute_entry_checksum(entry_indexes, offsets, lengths)], "<u8").tobytes("F")


def compute_entry_checksum(entry_index: Any, offset: Any, length: Any) -> Any:
    """Return the checksum of one index entry, or of arrays of them.

    It covers `entry_index`, because an empty region has no block whose checksum would identify the partition.
    """
    return (_ENTRY_CHECKSUM_SEED ^ length ^ offset << 20 ^ entry_index << 44) & 0xFFFF_FFFF_FFFF_FFFF


def unpack_entries(data: NDArray[Any], indexes: Any, file_size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the offsets and lengths in `data`, the entries at `indexes`. Raise `CorruptBlockError` for a bad one."""
    offsets, lengths, checksums = data.view("<u8").reshape(-1, 3).T
    is_corrupt = compute_entry_checksum(indexes, offsets, lengths) != checksums
    if np.count_nonzero(is_corrupt | (np.maximum(offsets, lengths) > file_size)):
        raise CorruptBlockError(f"the index is corrupt, or the file is truncated at {file_size} bytes")
    return offsets.view(np.int64), lengths.view(np.int64)


def iter_slices(data: Any, starts: NDArray[np.integer], ends: NDArray[np.integer]) -> Iterator[Any]:
    """Return an iterator of `data[start:end]` that makes no Python call for each slice."""
    return map(data.__getitem__, map(slice, starts.tolist(), ends.tolist(), strict=False))


def pack_block_headers(payloads: Sequence[bytes], seeds: Iterable[int]) -> Iterator[bytes]:
    """Return the header of each of `payloads`, with its checksum seeded by the corresponding item of `seeds`."""
    return map(BLOCK_HEADER.pack, map(len, payloads), map(crc32, payloads, seeds, strict=False), strict=False)


def frame_blocks(payloads: list[bytes], seeds: Iterable[int]) -> list[bytes]:
    """Return alternating headers and `payloads`, which form blocks when concatenated."""
    chunks = payloads * 2
    chunks[::2], chunks[1::2] = pack_block_headers(payloads, seeds), payloads
    return chunks


def read_blocks(descriptor: int, start: int, end: int, seed: int) -> Iterator[bytes]:
    """Yield the verified payload of each block in the byte range `[start, end)`."""
    while start < end:
        length, checksum = BLOCK_HEADER.unpack(read_exactly(descriptor, start, BLOCK_HEADER.size))
        start += BLOCK_HEADER.size
        if start + length > end:
            raise CorruptBlockError(f"a block of {length} bytes at offset {start} exceeds its region")
        payload = read_exactly(descriptor, start, length)
        if crc32(payload, seed) != checksum:
            raise CorruptBlockError(f"the block at offset {start} has a wrong checksum")
        start += length
        yield payload


def read_exactly(descriptor: int, offset: int, length: int) -> bytes:
    """Read `length` bytes at `offset`. Raise `CorruptBlockError` if the file is shorter."""
    if len(data := os.pread(descriptor, length, offset)) < length:
        raise CorruptBlockError(f"the file is truncated: read {len(data)} of {length} bytes at offset {offset}")
    return data


def pack_trailer(result: MapResult) -> bytes:
    """Return the trailer that stores `result`."""
    return b"".join(frame_blocks([msgspec.msgpack.encode(result)], [_TRAILER_SEED]))


def read_trailer(path: str, partition_count: int) -> MapResult:
    """Return the result that is stored in the region file at `path`."""
    with open(path, "rb") as file:
        last_entry = read_exactly(file.fileno(), compute_index_size(partition_count - 1), INDEX_ENTRY.size)
        offset, length, _ = INDEX_ENTRY.unpack(last_entry)
        for payload in read_blocks(file.fileno(), offset + length, os.fstat(file.fileno()).st_size, _TRAILER_SEED):
            return msgspec.msgpack.decode(payload, type=MapResult)
    raise CorruptBlockError(f"{path} has no trailer")


def format_map_output_name(map_index: int, digest: int) -> str:
    """Return the file name of a map output."""
    return f"{map_index}-{digest:016x}"


def combine_map_digests(digests: NDArray[np.uint64]) -> int:
    """Return one digest of a stage's map output `digests`, which are in map order."""
    return int(CityHash64(digests.astype("<u8").tobytes()))
