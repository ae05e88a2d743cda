"""Computes a stage's splits, which are the byte ranges of its map tasks, and its default reducer count."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from zmr.errors import UsageError
from zmr.model.stages import Split
from zmr.planner.input_listing import InputFile
from zmr.storage.base import BlockLocation
from zmr.units import KB, MB, format_size

_MAX_DEFAULT_SPLIT_BYTES = 64 * MB
MIN_DEFAULT_SPLIT_BYTES = 256 * KB
_MAX_MAP_COUNT = 2_000_000
_MAX_BALANCED_WAVES = 8  # With more waves, a partial last wave costs little.
_BALANCED_SPLIT_COUNT = 8  # This many final splits divide the remaining work equally.
_TAPER_FACTOR = 1.5  # No split exceeds the remaining work for each slot, divided by this.
_MAX_TAPER_RATIO = 6
_MIN_TAPERED_SPLIT_BYTES = 16 * MB
_OPEN_COST_BYTES = 4 * KB  # Opening a file takes about as long as reading this many bytes.
_MAX_RANGES_PER_SPLIT = 20_000  # A split is sent in one message.
_MIN_LOCALITY_FILE_BYTES = 1 * MB
_SPLIT_GROWTH_FACTOR = 1.1
_MIN_STRAGGLER_BYTES = 32 * MB

MAX_DEFAULT_REDUCER_COUNT = 4000
_PARTITION_BYTES = 16 * MB
_SMALL_JOB_PARTITION_BYTES = 2 * MB
_SMALL_JOB_REDUCER_COUNT = 8
_COMPRESSION_RATIOS = dict.fromkeys(("gz", "gzip", "bgz", "deflate", "zst", "zstd", "zip", "tgz", "tzst"), 4)
_COMPRESSION_RATIOS |= dict.fromkeys(("bz2", "tbz", "tbz2", "xz", "txz", "lzma"), 5) | {
    "lz4": 2,
    "snappy": 2,
    "parquet": 3,
}


class SplitSource(NamedTuple):
    """An input file, with what its format and its store say about splitting it."""

    file: InputFile
    is_splittable: bool
    block_locations: Sequence[BlockLocation] = ()


class SplitSizing(NamedTuple):
    """What determines the size of the cacheable splits of one input."""

    split_size: int | None
    slot_count: int
    min_task_count: int
    max_split_count: int
    is_map_only: bool


def estimate_decompressed_size(files: Iterable[InputFile]) -> int:
    """Return the approximate total size of the contents of `files`."""
    return sum(file.info.size * _estimate_compression_ratio(file) for file in files)


def compute_default_reducer_count(size_bytes: int) -> int:
    """Return the reducer count for a stage that sets none and reads `size_bytes`."""
    small_job_count = min(_SMALL_JOB_REDUCER_COUNT, math.ceil(size_bytes / _SMALL_JOB_PARTITION_BYTES))
    return min(max(1, small_job_count, math.ceil(size_bytes / _PARTITION_BYTES)), MAX_DEFAULT_REDUCER_COUNT)


def get_max_map_count(reducer_count: int, max_region_count: int) -> int:
    """Return the limit on the number of splits of a stage."""
    return min(_MAX_MAP_COUNT, max_region_count // max(1, reducer_count))


def compute_splits(
    sources: list[SplitSource], split_size: int | None, slot_count: int, reducer_count: int, max_region_count: int
) -> list[Split]:
    """Return the splits in input order, such that their count times `reducer_count` is at most `max_region_count`."""
    max_map_count = get_max_map_count(reducer_count, max_region_count)
    if split_size:
        # Counted first, since a tiny `split_size` may yield more splits than memory can hold.
        map_count = sum(source.file.info.size // split_size for source in sources if source.is_splittable)
        if map_count <= max_map_count:
            splits = _SplitBuilder(split_size, split_size, is_exact=True).build_splits(sources)
            map_count = len(splits)
            if map_count <= max_map_count:
                return splits
        raise _make_limit_error(map_count, reducer_count, max_region_count, f"--split-size {format_size(split_size)}")

    total_cost = sum(map(_estimate_cost, sources))
    target_bytes = compute_balanced_size(total_cost, max(1, slot_count))
    # A map-only stage writes one file for each split, and users expect files of similar size.
    taper_slot_count = slot_count if reducer_count else 0
    splits = _SplitBuilder(target_bytes, taper_slot_count=taper_slot_count).build_splits(sources)
    if len(splits) > max_map_count and reducer_count:
        splits = _SplitBuilder(target_bytes).build_splits(sources)
    while len(splits) > max_map_count:
        if target_bytes > total_cost or not max_map_count:
            raise _make_limit_error(len(splits), reducer_count, max_region_count, "even the largest split size")
        target_bytes = max(math.ceil(target_bytes * _SPLIT_GROWTH_FACTOR), math.ceil(total_cost / max_map_count))
        splits = _SplitBuilder(target_bytes, target_bytes, is_block_aligned=False).build_splits(sources)
    return splits


def list_straggler_warnings(sources: list[SplitSource], slot_count: int) -> list[str]:
    """Return a warning if one unsplittable file exceeds a slot's share of the input enough to delay the stage."""
    largest = max((source for source in sources if not source.is_splittable), key=_estimate_cost, default=None)
    cost_per_slot = sum(map(_estimate_cost, sources)) / max(1, slot_count)
    if not largest or _estimate_cost(largest) < max(_MIN_STRAGGLER_BYTES, 1.5 * cost_per_slot):
        return []
    message = f"{largest.file.info.path} ({format_size(largest.file.info.size)}) cannot be split"
    return [f"{message}, so one map reads it while other slots are idle. Smaller files would be read in parallel."]


def _estimate_compression_ratio(file: InputFile) -> int:
    return _COMPRESSION_RATIOS.get(file.info.path.rpartition(".")[2].lower(), 1)


def _estimate_cost(source: SplitSource) -> int:
    """Return the work of reading `source`, in decompressed bytes."""
    return source.file.info.size * _estimate_compression_ratio(source.file) + _OPEN_COST_BYTES


def compute_balanced_size(total_cost: int, slot_count: int) -> int:
    """Return a split size at which each wave of map tasks occupies all slots."""
    wave_count = max(1, math.ceil(total_cost / (_MAX_DEFAULT_SPLIT_BYTES * slot_count)))
    if wave_count > _MAX_BALANCED_WAVES:
        return _MAX_DEFAULT_SPLIT_BYTES
    return max(MIN_DEFAULT_SPLIT_BYTES, math.ceil(total_cost / (wave_count * slot_count)))


def _make_limit_error(map_count: int, reducer_count: int, max_region_count: int, cause: str) -> UsageError:
    message, region_count = f"{cause} yields {map_count:,} maps", map_count * reducer_count
    if region_count <= max_region_count:
        return UsageError(f"{message}, which exceeds the limit of {_MAX_MAP_COUNT:,} for a step: use larger splits")
    message += f", and with {reducer_count:,} reducers that is {region_count:,} regions"
    return UsageError(f"{message}. The master's limit is {max_region_count:,}: use larger splits or fewer reducers")


class _SourceRange(NamedTuple):
    source: SplitSource
    start: int
    end: int


@dataclass
class _SplitBuilder:
    """Fills consecutive splits to `target_bytes`. A storage block of about that size, up to `max_bytes`, is not cut."""

    target_bytes: int
    max_bytes: int = _MAX_DEFAULT_SPLIT_BYTES
    is_exact: bool = False
    """Whether sizes count stored bytes. Otherwise they count the estimated cost."""
    is_block_aligned: bool = True
    taper_slot_count: int = 0
    """The last splits shrink so that this many slots finish at about the same time."""

    def build_splits(self, sources: list[SplitSource]) -> list[Split]:
        """Return the splits that cover `sources`, in order."""
        self._splits: list[Split] = []
        self._open_ranges: list[_SourceRange] = []
        self._remaining_cost = sum(map(_estimate_cost, sources))  # Of all ranges that are in no closed split.
        self._close_split()
        for source in sources:
            if self._open_ranges and self._open_ranges[0].source.file.input_index != source.file.input_index:
                self._close_split()
            if source.block_locations and self.is_block_aligned and source.file.info.size >= _MIN_LOCALITY_FILE_BYTES:
                self._add_block_aligned_splits(source)
            else:
                self._add_source(source)
        self._close_split()
        return self._splits

    def _add_source(self, source: SplitSource) -> None:
        ratio, open_cost = (1, 0) if self.is_exact else (_estimate_compression_ratio(source.file), _OPEN_COST_BYTES)
        start, end = 0, source.file.info.size
        cost = end * ratio + open_cost
        should_cut = source.is_splittable and not self.is_exact and min(cost, self._free_bytes) > self._split_bytes / 8
        if len(self._open_ranges) == _MAX_RANGES_PER_SPLIT or (cost > self._free_bytes and not should_cut):
            self._close_split()
        self._free_bytes -= min(open_cost, self._free_bytes - 1)
        while source.is_splittable and (boundary := start + math.ceil(self._free_bytes / ratio)) < end:
            self._open_ranges.append(_SourceRange(source, start, boundary))
            self._close_split()
            start = boundary
        self._open_ranges.append(_SourceRange(source, start, end))
        self._free_bytes -= (end - start) * ratio

    def _add_block_aligned_splits(self, source: SplitSource) -> None:
        """Add splits that contain only `source`, and whose blocks are each on one set of hosts."""
        self._close_split()
        boundaries = [0, source.file.info.size]
        if source.is_splittable:
            block_pairs = pairwise(source.block_locations)
            boundaries[1:1] = [block.end for block, successor in block_pairs if {*block.hosts} != {*successor.hosts}]
        for start, end in pairwise(boundaries):
            length, split_count = end - start, 1
            if source.is_splittable:
                split_count = max(math.ceil(length / self.max_bytes), round(length / self.target_bytes), 1)
            for offsets in pairwise(start + length * index // split_count for index in range(split_count + 1)):
                self._open_ranges.append(_SourceRange(source, *offsets))
                self._close_split()

    def _close_split(self) -> None:
        if self._open_ranges:
            self._splits.append(_build_split(self._open_ranges))
        for source, start, end in self._open_ranges:
            open_cost = _OPEN_COST_BYTES if start == 0 else 0
            self._remaining_cost -= (end - start) * _estimate_compression_ratio(source.file) + open_cost
        self._open_ranges = []
        self._split_bytes = self._free_bytes = self.target_bytes if self.is_exact else self._compute_next_size()

    def _compute_next_size(self) -> int:
        size_bytes, remaining_cost = self.target_bytes, self._remaining_cost
        if self.taper_slot_count > 1 and size_bytes >= _MIN_TAPERED_SPLIT_BYTES:
            tapered_bytes = math.ceil(remaining_cost / (_TAPER_FACTOR * self.taper_slot_count))
            size_bytes = min(size_bytes, max(size_bytes // _MAX_TAPER_RATIO, tapered_bytes))
        # The remaining work is divided equally, so that the last split is not tiny.
        split_count = max(1, round(remaining_cost / size_bytes), math.ceil(remaining_cost / self.max_bytes))
        return size_bytes if split_count > _BALANCED_SPLIT_COUNT else max(1, math.ceil(remaining_cost / split_count))


def _build_split(ranges: list[_SourceRange]) -> Split:
    """Return the split of `ranges`. It prefers the hosts and racks that each store at least half of its bytes."""
    file_ranges = []
    bytes_by_host, bytes_by_rack = Counter[str](), Counter[str]()
    for (file, _, blocks), start, end in ranges:
        file_ranges.append(file.make_range(start, end))
        first_index = bisect_right(blocks, start, key=lambda block: block.end)
        for block in blocks[first_index : bisect_left(blocks, end, key=lambda block: block.start)]:
            overlap_bytes = min(end, block.end) - max(start, block.start)
            bytes_by_host.update(dict.fromkeys(block.hosts, overlap_bytes))
            bytes_by_rack.update(dict.fromkeys(block.racks, overlap_bytes))
    min_bytes = sum(end - start for _, start, end in ranges) / 2
    hosts = tuple(host for host, size_bytes in bytes_by_host.items() if size_bytes >= min_bytes)
    racks = tuple(rack for rack, size_bytes in bytes_by_rack.items() if size_bytes >= min_bytes)
    return Split(tuple(file_ranges), ranges[0].source.file.input_index, hosts, racks)
