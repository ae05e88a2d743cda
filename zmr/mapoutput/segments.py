"""Segments: the regions of one map output for one fetch group, as stored in a response and in the fetched data file.

A single segment is a region file with fewer partitions and no trailer. The segments of one response are interleaved,
in both the index and the regions: the first partition of each segment, then the second, and so on. The small regions
of one reducer are therefore contiguous. The *base offset* of a segment is the position of its first index entry, to
which its offsets are relative. Its *stride* is the number of segments that share the index.
"""

import os
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from zmr.mapoutput.region_file import compute_index_size, iter_slices, pack_entries, read_exactly, unpack_entries

SEGMENT_LOCATION = struct.Struct("<IqH")
SEGMENT_LOCATION_DTYPE = np.dtype([("map", "<u4"), ("base", "<i8"), ("stride", "<u2")])
"""The layout of `SEGMENT_LOCATION`, for arrays."""

RegionLengths = NDArray[np.int64]


def pack_standalone_location(map_index: int) -> bytes:
    """Return the location of a map's regions in a file that contains no other map's."""
    return SEGMENT_LOCATION.pack(map_index, 0, 1)


def compute_base_offsets(response_offset: int, segment_count: int) -> NDArray[np.int64]:
    """Return the base offset of each segment of a response that is stored at `response_offset`."""
    return np.arange(response_offset, response_offset + compute_index_size(segment_count), compute_index_size(1))


class SegmentReader:
    """Locates the regions of `partitions`, which must be ascending, in map output files."""

    def __init__(self, partitions: Sequence[int]) -> None:
        self._index_extent = compute_index_size(partitions[0]), compute_index_size(partitions[-1] - partitions[0] + 1)
        self._partitions = np.array(partitions, np.uint64)
        self._row_indexes = np.subtract(partitions, partitions[0])

    def read_layout(self, descriptor: int) -> tuple[RegionLengths, list[tuple[int, int]]]:
        """Return the length of each region, and the `(offset, length)` extents of the file that contain them."""
        index_rows = np.frombuffer(read_exactly(descriptor, *self._index_extent), "<u8").reshape(-1, 3)
        entries = index_rows.take(self._row_indexes, axis=0)
        offsets, lengths = unpack_entries(entries, self._partitions, os.fstat(descriptor).st_size)
        ends = offsets + lengths
        gap_indexes = (offsets[1:] != ends[:-1]).nonzero()[0].tolist()
        runs = zip([0, *(index + 1 for index in gap_indexes)], [*gap_indexes, -1], strict=True)
        return lengths, [(offsets.item(first), ends.item(last) - offsets.item(first)) for first, last in runs]


def interleave_segments(region_lengths: Sequence[RegionLengths], regions: bytes) -> bytes:
    """Return the data of a response, from the `region_lengths` of each segment and all `regions` concatenated."""
    lengths_by_segment = np.array(region_lengths)
    segment_count, lengths = len(region_lengths), lengths_by_segment.T.ravel()
    entry_indexes, segment_indexes = np.divmod(np.arange(len(lengths)), segment_count)
    base_offsets = compute_base_offsets(0, segment_count)[segment_indexes]
    offsets = lengths.cumsum() - lengths + compute_index_size(len(lengths)) - base_offsets
    nonempty_indexes = lengths.nonzero()
    ends = lengths_by_segment.cumsum().reshape(lengths_by_segment.shape).T.ravel()[nonempty_indexes]
    index = pack_entries(entry_indexes.view(np.uint64), offsets.view(np.uint64), lengths.view(np.uint64))
    return b"".join([index, *iter_slices(regions, ends - lengths[nonempty_indexes], ends)])
