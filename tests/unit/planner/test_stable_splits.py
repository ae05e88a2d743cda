"""The cacheable splits of a file do not depend on the other files, or on the number of slots."""

from zmr.cache.directory import get_entry_path
from zmr.cache.snapshot import digest_data
from zmr.planner.input_listing import InputFile
from zmr.planner.splits import SplitSizing, SplitSource
from zmr.planner.stable_splits import MAX_UNGROUPED_FILE_COUNT, compute_stable_splits
from zmr.storage.base import FileInfo
from zmr.units import MB


def compute_splits(sizes, cached_splits=(), slot_count=4, max_split_count=10**6):
    sources = [SplitSource(InputFile(FileInfo(f"/logs/{name}", size, "1")), True) for name, size in sizes.items()]
    entry_names = [get_entry_path(split.cache_key).rpartition("/")[2] for split in cached_splits]
    sizing = SplitSizing(None, slot_count, 0, max_split_count, is_map_only=False)
    return compute_stable_splits(sources, lambda files: f"code/{digest_data(files)}", entry_names, sizing)


def test_cached_file_keeps_its_splits_and_new_file_is_divided_between_slots():
    cached_splits = compute_splits({"a": 100 * MB, "empty": 0})

    splits = compute_splits({"a": 100 * MB, "empty": 0, "new": 80 * MB}, cached_splits, slot_count=8)

    assert splits[:5] == cached_splits
    assert [split.size_bytes for split in splits] == [25 * MB] * 4 + [0] + [10 * MB] * 8


def test_new_file_among_many_small_files_changes_only_its_group():
    names = [f"{index:05}" for index in range(MAX_UNGROUPED_FILE_COUNT + 100)]
    cached_splits = compute_splits(dict.fromkeys(names[1:], 100))

    splits = compute_splits(dict.fromkeys(names, 100), cached_splits)

    assert len(splits) < MAX_UNGROUPED_FILE_COUNT
    assert len(set(splits) - set(cached_splits)) == 1
    assert [item.path for split in splits for item in split.ranges] == [f"/logs/{name}" for name in names]


def test_too_many_splits_are_not_cached():
    assert compute_splits({"a": 1, "b": 1}, max_split_count=1) is None
