"""Reads the regions of one partition, in map order, from region files and from files of fetched data."""

import os
from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np

from zmr.errors import CorruptMapOutputError
from zmr.mapoutput import region_file
from zmr.mapoutput.region_file import BLOCK_HEADER, INDEX_ENTRY, CorruptBlockError, compute_index_size, read_exactly
from zmr.mapoutput.segments import SEGMENT_LOCATION, SEGMENT_LOCATION_DTYPE
from zmr.model.tasks import RegionLocation
from zmr.shuffle.arrow_buffers import NumpyArray, make_sliding_view

_MIN_BATCH_SEGMENTS, _MAX_BATCH_SEGMENTS = 16, 1024
_MAX_BATCH_BYTES = 1_000_000
_MAX_GAP_BYTES = 2000


def read_regions(locations: Iterable[RegionLocation], partition: int) -> Iterator[list[bytes]]:
    """Yield lists of verified payloads: small payloads in batches, and the others individually."""
    for location in locations:
        map_index = SEGMENT_LOCATION.unpack_from(location.segment_locations)[0]
        try:
            descriptor = os.open(location.path, os.O_RDONLY)
            try:
                reader = _RegionReader(descriptor, location.entry_index, partition)
                batch_bytes = _MAX_BATCH_SEGMENTS * SEGMENT_LOCATION.size
                for offset in range(0, len(location.segment_locations), batch_bytes):
                    segments = location.segment_locations[offset : offset + batch_bytes]
                    if payloads := reader.read_small_regions(segments):
                        yield payloads
                        continue
                    for map_index, base_offset, stride in SEGMENT_LOCATION.iter_unpack(segments):  # noqa: B007
                        yield from ([payload] for payload in reader.read_region(base_offset, stride))
            finally:
                os.close(descriptor)
        except (OSError, CorruptBlockError) as error:
            raise CorruptMapOutputError(map_index, str(error)) from error


class _RegionReader:
    """Reads the region at `entry_index` from the segments of one open file."""

    def __init__(self, descriptor: int, entry_index: int, partition: int) -> None:
        self._descriptor, self._entry_index, self._partition = descriptor, entry_index, partition
        self._file_size = os.fstat(descriptor).st_size

    def read_region(self, base_offset: int, stride: int) -> Iterator[bytes]:
        entry_offset = base_offset + compute_index_size(self._entry_index * stride)
        offset, length, checksum = INDEX_ENTRY.unpack(read_exactly(self._descriptor, entry_offset, INDEX_ENTRY.size))
        if region_file.compute_entry_checksum(self._entry_index, offset, length) != checksum:
            raise CorruptBlockError(f"the index is corrupt: checksum mismatch in entry {self._entry_index}")
        start, end = base_offset + offset, base_offset + offset + length
        if end > self._file_size:
            raise CorruptBlockError(f"the file is truncated: it has {self._file_size:,} bytes, expected {end:,}")
        return region_file.read_blocks(self._descriptor, start, end, self._partition)

    def read_small_regions(self, packed_segments: bytes) -> list[bytes] | None:
        """Return None unless each region is one small, valid block. `read_region` then attributes errors to a map."""
        if len(packed_segments) < _MIN_BATCH_SEGMENTS * SEGMENT_LOCATION.size:
            return None
        segments = np.frombuffer(packed_segments, SEGMENT_LOCATION_DTYPE)
        try:
            starts = segments["base"] + compute_index_size(self._entry_index) * segments["stride"].astype(np.int64)
            entries = _take_structs(*self._read_ranges(starts, starts + INDEX_ENTRY.size), INDEX_ENTRY.size)
            offsets, lengths = region_file.unpack_entries(entries, self._entry_index, self._file_size)
            if lengths.sum() > _MAX_BATCH_BYTES or lengths.min() < BLOCK_HEADER.size:
                return None
            starts = segments["base"] + offsets
            data, starts = self._read_ranges(starts, starts + lengths)
        except OSError, CorruptBlockError:
            return None
        payloads = list(region_file.iter_slices(data, starts + BLOCK_HEADER.size, starts + lengths))
        expected_headers = b"".join(region_file.pack_block_headers(payloads, repeat(self._partition)))
        return payloads if _take_structs(data, starts, BLOCK_HEADER.size).tobytes() == expected_headers else None

    def _read_ranges(self, starts: NumpyArray, ends: NumpyArray) -> tuple[bytes, NumpyArray]:
        """Read byte ranges, coalescing nearby ones. Return the data, and the offset of each range in it."""
        order = starts.argsort()
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        is_first = np.concatenate([[True], starts[1:] > ends[:-1] + _MAX_GAP_BYTES])
        read_starts = starts[is_first]
        read_lengths = ends[np.concatenate([is_first[1:], [True]])] - read_starts
        data = b"".join(map(read_exactly, repeat(self._descriptor), read_starts.tolist(), read_lengths.tolist()))
        shifts = read_lengths.cumsum() - read_lengths - read_starts
        data_offsets = np.empty_like(starts)
        data_offsets[order] = starts + shifts[is_first.cumsum() - 1]
        return data, data_offsets


def _take_structs(data: bytes, offsets: NumpyArray, struct_size: int) -> NumpyArray:
    return make_sliding_view(np.frombuffer(data, np.uint8), f"V{struct_size}")[offsets]
