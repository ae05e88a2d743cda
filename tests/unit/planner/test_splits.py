"""Split sizes, split locality and the default reducer count."""

import pytest
from hypothesis import given, settings, strategies

from zmr.errors import UsageError
from zmr.planner import splits
from zmr.planner.input_listing import InputFile
from zmr.storage.base import BlockLocation, FileInfo
from zmr.units import GB, KB, MB, TB


def make_source(size_bytes, name="file", is_splittable=True, blocks=(), input_index=0):
    return splits.SplitSource(InputFile(FileInfo(f"/{name}", size_bytes), "", input_index), is_splittable, blocks)


def compute_splits(sources, split_size=None, slot_count=2, reducer_count=1, max_region_count=10**9):
    return splits.compute_splits(sources, split_size, slot_count, reducer_count, max_region_count)


def make_blocks(size_bytes, block_bytes):
    blocks = []
    for index, start in enumerate(range(0, size_bytes, block_bytes)):
        hosts = f"host{index % 5}", f"host{(index + 1) % 5}"
        blocks.append(BlockLocation(start, min(size_bytes, start + block_bytes), hosts, (f"rack{index % 2}",)))
    return blocks


@settings(deadline=None, derandomize=True, max_examples=150)
@given(
    files=strategies.lists(strategies.tuples(strategies.integers(0, 300), *[strategies.booleans()] * 3), max_size=8),
    unit_bytes=strategies.sampled_from([1, 999, MB]),
    split_units=strategies.none() | strategies.integers(1, 200),
    slot_count=strategies.integers(0, 40),
)
def test_splits_cover_each_byte_once_and_in_order(files, unit_bytes, split_units, slot_count):
    sources = []
    for index, (unit_count, is_splittable, is_compressed, has_blocks) in enumerate(files):
        name = f"{index}.gz" if is_compressed else str(index)
        blocks = make_blocks(unit_count * unit_bytes, 70 * unit_bytes) if has_blocks else []
        sources.append(make_source(unit_count * unit_bytes, name, is_splittable, blocks, input_index=index // 4))

    result = compute_splits(sources, split_units and split_units * unit_bytes, slot_count)

    ranges = iter([(file_range, split) for split in result for file_range in split.ranges])
    for file, is_splittable, _ in sources:
        offset = None
        while offset != file.info.size:
            file_range, split = next(ranges)
            assert (file_range.path, split.input_index) == (file.info.path, file.input_index)
            assert file_range.start == (offset or 0)
            assert file_range.end > file_range.start or file.info.size == 0
            assert is_splittable or file_range.end == file.info.size
            is_oversized = split.size_bytes > (split_units * unit_bytes if split_units else 64 * MB)
            assert not is_oversized or (not is_splittable and file_range.file_size in (0, split.size_bytes))
            offset = file_range.end
    assert next(ranges, None) is None


@pytest.mark.parametrize(
    ("sizes", "slot_count", "map_count"),
    [
        ([100], 8, 1),
        ([10 * MB], 2, 2),
        ([10 * MB] * 3, 2, 2),
        ([500 * MB], 2, 8),
        ([130 * MB], 2, 4),
        ([1 * MB], 4000, 4),
        ([100 * GB], 2, 1563),
    ],
)
def test_map_only_splits_fill_complete_waves(sizes, slot_count, map_count):
    sources = [make_source(size_bytes) for size_bytes in sizes]

    assert len(compute_splits(sources, slot_count=slot_count, reducer_count=0)) == map_count


def test_files_of_similar_size_yield_balanced_splits():
    sources = [make_source(62 * MB + factor * 999) for factor in (8, 1, 7, 2, 6, 3, 5, 4)]

    sizes = [split.size_bytes for split in compute_splits(sources, slot_count=1)]

    assert len(sizes) == 8
    assert min(sizes) > 61 * MB


@pytest.mark.parametrize(("size_bytes", "slot_count"), [(100 * MB, 2), (500 * MB, 2), (1 * GB, 8), (100 * GB, 64)])
def test_last_splits_are_tapered_so_that_slots_finish_together(size_bytes, slot_count):
    finish_times, slowdowns = [0.0] * slot_count, [1.25] + [1.0] * (slot_count - 1)
    for split in compute_splits([make_source(size_bytes)], slot_count=slot_count):
        slot_index = finish_times.index(min(finish_times))
        finish_times[slot_index] += split.size_bytes * slowdowns[slot_index]

    assert max(finish_times) - min(finish_times) < min(size_bytes / slot_count, 64 * MB) / 3


def test_small_files_are_combined_into_few_splits():
    files = [make_source(1 * KB)] * 100_000

    assert len(compute_splits(files, reducer_count=0)) <= 10
    assert len(compute_splits(files)) <= 12, "tapering adds a few"


def test_explicit_split_size_is_exact():
    sources = [make_source(25), make_source(4), make_source(4)]

    assert [split.size_bytes for split in compute_splits(sources, split_size=10)] == [10, 10, 9, 4]


def test_splits_align_with_blocks_and_list_their_hosts():
    blocks = make_blocks(640 * MB, 64 * MB)

    result = compute_splits([make_source(640 * MB, blocks=blocks)], slot_count=4)

    assert [(split.ranges[0].start, split.ranges[0].end, split.hosts, split.racks) for split in result] == blocks


def test_combined_split_prefers_hosts_with_majority_of_bytes():
    files = [
        make_source(size_bytes, blocks=[BlockLocation(0, size_bytes, hosts, ("r",))])
        for size_bytes, hosts in [(10, ("a", "b")), (20, ("b", "c"))]
    ]

    assert [(split.hosts, split.racks) for split in compute_splits(files)] == [(("b", "c"), ("r",))]


def test_default_splits_grow_to_satisfy_region_limit():
    source = make_source(64 * GB, blocks=make_blocks(64 * GB, 64 * MB))

    assert 90 <= len(compute_splits([source], reducer_count=10, max_region_count=1000)) <= 100


def test_tapering_is_disabled_before_splits_grow():
    result = compute_splits([make_source(63_000 * MB)], slot_count=100, reducer_count=100, max_region_count=100_000)

    assert len(result) <= 1000
    assert max(split.size_bytes for split in result) <= 64 * MB


def test_region_limit_error_names_the_counts():
    with pytest.raises(UsageError, match=r"1,000,000,000 maps.* 10 reducers.* 10,000,000,000 regions.* 1,000:"):
        compute_splits([make_source(1 * GB)], split_size=1, reducer_count=10, max_region_count=1000)
    with pytest.raises(UsageError, match="fewer reducers"):
        compute_splits([make_source(1 * GB)], reducer_count=10, max_region_count=9)


@pytest.mark.parametrize(
    ("size_bytes", "name", "reducer_count"),
    [(0, "a", 1), (5 * MB, "a", 3), (100 * MB, "a", 8), (500 * MB, "a", 32), (125 * MB, "a.GZ", 32), (TB, "a", 4000)],
)
def test_default_reducer_count_scales_with_input_size(size_bytes, name, reducer_count):
    assert (
        splits.compute_default_reducer_count(splits.estimate_decompressed_size([make_source(size_bytes, name).file]))
        == reducer_count
    )


def test_large_unsplittable_file_causes_straggler_warning():
    large_source = make_source(1 * GB, "large.gz", is_splittable=False)

    warnings = splits.list_straggler_warnings([large_source, make_source(MB)], slot_count=4)

    assert "/large.gz (1 GB) cannot be split" in warnings[0]
    assert splits.list_straggler_warnings([large_source] * 4, slot_count=4) == []
    assert splits.list_straggler_warnings([large_source], slot_count=1) == []
