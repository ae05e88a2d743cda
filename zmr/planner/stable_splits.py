"""Computes splits that stay the same when other files are added, changed or removed, so that each can be cached."""

import math
from collections.abc import Callable, Iterator, Sequence

from isal.isal_zlib import crc32
from msgspec.structs import replace

from zmr.cache.directory import get_entry_path
from zmr.model.stages import Split
from zmr.planner import splits
from zmr.planner.input_listing import InputFile
from zmr.planner.splits import SplitSizing, SplitSource
from zmr.units import MB

MAX_UNGROUPED_FILE_COUNT = 4096
"""With more small files than this, several share a split and an entry."""
_SMALL_FILE_BYTES = 1 * MB
_UNLIMITED = 2**62


def identify_file(file: InputFile) -> tuple[object, ...]:
    """Return the identity of `file`, without its position in the job."""
    return file._replace(input_index=0).identity


def compute_stable_splits(
    sources: list[SplitSource],
    compute_key: Callable[[Sequence[InputFile]], str],
    entry_names: Sequence[str],
    sizing: SplitSizing,
) -> list[Split] | None:
    """Return splits with cache keys, or None if there would be too many.

    A file that has entries among `entry_names` keeps its split size. The other files are divided between the slots.
    """
    name_parts = (name.split("-") for name in sorted(entry_names))
    known_sizes = {parts[0]: int(parts[1]) for parts in name_parts if len(parts) == 4 and parts[1].isdecimal()}
    groups = {compute_key([source.file for source in group]): group for group in _group_small_files(sources)}
    sizes = {key: sizing.split_size or known_sizes.get(get_entry_path(key).rpartition("/")[2]) for key in groups}
    new_bytes = splits.estimate_decompressed_size(item.file for key in groups if not sizes[key] for item in groups[key])
    target_bytes = splits.compute_balanced_size(new_bytes, max(1, sizing.slot_count))
    if sizing.min_task_count:
        target_bytes = max(1, min(target_bytes, math.ceil(new_bytes / sizing.min_task_count)))
    keyed_splits: list[Split] = []
    for key, group in groups.items():
        size_bytes = _UNLIMITED if len(group) > 1 else sizes[key] or _choose_split_size(group[0].file, target_bytes)
        for split in splits.compute_splits(group, size_bytes, 1, 0, _UNLIMITED):
            keyed_splits.append(
                replace(split, cache_key=f"{key}-{size_bytes}-{split.ranges[0].start}-{split.ranges[-1].end}")
            )
    return keyed_splits if len(keyed_splits) <= sizing.max_split_count else None


def _choose_split_size(file: InputFile, target_bytes: int) -> int:
    split_count = max(1, math.ceil(splits.estimate_decompressed_size([file]) / target_bytes))
    return max(1, math.ceil(file.info.size / split_count))


def _group_small_files(sources: list[SplitSource]) -> Iterator[list[SplitSource]]:
    """A file's path decides whether it ends a group, so a new file changes only the group that it joins."""
    small_file_count = sum(source.file.info.size < _SMALL_FILE_BYTES for source in sources)
    mean_length = 2 ** (max(0, small_file_count - 1) // MAX_UNGROUPED_FILE_COUNT).bit_length()
    group: list[SplitSource] = []
    for source in sources:
        is_small = source.file.info.size < _SMALL_FILE_BYTES
        if group and not is_small:
            yield group
            group = []
        group.append(source)
        if not is_small or crc32(source.file.info.path.encode(errors="surrogateescape")) % mean_length == 0:
            yield group
            group = []
    if group:
        yield group
